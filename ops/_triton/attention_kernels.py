"""HSTU attention's kernels.

The backward is two passes, one over query tiles and one over key tiles, so it needs no atomics
and no float32 copy of a gradient. Queries, keys and gradients outside a row load as zero, which
makes their terms vanish without a mask.
"""

import triton
import triton.language as tl

from .attention_mask import describe_row, keys_of, needs_mask, queries_of, tile_at, visible
from .attention_scores import bias_tile, silu, time_buckets, time_gaps
from .launch import Launcher
from .rows import find_tile, row_bounds
from .tiles import load_tile, store_tile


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


@triton.jit
def _half_logits(
    scores: tl.tensor,
    alpha: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    position_bias: tl.tensor,
    reach: tl.tensor,
    time_bias: tl.tensor,
    edges: tl.tensor,
    times: tl.tensor,
    FAST: tl.constexpr,
) -> tl.tensor:
    half = scores * (0.5 * alpha)
    if time_bias is not None:
        buckets = time_buckets(time_gaps(i, j, times), edges, FAST)
        half += 0.5 * bias_tile(i, j, position_bias, reach, time_bias, buckets, FAST)
    elif position_bias is not None:
        half += 0.5 * bias_tile(i, j, position_bias, reach, None, None, FAST)
    return half


@Launcher
def query_kernel(
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    edges: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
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

    It writes the attention to `out`, or, given `grad`, the gradient of q.
    """
    head = tl.program_id(0) % HEADS
    tiled = offsets if query_offsets is None else query_offsets
    index, _, _, tile = find_tile(tl.program_id(0) // HEADS, batch, tiled, queries, QUERIES)
    start, length, query_start, asked = _extent(index, offsets, query_offsets, keys, queries)
    if tile * QUERIES >= asked:
        return
    # A row's last tiles see the most keys, so they start first.
    first = (tl.cdiv(asked, QUERIES) - 1 - tile.to(tl.int32)) * QUERIES
    skipped = length - asked
    corner = skipped + first
    row = describe_row(index, length, num_targets, window, context)
    walk = keys_of(corner, tl.minimum(corner + QUERIES, length), row, KEYS, CAUSAL, PLAIN)
    times = 0
    if time_bias is not None:
        times = (query_times + query_start, timestamps + start, skipped, length)
    place = (query_start, asked, first, head)
    q_tile = load_tile((q, q_item, q_head), *place, 0, QUERIES, WIDE_QK, DQK, ALIGN, TMA)
    if grad is not None:
        upstream = load_tile(
            (grad, grad_item, grad_head), *place, 0, QUERIES, WIDE_V, DV, ALIGN, TMA
        )
    i = corner + tl.arange(0, QUERIES)[:, None]
    result = tl.zeros([QUERIES, WIDE_V if grad is None else WIDE_QK], tl.float32)
    for step in range(walk[0]):
        key = tile_at(step, walk, KEYS, PLAIN)
        j = key + tl.arange(0, KEYS)[None, :]
        there = (start, length, key, head, 0)
        k_tile = load_tile((k, k_item, k_head), *there, KEYS, WIDE_QK, DQK, ALIGN, TMA)
        v_tile = load_tile((v, v_item, v_head), *there, KEYS, WIDE_V, DV, ALIGN, TMA)
        scores = tl.dot(q_tile, k_tile.T, input_precision=PRECISION)
        if grad is not None:
            pull = tl.dot(upstream, v_tile.T, input_precision=PRECISION)
        half = _half_logits(
            scores, alpha, i, j, position_bias, reach, time_bias, edges, times, FAST
        )
        weights, slope = silu(half, FAST)
        if grad is not None:
            weights = pull + pull * slope
        if needs_mask(corner, key, row, QUERIES, KEYS, CAUSAL, PLAIN):
            weights = tl.where(visible(i, j, row, CAUSAL, PLAIN), weights, 0.0)
        other = v_tile if grad is None else k_tile
        result = tl.dot(weights.to(other.dtype), other, result, input_precision=PRECISION)
    result *= scale if grad is None else 0.5 * alpha * scale
    store_tile((out, out_item, out_head), *place, result, DV if grad is None else DQK, ALIGN, TMA)


@Launcher
def key_kernel(
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    edges: tl.tensor,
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
    times = 0
    if time_bias is not None:
        times = (query_times + query_start, timestamps + start, skipped, length)
    place = (start, length, key, head)
    k_tile = load_tile((k, k_item, k_head), *place, 0, KEYS, WIDE_QK, DQK, ALIGN, TMA)
    v_tile = load_tile((v, v_item, v_head), *place, 0, KEYS, WIDE_V, DV, ALIGN, TMA)
    j = key + tl.arange(0, KEYS)[:, None]
    dk_tile = tl.zeros([KEYS, WIDE_QK], tl.float32)
    dv_tile = tl.zeros([KEYS, WIDE_V], tl.float32)
    for step in range(walk[0]):
        corner = tile_at(step, walk, QUERIES, PLAIN)
        i = corner + tl.arange(0, QUERIES)[None, :]
        there = (query_start, asked, corner - skipped, head, 0)
        q_tile = load_tile((q, q_item, q_head), *there, QUERIES, WIDE_QK, DQK, ALIGN, TMA)
        upstream = load_tile((grad, grad_item, grad_head), *there, QUERIES, WIDE_V, DV, ALIGN, TMA)
        scores = tl.dot(k_tile, q_tile.T, input_precision=PRECISION)
        pull = tl.dot(v_tile, upstream.T, input_precision=PRECISION)
        half = _half_logits(
            scores, alpha, i, j, position_bias, reach, time_bias, edges, times, FAST
        )
        weights, slope = silu(half, FAST)
        pull += pull * slope
        if needs_mask(corner, key, row, QUERIES, KEYS, CAUSAL, PLAIN):
            seen = visible(i, j, row, CAUSAL, PLAIN)
            weights, pull = tl.where(seen, weights, 0.0), tl.where(seen, pull, 0.0)
        dv_tile = tl.dot(weights.to(q_tile.dtype), upstream, dv_tile, input_precision=PRECISION)
        dk_tile = tl.dot(pull.to(q_tile.dtype), q_tile, dk_tile, input_precision=PRECISION)
    store_tile((dk, dk_item, dk_head), *place, dk_tile * (0.5 * alpha * scale), DQK, ALIGN, TMA)
    store_tile((dv, dv_item, dv_head), *place, dv_tile * scale, DV, ALIGN, TMA)


@triton.jit
def _add_diagonals(
    table: tl.tensor, tile: tl.tensor, distance: tl.tensor, reach: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Add each diagonal of a square tile, whose main one is at `distance`, to its table entry."""
    lines, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    if tl.abs(distance) - SIZE >= reach:
        tl.atomic_add(table + tl.where(distance < 0, 0, 2 * reach), tl.sum(tile), sem="relaxed")
    else:
        # Turning each line by its number makes a column of two diagonals, `SIZE` apart.
        turned = tl.gather(tile, (lines + columns) % SIZE, 1)
        wrapped = lines + columns >= SIZE
        sums = tl.join(
            tl.sum(tl.where(wrapped, turned, 0.0), 0), tl.sum(tl.where(wrapped, 0.0, turned), 0)
        )
        distances = distance + tl.arange(0, SIZE)[:, None] + (tl.arange(0, 2)[None, :] - 1) * SIZE
        tl.atomic_add(table + reach + distances, sums, tl.abs(distances) < reach, sem="relaxed")
        if tl.abs(distance) + SIZE >= reach:
            below = distances <= -reach
            tl.atomic_add(table, tl.sum(tl.where(below, sums, 0.0)), sem="relaxed")
            above = tl.sum(tl.where((distances >= reach) & (below == 0), sums, 0.0))
            tl.atomic_add(table + 2 * reach, above, sem="relaxed")


@Launcher
def table_kernel(
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    num_targets: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    edges: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,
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
    copies: tl.int64,
    copy_size: tl.int64,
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
    """A program adds its query tiles' share of the bias tables' gradients to one copy in `sums`.

    A copy holds the position table, then the time table. Sorting logits' gradients into entries
    costs more than recomputing them, so it is done here once, on their sum over the heads.
    """
    table = sums + tl.program_id(0) % copies * copy_size
    tiled = offsets if query_offsets is None else query_offsets
    for slot in range(tl.program_id(0), queries // QUERIES + batch, tl.num_programs(0)):
        index, _begin, _end, tile = find_tile(slot, batch, tiled, queries, QUERIES)
        start, length, query_start, asked = _extent(index, offsets, query_offsets, keys, queries)
        first = (tl.cdiv(asked, QUERIES) - 1 - tile.to(tl.int32)) * QUERIES
        skipped = length - asked
        corner = skipped + first
        row = describe_row(index, length, num_targets, window, context)
        walk = keys_of(corner, tl.minimum(corner + QUERIES, length), row, KEYS, CAUSAL, PLAIN)
        i = corner + tl.arange(0, QUERIES)[:, None]
        for step in range(tl.where(tile * QUERIES < asked, walk[0], 0)):
            key = tile_at(step, walk, KEYS, PLAIN)
            j = key + tl.arange(0, KEYS)[None, :]
            buckets = 0
            if time_bias is not None:
                times = (query_times + query_start, timestamps + start, skipped, length)
                buckets = time_buckets(time_gaps(i, j, times), edges, FAST)
            half_bias = 0.5 * bias_tile(i, j, position_bias, reach, time_bias, buckets, FAST)
            pulls = tl.zeros([QUERIES, KEYS], tl.float32)
            for head in range(HEADS):
                place, there = (query_start, asked, first, head, 0), (start, length, key, head, 0)
                q_tile = load_tile((q, q_item, q_head), *place, QUERIES, WIDE_QK, DQK, ALIGN, TMA)
                k_tile = load_tile((k, k_item, k_head), *there, KEYS, WIDE_QK, DQK, ALIGN, TMA)
                v_tile = load_tile((v, v_item, v_head), *there, KEYS, WIDE_V, DV, ALIGN, TMA)
                upstream = load_tile(
                    (grad, grad_item, grad_head), *place, QUERIES, WIDE_V, DV, ALIGN, TMA
                )
                scores = tl.dot(q_tile, k_tile.T, input_precision=PRECISION)
                pull = tl.dot(upstream, v_tile.T, input_precision=PRECISION)
                pulls += pull + pull * silu(scores * (0.5 * alpha) + half_bias, FAST)[1]
            pulls = tl.where(visible(i, j, row, CAUSAL, PLAIN), pulls * (0.5 * scale), 0.0)
            if position_bias is not None:
                _add_diagonals(table, pulls, key - corner, reach, QUERIES)
            if time_bias is not None:
                for bucket in range(tl.min(buckets), tl.max(buckets) + 1):
                    part = tl.sum(tl.where(buckets == bucket, pulls, 0.0))
                    tl.atomic_add(table + 2 * reach + 1 + bucket, part, sem="relaxed")
            tl.debug_barrier()  # Keeps a program's additions to one entry in order.
