"""Attention on any chip, a tile of one row at a time, with any mask and bias.

The backward is two passes, one over query tiles and one over key tiles, so it needs no atomics
and no float32 copy of a gradient. Queries, keys and gradients outside a row load as zero, which
makes their terms vanish without a mask.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..launch import Launcher
from ..steering import narrow, opaque, pinned
from ..tiles import load_tile, store_tile
from .bias import Tables, add_bias, load_held_times, span_ahead
from .bias_grad import Sums, add_bias_gradient
from .mask import from_column, visible
from .operands import Bare, Operand, Plan, Rows, Slots, Weighing
from .tasks import (
    NOWHERE,
    Task,
    key_task,
    locate,
    needs_mask,
    query_task,
    query_tile,
    slots_in_use,
    task_from,
    task_spans,
    tile_at,
)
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


@triton.jit
def _load_heads(
    operand: Operand,
    place: tl.tensor,
    ITEMS: tl.constexpr,
    VALUES: tl.constexpr,
    TMA: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile for each head of the group, from `place = (start, length, first item, head)` on."""
    WIDE: tl.constexpr = C.WIDE_V if VALUES else C.WIDE_QK
    WIDTH: tl.constexpr = C.DV if VALUES else C.DQK
    tiles = ()  # type: tuple[tl.tensor, ...]
    for n in tl.static_range(C.GROUP):
        at = (place[0], place[1], place[2], place[3] + n, 0)
        tiles += (load_tile(operand, *at, ITEMS, WIDE, WIDTH, C.ALIGN, TMA),)
    return tiles


@triton.jit
def _store_heads(
    operand: Operand,
    place: tl.tensor,
    tiles: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    for n in tl.static_range(C.GROUP):
        at = (place[0], place[1], place[2], place[3] + n, 0)
        store_tile(operand, *at, tiles[n] * factor, WIDTH, C.ALIGN, C.HELD_TMA)


@triton.jit
def _seen(rows: Rows, task: Task, key: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Which of the keys from `key` on the held queries see."""
    queries = opaque(task.first, C.ASM and C.FAST) + tl.arange(0, C.QUERIES)[:, None]
    return visible(task_spans(rows, task, queries, C), key + tl.arange(0, C.KEYS)[None, :], C)


@triton.jit
def _seeing(rows: Rows, task: Task, query: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Which of the queries from `query` on see the held keys."""
    query, columns = opaque(query, C.ASM and C.FAST), tl.arange(0, C.QUERIES)[None, :]
    keys = task.first + tl.arange(0, C.KEYS)[:, None]
    if C.PLAIN and C.CAUSAL:  # Queries past the row's end are zeros, and need no mask.
        return from_column(columns, keys - (task.length - task.asked) - query)
    else:
        return visible(task_spans(rows, task, query + columns, C), keys, C)


@triton.jit
def _pinned_last(result: tl.tensor, HEAD: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """A group's last result is `pinned` ahead of the next tile's bias."""
    return pinned(result, C.ASM and C.FAST and C.BIASED and HEAD == C.GROUP - 1)


@triton.jit
def _by_pointers(operand: Operand, tensor: tl.tensor) -> Operand:
    if tensor is None:
        return operand
    else:
        return Operand(tensor, operand.item, operand.head)


@triton.jit
def _attend(
    rows: Rows,
    task: Task,
    head: tl.tensor,
    q_tiles: tl.tensor,
    k: Operand,
    v: Operand,
    weighing: Weighing,
    tables: Tables,
    GUARDED: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The held queries' results. If `GUARDED`, no hidden value can spoil them."""
    HIDDEN: tl.constexpr = float("-inf") if C.SOFTMAX else 0.0
    held_times, span = load_held_times(tables, rows, task, False, C)
    results = (tl.zeros([C.QUERIES, C.WIDE_V], tl.float32),) * C.GROUP
    peak, mass = tl.full([C.QUERIES], LOWEST, tl.float32), tl.zeros([C.QUERIES], tl.float32)
    for step in tl.range(task.steps, num_stages=1 if GUARDED else None):
        key = narrow(tile_at(task, step, C.KEYS, C), C.ASM and C.BIASED)
        there = (task.start, task.length, key, head)
        k_tiles = _load_heads(k, there, C.KEYS, False, C.TMA, C)
        v_tiles = _load_heads(v, there, C.KEYS, True, C.TMA, C)
        coming = span_ahead(tables, rows, task, step + 1, False, C)
        added, _ = add_bias(tables, rows, task, key, held_times, span, False, C)
        span, updated = coming, ()  # type: tl.tensor, tuple[tl.tensor, ...]
        for n in tl.static_range(C.GROUP):
            products = tl.dot(q_tiles[n], k_tiles[n].T, input_precision=C.PRECISION)
            logits, result = products * logit_factor(weighing, C) + added, results[n]
            weights = logits if C.SOFTMAX else silu(logits, C.FAST)[0]
            if GUARDED:
                seen = _seen(rows, task, key, C)
                weights = tl.where(seen, weights, HIDDEN)
            elif needs_mask(task, key, C.KEYS):
                weights = tl.where(_seen(rows, task, key, C), weights, HIDDEN)
            if C.SOFTMAX:
                weights, peak, mass, shrink = softmax_step(weights, peak, mass)
                result *= shrink[:, None]
            if GUARDED:
                result = guarded_dot(weights, seen, v_tiles[n], result, C.PRECISION)
            else:
                weights = weights.to(v_tiles[n].dtype)
                result = tl.dot(weights, v_tiles[n], result, input_precision=C.PRECISION)
            updated += (_pinned_last(result, n, C),)
        results = updated
    if C.SOFTMAX:
        queries = task.first + tl.arange(0, C.QUERIES)
        log_sums = weighing.log_sums + (head * rows.queries + task.query_start) + queries
        results = (finish_softmax(results[0], peak, mass, log_sums, queries < task.asked),)
    return results


@triton.jit
def _attend_again(
    rows: Rows,
    slots: Slots,
    slot: tl.tensor,
    first_head: tl.tensor,
    operands: tl.tensor,
    bare: Bare,
    weighing: Weighing,
    tables: Tables,
    WHOLE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Write the results of a task of `WHOLE` anew, guarded, a head and a few queries at a time."""
    PARTS: tl.constexpr = WHOLE.QUERIES // C.QUERIES
    q, k, v, out = operands
    q, out = _by_pointers(q, bare.q), _by_pointers(out, bare.out)
    k, v = _by_pointers(k, bare.k), _by_pointers(v, bare.v)
    for part in tl.range(WHOLE.GROUP * PARTS, disable_licm=True):
        # The task is found again, as keeping it would cost the usual path registers.
        _, tile, row = locate(rows, slots, narrow(slot, WHOLE.ASM), WHOLE.QUERIES)
        row, first = query_tile(rows, row, tile, WHOLE)
        task = task_from(rows, row, first + part % PARTS * C.QUERIES, C)
        head = first_head + part // PARTS
        here = (task.query_start, task.asked, task.first, head)
        q_tiles = _load_heads(q, here, C.QUERIES, False, False, C)
        results = _attend(rows, task, head, q_tiles, k, v, weighing, tables, True, C)
        _store_heads(out, here, results, weighing.scale, C.DV, C)


@triton.jit
def _tasks_left(slots: Slots, TILE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The tasks from this program's first on. Each is a slot and a group of heads."""
    return slots_in_use(slots, TILE) * (C.HEADS // C.GROUP) - tl.program_id(0)


@triton.jit
def _turns(left: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The `range` of this program's tasks.

    Nothing may be hoisted out of that loop: kept through every task, it would spill.
    """
    if C.STRIDING:
        return 0, left, tl.num_programs(0)
    else:
        return 0, 1, 1


@triton.jit
def _slot_and_head(turn: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    number = tl.program_id(0) + turn
    return number // (C.HEADS // C.GROUP), number % (C.HEADS // C.GROUP) * C.GROUP


@Launcher
def forward_kernel(
    rows: Rows,
    slots: Slots,
    tables: Tables,
    weighing: Weighing,
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    bare: Bare,
    C: tl.constexpr,
    GUARDED: tl.constexpr,
) -> None:
    """A program takes a group of heads of one query tile through the keys that it sees.

    If a result is not finite it does so again, with the settings `GUARDED`. Their small tiles, read
    without descriptors, keep that rare path from costing registers.
    """
    left = _tasks_left(slots, C.QUERIES, C)
    if left <= 0:
        return
    begin, end, stride = _turns(left, C)
    for turn in tl.range(begin, end, stride, disable_licm=True):
        slot, head = _slot_and_head(turn, C)
        task = query_task(rows, locate(rows, slots, slot, C.QUERIES), C)
        if task.first != NOWHERE:
            here = (task.query_start, task.asked, task.first, head)
            q_tiles = _load_heads(q, here, C.QUERIES, False, C.HELD_TMA, C)
            results = _attend(rows, task, head, q_tiles, k, v, weighing, tables, False, C)
            sizes = tl.abs(results[0])
            for n in tl.static_range(1, C.GROUP):
                sizes += tl.abs(results[n])
            if all_finite(sizes, 0 if C.HOPPER else None):
                _store_heads(out, here, results, weighing.scale, C.DV, C)
            else:
                operands = (q, k, v, out)
                _attend_again(rows, slots, slot, head, operands, bare, weighing, tables, C, GUARDED)


@Launcher
def query_kernel(
    rows: Rows,
    slots: Slots,
    tables: Tables,
    sums: Sums,
    weighing: Weighing,
    q: Operand,
    k: Operand,
    v: Operand,
    grad: Operand,
    dq: Operand,
    C: tl.constexpr,
) -> None:
    """A program takes a group of heads of one query tile through the keys that it sees.

    It writes the gradient of q, and adds its share of the bias tables' gradients.
    """
    if C.OVERLAPPING:
        if tl.program_id(0) == tl.num_programs(0) - 1:
            gdc_wait()  # So what follows this pass also follows dkv's.
    left = _tasks_left(slots, C.QUERIES, C)
    if left <= 0:
        return
    begin, end, stride = _turns(left, C)
    for turn in tl.range(begin, end, stride, disable_licm=True):
        slot, head = _slot_and_head(turn, C)
        task = query_task(rows, locate(rows, slots, slot, C.QUERIES), C)
        if task.first != NOWHERE:
            here = (task.query_start, task.asked, task.first, head)
            q_tiles = _load_heads(q, here, C.QUERIES, False, C.HELD_TMA, C)
            upstream = _load_heads(grad, here, C.QUERIES, True, C.HELD_TMA, C)
            held_times, span = load_held_times(tables, rows, task, False, C)
            queries = task.first + tl.arange(0, C.QUERIES)[:, None]
            places = head * rows.queries + task.query_start + queries
            softmax = load_softmax(weighing, places, queries < task.asked, C)
            results = (tl.zeros([C.QUERIES, C.WIDE_QK], tl.float32),) * C.GROUP
            for step in range(task.steps):
                key = narrow(tile_at(task, step, C.KEYS, C), C.ASM and C.BIASED)
                there = (task.start, task.length, key, head)
                k_tiles = _load_heads(k, there, C.KEYS, False, C.TMA, C)
                v_tiles = _load_heads(v, there, C.KEYS, True, C.TMA, C)
                coming = span_ahead(tables, rows, task, step + 1, False, C)
                added, found = add_bias(tables, rows, task, key, held_times, span, False, C)
                span, updated = coming, ()  # type: tl.tensor, tuple[tl.tensor, ...]
                for n in tl.static_range(C.GROUP):
                    products = tl.dot(q_tiles[n], k_tiles[n].T, input_precision=C.PRECISION)
                    pull = tl.dot(upstream[n], v_tiles[n].T, input_precision=C.PRECISION)
                    _weights, slope = weigh_again(
                        products * logit_factor(weighing, C) + added, softmax, C
                    )
                    pull = pull_back(pull, slope, softmax, C)
                    if needs_mask(task, key, C.KEYS):
                        pull = tl.where(_seen(rows, task, key, C), pull, 0.0)
                    if n == 0:
                        summed = pull
                    else:
                        summed += pull
                    narrowed = pull.to(k_tiles[n].dtype)
                    result = tl.dot(narrowed, k_tiles[n], results[n], input_precision=C.PRECISION)
                    updated += (_pinned_last(result, n, C),)
                results = updated
                if C.BIASED:
                    add_bias_gradient(sums, tables, task, key, summed, found, k_tiles[0].dtype, C)
            _store_heads(dq, here, results, gradient_factor(weighing, C), C.DQK, C)


@Launcher
def key_kernel(
    rows: Rows,
    slots: Slots,
    seen_by: Plan,
    tables: Tables,
    weighing: Weighing,
    q: Operand,
    k: Operand,
    v: Operand,
    grad: Operand,
    dk: Operand,
    dv: Operand,
    C: tl.constexpr,
) -> None:
    """A program takes a group of heads of one key tile through the queries that see it.

    It writes the gradients of k and v.
    """
    PINNED: tl.constexpr = C.BIASED or not C.TMA or C.WIDE_QK + C.WIDE_V > 256
    if C.OVERLAPPING:
        gdc_launch_dependents()
    left = _tasks_left(slots, C.KEYS, C)
    if left <= 0:
        return
    begin, end, stride = _turns(left, C)
    for turn in tl.range(begin, end, stride, disable_licm=True):
        slot, head = _slot_and_head(turn, C)
        task = key_task(rows, slots, locate(rows, slots, slot, C.KEYS), seen_by, C)
        if task.first != NOWHERE:
            here = (task.start, task.length, task.first, head)
            k_tiles = _load_heads(k, here, C.KEYS, False, C.HELD_TMA, C)
            v_tiles = _load_heads(v, here, C.KEYS, True, C.HELD_TMA, C)
            held_times, span = load_held_times(tables, rows, task, True, C)
            dk_tiles = (tl.zeros([C.KEYS, C.WIDE_QK], tl.float32),) * C.GROUP
            dv_tiles = (tl.zeros([C.KEYS, C.WIDE_V], tl.float32),) * C.GROUP
            for step in range(task.steps):
                query = narrow(tile_at(task, step, C.QUERIES, C), C.ASM and C.BIASED)
                there = (task.query_start, task.asked, query, head)
                q_tiles = _load_heads(q, there, C.QUERIES, False, C.TMA, C)
                upstream = _load_heads(grad, there, C.QUERIES, True, C.TMA, C)
                queries = query + tl.arange(0, C.QUERIES)
                places = head * rows.queries + task.query_start + queries
                log_sums, means = load_softmax(weighing, places, queries < task.asked, C)
                softmax = (log_sums[None, :], means[None, :])
                coming = span_ahead(tables, rows, task, step + 1, True, C)
                added, _ = add_bias(tables, rows, task, query, held_times, span, True, C)
                span = coming
                new_dk, new_dv = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
                for n in tl.static_range(C.GROUP):
                    products = tl.dot(k_tiles[n], q_tiles[n].T, input_precision=C.PRECISION)
                    pull = tl.dot(v_tiles[n], upstream[n].T, input_precision=C.PRECISION)
                    logits = products * logit_factor(weighing, C) + added
                    weights, slope = weigh_again(logits, softmax, C)
                    pull = pull_back(pull, slope, softmax, C)
                    if needs_mask(task, query, C.QUERIES):
                        seen = _seeing(rows, task, query, C)
                        weights, pull = tl.where(seen, weights, 0.0), tl.where(seen, pull, 0.0)
                    weights, narrowed = weights.to(q_tiles[n].dtype), pull.to(q_tiles[n].dtype)
                    dv_tile = tl.dot(weights, upstream[n], dv_tiles[n], input_precision=C.PRECISION)
                    dk_tile = tl.dot(narrowed, q_tiles[n], dk_tiles[n], input_precision=C.PRECISION)
                    new_dk += (pinned(dk_tile, C.ASM and C.FAST and PINNED),)
                    new_dv += (pinned(dv_tile, C.ASM and C.FAST and PINNED),)
                dk_tiles, dv_tiles = new_dk, new_dv
            _store_heads(dk, here, dk_tiles, gradient_factor(weighing, C), C.DQK, C)
            _store_heads(dv, here, dv_tiles, weighing.scale, C.DV, C)


@Launcher
def means_kernel(
    means: tl.tensor, grad: Operand, out: Operand, queries: tl.int64, C: tl.constexpr
) -> None:
    """A program sums the gradient times the result of a softmax, for one head of some queries."""
    first, head = (tl.program_id(0) // C.HEADS).to(tl.int64) * C.QUERIES, tl.program_id(0) % C.HEADS
    place = (first, tl.minimum(queries - first, C.QUERIES).to(tl.int32), 0, head)
    upstream = _load_heads(grad, place, C.QUERIES, True, False, C)[0].to(tl.float32)
    terms = upstream * _load_heads(out, place, C.QUERIES, True, False, C)[0].to(tl.float32)
    items = first + tl.arange(0, C.QUERIES)
    tl.store(means + head * queries + items, tl.sum(terms, 1), items < queries)
