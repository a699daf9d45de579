"""The production layer's gate within its output's matmul, on Hopper and in 16 bits.

The gate's result is three times as wide as the attention's, and here it never leaves the registers.
A program takes every n-th tile of the output, and each of its two consumers has half of a tile's
items. One producer warp feeds them the items, and one the matrix. In plain Triton, which waits for
each product, this is no faster than the gate and the matmul apart.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as finish
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .._core.dropout import Dropout
from .._core.tensors import contiguous
from .._norms import LAYER_NORM
from .attention.weights import silu
from .launch import Constants, Launcher, cdiv, power_of_two, processors
from .norms_kernels import gate_factors_kernel, kept, widened
from .rings import Ring, allocate, arrival, claim, product_layout, release, tma_load, tma_store
from .tiles import describe

ITEMS, COLUMNS = gl.constexpr(128), gl.constexpr(256)  # Of a tile of the output
SIDE, CONSUMERS = gl.constexpr(64), gl.constexpr(2)  # A consumer reads its items in squares.
DEPTH = gl.constexpr(16)  # A *slice* is this many columns, gated and multiplied together.
_ITEM_PLACES, _MATRIX_PLACES = gl.constexpr(6), gl.constexpr(5)  # They fill shared memory.
_TO_BFLOAT16, _TO_FLOAT16 = (gl.constexpr(f"cvt.rn.{x}x2.f32 $0, $2, $1;") for x in ("bf16", "f16"))
_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


class Tiled(NamedTuple):
    """TMA descriptors"""

    out: tl.tensor
    x: tl.tensor
    uvqk: tl.tensor
    attention: tl.tensor
    matrix: tl.tensor


class Gate(NamedTuple):
    by_item: tl.tensor  # These two are from `gate_factors_kernel`.
    by_column: tl.tensor
    total: tl.int64
    threshold: tl.int64
    gain: tl.float32


class Factors(NamedTuple):
    """One step of the norm, and a dropout key."""

    factor: tl.tensor
    shift: tl.tensor
    key: tl.tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    HIDDEN: int
    ACROSS: int  # The output's width, in tiles
    DROPS: bool


@gluon.jit
def _turns(gate: Gate, S: gl.constexpr) -> tuple[tl.tensor, ...]:
    """The `range` of this program's tiles."""
    return gl.program_id(0), gl.cdiv(gate.total.to(gl.int32), ITEMS) * S.ACROSS, gl.num_programs(0)


@gluon.jit
def _corner(turn: tl.tensor, S: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Tiles of the same items run side by side, so those are read from memory once."""
    return turn // S.ACROSS * ITEMS, turn % S.ACROSS * COLUMNS


@gluon.jit
def _send(
    source: tl.tensor, ring: Ring, use: tl.tensor, first: tl.tensor, column: tl.tensor
) -> None:
    place = claim(ring, use)
    mbarrier.expect(ring.full.index(place), CONSUMERS * source.block_type.nbytes)
    for n in gl.static_range(CONSUMERS):
        square = ring.tiles.index(place * CONSUMERS + n)
        tma_load(source, [first + n * SIDE, column], ring.full.index(place), square)


@gluon.jit
def _feed_items(gate: Gate, tiled: Tiled, ring: Ring, S: gl.constexpr) -> None:
    begin, end, stride = _turns(gate, S)
    use = begin * 0
    for turn in range(begin, end, stride):
        first, left = _corner(turn, S)
        for column in range(0, S.HIDDEN, SIDE):
            _send(tiled.uvqk, ring, use, first, column)
            _send(tiled.attention, ring, use + 1, first, column)
            use += 2
        for column in range(left, left + COLUMNS, SIDE):
            _send(tiled.x, ring, use, first, column)
            use += 1


@gluon.jit
def _feed_matrix(gate: Gate, tiled: Tiled, ring: Ring, S: gl.constexpr) -> None:
    """A place holds a slice's lines in each of the matrix's three parts."""
    begin, end, stride = _turns(gate, S)
    use = begin * 0
    for turn in range(begin, end, stride):
        _first, left = _corner(turn, S)
        for line in range(0, S.HIDDEN, DEPTH):
            place = claim(ring, use)
            mbarrier.expect(ring.full.index(place), 3 * tiled.matrix.block_type.nbytes)
            for n in gl.static_range(3):
                lines = ring.tiles.index(3 * place + n)
                tma_load(tiled.matrix, [n * S.HIDDEN + line, left], ring.full.index(place), lines)
            use += 1


@gluon.constexpr_function
def _operand_layout() -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, product_layout(COLUMNS.value), 2)


@gluon.jit
def _cut(tile: tl.tensor, WIDTH: gl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile in pieces of `WIDTH` columns."""
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:
        left, right = tile.reshape([SIDE, 2, tile.shape[1] // 2]).permute(0, 2, 1).split()
        return _cut(left, WIDTH) + _cut(right, WIDTH)


@gluon.jit
def _take(ring: Ring, use: tl.tensor, CONSUMER: gl.constexpr) -> tl.tensor:
    return ring.tiles.index(arrival(ring, use) * CONSUMERS + CONSUMER)


@gluon.jit
def _factors(places: tl.tensor, stride: tl.tensor) -> Factors:
    key = gl.load(places + 2 * stride).to(gl.int32, bitcast=True)
    return Factors(gl.load(places), gl.load(places + stride), key)


@gluon.jit
def _narrowed(part: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The compiler would round before it drops, and then have to take the pairs apart again."""
    text: gl.constexpr = _TO_BFLOAT16 if like.dtype == gl.bfloat16 else _TO_FLOAT16
    return gl.inline_asm_elementwise(text, "=r,f,f", [part], like.dtype, True, 2)


@gluon.jit
def _gated(
    gate: Gate, raw: tl.tensor, a: tl.tensor, by_item: Factors, by_column: Factors, S: gl.constexpr
) -> tuple[tl.tensor, ...]:
    """The gate's three parts on a slice, less dropout's gain."""
    raw, a = gl.convert_layout(raw, _operand_layout()), gl.convert_layout(a, _operand_layout())
    u, a = silu(widened(raw * 0.5), True)[0], widened(a)
    product = u * ((a * by_item.factor + by_item.shift) * by_column.factor + by_column.shift)
    if S.DROPS:
        keep = kept(by_item.key ^ by_column.key, gate.threshold)
        u, a = gl.where(keep[0], u, 0.0), gl.where(keep[1], a, 0.0)
        product = gl.where(keep[2], product, 0.0)
    return _narrowed(u, raw), _narrowed(a, raw), _narrowed(product, raw)


@gluon.jit
def _multiply(
    result: tl.tensor,
    gate: Gate,
    squares: tl.tensor,
    by_item: Factors,
    column: tl.tensor,
    slices: Ring,
    use: tl.tensor,
    S: gl.constexpr,
) -> tl.tensor:
    """Add the terms of `SIDE` columns. Each slice is gated while the last one is multiplied."""
    raw, a = _cut(squares[0], DEPTH), _cut(squares[1], DEPTH)
    columns = column + gl.arange(0, DEPTH, gl.SliceLayout(0, _operand_layout()))[None, :]
    last = ()  # type: tuple[tl.tensor, ...]
    for n in gl.static_range(len(raw)):
        by_column = _factors(gate.by_column + columns + n * DEPTH, S.HIDDEN)
        parts = _gated(gate, raw[n], a[n], by_item, by_column, S)
        place = arrival(slices, use + n)
        if n > 0:
            result = finish(0, deps=[result, last[0], last[1], last[2]])[0]
            release(slices, use + n - 1)
        for part in gl.static_range(3):
            lines = slices.tiles.index(3 * place + part)
            result = warpgroup_mma(parts[part], lines, result, is_async=True)
        last = parts
    result = finish(0, deps=[result, last[0], last[1], last[2]])[0]
    release(slices, use + len(raw) - 1)
    return result


@gluon.jit
def _add_residual(
    result: tl.tensor,
    out: tl.tensor,
    corner: tl.tensor,
    ring: Ring,
    use: tl.tensor,
    CONSUMER: gl.constexpr,
) -> None:
    """Write a result plus x. It leaves through the places of x's squares."""
    first, left = corner
    results = _cut(result, SIDE)
    for n in gl.static_range(len(results)):
        square = _take(ring, use + n, CONSUMER)
        summed = gl.convert_layout(results[n], product_layout(SIDE))
        square.store((summed + square.load(product_layout(SIDE))).to(square.dtype))
        hopper.fence_async_shared()
        tma_store(out, [first, left + n * SIDE], square)
        if n > 0:
            tma.store_wait(1)
            release(ring, use + n - 1)
    tma.store_wait(0)
    release(ring, use + len(results) - 1)


@gluon.jit
def _consume(
    gate: Gate, tiled: Tiled, ring: Ring, slices: Ring, CONSUMER: gl.constexpr, S: gl.constexpr
) -> None:
    begin, end, stride = _turns(gate, S)
    use, slice_use = begin * 0, begin * 0
    for turn in range(begin, end, stride):
        first, left = _corner(turn, S)
        first += CONSUMER * SIDE
        items = first + gl.arange(0, SIDE, gl.SliceLayout(1, _operand_layout()))[:, None]
        by_item = _factors(gate.by_item + gl.minimum(items, gate.total - 1), gate.total)
        result = gl.zeros([SIDE, COLUMNS], gl.float32, product_layout(COLUMNS))
        for column in range(0, S.HIDDEN, SIDE):
            raw = _take(ring, use, CONSUMER).load(_operand_layout())
            a = _take(ring, use + 1, CONSUMER).load(_operand_layout())
            release(ring, use)
            release(ring, use + 1)
            result = _multiply(result, gate, (raw, a), by_item, column, slices, slice_use, S)
            use, slice_use = use + 2, slice_use + SIDE // DEPTH
        _add_residual(result * gate.gain, tiled.out, (first, left), ring, use, CONSUMER)
        use += COLUMNS // SIDE


@functools.partial(Launcher, jit=gluon.jit)
def gated_matmul_kernel(gate: Gate, tiled: Tiled, S: tl.constexpr) -> None:
    ring = allocate(tiled.x, _ITEM_PLACES, CONSUMERS, CONSUMERS)
    slices = allocate(tiled.matrix, _MATRIX_PLACES, 3, CONSUMERS)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (gate, tiled, ring, slices, 0, S)),
            (_consume, (gate, tiled, ring, slices, 1, S)),
            (_feed_items, (gate, tiled, ring, S)),
            (_feed_matrix, (gate, tiled, slices, S)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


@functools.cache
def _constants(hidden: int, dim: int, drops: bool) -> tuple[Constants, Constants]:
    """Those of the two kernels."""
    wide = power_of_two(hidden)
    settings = Settings(*map(tl.constexpr, (hidden, dim // COLUMNS.value, drops)))
    for_factors = Constants(LINES=4096 // wide, WIDTH=hidden, WIDE=wide, EPS=LAYER_NORM.eps)
    return for_factors, Constants(S=settings, maxnreg=168)


def gated_matmul(
    out: Tensor,
    x: Tensor,
    matrix: Tensor,
    uvqk: Tensor,
    attention: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout: Dropout,
) -> None:
    """Write x plus the gate's result times `matrix`."""
    (total, dim), hidden, drops = x.shape, attention.shape[1], dropout.seed is not None
    for_factors, for_matmul = _constants(hidden, dim, drops)
    by_item, by_column = (x.new_empty(3, n, dtype=torch.float32) for n in (total, hidden))
    arguments = (by_item, by_column, attention, *contiguous(weight, bias), dropout.seed, total)
    gate_factors_kernel.launch(cdiv(total, for_factors["LINES"]), arguments, for_factors)
    gate = Gate(by_item, by_column, total, dropout.threshold, dropout.gain if drops else 1.0)
    square = [SIDE.value, SIDE.value]
    squares = [describe(items, square, TensorDescriptor) for items in (out, x, uvqk, attention)]
    tiled = Tiled._make(
        [*squares, describe(matrix, [DEPTH.value, COLUMNS.value], TensorDescriptor)]
    )
    for descriptor in tiled:
        descriptor.layout = _LAYOUT
    programs = min(cdiv(total, ITEMS.value) * (dim // COLUMNS.value), processors(x))
    gated_matmul_kernel.launch(programs, (gate, tiled), for_matmul)
