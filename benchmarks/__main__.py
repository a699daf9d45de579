"""Time our ops beside each installed peer and the floor, after checking every result."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from . import report, runner


def suite_named(name: str) -> str:
    """Commands and saved results may still call the unusual shapes "cliffs"."""
    return "unusual" if name == "cliffs" else name


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for row names")
    parser.add_argument(
        "--suite",
        nargs="+",
        type=suite_named,
        choices=("table", "unusual", "cpu"),
        help="default: table with a GPU, otherwise cpu",
    )
    parser.add_argument("--peers", nargs="*", help="libraries to time (default: all; may be none)")
    parser.add_argument(
        "--without",
        metavar="PATTERN",
        help="leave out the peers whose 'ROW: PEER' matches, as 'attention.*: gr' would",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the lengths")
    parser.add_argument("--ratings", default="", help="a MovieLens ratings.csv, for real lengths")
    parser.add_argument(
        "--warm", type=int, default=0, help="first compile and check in this many processes"
    )
    parser.add_argument("--json", type=Path, help="write the results here, after each row")
    parser.add_argument("--chart", type=Path, help="draw the results here")
    parser.add_argument(
        "--load",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="time nothing, and show these saved results; a later file's rows take precedence",
    )
    args = parser.parse_args()
    if args.load:
        return args
    import torch

    args.suite = args.suite or ["table" if torch.cuda.is_available() else "cpu"]
    if "cpu" in args.suite and len(args.suite) > 1:
        parser.error("the cpu suite runs alone")
    if "cpu" not in args.suite and not torch.cuda.is_available():
        parser.error("that suite needs a GPU; try --suite cpu")
    return args


def load(args: argparse.Namespace) -> list[report.Result]:
    saved = {result["row"]: result for path in args.load for result in json.loads(path.read_text())}
    return [
        result
        for name, result in saved.items()
        if re.search(args.pattern, name)
        and (not args.suite or suite_named(result.get("suite", "")) in args.suite)
    ]


def measure(args: argparse.Namespace) -> list[report.Result]:
    os.environ["BENCHMARK_DEVICE"] = "cpu" if "cpu" in args.suite else "cuda"
    os.environ["BENCHMARK_SEED"] = str(args.seed)
    os.environ["BENCHMARK_RATINGS"] = args.ratings and os.path.abspath(args.ratings)
    with runner.workers(max(args.warm, 1), args.peers, args.without) as workers:
        from .rows import ALL

        rows = [row for row in ALL if row.suite in args.suite and re.search(args.pattern, row.name)]
        rows = [row for row in rows if args.ratings or "movielens" not in row.name]
        results = {row: report.blank(row) for row in rows}
        for row, events in runner.time_rows(workers, rows, warm=args.warm > 0):
            report.add(results[row], events)
            if args.json:
                args.json.write_text(json.dumps(list(results.values()), indent=1))
    return list(results.values())


def main() -> None:
    args = parse()
    results = load(args) if args.load else measure(args)
    if not results:
        sys.exit(f"no row of {' or '.join(args.suite or ['any suite'])} matches {args.pattern!r}")
    print(report.table(results))
    if args.load and args.json:
        args.json.write_text(json.dumps(results, indent=1))
    if args.chart:
        report.chart(results, args.chart)
    if any("ours" in result["errors"] for result in results):
        sys.exit("some of our results were wrong, or did not run")


if __name__ == "__main__":
    main()
