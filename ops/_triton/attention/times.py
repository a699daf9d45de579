"""Attention's time bias: from two int64 times to their gap's bucket, exactly, with no logarithm.

The bits of a gap's float32 are nearly its logarithm, so they give its bucket or the one before. A
comparison with the bucket's edge settles which.

Away from the diagonal, bounds on a tile's times spare most of the lookups: either the tile lies in
one bucket, or each of its lines meets two at most.
"""

import bisect
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._attention import BUCKET_WIDTH, TIME_BUCKETS
from ..launch import Launcher
from ..tiles import LANE_COLUMNS, load_directly


def _edge(bucket: int) -> int:
    """The least gap beyond `bucket`."""
    return bisect.bisect_left(
        range(2**62), True, lo=1, key=lambda gap: math.log(gap) / BUCKET_WIDTH >= bucket + 1
    )


_LAST = tl.constexpr(TIME_BUCKETS - 1)
_EDGES = tl.constexpr(tuple(map(_edge, range(_LAST.value))))
# A float32's bits rise by 2**23 with each doubling. These turn them into buckets, under one short.
_PER_BIT = tl.constexpr(int(math.log(2) / BUCKET_WIDTH * 2**9))
_AT_ONE = tl.constexpr(math.ceil(127 * _PER_BIT.value / 2**9))
# The levels are int32s: the edges, two each; then the time table; then the edges as float32s.
_VALUES, _ROUGH_EDGES, LEVELS_SIZE = tl.constexpr(256), tl.constexpr(512), tl.constexpr(1024)
_ROUNDING = tl.constexpr(2.0**-20)  # More than a few float32 operations lose, as a share
_RUN = tl.constexpr(32)  # Items whose times share a pair of bounds


class Clock(NamedTuple):
    """One row's times among those that `fill_times` wrote."""

    times: tl.tensor  # The first
    total: tl.tensor  # How far on their runs' bounds lie
    count: tl.tensor


@triton.jit
def _fill_edges(edges: tl.tensor) -> tl.tensor:
    buckets = tl.arange(0, _LAST)
    table = tl.zeros([_LAST], tl.int64)
    for bucket in tl.static_range(_LAST):
        table = tl.where(buckets == bucket, _EDGES[bucket], table)
    tl.store(edges + buckets, table)
    return table


@Launcher
def _edges_kernel(table: tl.tensor, unused: tl.int64) -> None:
    """The one program writes the buckets' edges."""
    _fill_edges(table)


def edges(device: torch.device) -> Tensor:
    """The table that `bucket_of` reads."""
    table = torch.empty(_LAST.value, dtype=torch.int64, device=device)
    _edges_kernel(1, table, 0)
    return table


@triton.jit
def fill_levels(levels: tl.tensor, time_bias: tl.tensor) -> None:
    rough = _fill_edges(levels.to(tl.pointer_type(tl.int64))).to(tl.float32)
    tl.store(levels + _ROUGH_EDGES + tl.arange(0, _LAST), rough.to(tl.int32, bitcast=True))
    buckets = tl.arange(0, _ROUGH_EDGES - _VALUES)
    level = 0.5 * tl.load(time_bias + tl.minimum(buckets, _LAST)).to(tl.float32)
    tl.store(levels + _VALUES + buckets, level.to(tl.int32, bitcast=True))


@triton.jit
def _time_at(
    index: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
) -> tl.tensor:
    index = tl.minimum(index, keys + queries - 1)
    time = tl.load(timestamps + index, (index >= 0) & (index < keys), other=0).to(tl.int64)
    return time + tl.load(query_times + (index - keys), index >= keys, other=0).to(tl.int64)


@triton.jit
def _bound(time: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """A float32 just above `SIGN * time`, or equal to it."""
    near = time.to(tl.float32)
    short = (tl.abs(near) >= 2.0**62) | ((time - near.to(tl.int64)) * SIGN > 0)
    return SIGN * near + tl.where(short, tl.abs(near) * 2.0**-23, 0.0)


@triton.jit
def _greater(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other)


@triton.jit
def _run_bound(first: tl.tensor, last: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """The bits of a float32 above each run's times, or with `SIGN` -1 below, given its two ends.

    In a block of `_RUN` runs, each holds the later ones' first times and the earlier ones' last.
    """
    firsts = tl.reshape(_bound(first, SIGN), [first.shape[0] // _RUN, _RUN])
    lasts = tl.reshape(_bound(last, SIGN), firsts.shape)
    ahead = tl.associative_scan(tl.flip(firsts, 1), 1, _greater)
    bound = SIGN * tl.maximum(tl.flip(ahead, 1), tl.associative_scan(lasts, 1, _greater))
    return tl.reshape(bound, first.shape).to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def fill_times(
    times: tl.tensor,
    total: tl.tensor,
    index: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
) -> None:
    """Write the times at `index`, and `total` further on, bounds on the run that each starts."""
    time = _time_at(index, timestamps, query_times, keys, queries)
    last = _time_at(index + (_RUN - 1), timestamps, query_times, keys, queries)
    tl.store(times + index, time, index < total)
    bounds = _run_bound(time, last, -1) | (_run_bound(time, last, 1) << 32)
    tl.store(times + total + index, bounds, index < total)


@triton.jit
def load_times(clock: Clock, first: tl.tensor, SIZE: tl.constexpr, ASM: tl.constexpr) -> tl.tensor:
    """`SIZE` times of a row from `first` on. Those past the row meet only zeros."""
    steps = tl.arange(0, SIZE)
    own = steps & (-1 - LANE_COLUMNS)
    return load_directly(clock.times + first + (steps & LANE_COLUMNS) + own, ASM)


@triton.jit
def time_span(clock: Clock, first: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Float32 bounds on the row's times among the `load_times` of these arguments."""
    # The next row's times would widen them.
    run = clock.times + clock.total + tl.maximum(tl.minimum(first, clock.count - _RUN), 0)
    bounds = tl.load(run)
    earliest = bounds.to(tl.int32).to(tl.float32, bitcast=True)
    latest = (bounds >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    if SIZE > _RUN:
        more = time_span(clock, first + _RUN, SIZE - _RUN)
        earliest, latest = tl.minimum(earliest, more[0]), tl.maximum(latest, more[1])
    return earliest, latest


@triton.jit
def share_levels(levels: tl.tensor) -> tl.tensor:
    """Put the levels in shared memory, and return their address there."""
    # Whole kilobytes keep Triton's own shared memory, which follows, aligned for TMA.
    text: tl.constexpr = "{.shared .align 1024 .b32 levels[1024]; mov.u32 $0, levels;}"
    address = tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1)
    cells = tl.arange(0, LEVELS_SIZE)
    entries = [address + 4 * cells, tl.load(levels + cells)]
    tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", entries, tl.int32, False, 1)
    text_after: tl.constexpr = "bar.sync 0; mov.u32 $0, $1;"
    return tl.inline_asm_elementwise(text_after, "=r,r", [address], tl.int32, False, 1)


@triton.jit
def _edge_of(levels: tl.tensor, bucket: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The least gap beyond a bucket before the last. `levels` is a pointer or a `share_levels`."""
    if levels.dtype.is_ptr():
        return tl.load(levels.to(tl.pointer_type(tl.int64)) + bucket).to(DTYPE)
    elif DTYPE == tl.uint32:
        low: tl.constexpr = "{.reg .b32 a; mad.lo.s32 a, $2, 8, $1; ld.shared.b32 $0, [a];}"
        return tl.inline_asm_elementwise(low, "=r,r,r", [levels, bucket], tl.uint32, True, 1)
    else:
        text: tl.constexpr = "{.reg .b32 a; mad.lo.s32 a, $2, 8, $1; ld.shared.b64 $0, [a];}"
        return tl.inline_asm_elementwise(text, "=l,r,r", [levels, bucket], tl.int64, True, 1).to(
            DTYPE
        )


@triton.jit
def _float_at(levels: tl.tensor, FIRST: tl.constexpr, bucket: tl.tensor) -> tl.tensor:
    if levels.dtype.is_ptr():
        return tl.load(levels + FIRST + bucket).to(tl.float32, bitcast=True)
    else:
        text: tl.constexpr = "{.reg .b32 a; mad.lo.s32 a, $2, 4, $1; ld.shared.f32 $0, [a];}"
        operands = [levels + 4 * FIRST, bucket]
        return tl.inline_asm_elementwise(text, "=f,r,r", operands, tl.float32, True, 1)


@triton.jit
def _guess(gap: tl.tensor) -> tl.tensor:
    """The bucket of a float32 gap, or the one before."""
    scaled = (gap.to(tl.int32, bitcast=True) >> 16) * _PER_BIT - (_AT_ONE << 16)
    return tl.maximum(scaled, 0) >> 16


@triton.jit
def _bucket(levels: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """The bucket of an unsigned gap: of 64 bits, or of up to 2**31."""
    guess = _guess(gap.to(tl.float32))
    if gap.dtype == tl.uint64:
        guess = tl.minimum(guess, _LAST - 1)
    return tl.where(gap >= _edge_of(levels, guess, gap.dtype), guess + 1, guess)


@triton.jit
def bucket_of(edges: tl.tensor, asked: tl.tensor, made: tl.tensor) -> tl.tensor:
    """The bucket of the gap between two int64 times, which broadcast."""
    if edges.dtype.is_ptr():
        gap = tl.maximum(asked, made) - tl.minimum(asked, made)
    else:  # With more operations on whole tiles, Triton 3.6 gives the bias a layout of its own.
        text: tl.constexpr = (
            "{.reg .s64 a, b; max.s64 a, $1, $2; min.s64 b, $1, $2; sub.s64 $0, a, b;}"
        )
        gap = tl.inline_asm_elementwise(text, "=l,l,l", [asked, made], tl.int64, True, 1)
    return _bucket(edges, gap.to(tl.uint64, bitcast=True))  # An int64 may not hold it.


@triton.jit
def _sole_bucket(levels: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """The one bucket of all gaps between these rough bounds, or -1."""
    guess = tl.minimum(_guess(most), _LAST - 1)
    bucket = tl.where(most >= _float_at(levels, _ROUGH_EDGES, guess), guess + 1, guess)
    start = _float_at(levels, _ROUGH_EDGES, tl.maximum(bucket - 1, 0))
    return tl.where(least >= start, bucket, -1)


@triton.jit
def add_time_bias(
    half: tl.tensor,
    levels: tl.tensor,
    lines: tl.tensor,
    line_span: tl.tensor,
    columns: tl.tensor,
    column_span: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Add half the bias between two `load_times`, given their `time_span`s.

    Also returns the buckets that it found, as `(sole, paired, lower, buckets)`. `sole` is the
    tile's only one, or else -1 and `buckets` has each pair's. Then, if `paired`, a line's pairs lie
    in its `lower` bucket or the next.
    """
    earliest, latest = column_span
    before, after = line_span[0] - latest, earliest - line_span[1]
    least = tl.maximum(before, after) * (1 - _ROUNDING)
    most = tl.maximum(line_span[1] - earliest, latest - line_span[0]) * (1 + _ROUNDING)
    sole = _sole_bucket(levels, least, most)
    # A bucket's end is over 4 / 3 of its start. The second test keeps sums below from wrapping.
    paired = (3 * (latest - earliest) < least) & (tl.abs(latest) + most < 2.0**62)
    lines, columns = lines[:, None], columns[None, :]
    lower, buckets = tl.zeros(lines.shape, tl.int32), tl.zeros(half.shape, tl.int32)
    if sole >= 0:
        half += _float_at(levels, _VALUES, sole)
    elif paired:
        past = before > 0
        nearest = tl.abs(lines - tl.where(past, latest, earliest).to(tl.int64))
        lower = tl.minimum(_bucket(levels, nearest.to(tl.uint64)), _LAST - 1)
        edge = _edge_of(levels, lower, tl.int64)
        early = columns < lines + tl.where(past, 1 - edge, edge)
        if_early, if_late = lower + past.to(tl.int32), lower + 1 - past.to(tl.int32)
        buckets = tl.where(early, if_early, if_late)
        half += tl.where(
            early, _float_at(levels, _VALUES, if_early), _float_at(levels, _VALUES, if_late)
        )
    elif most < 2.0**31:
        gaps = tl.abs(lines.to(tl.int32) - columns.to(tl.int32))
        buckets = _bucket(levels, gaps.to(tl.uint32, bitcast=True))
        half += _float_at(levels, _VALUES, buckets)
    else:
        buckets = bucket_of(levels, lines, columns)
        half += _float_at(levels, _VALUES, buckets)
    return half, (sole, paired, lower, buckets)
