"""Reductions within rows and scatters, both by the slot that each item goes to."""

import torch
from torch import Tensor

from .._core.checks import on_host
from .._core.keys import comparable, from_comparable
from .._core.rows import flat_slots, item_rows, trusted
from .._core.sums import bags, slot_sums
from .._core.tensors import accumulator, into, summable


def _row_sums(values: Tensor, offsets: Tensor) -> Tensor:
    total = values.shape[0]
    if on_host(values) and values.is_floating_point():
        return bags(summable(values), torch.arange(total), offsets)
    return slot_sums(values, item_rows(offsets, total), offsets.shape[0] - 1)


def _extremes(values: Tensor, slots: Tensor, size: int, reduction: str = "max") -> Tensor:
    peaks = comparable(values.new_zeros((size, values.shape[1])))
    slots = slots[:, None].expand_as(values)
    peaks.scatter_reduce_(0, slots, comparable(values), f"a{reduction}", include_self=False)
    return from_comparable(peaks, values.dtype)


def by_slot(values: Tensor, slots: Tensor, size: int, reduction: str) -> Tensor:
    return (_extremes if reduction == "max" else slot_sums)(values, slots, size)


def _finite_peaks(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's maximum, held to what can be taken off its items; and each item's row."""
    rows, limits = item_rows(offsets, values.shape[0]), torch.finfo(values.dtype)
    return _extremes(values, rows, offsets.shape[0] - 1).clamp_(limits.min, limits.max), rows


def _max_backward(out: Tensor, grad: Tensor, values: Tensor, slots: Tensor, shared: bool) -> None:
    peaks = _extremes(values, slots, grad.shape[0])
    tied = values == peaks.index_select(0, slots)
    if shared:
        grad = grad / slot_sums(tied.float(), slots, grad.shape[0])
    out.copy_(grad.index_select(0, slots)).masked_fill_(~tied, 0)
    out.masked_fill_(peaks.isnan().index_select(0, slots), torch.nan)


def store_sums(out: Tensor, sums: Tensor, offsets: Tensor, reduction: str) -> None:
    """Store each row's sum, or its mean."""
    out.copy_(sums.div_(offsets.diff().clamp_(min=1)[:, None]) if reduction == "mean" else sums)


def reduce_rows(out: Tensor, values: Tensor, offsets: Tensor, reduction: str) -> None:
    offsets = trusted(offsets, values.shape[0])
    if reduction in ("max", "min"):
        out.copy_(_extremes(values, item_rows(offsets, values.shape[0]), out.shape[0], reduction))
    elif reduction == "logsumexp":
        values = summable(values)
        peaks, rows = _finite_peaks(values, offsets)
        terms = (values - peaks.index_select(0, rows)).exp_()
        out.copy_(_row_sums(terms, offsets).log_().add_(peaks))
    else:
        store_sums(out, _row_sums(values, offsets), offsets, reduction)


def row_max_backward(out: Tensor, grad: Tensor, values: Tensor, offsets: Tensor) -> None:
    total = values.shape[0]
    _max_backward(out, grad, values, item_rows(trusted(offsets, total), total), True)


def _below_peaks(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    values = summable(values)
    peaks, rows = _finite_peaks(values, offsets)
    gaps = peaks.index_select(0, rows)
    return into(gaps, torch.sub, values, gaps), rows


# In these two, the peak's own term makes a sum at least 1, unless the row is all masked.
def softmax(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    offsets = trusted(offsets, values.shape[0])
    gaps, rows = _below_peaks(values, offsets)
    terms = gaps.exp_()
    into(out, torch.div, terms, _row_sums(terms, offsets).clamp_(min=1).index_select(0, rows))


def log_softmax(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    offsets = trusted(offsets, values.shape[0])
    gaps, rows = _below_peaks(values, offsets)
    logs = _row_sums(gaps.exp(), offsets).clamp_(min=1).log_()
    into(out, torch.sub, gaps, logs.index_select(0, rows))


def softmax_backward(out: Tensor, grad: Tensor, result: Tensor, offsets: Tensor) -> None:
    offsets, result = trusted(offsets, grad.shape[0]), result.to(accumulator(grad.dtype))
    terms = result * grad
    totals = _row_sums(terms, offsets).index_select(0, item_rows(offsets, grad.shape[0]))
    torch.addcmul(terms, result, totals, value=-1, out=out)


def scatter(out: Tensor, data: Tensor, indices: Tensor, reduction: str) -> None:
    slots = flat_slots(indices, out.shape[0] // indices.shape[0])
    out.copy_(by_slot(data, slots, out.shape[0], reduction))


def scatter_max_backward(
    out: Tensor, grad: Tensor, data: Tensor, indices: Tensor, shared: bool
) -> None:
    _max_backward(out, grad, data, flat_slots(indices, grad.shape[0] // indices.shape[0]), shared)
