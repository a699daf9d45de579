"""Attention's bias tables in the forms that its kernels read, and the position bias of a tile.

Position bias depends on `j - i` alone. Its table gets a margin at each end, so that a tile clamps
its corner once and reads every pair's entry at a fixed distance from there.

All tables here hold half the bias, as SiLU is computed from half the logit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._attention import Spec
from ..._core.sizes import larger
from ..._core.tensors import contiguous
from ..launch import Constants, Launcher, cdiv
from ..tiles import LANE_COLUMNS, OWN_LINES, load_directly
from .buckets import LEVELS_SIZE, fill_levels, look_up, share_levels
from .operands import Rows
from .tasks import Task, tile_at
from .times import Clock, add_time_bias, fill_times, load_times, time_span

TILE = tl.constexpr(64)  # No side of a biased tile is longer.
_MARGIN = tl.constexpr(2 * TILE.value)
_PREPARING = Constants(BLOCK=512, num_warps=8)


@Launcher
def _prepare_kernel(
    levels: tl.tensor,
    positions: tl.tensor,
    times: tl.tensor,
    position_bias: tl.tensor,
    time_bias: tl.tensor,
    timestamps: tl.tensor,
    query_times: tl.tensor,
    reach: tl.int64,
    keys: tl.int64,
    queries: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """A program fills one block of the positions and of the times; the first, the levels too."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if position_bias is not None:
        entry = tl.load(position_bias + tl.minimum(tl.maximum(index - _MARGIN, 0), 2 * reach))
        tl.store(positions + index, 0.5 * entry.to(tl.float32), index <= 2 * (reach + _MARGIN))
    if time_bias is not None:
        if tl.program_id(0) == 0:
            fill_levels(levels, time_bias)
        total = keys + queries + TILE
        if tl.program_id(0).to(tl.int64) * BLOCK < total:
            fill_times(times, total, index, timestamps, query_times, keys, queries)


@triton.jit
def place_of(distance: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """`distance + limit`, for a tile's distance from the diagonal held within that limit.

    From the limit on, all of a tile's pairs are beyond `reach`.
    """
    limit = tl.cast(reach, tl.int32) + TILE
    return tl.maximum(tl.minimum(distance + limit, 2 * limit), 0)


@triton.jit
def position_tile(
    positions: tl.tensor,
    distance: tl.tensor,
    reach: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIGN: tl.constexpr,
    ASM: tl.constexpr,
) -> tl.tensor:
    """Half the position bias of the pairs whose `j - i` is `distance + SIGN * (column - line)`."""
    corner = positions + (_MARGIN - TILE) + place_of(distance, reach)
    lines, columns = tl.arange(0, LINES)[:, None], tl.arange(0, COLUMNS)[None, :]
    shared = (columns & LANE_COLUMNS) - (lines & (-1 - OWN_LINES))
    own = (columns & (-1 - LANE_COLUMNS)) - (lines & OWN_LINES)
    return load_directly(corner + SIGN * shared + SIGN * own, ASM)


class Tables(NamedTuple):
    """The bias in the forms that kernels read. Each table may be None."""

    positions: tl.tensor  # The position table between its margins
    levels: tl.tensor  # What a time gap is looked up in
    times: tl.tensor  # The keys' times, the queries', a spare tile, then runs' bounds
    reach: tl.int64


NO_TABLES = Tables(None, None, None, 0)


def prepare(spec: Spec, q: Tensor, k: Tensor) -> Tables:
    position, time = spec.position_bias, spec.time_bias
    if position is None and time is None:
        return NO_TABLES
    keys, queries = k.shape[0], q.shape[0]
    reach = 0 if position is None else position.shape[0] // 2
    entries, total = 2 * (reach + _MARGIN.value) + 1, keys + queries + TILE.value
    levels = q.new_empty(LEVELS_SIZE.value, dtype=torch.int32)
    positions = None if position is None else q.new_empty(entries, dtype=torch.float32)
    times = None if time is None else q.new_empty(2 * total, dtype=torch.int64)
    given = contiguous(position, time, spec.timestamps, spec.query_times)
    programs = cdiv(entries if time is None else larger(entries, total), _PREPARING["BLOCK"])
    arguments = (levels, positions, times, *given, reach, keys, queries)
    _prepare_kernel.launch(programs, arguments, _PREPARING)
    return Tables(positions, None if time is None else levels, times, reach)


@triton.jit
def _clock(tables: Tables, rows: Rows, task: Task, KEYS: tl.constexpr) -> Clock:
    total = rows.keys + rows.queries + TILE
    if KEYS:
        return Clock(tables.times + task.start, total, task.length)
    else:
        return Clock(tables.times + rows.keys + task.query_start, total, task.asked)


@triton.jit
def span_ahead(
    tables: Tables,
    rows: Rows,
    task: Task,
    step: tl.tensor,
    HOLDS_KEYS: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The `time_span` of a step's tile. It is asked for a step early, so that it has arrived."""
    SIZE: tl.constexpr = C.QUERIES if HOLDS_KEYS else C.KEYS
    if tables.levels is None:
        return task.first, task.first
    else:
        clock = _clock(tables, rows, task, not HOLDS_KEYS)
        return time_span(clock, tile_at(task, step, SIZE, C), SIZE)


@triton.jit
def load_held_times(
    tables: Tables, rows: Rows, task: Task, HOLDS_KEYS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The levels with the held tile's times and their span, then the first `span_ahead`."""
    SIZE: tl.constexpr = C.KEYS if HOLDS_KEYS else C.QUERIES
    held = (task.first,)  # type: tuple[tl.tensor, ...]
    span = span_ahead(tables, rows, task, 0, HOLDS_KEYS, C)
    if tables.levels is not None:
        clock = _clock(tables, rows, task, HOLDS_KEYS)
        times, bounds = (
            load_times(clock, task.first, SIZE, C.ASM),
            time_span(clock, task.first, SIZE),
        )
        held = (share_levels(tables.levels) if C.ASM else tables.levels, times, bounds)
    return held, span


@triton.jit
def add_bias(
    tables: Tables,
    rows: Rows,
    task: Task,
    place: tl.tensor,
    held: tl.tensor,
    span: tl.tensor,
    HOLDS_KEYS: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Half the bias between the held tile and that at `place`, and the time buckets found."""
    LINES: tl.constexpr = C.KEYS if HOLDS_KEYS else C.QUERIES
    COLUMNS: tl.constexpr = C.QUERIES if HOLDS_KEYS else C.KEYS
    SIGN: tl.constexpr = -1 if HOLDS_KEYS else 1
    half, found = tl.full([LINES, COLUMNS], -0.0, tl.float32), place  # Adding -0.0 costs nothing.
    if tables.positions is not None:
        distance = SIGN * (place - task.first) - (task.length - task.asked)
        half = position_tile(tables.positions, distance, tables.reach, LINES, COLUMNS, SIGN, C.ASM)
    if tables.levels is not None:
        columns = load_times(_clock(tables, rows, task, not HOLDS_KEYS), place, COLUMNS, C.ASM)
        half, found = add_time_bias(half, held[0], held[1], held[2], columns, span)
    return half, found


@triton.jit
def bias_of_pairs(
    tables: Tables, rows: Rows, first: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Half the bias of each pair, and its time bucket, where the queries are the keys' items.

    Both count from the item `first`, broadcast, and lie within two `TILE`s of each other.
    """
    half, buckets = -0.0, 0
    if tables.positions is not None:
        half = tl.load(tables.positions + (tables.reach + _MARGIN) + (keys - queries))
    if tables.levels is not None:
        asked = tl.load(tables.times + (rows.keys + first) + queries)
        level, buckets = look_up(tables.levels, asked, tl.load(tables.times + first + keys))
        half += level
    return half, buckets
