"""Kernels for the attention of new items over cached keys.

Positions count from a row's first cached item. A `state` is a tile of queries' weighted sums, and
a softmax's peak and mass so far. Of the settings, `CAUSAL` says that new items see those before
them, and `PLAIN` that all queries of a row see the same cached keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import Launcher, aligned
from ..rows import row_bounds
from .buckets import bucket_of
from .cached_plan import Pages, Pieces, cached_bounds, find_piece
from .operands import Operand, Rows
from .weights import LOWEST, guarded_dot, silu, softmax_step


class Logits(NamedTuple):
    """How a product becomes a logit: `alpha`, and the bias tables or None."""

    position_bias: tl.tensor
    time_bias: tl.tensor
    edges: tl.tensor
    reach: tl.int64
    alpha: tl.float32


class Times(NamedTuple):
    asked: tl.tensor
    made: tl.tensor
    cached: tl.tensor


class _Queries(NamedTuple):
    tile: tl.tensor
    positions: tl.tensor
    times: tl.tensor
    window: tl.tensor
    row: tl.tensor
    head: tl.tensor


@triton.jit
def _load(
    operand: Operand,
    page_starts: tl.tensor,
    items: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    C: tl.constexpr,
    VALUES: tl.constexpr,
) -> tl.tensor:
    """One head of `items`, each within its page, or zeros for one that is not `real`."""
    WIDTH: tl.constexpr = C.DV if VALUES else C.DQK
    WIDE: tl.constexpr = C.WIDE_V if VALUES else C.WIDE_QK
    starts = page_starts + items * aligned(operand.item, C.ALIGN)
    columns, mask = tl.arange(0, WIDE)[None, :], real[:, None]
    if WIDTH != WIDE:
        mask &= columns < WIDTH
    pointers = operand.data + head * aligned(operand.head, C.ALIGN) + starts[:, None] + columns
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _load_times(times: tl.tensor, items: tl.tensor, real: tl.tensor) -> tl.tensor:
    if times is None:
        return items
    else:
        return tl.load(times + items, real, other=0).to(tl.int64)


@triton.jit
def _logits(
    products: tl.tensor,
    distances: tl.tensor,
    asked_at: tl.tensor,
    made_at: tl.tensor,
    terms: Logits,
    C: tl.constexpr,
) -> tl.tensor:
    """In base 2 for a softmax, and halved for SiLU."""
    UNIT: tl.constexpr = 1.4426950408889634 if C.SOFTMAX else 0.5
    logits = products * (terms.alpha * UNIT)
    if terms.position_bias is not None:
        reach = tl.cast(terms.reach, tl.int32)
        places = tl.minimum(tl.maximum(distances, -reach), reach) + reach
        logits += tl.load(terms.position_bias + places).to(tl.float32) * UNIT
    if terms.time_bias is not None:
        buckets = bucket_of(terms.edges, asked_at, made_at)
        logits += tl.load(terms.time_bias + buckets).to(tl.float32) * UNIT
    return logits


@triton.jit
def _walk(
    state: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    k: Operand,
    v: Operand,
    times: tl.tensor,
    origin: tl.tensor,
    pages: Pages,
    queries: _Queries,
    terms: Logits,
    C: tl.constexpr,
    PAGE: tl.constexpr,
    MASKED: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add the keys at positions `[first, end)` to `state`. Unless `MASKED`, each query sees all.

    Position 0 is item `origin` of k, v and `times`. With a `PAGE`, `origin` is the last page.
    """
    result, peak, mass = state
    for key in tl.range(first, end, C.KEYS, num_stages=STAGES):
        j = key + tl.arange(0, C.KEYS)
        real = j < end
        if PAGE:
            page = tl.load(pages.table + queries.row * pages.width + j // PAGE, real, other=0)
            page, items = tl.minimum(tl.maximum(page, 0), origin), (j % PAGE).to(tl.int64)
            k_starts = page * aligned(pages.k_stride, C.ALIGN)
            v_starts = page * aligned(pages.v_stride, C.ALIGN)
            made_at = _load_times(times, page * PAGE + items, real)
        else:
            k_starts, v_starts, items = 0, 0, origin + j
            made_at = _load_times(times, items, real)
        k_tile = _load(k, k_starts, items, queries.head, real, C, False)
        v_tile = _load(v, v_starts, items, queries.head, real, C, True)
        products = tl.dot(queries.tile, k_tile.T, input_precision=C.PRECISION)
        distances = j[None, :] - queries.positions[:, None]
        logits = _logits(products, distances, queries.times[:, None], made_at[None, :], terms, C)
        seen = real[None, :]
        if MASKED:
            seen &= (distances <= 0) & (distances >= -queries.window)
        if C.SOFTMAX:
            logits = tl.where(seen, logits, -float("inf"))
            weights, peak, mass, shrink = softmax_step(logits, peak, mass)
            result *= shrink[:, None]
        else:
            weights = silu(logits, C.FAST)[0]
            if MASKED or C.BIASED:  # Otherwise a key that is not real has a logit of 0.
                weights = tl.where(seen, weights, 0.0)
        if MASKED:
            result = guarded_dot(weights, seen, v_tile, result, C.PRECISION)
        else:
            result = tl.dot(weights.to(v_tile.dtype), v_tile, result, input_precision=C.PRECISION)
    return result, peak, mass


@triton.jit
def _add_selves(
    state: tl.tensor,
    items: tl.tensor,
    real: tl.tensor,
    k: Operand,
    v: Operand,
    times: tl.tensor,
    queries: _Queries,
    terms: Logits,
    C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add each query's own key. No product of matrices does it, so no NaN crosses to another."""
    result, peak, mass = state
    k_tile = _load(k, 0, items, queries.head, real, C, False).to(tl.float32)
    v_tile = _load(v, 0, items, queries.head, real, C, True).to(tl.float32)
    products = tl.sum(queries.tile.to(tl.float32) * k_tile, 1)
    made_at = _load_times(times, items, real)
    logits = _logits(products, queries.positions * 0, queries.times, made_at, terms, C)[:, None]
    if C.SOFTMAX:
        weights, peak, mass, shrink = softmax_step(logits, peak, mass)
        result *= shrink[:, None]
    else:
        weights = silu(logits, C.FAST)[0]
    return result + weights * v_tile, peak, mass


@triton.jit
def _store(
    out: tl.tensor,
    items: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    result: tl.tensor,
    C: tl.constexpr,
) -> None:
    columns = tl.arange(0, C.WIDE_V)[None, :]
    pointers = out + ((items * C.HEADS + head) * C.DV)[:, None] + columns
    tl.store(pointers, result, real[:, None] & (columns < C.DV))


@Launcher
def cached_kernel(
    out: tl.tensor,
    pieces: Pieces,
    rows: Rows,
    pages: Pages,
    q: Operand,
    k: Operand,
    v: Operand,
    cache_k: Operand,
    cache_v: Operand,
    times: Times,
    terms: Logits,
    scale: tl.float32,
    C: tl.constexpr,
    PAGE: tl.constexpr,
    LEAST_STEPS: tl.constexpr,
) -> None:
    """A program takes one head of a tile of queries through one piece of their cached keys.

    The last piece goes on to the new items. An only piece writes `out`, and others their state.
    """
    slot, head = tl.program_id(0) // C.HEADS, (tl.program_id(0) % C.HEADS).to(tl.int64)
    row, tile, piece, count = find_piece(slot, rows, pages, pieces.most, C, PAGE, LEAST_STEPS)
    start, end = row_bounds(row, rows.query_offsets, rows.queries)
    corner = start + tile.to(tl.int64) * C.QUERIES
    if (slot < pieces.most) & (head == 0):
        tl.store(pieces.notes + 3 * slot, tl.where((piece == 0) & (count > 1), count, 0))
        tl.store(pieces.notes + 3 * slot + 1, corner)
        tl.store(pieces.notes + 3 * slot + 2, end)
    if corner >= end:
        return
    origin, cached = cached_bounds(row, rows, pages, PAGE)
    if PAGE:
        origin = tl.cast(rows.keys, tl.int64) - 1
    first = cached + tile * C.QUERIES
    last = cached + (tl.minimum(corner + C.QUERIES, end) - start).to(tl.int32)
    window = tl.where(rows.window > 0, tl.minimum(rows.window, last), last).to(tl.int32)
    if C.CAUSAL:
        low = tl.maximum(first - window, 0)
    else:
        # Candidates have the rank after the history's last, and the context's items share rank 0.
        rank = tl.maximum(cached - tl.maximum(rows.context - 1, 0), 0)
        low = tl.where(rank == 0, cached, tl.where(rank <= window, 0, cached - window))
    share = tl.cdiv(tl.cdiv(tl.maximum(cached - low, 0), C.KEYS), count) * C.KEYS

    lines = tl.arange(0, C.QUERIES)
    items = corner + lines
    real = items < end
    q_tile = _load(q, 0, items, head, real, C, False)
    asked_at = _load_times(times.asked, items, real)
    queries = _Queries(q_tile, first + lines, asked_at, window, row.to(tl.int64), head)
    mass = tl.zeros([C.QUERIES], tl.float32)
    state = (tl.zeros([C.QUERIES, C.WIDE_V], tl.float32), mass + LOWEST, mass)
    begin = low + piece * share
    state = _walk(
        *(state, begin, tl.minimum(begin + share, cached), cache_k, cache_v, times.cached, origin),
        *(pages, queries, terms, C, PAGE, not C.PLAIN, None),
    )
    if piece == count - 1:
        if not C.CAUSAL:
            state = _add_selves(state, items, real, k, v, times.made, queries, terms, C)
        elif last == cached + 1:  # A lone event has only itself to see.
            state = _add_selves(state, items, real, k, v, times.made, queries, terms, C)
        else:
            # These walks are mostly short. More stages would leave no room for a second program.
            own = (k, v, times.made, start - cached, pages, queries, terms)
            if C.PLAIN:
                state = _walk(state, cached, first, *own, C, 0, False, 1 if C.BIASED else 2)
                state = _walk(state, first, last, *own, C, 0, True, 1)
            else:
                state = _walk(state, tl.maximum(low, cached), last, *own, C, 0, True, 1)

    result, peak, mass = state
    if count == 1:
        if C.SOFTMAX:
            result /= tl.where(real, mass, 1.0)[:, None]
        _store(out, items, head, real, result * scale, C)
    else:
        places = (slot * C.HEADS + head) * C.QUERIES + lines
        columns = tl.arange(0, C.WIDE_V)[None, :]
        tl.store(pieces.sums + places[:, None] * C.WIDE_V + columns, result, real[:, None])
        if C.SOFTMAX:
            tl.store(pieces.norms + 2 * places, peak, real)
            tl.store(pieces.norms + 2 * places + 1, mass, real)


@Launcher
def merge_kernel(
    out: tl.tensor,
    pieces: Pieces,
    scale: tl.float32,
    C: tl.constexpr,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program adds up, in a fixed order, the pieces of `LINES` queries of one head of a tile."""
    tile, line = tl.program_id(0) // (C.QUERIES // LINES), tl.program_id(0) * LINES % C.QUERIES
    slot, head = tile // C.HEADS, tile % C.HEADS
    note = pieces.notes + 3 * slot
    count = tl.minimum(tl.load(note), pieces.most - slot).to(tl.int32)
    corner, end = tl.load(note + 1), tl.load(note + 2)
    if (count == 0) | (corner + line >= end):
        return
    lines = line + tl.arange(0, LINES)
    real = corner + lines < end
    result, mass = tl.zeros([LINES, C.WIDE_V], tl.float32), tl.zeros([LINES, 1], tl.float32)
    peak, held = mass + LOWEST, real[:, None]
    for piece in tl.range(count, num_stages=STAGES):
        places = (tile + piece * C.HEADS) * C.QUERIES + lines[:, None]
        sums = tl.load(pieces.sums + places * C.WIDE_V + tl.arange(0, C.WIDE_V), held, other=0.0)
        if C.SOFTMAX:
            peaks = tl.load(pieces.norms + 2 * places, held, other=LOWEST)
            masses = tl.load(pieces.norms + 2 * places + 1, held, other=0.0)
            top = tl.maximum(peak, peaks)
            old, new = tl.exp2(peak - top), tl.exp2(peaks - top)
            result, peak, mass = result * old + sums * new, top, mass * old + masses * new
        else:
            result += sums
    if C.SOFTMAX:
        result /= tl.where(held, mass, 1.0)
    _store(out, corner + lines, head, real, result * scale, C)
