"""Numbering items, and copying them by their places. Programs tile the result's items evenly."""

import functools

import triton.language as tl
from torch import Tensor

from .._core.tensors import contiguous
from .copy import NATIVE, own_tile, tiling, word_matrix
from .launch import Constants, Launcher, aligned, alignment, cdiv
from .rows import find_rows, row_bounds

_NUMBERS = 1024


@Launcher
def _number_kernel(
    out: tl.tensor,
    offsets: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    BY: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """A program writes the row or the place of each of `ITEMS` items."""
    first = tl.program_id(0).to(tl.int64) * ITEMS
    items = first + tl.arange(0, ITEMS)
    rows = find_rows(first, batch, offsets, None, 0, ITEMS)
    if BY == "row":
        numbers = rows.to(tl.int64)
    elif BY == "place":
        numbers = items - tl.load(offsets + rows)
    else:
        numbers = tl.load(offsets + rows + 1) - items - 1
    tl.store(out + items, numbers, items < total)


@Launcher
def _places_copy_kernel(
    out: tl.tensor,
    values: tl.tensor,
    target: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    starts: tl.tensor,
    fill: tl.tensor,
    batch: tl.int64,
    count: tl.int64,
    total: tl.int64,
    start: tl.int64,
    stride: tl.int64,
    fill_stride: tl.int64,
    step: tl.tensor,
    fill_step: tl.tensor,
    SOURCE_FROM_END: tl.constexpr,
    TARGET_FROM_END: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes one tile of the `count` output items, each from a place in its source row.

    That place is the item's `index`, or else its own place moved by `start` and its row's `starts`.
    A side without offsets has one item a row.
    """
    first, items, columns = own_tile(WIDTH, ITEMS, COLUMNS)
    if target is None:
        rows = tl.minimum(items, batch - 1)
        places = tl.zeros_like(items)
    else:
        rows = find_rows(first, batch, target, None, 0, ITEMS).to(tl.int64)
        if index is not None:
            places = tl.load(index + items, items < count, other=0).to(tl.int64)
        elif TARGET_FROM_END:
            places = tl.load(target + rows + 1) - items - 1
        else:
            places = items - tl.load(target + rows)
    places += start
    if starts is not None:
        places += tl.load(starts + rows)
    if source is None:
        low, high = rows, rows + 1
    else:
        low, high = row_bounds(rows, source, total)
    item = high - 1 - places if SOURCE_FROM_END else low + places
    mask = (items < count)[:, None] & (columns < WIDTH)
    real = ((places >= 0) & (places < high - low))[:, None]
    tile = tl.load(values + item[:, None] * aligned(stride, ALIGN) + columns * step, mask & real, 0)
    if fill is not None:
        filler = fill + rows[:, None] * aligned(fill_stride, ALIGN) + columns * fill_step
        tile = tl.where(real, tile, tl.load(filler, mask & ~real))
    tl.store(out + items[:, None] * WIDTH + columns, tile, mask)


@functools.cache
def _numbering(by: str) -> Constants:
    return Constants(BY=by, ITEMS=_NUMBERS)


def number(out: Tensor, offsets: Tensor, by: str) -> None:
    total, batch = out.shape[0], offsets.shape[0] - 1
    _number_kernel.launch(cdiv(total, _NUMBERS), (out, offsets, batch, total), _numbering(by))


def _lines(values: Tensor) -> tuple[Tensor, int, int, int]:
    """`word_matrix(values)`, its width and its two strides. A vector is spared the view."""
    if values.ndim == 1 and values.dtype in NATIVE:
        return values, 1, values.stride()[0], 1
    values = word_matrix(values)
    stride, step = values.stride()
    return values, values.shape[1], stride, step


@functools.cache
def _plan(
    width: int, size: int, align: int, source_from_end: bool, target_from_end: bool
) -> tuple[int, int, Constants]:
    items, across, constants = tiling(width, size)
    ends = dict(SOURCE_FROM_END=source_from_end, TARGET_FROM_END=target_from_end)
    return items, across, Constants(**ends, ALIGN=align, **constants)


def window(
    out: Tensor,
    target: Tensor | None,
    values: Tensor,
    offsets: Tensor | None,
    *,
    index: Tensor | None = None,
    fill: Tensor | None = None,
    start: int = 0,
    starts: Tensor | None = None,
    source_from_end: bool = False,
    target_from_end: bool = False,
) -> None:
    out, count = _lines(out)[0], out.shape[0]
    values, width, stride, step = _lines(values)
    fill, _, fill_stride, fill_step = (None, 0, 0, 0) if fill is None else _lines(fill)
    batch = count if target is None else target.shape[0] - 1
    layout = (width, out.element_size(), alignment(stride, fill_stride))
    items, across, constants = _plan(*layout, source_from_end, target_from_end)
    tensors = (out, values, *contiguous(target, offsets, index, starts), fill)
    scalars = (batch, count, values.shape[0], start, stride, fill_stride, step, fill_step)
    _places_copy_kernel.launch(cdiv(count, items) * across, tensors + scalars, constants)


def gather(out: Tensor, target: Tensor, values: Tensor, offsets: Tensor, index: Tensor) -> None:
    window(out, target, values, offsets, index=index)
