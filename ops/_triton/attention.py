"""HSTU attention on Triton: tile sizes and launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import Spec
from .._backend import interpreting
from . import attention_bias as bias
from .attention_bias_grad import Sums
from .attention_kernels import key_kernel, query_kernel
from .launch import Launcher, alignment, dot_precision, is_hopper, power_of_two
from .tiles import describe, descriptors, unit_step

MAX_HEAD_SIZE = 256


class _Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By pass, head size and bias. Triton waits for each product before it goes on, so these are small
# enough for several programs to share a multiprocessor and fill each other's waits.
_HOPPER = {
    ("out", 64, False): _Tiles(64, 64, 4, 3),
    ("dq", 64, False): _Tiles(64, 64, 4, 2),
    ("dkv", 64, False): _Tiles(32, 64, 4, 3),
    ("out", 128, False): _Tiles(128, 64, 4, 2),
    ("dq", 128, False): _Tiles(64, 64, 4, 2),
    ("dkv", 128, False): _Tiles(32, 64, 4, 3),
    ("out", 64, True): _Tiles(64, 32, 4, 3),
    ("dq", 64, True): _Tiles(64, 32, 4, 3),
    ("dkv", 64, True): _Tiles(32, 64, 4, 3),
    ("out", 128, True): _Tiles(64, 64, 4, 2),
    ("dq", 128, True): _Tiles(64, 32, 4, 3),
    ("dkv", 128, True): _Tiles(32, 64, 4, 3),
}


def _tiles(task: str, like: Tensor, width: int, biased: bool) -> _Tiles:
    if like.dtype == torch.float32:
        size = 32 if width <= 128 else 16
        return _Tiles(size, size, 4, 2 if width <= 64 else 1)
    if not is_hopper(like):
        return _Tiles(64, 64, 4, 2) if width <= 64 else _Tiles(32, 32, 4, 2 if width <= 128 else 1)
    if width > 128:
        return (
            _Tiles(64, 64, 8, 2)
            if task == "dkv"
            else (_Tiles(64, 32, 4, 3) if biased else _Tiles(128, 32, 8, 3))
        )
    return _HOPPER[task, max(width, 64), biased]


class _Problem:
    """The arguments that the passes over one attention share."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, spec: Spec) -> None:
        (queries, self.heads, dqk), dv = q.shape, v.shape[2]
        if max(dqk, dv) > MAX_HEAD_SIZE:
            raise ValueError(
                f"Triton's attention takes head sizes up to {MAX_HEAD_SIZE}, got {max(dqk, dv)}; "
                "use more heads, or kernel=Kernel.PYTORCH"
            )
        self.q, self.k, self.v = unit_step(q), unit_step(k), unit_step(v)
        self.batch = spec.offsets.shape[0] - 1
        self.reach = 0 if spec.position_bias is None else spec.position_bias.shape[0] // 2
        self.biased = spec.position_bias is not None or spec.time_bias is not None
        fast = q.dtype != torch.float32 and not interpreting()
        self.rows = [None if x is None else x.contiguous() for x in spec[:3]]
        self.tables = bias.prepare(spec, self.reach, q, k)
        masks = (spec.max_attn_len, spec.contextual_len)
        self.scalars = (self.batch, k.shape[0], queries, *masks, self.reach, spec.alpha, spec.scale)
        self.widths = {size: max(power_of_two(size), 16) for size in (dqk, dv)}
        self.constants = {
            "HEADS": self.heads,
            "DQK": dqk,
            "DV": dv,
            "WIDE_QK": self.widths[dqk],
            "WIDE_V": self.widths[dv],
            "CAUSAL": spec.causal,
            "PLAIN": spec.causal and spec.num_targets is None and not any(masks),
            "FAST": fast,
            "PRECISION": dot_precision(q.dtype),
        }

    def run(self, task: str, *tensors: Tensor, sums: Sums | None = None) -> None:
        """Run the pass "out" on (out), "dq" on (dq, grad), or "dkv" on (grad, dk, dv)."""
        tiles = _tiles(task, self.q, max(self.widths.values()), self.biased)
        down, across = tiles[:2]
        tensors = (self.q, self.k, self.v, *tensors)
        heights = (down, across, across, down, *(across if task == "dkv" else down,) * 2)
        operands, tma = descriptors(
            *((x, heights[place], self.widths[x.shape[2]]) for place, x in enumerate(tensors)),
            wanted=self.q.dtype != torch.float32,
        )
        strides = [stride for x in tensors for stride in x.stride()[:2]]
        kernel: Launcher = query_kernel
        tiled, block, extra = self.q, [down, across], []
        if task == "dkv":
            kernel, tiled, block = key_kernel, self.k, [across, down]
        elif sums is not None:
            # The interpreter lacks TMA's atomic addition.
            operands += sums.arguments(block if tma and not interpreting() else None)
            extra = [sums.copies]
        else:
            absent = 5 - len(tensors)
            operands, extra = operands + [None] * (absent + 3), [0, 0] * absent + [1]
        strips: Any = self.tables.strips
        if tma and strips is not None:
            strips = describe(strips, block)
        kernel(
            (tiled.shape[0] // block[0] + self.batch) * self.heads,
            *(*self.rows, strips, *self.tables[1:], *operands, *self.scalars, *strides, *extra),
            QUERIES=down,
            KEYS=across,
            ALIGN=alignment(*strides),
            TMA=tma,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **self.constants,
        )


def forward(out: Tensor, q: Tensor, k: Tensor, v: Tensor, spec: Spec) -> None:
    _Problem(q, k, v, spec).run("out", out)


def backward(
    grads: tuple[Tensor, ...], grad: Tensor, q: Tensor, k: Tensor, v: Tensor, spec: Spec
) -> None:
    dq, dk, dv, position, time = grads
    problem, grad = _Problem(q, k, v, spec), unit_step(grad)
    problem.run("dkv", grad, dk, dv)
    sums = Sums(problem.tables, grad, v) if problem.biased else None
    problem.run("dq", dq, grad, sums=sums)
    if sums is not None:
        sums.fold(position, time, 0.5 * spec.scale)
