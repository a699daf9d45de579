"""Kernels that normalise items. A tile is `LINES` lines of `WIDTH` numbers, in float32.

A line is a whole item, or under group norm one of an item's `GROUPS` parts. `GROUPS` is 0 for the
other norms. Constants that end in `_STRIDE` are the strides between a tensor's items.
"""

import triton
import triton.language as tl

from .._core import dropout as _dropout
from .._core.backend import interpreting
from .launch import Launcher
from .steering import opaque

FIRST = tl.constexpr(_dropout.FIRST)
SECOND = tl.constexpr(_dropout.SECOND)
STEP = tl.constexpr(_dropout.STEP)
# The layer runs at the GPU's power limit, where even a kernel that waits for memory pays for each
# instruction. So two common steps are spelt out.
_COMPILED = tl.constexpr(not interpreting())
_WIDEN = tl.constexpr("{.reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, -65536;}")
_SIGMOID = tl.constexpr(
    "{.reg .f32 t; mul.f32 t, $1, -1.4426950408889634; ex2.approx.ftz.f32 t, t; add.f32 t, t, 1.0;"
    " rcp.approx.ftz.f32 $0, t;}"
)


@triton.jit
def _tile(
    tile: tl.tensor,
    total: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    # Each element's item, column and entry of the parameters, and whether it exists.
    lines = tile.to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    within = tl.arange(0, WIDE)[None, :]
    if GROUPS:
        items, entries = lines // GROUPS, (lines % GROUPS).to(tl.int32)
        columns = entries * WIDTH + within
    else:
        items, columns, entries = lines, within, within
    return items, columns, entries, (items < total) & (within < WIDTH)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """`values` in float32."""
    if _COMPILED and values.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(_WIDEN, "=f,=f,r", [values], tl.float32, True, 2)
    else:
        return values.to(tl.float32)


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    if _COMPILED:
        return tl.inline_asm_elementwise(_SIGMOID, "=f,f", [values], tl.float32, True, 1)
    else:
        return tl.sigmoid(values)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widened(tl.load(pointers, mask, other=0))


@triton.jit
def _after_all_loads(values: tl.tensor) -> tl.tensor:
    """`values`, after a barrier. A thread may then overwrite what another has loaded.

    ptxas would also start on them first, and wait for memory again for the loads that follow.
    """
    if _COMPILED:
        minus_zero = opaque(tl.full([], -(2**31), tl.int32), True).to(tl.float32, bitcast=True)
        return values + minus_zero
    else:
        return values


@triton.jit
def _affine(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, entries: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    if entries.shape[1] == 1:  # One number a line
        if weight is not None:
            values *= tl.load(weight + entries).to(tl.float32)
        if bias is not None:
            values += tl.load(bias + entries).to(tl.float32)
    else:
        # Loaded in the tile's shape, the vectors need no trip through shared memory to match it.
        entries = tl.broadcast_to(entries, values.shape)
        if weight is not None:
            values *= _load(weight + entries, entries < WIDTH)
        if bias is not None:
            values += _load(bias + entries, entries < WIDTH)
    return values


@triton.jit
def _standardize(
    values: tl.tensor, WIDTH: tl.constexpr, CENTER: tl.constexpr, EPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # Each line at mean square 1, and with CENTER at mean 0; and the factor that scaled it.
    if CENTER:
        values -= tl.sum(values, 1, keep_dims=True) * (1.0 / WIDTH)
        values = tl.where(tl.arange(0, values.shape[1])[None, :] < WIDTH, values, 0.0)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / WIDTH) + EPS)
    return values * factor, factor


@triton.jit
def _standardize_backward(
    grad: tl.tensor,
    standard: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
) -> tl.tensor:
    along = tl.sum(grad * standard, 1, keep_dims=True) * (1.0 / WIDTH)
    if CENTER:
        grad -= tl.sum(grad, 1, keep_dims=True) * (1.0 / WIDTH)
    return (grad - standard * along) * factor


@triton.jit
def _store_sums(
    sums: tl.tensor,
    for_weight: tl.tensor,
    for_bias: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    # Writes this program's share of the parameters' gradients to `sums [2, programs, n]`. With
    # GROUPS there is a sum for each line, whose group was the same in all the program's tiles.
    AXIS: tl.constexpr = 1 if GROUPS else 0
    COUNT: tl.constexpr = for_weight.shape[0] if GROUPS else WIDTH
    places = tl.arange(0, for_weight.shape[1 - AXIS])
    pointers = sums + tl.program_id(0).to(tl.int64) * COUNT + places
    tl.store(pointers, tl.sum(for_weight, AXIS), places < COUNT)
    tl.store(pointers + tl.num_programs(0) * COUNT, tl.sum(for_bias, AXIS), places < COUNT)


@Launcher
def add_sums_kernel(
    sums: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    shares: tl.int64,
    COUNT: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # One program adds up some columns of one half of `sums [2, shares, COUNT]`.
    half, block = tl.program_id(0) % 2, tl.program_id(0) // 2
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    parts = tl.zeros((LINES, COLUMNS), tl.float32)
    for first in range(0, shares, LINES):
        lines = first + tl.arange(0, LINES)[:, None]
        places = (half * shares + lines).to(tl.int64) * COUNT + columns[None, :]
        parts += tl.load(sums + places, (lines < shares) & (columns < COUNT)[None, :], other=0.0)
    total = tl.sum(parts, 0)
    if d_weight is not None:
        tl.store(d_weight + columns, total, (columns < COUNT) & (half == 0))
    if d_bias is not None:
        tl.store(d_bias + columns, total, (columns < COUNT) & (half == 1))


@triton.jit
def _fold(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 15) & 0x1FFFF)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    return _fold(bits * FIRST) * SECOND


@triton.jit
def _keys(places: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return _fold(_scramble(places.to(tl.int32) + seed.to(tl.int32)))


@triton.jit
def kept(keys: tl.tensor, threshold: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where dropout keeps each of the three parts. `keys` are the items' xor the columns'."""
    draws, least = _scramble(keys), tl.cast(threshold, tl.int32)
    return draws >= least, draws * STEP >= least, draws * STEP * STEP >= least


@triton.jit
def _gains(
    seed: tl.tensor, items: tl.tensor, columns: tl.tensor, threshold: tl.tensor, gain: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # What dropout multiplies the first, second and third part of the result by.
    first, second, third = 1.0, 1.0, 1.0
    if seed is not None:
        bits = tl.load(seed).to(tl.int64)
        keep = kept(_keys(items, bits) ^ _keys(columns, bits >> 32), threshold)
        first = tl.where(keep[0], gain, 0.0)
        second = tl.where(keep[1], gain, 0.0)
        third = tl.where(keep[2], gain, 0.0)
    return first, second, third


@triton.jit
def _store_gated(
    pointers: tl.tensor,
    mask: tl.tensor,
    u: tl.tensor,
    a: tl.tensor,
    normed: tl.tensor,
    gains: tl.tensor,
    WIDTH: tl.constexpr,
    CONCAT: tl.constexpr,
) -> None:
    if CONCAT:
        tl.store(pointers, u * gains[0], mask)
        tl.store(pointers + WIDTH, a * gains[1], mask)
        tl.store(pointers + 2 * WIDTH, u * normed * gains[2], mask)
    else:
        tl.store(pointers, u * normed * gains[0], mask)


@Launcher
def normalize_kernel(
    normed: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    total: tl.int64,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    CENTER: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    # One program writes a tile's norm and, if there is an `out`, the residual to add a result to.
    items, columns, entries, mask = _tile(tl.program_id(0), total, LINES, WIDTH, WIDE, GROUPS)
    at = items * (WIDTH * (GROUPS if GROUPS else 1)) + columns
    values = _load(x + at, mask)
    if out is not None:
        tl.store(out + at, _affine(values, None, shift, columns, WIDTH), mask)
    standard, _ = _standardize(values, WIDTH, CENTER, EPS)
    tl.store(normed + at, _affine(standard, weight, bias, entries, WIDTH), mask)


@Launcher
def normalize_backward_kernel(
    dx: tl.tensor,
    normed: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    total: tl.int64,
    NORMED_STRIDE: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    CENTER: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    # One program takes every n-th tile, and writes dx. Given the residual's `grad`, it adds that,
    # and writes the norm over the norm's gradient.
    PARTS: tl.constexpr = GROUPS if GROUPS else 1
    for_weight = tl.zeros((LINES, WIDE), tl.float32)
    for_bias = tl.zeros((LINES, WIDE), tl.float32)
    tile = tl.program_id(0).to(tl.int64)
    while tile * LINES < total * PARTS:
        items, columns, entries, mask = _tile(tile, total, LINES, WIDTH, WIDE, GROUPS)
        at, in_normed = items * (WIDTH * PARTS) + columns, normed + items * NORMED_STRIDE + columns
        values, d_normed, direct = _load(x + at, mask), _load(in_normed, mask), 0.0
        if grad is not None:
            direct = _load(grad + at, mask)
        standard, factor = _standardize(_after_all_loads(values), WIDTH, CENTER, EPS)
        for_weight += d_normed * standard
        for_bias += d_normed
        d_standard = _affine(d_normed, weight, None, entries, WIDTH)
        through_norm = _standardize_backward(d_standard, standard, factor, WIDTH, CENTER)
        tl.store(dx + at, direct + through_norm, mask)
        if grad is not None:
            tl.store(in_normed, _affine(standard, weight, bias, entries, WIDTH), mask)
        tile += tl.num_programs(0)
    if sums is not None:
        _store_sums(sums, for_weight, for_bias, WIDTH, GROUPS)


@Launcher
def gate_kernel(
    gated: tl.tensor,
    gate: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    total: tl.int64,
    threshold: tl.int64,
    gain: tl.float32,
    GATE_STRIDE: tl.constexpr,
    CONCAT: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    CENTER: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    # One program normalises a tile of x, gates it and applies dropout.
    WHOLE: tl.constexpr = WIDTH * (GROUPS if GROUPS else 1)
    items, columns, entries, mask = _tile(tl.program_id(0), total, LINES, WIDTH, WIDE, GROUPS)
    a = _load(x + items * WHOLE + columns, mask)
    raw = _load(gate + items * GATE_STRIDE + columns, mask)
    standard, _ = _standardize(a, WIDTH, CENTER, EPS)
    normed = _affine(standard, weight, bias, entries, WIDTH)
    gains = _gains(seed, items, columns, threshold, gain)
    pointers = gated + items * (3 * WHOLE if CONCAT else WHOLE) + columns
    _store_gated(pointers, mask, raw * _sigmoid(raw), a, normed, gains, WHOLE, CONCAT)


@Launcher
def gate_factors_kernel(
    by_item: tl.tensor,
    by_column: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    total: tl.int64,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    # For `gated_matmul`, a layer norm as two steps of a factor and a shift, each with its dropout
    # key: `by_item [3, total]` and `by_column [3, WIDTH]`. One program takes a tile of items.
    items, columns, _, mask = _tile(tl.program_id(0), total, LINES, WIDTH, WIDE, 0)
    values = _load(x + items * WIDTH + columns, mask)
    mean = tl.sum(values, 1, keep_dims=True) * (1.0 / WIDTH)
    _, factor = _standardize(tl.where(mask, values - mean, 0.0), WIDTH, False, EPS)
    bits = total if seed is None else tl.load(seed).to(tl.int64)
    places, real = by_item + items, items < total
    tl.store(places, factor, real)
    tl.store(places + total, -mean * factor, real)
    tl.store(places + 2 * total, _keys(items, bits).to(tl.float32, bitcast=True), real)
    if tl.program_id(0) == 0:
        cells, used, zeros = by_column + columns, columns < WIDTH, columns * 0.0
        tl.store(cells, _affine(zeros + 1, weight, None, columns, WIDTH), used)
        tl.store(cells + WIDTH, _affine(zeros, None, bias, columns, WIDTH), used)
        tl.store(cells + 2 * WIDTH, _keys(columns, bits >> 32).to(tl.float32, bitcast=True), used)


@Launcher
def gate_backward_kernel(
    d_gate: tl.tensor,
    dx: tl.tensor,
    grad: tl.tensor,
    gate: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    sums: tl.tensor,
    total: tl.int64,
    threshold: tl.int64,
    gain: tl.float32,
    D_GATE_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    CONCAT: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    CENTER: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    # One program takes every n-th tile, and writes the gradients of the gate and of x. Without
    # `grad`, the result's gradient lies beside the gate's, and the result is written over it.
    PARTS: tl.constexpr = GROUPS if GROUPS else 1
    WHOLE: tl.constexpr = WIDTH * PARTS
    for_weight = tl.zeros((LINES, WIDE), tl.float32)
    for_bias = tl.zeros((LINES, WIDE), tl.float32)
    tile = tl.program_id(0).to(tl.int64)
    while tile * LINES < total * PARTS:
        items, columns, entries, mask = _tile(tile, total, LINES, WIDTH, WIDE, GROUPS)
        du = d_gate + items * D_GATE_STRIDE + columns
        if grad is None:
            gated = du + WHOLE
        else:
            gated = grad + items * (3 * WHOLE if CONCAT else WHOLE) + columns
        a = _load(x + items * WHOLE + columns, mask)
        raw = _load(gate + items * GATE_STRIDE + columns, mask)
        gains = _gains(seed, items, columns, threshold, gain)
        if CONCAT:
            direct_u = _load(gated, mask) * gains[0]
            direct_a = _load(gated + WHOLE, mask) * gains[1]
            d_product = _load(gated + 2 * WHOLE, mask) * gains[2]
        else:
            direct_u, direct_a, d_product = 0.0, 0.0, _load(gated, mask) * gains[0]
        a = _after_all_loads(a)
        standard, factor = _standardize(a, WIDTH, CENTER, EPS)
        normed, sigmoid = _affine(standard, weight, bias, entries, WIDTH), _sigmoid(raw)
        u = raw * sigmoid
        if grad is None:
            _store_gated(gated, mask, u, a, normed, gains, WHOLE, CONCAT)
        tl.store(du, (direct_u + d_product * normed) * (sigmoid + u * (1 - sigmoid)), mask)
        d_normed = d_product * u
        for_weight += d_normed * standard
        for_bias += d_normed
        d_standard = _affine(d_normed, weight, None, entries, WIDTH)
        through_norm = _standardize_backward(d_standard, standard, factor, WIDTH, CENTER)
        tl.store(dx + items * WHOLE + columns, direct_a + through_norm, mask)
        tile += tl.num_programs(0)
    if sums is not None:
        _store_sums(sums, for_weight, for_bias, WIDTH, GROUPS)
