"""A pool of pages on the device, and the run of a model's layers on new items that follow them."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._cached import Cacheable, Step
from ._pages import History
from ._replay import Recorder, raw_stream, recorder_for

# A graph for more candidates or events would hold too much memory: for events, all their keys and
# values.
_MOST_CANDIDATES, _MOST_EVENTS = 16384, 2048
_MOST_GRAPHS, _MOST_FAILURES = 512, 3  # Another thread can spoil a recording, so it is retried.


class Request(NamedTuple):
    values: Tensor
    offsets: Tensor
    times: Sequence[Tensor]  # The timestamps and the query times, or neither
    histories: Sequence[History]
    candidates: bool


Write = Callable[[np.ndarray], None]  # Puts events' keys and values at these slots of the pool


class Plane(NamedTuple):
    """What the pool holds of each item for one layer's keys, its values, or the times."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Buffers(NamedTuple):
    """What all graphs for one count of items read and write."""

    inputs: list[Tensor]  # The values, then the times
    out: Tensor
    slots: Tensor  # Where events go in the pool


class _Graph(NamedTuple):
    buffers: _Buffers
    plan: Tensor
    layers: Any
    write: Any  # None for candidates


def _step(offsets: Tensor, times: Sequence[Tensor], candidates: bool) -> Step:
    timestamps, query_times = times or (None, None)
    return Step(offsets, timestamps, query_times, candidates)


def _new_buffers(request: Request, total: int) -> _Buffers:
    x = request.values.new_zeros(total, request.values.shape[1])
    slots, *times = (x.new_zeros(total, dtype=torch.int64) for _ in range(1 + len(request.times)))
    return _Buffers([x, *times], torch.empty_like(x), slots)


def _round_up(count: int, least: int) -> int:
    """The next of `least`, and the powers of two and their halfway points above it."""
    step = 1 << max((count - 1).bit_length() - 2, 0)
    return max(-(-count // step) * step, least)


def _sections(plan: Any, rows: int) -> tuple[Any, ...]:
    """The offsets, cached offsets, whole lengths and page table in a flat array or tensor."""
    step = rows + 2 & -2  # Each starts on 16 bytes, which the kernels are compiled for.
    table = plan[3 * step :].reshape(rows, (len(plan) - 3 * step) // max(rows, 1))
    return plan[: rows + 1], plan[step : step + rows + 1], plan[2 * step : 2 * step + rows], table


class Pool:
    """Pages for each of `planes`: two for each layer, and a last one if the layers read times."""

    def __init__(
        self,
        layers: Sequence[Cacheable],
        planes: Sequence[Plane],
        shape: tuple[int, int],  # The pages, and the items in each
        device: torch.device,
        autocast: tuple[torch.dtype, bool],
    ) -> None:
        self.layers, self.planes, self.device, self._autocast = layers, planes, device, autocast
        self.replays = self.eager_calls = 0
        # Planes of one kind lie in one tensor, so that one launch writes to them all.
        self._groups: list[tuple[Tensor, list[int]]] = []
        views: dict[int, Tensor] = {}
        count, size = shape
        self._spare = count * size  # A slot that no user holds
        for kind in dict.fromkeys(planes):
            members = [index for index, plane in enumerate(planes) if plane == kind]
            with torch.inference_mode(False):
                slots = (len(members), (count + 1) * size, *kind.shape)
                group = torch.empty(slots, dtype=kind.dtype, device=device)
                views.update(zip(members, group.unflatten(1, (count + 1, size)), strict=True))
            self._groups.append((group, members))
        self._pages = [views[index] for index in range(len(planes))]
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._recorder: Recorder | None = None
        self.drop_graphs()

    def __del__(self) -> None:
        """torch would lend the memory again while a call on another stream still used it."""
        with contextlib.suppress(AttributeError, RuntimeError):
            self._wait()

    def _wait(self) -> None:
        if self._stream is not None:
            if self._recorder is not None:
                self._recorder.join(self._stream)
            self._stream.synchronize()

    def drop_graphs(self) -> None:
        """Forget the graphs, which hold the addresses of the weights."""
        self._wait()
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._buffers: dict[tuple[Any, ...], _Buffers] = {}
        self._failures: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._recorder = recorder_for(self.device)

    def take_turn(self) -> None:
        """Make the current stream wait for all of the last call."""
        if (last := self._stream) is None:
            return
        if self._recorder is not None:
            self._recorder.join(last)
        if last.cuda_stream != raw_stream(self.device):
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(last)
            self._stream = stream

    def read_later(self, offsets: Tensor, total: int) -> Callable[[], list[int]]:
        """A function that gives the host `offsets`, and waits for no work queued after now."""
        if offsets.is_cuda and offsets.shape[0] == 2:  # One row has all the items.
            return lambda: [0, total]
        read = offsets.cpu if self._recorder is None else self._recorder.read_later(offsets)
        return lambda: read().tolist()

    def run(self, request: Request, replay: bool) -> tuple[Tensor, Write]:
        """The output, and what stores events if called before the next run. This only reads."""
        total, rows = request.values.shape[0], len(request.histories)
        width = max([len(history.pages) for history in request.histories], default=0)
        most = _MOST_CANDIDATES if request.candidates else _MOST_EVENTS
        if replay and self._recorder is not None and 0 < total <= most:
            # One more row takes the padding. Tables of pages widen fourfold, as they cost little.
            wide = 1 << (max(width - 1, 63).bit_length() + 1 & -2)
            padded = (_round_up(total, 32), _round_up(rows, 8) + 1, wide)
            if results := self._replay(self._recorder, request, *padded):
                self.replays += 1
                return results
        self.eager_calls += 1
        step = _step(request.offsets, request.times, request.candidates)
        if width or request.candidates:
            plan = self._plan(request, total, rows, width).to(self.device, non_blocking=True)
            step = self._after(step, plan, rows)
        # A copy lets the rest of each layer's projection go.
        out, new = self._layers(request.values, step, Tensor.contiguous)
        return out, functools.partial(self._write, new)

    def _write(self, new: list[Tensor], slots: np.ndarray) -> None:
        staged = self._staging(len(slots))
        staged.numpy()[:] = slots
        index = staged.to(self.device, non_blocking=True)
        for pages, items in zip(self._pages, new, strict=False):
            pages.flatten(0, 1).index_copy_(0, index, items)

    def _staging(self, size: int) -> Tensor:
        """Host memory that the device can read later. torch lends it again only after that."""
        return torch.empty(
            size, dtype=torch.int64, device="cpu", pin_memory=self._stream is not None
        )

    def _plan(self, request: Request, total: int, rows: int, width: int) -> Tensor:
        """The `_sections` for a request, padded to these sizes. Its inner offsets are left out."""
        staged, batch = self._staging(3 * (rows + 2 & -2) + rows * width), len(request.histories)
        plan = staged.numpy()
        plan.fill(0)
        offsets, cached, lengths, table = _sections(plan, rows)
        offsets[batch], offsets[batch + 1 :] = request.values.shape[0], total
        lengths[:batch] = [history.length for history in request.histories]
        held = (history.length - history.dropped for history in request.histories)
        cached[: batch + 1] = list(itertools.accumulate(held, initial=0))
        cached[batch + 1 :] = cached[batch]
        for row, history in enumerate(request.histories):
            table[row, : len(history.pages)] = history.pages
        return staged

    def _after(self, step: Step, plan: Tensor, rows: int) -> Step:
        _, cached, lengths, table = _sections(plan, rows)
        times = None if step.timestamps is None else self._pages[-1]
        return step._replace(
            cache_offsets=cached, history_lengths=lengths, pages=table, cache_timestamps=times
        )

    def _layers(
        self, x: Tensor, step: Step, keep: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The output, and for events what each plane must hold of them."""
        new = []
        # A graph must cast the weights itself: autocast frees the casts that it caches.
        with torch.autocast(self.device.type, *self._autocast, cache_enabled=False):
            for index, layer in enumerate(self.layers):
                if step.pages is not None:
                    cache_k, cache_v = self._pages[2 * index : 2 * index + 2]
                    step = step._replace(cache_k=cache_k, cache_v=cache_v)
                x, k, v, *_ = layer._step(x, step)
                if not step.candidates:
                    new += [keep(k), keep(v)]
        if step.timestamps is not None and not step.candidates:
            new.append(step.timestamps.long()[:, None])
        for plane, part in zip(self.planes, new, strict=False):
            if Plane(part.shape[1:], part.dtype) != plane:
                raise TypeError(
                    f"model must make keys and values of {plane.dtype} {list(plane.shape)}, as its "
                    f"sizes and weights suggest, got {part.dtype} {list(part.shape[1:])}"
                )
        return x, new

    def _replay(
        self, recorder: Recorder, request: Request, total: int, rows: int, width: int
    ) -> tuple[Tensor, Write] | None:
        values, batch = request.values, len(request.histories)
        form = (total, values.shape[1], values.dtype, len(request.times), request.candidates)
        key, staged = (rows, width, *form), self._plan(request, total, rows, width)
        if (graph := self._graphs.get(key)) is None:
            if self._failures[key] >= _MOST_FAILURES or len(self._graphs) >= _MOST_GRAPHS:
                return None
            with torch.inference_mode(False), torch.no_grad():
                buffers = self._buffers.get(form) or _new_buffers(request, total)
                plan = staged.to(self.device, copy=True)
                graph = self._record(recorder, buffers, plan, rows, request.candidates)
            if graph is None:
                self._failures[key] += 1
                return None
            self._buffers[form], self._graphs[key] = buffers, graph
        buffers, count = graph.buffers, values.shape[0]
        graph.plan.copy_(staged, non_blocking=True)
        if batch > 1:
            graph.plan[: batch + 1].copy_(request.offsets)
        for padded, given in zip(buffers.inputs, (values, *request.times), strict=True):
            padded[:count].copy_(given)
        recorder.replay(graph.layers)

        def write(slots: np.ndarray) -> None:
            """Only the next call waits for this, and the events' output does not."""
            padded = np.full(total, self._spare, np.int64)
            padded[:count] = slots
            recorder.replay_aside(graph.write, self._stream, buffers.slots, padded)

        return buffers.out[:count].clone(), write

    def _record(
        self, recorder: Recorder, buffers: _Buffers, plan: Tensor, rows: int, candidates: bool
    ) -> _Graph | None:
        """The write reads what the layers leave in the graphs' memory, so none may run between."""
        x, *times = buffers.inputs
        step = self._after(_step(_sections(plan, rows)[0], times, candidates), plan, rows)
        new: list[Tensor] = []

        def run() -> None:
            new.clear()
            out, new[:] = self._layers(x, step, lambda part: part)
            buffers.out.copy_(out)

        def write() -> None:
            for group, members in self._groups:
                if members[0] < len(new):
                    group.index_copy_(1, buffers.slots, torch.stack([new[n] for n in members]))

        if (layers := recorder.record(run)) is None:
            return None
        if candidates:
            return _Graph(buffers, plan, layers, None)
        buffers.slots.fill_(self._spare)  # Recording runs it once.
        stored = recorder.record(write)
        return None if stored is None else _Graph(buffers, plan, layers, stored)
