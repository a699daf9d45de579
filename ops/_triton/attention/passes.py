"""Attention on Triton: which kernels a call runs, and their launches.

The general kernels serve any call. Two others take over where they are faster: `short_kernel` for
the short rows of a batch that has many, and `hopper_kernel` for the rest. The choice follows from
shapes alone, and the first call of each kind compiles them all. In a package, `planned_kernel`
stands in for Hopper's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._attention import Softmax, Spec
from ..._core import ahead
from ..._core.checks import is_traced
from ..._core.sizes import larger, smaller
from ..._core.tensors import contiguous
from ..launch import Launcher, alignment, cdiv, chip_of
from ..tiles import row_descriptor, suits_tma, unit_step
from . import bias, bias_grad, short
from .kernels import forward_kernel, key_kernel, means_kernel, query_kernel
from .operands import Bare, Config, Operand, Plan, Rows, Slots, Weighing, for_kernel
from .planned import planned_kernel
from .settings import (
    HopperSettings,
    configure,
    fits_hopper,
    general_settings,
    holds_by_tma,
    hopper_settings,
    plan_settings,
    tiled,
)
from .sizes import CONSUMER_LINES, PLANNED_TILES, short_tiles
from .tasks import HEADER, RECORD, plan_kernel

# Rows share tiles when there are this many, and their mean length is below that. With a bias, whose
# gradient they add pair by pair, it must be below 3/8 of that.
MANY_ROWS, SHORT_MEAN = 512, 48
LARGE = 2**16  # Queries times heads, from which a forward repays Hopper's kernel its extra launches
_NO_PLAN, _NO_BARE = Plan(None, 0), Bare()
_NOTES_BLOCK, _PLANNED = 512, CONSUMER_LINES


@functools.cache
def _gluon_parts() -> tuple[Launcher, Callable[..., Any]]:
    """They are imported late, as an unknown Triton may lack what they import."""
    from .hopper import hopper_kernel
    from .hopper_pipeline import describe_pair

    return hopper_kernel, describe_pair


def _operands(*tensors: Tensor | None) -> tuple[list[Operand], int]:
    """The tensors with their strides, and those strides' alignment."""
    operands = []
    strides: list[int] = []
    for tensor in tensors:
        item, head, _ = (0, 0, 1) if tensor is None else tensor.stride()
        operands.append(tuple.__new__(Operand, (tensor, item, head)))  # Half the usual cost
        strides += item, head
    return operands, alignment(*strides)


class _Problem:
    """The arguments that the passes over one attention share."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, spec: Spec, log_sums: Tensor | None
    ) -> None:
        queries, self.heads, _ = q.shape
        biased = spec.position_bias is not None or spec.time_bias is not None
        self.config = configure(q, v, spec.causal, spec.plain, log_sums is not None, biased)
        self.q, self.k, self.v = unit_step(q), unit_step(k), unit_step(v)
        self.half = q.dtype != torch.float32
        masks = contiguous(spec.offsets, spec.query_offsets, spec.num_targets, spec.spans)
        sizes = (spec.offsets.shape[0] - 1, k.shape[0], queries)
        self.rows = Rows._make((*masks, *sizes, spec.max_attn_len, spec.contextual_len))
        self.tables = bias.prepare(spec, q, k)
        self.sums = bias_grad.NO_SUMS  # Until a backward with a bias makes them
        self.weighing = Weighing(log_sums, None, spec.alpha, spec.scale)
        self.traced, (self.hopper, self.processors) = is_traced(q), chip_of(q)
        self.width = max(self.config.WIDE_QK, self.config.WIDE_V)
        self.long_rows: Tensor | None = None  # `Slots.starts`, once short rows have run apart

    def suits_hopper(self, backward: bool, *others: Tensor) -> bool:
        if not (fits_hopper(self.config, backward) and self.weighing.alpha > 0):
            return False
        return suits_tma(self.q, self.k, self.v, *others)

    def choose(self, run: Callable[[bool, bool], None], backward: bool, *others: Tensor) -> None:
        """Call `run(share, on_hopper)`: whether short rows share tiles, and who takes the rest."""
        rows = self.rows
        if self.traced:
            run(False, False)
            return
        can_share, tables = rows.query_offsets is None, self.tables
        tensors = (self.q, rows.offsets, rows.query_offsets, rows.num_targets, rows.spans)
        dtypes = [None if x is None else x.dtype for x in tensors]
        kind = (self.config, self.weighing.alpha, backward, self.q.get_device(), *dtypes)
        if self.config.BIASED:
            kind += (tables.positions is None, tables.levels is None, self.sums.unit is None)
        if ahead.is_new(kind):
            with ahead.compiling_together(kind):
                run(can_share, self.suits_hopper(backward, *others))
            self.long_rows = None
        mean = SHORT_MEAN * 3 // 8 if self.config.BIASED else SHORT_MEAN
        crowded = rows.batch >= MANY_ROWS and rows.keys < min(mean * rows.batch, 2**28)
        large = backward or rows.queries * self.heads >= LARGE
        run(can_share and crowded, large and self.suits_hopper(backward, *others))

    def share_tiles(self, grad: Tensor | None, *results: Tensor | None) -> None:
        """Run the short rows, and leave them out of all later slots."""
        rows, offsets = self.rows, self.rows.offsets
        notes, sizes = offsets.new_empty(rows.keys, dtype=torch.int32), torch.empty_like(offsets)
        blocks = cdiv(max(rows.keys, rows.batch + 1), _NOTES_BLOCK)
        short.notes_kernel.launch(blocks, (rows, notes, sizes), {"BLOCK": _NOTES_BLOCK})
        self.long_rows = sizes.cumsum_(0)
        operands, align = _operands(self.q, self.k, self.v, grad, *results)
        tiles = short_tiles(grad is not None, self.config, self.half)
        programs = cdiv(rows.keys, tiles.queries) * self.heads
        arguments = (rows, notes, self.tables, self.sums, self.weighing, *operands)
        short.short_kernel.launch(programs, arguments, tiled(self.config, tiles, ALIGN=align))

    def slots(self, task: str, tile: int, only_if: Tensor | None = None) -> Slots:
        """Given `only_if`, they are all idle unless a kernel has marked that."""
        rows = self.rows
        if self.long_rows is not None:
            most = rows.keys + rows.keys // short.LONGEST.value * short.SLACK.value
            starts, limit_at, step, count = self.long_rows, rows.batch, 0, cdiv(most, tile)
        elif task == "dkv" or rows.query_offsets is None:
            starts, limit_at, step, count = rows.offsets, -1, 1, rows.keys // tile + rows.batch
        else:
            starts, limit_at, step = rows.query_offsets, -1, 1
            count = rows.queries // tile + rows.batch
        if only_if is None:
            return Slots(starts, starts, limit_at, step, count)
        return Slots(starts, only_if, 0, step, count)

    def plan(
        self, slots: Slots, config: Config, seen_by: Plan = _NO_PLAN, spoilt: Tensor | None = None
    ) -> Plan:
        """Record the tasks of `config`'s pass."""
        size = HEADER.value + slots.count * RECORD.value
        plan = Plan(self.q.new_empty(size, dtype=torch.int32), slots.count)
        programs = smaller(larger(slots.count, 1), 64 * self.processors)
        constants = plan_settings(config, seen_by is not _NO_PLAN)
        plan_kernel.launch(programs, (self.rows, slots, plan, seen_by, spoilt), constants)
        return plan

    def general(
        self,
        task: str,
        kernel: Launcher,
        groups: tuple[Any, ...],
        only_if: Tensor | None = None,
        rounded: bool = False,
        **others: Tensor,
    ) -> None:
        """Launch one pass. Its `others` follow q, k and v; `groups` come before the weighing."""
        config, tensors = self.config, dict(q=self.q, k=self.k, v=self.v, **others)
        operands, align = _operands(*tensors.values())
        in_loop = ("q", "grad") if task == "dkv" else ("k", "v")
        described = tensors if holds_by_tma(config) else in_loop
        # A forward that Hopper's kernel leaves to this one is too small to repay descriptors.
        small = task == "out" and not config.BIASED and config.ASM and 64 <= self.width <= 128
        tma = self.half and not small and suits_tma(*map(tensors.__getitem__, described))
        held, streamed, programs, striding, constants = general_settings(
            config, task, self.half, self.hopper, align, tma, rounded
        )
        for place, (name, tensor) in enumerate(tensors.items()) if tma else ():
            if name in described:
                columns = config.WIDE_QK if name in ("q", "k", "dq", "dk") else config.WIDE_V
                descriptor = row_descriptor(tensor, streamed if name in in_loop else held, columns)
                operands[place] = Operand(descriptor, operands[place].item, operands[place].head)
        slots = self.slots(task, held, only_if)
        programs *= slots.count
        # Where most or all of the slots may be idle, each program takes several.
        if slots.limit_at >= 0 and striding:
            programs = smaller(programs, (8 if only_if is None else 2) * self.processors)
        arguments = (self.rows, slots, *groups, self.weighing, *operands)
        if task == "out":
            arguments += (Bare(**{name: tensors[name] for name in described}) if tma else _NO_BARE,)
        kernel.launch(programs, arguments, constants)

    def suits_plan(self) -> bool:
        """A package serves large batches too. `torch.compile` traces only small ones."""
        if not (self.traced and torch.compiler.is_exporting()) or self.config.BIASED:
            return False
        return self.half and 64 <= self.width <= 128 and self.hopper

    def by_plan(self, out: Tensor, spoilt: Tensor) -> None:
        operands, align = _operands(self.q, self.k, self.v, out)
        constants = tiled(self.config, PLANNED_TILES, ALIGN=align)
        plan = self.plan(self.slots("out", PLANNED_TILES.queries), constants["C"], spoilt=spoilt)
        arguments = (plan, self.rows, self.tables, self.weighing, *operands, spoilt)
        planned_kernel.launch(plan.count * self.config.HEADS, arguments, constants)

    def plan_hopper(
        self, task: str, seen_by: Plan = _NO_PLAN, spoilt: Tensor | None = None
    ) -> tuple[Plan, HopperSettings]:
        settings = hopper_settings(self.config, task, self.q.dtype, self.weighing.alpha)
        slots = self.slots(task, settings.held)
        return self.plan(slots, settings.constants["C"], seen_by, spoilt), settings

    def on_hopper(
        self,
        planned: tuple[Plan, HopperSettings],
        held: Any,
        streamed: Any,
        results: Any,
        spoilt: Tensor | None = None,
        second_plan: Plan = _NO_PLAN,
        second_results: Any = (None, None),
    ) -> None:
        """`held`, `streamed` and the results come from `describe_pair`."""
        plan, settings = planned
        programs = min(max(plan.count + second_plan.count, 1) * self.heads, self.processors)
        operands = (held, streamed, results, second_results)
        arguments = (plan, second_plan, self.rows, self.weighing, *operands, spoilt)
        _gluon_parts()[0].launch(programs, arguments, settings.constants)

    def backward_on_hopper(self, grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> None:
        pair, width = _gluon_parts()[1], self.width
        queries, keys = pair(width, self.q, grad), pair(width, self.k, self.v)
        for_queries = self.plan_hopper("dq")
        for_keys = key_plan, settings = self.plan_hopper("dkv", seen_by=for_queries[0])
        d_queries, d_keys = pair(width, dq), pair(width, dk, dv)
        if settings.constants["C"].PASSES == 2:
            self.on_hopper(for_queries, queries, keys, d_queries, None, key_plan, d_keys)
            return
        self.on_hopper(for_queries, queries, keys, d_queries)
        if settings.streamed != CONSUMER_LINES:
            queries = pair(width, self.q, grad, settings.streamed)
        self.on_hopper(for_keys, keys, queries, d_keys)


def forward(
    out: Tensor, log_sums: Tensor | None, q: Tensor, k: Tensor, v: Tensor, spec: Spec
) -> None:
    problem = _Problem(q, k, v, spec, log_sums)
    starts = spec.offsets if spec.query_offsets is None else spec.query_offsets

    def run(share: bool, on_hopper: bool) -> None:
        if share:
            problem.share_tiles(None, out, None, None)
        spoilt = None
        if on_hopper:
            spoilt = starts.new_empty(1)
            planned = problem.plan_hopper("out", spoilt=spoilt)
            pair, width = _gluon_parts()[1], problem.width
            queries, keys = pair(width, problem.q), pair(width, problem.k, problem.v)
            problem.on_hopper(planned, queries, keys, pair(width, out), spoilt)
        elif problem.suits_plan():
            spoilt = starts.new_empty(1)
            problem.by_plan(out, spoilt)
        problem.general("out", forward_kernel, (problem.tables,), only_if=spoilt, out=out)

    problem.choose(run, False, out)


def backward(
    grads: tuple[Tensor, ...],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spec: Spec,
    softmax: Softmax | None,
) -> None:
    (dq, dk, dv, position, time), grad = grads, unit_step(grad)
    problem = _Problem(q, k, v, spec, None if softmax is None else softmax.log_sums.contiguous())
    config, tables = problem.config, problem.tables
    if softmax is not None:
        means, (operands, align) = (
            torch.empty_like(problem.weighing.log_sums),
            _operands(grad, unit_step(softmax.out)),
        )
        height = max(4096 // config.WIDE_V, 16)
        settings = for_kernel(config, QUERIES=height, ALIGN=align)
        means_kernel(cdiv(len(q), height) * config.HEADS, means, *operands, len(q), C=settings)
        problem.weighing = problem.weighing._replace(means=means)
    if config.BIASED:
        problem.sums = bias_grad.new_sums(tables, grad, v)
    sums, rounded = problem.sums, problem.sums.unit is None

    def run(share: bool, on_hopper: bool) -> None:
        if share:
            problem.share_tiles(grad, dq, dk, dv)
        if on_hopper:
            problem.backward_on_hopper(grad, dq, dk, dv)
            return
        seen_by = _NO_PLAN
        if not config.PLAIN:
            seen_by = problem.plan(
                problem.slots("dq", _PLANNED),
                for_kernel(config, QUERIES=_PLANNED, KEYS=_PLANNED, PASS="dq"),
            )
        # Nothing may come between these two, as the second need not wait for the first.
        problem.general("dkv", key_kernel, (seen_by, tables), grad=grad, dk=dk, dv=dv)
        problem.general("dq", query_kernel, (tables, sums), rounded=rounded, grad=grad, dq=dq)
        if config.BIASED:
            bias_grad.fold(sums, position, time, 0.5 * spec.scale)

    problem.choose(run, True, grad, dq, dk, dv)
