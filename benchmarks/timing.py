"""The benchmark's clocks. All times are medians, in microseconds."""

import contextlib
import functools
import statistics
import time
import warnings

import torch

from .workloads import DEVICE, Bench, Call

PEAK_BYTES = 3.0e12  # Per second, as measured on an H100
PEAK_FLOPS = 790e12
WALL_CALLS, WALL_ROUNDS = 300, 9
ROUND = 0.03  # Seconds that a round of calls should last
LONG, REST = 500, 0.05  # Microseconds, and seconds
CYCLES = 2000  # In a microsecond, at most


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _seconds(call: Call, calls: int) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls


def wall_time(call: Call) -> float:
    """A call's time by the host's clock, with each queued behind the last."""
    calls = min(int(ROUND / _seconds(call, 1)) + 1, WALL_CALLS)
    rounds, deadline = [_seconds(call, calls)], time.perf_counter() + 1
    while len(rounds) < WALL_ROUNDS and time.perf_counter() < deadline:
        rounds.append(_seconds(call, calls))
    return 1e6 * statistics.median(rounds)


def device_time(call: Call) -> float:
    """The time between events around a call, with a cold cache. It includes waits for the host."""
    from triton.testing import do_bench

    def measure() -> float:
        return 1e3 * do_bench(call, warmup=10, rep=50, return_mode="median")

    rounds = [measure()]
    # Long calls take the GPU to its power limit, where its clock wanders. Each round starts rested.
    while rounds[0] >= LONG and len(rounds) < 3:
        time.sleep(REST)
        rounds.append(measure())
    return statistics.median(rounds)


def syncs(call: Call) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _record(call: Call, pool: "torch.cuda._POOL_HANDLE") -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    try:
        call()
    finally:
        graph.capture_end()
    return graph


def capture(call: Call) -> torch.cuda.CUDAGraph | None:
    """The call as a CUDA graph, or None if a graph cannot hold it.

    The current stream must not be the default one. A backward is captured only if its forward
    ran on the same stream.
    """
    pool = torch.cuda.graph_pool_handle()
    try:
        return _record(call, pool)
    except RuntimeError:
        # A failed capture leaves the allocator and the random generator expecting its end.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        _record(lambda: torch.zeros(1, device=DEVICE), torch.cuda.graph_pool_handle())
        return None


def held_time(call: Call, elapsed: float) -> float:
    """The GPU's time for an eager call, which the host queues while the GPU is held up."""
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


def _queue_time(call: Call, calls: int) -> float:
    """The time until a call returns. So few are queued that none waits for the GPU."""
    wait()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def host_cost(call: Call, elapsed: float) -> float:
    """The host's time for an eager call, over its time for `x + x` on a small tensor."""
    x = torch.ones(8, device=DEVICE)
    calls = min(max(int(1e6 * ROUND / elapsed), 5), 15)
    return _queue_time(call, calls) / _queue_time(lambda: x + x, 101)


@functools.cache
def _copy_time(moved: int, wall: bool) -> float:
    source = torch.randint(2**15, (moved // 4,), dtype=torch.int16, device=DEVICE)
    return wall_time(source.clone) if wall or DEVICE == "cpu" else device_time(source.clone)


def floor(bench: Bench, wall: bool) -> float:
    if bench.flops and DEVICE == "cuda":
        return 1e6 * max(bench.moved / PEAK_BYTES, bench.flops / PEAK_FLOPS)
    return _copy_time(bench.moved, wall)


def peak_mebibytes(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
