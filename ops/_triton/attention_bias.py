"""The learned position and time bias inside attention's kernels, and its gradients.

Position bias depends on `j - i` alone, so every tile of it is a window of one *strip*: a few dozen
lines, each the table moved on by one place. A kernel loads that window as it loads keys, and adds
the logits' gradient to the same window of a strip of sums, whose diagonals are folded afterwards.

Time bias is looked up pair by pair. With 16-bit inputs (`FAST`), a time is the sum of two float32s
and the logarithm is the GPU's approximate one, so a gap within a millionth of a bucket's edge may
fall on either side. With float32 inputs the buckets are exact.

All tables here hold half the bias, as SiLU is computed from half the logit.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._attention import BUCKET_WIDTH, TIME_BUCKETS, Spec
from .launch import Launcher, cdiv
from .tiles import describe

_LAST_BUCKET = tl.constexpr(TIME_BUCKETS - 1)
_PER_DOUBLING = tl.constexpr(math.log(2) / BUCKET_WIDTH)
_LEVELS = tl.constexpr(160)  # More buckets than any 64-bit gap reaches, so lookups need no clamp
_TILE = tl.constexpr(64)  # No side of a biased tile is longer.
_LINES = tl.constexpr(_TILE.value + 8)
_ROUNDER = 1.5 * 2**23  # Adding it leaves a float32's whole part in the low bits.
_LEVEL_ASM = tl.constexpr(f"fma.rm.f32 $0, $1, {_PER_DOUBLING.value}, {_ROUNDER};")
_ROUNDER_BITS = tl.constexpr(0x4B400000)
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


@Launcher
def _prepare_kernel(
    levels: tl.tensor,
    strips: tl.tensor,
    pairs: tl.tensor,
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
        entry = tl.load(time_bias + tl.minimum(index, _LAST_BUCKET), index < _LEVELS)
        tl.store(levels + index, 0.5 * entry.to(tl.float32), index < _LEVELS)
    if pairs is not None:
        is_key, live = index < keys, index < keys + queries
        time = tl.load(timestamps + index, is_key, other=0).to(tl.int64)
        time += tl.load(query_times + (index - keys), live & (is_key == 0), other=0).to(tl.int64)
        high = time.to(tl.float32)
        tl.store(pairs + 2 * index, high, live)
        tl.store(pairs + 2 * index + 1, (time - high.to(tl.int64)).to(tl.float32), live)


@triton.jit
def load_times(
    times: tl.tensor, index: tl.tensor, count: tl.tensor, FAST: tl.constexpr
) -> tl.tensor:
    """Times as a pair whose sum they are. An index past `count` repeats the last."""
    index = tl.minimum(index, count - 1)
    if FAST:
        both = tl.load(times + index)
        return both.to(tl.int32).to(tl.float32, bitcast=True), (both >> 32).to(tl.int32).to(
            tl.float32, bitcast=True
        )
    else:
        return tl.load(times + index).to(tl.int64), 0


@triton.jit
def time_buckets(
    first: tl.tensor, second: tl.tensor, edges: tl.tensor, FAST: tl.constexpr
) -> tl.tensor:
    """The bucket of each gap between two `load_times`. `edges[b]` is the least beyond bucket b."""
    if FAST:
        size = tl.maximum(tl.abs((first[0] - second[0]) + (first[1] - second[1])), 1.0)
        log = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [size], tl.float32, True, 1
        )
        return tl.inline_asm_elementwise(_LEVEL_ASM, "=r,f", [log], tl.int32, True, 1)
    else:
        # float32 cannot place a gap near an edge, so aim a little low and compare exactly.
        gaps = tl.abs(first[0] - second[0])
        level = tl.log2(tl.maximum(gaps.to(tl.float32), 1.0)) * _PER_DOUBLING - 0.01
        low = tl.minimum(level.to(tl.int32), _LAST_BUCKET - 1)
        return low + (gaps >= tl.load(edges + low)).to(tl.int32) + _ROUNDER_BITS


@triton.jit
def time_tile(levels: tl.tensor, buckets: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Half the time bias of `time_buckets`, which count from `_ROUNDER_BITS`."""
    if FAST:
        # A `tl.load` would get a layout of its own, and the tile a trip through shared memory.
        base = levels.to(tl.int64) - 4 * tl.full([], _ROUNDER_BITS, tl.int64)
        text: tl.constexpr = "{.reg .b64 a; mad.wide.u32 a, $1, 4, $2; ld.global.nc.f32 $0, [a];}"
        return tl.inline_asm_elementwise(text, "=f,r,l", [buckets, base], tl.float32, True, 1)
    else:
        return tl.load(levels + (buckets - _ROUNDER_BITS))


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
def add_time_gradient(
    sums: tl.tensor, copy: tl.tensor, tile: tl.tensor, buckets: tl.tensor, unit: tl.tensor
) -> None:
    """Add each line of the tile, bucket by bucket, to `sums[copy, bucket, line]`."""
    places = sums + copy * (_LEVELS * _TILE) + tl.arange(0, tile.shape[0])
    low, high = tl.min(buckets), tl.max(buckets)
    # Triton would not pipeline the caller's loop if this one stood directly inside it.
    if low == high:
        _add(places + (low - _ROUNDER_BITS) * _TILE, tl.sum(tile, 1), unit)
    else:
        for bucket in range(low, high + 1):
            lines = tl.sum(tl.where(buckets == bucket, tile, 0.0), 1)
            _add(places + (bucket - _ROUNDER_BITS) * _TILE, lines, unit)


@functools.cache
def _bucket_edges(device: torch.device) -> Tensor:
    edges = [math.ceil(math.exp(BUCKET_WIDTH * bucket)) for bucket in range(1, TIME_BUCKETS)]
    # A blocking copy would sync.
    return torch.tensor(edges, device="cpu").to(device, non_blocking=True)


class Tables(NamedTuple):
    """The bias in the forms that kernels read."""

    strips: Tensor | None = None
    levels: Tensor | None = None
    key_times: Tensor | None = None
    query_times: Tensor | None = None
    edges: Tensor | None = None


def prepare(spec: Spec, reach: int, q: Tensor, k: Tensor, fast: bool) -> Tables:
    if spec.position_bias is None and spec.time_bias is None:
        return Tables()
    position, time, key_times, query_times = (x if x is None else x.contiguous() for x in spec[3:7])
    keys, queries = k.shape[0], q.shape[0]
    levels = q.new_empty(_LEVELS.value, dtype=torch.float32)
    strips = pairs = None
    if position is not None:
        dtype = torch.float32 if q.dtype == torch.float32 else torch.float16
        strips = q.new_empty((2 * _LINES.value, _strip_width(reach)), dtype=dtype)
    if time is not None and fast:
        pairs = q.new_empty((keys + queries, 2), dtype=torch.float32)
    size = 0 if strips is None else strips.numel()
    _prepare_kernel(
        cdiv(max(size, 1 if pairs is None else keys + queries), _BLOCK),
        *(
            levels,
            strips,
            pairs,
            position,
            time,
            key_times,
            query_times,
            reach,
            keys,
            queries,
            size,
        ),
        BLOCK=_BLOCK,
    )
    if time is None:
        return Tables(strips)
    if pairs is None:
        return Tables(strips, levels, key_times, query_times, _bucket_edges(q.device))
    # Queries' times follow the keys' in one tensor: a view of its own would not always be aligned.
    return Tables(strips, levels, pairs.view(torch.int64), pairs.view(torch.int64))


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
