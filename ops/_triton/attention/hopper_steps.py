"""What a consumer of Hopper's kernel computes. Its `work` is `(rows, task, weighing, head)`."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as finish

from ..rings import Ring, product_layout, release
from ..steering import late, varying
from .hopper_pipeline import LINES, matrix, streamed_tile
from .mask import from_column, in_line_spans, spans_seeing, visible
from .operands import Rows, Weighing
from .tasks import NOWHERE, Task, needs_mask, task_spans, tile_at
from .weights import (
    DEAD,
    LOWEST,
    gradient_factor,
    load_softmax,
    logit_factor,
    pull_back,
    silu,
    weigh_again,
)


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> tl.tensor:
    return gl.zeros([LINES, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def _lines(first: tl.tensor, COLUMNS: gl.constexpr) -> tl.tensor:
    return first + gl.arange(0, LINES, gl.SliceLayout(1, product_layout(COLUMNS)))


@gluon.jit
def _columns(first: tl.tensor, COLUMNS: gl.constexpr) -> tl.tensor:
    return (first + gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS))))[None, :]


@gluon.jit
def _start_products(held: tl.tensor, streamed: tl.tensor) -> tl.tensor:
    """Start on `held @ streamed.T`."""
    blank = _zeros(streamed.shape[0])
    return warpgroup_mma(held, streamed.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _operand(weights: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`weights` as the left side of a product with `other`."""
    layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(other.shape[1]), 2)
    return gl.convert_layout(weights.to(other.dtype), layout)


@gluon.jit
def _per_line(factors: tl.tensor, like: tl.tensor) -> tl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def _logits(products: tl.tensor, weighing: Weighing, C: gl.constexpr) -> tl.tensor:
    return products if C.PRESCALED else products * logit_factor(weighing, C)


@gluon.jit
def _hide(
    tile: tl.tensor, rows: Rows, task: Task, key: tl.tensor, HIDDEN: gl.constexpr, C: gl.constexpr
) -> tl.tensor:
    """A tile between the held queries and the keys from `key` on, masked."""
    spans = task_spans(rows, task, _lines(task.first, C.KEYS)[:, None], C)
    if C.PLAIN:
        return gl.where(from_column(_columns(0, C.KEYS), spans[1] - late(key)), HIDDEN, tile)
    else:
        return gl.where(in_line_spans(spans, late(key), _columns(0, C.KEYS)), tile, HIDDEN)


@gluon.jit
def _weigh(
    products: tl.tensor,
    work: tl.tensor,
    key: tl.tensor,
    softmax: tl.tensor,
    MASKED: gl.constexpr,
    C: gl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A forward's weights, a softmax's new peak and mass, and what the result shrinks by."""
    rows, task, weighing, _ = work
    peak, mass = softmax
    if MASKED:
        products = _hide(products, rows, task, key, float("-inf") if C.SOFTMAX else 0.0, C)
    if C.SOFTMAX:
        # The factor is positive, so it can wait to join the subtraction.
        top = gl.maximum(peak, gl.max(products, 1) * logit_factor(weighing, C))
        weights, shrink = (
            gl.exp2(_logits(products, weighing, C) - top[:, None]),
            gl.exp2(peak - top),
        )
        return weights, (top, mass * shrink + gl.sum(weights, 1)), shrink
    else:
        return silu(_logits(products, weighing, C), True)[0], softmax, peak


@gluon.jit
def _forward_step(
    state: tl.tensor,
    q: tl.tensor,
    ring: Ring,
    use: tl.tensor,
    work: tl.tensor,
    key: tl.tensor,
    MASKED: gl.constexpr,
    C: gl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Weigh a tile of keys, while the last tile's weights are multiplied by its values."""
    result, weights, softmax = state
    before = _operand(weights, q)
    products = _start_products(q, streamed_tile(ring, use))
    v = streamed_tile(ring, use - 1)
    result = warpgroup_mma(before, v, result, is_async=True)
    products = finish(1, deps=[products])
    release(ring, use)
    weights, softmax, shrink = _weigh(products, work, key, softmax, MASKED, C)
    result, weights, _ = finish(0, deps=[result, weights, before])
    release(ring, use - 1)
    if C.SOFTMAX:
        result *= _per_line(shrink, result)
    return result, weights, softmax


@gluon.jit
def attend(
    q: tl.tensor,
    ring: Ring,
    use: tl.tensor,
    work: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    spoilt: tl.tensor,
    C: gl.constexpr,
) -> tl.tensor:
    rows, task, weighing, head = work
    result, queries = _zeros(q.shape[1]), _lines(task.first, C.KEYS)
    softmax = (queries.to(gl.float32) * 0 + LOWEST, queries.to(gl.float32) * 0)
    if begin < end:
        products = finish(0, deps=[_start_products(q, streamed_tile(ring, use + 2 * begin))])
        release(ring, use + 2 * begin)
        key = tile_at(task, begin, C.KEYS, C)
        weights, softmax, _shrink = _weigh(products, work, key, softmax, True, C)
        state = (result, weights, softmax)
        for step in range(begin + 1, end):
            key = tile_at(task, step, C.KEYS, C)
            if needs_mask(task, key, C.KEYS):
                state = _forward_step(state, q, ring, use + 2 * step, work, key, True, C)
            else:
                state = _forward_step(state, q, ring, use + 2 * step, work, key, False, C)
        result, weights, softmax = state
        before, last = _operand(weights, q), use + 2 * end - 1
        pending = warpgroup_mma(before, streamed_tile(ring, last), result, is_async=True)
        result, _before = finish(0, deps=[pending, before])
        release(ring, last)
    # A hidden value may have spoilt the result. Then the guarded kernel does the batch again.
    sizes = gl.sum(gl.abs(result), 1)
    gl.store(spoilt + _lines(0, q.shape[1]) * 0, NOWHERE, (sizes < float("inf")) == 0)
    if C.SOFTMAX:
        mass = gl.where(softmax[1] == 0, 1.0, softmax[1])
        places = weighing.log_sums + (head * rows.queries + task.query_start) + queries
        gl.store(places, softmax[0] + gl.log2(mass), queries < task.asked)
        result *= _per_line(1.0 / mass, result)
    return result * weighing.scale


@gluon.jit
def _query_step(
    dq: tl.tensor,
    held: tl.tensor,
    ring: Ring,
    use: tl.tensor,
    work: tl.tensor,
    key: tl.tensor,
    softmax: tl.tensor,
    MASKED: gl.constexpr,
    C: gl.constexpr,
) -> tl.tensor:
    rows, task, weighing, _ = work
    k = streamed_tile(ring, use)
    products = _start_products(held[0], k)
    pull = _start_products(held[1], streamed_tile(ring, use + 1))
    logits = _logits(finish(1, deps=[products]), weighing, C)
    pull, slope = finish(0, deps=[pull, weigh_again(logits, softmax, C)[1]])
    release(ring, use + 1)
    pull = pull_back(pull, slope, softmax, C)
    if MASKED:
        pull = _hide(pull, rows, task, key, 0.0, C)
    pull = _operand(pull, k)
    dq, _pull = finish(0, deps=[warpgroup_mma(pull, k, dq, is_async=True), pull])
    release(ring, use)
    return dq


@gluon.jit
def _seen(rows: Rows, task: Task, query: tl.tensor, C: gl.constexpr) -> tl.tensor:
    """The visible pairs of the held keys and the queries from `query` on.

    A thread has two keys and many queries, so the mask is worked out by key where it can be.
    """
    keys, columns = _lines(late(task.first), C.QUERIES)[:, None], _columns(0, C.QUERIES)
    place = late(query) + (task.length - task.asked)
    if C.PLAIN and C.CAUSAL:  # Queries past the row's end are zeros, and need no mask.
        return from_column(columns, keys - place)
    elif C.PLAIN or rows.spans is not None:
        return visible(task_spans(rows, task, _columns(late(query), C.QUERIES), C), keys, C)
    else:
        spans = spans_seeing(rows, keys, task.length, task.history, C.CAUSAL)
        return in_line_spans(spans, place, columns)


@gluon.jit
def _key_step(
    sums: tl.tensor,
    held: tl.tensor,
    ring: Ring,
    use: tl.tensor,
    work: tl.tensor,
    query: tl.tensor,
    MASKED: gl.constexpr,
    C: gl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """It weighs only when both products are done. Any sooner, its registers would spill.

    They would also if the addresses of k's and v's slices were worked out before the loop. The
    masked step and the other must not work them out alike: ptxas then leaves some out of one.
    """
    rows, task, weighing, head = work
    tiles, index = held
    index = varying(index, use + 1 if MASKED else use)
    k, v = matrix(tiles, index), matrix(tiles, index + 1)
    queries = _columns(query, C.QUERIES)
    places = (head * rows.queries + task.query_start) + queries
    softmax = load_softmax(weighing, places, queries < task.asked, C)
    q = streamed_tile(ring, use)
    products = _start_products(k, q)
    upstream = streamed_tile(ring, use + 1)
    pull = _start_products(v, upstream)
    products, pull = finish(0, deps=[products, pull])
    logits = _logits(products, weighing, C)
    if MASKED:
        logits = gl.where(_seen(rows, task, query, C), logits, float("-inf") if C.SOFTMAX else DEAD)
    weights, slope = weigh_again(logits, softmax, C)
    weights = _operand(weights, upstream)
    pull = _operand(pull_back(pull, slope, softmax, C), q)
    dk = warpgroup_mma(pull, q, sums[0], is_async=True)
    dv = warpgroup_mma(weights, upstream, sums[1], is_async=True)
    dk, dv, _weights, _pull = finish(0, deps=[dk, dv, weights, pull])
    release(ring, use)
    release(ring, use + 1)
    return dk, dv


@gluon.jit
def over_keys(
    tiles: tl.tensor,
    ring: Ring,
    use: tl.tensor,
    work: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    C: gl.constexpr,
) -> tuple[tl.tensor, ...]:
    """dq, from the held q and gradient."""
    rows, task, weighing, head = work
    queries = _lines(task.first, C.KEYS)[:, None]
    places = (head * rows.queries + task.query_start) + queries
    softmax = load_softmax(weighing, places, queries < task.asked, C)
    dq, held = _zeros(tiles[0].shape[1]), tiles
    if C.CONSUMERS == 2:  # They have registers to spare, and shared memory's reads are the limit.
        layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(C.KEYS), 2)
        held = (tiles[0].load(layout), tiles[1].load(layout))
    for step in range(begin, end):
        key = tile_at(task, step, C.KEYS, C)
        if needs_mask(task, key, C.KEYS):
            dq = _query_step(dq, held, ring, use + 2 * step, work, key, softmax, True, C)
        else:
            dq = _query_step(dq, held, ring, use + 2 * step, work, key, softmax, False, C)
    return (dq * gradient_factor(weighing, C),)


@gluon.jit
def over_queries(
    held: tl.tensor,
    ring: Ring,
    use: tl.tensor,
    work: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    C: gl.constexpr,
) -> tuple[tl.tensor, ...]:
    """dk and dv. `held` is the ring of k and v, and k's index there."""
    _, task, weighing, _head = work
    WIDTH: gl.constexpr = held[0].tiles.shape[-1]
    sums = (_zeros(WIDTH), _zeros(WIDTH))
    for step in range(begin, end):
        query = tile_at(task, step, C.QUERIES, C)
        if needs_mask(task, query, C.QUERIES):
            sums = _key_step(sums, held, ring, use + 2 * step, work, query, True, C)
        else:
            sums = _key_step(sums, held, ring, use + 2 * step, work, query, False, C)
    return (sums[0] * gradient_factor(weighing, C), sums[1] * weighing.scale)
