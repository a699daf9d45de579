"""The benchmark's results as a Markdown table and as a chart."""

from pathlib import Path
from typing import Any

Result = dict[str, Any]
_KINDS = {"time": "times", "gpu": "gpu", "memory": "memory", "error": "errors"}


def collect(rows: list[Any], events: list[dict[str, Any]]) -> list[Result]:
    """Gather the workers' events into one result for each row."""
    results: dict[str, Result] = {
        row.name: {
            "row": row.name,
            "target": row.target,
            "memory_target": row.memory,
            "times": {},
            "gpu": {},
            "memory": {},
            "errors": {},
        }
        for row in rows
    }
    for event in events:
        for field, kind in _KINDS.items():
            if field in event:
                results[event["row"]][kind][event["entry"]] = event[field]
    return list(results.values())


def peers(result: Result) -> list[tuple[float, str]]:
    """The peers' times and names, fastest first."""
    times = result["times"].items()
    return sorted((time, name) for name, time in times if name not in ("ours", "floor"))


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.{int(value < 100)}f}"


def _time(result: Result, entry: str) -> str:
    """An entry's time, and in brackets its GPU time if that is a tenth or more lower."""
    time, gpu = result["times"].get(entry), result["gpu"].get(entry)
    return _figure(time) + (f" [{_figure(gpu)}]" if gpu is not None and 1.1 * gpu < time else "")


def table(results: list[Result]) -> str:
    lines = ["| Case | Ours, µs | Target | Floor | Peers |", "|---|--:|--:|--:|---|"]
    notes = []
    for result in results:
        ours, target = result["times"].get("ours"), result["target"]
        missed = ours is not None and target is not None and ours > target
        cells = [
            result["row"],
            _time(result, "ours"),
            "" if target is None else f"{target:,}{' (missed)' * missed}",
            _figure(result["times"].get("floor")),
            "; ".join(f"{name}: {_time(result, name)}" for _, name in peers(result)),
        ]
        lines.append(f"| {' | '.join(cells)} |")
        if result["memory"]:
            peaks = ", ".join(f"{name} {peak:,.0f}" for name, peak in result["memory"].items())
            notes.append(
                f"- {result['row']}, peak MiB: {peaks}, target {result['memory_target']:,}"
            )
        notes += [f"- {result['row']}, {name}: {error}" for name, error in result["errors"].items()]
    return "\n".join([*lines, "", *notes]).rstrip()


def chart(results: list[Result], path: Path) -> None:
    """Draw, for each row that has a target and a peer, how many times faster we are."""
    from matplotlib.figure import Figure

    shown = [r for r in results if r["target"] and peers(r) and "ours" in r["times"]]
    ratios = [peers(r)[0][0] / r["times"]["ours"] for r in shown]
    figure = Figure(figsize=(8, 0.9 + 0.19 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a78b5" if ratio >= 1 else "#c8553d" for ratio in ratios]
    bars = axes.barh([r["row"] for r in shown], [x - 1 for x in ratios], left=1, color=colours)
    labels = [
        f"{x:.1f}x {peers(r)[0][1].split(',')[0]}" for x, r in zip(ratios, shown, strict=True)
    ]
    axes.bar_label(bars, labels, padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 3, max(ratios) * 3), ylim=(len(shown), -1))
    axes.set_xlabel("The fastest peer's time over ours")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
