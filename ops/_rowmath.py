"""Reductions and softmax within rows, and their adjoint, which repeats an entry over its row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import FLOATS, Backends
from ._core.define import Gradients, Saved, Scalar, Shape, Size, define
from ._core.tensors import accumulator, as_matrix

GATHER = Backends("gather")
_BROADCAST = Backends("gather", triton=None)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
NUMBERS = (*FLOATS, *_SIGNED, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
REDUCE = Backends("reduce", triton=NUMBERS, fbgemm=FLOATS)
# FBGEMM has only sums and softmax within rows.
SCATTER = Backends("reduce", triton=NUMBERS)
_REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp")


def check_reduction(reduction: str, name: str, values: Tensor, known: Sequence[str]) -> torch.dtype:
    """Check that `reduction` is a `known` one that suits `values`; return its result's dtype."""
    if reduction not in known:
        raise ValueError(f"reduction must be one of {', '.join(known)}, got {reduction!r}")
    dtype = values.dtype
    if dtype.is_complex and reduction != "logsumexp":
        if reduction in ("max", "min"):
            raise TypeError(f"{name} must be real to have an order, got {dtype}")
    elif dtype.is_floating_point or reduction in ("mean", "logsumexp"):
        checks.check_floating(name, values)
    elif reduction == "sum":
        return torch.int64
    return dtype


def rewrite_rows(fill: Callable[..., None], out: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    """Check the offsets, and have a back end `fill` each row of `out` from that of `values`."""
    checks.verify_offsets("offsets", offsets, out.shape[0])
    if not checks.any_empty(out) and not checks.known(offsets.shape[0] == 1):
        fill(as_matrix(out), as_matrix(values), offsets.contiguous())
    return out


class ReduceRows(NamedTuple):
    values: Tensor
    offsets: Tensor
    reduction: str
    kernel: str

    def _check(self) -> tuple[int, torch.dtype]:
        batch = checks.check_jagged(self.values, self.offsets)
        return batch, check_reduction(self.reduction, "values", self.values, _REDUCTIONS)

    def fake(self) -> Tensor:
        batch, dtype = self._check()
        return self.values.new_empty(batch, *self.values.shape[1:], dtype=dtype)

    def run(self) -> Tensor:
        values, offsets, reduction = self.values, self.offsets, self.reduction
        (batch, dtype), (total, *dims) = self._check(), values.shape
        out = lines = values.new_empty(batch, *dims, dtype=dtype)
        checks.verify_offsets("offsets", offsets, total)
        backend = (REDUCE if reduction in ("sum", "mean") else SCATTER).choose(self.kernel, values)
        if checks.any_empty(values, out):
            return out.fill_(-torch.inf) if reduction == "logsumexp" else out.zero_()
        if len(dims) != 1:
            lines, values = as_matrix(out), as_matrix(values)
        backend.reduce_rows(lines, values, offsets.contiguous(), reduction)
        return out

    def save(self, output: Tensor) -> Saved:
        values = None if self.reduction in ("sum", "mean") else self.values
        return dict(values=values, shape=self.values.shape)

    @staticmethod
    def backward(
        grad: Tensor, values: Tensor, offsets: Tensor, shape: Shape, reduction: str, kernel: str
    ) -> Gradients:
        if reduction in ("max", "min"):
            items = values if reduction == "max" else -values
            return dict(values=_max_backward(grad, items, offsets, kernel))
        if reduction == "logsumexp":
            shares = row_softmax(values, offsets, kernel)
            return dict(values=shares * _broadcast_rows(grad, offsets, shape, kernel))
        if reduction == "mean":
            lengths = offsets.diff().clamp(min=1).view(-1, *[1] * (grad.ndim - 1))
            grad = (grad.to(accumulator(grad.dtype)) / lengths).to(grad.dtype)
        return dict(values=_broadcast_rows(grad, offsets, shape, kernel))


class RowMaxBackward(NamedTuple):
    grad: Tensor
    values: Tensor
    offsets: Tensor
    kernel: str

    def fake(self) -> Tensor:
        batch = checks.check_jagged(self.values, self.offsets)
        checks.check_shape("grad", self.grad, batch, *self.values.shape[1:])
        checks.check_dtype("grad", self.grad, self.values)
        return self.values.new_empty(self.values.shape)

    def run(self) -> Tensor:
        out = self.fake()
        if not checks.any_empty(out, self.grad):
            matrices = map(as_matrix, (out, self.grad, self.values))
            SCATTER.choose(self.kernel, out).row_max_backward(*matrices, self.offsets.contiguous())
        return out

    @staticmethod
    def backward(upstream: Tensor, call: "RowMaxBackward") -> Gradients:
        shares = _max_backward(*call._replace(grad=torch.ones_like(call.grad)))
        return dict(grad=row_sum(upstream * shares, call.offsets, call.kernel))


class BroadcastRows(NamedTuple):
    """Each row's entry for each of its items, where the items have `shape`; or a scalar's copy.

    `entries` is `[B, *dims]`, or `[B, 1, *dims]` as `keepdim=True` gives.
    """

    entries: Tensor
    offsets: Tensor
    shape: Shape
    kernel: str

    def fake(self) -> Tensor:
        entries = self.entries
        if not isinstance(entries, Tensor):
            wide = {float: torch.float64, complex: torch.complex128}
            return torch.full(
                (), entries, dtype=wide.get(type(entries)), device=self.offsets.device
            )
        if entries.ndim == 0:
            return entries.clone()
        return entries.new_empty(self.shape[0], *self.one_a_row().shape[1:])

    def one_a_row(self) -> Tensor:
        """Check the entries, and return them as `[B, *dims]`."""
        entries, shape = self.entries, self.shape
        if entries.ndim == len(shape) + 1 and entries.shape[1] == 1:
            entries = entries[:, 0]
        batch = checks.check_offsets("offsets", self.offsets, self.offsets)
        checks.check_device("the other operand", entries, self.offsets)
        fits = entries.ndim == len(shape) and not checks.known(entries.shape[0] != batch)
        for pair in zip(entries.shape[1:], shape[1:], strict=False):
            sizes = (pair[0] != pair[1], pair[0] != 1, pair[1] != 1)
            fits = fits and not all(map(checks.known, sizes))
        if not fits:
            raise ValueError(
                f"the other operand must have one entry a row, of shape {[batch, *shape[1:]]} or "
                f"with 1 for a later axis, got {list(entries.shape)}"
            )
        return entries

    def run(self) -> Tensor:
        out, entries = self.fake(), self.entries
        if out.ndim:
            checks.verify_offsets("offsets", self.offsets, self.shape[0])
            backend = _BROADCAST.choose(self.kernel, entries)
            if not checks.any_empty(out, entries):
                backend.broadcast(as_matrix(out), as_matrix(entries), self.offsets.contiguous())
        return out

    def save(self, output: Tensor) -> Saved:
        return dict(keepdim=self.entries.ndim > output.ndim)

    @staticmethod
    def backward(grad: Tensor, offsets: Tensor, keepdim: bool, kernel: str) -> Gradients:
        sums = row_sum(grad, offsets, kernel) if grad.ndim else grad
        return dict(entries=sums[:, None] if keepdim else sums)


class RepeatRows(NamedTuple):
    """`BroadcastRows` of entries whose shape need not suit that of any items."""

    entries: Tensor
    offsets: Tensor
    total: Size
    kernel: str

    def _broadcast(self) -> BroadcastRows:
        batch = checks.check_offsets("offsets", self.offsets, self.offsets)
        checks.check_shape("x", self.entries, batch, "...")
        shape = (self.total, *self.entries.shape[1:])
        return BroadcastRows(self.entries, self.offsets, shape, self.kernel)

    def fake(self) -> Tensor:
        return self._broadcast().fake()

    def run(self) -> Tensor:
        return self._broadcast().run()

    @staticmethod
    def backward(grad: Tensor, offsets: Tensor, kernel: str) -> Gradients:
        return dict(entries=row_sum(grad, offsets, kernel))


class RowSoftmax(NamedTuple):
    values: Tensor
    offsets: Tensor
    kernel: str

    def fake(self) -> Tensor:
        checks.check_jagged(self.values, self.offsets)
        checks.check_floating("values", self.values)
        return self.values.new_empty(self.values.shape)

    def run(self) -> Tensor:
        out = self.fake()
        return rewrite_rows(REDUCE.choose(self.kernel, out).softmax, out, self.values, self.offsets)

    def save(self, output: Tensor) -> Saved:
        return dict(result=output)

    @staticmethod
    def backward(grad: Tensor, result: Tensor, offsets: Tensor, kernel: str) -> Gradients:
        return dict(values=_softmax_backward(grad, result, offsets, kernel))


class RowSoftmaxBackward(NamedTuple):
    grad: Tensor
    result: Tensor
    offsets: Tensor
    kernel: str

    def fake(self) -> Tensor:
        checks.check_shape("grad", self.grad, *self.result.shape)
        checks.check_dtype("grad", self.grad, self.result)
        return RowSoftmax(self.result, self.offsets, self.kernel).fake()

    def run(self) -> Tensor:
        out = self.fake()
        if out.numel() and self.offsets.shape[0] > 1:
            matrices = map(as_matrix, (out, self.grad, self.result))
            REDUCE.choose(self.kernel, out).softmax_backward(*matrices, self.offsets.contiguous())
        return out

    @staticmethod
    def backward(
        upstream: Tensor, grad: Tensor, result: Tensor, offsets: Tensor, kernel: str
    ) -> Gradients:
        def average(x: Tensor) -> Tensor:
            return broadcast_rows(row_sum(x * result, offsets, kernel), x, offsets, kernel)

        return dict(
            grad=_softmax_backward(upstream, result, offsets, kernel),
            result=upstream * (grad - average(grad)) - grad * average(upstream),
        )


class RowLogSoftmax(NamedTuple):
    values: Tensor
    offsets: Tensor
    kernel: str

    def fake(self) -> Tensor:
        return RowSoftmax(*self).fake()

    def run(self) -> Tensor:
        out, values = self.fake(), self.values
        return rewrite_rows(SCATTER.choose(self.kernel, out).log_softmax, out, values, self.offsets)

    @staticmethod
    def backward(grad: Tensor, values: Tensor, offsets: Tensor, kernel: str) -> Gradients:
        def summed(x: Tensor) -> Tensor:
            return broadcast_rows(row_sum(x, offsets, kernel), x, offsets, kernel)

        wide = accumulator(grad.dtype)
        shares = row_softmax(values.to(wide), offsets, kernel)
        # The shares add up to 1, or to 0 in a row that is all masked, which gets no gradient.
        return dict(values=grad * summed(shares) - shares * summed(grad.to(wide)))


_reduce_rows = define("reduce_rows", ReduceRows, exportable=True)
_max_backward = define("row_max_backward", RowMaxBackward)
_broadcast_rows = define("broadcast_rows", BroadcastRows, exportable=True)
# A traced graph does not know an operand's type until it runs.
define("broadcast_rows.scalar", BroadcastRows, retyped={"entries": Scalar})
repeat_rows = define("repeat_rows", RepeatRows, exportable=True)
row_softmax = define("row_softmax", RowSoftmax, exportable=True)
row_log_softmax = define("row_log_softmax", RowLogSoftmax, exportable=True)
_softmax_backward = define("row_softmax_backward", RowSoftmaxBackward)


def row_sum(values: Tensor, offsets: Tensor, kernel: str) -> Tensor:
    """Each row's sum, `[B, *dims]`; int64 for integers and bools. Never syncs."""
    return _reduce_rows(values, offsets, "sum", kernel)


def row_mean(values: Tensor, offsets: Tensor, kernel: str) -> Tensor:
    """Each row's mean, `[B, *dims]`; 0 for an empty row. Never syncs."""
    return _reduce_rows(values, offsets, "mean", kernel)


def row_max(values: Tensor, offsets: Tensor, kernel: str) -> Tensor:
    """Each row's maximum, `[B, *dims]`; 0 if it is empty. Ties share its gradient. Never syncs."""
    return _reduce_rows(values, offsets, "max", kernel)


def row_min(values: Tensor, offsets: Tensor, kernel: str) -> Tensor:
    return _reduce_rows(values, offsets, "min", kernel)


def row_logsumexp(values: Tensor, offsets: Tensor, kernel: str) -> Tensor:
    return _reduce_rows(values, offsets, "logsumexp", kernel)


def broadcast_rows(entries: Tensor, values: Tensor, offsets: Tensor, kernel: str) -> Tensor:
    """Repeat `entries [B, *dims]` over the rows of `values`, or copy a scalar. Never syncs."""
    return _broadcast_rows(entries, offsets, values.size(), kernel)
