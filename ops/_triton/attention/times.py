"""Attention's time bias for a tile.

Away from the diagonal, bounds on a tile's times spare most of the lookups: either the tile lies in
one bucket, or each of its lines meets two at most.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import LANE_COLUMNS, load_directly
from .buckets import level_of, look_up, look_up_pairs, sole_bucket

_ROUNDING = tl.constexpr(2.0**-20)  # More than a few float32 operations lose, as a share
_RUN = tl.constexpr(32)  # Items whose times share a pair of bounds


class Clock(NamedTuple):
    """One row's times among those that `fill_times` wrote."""

    times: tl.tensor  # The first
    total: tl.tensor  # How far on their runs' bounds lie
    count: tl.tensor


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
    sole = sole_bucket(levels, least, most)
    # A bucket's end is over 4 / 3 of its start. The second test keeps sums below from wrapping.
    paired = (3 * (latest - earliest) < least) & (tl.abs(latest) + most < 2.0**62)
    nearest, past = tl.where(before > 0, latest, earliest).to(tl.int64), before > 0
    lines, columns = lines[:, None], columns[None, :]
    lower, buckets = tl.zeros(lines.shape, tl.int32), tl.zeros(half.shape, tl.int32)
    low_halves, narrow = (lines.to(tl.int32), columns.to(tl.int32)), most < 2.0**31
    if sole >= 0:
        half += level_of(levels, sole)
    elif paired & narrow:
        level, buckets, lower = look_up_pairs(levels, *low_halves, nearest.to(tl.int32), past)
        half += level
    elif paired:
        level, buckets, lower = look_up_pairs(levels, lines, columns, nearest, past)
        half += level
    elif narrow:
        level, buckets = look_up(levels, *low_halves)
        half += level
    else:
        level, buckets = look_up(levels, lines, columns)
        half += level
    return half, (sole, paired, lower, buckets)
