"""Ragged matrix products for many short rows with small matrices, where rows share a program.

A program is one warp. It takes adjacent rows, and so needs no search. A tile's first axis is the
row, so each has a product of its own and no NaN leaves it. Long rows are left to `matmul.py`.
"""

import functools
from typing import Any

import triton
import triton.language as tl

from .._core.backend import interpreting
from .._core.checks import is_traced
from .._core.sizes import positive, smaller
from .launch import Constants, Launcher, aligned, cdiv, power_of_two
from .rows import row_bounds

MANY_ROWS = 4096  # Fewer do not repay another launch.
LONGEST = tl.constexpr(128)  # The gradients of a longer row are not for these kernels.
_ITEMS = tl.constexpr(16)
_COMPILE_AHEAD = not interpreting()
_compiled: set[tuple[Any, ...]] = set()


@triton.jit
def _own_rows(
    batch: tl.tensor, offsets: tl.tensor, total: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's rows, starts and lengths, as `[ROWS, 1, 1]`. A spare's length is 0."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    start, end = row_bounds(tl.minimum(rows, tl.maximum(batch - 1, 0)), offsets, total)
    return rows, start, tl.where(rows < batch, tl.minimum(end - start, 2**30).to(tl.int32), 0)


@triton.jit
def _items(
    tensor: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and mask of `columns` in each row's tile of items from `first` on."""
    items = first + tl.arange(0, _ITEMS)[None, :, None]
    return tensor + ((start + items) * stride + columns), (items < length) & (columns < WIDTH)


@Launcher
def _short_bmm_kernel(
    offsets: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    values_stride: tl.int64,
    dense_stride: tl.int64,
    line_stride: tl.int64,
    bias_stride: tl.int64,
    bias_step: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    HEAD: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    BIAS_ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program multiplies the first `HEAD` items of each of `ROWS` rows."""
    rows, start, length = _own_rows(batch, offsets, total, ROWS)
    length = tl.minimum(length, HEAD)
    inner = tl.arange(0, TILE_K)[None, None, :]
    lines = tl.arange(0, TILE_K)[None, :, None]
    columns = tl.arange(0, TILE_N)[None, None, :]
    line, stride = aligned(line_stride, ALIGN), aligned(values_stride, ALIGN)
    places = lines + columns * line if TRANSPOSED else lines * line + columns
    wanted = (length > 0) & (columns < N)
    left = tl.load(*_items(values, stride, start, length, 0, inner, K), other=0.0)
    matrix = dense + rows * aligned(dense_stride, ALIGN)
    right = tl.load(matrix + places, wanted & (lines < K), other=0.0)
    if bias is not None:
        place = bias + rows * aligned(bias_stride, BIAS_ALIGN) + columns.to(tl.int64) * bias_step
        shift = tl.load(place, wanted, other=0.0)
    for first in range(0, tl.max(length), _ITEMS):
        product = tl.dot(left, right, input_precision=PRECISION)
        left = tl.load(*_items(values, stride, start, length, first + _ITEMS, inner, K), other=0.0)
        if bias is not None:
            product += shift.to(tl.float32)
        results, mask = _items(out, N, start, length, first, columns, N)
        tl.store(results, product, mask)


@Launcher
def _short_products_kernel(
    offsets: tl.tensor,
    products: tl.tensor,
    sums: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    dense: tl.tensor,
    back: tl.tensor,
    batch: tl.int64,
    total: tl.int64,
    left_stride: tl.int64,
    right_stride: tl.int64,
    K: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program computes `left.T @ right` for each short one of `ROWS` rows.

    Given `dense`, it also writes `right @ dense.T` to `back`.
    """
    rows, start, length = _own_rows(batch, offsets, total, ROWS)
    short = (rows < batch) & (length <= LONGEST)
    length = tl.where(short, length, 0)
    inner = tl.arange(0, TILE_K)[None, None, :]
    lines = tl.arange(0, TILE_K)[None, :, None]
    columns = tl.arange(0, TILE_N)[None, None, :]
    places, mask = rows * (K * N) + (lines * N + columns), short & (lines < K) & (columns < N)
    left_stride, right_stride = aligned(left_stride, ALIGN), aligned(right_stride, ALIGN)
    x = tl.load(*_items(left, left_stride, start, length, 0, inner, K), other=0.0)
    y = tl.load(*_items(right, right_stride, start, length, 0, columns, N), other=0.0)
    if dense is not None:
        matrix = tl.load(dense + places, mask & (length > 0), other=0.0).permute(0, 2, 1)
    product = tl.zeros([ROWS, TILE_K, TILE_N], tl.float32)
    ones = tl.full([ROWS, _ITEMS, _ITEMS], 1.0, tl.float32).to(y.dtype)
    summed = tl.zeros([ROWS, _ITEMS, TILE_N], tl.float32)  # Each line will hold the sums.
    for first in range(0, tl.max(length), _ITEMS):
        product = tl.dot(x.permute(0, 2, 1), y, product, input_precision=PRECISION)
        if sums is not None:
            summed = tl.dot(ones, y, summed, input_precision="ieee")
        if dense is not None:
            results, wanted = _items(back, K, start, length, first, inner, K)
            tl.store(results, tl.dot(y, matrix, input_precision=PRECISION), wanted)
        following = first + _ITEMS
        x = tl.load(*_items(left, left_stride, start, length, following, inner, K), other=0.0)
        y = tl.load(*_items(right, right_stride, start, length, following, columns, N), other=0.0)
    tl.store(products + places, product, mask)
    if sums is not None:
        results, wanted = _items(sums, N, rows, short.to(tl.int32), 0, columns, N)
        tl.store(results, summed, wanted)


@functools.cache
def plan(k: int, n: int, precision: str, half: bool, **settings: Any) -> tuple[int, Constants]:
    """The mean length below which these kernels are the faster, or 0, and their constants."""
    if max(k, n) > (64 if half else 16):  # One warp's registers would not hold a matrix.
        return 0, Constants()
    tile_k, tile_n = (max(power_of_two(size), 16) for size in (k, n))
    rows, mean = (2, 24) if tile_k * tile_n <= 1024 else (1, 12)
    tiles = dict(K=k, N=n, ROWS=rows, TILE_K=tile_k, TILE_N=tile_n, num_warps=1, num_stages=1)
    return mean, Constants(**settings, **tiles, PRECISION=precision)


def suits(batch: int, total: int, mean: int) -> int:
    """1 for many rows of less than this mean length, and otherwise 0. Sizes may be symbols."""
    return positive(smaller(batch - MANY_ROWS + 1, mean * batch - total))


def _launch(
    kernel: Launcher,
    tensors: tuple[Any, ...],
    batch: int,
    total: int,
    strides: tuple[int, ...],
    planned: tuple[int, Constants],
) -> int:
    """Run the kernel if the batch `suits` it, and return that answer.

    `tensors` are the offsets, the result and others of its dtype. So that new lengths never cause
    a compile, the first call of each kind runs the kernel, if only over no rows.
    """
    mean, constants = planned
    if not mean:
        return 0
    offsets, result, shared, least = tensors[0], tensors[1], suits(batch, total, mean), 0
    if _COMPILE_AHEAD and not is_traced(result):
        kind = (constants, result.get_device(), offsets.dtype, result.dtype, *map(type, tensors))
        if kind in _compiled and not shared:
            return 0
        _compiled.add(kind)
        least = 1 - shared
    programs = shared * cdiv(batch, constants["ROWS"]) + least
    kernel.launch(programs, (*tensors, shared * batch, total, *strides), constants)
    return shared


bmm = functools.partial(_launch, _short_bmm_kernel)
row_products = functools.partial(_launch, _short_products_kernel)
