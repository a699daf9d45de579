"""The work on one tile: which row it lies in, and which tiles of the other side it meets.

A task *holds* a tile of queries and walks over the keys that they see, or holds a tile of keys and
walks over the queries that see them. Keys count from their row's start, and queries from the row's
first query. A walk has up to three runs of tiles, which is exact for all of `jagged.masks`; under
a more scattered mask it also visits hidden tiles between those runs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..launch import Launcher
from ..rows import find_row, row_bounds, row_start
from .mask import history_of, spans_of
from .operands import Plan, Rows, Slots
from .sizes import CONSUMER_LINES

NOWHERE = tl.constexpr(2**31 - 1024)
# A plan starts with the count of tasks handed out, and the count of slots in use. A record holds a
# task, and then for each *part* of its tile, of `PART` lines, that part's `Reach` and its steps.
HEADER, RECORD, PART = tl.constexpr(32), tl.constexpr(36), tl.constexpr(CONSUMER_LINES)
_FIELDS, _PER_PART = tl.constexpr(12), tl.constexpr(8)
_SCANNED = tl.constexpr(128)


class Reach(NamedTuple):
    """What some lines meet on the other side: two spans in rising order, and one that all see."""

    start: tl.tensor
    end: tl.tensor
    later_start: tl.tensor
    later_end: tl.tensor
    whole_start: tl.tensor
    whole_end: tl.tensor


class Task(NamedTuple):
    start: tl.tensor  # The row's first item of k, and its number of them
    length: tl.tensor
    query_start: tl.tensor  # Likewise of q
    asked: tl.tensor
    history: tl.tensor
    first: tl.tensor  # Where the held tile starts; NOWHERE in a spare slot
    steps: tl.tensor  # The walk's number of tiles, and where the first starts
    origin: tl.tensor
    turn: tl.tensor  # From this step on, it has jumped so far
    jump: tl.tensor
    last_turn: tl.tensor
    last_jump: tl.tensor
    whole_start: tl.tensor  # Tiles between these two need no mask.
    whole_end: tl.tensor


@triton.jit
def tile_at(task: Task, step: tl.tensor, TILE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Where the walk's tile number `step` starts."""
    place = task.origin + step * TILE
    if not C.PLAIN:
        place += tl.where(step < task.turn, 0, task.jump)
        place += tl.where(step < task.last_turn, 0, task.last_jump)
    return place


@triton.jit
def needs_mask(task: Task, place: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (place < task.whole_start) | (place + TILE > task.whole_end)


@triton.jit
def task_spans(rows: Rows, task: Task, query: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    place = query + (task.length - task.asked)
    return spans_of(rows, task.query_start + query, place, task.length, task.history, C)


@triton.jit
def slots_in_use(slots: Slots, TILE: tl.constexpr) -> tl.tensor:
    count = tl.cast(slots.count, tl.int32)
    if slots.limit_at >= 0:
        count = tl.minimum(tl.load(slots.limit + slots.limit_at) // TILE, count).to(tl.int32)
    return count


@triton.jit
def locate(rows: Rows, slots: Slots, slot: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A slot's row, which of that row's tiles it is, and the first five fields of its task."""
    index = find_row(slot, rows.batch, slots.starts, None, slots.step, TILE)
    tile = slot - row_start(index, slots.starts, None, slots.step, TILE)
    start, end = row_bounds(index, rows.offsets, rows.keys)
    length = tl.minimum(end - start, NOWHERE).to(tl.int32)
    query_start, asked = start, length
    if rows.query_offsets is not None:
        query_start, query_end = row_bounds(index, rows.query_offsets, rows.queries)
        asked = tl.minimum(query_end - query_start, NOWHERE).to(tl.int32)
    tile = tl.minimum(tl.maximum(tile, 0), NOWHERE // TILE).to(tl.int32)
    return index, tile, (start, length, query_start, asked, history_of(rows, index, length))


@triton.jit
def _run_after(
    start: tl.tensor, end: tl.tensor, covered: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tiles that `[start, end)` adds to a walk that has come to `covered`, and the jump."""
    resume = tl.maximum(start, covered)
    steps = tl.cdiv(tl.maximum(end - resume, 0), TILE)
    return steps, tl.where(steps > 0, resume - covered, 0)


@triton.jit
def _walk(runs: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A task's fields from `steps` to `last_jump`, for three `(start, end)` in rising order."""
    origin = tl.where(runs[0] < runs[1], runs[0], 0)
    turn = tl.cdiv(tl.maximum(runs[1] - runs[0], 0), TILE)
    more, jump = _run_after(runs[2], runs[3], origin + turn * TILE, TILE)
    last, last_jump = _run_after(runs[4], runs[5], origin + (turn + more) * TILE + jump, TILE)
    return turn + more + last, origin, turn, jump, turn + more, last_jump


@triton.jit
def _extremes(start: tl.tensor, end: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, ...]:
    """The span that covers all of these, and the one that the `real` ones share."""
    some = start < end
    low, high = tl.min(tl.where(some, start, NOWHERE)), tl.max(tl.where(some, end, 0))
    return low, high, tl.max(tl.where(real, start, 0)), tl.min(tl.where(real, end, NOWHERE))


@triton.jit
def _query_reach(
    rows: Rows, row: tl.tensor, first: tl.tensor, LINES: tl.constexpr, C: tl.constexpr
) -> Reach:
    _, length, query_start, asked, history = row
    corner, none = length - asked + first, length * 0
    if C.PLAIN:
        end = tl.minimum(corner + LINES, length) if C.CAUSAL else length
        return Reach(none, end, none, none, none, corner + 1 if C.CAUSAL else length)
    else:
        lines = tl.arange(0, triton.next_power_of_2(LINES))
        place = tl.where(lines < LINES, corner + lines, length)
        s0, s1, s2, s3 = spans_of(rows, query_start + first + lines, place, length, history, C)
        a0, a1, a2, a3 = _extremes(s0, s1, place < length)
        b0, b1, b2, b3 = _extremes(s2, s3, place < length)
        swap, wider = b0 < a0, b3 - b2 > a3 - a2
        early, late = tl.where(swap, b1, a1), tl.where(swap, a1, b1)
        whole = (tl.where(wider, b2, a2), tl.where(wider, b3, a3))
        return Reach(tl.minimum(a0, b0), early, tl.maximum(a0, b0), late, *whole)


@triton.jit
def task_from(rows: Rows, row: tl.tensor, first: tl.tensor, C: tl.constexpr) -> Task:
    """The task that holds the queries from `first` on. A negative one is a spare slot's."""
    reach, none = _query_reach(rows, row, tl.maximum(first, 0), C.QUERIES, C), first * 0
    walk = _walk((reach.start, reach.end, reach.later_start, reach.later_end, none, none), C.KEYS)
    first = tl.where(first < 0, NOWHERE, first)
    return Task(*row, first, *walk, reach.whole_start, reach.whole_end)


@triton.jit
def query_tile(
    rows: Rows, row: tl.tensor, tile: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row for `task_from`, and where one of its tiles of queries starts.

    The last ones see the most keys, so they come first. For the same reason, under the causal mask
    the tile that is not full is the row's first. Its task is given a row that ends with the tile.
    """
    start, length, query_start, asked, history = row
    if C.PLAIN and C.CAUSAL and (C.QUERIES > C.KEYS and rows.query_offsets is None):
        end = tl.cdiv(asked, C.KEYS) * C.KEYS - tile * C.QUERIES
        length -= tl.where((end > 0) & (end < C.QUERIES), tl.maximum(length - end, 0), 0)
        first = tl.where(end > 0, tl.maximum(end - C.QUERIES, 0), -1)
        return (start, length, query_start, length, history), first
    else:
        return row, (tl.cdiv(asked, C.QUERIES) - 1 - tile) * C.QUERIES


@triton.jit
def query_task(rows: Rows, located: tl.tensor, C: tl.constexpr) -> Task:
    _, tile, row = located
    row, first = query_tile(rows, row, tile, C)
    return task_from(rows, row, first, C)


@triton.jit
def _scan(
    records: tl.tensor, parts: tl.tensor, keys: tl.tensor, WANTED: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first of a row's query parts `[parts[0], parts[1])` that is `WANTED`, and the last's end.

    `records` is that of the row's first query tile, which is the last of the row's records.
    """
    EACH: tl.constexpr = C.PLANNED // PART
    low, high = parts[0] * 0 + NOWHERE, parts[0] * 0
    for block in range(parts[0], parts[1], _SCANNED):
        part = block + tl.arange(0, _SCANNED)
        reach = records - (part // EACH).to(tl.int64) * RECORD + part % EACH * _PER_PART + _FIELDS
        real = part < parts[1]
        if WANTED == "whole" or WANTED == "not whole":
            found = (tl.load(reach + 4, real) <= keys[0]) & (tl.load(reach + 5, real) >= keys[1])
        else:
            found = (tl.load(reach, real) < keys[1]) & (tl.load(reach + 1, real) > keys[0])
            found |= (tl.load(reach + 2, real) < keys[1]) & (tl.load(reach + 3, real) > keys[0])
        found = real & (found == (WANTED == "whole" or WANTED == "seeing"))
        low = tl.minimum(low, tl.min(tl.where(found, part, NOWHERE)))
        high = tl.maximum(high, tl.max(tl.where(found, part + 1, 0)))
    return tl.minimum(low, parts[1]), tl.maximum(high, parts[0])


@triton.jit
def _key_reach(
    rows: Rows,
    slots: Slots,
    seen_by: Plan,
    located: tl.tensor,
    first: tl.tensor,
    LINES: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Reach, tl.tensor, tl.tensor]:
    """The first and the last run of queries that see these keys, then the span of all between."""
    index, _, row = located
    _, length, _, asked, _ = row
    none = length * 0
    if C.PLAIN:
        diagonal = first - (length - asked)
        start = tl.maximum(diagonal, 0) if C.CAUSAL else none
        whole = diagonal + (LINES - 1) if C.CAUSAL else none
        return Reach(start, asked, none, none, whole, none + NOWHERE), none, none
    else:
        starts = slots.starts if rows.query_offsets is None else rows.query_offsets
        base = row_start(index, starts, None, slots.step, C.PLANNED)
        base = tl.minimum(tl.maximum(base, 0), seen_by.count)
        tiles = tl.minimum(tl.cdiv(asked, C.PLANNED), seen_by.count - base).to(tl.int32)
        records = seen_by.records + HEADER + (base + tiles - 1) * RECORD
        parts = tl.where(first < length, tl.cdiv(tl.minimum(tiles * C.PLANNED, asked), PART), 0)
        keys = (first, tl.minimum(first + LINES, length))
        low, high = _scan(records, (none, parts), keys, "seeing", C)
        gap, gaps_end = _scan(records, (low, high), keys, "not seeing", C)
        middle, middle_end = _scan(records, (gap, gaps_end), keys, "seeing", C)
        whole, _ = _scan(records, (low, high), keys, "whole", C)
        whole_end, _ = _scan(records, (whole, high), keys, "not whole", C)
        early = (low * PART, tl.minimum(gap * PART, asked))
        late = (gaps_end * PART, tl.minimum(high * PART, asked))
        return (
            Reach(*early, *late, whole * PART, whole_end * PART),
            middle * PART,
            middle_end * PART,
        )


@triton.jit
def key_task(rows: Rows, slots: Slots, located: tl.tensor, seen_by: Plan, C: tl.constexpr) -> Task:
    """Unless the mask is plain, `seen_by` is the plan of the query tiles."""
    _, tile, row = located
    first = tile * C.KEYS
    reach, middle, middle_end = _key_reach(rows, slots, seen_by, located, first, C.KEYS, C)
    runs = (reach.start, reach.end, middle, middle_end, reach.later_start, reach.later_end)
    first = tl.where(first < row[1], first, NOWHERE)
    return Task(*row, first, *_walk(runs, C.QUERIES), reach.whole_start, reach.whole_end)


@triton.jit
def _steps_before(task: Task, place: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """How many of the walk's tiles start before `place`."""
    place -= task.origin
    first = tl.minimum(tl.cdiv(tl.maximum(place, 0), TILE), task.turn)
    second = tl.minimum(tl.cdiv(tl.maximum(place - task.jump, 0), TILE), task.last_turn)
    third = tl.minimum(tl.cdiv(tl.maximum(place - task.jump - task.last_jump, 0), TILE), task.steps)
    return tl.maximum(tl.maximum(first, second), third)


@triton.jit
def load_task(plan: Plan, slot: tl.tensor, part: tl.tensor) -> tuple[Task, tl.tensor, tl.tensor]:
    """A part of a planned task, and the steps from and to which it meets anything.

    Its items must number under 2**31.
    """
    record = plan.records + HEADER + slot.to(tl.int64) * RECORD
    fields = ()  # type: tuple[tl.tensor, ...]
    for n in tl.static_range(_FIELDS):
        fields += (tl.load(record + n) + (part * PART if n == 5 else 0),)  # The sixth is `first`.
    own = record + _FIELDS + part * _PER_PART
    return Task(*fields, tl.load(own + 4), tl.load(own + 5)), tl.load(own + 6), tl.load(own + 7)


@Launcher
def plan_kernel(
    rows: Rows, slots: Slots, plan: Plan, seen_by: Plan, spoilt: tl.tensor, C: tl.constexpr
) -> None:
    """A program records the tasks of every n-th slot: of keys, or of queries."""
    KEYS: tl.constexpr = C.PASS == "dkv"
    HELD: tl.constexpr = C.KEYS if KEYS else C.QUERIES
    STREAMED: tl.constexpr = C.QUERIES if KEYS else C.KEYS
    if C.CONSUMERS:  # On Hopper, the next launch may set itself up meanwhile.
        gdc_launch_dependents()
        if KEYS and not C.PLAIN:
            gdc_wait()
    count = slots_in_use(slots, HELD)
    if tl.program_id(0) == 0:
        tl.store(plan.records, 0)
        tl.store(plan.records + 1, count)
        if spoilt is not None:
            tl.store(spoilt, 0)
    for slot in range(tl.program_id(0), count, tl.num_programs(0)):
        record = plan.records + HEADER + tl.cast(slot, tl.int64) * RECORD
        located = locate(rows, slots, slot, HELD)
        task = key_task(rows, slots, located, seen_by, C) if KEYS else query_task(rows, located, C)
        for n in tl.static_range(_FIELDS):
            tl.store(record + n, task[n])
        for part in range(tl.where(task.first == NOWHERE, 0, HELD // PART)):
            first, own = task.first + part * PART, record + _FIELDS + part * _PER_PART
            if KEYS:
                reach = _key_reach(rows, slots, seen_by, located, first, PART, C)[0]
            else:
                reach = _query_reach(rows, located[2], first, PART, C)
            for n in tl.static_range(6):
                tl.store(own + n, reach[n])
            end = _steps_before(task, tl.maximum(reach.end, reach.later_end), STREAMED)
            begin = _steps_before(task, reach.start - (STREAMED - 1), STREAMED)
            tl.store(own + 6, tl.minimum(begin, end))
            tl.store(own + 7, end)
    if C.CONSUMERS and (KEYS and C.PLAIN):  # So that what follows waits for the queries' plan too
        gdc_wait()
