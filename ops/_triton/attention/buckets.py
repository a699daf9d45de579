"""From two int64 times to their gap's bucket and its bias: exactly, with no logarithm.

The bits of a gap's float32 are nearly its logarithm, so they give its bucket or the one before. A
comparison with the bucket's edge settles which. The edges and the bias lie in one table, the
*levels*, which a function takes as a pointer or as the result of `share_levels`.
"""

import bisect
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._attention import BUCKET_WIDTH, TIME_BUCKETS
from ..launch import Launcher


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
# The levels are int32s: the edges, two each; the time table; the edges as float32s; as uint32s.
_VALUES, _ROUGH_EDGES, _LOW_EDGES, LEVELS_SIZE = map(tl.constexpr, (256, 512, 768, 1024))


def _look_up_text(bits: int) -> str:
    """`look_up` in shared memory. The compiler's own takes more instructions and registers.

    With so many operations on whole tiles, Triton 3.6 would also give the bias a layout of its own.
    """
    skipped, size = _AT_ONE.value, bits // 8
    edges = (0 if bits == 64 else 4 * _LOW_EDGES.value) - size * skipped
    wide = "setp.lt.s64 p, $3, $4; @p sub.s64 gap, $4, $3;"  # An int64 may not hold the gap.
    lines = [
        f".reg .b{bits} gap, edge; .reg .b32 guess, at; .reg .pred p; sub.s{bits} gap, $3, $4;",
        wide if bits == 64 else "abs.s32 gap, gap;",
        f"cvt.rn.f32.u{bits} guess, gap; mul.hi.u32 guess, guess, {_PER_BIT.value};",
        f"max.u32 guess, guess, {skipped};",
        f"min.u32 guess, guess, {skipped + _LAST.value - 1};" if bits == 64 else "",
        f"mad.lo.s32 at, guess, {size}, $2; ld.shared.b{bits} edge, [at + {edges}];",
        f"setp.ge.u{bits} p, gap, edge; mad.lo.s32 at, guess, 4, $2; @p add.s32 at, at, 4;",
        f"ld.shared.f32 $0, [at + {4 * (_VALUES.value - skipped)}];",
        f"sub.s32 at, at, $2; shr.u32 at, at, 2; sub.s32 $1, at, {skipped};",
    ]
    return "{" + " ".join(lines) + "}"


_NARROW, _WIDE = tl.constexpr(_look_up_text(32)), tl.constexpr(_look_up_text(64))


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
    table, places = _fill_edges(levels.to(tl.pointer_type(tl.int64))), levels + tl.arange(0, _LAST)
    tl.store(places + _ROUGH_EDGES, table.to(tl.float32).to(tl.int32, bitcast=True))
    tl.store(places + _LOW_EDGES, table.to(tl.int32))
    buckets = tl.arange(0, _ROUGH_EDGES - _VALUES)
    level = 0.5 * tl.load(time_bias + tl.minimum(buckets, _LAST)).to(tl.float32)
    tl.store(levels + _VALUES + buckets, level.to(tl.int32, bitcast=True))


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
    """The least gap beyond a bucket before the last."""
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
    scaled = tl.umulhi(gap.to(tl.uint32, bitcast=True), tl.cast(_PER_BIT, tl.uint32))
    return tl.maximum(scaled.to(tl.int32) - _AT_ONE, 0)


@triton.jit
def _bucket(levels: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """The bucket of an unsigned gap: of 64 bits, or of up to 2**31."""
    guess = _guess(gap.to(tl.float32))
    if gap.dtype == tl.uint64:
        guess = tl.minimum(guess, _LAST - 1)
    return tl.where(gap >= _edge_of(levels, guess, gap.dtype), guess + 1, guess)


@triton.jit
def bucket_of(edges: tl.tensor, asked: tl.tensor, made: tl.tensor) -> tl.tensor:
    """The bucket of the gap between two int64 times, which broadcast. `edges` is a pointer."""
    gap = tl.maximum(asked, made) - tl.minimum(asked, made)
    return _bucket(edges, gap.to(tl.uint64, bitcast=True))  # An int64 may not hold it.


@triton.jit
def level_of(levels: tl.tensor, bucket: tl.tensor) -> tl.tensor:
    """Half a bucket's bias."""
    return _float_at(levels, _VALUES, bucket)


@triton.jit
def look_up(levels: tl.tensor, lines: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The level and the bucket of each gap between these times, which broadcast.

    They are int64, or the low halves as int32 if no gap reaches 2**31.
    """
    NARROW: tl.constexpr = lines.dtype == tl.int32
    if not levels.dtype.is_ptr():
        text: tl.constexpr = _NARROW if NARROW else _WIDE
        kinds: tl.constexpr = "=f,=r,r,r,r" if NARROW else "=f,=r,r,l,l"
        operands = [levels, lines, columns]
        return tl.inline_asm_elementwise(text, kinds, operands, (tl.float32, tl.int32), True, 1)
    else:
        if NARROW:
            buckets = _bucket(levels, tl.abs(lines - columns).to(tl.uint32))
        else:
            buckets = bucket_of(levels, lines, columns)
        return level_of(levels, buckets), buckets


@triton.jit
def look_up_pairs(
    levels: tl.tensor, lines: tl.tensor, columns: tl.tensor, nearest: tl.tensor, past: tl.tensor
) -> tuple[tl.tensor, ...]:
    """`look_up` where each line meets two buckets at most, and then the lower of those.

    The columns end at the time `nearest`, and lie before the lines if `past`.
    """
    UNSIGNED: tl.constexpr = tl.uint32 if lines.dtype == tl.int32 else tl.uint64
    lower = tl.minimum(_bucket(levels, tl.abs(lines - nearest).to(UNSIGNED)), _LAST - 1)
    edge = _edge_of(levels, lower, UNSIGNED).to(lines.dtype)
    if lines.dtype == tl.int32:  # Low halves can be compared only as differences.
        lines, columns = lines - nearest, columns - nearest
    early = columns < lines + tl.where(past, 1 - edge, edge)
    if_early, if_late = lower + past.to(tl.int32), lower + 1 - past.to(tl.int32)
    level = tl.where(early, level_of(levels, if_early), level_of(levels, if_late))
    return level, tl.where(early, if_early, if_late), lower


@triton.jit
def sole_bucket(levels: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """The one bucket of all gaps between these rough bounds, or -1."""
    guess = tl.minimum(_guess(most), _LAST - 1)
    start = _float_at(levels, _ROUGH_EDGES, tl.maximum(guess - 1, 0))
    end = _float_at(levels, _ROUGH_EDGES, guess)
    return tl.where(least >= end, guess + 1, tl.where((least >= start) & (most < end), guess, -1))
