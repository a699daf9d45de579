"""Ragged matrix products."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import (
    Launcher,
    aligned,
    alignment,
    cdiv,
    dot_precision,
    power_of_two,
    processors,
    is_hopper,
)
from .rows import find_row, find_tile, row_bounds
from .tiles import descriptors, load_tile, suits_tma, unit_step


class _Tiles(NamedTuple):
    items: int
    k: int
    n: int
    warps: int
    stages: int
    tma: bool = False


@Launcher
def _bmm_kernel(
    out: tl.tensor,
    values: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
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
    """A program computes one tile of one row's product."""
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    row, start, end, tile = find_tile(tl.program_id(0) // across, batch, offsets, total, ITEMS)
    first = start + tile * ITEMS
    if first >= end:
        return
    first_column = tl.program_id(0) % across * TILE_N
    items = first + tl.arange(0, ITEMS)[:, None]
    columns = first_column + tl.arange(0, TILE_N)[None, :]
    product = tl.zeros([ITEMS, TILE_N], tl.float32)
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
        shift = bias + row.to(tl.int64) * bias_stride + columns.to(tl.int64) * bias_step
        product += tl.load(shift, columns < N).to(tl.float32)
    tl.store(out + items * N + columns, product, (items < end) & (columns < N))


@Launcher
def _products_kernel(
    products: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    chunk: tl.int64,
    left_stride: tl.int64,
    right_stride: tl.int64,
    TAILS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    ITEMS: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program reduces one chunk of one row into one tile of `left.T @ right`.

    With `TAILS`, it takes a chunk after a row's first, and stores `parts[first item // chunk]`,
    whose last line holds the sums. Without, it takes a row's first chunk and adds those parts.
    """
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    down: tl.constexpr = (K + TILE_K - 1) // TILE_K + (K == 0)
    index = (tl.program_id(0) // (across * down)).to(tl.int64)
    first_line = tl.program_id(0) // across % down * TILE_K
    first_column = tl.program_id(0) % across * TILE_N
    if TAILS:
        start, end = row_bounds(find_row(index * chunk, batch, offsets, None, 0, 1), offsets, total)
        first = start + tl.cdiv(index * chunk - start, chunk) * chunk
        if (first <= start) | (first >= end):
            return
    else:
        first, end = row_bounds(index, offsets, total)
    count = tl.minimum(end - first, chunk).to(tl.int32)
    product = tl.zeros([TILE_K, TILE_N], tl.float32)
    # The sums ride the matrix units too, as a product with ones.
    ones = tl.full([ITEMS, 16], 1.0, tl.float32).to(products.dtype.element_ty)
    summed = tl.zeros([TILE_N, 16], tl.float32)
    for item in range(0, count, ITEMS):
        x = load_tile(
            (left, left_stride, 0), first, count, item, 0, first_line, ITEMS, TILE_K, K, ALIGN, TMA
        )
        y = load_tile(
            (right, right_stride, 0),
            first,
            count,
            item,
            0,
            first_column,
            ITEMS,
            TILE_N,
            N,
            ALIGN,
            TMA,
        )
        product = tl.dot(x.T, y, product, input_precision=PRECISION)
        if sums is not None:
            summed = tl.dot(y.T, ones, summed, input_precision="ieee")
    column_sums = tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, summed, 0.0), 1)
    lines = first_line + tl.arange(0, TILE_K)[:, None]
    columns = first_column + tl.arange(0, TILE_N)
    places = lines.to(tl.int64) * N + columns[None, :]
    mask = (lines < K) & (columns[None, :] < N)
    owns_sums = (columns < N) & (first_line == 0)
    if TAILS:
        part = parts + index * ((K + 1) * N)
        tl.store(part + places, product, mask)
        if sums is not None:
            tl.store(part + K * N + columns, column_sums, owns_sums)
    else:
        for tail in range(first // chunk + 1, first // chunk + tl.cdiv(end - first, chunk)):
            part = parts + tail * ((K + 1) * N)
            product += tl.load(part + places, mask)
            if sums is not None:
                column_sums += tl.load(part + K * N + columns, owns_sums)
        tl.store(products + index * (K * N) + places, product, mask)
        if sums is not None:
            tl.store(sums + index * N + columns, column_sums, owns_sums)


def _bmm_tiles(like: Tensor, k: int, n: int) -> _Tiles:
    if like.dtype == torch.float32:
        return _Tiles(64, 32, 64, 4, 3)
    if is_hopper(like) and k >= 1024 and n >= 256:
        return _Tiles(128, 64, 256, 8, 3, True)
    return _Tiles(128, 64, 128, 8, 3, True)


def _product_tiles(like: Tensor, k: int, n: int) -> _Tiles:
    if like.dtype == torch.float32:
        return _Tiles(32, 64, 64, 4, 3)
    return _Tiles(64, 128, 128, 4, 3, True)


_CHUNKS_PER_PROCESSOR = 4


def _constants(tiles: _Tiles, like: Tensor, k: int, n: int) -> dict[str, Any]:
    return {
        "K": k,
        "N": n,
        "ITEMS": tiles.items,
        "TILE_K": min(tiles.k, max(power_of_two(k), 16)),
        "TILE_N": min(tiles.n, max(power_of_two(n), 16)),
        "PRECISION": dot_precision(like.dtype),
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


def bmm(out: Tensor, values: Tensor, offsets: Tensor, dense: Tensor, bias: Tensor | None) -> None:
    (batch, k, n), total = dense.shape, values.shape[0]
    transposed = dense.stride(1) == 1 and dense.stride(2) != 1
    values, dense = unit_step(values), dense.transpose(1, 2) if transposed else unit_step(dense)
    tiles = _bmm_tiles(values, k, n)
    constants = _constants(tiles, values, k, n)
    tile_k, tile_n = constants["TILE_K"], constants["TILE_N"]
    strides = (values.stride(0), dense.stride(0), dense.stride(1))
    operands: tuple[Any, Any] = (values, dense)
    tma = tiles.tma and suits_tma(values, dense)
    if tma:
        block = [1, tile_n, tile_k] if transposed else [1, tile_k, tile_n]
        operands = (
            TensorDescriptor.from_tensor(values, [tiles.items, tile_k]),
            TensorDescriptor.from_tensor(dense, block),
        )
    _bmm_kernel(
        (total // tiles.items + batch) * cdiv(n, tile_n),
        *(out, *operands, bias, offsets),
        *(batch, total, *strides, *((0, 1) if bias is None else bias.stride())),
        TRANSPOSED=transposed,
        ALIGN=alignment(*strides),
        TMA=tma,
        **constants,
    )


def row_products(
    products: Tensor, sums: Tensor | None, left: Tensor, right: Tensor, offsets: Tensor
) -> None:
    (batch, k, n), total = products.shape, left.shape[0]
    left, right = unit_step(left), unit_step(right)
    tiles = _product_tiles(left, k, n)
    constants = _constants(tiles, left, k, n)
    tile_k, tile_n = constants["TILE_K"], constants["TILE_N"]
    per_row = max(cdiv(k, tile_k), 1) * cdiv(n, tile_n)
    # No program takes more than a fraction of one multiprocessor's share of the work.
    share = total * per_row // (_CHUNKS_PER_PROCESSOR * processors(left))
    chunk = min(max(cdiv(share, tiles.items), 8) * tiles.items, 2**30)
    tails = cdiv(total, chunk) if total > chunk else 0
    parts = left.new_empty((tails, k + 1, n), dtype=torch.float32)
    strides = (left.stride(0), right.stride(0))
    operands, tma = descriptors(
        (left[:, None], tiles.items, tile_k),
        (right[:, None], tiles.items, tile_n),
        wanted=tiles.tma,
    )
    for programs, is_tails in ((tails, True), (batch, False)):
        _products_kernel(
            programs * per_row,
            *(products, sums, parts, *operands, offsets, batch, total, chunk, *strides),
            TAILS=is_tails,
            ALIGN=alignment(*strides),
            TMA=tma,
            **constants,
        )
