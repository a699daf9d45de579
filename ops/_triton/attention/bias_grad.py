"""The gradients of attention's bias tables, which the dq pass adds up as it goes.

A tile of the logits' gradient goes by diagonal to the position table's sums, and by bucket to the
time table's. It is added atomically to one of many copies of the sums, which a last kernel folds
into the tables.

The position sums' copies come in sets of 8, each for one of 8 adjacent lines of a tile. Copy n of a
set is shifted by n, and the 8 are interleaved in blocks of 8 sums. So a block of a tile is added,
as it stands, to 256 adjacent bytes, and no thread needs another's terms.

In deterministic mode all terms are added in fixed point, times `unit`, which gives the same bits
in any order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._attention import TIME_BUCKETS
from ..launch import Constants, Launcher, cdiv
from ..steering import opaque
from .bias import TILE, Tables, place_of
from .tasks import Task
from .warp_sums import WARP_GROUP, add_all, add_by_bucket

_GROUP = tl.constexpr(4)  # Buckets whose gradients are summed together
_LEVELS = tl.constexpr(TIME_BUCKETS + WARP_GROUP - 1)
_SLACK = tl.constexpr(3 * TILE.value)  # Sums kept beyond each end of the position table
_SUMS_BYTES = 2**22  # Copies of the sums spread the atomic additions, and should stay in the cache.
_MOST_COPIES = 256
_FOLDING = Constants(BLOCK=32)


class Sums(NamedTuple):
    """Where the dq pass adds the tables' gradients. Each tensor may be None."""

    position: tl.tensor
    time: tl.tensor
    unit: tl.tensor
    copies: tl.int64


NO_SUMS = Sums(None, None, None, 1)


@triton.jit
def _add(places: tl.tensor, terms: tl.tensor, unit: tl.tensor, mask: tl.tensor = None) -> None:
    if unit is not None:
        terms = tl.floor(terms * tl.load(unit) + 0.5).to(tl.int64)
    tl.atomic_add(places, terms, mask, sem="relaxed")


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first 8 of each 16 lines, and the others. A thread holds the same cells of both."""
    LINES: tl.constexpr = tile.shape[0] // 2
    parts = tile.reshape(LINES // 8, 2, 8, tile.shape[1]).permute(0, 2, 3, 1)
    return parts.reshape(LINES, tile.shape[1], 2).split()


@triton.jit
def _blocks(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile cut into blocks of 8 columns."""
    if tile.shape[1] == 8:
        return (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return _blocks(left) + _blocks(right)


@triton.jit
def _block_place(copy: tl.tensor, column: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Where the block that holds a copy's `column`, of `count`, starts among the position sums."""
    blocks = (copy >> 3) * tl.cdiv(count + 7, 8) + ((column + (copy & 7)) >> 3)
    return blocks.to(tl.int64) * 64 + (copy & 7) * 8


@triton.jit
def _add_position_gradient(
    sums: tl.tensor,
    copy: tl.tensor,
    tile: tl.tensor,
    distance: tl.tensor,
    reach: tl.tensor,
    unit: tl.tensor,
) -> None:
    """Add the diagonals of a tile whose first column is `distance` after its first line."""
    top, bottom = _halves(tile)
    lines = tl.arange(0, top.shape[0])[:, None]
    middle = reach.to(tl.int32) + _SLACK
    columns = (_SLACK - TILE) + place_of(distance, reach) - (lines + (lines & ~7))
    places = sums + _block_place((copy & ~7) + (-columns & 7), columns, 2 * middle + 1)
    places += tl.arange(0, 8)[None, :]
    # A block lies on the same diagonals as the one 8 lines up and 8 columns left.
    tops, bottoms = _blocks(top), _blocks(bottom)
    LAST: tl.constexpr = tile.shape[1] // 8 - 1
    _add(places - 64, bottoms[0], unit)
    for n in tl.static_range(LAST):
        _add(places + 64 * n, tops[n] + bottoms[n + 1], unit)
    _add(places + 64 * LAST, tops[LAST], unit)


@triton.jit
def _sum_of(tile: tl.tensor, buckets: tl.tensor, bucket: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(buckets == bucket, tile, 0.0))


@triton.jit
def _either(which: tl.tensor, halves: tl.tensor) -> tl.tensor:
    return tl.where(which < 2, halves[0], halves[1])


@triton.jit
def _add_time_gradient(
    sums: tl.tensor,
    copy: tl.tensor,
    tile: tl.tensor,
    found: tl.tensor,
    unit: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """Add each entry of the tile to the sum of the bucket that `add_time_bias` has `found`.

    `HALF` is None, or a 16-bit type in which `warp_sums` may take the tile.
    """
    sums += copy * _LEVELS
    sole, paired, lower, buckets = found
    if sole >= 0:
        if HALF is not None:
            add_all(sums + sole, tile)
        else:
            _add(sums + sole, tl.sum(tile), unit)
    elif paired:
        below = _halves(tl.sum(tl.where(buckets == lower, tile, 0.0), 1, keep_dims=True))
        above = _halves(tl.sum(tl.where(buckets == lower, 0.0, tile), 1, keep_dims=True))
        # The four threads that share two lines add one sum each.
        which = tl.arange(0, 4)[None, :]
        terms = tl.where(which % 2 == 0, _either(which, below), _either(which, above))
        places = _either(which, _halves(lower)) + which % 2
        _add(sums + places.reshape(places.numel), terms.reshape(terms.numel), unit)
    elif HALF is not None:
        add_by_bucket(sums, tile, 4 * buckets, HALF)
    else:
        for first in range(tl.min(buckets), tl.max(buckets) + 1, _GROUP):
            even = tl.join(_sum_of(tile, buckets, first), _sum_of(tile, buckets, first + 2))
            odd = tl.join(_sum_of(tile, buckets, first + 1), _sum_of(tile, buckets, first + 3))
            _add(sums + first + tl.arange(0, _GROUP), tl.join(even, odd).reshape(_GROUP), unit)


@triton.jit
def add_bias_gradient(
    sums: Sums,
    tables: Tables,
    task: Task,
    key: tl.tensor,
    tile: tl.tensor,
    found: tl.tensor,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Add the logits' gradient between the held queries and the keys from `key` on."""
    # Past the row's end, 0 times a NaN would reach table entries that the row never read.
    if task.first + C.QUERIES > task.asked:
        lines = opaque(task.first, C.ASM and C.FAST) + tl.arange(0, C.QUERIES)[:, None]
        tile = tl.where(lines < task.asked, tile, 0.0)
    # Always true. Triton puts a last branch after the next tiles' loads, whose fence would wait for
    # the atomics, and it pipelines no loop that holds another outside a branch.
    if key < task.length:
        copy = tl.program_id(0) % tl.cast(sums.copies, tl.int32)
        if sums.position is not None:
            distance = key - (task.length - task.asked + task.first)
            _add_position_gradient(sums.position, copy, tile, distance, tables.reach, sums.unit)
        if sums.time is not None:
            HALF: tl.constexpr = DTYPE if C.BY_WARP else None
            _add_time_gradient(sums.time, copy, tile, found, sums.unit, HALF)


@triton.jit
def add_pair_gradients(
    sums: Sums,
    tables: Tables,
    tile: tl.tensor,
    distances: tl.tensor,
    buckets: tl.tensor,
    seen: tl.tensor,
) -> None:
    """Add the logits' gradient of the pairs that are `seen`, one by one: in short rows, few are."""
    LINES: tl.constexpr = tile.shape[0]
    lines = tl.program_id(0).to(tl.int64) * LINES % sums.copies + tl.arange(0, LINES)[:, None]
    copy = lines.to(tl.int32) % tl.cast(sums.copies, tl.int32)
    if sums.position is not None:
        middle = tl.cast(tables.reach, tl.int32) + _SLACK
        places = _block_place(copy, middle + distances, 2 * middle + 1)
        _add(sums.position + places + ((middle + distances + copy) & 7), tile, sums.unit, seen)
    if sums.time is not None:
        _add(sums.time + copy * _LEVELS + buckets, tile, sums.unit, seen)


@triton.jit
def _fold(
    table: tl.tensor,
    sums: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    copies: tl.tensor,
    factor: tl.tensor,
    POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a block of a table. The sums beyond the position table's ends go to those ends."""
    before = _SLACK if POSITION else 0
    count = size + 2 * before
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
            if POSITION:
                places = _block_place(lines, columns[None, :], count) + (columns + lines) % 8
            else:
                places = lines * _LEVELS + columns[None, :]
            parts += tl.load(sums + places, mask, other=0)
        owners = tl.minimum(tl.maximum(columns - before, 0), size - 1)
        result += tl.sum(
            tl.where(entries[:, None] == owners[None, :], tl.sum(parts, 0)[None, :], 0), 1
        )
    tl.store(table + entries, result.to(tl.float32) * factor, entries < size)


@Launcher
def _fold_kernel(
    position: tl.tensor,
    time: tl.tensor,
    position_sums: tl.tensor,
    time_sums: tl.tensor,
    unit: tl.tensor,
    position_size: tl.int64,
    time_size: tl.int64,
    copies: tl.int64,
    factor: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """A program writes one block of one table."""
    if unit is not None:
        factor /= tl.load(unit)
    first = (tl.program_id(0) - tl.cdiv(time_size, BLOCK)) * BLOCK
    if first < 0:
        if time_sums is not None:
            _fold(
                time, time_sums, tl.program_id(0) * BLOCK, time_size, copies, factor, False, BLOCK
            )
    elif position_sums is not None:
        _fold(position, position_sums, first, position_size, copies, factor, True, BLOCK)


def new_sums(tables: Tables, grad: Tensor, v: Tensor) -> Sums:
    unit, dtype = None, torch.float32
    if torch.are_deterministic_algorithms_enabled():
        # No logit's gradient exceeds 2.2 |grad_i| |v_j|, and no sum has more terms than this.
        grads, values = (x.norm(dim=2, dtype=torch.float32).amax() for x in (grad, v))
        terms = grad.shape[1] * (grad.shape[0] + 1) * (v.shape[0] + 1)
        unit, dtype = 2.0**61 / min(terms, 2**40) / (grads * values).clamp(min=1e-18), torch.int64
    width = cdiv(2 * (tables.reach + _SLACK.value) + 8, 8) * 8
    copies = 8 * max(1, min(_MOST_COPIES, _SUMS_BYTES // (4 * width)) // 8)
    sizes = (
        0 if tables.positions is None else copies * width,
        0 if tables.levels is None else copies * _LEVELS.value,
    )
    position, time = grad.new_zeros(sum(sizes), dtype=dtype).split_with_sizes(sizes)
    return Sums(position if sizes[0] else None, time if sizes[1] else None, unit, copies)


def fold(sums: Sums, position: Tensor, time: Tensor, factor: float) -> None:
    """Write the tables' gradients, times `factor`. An absent table's is empty."""
    sizes = (position.numel(), time.numel())
    programs = cdiv(sizes[0], _FOLDING["BLOCK"]) + cdiv(sizes[1], _FOLDING["BLOCK"])
    arguments = (position, time, sums.position, sums.time, sums.unit, *sizes, sums.copies, factor)
    _fold_kernel.launch(programs, arguments, _FOLDING)
