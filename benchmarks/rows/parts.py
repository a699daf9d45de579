"""The open block beside the fused layer, the exact loss, and retrieval."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from jagged import ops
from jagged.modules import HSTUBlock

from ..workloads import DEVICE, Bench, Row, lengths, random, rows, size
from .layer import _flops, make_layer

WIDTH, CHUNK = 128, 512


def block_step(workload: str) -> Bench:
    """Forward and backward, with the layer's weights and its dropout mask."""
    counts = lengths(workload)
    x, layer = rows(counts, 512, grad=True), make_layer(512, int(counts.max()))
    block, grad = HSTUBlock.from_layer(layer), random(*x.values.shape)

    def step(module: torch.nn.Module) -> tuple[Tensor, ...]:
        out = module(x).values
        return out, torch.autograd.grad(out, (x.values, *module.parameters()), grad)[0]

    def seeded(module: torch.nn.Module) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        return step(module)

    matmuls, attention = _flops(layer, len(grad), int((counts**2).sum()) // 2)
    flops, checked = int(3 * matmuls + 3.5 * attention), partial(seeded, block)
    return Bench(partial(step, block), partial(seeded, layer), 4 * size(grad), flops, {}, checked)


def exact_loss(positions: int, items: int) -> Bench:
    queries, table = ((random(n, WIDTH) / 3).requires_grad_() for n in (positions, items))
    positives = torch.randint(items, (positions,), device=DEVICE)

    def ours() -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            ops.softmax_loss(queries, table, positives).sum(), (queries, table)
        )

    def in_chunks() -> tuple[Tensor, ...]:
        for_queries, for_table = [], torch.zeros_like(table, dtype=torch.float32)
        for some, labels in zip(queries.split(CHUNK), positives.split(CHUNK), strict=True):
            loss = cross_entropy(some @ table.t(), labels, reduction="sum")
            found = torch.autograd.grad(loss, (some, table))
            for_queries.append(found[0])
            for_table += found[1]
        return torch.cat(for_queries), for_table.to(table.dtype)

    flops = 6 * positions * items * WIDTH
    return Bench(ours, in_chunks, 2 * size(queries, table), flops, {"torch": lambda: in_chunks})


def shared_negatives(positions: int, samples: int, items: int) -> Bench:
    queries, table = ((random(n, WIDTH) / 3).requires_grad_() for n in (positions, items))
    positives, negatives = (torch.randint(items, (n,), device=DEVICE) for n in (positions, samples))

    def ours() -> tuple[Tensor, ...]:
        losses = ops.sampled_softmax_loss(queries, table, positives, negatives)
        return torch.autograd.grad(losses.sum(), (queries, table))

    def plain() -> tuple[Tensor, ...]:
        own = (queries * table.index_select(0, positives)).sum(1)
        others = queries @ table.index_select(0, negatives).t()
        others = others.masked_fill(positives[:, None] == negatives, -torch.inf).float()
        losses = torch.logaddexp(others.logsumexp(1), own.float()) - own
        return torch.autograd.grad(losses.sum(), (queries, table))

    flops = 6 * positions * samples * WIDTH
    return Bench(ours, plain, 2 * size(queries) + size(table), flops, {"torch": lambda: plain})


def retrieval(batch: int, items: int) -> Bench:
    queries, table = random(batch, WIDTH), random(items, WIDTH)
    return Bench(
        lambda: ops.top_items(queries, table, 10)[0],
        lambda: (queries.float() @ table.float().t()).topk(10).values,
        size(queries, table),
        2 * batch * items * WIDTH,
        {"torch": lambda: lambda: (queries @ table.t()).topk(10).values},
    )


ROWS = [
    Row("block long", partial(block_step, "long"), 1.15, times_of="layer long"),
    Row("block uniform", partial(block_step, "uniform"), 1.15, times_of="layer uniform"),
    Row(
        "softmax loss with backward 1M items",
        partial(exact_loss, 16_384, 10**6),
        1.3,
        memory=2155,  # 2 GB, and the gradients
        times_of="torch",
    ),
    Row("shared negatives with backward", partial(shared_negatives, 16_384, 8192, 10**6)),
    Row("top 10 of 1M items", partial(retrieval, 1024, 10**6), suite="unusual"),
    Row("softmax loss with backward cpu", partial(exact_loss, 2_000, 10_000), suite="cpu"),
]
