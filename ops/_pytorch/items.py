"""Numbering items, and copying them by their places, as index operations."""

import torch
from torch import Tensor

from .._core.checks import is_traced, on_host
from .._core.rows import item_rows, locate, trusted, within
from .._core.runs import side_offsets
from .._core.tensors import as_matrix, select_into, words
from .memory import about_to_fill


def ramps(out: Tensor, firsts: Tensor, step: int, offsets: Tensor) -> Tensor:
    """Fill each row b of `out` with `firsts[b]`, `firsts[b] + step` and so on."""
    total = out.shape[0]
    bases = firsts - step * offsets[:-1]
    if not on_host(out):
        items = torch.arange(total, device=out.device)
        return out.copy_(bases[item_rows(offsets, total)] + step * items)
    # The running sum of the differences takes no pass but this one over the items.
    started = int(torch.searchsorted(offsets, total))
    about_to_fill(out).fill_(step)
    out[0] = bases[0]
    return out.index_add_(0, offsets[1:started], bases[:started].diff()).cumsum_(0)


def number(out: Tensor, offsets: Tensor, by: str) -> None:
    offsets = trusted(offsets, out.shape[0])
    lengths = offsets.diff()
    if by == "row":
        ramps(out, torch.arange(lengths.shape[0], device=out.device), 0, offsets)
    elif by == "place":
        ramps(out, torch.zeros_like(lengths), 1, offsets)
    else:
        ramps(out, lengths - 1, -1, offsets)


def _copy(
    out: Tensor, values: Tensor, offsets: Tensor, rows: Tensor, places: Tensor, fill: Tensor | None
) -> None:
    """Copy the items at `places` of `rows`, or the row's fill where it has no such place."""
    out, values = as_matrix(out), as_matrix(values)
    real = (places >= 0) & (places < offsets.diff().index_select(0, rows))
    items, batch = places + offsets.index_select(0, rows), offsets.shape[0] - 1
    fill = values.new_zeros(()).expand(batch, values.shape[1]) if fill is None else as_matrix(fill)
    if not on_host(out) or not values.shape[0]:
        parts = (fill, values) if is_traced(out) else (words(fill), words(values))
        table = torch.cat(parts).view(values.dtype)
        select_into(out, table, within(torch.where(real, items + batch, rows), table.shape[0]))
        return
    select_into(out, values, items.clamp_(0, values.shape[0] - 1))
    missing = real.logical_not_().nonzero()[:, 0]
    words(out).index_copy_(0, missing, words(fill).index_select(0, rows[missing]))


def window(
    out: Tensor,
    target: Tensor | None,
    values: Tensor,
    offsets: Tensor | None,
    *,
    fill: Tensor | None,
    start: int,
    starts: Tensor | None,
    source_from_end: bool,
    target_from_end: bool,
) -> None:
    target = side_offsets(1 if target is None else target, out.shape[0], out)
    offsets = side_offsets(1 if offsets is None else offsets, values.shape[0], values)
    rows, places = locate(target, out.shape[0])
    if target_from_end:
        places = (target.diff() - 1).index_select(0, rows) - places
    places += start if starts is None else (starts.long() + start).index_select(0, rows)
    if source_from_end:
        places = (offsets.diff() - 1).index_select(0, rows) - places
    _copy(out, values, offsets, rows, places, fill)


def gather(out: Tensor, target: Tensor, values: Tensor, offsets: Tensor, index: Tensor) -> None:
    rows = item_rows(trusted(target, out.shape[0]), out.shape[0])
    _copy(out, values, trusted(offsets, values.shape[0]), rows, index.long(), None)
