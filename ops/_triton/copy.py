"""Segment copies. Programs tile the items of one side evenly, whatever rows they belong to."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.rows import sort_ids
from .._core.sizes import certain, constant, larger, positive
from .._core.tensors import flat_items, words
from .._pytorch import copy as reference
from .launch import Constants, Launcher, aligned, alignment, cdiv, power_of_two
from .rows import find_rows, row_bounds, row_start

_MOST_ITEMS = 1024
_SCAN_BLOCK = 2048
_SCAN_LIMIT = 16384  # Past this many rows, torch's scan over the whole GPU beats one program.
NATIVE = {torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64}


@triton.jit
def own_tile(
    WIDTH: tl.constexpr, ITEMS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first item, all its items, and its columns as `[1, COLUMNS]`."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    first = (tl.program_id(0) // across).to(tl.int64) * ITEMS
    columns = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return first, first + tl.arange(0, ITEMS), columns[None, :]


@Launcher
def _scan_kernel(
    offsets: tl.tensor, lengths: tl.tensor, batch: tl.int64, stride: tl.int64, BLOCK: tl.constexpr
) -> None:
    """The one program writes the running total of all lengths."""
    carry = tl.zeros([], tl.int64)
    for first in range(0, batch + 1, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        counts = tl.load(lengths + rows * stride, rows < batch, other=0).to(tl.int64)
        tl.store(offsets + rows, carry + tl.cumsum(counts, 0) - counts, rows <= batch)
        carry += tl.sum(counts)


@Launcher
def _join_kernel(
    whole: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    left_offsets: tl.tensor,
    right_offsets: tl.tensor,
    offsets: tl.tensor,
    batch: tl.int64,
    left_total: tl.int64,
    right_total: tl.int64,
    left_len: tl.int64,
    right_len: tl.int64,
    context: tl.int64,
    whole_stride: tl.int64,
    left_stride: tl.int64,
    right_stride: tl.int64,
    whole_step: tl.tensor,
    left_step: tl.tensor,
    right_step: tl.tensor,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program moves one tile of the whole: to the sides, or from them if it writes `offsets`."""
    first, items, columns = own_tile(WIDTH, ITEMS, COLUMNS)
    rows = find_rows(first, batch, left_offsets, right_offsets, left_len + right_len, ITEMS)
    left_start = row_start(rows, left_offsets, None, left_len, 1)
    after = tl.minimum(rows + 1, batch.to(tl.int32))  # A traced launch may have no rows.
    left_end = row_start(after, left_offsets, None, left_len, 1)
    right_start = row_start(rows, right_offsets, None, right_len, 1)
    lead = tl.minimum(row_start(after, right_offsets, None, right_len, 1) - right_start, context)
    left_item = items - right_start - lead
    in_left = (left_item >= left_start) & (left_item < left_end)
    right_item = items - tl.where(left_item < left_start, left_start, left_end)
    item = tl.where(in_left, left_item, right_item)
    live = (item >= 0) & (item < tl.where(in_left, left_total, right_total))
    mask = (live & (items < left_total + right_total))[:, None] & (columns < WIDTH)
    side = tl.where(
        in_left[:, None],
        left + item[:, None] * aligned(left_stride, ALIGN) + columns * left_step,
        right + item[:, None] * aligned(right_stride, ALIGN) + columns * right_step,
    )
    joined = whole + items[:, None] * aligned(whole_stride, ALIGN) + columns * whole_step
    if offsets is None:
        tl.store(side, tl.load(joined, mask), mask)
    else:
        tl.store(joined, tl.load(side, mask), mask)
        # Writing the joined offsets here saves the host a launch.
        for block in range(tl.program_id(0), batch // 128 + 1, tl.num_programs(0)):
            ends = block * 128 + tl.arange(0, 128)
            starts = row_start(
                tl.minimum(ends, batch), left_offsets, right_offsets, left_len + right_len, 1
            )
            tl.store(offsets + ends, starts, ends <= batch)


@triton.jit
def _from_bits(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype.primitive_bitwidth == 8:
        word = bits.to(tl.int8)
    elif dtype.primitive_bitwidth == 16:
        word = bits.to(tl.int16)
    elif dtype.primitive_bitwidth == 32:
        word = bits.to(tl.int32)
    else:
        word = bits.to(tl.int64)
    return word.to(dtype, bitcast=True)


@Launcher
def _resize_kernel(
    out: tl.tensor,
    values: tl.tensor,
    target: tl.tensor,
    source: tl.tensor,
    picks: tl.tensor,
    batch: tl.int64,
    count: tl.int64,
    target_len: tl.int64,
    size: tl.int64,
    fill: tl.int64,
    row_stride: tl.int64,
    item_stride: tl.int64,
    step: tl.tensor,
    LEFT: tl.constexpr,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes one tile of the `count` output items, from their source rows or `fill`.

    `size` is the total of a jagged source, or the length of a dense one.
    """
    first, items, columns = own_tile(WIDTH, ITEMS, COLUMNS)
    rows = find_rows(first, batch, target, None, target_len, ITEMS)
    place = items - row_start(rows + LEFT, target, None, target_len, 1)
    if picks is not None:
        rows = tl.load(picks + rows)
    if source is None:
        start, end = 0, size
        base = values + rows.to(tl.int64)[:, None] * aligned(row_stride, ALIGN)
    else:
        start, end = row_bounds(rows, source, size)
        base = values
    item = place + (end if LEFT else start)
    mask = (items < count)[:, None] & (columns < WIDTH)
    kept = mask & ((item >= start) & (item < end))[:, None]
    tile = tl.load(base + item[:, None] * aligned(item_stride, ALIGN) + columns * step, kept)
    tile = tl.where(kept, tile, _from_bits(fill, out.dtype.element_ty))
    tl.store(out + items[:, None] * WIDTH + columns, tile, mask)


@Launcher
def _add_selected_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    offsets: tl.tensor,
    picked: tl.tensor,
    order: tl.tensor,
    groups: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    count: tl.int64,
    stride: tl.int64,
    step: tl.tensor,
    ALIGN: tl.constexpr,
    WIDTH: tl.constexpr,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums, for one tile of items, every copy that `select` made of them."""
    first, items, columns = own_tile(WIDTH, ITEMS, COLUMNS)
    rows = find_rows(first, batch, offsets, None, 0, ITEMS)
    place = items - tl.load(offsets + rows)
    group = tl.load(groups + rows)
    copies = tl.load(groups + rows + 1) - group
    mask = (items < total)[:, None] & (columns < WIDTH)
    sums = tl.zeros([ITEMS, COLUMNS], tl.float32)
    for copy in range(tl.max(copies)):
        item = tl.load(picked + tl.load(order + group + copy, copy < copies, other=0)) + place
        live = mask & ((copy < copies) & (item >= 0) & (item < count))[:, None]
        source = grad + item[:, None] * aligned(stride, ALIGN) + columns * step
        sums += tl.load(source, live, other=0.0).to(tl.float32)
    tl.store(out + items[:, None] * WIDTH + columns, sums, mask)


@functools.cache
def tiling(width: int, element_size: int) -> tuple[int, int, dict[str, Any]]:
    """Return the items in a tile, the tiles across an item, and the kernels' constants."""
    # Items that rule out 16-byte loads need more addresses for their bytes, so their tile is small.
    tile_bytes, warps = (4096, 2) if width * element_size % 16 else (16384, 4)
    elements = tile_bytes // element_size
    columns = min(power_of_two(width), elements // 8)
    items = min(elements // columns, _MOST_ITEMS)
    constants = {"WIDTH": width, "ITEMS": items, "COLUMNS": columns, "num_warps": warps}
    return items, cdiv(width, columns), constants


@functools.cache
def _plan(width: int, size: int, align: int, left: bool | None) -> tuple[int, int, Constants]:
    """`tiling` with all the constants of a resize, or of a join if `left` is None."""
    items, across, constants = tiling(width, size)
    side = {} if left is None else {"LEFT": int(left)}
    return items, across, Constants(**side, ALIGN=align, **constants)


def word_matrix(values: Tensor, leading: int = 1) -> Tensor:
    """`values` with one axis after the `leading` ones, in a dtype that Triton knows."""
    if values.dtype not in NATIVE:
        values = words(torch.view_as_real(values) if values.element_size() == 16 else values)
    if values.ndim == leading + 1:
        return values
    return flat_items(values, leading)


def running_total(lengths: Tensor) -> Tensor:
    batch = lengths.shape[0]
    if certain(batch > _SCAN_LIMIT):
        return reference.running_total(lengths)
    offsets = lengths.new_empty(batch + 1)
    _scan_kernel(1, offsets, lengths, batch, lengths.stride(0), BLOCK=_SCAN_BLOCK, num_warps=8)
    return offsets


def concat(
    whole: Tensor,
    offsets: Tensor | None,
    left: Tensor,
    right: Tensor,
    left_rows: Tensor | int,
    right_rows: Tensor | int,
    context: int,
    batch: int = 0,
) -> None:
    """Fill `whole` and `offsets` from the sides; or, given `batch` instead, the sides from it."""
    if offsets is not None:
        batch = offsets.numel() - 1
        if certain(batch == 0) or certain(whole.numel() == 0):  # Only offsets are left to write.
            reference.concat(whole, offsets, left, right, left_rows, right_rows, context)
            return
    if whole.ndim != 2 or whole.dtype not in NATIVE:
        whole, left, right = word_matrix(whole), word_matrix(left), word_matrix(right)
    (total, width), left_total = whole.shape, left.shape[0]
    left_offsets, left_len, right_offsets, right_len = None, left_rows, None, right_rows
    if isinstance(left_rows, Tensor):
        left_offsets, left_len = left_rows.contiguous(), 0
    if isinstance(right_rows, Tensor):
        right_offsets, right_len = right_rows.contiguous(), 0
    (stride, step), (left_stride, left_step) = whole.stride(), left.stride()
    right_stride, right_step = right.stride()
    align = alignment(stride, left_stride, right_stride)
    items, across, constants = _plan(width, whole.element_size(), align, None)
    programs = larger(cdiv(total, items) * across, 0 if offsets is None else 1)
    tensors = (whole, left, right, left_offsets, right_offsets, offsets)
    sizes = (batch, left_total, total - left_total, left_len, right_len, context)
    strides = (stride, left_stride, right_stride, step, left_step, right_step)
    _join_kernel.launch(programs, tensors + sizes + strides, constants)


def split(whole: Tensor, batch: int, *sides: Any) -> None:
    if not certain(batch == 0):
        concat(whole, None, *sides, batch=batch)  # type: ignore[misc]


@constant
def _bits(fill: complex, dtype: torch.dtype) -> int:
    return int(words(torch.full((), fill, dtype=dtype, device="cpu")))


def resize(
    out: Tensor,
    target: Tensor | None,
    values: Tensor,
    source: Tensor | None,
    left: bool,
    fill: float | None,
    picks: Tensor | None = None,
) -> None:
    if fill and values.element_size() == 16:  # The fill would not fit one kernel argument.
        reference.resize(out, target, values, source, left, fill)
        return
    bits = _bits(fill, values.dtype) if fill else 0
    if values.dtype not in NATIVE or out.ndim != (3 if target is None else 2):
        out = word_matrix(out, 2 if target is None else 1)
        values = word_matrix(values, 2 if source is None else 1)
    if target is None:
        batch, target_len, width = out.shape
        count = batch * target_len
    else:
        target = target.contiguous()
        batch, target_len, (count, width) = target.numel() - 1, 0, out.shape
    if source is None:
        size, (row_stride, item_stride, step) = values.shape[1], values.stride()
    else:
        source = source.contiguous()
        size, row_stride, (item_stride, step) = values.shape[0], 0, values.stride()
    align = alignment(row_stride, item_stride)
    items, across, constants = _plan(width, out.element_size(), align, left)
    programs = cdiv(count, items) * across * positive(batch)
    sizes = (batch, count, target_len, size, bits, row_stride, item_stride, step)
    _resize_kernel.launch(programs, (out, values, target, source, picks, *sizes), constants)


def select(out: Tensor, picked: Tensor, values: Tensor, offsets: Tensor, rows: Tensor) -> None:
    resize(out, picked, values, offsets, False, None, rows.contiguous())


def add_selected(out: Tensor, offsets: Tensor, grad: Tensor, picked: Tensor, rows: Tensor) -> None:
    out, grad = word_matrix(out), word_matrix(grad)
    batch, (total, width) = offsets.shape[0] - 1, out.shape
    items, across, constants = tiling(width, 4)
    _add_selected_kernel(
        cdiv(total, items) * across,
        *(out, grad, offsets.contiguous(), picked.contiguous(), *sort_ids(rows, batch)),
        *(batch, total, grad.shape[0], *grad.stride()),
        ALIGN=alignment(grad.stride(0)),
        **constants,
    )
