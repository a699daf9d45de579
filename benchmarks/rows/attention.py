"""Causal attention with 4 heads: HSTU's, plain or with a bias or a mask, and softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagged
from jagged import Kernel, ops

from .. import peers
from ..workloads import DEVICE, DTYPE, Bench, Call, Row, backward, lengths, random, rows, size

HEADS, WINDOW = 4, 256
# The matrix work of each choice of passes, in forwards, and how many tensors it reads or writes
_WORK = {"forward": (1, 4), "backward": (2.5, 7), "both": (3.5, 11)}


def _bias(total: int, longest: int, trains: bool) -> dict[str, Tensor]:
    """Events come an hour apart on average, and the position table covers the longest row."""
    gaps = torch.empty(total + 1, device=DEVICE).exponential_(1 / 3600)
    times = 1_500_000_000 + gaps.long().cumsum(0)
    return {
        "position_bias": random(2 * longest - 1, dtype=torch.float32, grad=trains),
        "time_bias": random(129, dtype=torch.float32, grad=trains),
        "timestamps": times[:-1].clone(),
        "query_times": times[1:].clone(),
    }


def _peers(
    kind: str, passes: str, width: int, dtype: torch.dtype
) -> dict[str, Callable[..., Call]]:
    if kind == "softmax":
        return {"torch FlashAttention": peers.flash_attention}
    if kind == "window":
        return {"gr": partial(peers.gr_triton, window=WINDOW)}
    if kind != "plain" or passes == "both":
        return {}
    found: dict[str, Callable[..., Call]] = {}
    if dtype == torch.bfloat16 and width in (64, 128, 256):
        found = {"nvidia CUTLASS": peers.nvidia_cutlass, "meta CUTLASS": peers.meta_cutlass}
    return {**found, "gr": peers.gr_triton}


def attention(
    workload: str, width: int, passes: str, kind: str = "plain", dtype: torch.dtype = DTYPE
) -> Bench:
    """`passes` is a key of `_WORK`, and `kind` "plain", "bias", "spans", "window" or "softmax"."""
    counts, trains = lengths(workload), passes != "forward"
    jt, longest = rows(counts, HEADS, width, dtype=dtype, grad=trains), int(counts.max())
    q, alpha = jt.values, width**-0.5
    k, v = (random(*q.shape, dtype=dtype, grad=trains) for _ in range(2))
    grad = random(*q.shape, dtype=dtype) if trains else q
    inputs, pairs = [q, k, v], counts**2 / 2
    options: dict[str, Any] = {"alpha": alpha, "scale": 1 / longest}
    if kind == "bias":
        options.update(_bias(len(q), longest, trains))
        inputs += [options["position_bias"], options["time_bias"]]
    elif kind == "spans":
        options.update(spans=jagged.masks.hstu(jt))
    elif kind == "window":
        options.update(max_attn_len=WINDOW)
        pairs -= np.maximum(counts - WINDOW, 0) ** 2 / 2
    keys, values = jt.with_values(k), jt.with_values(v)

    def ours(kernel: Kernel = Kernel.AUTO) -> Tensor:
        if kind == "softmax":
            return jagged.attention(jt, keys, values, causal=True, kernel=kernel).values
        return ops.hstu_attention(q, k, v, jt.offsets, **options, kernel=kernel)

    def timed(forward: Call) -> Call:
        if passes == "both":
            return lambda: torch.autograd.grad(forward(), inputs, grad)
        return backward(forward(), inputs, grad) if trains else forward

    def peer(make: Callable[..., Call]) -> Call:
        return timed(make(q, k, v, jt.offsets, longest, alpha))

    forwards, tensors = _WORK[passes]
    return Bench(
        timed(ours),
        lambda: timed(partial(ours, Kernel.PYTORCH))(),
        tensors * size(q),
        int(forwards * 4 * HEADS * width * pairs.sum()),
        {name: partial(peer, make) for name, make in _peers(kind, passes, width, dtype).items()},
    )


def _row(
    kind: str, passes: str, workload: str, width: int, target: float | None = None, **rest: Any
) -> Row:
    start = "softmax attention" if kind == "softmax" else "attention"
    label = {"forward": "", "backward": " backward", "both": " both passes"}[passes]
    end = {"bias": " with bias", "spans": " with spans", "window": f" window {WINDOW}"}
    name = f"{start}{label} {workload} d{width}{end.get(kind, '')}"
    return Row(name, partial(attention, workload, width, passes, kind), target, **rest)


_PASSES = ("forward", "backward")
# For a workload and a head size, the targets of those two passes
_TARGETS = {
    "plain": {
        ("long", 64): (830, 2550),
        ("uniform", 64): (610, 1650),
        ("skewed", 64): (195, 530),
        ("equal", 64): (540, 1620),
        ("short", 64): (520, 1200),
        ("long", 128): (1500, 4600),
        ("uniform", 128): (1030, 3200),
        ("skewed", 128): (345, 1000),
        ("equal", 128): (925, 3050),
        ("short", 128): (1000, 2400),
    },
    "softmax": {
        ("long", 64): (1200, 3600),
        ("uniform", 64): (900, 2400),
        ("skewed", 64): (300, 800),
        ("short", 64): (650, 1600),
        ("long", 128): (1950, 6300),
        ("skewed", 128): (480, 1450),
    },
}
ROWS = [
    *(
        _row(kind, passes, *shape, both[n])
        for kind, targets in _TARGETS.items()
        for n, passes in enumerate(_PASSES)
        for shape, both in targets.items()
    ),
    *(
        _row(kind, passes, "long", width, share, times_of=_row("plain", passes, "long", width).name)
        for kind, share in (("spans", 1.15), ("window", 0.25))
        for passes in _PASSES
        for width in (64, 128)
    ),
    *(
        _row(kind, "both", workload, width)
        for width in (64, 128)
        for workload in ("long", "uniform", "skewed")
        for kind in ("plain", "bias")
    ),
    *(
        Row(
            _row("plain", passes, workload, width).name + " float32" * (dtype == torch.float32),
            partial(attention, workload, width, passes, dtype=dtype),
            suite="unusual",
        )
        for workload, width, dtype, count in (
            ("uniform", 50, torch.bfloat16, 2),
            ("uniform", 256, torch.bfloat16, 2),
            ("movielens", 64, torch.bfloat16, 1),
            ("tenfold", 64, torch.bfloat16, 1),
            ("tiny", 64, torch.bfloat16, 1),
            ("skewed", 64, torch.float32, 2),
            ("skewed", 128, torch.float32, 1),
        )
        for passes in _PASSES[:count]
    ),
]
