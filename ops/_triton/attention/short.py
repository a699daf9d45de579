"""Attention for short rows, which share tiles: a tile is adjacent items, whatever their rows.

Each item has a *note* of its place, its row's length and its row's history, a byte each. Items of
longer rows have the note 0, and are left to the other kernels. Here keys count from the tile's
first item, so some are negative. Where a result is not finite, the tile is done again with guarded
products, so that no NaN crosses into another row.
"""

import triton
import triton.language as tl

from ..launch import Launcher, aligned
from ..rows import find_rows, row_bounds
from .bias import Tables, bias_of_pairs
from .bias_grad import Sums, add_pair_gradients
from .mask import history_of, spans_of, visible
from .operands import Operand, Rows, Weighing
from .weights import (
    LOWEST,
    all_finite,
    finish_softmax,
    gradient_factor,
    guarded_dot,
    load_softmax,
    logit_factor,
    pull_back,
    silu,
    softmax_step,
    weigh_again,
)

LONGEST = tl.constexpr(64)
SLACK = tl.constexpr(192)  # No tile is taller, so a long row of this many more items has its slots.


@Launcher
def notes_kernel(rows: Rows, notes: tl.tensor, sizes: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A program notes a block of items, and of a block of rows the sizes that `Slots` counts."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    numbers = first + tl.arange(0, BLOCK)
    start, end = row_bounds(
        tl.minimum(tl.maximum(numbers - 1, 0), rows.batch - 1), rows.offsets, rows.keys
    )
    long = (numbers > 0) & (end - start > LONGEST)
    tl.store(sizes + numbers, tl.where(long, end - start + SLACK, 0), numbers <= rows.batch)
    if first < rows.keys:
        index = find_rows(first, rows.batch, rows.offsets, None, 0, BLOCK)
        start, end = row_bounds(index, rows.offsets, rows.keys)
        length = (end - start).to(tl.int32)
        note = (numbers - start).to(tl.int32) + (length << 8)
        note += history_of(rows, index, length) << 16
        short = (end - start <= LONGEST) & (numbers >= start) & (numbers < end)
        tl.store(notes + numbers, tl.where(short, note, 0), numbers < rows.keys)


@triton.jit
def _read(
    notes: tl.tensor, rows: Rows, first: tl.tensor, steps: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The place, length and history of the items `steps` after `first`."""
    note = tl.load(notes + first + steps, first + steps < rows.keys, other=0)
    return note & 255, (note >> 8) & 255, note >> 16


@triton.jit
def _seen(
    rows: Rows,
    first: tl.tensor,
    queries: tl.tensor,
    notes: tl.tensor,
    keys: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Which `keys` the `queries` with these `notes` see. Both count from `first`, and broadcast."""
    place, length, history = notes
    spans, key = (
        spans_of(rows, first + queries, place, length, history, C),
        keys - (queries - place),
    )
    return (key >= 0) & visible(spans, key, C)


@triton.jit
def _extent(steps: tl.tensor, notes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The items of all the short rows that a tile meets, counted as `steps` are."""
    place, length, _ = notes
    low = tl.min(tl.where(length > 0, steps - place, LONGEST))
    return low, tl.max(tl.where(length > 0, steps - place + length, 0))


@triton.jit
def _places(
    operand: Operand,
    corner: tl.tensor,
    steps: tl.tensor,
    wanted: tl.tensor,
    VALUES: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and mask of the `wanted` items `steps` after `corner`, an item and a head."""
    columns = tl.arange(0, C.WIDE_V if VALUES else C.WIDE_QK)[None, :]
    stride = aligned(operand.item, C.ALIGN)
    base = operand.data + (corner[0] * stride + corner[1] * aligned(operand.head, C.ALIGN))
    mask = wanted[:, None] & (columns < (C.DV if VALUES else C.DQK))
    return base + (steps[:, None].to(tl.int64) * stride + columns), mask


@triton.jit
def _load_pair(
    pair: tl.tensor, corner: tl.tensor, steps: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles of k and v, or of q and the gradient."""
    first = tl.load(*_places(pair[0], corner, steps, wanted, False, C), other=0.0)
    return first, tl.load(*_places(pair[1], corner, steps, wanted, True, C), other=0.0)


@triton.jit
def _store(
    operand: Operand,
    corner: tl.tensor,
    wanted: tl.tensor,
    tile: tl.tensor,
    VALUES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    places, mask = _places(operand, corner, tl.arange(0, C.QUERIES), wanted, VALUES, C)
    tl.store(places, tile, mask)


@triton.jit
def _add(
    weights: tl.tensor,
    seen: tl.tensor,
    other: tl.tensor,
    result: tl.tensor,
    GUARDED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    weights = tl.where(seen, weights, 0.0)
    if GUARDED:
        return guarded_dot(weights, seen, other, result, C.PRECISION)
    else:
        return tl.dot(weights.to(other.dtype), other, result, input_precision=C.PRECISION)


@triton.jit
def _over_keys(
    rows: Rows,
    notes: tl.tensor,
    tables: Tables,
    sums: Sums,
    weighing: Weighing,
    corner: tl.tensor,
    operands: tl.tensor,
    GUARDED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Write a query tile's result, or given a gradient dq; return whether all of it is finite."""
    q, k, v, grad, out = operands
    first, steps = corner[0], tl.arange(0, C.QUERIES)
    q_tile = tl.load(*_places(q, corner, steps, first + steps < rows.keys, False, C), other=0.0)
    place, length, history = _read(notes, rows, first, steps)
    low, high = _extent(steps, (place, length, history))
    if C.PLAIN and C.CAUSAL:
        high = tl.minimum(high, C.QUERIES)
    places = corner[1] * rows.queries + first + steps
    if grad.data is not None:
        upstream = tl.load(*_places(grad, corner, steps, length > 0, True, C), other=0.0)
        softmax = load_softmax(weighing, places[:, None], length[:, None] > 0, C)
    result = tl.zeros([C.QUERIES, C.WIDE_V if grad.data is None else C.WIDE_QK], tl.float32)
    peak, mass = tl.full([C.QUERIES], LOWEST, tl.float32), tl.zeros([C.QUERIES], tl.float32)
    for key in range(low, high, C.KEYS):
        keys = key + tl.arange(0, C.KEYS)
        k_tile, v_tile = _load_pair((k, v), corner, keys, keys < high, C)
        lines = (place[:, None], length[:, None], history[:, None])
        seen = _seen(rows, first, steps[:, None], lines, keys[None, :], C)
        logits = tl.dot(q_tile, k_tile.T, input_precision=C.PRECISION) * logit_factor(weighing, C)
        if C.BIASED:
            added, buckets = bias_of_pairs(tables, rows, first, steps[:, None], keys[None, :])
            logits += added
        if grad.data is not None:
            pull = tl.dot(upstream, v_tile.T, input_precision=C.PRECISION)
            pull = pull_back(pull, weigh_again(logits, softmax, C)[1], softmax, C)
            result = _add(pull, seen, k_tile, result, GUARDED, C)
            if C.BIASED and not GUARDED:  # A tile that is done again has added them already.
                distances = keys[None, :] - steps[:, None]
                add_pair_gradients(sums, tables, pull, distances, buckets, seen)
        elif C.SOFTMAX:
            logits = tl.where(seen, logits, float("-inf"))
            weights, peak, mass, shrink = softmax_step(logits, peak, mass)
            result = _add(weights, seen, v_tile, result * shrink[:, None], GUARDED, C)
        else:
            result = _add(silu(logits, C.FAST)[0], seen, v_tile, result, GUARDED, C)
    if grad.data is not None:
        _store(out, corner, length > 0, result * gradient_factor(weighing, C), False, C)
    else:
        if C.SOFTMAX:
            result = finish_softmax(result, peak, mass, weighing.log_sums + places, length > 0)
        _store(out, corner, length > 0, result * weighing.scale, True, C)
    return all_finite(result)


@triton.jit
def _over_queries(
    rows: Rows,
    notes: tl.tensor,
    tables: Tables,
    weighing: Weighing,
    corner: tl.tensor,
    operands: tl.tensor,
    GUARDED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Write a key tile's dk and dv; return whether they are finite."""
    q, k, v, grad, dk, dv = operands
    first, steps = corner[0], tl.arange(0, C.QUERIES)
    own = _read(notes, rows, first, steps)
    k_tile, v_tile = _load_pair((k, v), corner, steps, own[1] > 0, C)
    low, high = _extent(steps, own)
    if C.PLAIN and C.CAUSAL:
        low = tl.maximum(low, 0)
    dk_tile = tl.zeros([C.QUERIES, C.WIDE_QK], tl.float32)
    dv_tile = tl.zeros([C.QUERIES, C.WIDE_V], tl.float32)
    for query in range(low, high, C.KEYS):
        queries = query + tl.arange(0, C.KEYS)
        q_tile, upstream = _load_pair((q, grad), corner, queries, queries < high, C)
        columns = queries[None, :]
        seen = _seen(rows, first, columns, _read(notes, rows, first, columns), steps[:, None], C)
        places = corner[1] * rows.queries + first + columns
        softmax = load_softmax(weighing, places, columns < high, C)
        logits = tl.dot(k_tile, q_tile.T, input_precision=C.PRECISION) * logit_factor(weighing, C)
        if C.BIASED:
            logits += bias_of_pairs(tables, rows, first, columns, steps[:, None])[0]
        weights, slope = weigh_again(logits, softmax, C)
        pull = pull_back(tl.dot(v_tile, upstream.T, input_precision=C.PRECISION), slope, softmax, C)
        dv_tile = _add(weights, seen, upstream, dv_tile, GUARDED, C)
        dk_tile = _add(pull, seen, q_tile, dk_tile, GUARDED, C)
    _store(dk, corner, own[1] > 0, dk_tile * gradient_factor(weighing, C), False, C)
    _store(dv, corner, own[1] > 0, dv_tile * weighing.scale, True, C)
    return all_finite(dk_tile) & all_finite(dv_tile)


@Launcher
def short_kernel(
    rows: Rows,
    notes: tl.tensor,
    tables: Tables,
    sums: Sums,
    weighing: Weighing,
    q: Operand,
    k: Operand,
    v: Operand,
    grad: Operand,
    out: Operand,
    dk: Operand,
    dv: Operand,
    C: tl.constexpr,
) -> None:
    """A program takes one head of `QUERIES` items, and the other side in tiles of `KEYS`.

    It writes their attention to `out`, or given `grad` their three gradients, dq to `out`.
    """
    tile, head = tl.program_id(0) // C.HEADS, tl.program_id(0) % C.HEADS
    corner = (tile.to(tl.int64) * C.QUERIES, head.to(tl.int64))
    if not _over_keys(rows, notes, tables, sums, weighing, corner, (q, k, v, grad, out), False, C):
        _over_keys(rows, notes, tables, sums, weighing, corner, (q, k, v, grad, out), True, C)
    if grad.data is not None:
        operands = (q, k, v, grad, dk, dv)
        if not _over_queries(rows, notes, tables, weighing, corner, operands, False, C):
            _over_queries(rows, notes, tables, weighing, corner, operands, True, C)
