"""The learned position and time bias inside attention's kernels, and its gradients.

Position bias depends on `j - i` alone, so every tile of it is a window of one *strip*: a few dozen
lines, each the table moved on by one place. A kernel loads that window as it loads keys, and adds
the logits' gradient to the same window of a strip of sums, whose diagonals are folded afterwards.

Time bias is looked up pair by pair, without a logarithm. A time is the sum of two float32s. The top
bits of a gap's float32 name a *cell*, a quarter of a doubling, in which at most one bucket ends, and
the cell's entry says where. Buckets are exact for gaps up to 2**24; beyond, their edges are placed
to one part in 2**22. Far from the diagonal most tiles lie in one bucket, which their extreme times show.

All tables here hold half the bias, as SiLU is computed from half the logit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._attention import BUCKET_WIDTH, TIME_BUCKETS, Spec
from .launch import Launcher, cdiv
from .tiles import describe

_BUCKETS = tl.constexpr(TIME_BUCKETS)
_BUCKET_WIDTH = tl.constexpr(BUCKET_WIDTH)
_CELLS = tl.constexpr(2048)
_CELL_BITS = tl.constexpr(21)  # The bits of a float32 below its cell
_CELL_SIZE = tl.constexpr(2**_CELL_BITS.value)
_RUN = tl.constexpr(32)  # Items whose earliest and latest time are kept together
_GROUP = tl.constexpr(4)  # Buckets whose gradients are summed together
_LEVELS = tl.constexpr(TIME_BUCKETS + _GROUP.value - 1)
_TILE = tl.constexpr(64)  # No side of a biased tile is longer.
_LINES = tl.constexpr(_TILE.value + 8)
_BLOCK = 1024
_SUMS_BYTES = 2**23  # Copies of the sums spread the atomic additions, and should stay in the cache.
_MOST_COPIES = 16


@triton.jit
def _window(distance: tl.tensor, reach: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a tile whose corner is at `distance` lies in a strip, and the strip's width."""
    margin = reach.to(tl.int32) + _TILE
    place = tl.minimum(tl.maximum(distance, -margin), margin) + 2 * _TILE + margin
    line = -place & 7  # Moving down a diagonal keeps the window's start on 16 bytes.
    return line, (place + line) // 8 * 8, (margin // 4 + 1) * 8 + 5 * _TILE


def _strip_width(reach: int) -> int:
    return ((reach + _TILE.value) // 4 + 1) * 8 + 5 * _TILE.value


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
) -> None:
    """A program fills one block of each of: the strip and its mirror, the levels, the times."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if position_bias is not None:
        width = _window(0, reach)[2]
        line, column = index.to(tl.int32) // width, index.to(tl.int32) % width
        distance = column - line % _LINES - (reach + 3 * _TILE)
        distance = tl.where(line < _LINES, distance, -distance)
        entry = tl.load(position_bias + reach + tl.minimum(tl.maximum(distance, -reach), reach))
        tl.store(strips + index, 0.5 * entry.to(tl.float32), index < strip_size)
    if time_bias is not None:
        if tl.program_id(0) == 0:
            tl.store(levels + tl.arange(0, _CELLS), _cell_entries())
            entry = 0.5 * tl.load(time_bias + index, index < _BUCKETS).to(tl.float32)
            tl.store(levels + _CELLS + index, entry.to(tl.int32, bitcast=True), index < _BUCKETS)
        time = _time_at(index, timestamps, query_times, keys, queries)
        earliest, latest = time, time
        for ahead in range(1, _RUN):
            later = _time_at(index + ahead, timestamps, query_times, keys, queries)
            earliest, latest = tl.minimum(earliest, later), tl.maximum(latest, later)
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
def _strip_places(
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
    line, column, width = _window(distance, reach)
    line += MIRROR * _LINES
    if TMA:
        return strips.load([line, column]).to(tl.float32)
    else:
        return tl.load(strips + _strip_places(line, column, width, LINES, COLUMNS)).to(tl.float32)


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
    line, column, width = _window(distance, reach)
    line += copy * _LINES
    if TMA and unit is None:
        sums.atomic_add([line, column], tile)
    else:
        _add(sums + _strip_places(line, column, width, tile.shape[0], tile.shape[1]), tile, unit)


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
    places = sums + copy * (_LEVELS * _TILE) + tl.arange(0, tile.shape[0])
    # Triton would not pipeline the caller's loop if this one stood directly inside it.
    if sole >= 0:
        _add(places + sole * _TILE, tl.sum(tile, 1), unit)
    else:
        group = places[:, None] + tl.arange(0, _GROUP)[None, :] * _TILE
        for first in range(tl.min(buckets), tl.max(buckets) + 1, _GROUP):
            even = tl.join(_sum_of(tile, buckets, first), _sum_of(tile, buckets, first + 2))
            odd = tl.join(_sum_of(tile, buckets, first + 1), _sum_of(tile, buckets, first + 3))
            _add(group + first * _TILE, tl.join(even, odd).reshape(group.shape), unit)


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
        strips = q.new_empty((2 * _LINES.value, _strip_width(reach)), dtype=dtype)
    if time is not None:
        times = q.new_empty(3 * (keys + queries), dtype=torch.int64)
    size = 0 if strips is None else strips.numel()
    _prepare_kernel(
        cdiv(max(size, 0 if times is None else keys + queries), _BLOCK),
        *(levels, strips, times, position, time, *clocks, reach, keys, queries, size),
        BLOCK=_BLOCK,
    )
    return Tables(strips, None if time is None else levels, times)


class Sums:
    """Where the dq pass adds the tables' gradients.

    In deterministic mode they are added in fixed point, which gives the same bits in any order.
    """

    def __init__(self, tables: Tables, reach: int, grad: Tensor, v: Tensor) -> None:
        self.reach, self.unit = reach, None
        dtype = torch.float32
        if torch.are_deterministic_algorithms_enabled():
            # No logit's gradient exceeds 2.2 |grad_i| |v_j|, and no sum has more terms than this.
            grads, values = (x.norm(dim=2, dtype=torch.float32).amax() for x in (grad, v))
            terms = grad.shape[1] * (grad.shape[0] + 1) * (v.shape[0] + 1)
            self.unit = 2.0**61 / min(terms, 2**40) / (grads * values).clamp(min=1e-18)
            dtype = torch.int64
        strip = 0 if tables.strips is None else tables.strips.numel() // 2
        time = 0 if tables.levels is None else _LEVELS.value * _TILE.value
        self.copies = max(1, min(_MOST_COPIES, _SUMS_BYTES // (4 * (strip + time))))
        both = grad.new_zeros(self.copies * (strip + time), dtype=dtype)
        position, times = both.split([self.copies * strip, self.copies * time])
        self.position = position.view(self.copies * _LINES.value, -1) if strip else None
        self.time = times.view(self.copies, _LEVELS.value, -1) if time else None

    def arguments(self, block: list[int] | None) -> tuple[Any, ...]:
        """The kernel's arguments; `block` is its tile's shape if it uses TMA."""
        if self.position is not None and block is not None and self.unit is None:
            return describe(self.position, block), self.time, None
        return self.position, self.time, self.unit

    def fold(self, position: Tensor, time: Tensor, factor: float) -> None:
        """Write the tables' gradients, times `factor`."""
        if self.position is not None:
            lines, width = _LINES.value, self.position.shape[1]
            shape, strides = (self.copies, lines, width - lines), (lines * width, width + 1, 1)
            diagonals = self.position.as_strided(shape, strides).sum((0, 1), dtype=self._exact())
            self._clamp_into(position, diagonals, 3 * _TILE.value, factor)
        if self.time is not None:
            self._clamp_into(time, self.time.sum((0, 2), dtype=self._exact()), 0, factor)

    def _exact(self) -> torch.dtype:
        return torch.float32 if self.unit is None else torch.int64

    def _clamp_into(self, table: Tensor, sums: Tensor, first: int, factor: float) -> None:
        """`table` gets `sums[first:]`, and at its ends all that lies beyond them."""
        end = first + table.shape[0]
        sums[end - 1] = sums[end - 1 :].sum()
        if first:
            sums[first] = sums[: first + 1].sum()
        torch.mul(sums[first:end], factor if self.unit is None else factor / self.unit, out=table)
