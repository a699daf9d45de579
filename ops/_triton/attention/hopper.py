"""Attention's three passes on Hopper, for 16-bit heads without a bias. The backward stops at 128.

They are written in Gluon, Triton's dialect with explicit layouts and asynchronous products, so
their speed does not rest on a compiler's choices. One program stays on each multiprocessor. Its
producer warp draws planned tasks and feeds their tiles by TMA, running ahead into the next task.
Each of its consumers, four warps, holds 64 lines of the task's tile. While one consumer computes
weights, another has the matrix units.
"""

import functools
from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..launch import Launcher
from ..rings import Ring, allocate, product_layout, release, tma_store
from .hopper_pipeline import (
    Pair,
    Pipes,
    corner_of,
    let_pass,
    matrix,
    next_ticket,
    produce,
    read_ticket,
)
from .hopper_steps import attend, over_keys, over_queries
from .operands import Plan, Rows, Weighing
from .tasks import load_task
from .weights import logit_factor


class _Pass(NamedTuple):
    plan: Plan
    rows: Rows
    weighing: Weighing
    results: Pair
    spoilt: tl.tensor


@gluon.jit
def _work(
    job: _Pass,
    pipes: Pipes,
    index: tl.tensor,
    use: tl.tensor,
    work: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    C: gl.constexpr,
) -> None:
    """Take the held tiles at `index` through the steps `[begin, end)`, and send their results."""
    HELD: gl.constexpr = 1 if C.PASS == "out" else 2
    held, ring, _ = pipes
    _rows, task, weighing, head = work
    tiles = (matrix(held, index), matrix(held, index + (HELD - 1)))
    if C.PRESCALED:
        factor = logit_factor(weighing, C).to(tiles[0].dtype)
        tiles[0].store(tiles[0].load(product_layout(tiles[0].shape[1])) * factor)
        hopper.fence_async_shared()
    let_pass(ring, use, use + 2 * begin)
    if C.PASS == "out":
        outputs = (attend(tiles[0], ring, use, work, begin, end, job.spoilt, C),)
    elif C.PASS == "dq":
        outputs = over_keys(tiles, ring, use, work, begin, end, C)
    else:
        outputs = over_queries((held, index), ring, use, work, begin, end, C)
    # The results leave through the held tiles' place.
    for n in gl.static_range(len(outputs)):
        tiles[n].store(outputs[n].to(tiles[n].dtype))
    hopper.fence_async_shared()
    corner = corner_of(task, task.first, head, C.PASS == "dkv")
    for n in gl.static_range(len(outputs)):
        tma_store(job.results[n], corner, held.tiles.index(index + n))
    let_pass(ring, use + 2 * end, use + 2 * task.steps)


@gluon.jit
def _vacate(held: Ring, turn: tl.tensor) -> None:
    """Free a turn's place, once its results have left."""
    tma.store_wait(0)
    release(held, turn)


@gluon.jit
def _take_part(
    job: _Pass,
    pipes: Pipes,
    ticket: tl.tensor,
    turn: tl.tensor,
    use: tl.tensor,
    part: tl.tensor,
    C: gl.constexpr,
) -> tl.tensor:
    """Do one part of a ticket's task, and return the ring's next use."""
    HELD: gl.constexpr = 1 if C.PASS == "out" else 2
    slot, head = read_ticket(ticket, C)
    task, begin, end = load_task(job.plan, slot, part)
    if C.PASSES == 2 and turn > 0:  # These larger results leave while the next task loads.
        _vacate(pipes.held, turn - 1)
    if task.first < (task.length if C.PASS == "dkv" else task.asked):
        index = (turn % C.DEPTH * C.CONSUMERS + part) * HELD
        _work(job, pipes, index, use, (job.rows, task, job.weighing, head), begin, end, C)
    else:
        let_pass(pipes.ring, use, use + 2 * task.steps)
    if C.PASSES == 1:
        _vacate(pipes.held, turn)
    return use + 2 * task.steps


@gluon.jit
def _consume(
    first: _Pass,
    second: _Pass,
    pipes: Pipes,
    CONSUMER: gl.constexpr,
    C: gl.constexpr,
    SECOND: gl.constexpr,
) -> None:
    turn, use = gl.program_id(0) * 0, gl.program_id(0) * 0
    ticket = next_ticket(pipes, turn)
    while ticket >= 0:
        # Parts go round, so that a run of short rows keeps all consumers busy.
        part = (turn + CONSUMER) % C.CONSUMERS
        if C.PASSES == 2 and ticket % 2 == 0:
            use = _take_part(second, pipes, ticket, turn, use, part, SECOND)
        else:
            use = _take_part(first, pipes, ticket, turn, use, part, C)
        turn += 1
        ticket = next_ticket(pipes, turn)
    tma.store_wait(0)


@functools.partial(Launcher, jit=gluon.jit)
def hopper_kernel(
    plan: Plan,
    second_plan: Plan,
    rows: Rows,
    weighing: Weighing,
    held_from: Pair,
    streamed_from: Pair,
    results: Pair,
    second_results: Pair,
    spoilt: tl.tensor,
    C: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:
    """A program works through tasks until none is left.

    They are those of one pass, or in turn those of dq and of dkv, whose settings are `SECOND`. That
    holds what the first streams, so it finds most of its tiles in the cache.

    A launch overlaps the one before. A lone dkv pass needs nothing from dq's, so it takes each
    multiprocessor as that comes free, and waits only before it ends.
    """
    tickets = gl.allocate_shared_memory(gl.int32, [C.DEPTH, 1], mbarrier.MBarrierLayout())
    HELD: gl.constexpr = 1 if C.PASS == "out" else 2
    held = allocate(held_from.first, C.DEPTH, C.CONSUMERS * HELD, C.CONSUMERS)
    pipes = Pipes(held, allocate(streamed_from.first, C.RING, 1, C.CONSUMERS), tickets)
    first = _Pass(plan, rows, weighing, results, spoilt)
    second = _Pass(second_plan, rows, weighing, second_results, spoilt)
    hopper.fence_async_shared()
    if C.PASS != "dkv":
        gdc_wait()
    gdc_launch_dependents()
    if C.CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (first, second, pipes, 0, C, SECOND)),
                (_consume, (first, second, pipes, 1, C, SECOND)),
                (produce, (plan, second_plan, pipes, held_from, streamed_from, C, SECOND)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (first, second, pipes, 0, C, SECOND)),
                (_consume, (first, second, pipes, 1, C, SECOND)),
                (_consume, (first, second, pipes, 2, C, SECOND)),
                (produce, (plan, second_plan, pipes, held_from, streamed_from, C, SECOND)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    if C.PASS == "dkv":
        gdc_wait()
