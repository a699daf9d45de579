"""Split-Sinkhorn, beside Liger's kernels and the formula in plain torch."""

import functools

import torch
from torch import Tensor

from jagged.ops import hc_split_sinkhorn

from ..workloads import Bench, Call, Peer, Row, on_one_thread, random, size

ROUNDS, EPS = 20, 1e-6


def formula(mixes: Tensor, scale: Tensor, base: Tensor, n: int) -> tuple[Tensor, ...]:
    sizes = [n, n, n * n]
    parts = zip(mixes.split(sizes, -1), scale, base.split(sizes), strict=True)
    pre, post, comb = (x * factor + shift for x, factor, shift in parts)
    comb = comb.unflatten(-1, (n, n)).softmax(-1) + EPS
    for step in range(2 * ROUNDS - 1):
        comb = comb / (comb.sum(step % 2 - 2, keepdim=True) + EPS)
    return pre.sigmoid() + EPS, 2 * post.sigmoid(), comb


def liger(inputs: list[Tensor], grad_comb: Tensor | None, expected: Call) -> Call:
    """Its kernels alone: the backward leaves out the gates and the parameters' sums."""
    from liger_kernel.ops import mhc

    mixes, scale, base = (x.detach() for x in inputs)
    scales = [factor.clone() for factor in scale]
    settings = {"tmax": ROUNDS, "sinkhorn_eps": EPS}
    forward = functools.partial(
        mhc.mhc_split_sinkhorn_fwd, mixes, base, *scales, pre_eps=EPS, post_mult=2.0, **settings
    )
    if grad_comb is None:
        return forward

    def both() -> Tensor:
        history = forward(return_hist=True)[3]
        return mhc.mhc_sinkhorn_bwd(mixes, base, scales[2], grad_comb, hist=history, **settings)

    # It gives the gradient of the scaled logits, which are the last columns of `mixes`.
    columns = grad_comb[0].numel()
    return Peer(both, lambda: both().flatten(1) * scales[2], lambda: expected()[0][:, -columns:])


def sinkhorn(tokens: int, n: int, train: bool) -> Bench:
    width = n * (n + 2)
    shapes = ((tokens, width), (3,), (width,))
    inputs = [random(*shape, dtype=torch.float32, grad=train) for shape in shapes]
    mixes, scale, base = inputs
    grads = [random(tokens, *shape, dtype=torch.float32) for shape in ((n,), (n,), (n, n))]

    def step(function: Call) -> Call:
        return (lambda: torch.autograd.grad(function(), inputs, grads)) if train else function

    plain = step(lambda: formula(mixes, scale, base, n))
    peers = {"torch": lambda: plain}
    if n & (n - 1) == 0 and mixes.is_cuda:
        peers["liger"] = lambda: liger(inputs, grads[2] if train else None, plain)
    ours = step(lambda: hc_split_sinkhorn(mixes, scale, base, n, ROUNDS, EPS))
    return Bench(ours, plain, size(mixes) * (5 if train else 2), peers=peers)


ROWS = [
    Row("sinkhorn", lambda: sinkhorn(262_144, 4, False), 50),
    Row("sinkhorn with backward", lambda: sinkhorn(262_144, 4, True), 180),
    Row("sinkhorn with backward, one thread", lambda: on_one_thread(sinkhorn(262_144, 4, True))),
    *(
        Row(
            f"sinkhorn with backward n{n}",
            functools.partial(sinkhorn, 262_144, n, True),
            suite="unusual",
        )
        for n in (3, 8)
    ),
    Row("cpu sinkhorn with backward", lambda: sinkhorn(16_384, 4, True), suite="cpu"),
]
