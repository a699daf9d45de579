"""The gradients of attention's bias tables, which the dq pass adds up as it goes.

A tile of the logits' gradient is added whole to its window of a strip of sums, whose diagonals are
folded into the position table afterwards. For the time table, its entries are sorted into buckets.

In deterministic mode all terms are added in fixed point, times `unit`, which gives the same bits
in any order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._attention import TIME_BUCKETS
from .attention_bias import STRIP_LINES, TILE, Tables, strip_places, strip_window
from .launch import Launcher, cdiv
from .tiles import describe

_GROUP = tl.constexpr(4)  # Buckets whose gradients are summed together
_LEVELS = tl.constexpr(TIME_BUCKETS + _GROUP.value - 1)
_SUMS_BYTES = 2**23  # Copies of the sums spread the atomic additions, and should stay in the cache.
_MOST_COPIES = 8
_FOLD_BLOCK = 32


@triton.jit
def _add(places: tl.tensor, terms: tl.tensor, unit: tl.tensor) -> None:
    if unit is not None:
        terms = tl.floor(terms * tl.load(unit) + 0.5).to(tl.int64)
    tl.atomic_add(places, terms, sem="relaxed")


@triton.jit
def add_position_gradient(
    sums: tl.tensor,
    copy: tl.tensor,
    tile: tl.tensor,
    distance: tl.tensor,
    reach: tl.tensor,
    unit: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    line, column, width = strip_window(distance, reach)
    line += copy * STRIP_LINES
    if TMA:
        sums.atomic_add([line, column], tile)
    else:
        _add(sums + strip_places(line, column, width, tile.shape[0], tile.shape[1]), tile, unit)


@triton.jit
def _sum_of(tile: tl.tensor, buckets: tl.tensor, bucket: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(buckets == bucket, tile, 0.0), 1)


@triton.jit
def add_time_gradient(
    sums: tl.tensor,
    copy: tl.tensor,
    tile: tl.tensor,
    sole: tl.tensor,
    buckets: tl.tensor,
    unit: tl.tensor,
) -> None:
    """Add each line of the tile, bucket by bucket, to `sums[copy, bucket, line]`."""
    places = sums + copy * (_LEVELS * TILE) + tl.arange(0, tile.shape[0])
    # Triton would not pipeline the caller's loop if the one below stood directly inside it.
    if sole >= 0:
        _add(places + sole * TILE, tl.sum(tile, 1), unit)
    else:
        group = places[:, None] + tl.arange(0, _GROUP)[None, :] * TILE
        for first in range(tl.min(buckets), tl.max(buckets) + 1, _GROUP):
            even = tl.join(_sum_of(tile, buckets, first), _sum_of(tile, buckets, first + 2))
            odd = tl.join(_sum_of(tile, buckets, first + 1), _sum_of(tile, buckets, first + 3))
            _add(group + first * TILE, tl.join(even, odd).reshape(group.shape), unit)


@Launcher
def _fold_kernel(
    table: tl.tensor,
    sums: tl.tensor,
    unit: tl.tensor,
    size: tl.int64,
    before: tl.int64,
    count: tl.int64,
    copies: tl.int64,
    copy_stride: tl.int64,
    line_stride: tl.int64,
    step: tl.int64,
    factor: tl.float32,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program writes one block of the table, each entry the sum of one of `count` columns.

    The table's entries are the columns from `before` on; those beyond its ends go to the ends.
    """
    first = tl.program_id(0) * BLOCK
    entries = first + tl.arange(0, BLOCK)
    begin = tl.where(first == 0, 0, before + first)
    end = tl.where(first + BLOCK >= size, count, before + first + BLOCK)
    result = tl.zeros([BLOCK], sums.dtype.element_ty)
    for block in range(begin, end, BLOCK):
        columns = block + tl.arange(0, BLOCK)
        parts = tl.zeros([128, BLOCK], sums.dtype.element_ty)
        for top in range(0, copies * LINES, 128):
            lines = top + tl.arange(0, 128)[:, None]
            places = (
                lines // LINES * copy_stride + lines % LINES * line_stride + columns[None, :] * step
            )
            parts += tl.load(
                sums + places, (lines < copies * LINES) & (columns < end)[None, :], other=0
            )
        owners = tl.minimum(tl.maximum(columns - before, 0), size - 1)
        result += tl.sum(
            tl.where(entries[:, None] == owners[None, :], tl.sum(parts, 0)[None, :], 0), 1
        )
    if unit is not None:
        factor /= tl.load(unit)
    tl.store(table + entries, result.to(tl.float32) * factor, entries < size)


class Sums:
    """Where the dq pass adds the tables' gradients."""

    def __init__(self, tables: Tables, grad: Tensor, v: Tensor) -> None:
        self.unit = self.position = self.time = None
        dtype = torch.float32
        if torch.are_deterministic_algorithms_enabled():
            # No logit's gradient exceeds 2.2 |grad_i| |v_j|, and no sum has more terms than this.
            grads, values = (x.norm(dim=2, dtype=torch.float32).amax() for x in (grad, v))
            terms = grad.shape[1] * (grad.shape[0] + 1) * (v.shape[0] + 1)
            self.unit = 2.0**61 / min(terms, 2**40) / (grads * values).clamp(min=1e-18)
            dtype = torch.int64
        width = 1 if tables.strips is None else tables.strips.shape[1]
        self.copies = max(1, min(_MOST_COPIES, _SUMS_BYTES // (4 * STRIP_LINES.value * width)))
        if tables.strips is not None:
            self.position = grad.new_zeros((self.copies * STRIP_LINES.value, width), dtype=dtype)
        if tables.levels is not None:
            self.time = grad.new_zeros((self.copies, _LEVELS.value, TILE.value), dtype=dtype)

    def arguments(self, block: list[int] | None) -> tuple[Any, ...]:
        """The kernel's arguments; `block` is its tile's shape if it may add by TMA."""
        if self.position is not None and block is not None and self.unit is None:
            return describe(self.position, block), self.time, None
        return self.position, self.time, self.unit

    def fold(self, position: Tensor, time: Tensor, factor: float) -> None:
        """Write the tables' gradients, times `factor`."""
        if self.position is not None:
            lines, width, size = STRIP_LINES.value, self.position.shape[1], position.shape[0]
            _fold_kernel(
                cdiv(size, _FOLD_BLOCK),
                *(position, self.position, self.unit, size, 3 * TILE.value, width - lines),
                *(self.copies, lines * width, width + 1, 1, factor),
                LINES=lines,
                BLOCK=_FOLD_BLOCK,
            )
        if self.time is not None:
            _fold_kernel(
                cdiv(TIME_BUCKETS, _FOLD_BLOCK),
                *(time, self.time, self.unit, TIME_BUCKETS, 0, TIME_BUCKETS),
                *(self.copies, self.time.stride(0), 1, TILE.value, factor),
                LINES=TILE.value,
                BLOCK=_FOLD_BLOCK,
            )
