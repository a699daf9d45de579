"""Causal HSTU attention with 4 heads."""

from functools import partial
from typing import Any

import torch

from jagged import Kernel, ops

from ..workloads import DEVICE, DTYPE, Bench, Call, Row, backward, lengths, random, rows, size

HEADS = 4


def attention(
    workload: str, width: int, passes: str, biased: bool = False, dtype: torch.dtype = DTYPE
) -> Bench:
    """`passes` is "forward", "backward" or "both"."""
    counts, trains = lengths(workload), passes != "forward"
    jt, longest = rows(counts, HEADS, width, dtype=dtype, grad=trains), int(counts.max())
    inputs = [jt.values, *(random(*jt.values.shape, dtype=dtype, grad=trains) for _ in range(2))]
    grad = random(*jt.values.shape, dtype=dtype)
    options: dict[str, Any] = {"alpha": width**-0.5, "scale": 1 / longest}
    if biased:
        # Events come an hour apart on average, and the position table covers the longest row.
        gaps = torch.empty(len(grad) + 1, device=DEVICE).exponential_(1 / 3600)
        times = 1_500_000_000 + gaps.long().cumsum(0)
        inputs += [random(n, dtype=torch.float32, grad=trains) for n in (2 * longest - 1, 129)]
        options.update(position_bias=inputs[3], time_bias=inputs[4])
        options.update(timestamps=times[:-1].clone(), query_times=times[1:].clone())

    def timed(forward: Call) -> Call:
        if passes == "both":
            return lambda: torch.autograd.grad(forward(), inputs, grad)
        return backward(forward(), inputs, grad) if trains else forward

    def gr() -> Call:
        from generative_recommenders.ops.triton.triton_hstu_attention import triton_hstu_mha

        arguments = (longest, options["alpha"], *inputs, jt.offsets)
        return timed(partial(triton_hstu_mha, *arguments, sort_by_length=True))

    q, k, v = inputs[:3]
    ours = partial(ops.hstu_attention, q, k, v, jt.offsets, **options)
    forwards, tensors = {"forward": (1, 4), "backward": (2.5, 7), "both": (3.5, 11)}[passes]
    return Bench(
        timed(ours),
        lambda: timed(partial(ours, kernel=Kernel.PYTORCH))(),
        tensors * size(grad),
        int(forwards * 2 * HEADS * width * (counts**2).sum()),
        {} if biased or passes == "both" else {"gr": gr},
    )


_PASSES = (("", "forward"), ("backward ", "backward"))
_TARGETS = {
    ("long", 64): (950, 3100),
    ("uniform", 64): (700, 2200),
    ("skewed", 64): (240, 800),
    ("long", 128): (1700, 5500),
    ("uniform", 128): (1250, 3900),
    ("skewed", 128): (480, 1400),
}
ROWS = [
    *(
        Row(
            f"attention {label}{workload} d{width}",
            partial(attention, workload, width, passes),
            both[n],
        )
        for n, (label, passes) in enumerate(_PASSES)
        for (workload, width), both in _TARGETS.items()
    ),
    *(
        Row(
            f"attention both passes {workload} d{width}{' with bias' * biased}",
            partial(attention, workload, width, "both", biased),
        )
        for workload, width in _TARGETS
        for biased in (False, True)
    ),
    *(
        Row(
            f"attention {label}{workload} d{width}{' float32' * (dtype == torch.float32)}",
            partial(attention, workload, width, passes, dtype=dtype),
            suite="cliffs",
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
        for label, passes in _PASSES[:count]
    ),
]
