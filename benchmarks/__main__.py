"""Time our ops beside each installed peer and the floor, after checking our results."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import report

ROOT = Path(__file__).parent.parent


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=("table", "cliffs", "cpu"),
        default=["table" if torch.cuda.is_available() else "cpu"],
    )
    parser.add_argument("--peers", nargs="*", help="libraries to time (default: all; may be none)")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the lengths")
    parser.add_argument("--ratings", default="", help="a MovieLens ratings.csv, for real lengths")
    parser.add_argument("--warm", type=int, default=0, help="first compile in this many processes")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--chart", type=Path, help="draw the results here")
    args = parser.parse_args()
    if "cpu" in args.suite and len(args.suite) > 1:
        parser.error("the cpu suite runs alone")
    if "cpu" not in args.suite and not torch.cuda.is_available():
        parser.error("that suite needs a GPU; try --suite cpu")
    return args


def work(library: str, mode: str, suites: list[str], names: list[str]) -> list[dict[str, Any]]:
    """Run a worker over these rows, and after a crash another over the rest."""
    events: list[dict[str, Any]] = []
    while names:
        command = [sys.executable, "-m", "benchmarks.worker", library, mode, ",".join(suites)]
        done = subprocess.run([*command, *names], cwd=ROOT, capture_output=True, text=True)
        new = [json.loads(line[1:]) for line in done.stdout.splitlines() if line.startswith("@{")]
        if not new:
            sys.exit(done.stderr)
        events += new
        if done.returncode and "error" not in new[-1]:
            events.append({"row": new[-1]["row"], "entry": library, "error": "crashed"})
        names = names[sum("started" in event for event in new) :]
    return events


def time_rows(wanted: dict[str, list[str]], args: argparse.Namespace) -> list[dict[str, Any]]:
    """Time each library's rows, with nothing else running."""
    events = []
    for library, names in wanted.items():
        if args.warm:
            with ThreadPoolExecutor(args.warm) as pool:
                shares = [names[n :: args.warm] for n in range(args.warm)]
                list(pool.map(partial(work, library, "warm", args.suite), shares))
        print(f"Timing {len(names)} rows on {library}", file=sys.stderr)
        events += work(library, "time", args.suite, names)
    return events


def main() -> None:
    args = parse()
    os.environ["BENCHMARK_DEVICE"] = "cpu" if "cpu" in args.suite else "cuda"
    os.environ["BENCHMARK_SEED"] = str(args.seed)
    os.environ["BENCHMARK_RATINGS"] = args.ratings and os.path.abspath(args.ratings)
    from .rows import ALL

    rows = [row for row in ALL if row.suite in args.suite and re.search(args.pattern, row.name)]
    names = [row.name for row in rows if args.ratings or "movielens" not in row.name]
    if not names:
        sys.exit(f"no row of {' or '.join(args.suite)} matches {args.pattern!r}")
    events = time_rows({"ours": names}, args)
    wanted: dict[str, list[str]] = {}
    for event in events:
        for library in event.get("libraries", ()):
            if args.peers is None or library in args.peers:
                wanted.setdefault(library, []).append(event["row"])
    events += time_rows(wanted, args)
    results = report.collect([row for row in rows if row.name in names], events)
    print(report.table(results))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    if args.chart:
        report.chart(results, args.chart)
    if any("ours" in result["errors"] for result in results):
        sys.exit("some of our results were wrong, or did not run")


if __name__ == "__main__":
    main()
