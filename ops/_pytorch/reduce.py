"""Reductions within rows and scatters, both by the slot that each item goes to."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._core.keys import comparable, from_comparable
from .._core.rows import flat_slots, item_rows, sort_ids, tiles, trusted
from .._core.tensors import accumulator, into, summable
from .host import on_host

# Each term of a float32 sum taken in order adds to its error, so longer ones go on in float64.
SHORT_SUM = 32


def _index_add(values: Tensor, slots: Tensor, size: int) -> Tensor:
    return values.new_zeros((size, values.shape[1])).index_add_(0, slots, values)


def widest(values: Tensor) -> Tensor:
    if values.is_mps:  # It has no float64.
        return values
    inexact = values.is_floating_point() or values.is_complex()
    return values.to(torch.promote_types(values.dtype, torch.float64)) if inexact else values


def in_short_runs(add_runs: Callable[[Tensor], Tensor], offsets: Tensor, total: int) -> Tensor:
    """Each row's sum on a CPU, where `add_runs` sums in order between any offsets it is given."""
    lengths = offsets.diff()
    if int(lengths.max()) <= SHORT_SUM:
        return add_runs(offsets)
    filled = lengths.nonzero()[:, 0]  # A large table's gradient has few such rows.
    rows, ends = tiles(offsets.unique_consecutive(), total, SHORT_SUM)
    parts = add_runs(ends)
    sums = _index_add(parts.double(), rows, len(filled)).to(parts.dtype)
    return sums.new_zeros(len(lengths), sums.shape[1]).index_copy_(0, filled, sums)


def bags(values: Tensor, order: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sums of `values[order]` between `offsets`. On a CPU, several times as fast as index_add_."""

    def add_runs(ends: Tensor) -> Tensor:
        return embedding_bag(order, values, ends[:-1], mode="sum", per_sample_weights=weights)

    return in_short_runs(add_runs, offsets, len(order)) if on_host(values) else add_runs(offsets)


def slot_sums(values: Tensor, slots: Tensor, size: int) -> Tensor:
    """`[size, width]` sums of `values [items, width]`, in float32 or int64 at least."""
    values = summable(values)
    if on_host(values) and values.is_floating_point():
        if not values.numel() or int(slots.bincount().max()) <= SHORT_SUM:
            return _index_add(values, slots, size)
        return bags(values, *sort_ids(slots, size))
    return _index_add(widest(values), slots, size).to(values.dtype)


def add_to_slots(out: Tensor, slots: Tensor, values: Tensor) -> Tensor:
    """`out.index_add_(0, slots, values)`, which on a CPU stays accurate if a slot is popular."""
    if on_host(out):
        slots, groups = slots.unique(return_inverse=True)
        values = slot_sums(values, groups, len(slots))
    return out.index_add_(0, slots, values)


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
