"""The learned position and time bias inside attention's kernels.

Position bias depends on `j - i` alone. Its table gets a margin at each end, so that a tile clamps
its corner once and reads every pair's entry at a fixed distance from there.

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
from .._pytorch.rows import contiguous
from .launch import Launcher, cdiv

_BUCKETS = tl.constexpr(TIME_BUCKETS)
_BUCKET_WIDTH = tl.constexpr(BUCKET_WIDTH)
_CELLS = tl.constexpr(320)
_LEVELS_SIZE = tl.constexpr(512)  # The cells' entries, the time table, and room to spare
_TIME_UNIT = tl.constexpr(4.0)  # Gaps of 1 to 2**64 then leave cell 0 to a gap of 0.
_CELL_BITS = tl.constexpr(21)  # The bits of a float32 below its cell
_CELL_SIZE = tl.constexpr(2**_CELL_BITS.value)
_RUN = tl.constexpr(32)  # Items whose earliest and latest time are kept together
TILE = tl.constexpr(64)  # No side of a biased tile is longer.
_MARGIN = tl.constexpr(2 * TILE.value)
_BLOCK = 512


@triton.jit
def _cell_entries() -> tl.tensor:
    """For each cell, what to add to a gap's bits so that the top ones become its bucket."""
    cells = tl.arange(0, _LEVELS_SIZE)
    bits = tl.where(cells == 0, 0, (cells + _LEVELS_SIZE) << _CELL_BITS)
    least = tl.maximum(bits.to(tl.float32, bitcast=True).to(tl.float64) / _TIME_UNIT, 1.0)
    width = tl.full([], _BUCKET_WIDTH, tl.float64)
    bucket = tl.minimum(tl.floor(tl.log(least) / width), _BUCKETS - 1)
    edge = (tl.ceil(tl.exp((bucket + 1) * width)) * _TIME_UNIT).to(tl.float32)
    carry = tl.maximum(bits - edge.to(tl.int32, bitcast=True) + _CELL_SIZE, 0)
    return (bucket.to(tl.int32) << _CELL_BITS) + tl.where(bucket < _BUCKETS - 1, carry, 0) - bits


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


@triton.jit
def _word(part: tl.tensor) -> tl.tensor:
    return part.to(tl.uint32, bitcast=True).to(tl.int64)


@Launcher
def _prepare_kernel(
    levels: tl.tensor,
    positions: tl.tensor,
    times: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    reach: tl.int64,
    keys: tl.int64,
    queries: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """A program fills one block of the positions and of the times; the first, the levels too."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if position_bias is not None:
        entry = tl.load(position_bias + tl.minimum(tl.maximum(index - _MARGIN, 0), 2 * reach))
        tl.store(positions + index, 0.5 * entry.to(tl.float32), index <= 2 * (reach + _MARGIN))
    if time_bias is not None:
        if tl.program_id(0) == 0:
            cells = tl.arange(0, _LEVELS_SIZE)
            buckets = tl.minimum(tl.maximum(cells - _CELLS, 0), _BUCKETS - 1)
            level = (0.5 * tl.load(time_bias + buckets).to(tl.float32)).to(tl.int32, bitcast=True)
            tl.store(levels + cells, tl.where(cells < _CELLS, _cell_entries(), level))
        total = keys + queries + TILE
        if tl.program_id(0).to(tl.int64) * BLOCK >= total:
            return
        time = _time_at(index, timestamps, query_times, keys, queries)
        earliest, latest = time, time
        for ahead in range(0, _RUN, 8):
            run = index[:, None] + ahead + tl.arange(0, 8)[None, :]
            later = _time_at(run, timestamps, query_times, keys, queries)
            earliest = tl.minimum(earliest, tl.min(later, 1))
            latest = tl.maximum(latest, tl.max(later, 1))
        high = time.to(tl.float32)
        low = (time - high.to(tl.int64)).to(tl.float32)
        both = _word(high * _TIME_UNIT) | (_word(low * _TIME_UNIT) << 32)
        tl.store(times + index, both, index < total)
        tl.store(times + total + 2 * index, earliest, index < total)
        tl.store(times + total + 2 * index + 1, latest, index < total)


@triton.jit
def load_times(clock: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`SIZE` times of a row from `first` on. Those past the row meet only zeros.

    A `clock` is `(times, keys + queries + TILE, the row's first time, its number of times)`.
    """
    times, _, start, _ = clock
    return tl.load(times + (start + first) + tl.arange(0, SIZE))


@triton.jit
def time_span(
    clock: tl.tensor, first: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Bounds on the row's times among the `load_times` of these arguments."""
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
def load_levels(levels: tl.tensor) -> tl.tensor:
    return tl.load(levels + tl.arange(0, _LEVELS_SIZE))


@triton.jit
def share_levels(loaded: tl.tensor) -> tl.tensor:
    """Put what `load_levels` gave in shared memory, and return its address there."""
    # Whole kilobytes keep Triton's own shared memory, which follows, aligned for TMA.
    text: tl.constexpr = "{.shared .align 1024 .b32 levels[512]; mov.u32 $0, levels;}"
    address = tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1)
    cells = tl.arange(0, _LEVELS_SIZE)
    entries = [address + 4 * cells, loaded]
    tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", entries, tl.int32, False, 1)
    text_after: tl.constexpr = "bar.sync 0; mov.u32 $0, $1;"
    return tl.inline_asm_elementwise(text_after, "=r,r", [address], tl.int32, False, 1)


@triton.jit
def _look_up(levels: tl.tensor, index: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    """Entry `FIRST + index` of `levels`: a pointer, or an address from `share_levels`."""
    if levels.dtype.is_ptr():
        return tl.load(levels + FIRST + index)
    else:
        operands = [levels + 4 * FIRST, 4 * index]
        text: tl.constexpr = "{.reg .b32 a; add.s32 a, $1, $2; ld.shared.b32 $0, [a];}"
        return tl.inline_asm_elementwise(text, "=r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _buckets(levels: tl.tensor, gaps: tl.tensor) -> tl.tensor:
    bits = gaps.to(tl.int32, bitcast=True)
    entries = _look_up(levels, (bits >> _CELL_BITS) & (_LEVELS_SIZE - 1), 0)
    return ((entries + bits) >> _CELL_BITS) & 255  # The mask drops the gap's sign.


@triton.jit
def sole_bucket(levels: tl.tensor, asked: tl.tensor, made: tl.tensor) -> tl.tensor:
    """The bucket of all gaps between two `time_span`s, or -1 if they may differ."""
    least, most = asked[0] - made[1], asked[1] - made[0]
    bucket = _buckets(levels, most.to(tl.float32) * _TIME_UNIT)
    same = _buckets(levels, least.to(tl.float32) * _TIME_UNIT) == bucket
    return tl.where(same & ((least >= 0) | (most <= 0)), bucket, -1)


@triton.jit
def add_time_bias(
    half: tl.tensor,
    levels: tl.tensor,
    sole: tl.tensor,
    lines: tl.tensor,
    clock: tl.tensor,
    first: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Add half the bias between the times `lines` and `clock`'s from `first`; give the buckets."""
    if sole >= 0:
        half += _look_up(levels, sole, _CELLS).to(tl.float32, bitcast=True)
        buckets = tl.zeros(half.shape, tl.int32)  # Not read: `sole` says it all.
    else:
        down, across = lines[:, None], load_times(clock, first, half.shape[1])[None, :]
        gaps = (_part(down, 0) - _part(across, 0)) + (_part(down, 32) - _part(across, 32))
        buckets = _buckets(levels, gaps)
        half += _look_up(levels, buckets, _CELLS).to(tl.float32, bitcast=True)
    return half, buckets


@triton.jit
def near(distance: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """A tile's `distance` from the diagonal, held where all its pairs are just beyond `reach`."""
    limit = reach.to(tl.int32) + TILE
    return tl.minimum(tl.maximum(distance, -limit), limit)


@triton.jit
def position_tile(
    positions: tl.tensor,
    distance: tl.tensor,
    reach: tl.tensor,
    lines: tl.tensor,
    columns: tl.tensor,
    ASM: tl.constexpr,
) -> tl.tensor:
    """Half the position bias of the pairs whose `j - i` is `distance + line + column`."""
    corner = positions + (reach.to(tl.int32) + _MARGIN + near(distance, reach))
    places = corner + lines[:, None] + columns[None, :]
    if ASM:
        # A `tl.load` would get a layout of its own, and the tile a trip through shared memory.
        text: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
        return tl.inline_asm_elementwise(text, "=f,l", [places.to(tl.int64)], tl.float32, True, 1)
    else:
        return tl.load(places)


class Tables(NamedTuple):
    """The bias in the forms that kernels read."""

    positions: Tensor | None = None  # The position table between its margins
    levels: Tensor | None = None  # The cells' entries, then the bits of the time table
    times: Tensor | None = None  # The keys' times, the queries', a spare tile, then runs' extremes


def prepare(spec: Spec, reach: int, q: Tensor, k: Tensor) -> Tables:
    position, time, *clocks = contiguous(*spec[3:7])
    if position is None and time is None:
        return Tables()
    keys, queries = k.shape[0], q.shape[0]
    entries = 0 if position is None else 2 * (reach + _MARGIN.value) + 1
    total = 0 if time is None else keys + queries + TILE.value
    levels = q.new_empty(_LEVELS_SIZE.value, dtype=torch.int32)
    positions = q.new_empty(entries, dtype=torch.float32) if entries else None
    times = q.new_empty(3 * total, dtype=torch.int64) if total else None
    _prepare_kernel(
        cdiv(max(entries, total), _BLOCK),
        *(levels, positions, times, position, time, *clocks, reach, keys, queries),
        BLOCK=_BLOCK,
        num_warps=8,
    )
    return Tables(positions, levels if total else None, times)
