"""What attention's kernels are given: groups of arguments, and their compile-time settings."""

import dataclasses
import functools
from typing import Any, NamedTuple

import triton.language as tl

from ..._core.backend import interpreting


class Rows(NamedTuple):
    """The batch and its mask, as `Spec` describes them."""

    offsets: tl.tensor
    query_offsets: tl.tensor
    num_targets: tl.tensor
    spans: tl.tensor
    batch: tl.int64
    keys: tl.int64
    queries: tl.int64
    window: tl.int64
    context: tl.int64


class Slots(NamedTuple):
    """The numbering of the rows' tiles: row b's first is `starts[b] // tile + b * step`.

    `starts` are the offsets, or where short rows run apart, offsets that leave those out. There are
    `count` slots, some of them spare; unless `limit_at` is negative, no more than
    `limit[limit_at] // tile`.
    """

    starts: tl.tensor
    limit: tl.tensor
    limit_at: tl.int64
    step: tl.int64
    count: tl.int64


class Plan(NamedTuple):
    """A header, and then a record of the `Task` in each of `count` slots."""

    records: tl.tensor
    count: tl.int64


class Operand(NamedTuple):
    """A `[total, heads, width]` tensor or its TMA descriptor, and its first two strides."""

    data: tl.tensor
    item: tl.int64
    head: tl.int64


class Bare(NamedTuple):
    """The tensors behind a forward's descriptors. Each is None where its `Operand` is a tensor."""

    q: tl.tensor = None
    k: tl.tensor = None
    v: tl.tensor = None
    out: tl.tensor = None


class Weighing(NamedTuple):
    """How products become weights. A softmax has two numbers for each query, `[heads, queries]`."""

    log_sums: tl.tensor  # The log2 of the sum that it divides by
    means: tl.tensor  # The gradient times the result, summed: the mean pull on its weights
    alpha: tl.float32
    scale: tl.float32


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """A kernel's compile-time settings, which it calls `C`. Equal ones are one object."""

    HEADS: int
    DQK: int
    DV: int
    WIDE_QK: int  # The two head sizes, as the powers of two that hold them
    WIDE_V: int
    CAUSAL: bool
    PLAIN: bool  # `CAUSAL` alone describes the mask.
    SOFTMAX: bool
    BIASED: bool
    PRECISION: str
    FAST: bool  # The approximate tanh will do.
    ASM: bool  # The compiler is one whose layouts and habits are known.
    QUERIES: int = 0  # The sides of a tile
    KEYS: int = 0
    PLANNED: int = 0  # Queries in a tile of the plan from which key tiles learn who sees them
    ALIGN: int = 1
    TMA: bool = False  # For the tiles that a loop streams
    HELD_TMA: bool = False  # For those that it holds and writes
    GROUP: int = 1  # Heads that share a program
    STRIDING: bool = False  # A program may take several tasks, which costs it registers.
    OVERLAPPING: bool = False  # The dq pass starts while dkv's last programs run.
    BY_WARP: bool = False  # The time table's gradient is summed by `warp_sums`.
    HOPPER: bool = False  # The chip
    PASS: str = ""  # The rest is for Hopper's own kernel.
    PASSES: int = 1  # In one launch
    CONSUMERS: int = 0
    RING: int = 0
    DEPTH: int = 0
    PRESCALED: bool = False  # The logits' factor goes into the held tile, where that is exact.


@functools.cache
def for_kernel(config: Config, **changes: Any) -> Config:
    """`config` with these changes, in the form that a kernel reads."""
    fields = vars(config) | changes
    return Config(**(fields if interpreting() else {n: tl.constexpr(x) for n, x in fields.items()}))
