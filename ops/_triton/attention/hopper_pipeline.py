"""How tiles reach the consumers of Hopper's kernel.

Shared memory has `DEPTH` places for held tiles, and a ring of `RING` for streamed ones.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..rings import Ring, arrival, claim, release, tma_load
from ..tiles import SPAN, row_descriptor
from .operands import Plan
from .sizes import CONSUMER_LINES
from .tasks import NOWHERE, Task, load_task, tile_at

LINES = gl.constexpr(CONSUMER_LINES)
_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)


class Pair(NamedTuple):
    """Two TMA descriptors: q and the gradient, k and v, or the results. Spare ones are None."""

    first: tl.tensor
    second: tl.tensor


def describe_pair(
    width: int, first: Tensor, second: Tensor | None = None, lines: int = CONSUMER_LINES
) -> tuple[Any, Any]:
    """The fields of a `Pair`."""
    one = row_descriptor(first, lines, width, TensorDescriptor)
    one.layout = _LAYOUT
    if second is None:
        return one, None
    other = row_descriptor(second, lines, width, TensorDescriptor)
    other.layout = _LAYOUT
    return one, other


class Pipes(NamedTuple):
    held: Ring
    ring: Ring
    tickets: tl.tensor  # One for each place of `held`


@gluon.jit
def matrix(ring: Ring, index: tl.tensor) -> tl.tensor:
    tile = ring.tiles.index(index)
    return tile.reshape([tile.shape[3], tile.shape[4]])


@gluon.jit
def streamed_tile(ring: Ring, use: tl.tensor) -> tl.tensor:
    return matrix(ring, arrival(ring, use))


@gluon.jit
def corner_of(task: Task, place: tl.tensor, head: tl.tensor, KEYS: gl.constexpr) -> tl.tensor:
    """A `row_descriptor`'s coordinates of the keys, or the queries, from `place` on."""
    start, count = (task.start, task.length) if KEYS else (task.query_start, task.asked)
    return start * 0 + SPAN, start + count, head, place - count + SPAN, start * 0


@gluon.jit
def read_ticket(ticket: tl.tensor, C: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A ticket's slot and head. With two passes, the even tickets are the second's."""
    return ticket // (C.PASSES * C.HEADS), ticket // C.PASSES % C.HEADS


@gluon.jit
def _feed(
    plan: Plan,
    pipes: Pipes,
    ticket: tl.tensor,
    turn: tl.tensor,
    use: tl.tensor,
    held_from: Pair,
    streamed_from: Pair,
    C: gl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load the tiles of a ticket's task, if it has one. Return the next turn and use."""
    HOLDS_KEYS: gl.constexpr = C.PASS == "dkv"
    HELD: gl.constexpr = 1 if C.PASS == "out" else 2
    one: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    held, ring, tickets = pipes
    slot, head = read_ticket(ticket, C)
    if slot < gl.load(plan.records + 1):
        task = load_task(plan, slot, 0)[0]
        if task.first != NOWHERE:
            place = claim(held, turn)
            tickets.index(place).store(gl.full([1], ticket, gl.int32, one))
            full = held.full.index(place)
            mbarrier.expect(full, HELD * C.CONSUMERS * held_from.first.block_type.nbytes)
            for n in gl.static_range(HELD * C.CONSUMERS):
                corner = corner_of(task, task.first + n // HELD * LINES, head, HOLDS_KEYS)
                tile = held.tiles.index(place * (HELD * C.CONSUMERS) + n)
                tma_load(held_from[n % HELD], corner, full, tile)
            for step in range(task.steps):
                at = tile_at(task, step, C.QUERIES if HOLDS_KEYS else C.KEYS, C)
                for n in gl.static_range(2):
                    spot = claim(ring, use + n)
                    mbarrier.expect(ring.full.index(spot), streamed_from.first.block_type.nbytes)
                    source = corner_of(task, at, head, not HOLDS_KEYS)
                    tma_load(
                        streamed_from[n], source, ring.full.index(spot), ring.tiles.index(spot)
                    )
                use += 2
            turn += 1
    return turn, use


@gluon.jit
def produce(
    plan: Plan,
    second_plan: Plan,
    pipes: Pipes,
    held_from: Pair,
    streamed_from: Pair,
    C: gl.constexpr,
    SECOND: gl.constexpr,
) -> None:
    """Draw tickets and feed their tasks. A last ticket of -1 sends the consumers home."""
    one: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    ticket, slots = gl.program_id(0), gl.load(plan.records + 1)
    if C.PASSES == 2:
        slots = gl.maximum(slots, gl.load(second_plan.records + 1))
    turn, use = ticket * 0, ticket * 0
    while ticket < slots * (C.PASSES * C.HEADS):
        if C.PASSES == 2 and ticket % 2 == 0:
            turn, use = _feed(
                second_plan, pipes, ticket, turn, use, streamed_from, held_from, SECOND
            )
        else:
            turn, use = _feed(plan, pipes, ticket, turn, use, held_from, streamed_from, C)
        ticket = gl.num_programs(0) + gl.atomic_add(plan.records, 1, sem="relaxed")
    last = claim(pipes.held, turn)
    pipes.tickets.index(last).store(gl.full([1], -1, gl.int32, one))
    mbarrier.arrive(pipes.held.full.index(last))


@gluon.jit
def let_pass(ring: Ring, begin: tl.tensor, end: tl.tensor) -> None:
    """Release these uses of the ring, which only other consumers need."""
    for use in range(begin, end):
        arrival(ring, use)
        release(ring, use)


@gluon.jit
def next_ticket(pipes: Pipes, turn: tl.tensor) -> tl.tensor:
    one: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    return gl.sum(pipes.tickets.index(arrival(pipes.held, turn)).load(one), 0)
