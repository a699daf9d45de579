"""CUDA graphs that can be recorded while other threads use the GPU.

They come from CUDA's driver. While `torch.cuda.CUDAGraph` records, other threads cannot draw random
numbers, and a recording that fails leaves torch's allocator and generator unusable.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NON_BLOCKING = 1  # A stream that does not wait for the default one
_RELAXED = 2  # A recording during which any thread may allocate memory


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def raw_stream(device: torch.device) -> int:
    """The current stream's handle, at a small share of the cost of `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that no one else has. torch hands out the same few in turn."""
    handle = ctypes.c_void_p()
    torch.cuda.current_stream(device).query()  # Gives this thread its context.
    _call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)


# Finished recorders' streams are used again, as torch keeps a matmul workspace for each stream.
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = {}


def _finish(side: torch.cuda.Stream, pool: Any, graphs: list[ctypes.c_void_p]) -> None:
    for graph in graphs:
        if graph:
            _driver().cuGraphExecDestroy(graph)
        torch._C._cuda_releasePool(side.device.index, pool)
    _spare_streams[side.device].append(side)


class Recorder:
    """Records graphs that share their memory, and live as long as it does. One runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[ctypes.c_void_p] = []
        try:
            self._side = _spare_streams.setdefault(device, []).pop()
        except IndexError:
            with torch.cuda.device(device):
                self._side = _new_stream(device)
        self._ready, self._done, self._busy = torch.cuda.Event(), torch.cuda.Event(), False
        weakref.finalize(self, _finish, self._side, self._pool, self._graphs).atexit = False

    def record(self, call: Callable[[], None]) -> Any:
        """A graph of `call`, or None if that cannot be recorded, as when it syncs."""
        stream = torch.cuda.current_stream(self._device)
        self._side.wait_stream(stream)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._side):
                call()  # Compiles the kernels, and raises what is wrong with the arguments.
                try:
                    return self._capture(call)
                except RuntimeError:
                    return None
        finally:
            stream.wait_stream(self._side)

    def _capture(self, call: Callable[[], None]) -> ctypes.c_void_p:
        side, index = ctypes.c_void_p(self._side.cuda_stream), self._device.index
        recorded, graph = ctypes.c_void_p(), ctypes.c_void_p()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, self._pool)
        try:
            self._graphs.append(graph)
            try:
                _call("cuStreamBeginCapture_v2", side, _RELAXED)
                call()
            finally:
                _driver().cuStreamEndCapture(side, ctypes.byref(recorded))
            _call("cuGraphInstantiateWithFlags", ctypes.byref(graph), recorded, ctypes.c_uint64(0))
        finally:
            torch._C._cuda_endAllocateToPool(index, self._pool)
            if recorded:
                _driver().cuGraphDestroy(recorded)
        return graph

    def replay(self, graph: Any) -> None:
        """Queue a graph on the current stream."""
        with torch.cuda.device(self._device.index):
            _call("cuGraphLaunch", graph, ctypes.c_void_p(raw_stream(self._device)))

    def replay_aside(self, graph: Any, after: Any, place: Tensor, given: np.ndarray) -> None:
        """Copy `given` to `place` and queue a graph, which only a `join` waits for.

        Both follow all that is on the stream `after` so far.
        """
        side, self._busy = ctypes.c_void_p(self._side.cuda_stream), True
        self._ready.record(after)
        self._ready.wait(self._side)
        try:
            with torch.cuda.device(self._device.index):
                # The driver has its own copy of unpinned memory when this returns.
                copy = (place.data_ptr(), given.ctypes.data, given.nbytes)
                _call("cuMemcpyHtoDAsync_v2", *map(ctypes.c_void_p, copy), side)
                _call("cuGraphLaunch", graph, side)
        finally:
            self._done.record(self._side)

    def join(self, stream: torch.cuda.Stream) -> None:
        """Make `stream` wait for the last `replay_aside`."""
        if self._busy:
            self._done.wait(stream)
            self._busy = False

    def read_later(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A function that copies `tensor` to the host, and waits for no work queued after now."""
        self._ready.record(torch.cuda.current_stream(self._device.index))

        def read() -> Tensor:
            self._side.wait_event(self._ready)
            with torch.cuda.stream(self._side):
                return tensor.cpu()

        return read


def recorder_for(device: torch.device) -> Recorder | None:
    """A recorder, if the device is NVIDIA's and its driver is where Triton too looks for it."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    try:
        _driver()
    except OSError:
        return None
    return Recorder(device)
