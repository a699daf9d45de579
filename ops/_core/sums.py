"""Sums by slot, in torch's own operators, that stay accurate however many terms a slot gets."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .checks import on_host
from .rows import sort_ids, tiles
from .tensors import inexact, summable

# Each term of a float32 sum taken in order adds to its error, so longer ones go on in float64.
SHORT_SUM = 32


def _index_add(values: Tensor, slots: Tensor, size: int) -> Tensor:
    return values.new_zeros((size, values.shape[1])).index_add_(0, slots, values)


def widest(values: Tensor) -> Tensor:
    if values.is_mps or not inexact(values):  # That device has no float64.
        return values
    return values.to(torch.promote_types(values.dtype, torch.float64))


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
