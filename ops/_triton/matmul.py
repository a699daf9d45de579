"""Ragged matrix products."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch, short_matmul
from .launch import (
    Launcher,
    aligned,
    alignment,
    cdiv,
    dot_precision,
    is_hopper,
    power_of_two,
    processors,
)
from .rows import find_row, find_tile, row_bounds
from .short_matmul import LONGEST
from .tiles import describe, load_tile, row_descriptor, store_tile, suits_tma, unit_step


class _Tiles(NamedTuple):
    items: int
    k: int
    n: int
    warps: int
    stages: int


@triton.jit
def _later_chunk(
    slot: tl.tensor, batch: tl.tensor, offsets: tl.tensor, total: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The row, its bounds, and the first item of a chunk that starts in `[slot * chunk, ...)`.

    Each span of `chunk` items sees at most one chunk start that is not its row's first.
    """
    row = find_row(slot * chunk, batch, offsets, None, 0, 1).to(tl.int64)
    start, end = row_bounds(row, offsets, total)
    return row, start, end, start + tl.cdiv(slot * chunk - start, chunk) * chunk


@Launcher
def _bmm_kernel(
    offsets: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    shared: tl.int64,
    values_stride: tl.int64,
    dense_stride: tl.int64,
    line_stride: tl.int64,
    bias_stride: tl.int64,
    bias_step: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    ITEMS: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program computes one tile of one row's product; if `shared`, never a row's first."""
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    slot = tl.program_id(0) // across
    if shared != 0:
        owner, start, end, first = _later_chunk(slot.to(tl.int64), batch, offsets, total, ITEMS)
        row, first = owner.to(tl.int32), tl.where(first > start, first, end)
    else:
        row, start, end, tile = find_tile(slot, batch, offsets, total, ITEMS)
        first = start + tile * ITEMS
    if first >= end:
        return
    first_column = tl.program_id(0) % across * TILE_N
    items = first + tl.arange(0, ITEMS)[:, None]
    columns = first_column + tl.arange(0, TILE_N)[None, :]
    product = tl.zeros([ITEMS, TILE_N], tl.float32)
    if bias is not None:  # Asked for first, so that it arrives behind the loop.
        place = bias + row.to(tl.int64) * bias_stride + columns.to(tl.int64) * bias_step
        shift = tl.load(place, columns < N)
    for k in range(0, K, TILE_K):
        if TMA:
            # Items past the row's end only reach lines of the product that are not stored.
            left = values.load([first.to(tl.int32), k])
            if TRANSPOSED:
                right = dense.load([row, first_column, k]).reshape(TILE_N, TILE_K).T
            else:
                right = dense.load([row, k, first_column]).reshape(TILE_K, TILE_N)
        else:
            inner = k + tl.arange(0, TILE_K)
            left = tl.load(
                values + items * aligned(values_stride, ALIGN) + inner[None, :],
                (items < end) & (inner[None, :] < K),
                other=0.0,
            )
            line = aligned(line_stride, ALIGN)
            if TRANSPOSED:
                places = inner[:, None] + columns * line
            else:
                places = inner[:, None] * line + columns
            matrix = dense + row * aligned(dense_stride, ALIGN)
            right = tl.load(matrix + places, (inner[:, None] < K) & (columns < N), other=0.0)
        product = tl.dot(left, right, product, input_precision=PRECISION)
    if bias is not None:
        product += shift.to(tl.float32)
    count = tl.minimum(end - first, ITEMS).to(tl.int32)
    store_tile((out, N, 0), first, count, 0, 0, first_column, product, N, 1, TMA)


@Launcher
def _products_kernel(
    offsets: tl.tensor,
    products: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    dense: tl.tensor,
    back: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    chunk: tl.int64,
    shared: tl.int64,
    left_stride: tl.int64,
    right_stride: tl.int64,
    K: tl.constexpr,
    N: tl.constexpr,
    ITEMS: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program reduces one chunk of one row into one tile of `left.T @ right`.

    A row of several chunks leaves them in `parts`, each with its sums as a last line. Given
    `dense`, which needs all of N in one tile, it also writes `right @ dense.T` to `back`.
    If `shared`, the short rows are done already.
    """
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    down: tl.constexpr = (K + TILE_K - 1) // TILE_K + (K == 0)
    slot = (tl.program_id(0) // (across * down)).to(tl.int64)
    line = tl.program_id(0) // across % down * TILE_K
    column = tl.program_id(0) % across * TILE_N
    slots = tl.cdiv(total, chunk)
    if slot < slots:
        row, start, end, first = _later_chunk(slot, batch, offsets, total, chunk)
        idle = (first <= start) | (first >= end)
    elif shared != 0:
        # A long row holds a multiple of LONGEST, and the first of those stands for it.
        marker = (slot - slots) * LONGEST
        row = find_row(marker, batch, offsets, None, 0, 1).to(tl.int64)
        start, end = row_bounds(row, offsets, total)
        first, idle = start, (end - start <= LONGEST) | (marker - start >= LONGEST)
    else:
        row = slot - slots
        start, end = row_bounds(row, offsets, total)
        first, idle = start, start < 0
    if idle:
        return
    count = tl.minimum(end - first, chunk).to(tl.int32)
    lines, columns = line + tl.arange(0, TILE_K)[:, None], column + tl.arange(0, TILE_N)
    places = lines.to(tl.int64) * N + columns[None, :]
    mask = (lines < K) & (columns[None, :] < N)
    if dense is not None:
        matrix = tl.load(dense + row * (K * N) + places, mask, other=0.0)
    product = tl.zeros([TILE_K, TILE_N], tl.float32)
    # The sums ride the matrix units too, as a product with ones.
    ones = tl.full([ITEMS, 16], 1.0, tl.float32).to(products.dtype.element_ty)
    summed = tl.zeros([TILE_N, 16], tl.float32)
    for item in range(0, count, ITEMS):
        place = (first, count, item, 0)
        x = load_tile((left, left_stride, 0), *place, line, ITEMS, TILE_K, K, ALIGN, False)
        y = load_tile((right, right_stride, 0), *place, column, ITEMS, TILE_N, N, ALIGN, False)
        if dense is not None:
            pulled = tl.dot(matrix, y.T, input_precision=PRECISION).T
        product = tl.dot(x.T, y, product, input_precision=PRECISION)
        if sums is not None:
            summed = tl.dot(y.T, ones, summed, input_precision="ieee")
        if dense is not None:
            store_tile((back, K, 0), *place, line, pulled, K, 1, False)
    column_sums = tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, summed, 0.0), 1)
    owns_sums = (columns < N) & (line == 0)
    if end - start > chunk:
        part = parts + (first // chunk * 2 + (first == start)) * ((K + 1) * N)
        tl.store(part + places, product, mask)
        tl.store(part + K * N + columns, column_sums, owns_sums)
    else:
        tl.store(products + row * (K * N) + places, product, mask)
        if sums is not None:
            tl.store(sums + row * N + columns, column_sums, owns_sums)


@Launcher
def _add_parts_kernel(
    offsets: tl.tensor,
    products: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    chunk: tl.int64,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The programs at a row's second chunk each add one block of all its parts, in order."""
    blocks: tl.constexpr = ((K + 1) * N + BLOCK - 1) // BLOCK
    slot = (tl.program_id(0) // blocks).to(tl.int64)
    row, start, end, first = _later_chunk(slot, batch, offsets, total, chunk)
    if (first != start + chunk) | (first >= end):
        return
    places = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = places < (K + 1) * N
    result = tl.load(parts + (start // chunk * 2 + 1) * ((K + 1) * N) + places, mask)
    for later in range(first // chunk, start // chunk + tl.cdiv(end - start, chunk)):
        result += tl.load(parts + later * (2 * (K + 1) * N) + places, mask)
    tl.store(products + row * (K * N) + places, result, places < K * N)
    if sums is not None:
        tl.store(sums + row * N + (places - K * N), result, mask & (places >= K * N))


_BMM_SINGLE, _BMM_HALF = _Tiles(64, 32, 64, 4, 3), _Tiles(128, 32, 128, 4, 4)


def _bmm_tiles(like: Tensor, k: int, n: int) -> _Tiles:
    if like.dtype == torch.float32:
        return _BMM_SINGLE
    return _Tiles(128, 64, 256, 8, 3) if k >= 1024 and n >= 256 and is_hopper(like) else _BMM_HALF


def _product_tiles(like: Tensor, n: int) -> _Tiles:
    if like.dtype == torch.float32:
        return _Tiles(32, 64, 64, 4, 3)
    if n <= 256 and is_hopper(like):
        return _Tiles(32, 64, 256, 4, 3)
    return _Tiles(32, 128, 128, 4, 4)


_CHUNKS_PER_PROCESSOR = 4
_ADD_BLOCK = 2048


def _constants(tiles: _Tiles, precision: str, k: int, n: int) -> dict[str, Any]:
    return {
        "K": k,
        "N": n,
        "ITEMS": tiles.items,
        "TILE_K": min(tiles.k, max(power_of_two(k), 16)),
        "TILE_N": min(tiles.n, max(power_of_two(n), 16)),
        "PRECISION": precision,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


@functools.cache
def _bmm_plan(
    tiles: _Tiles, precision: str, k: int, n: int, transposed: bool, align: int, bias_align: int
) -> tuple[Any, ...]:
    """The plan for short rows, and the constants for the others without TMA and with it."""
    settings, constants = (
        {"TRANSPOSED": transposed, "ALIGN": align},
        _constants(tiles, precision, k, n),
    )
    half = tiles is not _BMM_SINGLE
    short = short_matmul.plan(
        k, n, precision, half, HEAD=tiles.items, **settings, BIAS_ALIGN=bias_align
    )
    return short, *(launch.Constants(**settings, TMA=tma, **constants) for tma in (False, True))


def bmm(out: Tensor, values: Tensor, offsets: Tensor, dense: Tensor, bias: Tensor | None) -> None:
    (batch, k, n), (dense_stride, down, across) = dense.shape, dense.stride()
    values, dtype, total, transposed = unit_step(values), values.dtype, values.shape[0], False
    if across != 1:
        transposed = bool(down == 1)
        dense = dense.transpose(1, 2) if transposed else dense.contiguous()
        dense_stride, down, _ = dense.stride()
    stride, (bias_stride, bias_step) = values.stride()[0], (0, 1) if bias is None else bias.stride()
    tiles, align = _bmm_tiles(values, k, n), alignment(stride, dense_stride, down)
    bias_align = 16 if bias is None else alignment(bias_stride)
    plan = _bmm_plan(tiles, dot_precision(dtype), k, n, transposed, align, bias_align)
    short, constants, with_tma = plan
    tile_k, tile_n = constants["TILE_K"], constants["TILE_N"]
    strides = (stride, dense_stride, down, bias_stride, bias_step)
    shared = short_matmul.bmm((offsets, out, values, dense, bias), batch, total, strides, short)
    if dtype is not torch.float32 and suits_tma(out, values, dense):
        out, constants = row_descriptor(out, tiles.items, tile_n), with_tma
        values = describe(values, [tiles.items, tile_k])
        dense = describe(dense, [1, tile_n, tile_k] if transposed else [1, tile_k, tile_n])
    programs = (total // tiles.items + (1 - shared) * batch + shared) * cdiv(n, tile_n)
    arguments = (offsets, out, values, dense, bias, batch, total, shared, *strides)
    _bmm_kernel.launch(programs, arguments, constants)


@functools.cache
def _products_plan(
    tiles: _Tiles, precision: str, k: int, n: int, half: bool, align: int
) -> tuple[Any, ...]:
    """The plan for short rows, and the constants for the others and for adding their parts."""
    return (
        short_matmul.plan(k, n, precision, half, ALIGN=align),
        launch.Constants(ALIGN=align, **_constants(tiles, precision, k, n)),
        launch.Constants(K=k, N=n, BLOCK=_ADD_BLOCK),
    )


def row_products(
    products: Tensor,
    sums: Tensor | None,
    back: Tensor | None,
    left: Tensor,
    right: Tensor,
    offsets: Tensor,
    dense: Tensor | None,
) -> None:
    (batch, k, n), total = products.shape, left.shape[0]
    left, right = unit_step(left), unit_step(right)
    tiles = _product_tiles(left, n)
    if back is not None and dense is not None and not (n <= tiles.n and dense.is_contiguous()):
        bmm(back, right, offsets, dense.transpose(1, 2), None)
        back = dense = None
    strides, half = (left.stride()[0], right.stride()[0]), left.element_size() == 2
    plan = _products_plan(tiles, dot_precision(left.dtype), k, n, half, alignment(*strides))
    short, constants, for_parts = plan
    per_row = max(cdiv(k, constants["TILE_K"]), 1) * cdiv(n, constants["TILE_N"])
    # No program takes more than a fraction of one multiprocessor's share of the work.
    share = total * per_row // (_CHUNKS_PER_PROCESSOR * processors(left))
    chunk = min(max(cdiv(share, 64), 8) * 64, 2**30)
    slots = cdiv(total, chunk)
    parts = left.new_empty(2 * slots if total > chunk else 0, k + 1, n, dtype=torch.float32)
    results, inputs = (offsets, products, sums), (left, right, dense, back)
    shared = short_matmul.row_products((*results, *inputs), batch, total, strides, short)
    programs = (slots + (1 - shared) * batch + shared * cdiv(total, LONGEST.value)) * per_row
    arguments = (*results, parts, *inputs, batch, total, chunk, shared, *strides)
    _products_kernel.launch(programs, arguments, constants)
    # This launch is never skipped, or the first long batch would have to compile it.
    programs = slots * cdiv((k + 1) * n, _ADD_BLOCK)
    _add_parts_kernel.launch(programs, (*results, parts, batch, total, chunk), for_parts)
