"""Checks and times the rows that the runner asks for, a line of JSON each way.

A row's *entries* are ours, each peer, and the floor. They share one copy of the row's data.
"""

import contextlib
import gc
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import timing
from .rows import ALL
from .workloads import DEVICE, Bench, Call, Peer, Row


def check(actual: Any, expected: Any) -> None:
    """Raise unless each tensor is within its dtype's rounding of the expected one, in norm."""
    if isinstance(actual, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            check(*pair)
        return
    if actual.shape != expected.shape:
        raise AssertionError(f"wrong shape: {list(actual.shape)}, not {list(expected.shape)}")
    if torch.equal(actual, expected.to(actual.dtype)):
        return
    if not actual.is_floating_point():
        raise AssertionError(f"wrong result in {int((actual != expected).sum())} places")
    error = float((actual.detach() - expected.detach()).norm(dtype=torch.float32))
    error /= float(expected.detach().norm(dtype=torch.float32))
    if not error <= (2e-2 if DEVICE == "cuda" else 1e-4):
        raise AssertionError(f"wrong result: relative error {error:.2g}")


def check_entry(bench: Bench, name: str, call: Call) -> None:
    """Check our result against the expected one, or a peer's against ours."""
    if name == "ours":
        checked, expected = bench.checked or call, bench.expected()
    elif isinstance(call, Peer):
        checked, expected = call.checked, (call.expected or bench.ours)()
    else:
        checked, expected = call, bench.ours()
    # A call that wrote nothing could be lent the memory of an earlier, right result.
    spoilt = [torch.full_like(x, 77) for x in 2 * tree_leaves(expected) if x.is_cuda]
    del spoilt
    check(checked(), expected)


def measures(row: Row, call: Call, ours: bool) -> dict[str, Any]:
    if DEVICE == "cpu":
        return {"time": timing.wall_time(call)}
    found: dict[str, Any] = {}
    syncs = timing.syncs(call)
    if row.wall:
        found.update(time=timing.wall_time(call), clock="wall")
        found.update(gpu=timing.held_time(call, found["time"]))
    elif syncs or (graph := timing.capture(call)) is None:
        found.update(time=timing.device_time(call), clock="eager")
    else:
        found.update(time=timing.device_time(graph.replay))
    if ours and not syncs:
        found.update(host=timing.host_cost(call, found["time"]))
    if row.memory is not None:
        found.update(memory=timing.peak_mebibytes(call))
    return found


def report(**fields: Any) -> None:
    print("\n@" + json.dumps(fields), flush=True)


@contextlib.contextmanager
def reporting(entry: str) -> Iterator[None]:
    """Report that an entry starts, so that a crash is laid at its door, and any error in it."""
    report(entry=entry, started=True)
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError) and entry != "ours":
            report(entry=entry, missing=library_of(entry))
        else:
            report(entry=entry, error=f"{type(error).__name__}: {error}".splitlines()[0][:160])
        timing.wait()  # Ends the process if the fault has spoilt the device.


def library_of(entry: str) -> str:
    return re.split(r"[ ,._]", entry)[0]


def forget_tuning() -> None:
    """Make peers tune again: what they chose while other workers shared the GPU is noise."""
    if tuning := sys.modules.get("triton.runtime.autotuner"):
        for tuner in gc.get_objects():
            if issubclass(type(tuner), tuning.Autotuner):
                tuner.cache.clear()
                tuner.cache_results = False  # fla's would read the same choice back from disk.


def run(row: Row, request: dict[str, Any], passed: set[tuple[Row, str]]) -> None:
    """Check those of a row's entries that have not `passed` already, and if asked time them all."""
    bench = None
    with reporting("ours"):
        torch.manual_seed(0)
        bench = row.build()
    if bench is None:
        return
    libraries, without = request["peers"], request["without"]
    peers = {
        name: make
        for name, make in bench.peers.items()
        if (libraries is None or library_of(name) in libraries)
        and not (without and re.search(without, f"{row.name}: {name}"))
    }
    for name, make in {"ours": lambda: bench.ours, **peers}.items():
        if name in request["skip"]:
            continue
        with reporting(name):
            call = make()
            call()
            if (row, name) not in passed:
                check_entry(bench, name, call)
                passed.add((row, name))
            if request["timed"]:
                report(entry=name, **measures(row, call, name == "ours"))
    if request["timed"] and bench.moved:
        with reporting("floor"):
            report(entry="floor", time=timing.floor(bench, row.wall))


def main() -> None:
    rows = {(row.suite, row.name): row for row in ALL}
    passed: set[tuple[Row, str]] = set()
    if DEVICE == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    gc.freeze()
    warming = False
    for request in map(json.loads, sys.stdin):
        if warming and request["timed"]:
            forget_tuning()
        warming = not request["timed"]
        run(rows[request["suite"], request["name"]], request, passed)
        gc.collect()
        torch.cuda.empty_cache()  # Other workers need the memory.
        report(done=True)


if __name__ == "__main__":
    main()
