"""Serving requests of varying size through a few CUDA graphs.

A graph's shapes are fixed, so a request is padded to them with spare rows of zeros, whose results
are cut off again. Every tensor that is padded or cut runs along one of a few axes: axis 0 counts
rows, and each further axis counts the items of JaggedTensors that have the same offsets.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._flat import check_examples
from ._tensor import JaggedTensor, is_jagged, wrap


class GraphRunner:
    """Calls `model` without gradients, replaying a CUDA graph when a request fits one.

    The model must not sync, must keep rows independent, and must return JaggedTensors, or tensors
    with one entry for each row or for each item of an argument. Requests that are too large or
    unlike the example run eagerly, as all do on a CPU; `replays` and `eager_calls` count each kind.
    Results are copies. A call syncs only to trim a JaggedTensor result whose offsets are not an
    argument's.

    Args:
        example_args: Arguments on the model's device, at least one a JaggedTensor. A tensor whose
            length is their batch size or one of their totals may vary with it.
        sizes: `(batch_size, total)` for each graph: the largest request that it takes. `total`
            may be a tuple, with one entry for each JaggedTensor.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        example_args: Sequence[Any],
        sizes: Sequence[tuple[int, int | Sequence[int]]],
    ) -> None:
        check_examples(example_args)
        self.model = model
        self.replays = self.eager_calls = 0
        self._example, self._spec = pytree.tree_flatten(tuple(example_args), is_jagged)
        self._axes = _find_axes(self._example)
        self._device = next(x for x in self._example if isinstance(x, JaggedTensor)).device
        kind = self._device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._lock = threading.Lock()
        limits = sorted((self._limits(size) for size in sizes), key=sum, reverse=True)
        self._recorder = _recorder(self._device)
        self._graphs: list[_Graph] = []
        if self._recorder is not None:
            # The largest comes first, so that the others reuse its memory.
            with torch.inference_mode(False), torch.no_grad():
                for limit in limits:
                    padded = _Padded(self._example, self._axes, limit)
                    self._graphs.insert(0, _Graph(padded, self._run, self._recorder))

    def __call__(self, *args: Any) -> Any:
        leaves, spec = pytree.tree_flatten(args, is_jagged)
        counts = self._counts(leaves) if self._graphs and spec == self._spec else None
        if counts is not None:
            for graph in self._graphs:
                if all(map(int.__le__, counts, graph.padded.limits)):
                    with self._lock, torch.no_grad():
                        self.replays += 1
                        return graph.serve(leaves, counts)
        with self._lock:
            self.eager_calls += 1
        moved = [x.to(self._device) if isinstance(x, (Tensor, JaggedTensor)) else x for x in leaves]
        return self._run(moved, spec)

    def _run(self, leaves: list[Any], spec: Any = None) -> Any:
        # A graph must cast the weights itself: autocast frees the casts that it caches.
        autocast = torch.autocast(self._device.type, *self._autocast, cache_enabled=False)
        with torch.no_grad(), autocast:
            return self.model(*pytree.tree_unflatten(leaves, self._spec if spec is None else spec))

    def _limits(self, size: Any) -> list[int]:
        """The most that a graph of this size takes along each axis."""
        pairs = zip(self._example, self._axes, strict=True)
        axes = [axis or 0 for x, axis in pairs if isinstance(x, JaggedTensor)]
        batch, total = size if isinstance(size, Sequence) and len(size) == 2 else (None, None)
        totals: list[Any] = list(total) if isinstance(total, Sequence) else [total] * len(axes)
        if len(totals) != len(axes) or not all(type(n) is int and n > 0 for n in (batch, *totals)):
            raise ValueError(
                "sizes must hold pairs (batch_size, total) of positive ints, where total may be a "
                f"tuple of {len(axes)}, got {size!r}"
            )
        limits: list[Any] = [batch] + [0] * max(axes)
        for axis, count in zip(axes, totals, strict=True):
            limits[axis] = max(limits[axis], count)
        return limits

    def _counts(self, leaves: list[Any]) -> list[int] | None:
        """A request's size along each axis, or None if it is unlike the example."""
        counts: dict[int, int] = {}
        for leaf, example, axis in zip(leaves, self._example, self._axes, strict=True):
            if isinstance(example, JaggedTensor):
                if not isinstance(leaf, JaggedTensor):
                    return None
                if counts.setdefault(0, batch := leaf.batch_size) != batch:
                    return None
                leaf, example = leaf.values, example.values
            if not isinstance(example, Tensor):
                if type(leaf) is not type(example) or leaf != example:
                    return None
            elif not isinstance(leaf, Tensor) or leaf.dtype != example.dtype:
                return None
            elif axis is None:
                if leaf.shape != example.shape:
                    return None
            elif not leaf.ndim or leaf.shape[1:] != example.shape[1:]:
                return None
            elif counts.setdefault(axis, leaf.shape[0]) != leaf.shape[0]:
                return None
        return [counts[axis] for axis in range(len(counts))]


def _find_axes(leaves: list[Any]) -> list[int | None]:
    """The axis along which each leaf's values run, or None for one of fixed shape."""
    jagged = [x for x in leaves if isinstance(x, JaggedTensor)]
    if not jagged:
        raise ValueError("example_args must hold a JaggedTensor, got none")
    if len(batches := sorted({x.batch_size for x in jagged})) > 1:
        raise ValueError(f"example_args must share one batch size, got {batches}")
    offsets = list(dict.fromkeys(tuple(x.offsets.tolist()) for x in jagged))
    counts = [jagged[0].batch_size, *(ends[-1] for ends in offsets)]
    axes: list[int | None] = []
    for leaf in leaves:
        if isinstance(leaf, JaggedTensor):
            axes.append(1 + offsets.index(tuple(leaf.offsets.tolist())))
        elif isinstance(leaf, Tensor) and leaf.ndim and len(leaf) in counts:
            if counts.count(len(leaf)) > 1:
                raise ValueError(
                    "example_args must have a batch size and totals that differ, to show which a "
                    f"tensor of shape {list(leaf.shape)} follows, got {counts}"
                )
            axes.append(counts.index(len(leaf)))
        else:
            axes.append(None)
    return axes


class _Padded:
    """A graph's inputs, which take any request within `limits`."""

    def __init__(self, example: list[Any], axes: list[int | None], limits: list[int]) -> None:
        self.limits, self._axes = limits, axes
        # There are as many spare rows as real ones, so none is longer than the mean row of a full
        # request. One long row would cost attention its length squared.
        spare, rows = limits[0], 2 * limits[0]
        self.sizes = [rows]
        for limit in limits[1:]:
            while limit in (*self.sizes, rows + 1):  # A result's length must tell its axis.
                limit += 1
            self.sizes.append(limit)
        self._filled = [0] * len(limits)
        self._spare_ends: dict[int, Tensor] = {}
        self.leaves = list(example)
        for index, (leaf, axis) in enumerate(zip(example, axes, strict=True)):
            data = leaf.values if isinstance(leaf, JaggedTensor) else leaf
            if axis is not None:
                self.leaves[index] = data.new_zeros((self.sizes[axis], *data.shape[1:]))
            elif isinstance(leaf, Tensor):
                self.leaves[index] = leaf.clone()
            if isinstance(leaf, JaggedTensor) and axis is not None:
                ends = [max(row - spare, 0) * self.sizes[axis] // spare for row in range(rows + 1)]
                self._spare_ends[index] = leaf.offsets.new_tensor(ends)
                self.leaves[index] = wrap(self.leaves[index], leaf.offsets.new_tensor(ends))

    def load(self, leaves: list[Any], counts: list[int]) -> None:
        for index, axis in enumerate(self._axes):
            source, target = leaves[index], self.leaves[index]
            if axis is None:
                if isinstance(target, Tensor):
                    target.copy_(source)
                continue
            count = counts[axis]
            if isinstance(target, JaggedTensor):
                torch.clamp(self._spare_ends[index], min=count, out=target.offsets)
                target.offsets[: counts[0] + 1].copy_(source.offsets)
                source, target = source.values, target.values
            target[:count].copy_(source)
            if self._filled[axis] > count:
                target[count : self._filled[axis]].zero_()
        self._filled = counts

    def trimmer(self, result: Any) -> Callable[[list[int]], Any]:
        """A function that copies the real part of `result`, given a request's counts."""
        rows = self.sizes[0]
        if isinstance(result, JaggedTensor) and result.batch_size == rows:
            values, offsets = result.values, result.offsets
            pairs = zip(self.leaves, self._axes, strict=True)
            known = next((a for x, a in pairs if getattr(x, "offsets", None) is offsets), None)

            def trim(counts: list[int]) -> JaggedTensor:
                total = int(offsets[counts[0]]) if known is None else counts[known]
                return wrap(values[:total].clone(), offsets[: counts[0] + 1].clone())

            return trim
        if not isinstance(result, (Tensor, JaggedTensor)):
            return lambda counts: result
        if isinstance(result, Tensor) and result.ndim and len(result) in (*self.sizes, rows + 1):
            # A flat graph returns offsets as a plain tensor, with one entry more than the rows.
            ends = len(result) == rows + 1
            axis = 0 if ends else self.sizes.index(len(result))
            return lambda counts: result[: counts[axis] + ends].clone()
        found = (
            f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"{len(result)} rows"
        )
        raise ValueError(
            f"model must return one entry for each of its {rows} rows or each item of an argument "
            f"({', '.join(map(str, self.sizes[1:]))}), so that padding can be cut off, got {found}"
        )


class _Recorder:
    """Captures graphs that share one memory pool, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._side = torch.cuda.Stream(device)
        self._last = torch.cuda.current_stream(device)

    def record(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Return a function that replays `call`, and the results that it overwrites."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            self._side.wait_stream(self._last)
            with torch.cuda.stream(self._side):
                call()  # Compiles the kernels, which a capture cannot do.
                with _no_syncs():
                    call()
            with torch.cuda.graph(graph, self._pool, self._side, capture_error_mode="thread_local"):
                results = call()
            self._last.wait_stream(self._side)
        return graph.replay, results

    def take_turn(self) -> None:
        """Make the current stream wait for the last replay, if that was on another."""
        stream = torch.cuda.current_stream(self._device)
        if stream != self._last:
            stream.wait_stream(self._last)
            self._last = stream


def _recorder(device: torch.device) -> _Recorder | None:
    return _Recorder(device) if device.type == "cuda" else None


@contextlib.contextmanager
def _no_syncs() -> Iterator[None]:
    """Turn a sync into an error now, as one during a capture leaves CUDA in a bad state."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        raise ValueError(
            "model must not sync, to be captured in a CUDA graph, got a call that does (see "
            "above); pass total= or max_len= to ops that take them, and check=False to constructors"
        ) from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class _Graph:
    def __init__(
        self, padded: _Padded, run: Callable[[list[Any]], Any], recorder: _Recorder
    ) -> None:
        self.padded, self._recorder = padded, recorder
        self._replay, results = recorder.record(lambda: run(padded.leaves))
        leaves, self._spec = pytree.tree_flatten(results, is_jagged)
        self._trimmers = [padded.trimmer(leaf) for leaf in leaves]

    def serve(self, leaves: list[Any], counts: list[int]) -> Any:
        self._recorder.take_turn()
        self.padded.load(leaves, counts)
        self._replay()
        return pytree.tree_unflatten([trim(counts) for trim in self._trimmers], self._spec)
