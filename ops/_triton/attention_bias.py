"""The learned position and time bias inside attention's kernels.

Position bias depends on `j - i` alone, so every tile of it is a window of one *strip*: a few dozen
lines, each the table moved on by one place. A kernel loads that window as it loads keys.

Time bias is looked up pair by pair, without a logarithm. A time is the sum of two float32s. The
top bits of a gap's float32 name a *cell*, a quarter of a doubling, in which at most one bucket
ends, and the cell's entry says where. Buckets are exact for gaps up to 2**24; beyond, their edges
are placed to one part in 2**22. Far from the diagonal most tiles lie in one bucket, which their
extreme times show.

All tables here hold half the bias, as SiLU is computed from half the logit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._attention import BUCKET_WIDTH, TIME_BUCKETS, Spec
from .launch import Launcher, cdiv

_BUCKETS = tl.constexpr(TIME_BUCKETS)
_BUCKET_WIDTH = tl.constexpr(BUCKET_WIDTH)
_CELLS = tl.constexpr(2048)
_CELL_BITS = tl.constexpr(21)  # The bits of a float32 below its cell
_CELL_SIZE = tl.constexpr(2**_CELL_BITS.value)
_RUN = tl.constexpr(32)  # Items whose earliest and latest time are kept together
TILE = tl.constexpr(64)  # No side of a biased tile is longer.
STRIP_LINES = tl.constexpr(TILE.value + 8)
_BLOCK = 512
_STRIP_BLOCK = 4096


@triton.jit
def strip_window(distance: tl.tensor, reach: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a tile whose corner is at `distance` lies in a strip, and the strip's width."""
    margin = reach.to(tl.int32) + TILE
    place = tl.minimum(tl.maximum(distance, -margin), margin) + 2 * TILE + margin
    line = -place & 7  # Moving down a diagonal keeps the window's start on 16 bytes.
    return line, (place + line) // 8 * 8, (margin // 4 + 1) * 8 + 5 * TILE


def strip_width(reach: int) -> int:
    return ((reach + TILE.value) // 4 + 1) * 8 + 5 * TILE.value


@triton.jit
def _cell_entries() -> tl.tensor:
    """For each cell, what to add to a gap's bits so that the top ones become its bucket."""
    bits = tl.arange(0, _CELLS) << _CELL_BITS
    size = bits & 0x7FFFFFFF
    least = tl.minimum(tl.maximum(size, 0x3F800000), 0x5F800000)  # From 1 to 2**64
    width = tl.full([], _BUCKET_WIDTH, tl.float64)
    log = tl.log(least.to(tl.float32, bitcast=True).to(tl.float64))
    bucket = tl.minimum(tl.floor(log / width), _BUCKETS - 1)
    edge = tl.ceil(tl.exp((bucket + 1) * width)).to(tl.float32).to(tl.int32, bitcast=True)
    carry = tl.where(bucket < _BUCKETS - 1, tl.maximum(size - edge + _CELL_SIZE, 0), 0)
    return (bucket.to(tl.int32) << _CELL_BITS) + carry - bits


@triton.jit
def _time_at(
    index: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
) -> tl.tensor:
    index = tl.minimum(index, keys + queries - 1)
    time = tl.load(timestamps + index, index < keys, other=0).to(tl.int64)
    return time + tl.load(query_times + (index - keys), index >= keys, other=0).to(tl.int64)


@Launcher
def _prepare_kernel(
    levels: tl.tensor,
    strips: tl.tensor,
    times: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    reach: tl.int64,
    keys: tl.int64,
    queries: tl.int64,
    strip_size: tl.int64,
    BLOCK: tl.constexpr,
    STRIP_BLOCK: tl.constexpr,
) -> None:
    """A program fills one block of each of: the strip and its mirror, the levels, the times."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if position_bias is not None:
        width = strip_window(0, reach)[2]
        places = tl.program_id(0).to(tl.int64) * STRIP_BLOCK + tl.arange(0, STRIP_BLOCK)
        line, column = places.to(tl.int32) // width, places.to(tl.int32) % width
        distance = column - line % STRIP_LINES - (reach + 3 * TILE)
        distance = tl.where(line < STRIP_LINES, distance, -distance)
        distance = tl.minimum(tl.maximum(distance, -reach), reach)
        entry = tl.load(position_bias + reach + distance, places < strip_size)
        tl.store(strips + places, 0.5 * entry.to(tl.float32), places < strip_size)
    if time_bias is not None:
        if tl.program_id(0) == 0:
            tl.store(levels + tl.arange(0, _CELLS), _cell_entries())
            level = 0.5 * tl.load(time_bias + index, index < _BUCKETS).to(tl.float32)
            tl.store(levels + _CELLS + index, level.to(tl.int32, bitcast=True), index < _BUCKETS)
        if tl.program_id(0).to(tl.int64) * BLOCK >= keys + queries:
            return
        time = _time_at(index, timestamps, query_times, keys, queries)
        earliest, latest = time, time
        for ahead in range(0, _RUN, 8):
            run = index[:, None] + ahead + tl.arange(0, 8)[None, :]
            later = _time_at(run, timestamps, query_times, keys, queries)
            earliest = tl.minimum(earliest, tl.min(later, 1))
            latest = tl.maximum(latest, tl.max(later, 1))
        high = time.to(tl.float32)
        low = (time - high.to(tl.int64)).to(tl.float32).to(tl.int32, bitcast=True)
        both = high.to(tl.uint32, bitcast=True).to(tl.int64) | (low.to(tl.int64) << 32)
        live = index < keys + queries
        tl.store(times + index, both, live)
        tl.store(times + (keys + queries) + 2 * index, earliest, live)
        tl.store(times + (keys + queries) + 2 * index + 1, latest, live)


@triton.jit
def load_times(clock: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`SIZE` times of a row from `first` on. Past the row, its last time repeats.

    A `clock` is `(times, keys + queries, the row's first time, its number of times)`.
    """
    times, _, start, count = clock
    return tl.load(times + start + tl.minimum(first + tl.arange(0, SIZE), count - 1))


@triton.jit
def time_span(
    clock: tl.tensor, first: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Bounds on the `load_times` of these arguments."""
    times, total, start, count = clock
    extremes = times + total + 2 * (start + tl.maximum(tl.minimum(first, count - 1), 0))
    earliest, latest = tl.load(extremes, count > 0), tl.load(extremes + 1, count > 0)
    if SIZE > _RUN:
        more = time_span(clock, first + _RUN, SIZE - _RUN)
        earliest, latest = tl.minimum(earliest, more[0]), tl.maximum(latest, more[1])
    return earliest, latest


@triton.jit
def _part(times: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return (times >> SHIFT).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _look_up(table: tl.tensor, index: tl.tensor, ASM: tl.constexpr) -> tl.tensor:
    if ASM:
        # A `tl.load` would get a layout of its own, and the tile a trip through shared memory.
        base = table.to(tl.int64)
        text: tl.constexpr = "{.reg .b64 a; mad.wide.s32 a, $1, 4, $2; ld.global.nc.b32 $0, [a];}"
        return tl.inline_asm_elementwise(text, "=r,r,l", [index, base], tl.int32, True, 1)
    else:
        return tl.load(table + index)


@triton.jit
def _buckets(levels: tl.tensor, gaps: tl.tensor, ASM: tl.constexpr) -> tl.tensor:
    bits = gaps.to(tl.int32, bitcast=True)
    cells = (gaps.to(tl.uint32, bitcast=True) >> _CELL_BITS).to(tl.int32)
    return (_look_up(levels, cells, ASM) + bits) >> _CELL_BITS


@triton.jit
def sole_bucket(levels: tl.tensor, asked: tl.tensor, made: tl.tensor) -> tl.tensor:
    """The bucket of all gaps between two `time_span`s, or -1 if they may differ."""
    least, most = asked[0] - made[1], asked[1] - made[0]
    bucket = _buckets(levels, most.to(tl.float32), False)
    same = _buckets(levels, least.to(tl.float32), False) == bucket
    return tl.where(same & ((least >= 0) | (most <= 0)), bucket, -1)


@triton.jit
def add_time_bias(
    half: tl.tensor,
    levels: tl.tensor,
    sole: tl.tensor,
    lines: tl.tensor,
    clock: tl.tensor,
    first: tl.tensor,
    ASM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add half the bias between the times `lines` and `clock`'s from `first`; give the buckets."""
    if sole >= 0:
        half += tl.load(levels + _CELLS + sole).to(tl.float32, bitcast=True)
        buckets = tl.zeros(half.shape, tl.int32)  # Not read: `sole` says it all.
    else:
        down, across = lines[:, None], load_times(clock, first, half.shape[1])[None, :]
        gaps = (_part(down, 0) - _part(across, 0)) + (_part(down, 32) - _part(across, 32))
        buckets = _buckets(levels, gaps, ASM)
        half += _look_up(levels + _CELLS, buckets, ASM).to(tl.float32, bitcast=True)
    return half, buckets


@triton.jit
def strip_places(
    line: tl.tensor, column: tl.tensor, width: tl.tensor, LINES: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return (line + tl.arange(0, LINES))[:, None] * width + (column + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def position_tile(
    strips: tl.tensor,
    distance: tl.tensor,
    reach: tl.tensor,
    MIRROR: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Half the position bias of a tile whose first column is `distance` after its first line."""
    line, column, width = strip_window(distance, reach)
    line += MIRROR * STRIP_LINES
    if TMA:
        return strips.load([line, column]).to(tl.float32)
    else:
        return tl.load(strips + strip_places(line, column, width, LINES, COLUMNS)).to(tl.float32)


class Tables(NamedTuple):
    """The bias in the forms that kernels read."""

    strips: Tensor | None = None  # The strip, then its mirror image
    levels: Tensor | None = None  # The cells' entries, then the bits of the time table
    times: Tensor | None = None  # The keys' times, the queries', then each run's extremes


def prepare(spec: Spec, reach: int, q: Tensor, k: Tensor) -> Tables:
    position, time, *clocks = (x if x is None else x.contiguous() for x in spec[3:7])
    if position is None and time is None:
        return Tables()
    keys, queries = k.shape[0], q.shape[0]
    levels = q.new_empty(_CELLS.value + TIME_BUCKETS, dtype=torch.int32)
    strips = times = None
    if position is not None:
        dtype = torch.float32 if q.dtype == torch.float32 else torch.float16
        strips = q.new_empty((2 * STRIP_LINES.value, strip_width(reach)), dtype=dtype)
    if time is not None:
        times = q.new_empty(3 * (keys + queries), dtype=torch.int64)
    size = 0 if strips is None else strips.numel()
    _prepare_kernel(
        max(cdiv(size, _STRIP_BLOCK), 0 if times is None else cdiv(keys + queries, _BLOCK)),
        *(levels, strips, times, position, time, *clocks, reach, keys, queries, size),
        BLOCK=_BLOCK,
        STRIP_BLOCK=_STRIP_BLOCK,
        num_warps=8,
    )
    return Tables(strips, None if time is None else levels, times)
