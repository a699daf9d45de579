"""Segment copies as index operations. Each function fills outputs that the operator allocated."""

import torch
from torch import Tensor

from .._core.checks import any_empty, is_traced
from .._core.rows import item_rows, running_total, spans, trusted, within
from .._core.runs import flat_rows, joined_runs, kept_runs, side_offsets, side_runs
from .._core.sizes import certain
from .._core.sums import slot_sums
from .._core.tensors import as_matrix, select_into, words
from .memory import about_to_fill

__all__ = ["add_selected", "concat", "resize", "running_total", "select", "split"]


def _gather(out: Tensor, values: Tensor, starts: Tensor, offsets: Tensor) -> None:
    """Fill run r of `out`, as trusted `offsets` mark it, from item `starts[r]` of `values` on."""
    torch._check(out.shape[0] >= 0)  # A trace cannot tell, for a size found by subtraction.
    if not any_empty(out, values):
        about_to_fill(out)
        select_into(out, values, within(spans(starts, offsets, out.shape[0]), values.shape[0]))


def concat(
    whole: Tensor,
    offsets: Tensor,
    left: Tensor,
    right: Tensor,
    left_rows: Tensor | int,
    right_rows: Tensor | int,
    context: int,
) -> None:
    batch = offsets.shape[0] - 1
    sides = side_offsets(left_rows, batch, left), side_offsets(right_rows, batch, right)
    offsets.copy_(sides[0] + sides[1])
    if certain(batch == 0) or certain(whole.numel() == 0):
        return
    if is_traced(whole):  # Which side is the larger is not known.
        _gather(whole, torch.cat([left, right]), *joined_runs(*sides, context))
        return
    parts = [
        (words(part), spans(*runs, part.shape[0]))
        for part, runs in zip((left, right), side_runs(*sides, context), strict=True)
    ]
    # Gathering copies a whole item at a time and scattering an element, so the larger side is
    # gathered into every place, and the smaller one then overwrites its own.
    (small, small_places), (large, large_places) = sorted(parts, key=lambda part: part[0].shape[0])
    about_to_fill(whole)
    sources = large_places.new_zeros(whole.shape[0])
    sources.scatter_(0, large_places, torch.arange(large.shape[0], device=large.device))
    torch.index_select(large, 0, sources, out=words(whole))
    words(whole).index_copy_(0, small_places, small)


def split(
    whole: Tensor,
    batch: int,
    left: Tensor,
    right: Tensor,
    left_rows: Tensor | int,
    right_rows: Tensor | int,
    context: int,
) -> None:
    if certain(batch == 0):
        return
    sides = side_offsets(left_rows, batch, left), side_offsets(right_rows, batch, right)
    for part, runs in zip((left, right), side_runs(*sides, context), strict=True):
        _gather(part, whole, *runs)


def resize(
    out: Tensor,
    out_offsets: Tensor | None,
    values: Tensor,
    offsets: Tensor | None,
    left: bool,
    fill: float | None,
) -> None:
    """Cut or pad rows to the lengths of `out`. A `fill` of None promises that no row grows."""
    if not out.numel() or not values.numel():
        out.fill_(fill or 0)
        return
    about_to_fill(out)
    out, target = flat_rows(out, out_offsets)
    values, source = flat_rows(values, offsets)
    kept, target_starts, source_starts = kept_runs(target, source, left)
    if out.is_cpu and (count := int(kept.sum())) < out.shape[0]:
        out.fill_(fill or 0)
        runs = running_total(kept)
        values = words(values)
        if count < values.shape[0]:
            values = values.index_select(0, spans(source_starts, runs, count))
        words(out).index_copy_(0, spans(target_starts, runs, count), values)
        return
    index = spans(source_starts - target_starts + target[:-1], target, out.shape[0])
    if out.is_cpu:
        torch.index_select(words(values), 0, index, out=words(out))
        return
    rows = item_rows(target, out.shape[0])
    inside = (index >= source[rows]) & (index < source[rows + 1])
    gathered = words(values).index_select(0, index.clamp_(0, values.shape[0] - 1))
    torch.where(inside[:, None], gathered, words(out.new_full((1,), fill or 0)), out=words(out))


def select(out: Tensor, picked: Tensor, values: Tensor, offsets: Tensor, rows: Tensor) -> None:
    _gather(out, values, offsets[rows], trusted(picked, out.shape[0]))


def add_selected(out: Tensor, offsets: Tensor, grad: Tensor, picked: Tensor, rows: Tensor) -> None:
    count, total = grad.shape[0], out.shape[0]
    items = within(spans(offsets[rows], trusted(picked, count), count), total)
    as_matrix(out).copy_(slot_sums(as_matrix(grad), items, total))
