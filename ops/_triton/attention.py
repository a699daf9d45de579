"""HSTU attention on Triton: tile sizes and launches."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import BUCKET_WIDTH, TIME_BUCKETS, Spec
from .._backend import interpreting
from .attention_kernels import key_kernel, query_kernel, table_kernel
from .launch import Launcher, alignment, dot_precision, is_hopper, power_of_two, processors
from .tiles import descriptors, unit_step

MAX_HEAD_SIZE = 256
_SHARED_COPIES = 32


class _Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    held: tuple[int, ...] = ()  # Which operands stay in registers, counting from q


def _tiles(task: str, like: Tensor, width: int, biased: bool) -> _Tiles:
    """Tile sizes for a pass ("out", "dq", "dkv" or "tables") over heads of up to `width`."""
    if like.dtype == torch.float32:
        size = 32 if width <= 128 else 16
        return _Tiles(size, size, 4, 2 if width <= 64 else 1)
    if not is_hopper(like):
        return _Tiles(64, 64, 4, 2) if width <= 64 else _Tiles(32, 32, 4, 2 if width <= 128 else 1)
    if width > 128:
        return _Tiles(64, 64, 8, 1, True)
    return _Tiles(64, 64, 4, 2, True)


@functools.cache
def _bucket_edges(device: torch.device) -> Tensor:
    edges = [math.ceil(math.exp(BUCKET_WIDTH * bucket)) for bucket in range(1, TIME_BUCKETS)]
    # A blocking copy would sync.
    return torch.tensor(edges, device="cpu").to(device, non_blocking=True)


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
        tables = [None if table is None else table.float() for table in spec[3:5]]
        self.tensors = [
            *(None if x is None else x.contiguous() for x in (*spec[:3], *tables, *spec[5:7])),
            None if fast or spec.time_bias is None else _bucket_edges(q.device),
        ]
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

    def tiles(self, task: str) -> _Tiles:
        return _tiles(task, self.q, max(self.widths.values()), self.biased)

    def launch(
        self,
        kernel: Launcher,
        programs: int,
        tiles: _Tiles,
        by_query: tuple[Tensor, ...],
        by_key: tuple[Tensor, ...] = (),
        pointers: tuple[Any, ...] = (),
        scalars: tuple[int, ...] = (),
    ) -> None:
        """Run `kernel` on q, k, v, the tensors tiled like q and like k, and further arguments."""
        heights = [(self.q, tiles.queries), (self.k, tiles.keys), (self.v, tiles.keys)]
        heights += [(x, tiles.queries) for x in by_query] + [(x, tiles.keys) for x in by_key]
        operands, tma = descriptors(
            *(
                (x, height, self.widths[x.shape[2]], place in tiles.held)
                for place, (x, height) in enumerate(heights)
            ),
            wanted=tiles.tma,
        )
        strides = [stride for x, _ in heights for stride in x.stride()[:2]]
        kernel(
            programs,
            *(*self.tensors, *operands, *pointers, *self.scalars, *strides, *scalars),
            QUERIES=tiles.queries,
            KEYS=tiles.keys,
            ALIGN=alignment(*strides),
            TMA=tma,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **self.constants,
        )

    def slots(self, values: Tensor, height: int) -> int:
        return values.shape[0] // height + self.batch


def forward(out: Tensor, q: Tensor, k: Tensor, v: Tensor, spec: Spec) -> None:
    problem = _Problem(q, k, v, spec)
    tiles = problem.tiles("out")
    programs = problem.slots(q, tiles.queries) * problem.heads
    problem.launch(query_kernel, programs, tiles, (out,), pointers=(None,), scalars=(0, 0))


def backward(
    grads: tuple[Tensor, ...], grad: Tensor, q: Tensor, k: Tensor, v: Tensor, spec: Spec
) -> None:
    dq, dk, dv, position, time = grads
    problem, grad = _Problem(q, k, v, spec), unit_step(grad)
    tiles = problem.tiles("dkv")
    programs = problem.slots(k, tiles.keys) * problem.heads
    problem.launch(key_kernel, programs, tiles, (grad,), (dk, dv))
    tiles = problem.tiles("dq")
    programs = problem.slots(q, tiles.queries) * problem.heads
    problem.launch(query_kernel, programs, tiles, (dq, grad))
    if not problem.biased:
        return
    tiles = problem.tiles("tables")
    programs, copies = problem.slots(q, tiles.queries), _SHARED_COPIES
    if torch.are_deterministic_algorithms_enabled():
        # With a copy of the tables for each program, every entry's additions have one order.
        programs = copies = min(programs, 4 * processors(q))
    span = 2 * problem.reach + 1
    sums = q.new_zeros((copies, span + TIME_BUCKETS), dtype=torch.float32)
    problem.launch(table_kernel, programs, tiles, (grad,), pointers=(sums,), scalars=sums.shape)
    total = sums.sum(0)
    position.copy_(total[: position.shape[0]])
    time.copy_(total[span : span + time.shape[0]])
