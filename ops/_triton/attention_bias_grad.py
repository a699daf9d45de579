"""The gradients of attention's bias tables, which the dq pass adds up as it goes.

A tile of the logits' gradient is summed along its diagonals for the position table, and bucket by
bucket for the time table. The results are added atomically to one of many copies of the sums, which
a last kernel folds into the tables.

In deterministic mode all terms are added in fixed point, times `unit`, which gives the same bits
in any order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._attention import TIME_BUCKETS
from .attention_bias import TILE, Tables, near
from .launch import Launcher, cdiv
from .warp_sums import WARP_GROUP, add_all, add_by_bucket

_GROUP = tl.constexpr(4)  # Buckets whose gradients are summed together
_LEVELS = tl.constexpr(TIME_BUCKETS + WARP_GROUP - 1)
_MARGIN = tl.constexpr(3 * TILE.value)  # Sums kept beyond each end of the position table
_SUMS_BYTES = 2**22  # Copies of the sums spread the atomic additions, and should stay in the cache.
_MOST_COPIES = 256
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
) -> None:
    """Add the diagonals of a tile whose first column is `distance` after its first line."""
    PARTS: tl.constexpr = tile.shape[0] // 16
    COLUMNS: tl.constexpr = tile.shape[1]
    # Rotating each line by its number stands the diagonals upright. Some wrap around.
    columns = tl.arange(0, COLUMNS)
    ahead = tl.arange(0, 16)[None, :, None] + columns[None, None, :]
    parts = tile.reshape(PARTS, 16, COLUMNS)
    upright = tl.gather(parts, tl.broadcast_to(ahead % COLUMNS, parts.shape), 2)
    middle = reach + _MARGIN
    places = sums + (copy * (2 * middle + 1) + middle + near(distance, reach))
    places += columns[None, :] - 16 * tl.arange(0, PARTS)[:, None]
    _add(places, tl.sum(tl.where(ahead < COLUMNS, upright, 0.0), 1), unit)
    _add(places - COLUMNS, tl.sum(tl.where(ahead < COLUMNS, 0.0, upright), 1), unit)


@triton.jit
def _sum_of(tile: tl.tensor, buckets: tl.tensor, bucket: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(buckets == bucket, tile, 0.0))


@triton.jit
def add_time_gradient(
    sums: tl.tensor,
    copy: tl.tensor,
    tile: tl.tensor,
    sole: tl.tensor,
    buckets: tl.tensor,
    unit: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """Add each entry of the tile to its bucket's sum.

    `HALF` is None, or a 16-bit type in which `warp_sums` may take the tile.
    """
    sums += copy * _LEVELS
    if HALF is not None:
        if sole >= 0:
            add_all(sums + sole, tile)
        else:
            add_by_bucket(sums, tile, buckets, HALF)
    elif sole >= 0:
        _add(sums + sole, tl.sum(tile), unit)
    else:
        for first in range(tl.min(buckets), tl.max(buckets) + 1, _GROUP):
            even = tl.join(_sum_of(tile, buckets, first), _sum_of(tile, buckets, first + 2))
            odd = tl.join(_sum_of(tile, buckets, first + 1), _sum_of(tile, buckets, first + 3))
            _add(sums + first + tl.arange(0, _GROUP), tl.join(even, odd).reshape(_GROUP), unit)


@Launcher
def _fold_kernel(
    table: tl.tensor,
    sums: tl.tensor,
    unit: tl.tensor,
    size: tl.int64,
    before: tl.int64,
    count: tl.int64,
    copies: tl.int64,
    factor: tl.float32,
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
        for top in range(0, copies, 128):
            lines = top + tl.arange(0, 128)[:, None]
            mask = (lines < copies) & (columns < end)[None, :]
            parts += tl.load(sums + lines * count + columns[None, :], mask, other=0)
        owners = tl.minimum(tl.maximum(columns - before, 0), size - 1)
        result += tl.sum(
            tl.where(entries[:, None] == owners[None, :], tl.sum(parts, 0)[None, :], 0), 1
        )
    if unit is not None:
        factor /= tl.load(unit)
    tl.store(table + entries, result.to(tl.float32) * factor, entries < size)


class Sums:
    """Where the dq pass adds the tables' gradients."""

    def __init__(self, tables: Tables, reach: int, grad: Tensor, v: Tensor) -> None:
        self.unit = self.position = self.time = None
        dtype = torch.float32
        if torch.are_deterministic_algorithms_enabled():
            # No logit's gradient exceeds 2.2 |grad_i| |v_j|, and no sum has more terms than this.
            grads, values = (x.norm(dim=2, dtype=torch.float32).amax() for x in (grad, v))
            terms = grad.shape[1] * (grad.shape[0] + 1) * (v.shape[0] + 1)
            self.unit = 2.0**61 / min(terms, 2**40) / (grads * values).clamp(min=1e-18)
            dtype = torch.int64
        width = 2 * (reach + _MARGIN.value) + 1
        self.copies = max(1, min(_MOST_COPIES, _SUMS_BYTES // (4 * width)))
        if tables.positions is not None:
            self.position = grad.new_zeros((self.copies, width), dtype=dtype)
        if tables.levels is not None:
            self.time = grad.new_zeros((self.copies, _LEVELS.value), dtype=dtype)

    def fold(self, position: Tensor, time: Tensor, factor: float) -> None:
        """Write the tables' gradients, times `factor`."""
        for table, sums, before in ((position, self.position, _MARGIN.value), (time, self.time, 0)):
            if sums is not None:
                (size,), (copies, count) = table.shape, sums.shape
                arguments = (table, sums, self.unit, size, before, count, copies, factor)
                _fold_kernel(cdiv(size, _FOLD_BLOCK), *arguments, BLOCK=_FOLD_BLOCK)
