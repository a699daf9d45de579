"""Times one library's entries in some rows, and prints a line of JSON as each starts and ends.

A library has a process to itself, so that a peer's crash spoils nothing else.
"""

import json
import re
import statistics
import sys
import time
from typing import Any

import torch

from .rows import ALL
from .workloads import DEVICE, Bench, Call, Row

PEAK_BYTES = 3.0e12  # Per second, as measured on an H100
PEAK_FLOPS = 790e12
WALL_CALLS = 300
CYCLES = 2000  # In a microsecond, at most
HOST_BOUND = 15_000  # No call that takes more microseconds than this is bound by the host.


def microseconds(call: Call, wall: bool = False) -> float:
    """The median time of a call: on the device with a cold cache, or by the host's clock."""
    if DEVICE == "cuda" and not wall:
        from triton.testing import do_bench

        return 1e3 * do_bench(call, warmup=10, rep=50, return_mode="median")
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    call()
    rounds: list[float] = []
    calls, deadline = WALL_CALLS if wall else 1, time.perf_counter() + 1
    while len(rounds) < 9 and (not rounds or time.perf_counter() < deadline):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        rounds.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(rounds)


def gpu_microseconds(call: Call, elapsed: float) -> float:
    """The median time of a call that the host queues while the GPU is held up, so none waits."""
    cache, times = torch.empty(2**28, dtype=torch.uint8, device=DEVICE), []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((2 * elapsed + 1000) * CYCLES))
        cache.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def check(actual: Any, expected: Any) -> None:
    """Raise unless each tensor is within its dtype's rounding of the expected one, in norm."""
    if isinstance(actual, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            check(*pair)
        return
    if actual.shape != expected.shape:
        raise AssertionError(f"wrong shape: {list(actual.shape)}, not {list(expected.shape)}")
    if not torch.equal(actual, expected.to(actual.dtype)):
        error = float((actual.detach() - expected.detach()).norm(dtype=torch.float32))
        error /= float(expected.detach().norm(dtype=torch.float32))
        if not error <= (2e-2 if DEVICE == "cuda" else 1e-4):
            raise AssertionError(f"wrong result: relative error {error:.2g}")


def floor(bench: Bench, wall: bool) -> float:
    if bench.flops and DEVICE == "cuda":
        return 1e6 * max(bench.moved / PEAK_BYTES, bench.flops / PEAK_FLOPS)
    source = torch.randint(2**15, (bench.moved // 4,), dtype=torch.int16, device=DEVICE)
    return microseconds(source.clone, wall)


def peak_mebibytes(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def report(**fields: Any) -> None:
    print("\n@" + json.dumps(fields), flush=True)


def measure(row: Row, library: str, warm: bool) -> None:
    torch.manual_seed(0)
    bench = row.build()
    entries = {name: make for name, make in bench.peers.items() if library_of(name) == library}
    if library == "ours":
        entries = {"ours": lambda: bench.ours}
        report(row=row.name, libraries=sorted({library_of(name) for name in bench.peers}))
    for name, make in entries.items():
        try:
            call = make()
            call()
        except ImportError as error:
            report(row=row.name, entry=name, error=f"not installed ({error.name})")
            continue
        if warm:
            continue
        if library == "ours":
            check((bench.checked or call)(), bench.expected())
        elapsed = microseconds(call, row.wall)
        report(row=row.name, entry=name, time=elapsed)
        if DEVICE == "cuda" and elapsed < HOST_BOUND:
            report(row=row.name, entry=name, gpu=gpu_microseconds(call, elapsed))
        if row.memory is not None:
            report(row=row.name, entry=name, memory=peak_mebibytes(call))
    if library == "ours" and bench.moved and not warm:
        report(row=row.name, entry="floor", time=floor(bench, row.wall))


def library_of(entry: str) -> str:
    return re.split(r"[ ,._]", entry)[0]


def main(library: str, mode: str, suites: str, *names: str) -> None:
    rows = {row.name: row for row in ALL if row.suite in suites.split(",")}
    for name in names:
        report(row=name, started=True)
        try:
            measure(rows[name], library, warm=mode == "warm")
        except Exception as error:
            message = f"{type(error).__name__}: {error}".splitlines()[0][:160]
            report(row=name, entry=library, error=message)
            if DEVICE == "cuda":
                torch.cuda.synchronize()  # Ends the process if the fault has spoilt the device.


if __name__ == "__main__":
    main(*sys.argv[1:])
