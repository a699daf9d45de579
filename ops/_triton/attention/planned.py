"""The forward that a package runs in place of Hopper's kernel, which Inductor cannot launch.

It is the general forward less what slows that on a large batch: its tasks are planned before it
starts, and a result that is not finite is left to a later launch.
"""

import triton.language as tl

from ..launch import Launcher
from .bias import Tables
from .kernels import _attend, _load_heads, _store_heads
from .operands import Operand, Plan, Rows, Weighing
from .tasks import NOWHERE, load_task


@Launcher
def planned_kernel(
    plan: Plan,
    rows: Rows,
    tables: Tables,
    weighing: Weighing,
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    spoilt: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A program takes one head of a planned tile of queries through the keys that it sees."""
    task, head = load_task(plan, tl.program_id(0) // C.HEADS, 0)[0], tl.program_id(0) % C.HEADS
    if task.first != NOWHERE:
        here = (task.query_start, task.asked, task.first, head)
        q_tiles = _load_heads(q, here, C.QUERIES, False, False, C)
        results = _attend(rows, task, head, q_tiles, k, v, weighing, tables, False, C)
        _store_heads(out, here, results, weighing.scale, C.DV, C)
        finite = tl.sum(tl.abs(results[0]), 1) < float("inf")
        tl.store(spoilt + tl.zeros([C.QUERIES], tl.int32), NOWHERE, ~finite)
