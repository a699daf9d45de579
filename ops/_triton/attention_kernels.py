"""HSTU attention's kernels.

The backward is two passes, one over query tiles and one over key tiles, so it needs no atomics
and no float32 copy of a gradient. Queries, keys and gradients outside a row load as zero, which
makes their terms vanish without a mask.
"""

import triton
import triton.language as tl

from .attention_bias import (
    add_time_bias,
    load_times,
    position_tile,
    sole_bucket,
    time_span,
)
from .attention_bias_grad import add_position_gradient, add_time_gradient
from .attention_mask import describe_row, keys_of, needs_mask, queries_of, tile_at, visible
from .launch import Launcher
from .rows import find_tile, row_bounds
from .tiles import load_tile, store_tile


@triton.jit
def _silu(half: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU at `2 * half`, and twice its slope there less 1.

    `FAST` takes the GPU's approximate tanh, whose error is below a 16-bit input's rounding.
    """
    if FAST:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1
        )
        value = half + half * tanh
    else:
        twice_sigmoid = 2.0 / (1.0 + tl.exp(tl.minimum(-2.0 * half, 80.0)))
        tanh, value = twice_sigmoid - 1.0, half * twice_sigmoid
    return value, value - value * tanh + tanh


@triton.jit
def _pinned(tile: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`tile`, which the compiler must finish at this point and no other."""
    if FAST:
        tile = tl.inline_asm_elementwise("", "=f,0", [tile], tl.float32, False, 1)
    return tile


@triton.jit
def _opaque(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`x`, after a barrier. ptxas flattens a branch without one, and so would mask every tile."""
    if FAST:
        text: tl.constexpr = "{.reg .pred p; bar.red.or.pred p, 0, 1; selp.b32 $0, $1, 0, p;}"
        x = tl.inline_asm_elementwise(text, "=r,r", [x], tl.int32, False, 1)
    return x


@triton.jit
def _extent(
    index: tl.tensor,
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """A row's first key and number of keys, and its first query and number of queries."""
    start, end = row_bounds(index, offsets, keys)
    length = (end - start).to(tl.int32)
    if query_offsets is None:
        return start, length, start, length
    else:
        query_start, query_end = row_bounds(index, query_offsets, queries)
        return start, length, query_start, tl.minimum(query_end - query_start, length).to(tl.int32)


@Launcher
def query_kernel(
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    strips: tl.tensor,
    levels: tl.tensor,
    times: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    position_sums: tl.tensor,
    time_sums: tl.tensor,
    unit: tl.tensor,
    batch: tl.int64,
    keys: tl.int64,
    queries: tl.int64,
    window: tl.int64,
    context: tl.int64,
    reach: tl.int64,
    alpha: tl.float32,
    scale: tl.float32,
    q_item: tl.int64,
    q_head: tl.int64,
    k_item: tl.int64,
    k_head: tl.int64,
    v_item: tl.int64,
    v_head: tl.int64,
    out_item: tl.int64,
    out_head: tl.int64,
    grad_item: tl.int64,
    grad_head: tl.int64,
    copies: tl.int64,
    HEADS: tl.constexpr,
    DQK: tl.constexpr,
    DV: tl.constexpr,
    WIDE_QK: tl.constexpr,
    WIDE_V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    PLAIN: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
    FAST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes one head of one query tile through the keys that it sees.

    It writes the attention to `out`, or, given `grad`, the gradient of q and its share of the
    bias tables' gradients.
    """
    head = tl.program_id(0) % HEADS
    tiled = offsets if query_offsets is None else query_offsets
    index, _, _, tile = find_tile(tl.program_id(0) // HEADS, batch, tiled, queries, QUERIES)
    start, length, query_start, asked = _extent(index, offsets, query_offsets, keys, queries)
    if tile * QUERIES >= asked:
        return
    # A row's last tiles see the most keys, so they start first.
    first = (tl.cdiv(asked, QUERIES) - 1 - tile.to(tl.int32)) * QUERIES
    corner = length - asked + first
    row = describe_row(index, length, num_targets, window, context)
    walk = keys_of(corner, tl.minimum(corner + QUERIES, length), row, KEYS, CAUSAL, PLAIN)
    if levels is not None:
        key_clock = (times, keys + queries, start, length)
        query_clock = (times, keys + queries, keys + query_start, asked)
        asked_at = load_times(query_clock, first, QUERIES)
        asked_span = time_span(query_clock, first, QUERIES)
        earliest, latest = time_span(key_clock, tile_at(0, walk, KEYS, PLAIN), KEYS)
    here = (query_start, asked, first, head, 0)
    q_tile = load_tile((q, q_item, q_head), *here, QUERIES, WIDE_QK, DQK, ALIGN, TMA)
    if grad is not None:
        upstream = load_tile((grad, grad_item, grad_head), *here, QUERIES, WIDE_V, DV, ALIGN, TMA)
        copy = tl.program_id(0) % copies.to(tl.int32)
    result = tl.zeros([QUERIES, WIDE_V if grad is None else WIDE_QK], tl.float32)
    for step in range(walk[0]):
        key = tile_at(step, walk, KEYS, PLAIN)
        there = (start, length, key, head, 0)
        k_tile = load_tile((k, k_item, k_head), *there, KEYS, WIDE_QK, DQK, ALIGN, TMA)
        v_tile = load_tile((v, v_item, v_head), *there, KEYS, WIDE_V, DV, ALIGN, TMA)
        if levels is not None:
            sole = sole_bucket(levels, asked_span, (earliest, latest))
            earliest, latest = time_span(key_clock, tile_at(step + 1, walk, KEYS, PLAIN), KEYS)
        half = tl.dot(q_tile, k_tile.T, input_precision=PRECISION) * (0.5 * alpha)
        if strips is not None:
            half += position_tile(strips, key - corner, reach, 0, QUERIES, KEYS, TMA)
        if levels is not None:
            half, buckets = add_time_bias(half, levels, sole, asked_at, key_clock, key, FAST)
        if grad is not None:
            pull = tl.dot(upstream, v_tile.T, input_precision=PRECISION)
        weights, slope = _silu(half, FAST)
        if grad is not None:
            weights = pull + pull * slope
        if needs_mask(corner, key, row, QUERIES, KEYS, CAUSAL, PLAIN):
            i = _opaque(corner, FAST) + tl.arange(0, QUERIES)[:, None]
            j = key + tl.arange(0, KEYS)[None, :]
            weights = tl.where(visible(i, j, row, CAUSAL, PLAIN), weights, 0.0)
        if position_sums is not None or time_sums is not None:
            # Past the row's end, 0 times a NaN would reach table entries that the row never read.
            if (corner + QUERIES > length) | (key + KEYS > length):
                lines = _opaque(corner, FAST) + tl.arange(0, QUERIES)[:, None]
                inside = (lines < length) & (key + tl.arange(0, KEYS)[None, :] < length)
                weights = tl.where(inside, weights, 0.0)
        other = v_tile if grad is None else k_tile
        result = tl.dot(weights.to(other.dtype), other, result, input_precision=PRECISION)
        if strips is not None or levels is not None:
            # With this product left in flight around the bias, ptxas would serialise them all.
            result = _pinned(result, FAST)
        if position_sums is not None:
            BY_TMA: tl.constexpr = TMA and FAST and unit is None
            add_position_gradient(position_sums, copy, weights, key - corner, reach, unit, BY_TMA)
        if time_sums is not None:
            add_time_gradient(time_sums, copy, weights, sole, buckets, unit)
    result *= scale if grad is None else 0.5 * alpha * scale
    store_tile((out, out_item, out_head), *here, result, DV if grad is None else DQK, ALIGN, TMA)


@Launcher
def key_kernel(
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    strips: tl.tensor,
    levels: tl.tensor,
    times: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    batch: tl.int64,
    keys: tl.int64,
    queries: tl.int64,
    window: tl.int64,
    context: tl.int64,
    reach: tl.int64,
    alpha: tl.float32,
    scale: tl.float32,
    q_item: tl.int64,
    q_head: tl.int64,
    k_item: tl.int64,
    k_head: tl.int64,
    v_item: tl.int64,
    v_head: tl.int64,
    grad_item: tl.int64,
    grad_head: tl.int64,
    dk_item: tl.int64,
    dk_head: tl.int64,
    dv_item: tl.int64,
    dv_head: tl.int64,
    HEADS: tl.constexpr,
    DQK: tl.constexpr,
    DV: tl.constexpr,
    WIDE_QK: tl.constexpr,
    WIDE_V: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    PLAIN: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
    FAST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes one head of one key tile through the queries that see it, for dk and dv."""
    head = tl.program_id(0) % HEADS
    index, _, _, tile = find_tile(tl.program_id(0) // HEADS, batch, offsets, keys, KEYS)
    start, length, query_start, asked = _extent(index, offsets, query_offsets, keys, queries)
    if tile * KEYS >= length:
        return
    key = tile.to(tl.int32) * KEYS
    skipped = length - asked
    row = describe_row(index, length, num_targets, window, context)
    walk = queries_of(key, tl.minimum(key + KEYS, length), skipped, row, QUERIES, CAUSAL, PLAIN)
    if levels is not None:
        key_clock = (times, keys + queries, start, length)
        query_clock = (times, keys + queries, keys + query_start, asked)
        made_at, made_span = load_times(key_clock, key, KEYS), time_span(key_clock, key, KEYS)
        earliest, latest = time_span(
            query_clock, tile_at(0, walk, QUERIES, PLAIN) - skipped, QUERIES
        )
    here = (start, length, key, head, 0)
    k_tile = load_tile((k, k_item, k_head), *here, KEYS, WIDE_QK, DQK, ALIGN, TMA)
    v_tile = load_tile((v, v_item, v_head), *here, KEYS, WIDE_V, DV, ALIGN, TMA)
    dk_tile = tl.zeros([KEYS, WIDE_QK], tl.float32)
    dv_tile = tl.zeros([KEYS, WIDE_V], tl.float32)
    for step in range(walk[0]):
        corner = tile_at(step, walk, QUERIES, PLAIN)
        there = (query_start, asked, corner - skipped, head, 0)
        q_tile = load_tile((q, q_item, q_head), *there, QUERIES, WIDE_QK, DQK, ALIGN, TMA)
        upstream = load_tile((grad, grad_item, grad_head), *there, QUERIES, WIDE_V, DV, ALIGN, TMA)
        if levels is not None:
            sole = sole_bucket(levels, (earliest, latest), made_span)
            following = tile_at(step + 1, walk, QUERIES, PLAIN) - skipped
            earliest, latest = time_span(query_clock, following, QUERIES)
        half = tl.dot(k_tile, q_tile.T, input_precision=PRECISION) * (0.5 * alpha)
        if strips is not None:
            half += position_tile(strips, corner - key, reach, 1, KEYS, QUERIES, TMA)
        if levels is not None:
            half = add_time_bias(half, levels, sole, made_at, query_clock, corner - skipped, FAST)[
                0
            ]
        pull = tl.dot(v_tile, upstream.T, input_precision=PRECISION)
        weights, slope = _silu(half, FAST)
        pull += pull * slope
        if needs_mask(corner, key, row, QUERIES, KEYS, CAUSAL, PLAIN):
            i = _opaque(corner, FAST) + tl.arange(0, QUERIES)[None, :]
            j = key + tl.arange(0, KEYS)[:, None]
            seen = visible(i, j, row, CAUSAL, PLAIN)
            weights, pull = tl.where(seen, weights, 0.0), tl.where(seen, pull, 0.0)
        dv_tile = tl.dot(weights.to(q_tile.dtype), upstream, dv_tile, input_precision=PRECISION)
        dk_tile = tl.dot(pull.to(q_tile.dtype), q_tile, dk_tile, input_precision=PRECISION)
        if strips is not None or levels is not None:
            dk_tile, dv_tile = _pinned(dk_tile, FAST), _pinned(dv_tile, FAST)
    store_tile((dk, dk_item, dk_head), *here, dk_tile * (0.5 * alpha * scale), DQK, ALIGN, TMA)
    store_tile((dv, dv_item, dv_head), *here, dv_tile * scale, DV, ALIGN, TMA)
