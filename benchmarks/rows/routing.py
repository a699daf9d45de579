"""Routing tokens to experts and back."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from jagged import Kernel, ops, route

from ..workloads import DEVICE, SEED, Bench, Call, Row, backward, random, size

EXPERTS, TOP_K, BLOCK = 64, 4, 128


def choices(tokens: int) -> Tensor:
    scores = torch.rand(tokens, EXPERTS, generator=torch.Generator().manual_seed(SEED))
    return scores.topk(TOP_K).indices.to(DEVICE)


def layout(tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`indices`, `bin_ids`, `bins` and `padded_bins`."""
    bin_ids, indices = choices(tokens).flatten().sort(stable=True)
    counts = torch.bincount(bin_ids, minlength=EXPERTS)
    padded = (counts + BLOCK - 1) // BLOCK * BLOCK
    return indices.int(), bin_ids.int(), counts.cumsum(0).int(), padded.cumsum(0).int()


def megablocks() -> ModuleType:
    from megablocks.backend import kernels

    return kernels


def gather(tokens: int, width: int) -> Bench:
    x, plan = random(tokens, width), layout(tokens)
    ours = functools.partial(ops.padded_gather, x, *plan, TOP_K, total=int(plan[3][-1]))

    def peer() -> Call:
        return functools.partial(megablocks().padded_gather, x, *plan[:2], None, *plan[2:], TOP_K)

    return Bench(ours, lambda: ours(Kernel.PYTORCH), size(x, ours()), peers={"megablocks": peer})


def scatter_arguments(
    tokens: int, width: int, grad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int]:
    plan = layout(tokens)
    x, weights = random(int(plan[3][-1]), width, grad=grad), random(tokens * TOP_K, grad=grad)
    return x, *plan[:2], weights, *plan[2:], TOP_K


def scatter(tokens: int, width: int) -> Bench:
    arguments = scatter_arguments(tokens, width, False)
    ours = functools.partial(ops.padded_scatter, *arguments)
    return Bench(
        ours,
        lambda: ours(Kernel.PYTORCH),
        size(ours()) * (1 + TOP_K),
        peers={"megablocks": lambda: functools.partial(megablocks().padded_scatter, *arguments)},
    )


def scatter_backward(tokens: int, width: int) -> Bench:
    arguments, grad = scatter_arguments(tokens, width, True), random(tokens, width)
    x, indices, bin_ids, weights, *rest = arguments

    def gradients(kernel: Kernel) -> Call:
        return backward(ops.padded_scatter(*arguments, kernel), [x, weights], grad)

    def peer() -> Call:
        kernels = megablocks()
        return lambda: (
            kernels.padded_gather(grad, indices, bin_ids, weights, *rest),
            kernels.padded_scatter_wgrad(x, grad, indices, bin_ids, *rest),
        )

    return Bench(
        gradients(Kernel.AUTO),
        lambda: gradients(Kernel.PYTORCH)(),
        size(grad) * (1 + TOP_K) + size(x),
        peers={"megablocks": peer},
    )


def routed(tokens: int, width: int) -> Bench:
    x, experts = random(tokens, width), choices(tokens)

    def ours(kernel: Kernel = Kernel.AUTO) -> Tensor:
        return route(x, experts, EXPERTS, kernel=kernel)[0].values

    def plain() -> Tensor:
        return x.index_select(0, experts.flatten().argsort(stable=True) // TOP_K)

    return Bench(ours, plain, size(x, ours()), peers={"torch": lambda: plain})


ROWS = [
    Row("padded_gather", lambda: gather(16384, 2048), 145),
    Row("padded_scatter", lambda: scatter(16384, 2048), 145),
    Row("padded_scatter backward", lambda: scatter_backward(16384, 2048), 260),
    Row("route", lambda: routed(16384, 2048), suite="unusual"),
    Row("route small", lambda: routed(4096, 256), suite="cpu"),
]
