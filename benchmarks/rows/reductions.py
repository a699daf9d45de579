"""Row maths and the grouped lookups."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from jagged import Kernel, ops

from ..workloads import DEVICE, SEED, Bench, Call, Peer, Row, backward, lengths, random, rows, size


def reduction(name: str, workload: str, width: int) -> Bench:
    jt = rows(lengths(workload), width)
    method = getattr(jt, name)

    def reduced(values: Tensor = jt.values) -> Tensor:
        return torch.segment_reduce(values, name, offsets=jt.offsets, unsafe=True)

    peers: dict[str, Callable[[], Call]] = {"torch segment_reduce": lambda: reduced}
    if name == "sum" and jt.dtype != torch.float32:
        # It adds in the values' dtype, which in bfloat16 loses 3% of a sum. So that is timed as a
        # bound and checked in float32, beside the ways that are as accurate as ours.
        items = torch.arange(len(jt.values), device=DEVICE)

        def widened() -> Tensor:
            return reduced(jt.values.float()).to(jt.dtype)

        def bags() -> Tensor:
            return embedding_bag(items, jt.values, jt.offsets, mode="sum", include_last_offset=True)

        peers = {
            "torch segment_reduce, inexact": lambda: Peer(reduced, widened),
            "torch segment_reduce in float32": lambda: widened,
            "torch embedding_bag": lambda: bags,
        }
    return Bench(
        method,
        lambda: getattr(jt.to(torch.float64), name)(kernel=Kernel.PYTORCH).to(jt.dtype),
        size(jt.values, method()),
        peers=peers,
    )


def softmax(workload: str, width: int) -> Bench:
    counts = lengths(workload)
    jt, longest = rows(counts, width), int(counts.max())

    def fbgemm() -> Call:
        import fbgemm_gpu  # noqa: F401

        return lambda: torch.ops.fbgemm.jagged_softmax(jt.values, jt.offsets, longest)[0]

    return Bench(
        lambda: jt.softmax().values,
        lambda: jt.softmax(kernel=Kernel.PYTORCH).values,
        2 * size(jt.values),
        peers={"fbgemm": fbgemm},
    )


def reduction_backward(name: str, workload: str, width: int) -> Bench:
    jt = rows(lengths(workload), width, grad=True)

    def result(kernel: Kernel) -> Tensor:
        out = getattr(jt, name)(kernel=kernel)
        return out.values if name == "softmax" else out

    out = result(Kernel.AUTO)
    grad = torch.randn_like(out)
    return Bench(
        backward(out, [jt.values], grad),
        lambda: backward(result(Kernel.PYTORCH), [jt.values], grad)(),
        size(grad) + size(jt.values) * (1 if name == "sum" else 2),
    )


def grouped(name: str, groups: int, count: int, slots: int, hot: bool = False) -> Bench:
    generator = torch.Generator().manual_seed(SEED)
    indices = torch.randint(slots, (groups, count), generator=generator)
    if hot:
        indices[torch.rand(groups, count, generator=generator) < 0.5] = 7
    indices = indices.to(DEVICE)
    table, data = random(groups, slots, 128), random(groups, count, 128)
    spread = indices[..., None].expand_as(data)
    arguments = (table, indices) if name == "gather" else (data, indices, slots)
    peer = {
        "gather": lambda: table.gather(1, spread),
        "scatter_sum": lambda: torch.zeros_like(table).scatter_add_(1, spread, data),
        "scatter_max": lambda: torch.zeros_like(table).scatter_reduce_(
            1, spread, data, "amax", include_self=False
        ),
    }[name]

    def in_float32() -> torch.Tensor:
        sums = torch.zeros_like(table, dtype=torch.float32)
        return sums.scatter_add_(1, spread, data.float()).to(data.dtype)

    peers = {"torch": lambda: peer}
    if name == "scatter_sum" and hot:  # In 16 bits, so many terms fail the check.
        peers = {"torch in float32": lambda: in_float32}
    ours = functools.partial(getattr(ops, f"grouped_{name}"), *arguments)
    return Bench(ours, lambda: ours(kernel=Kernel.PYTORCH), size(table, data), peers=peers)


def row(
    name: str, target: float | None, suite: str, build: Callable[..., Bench], *arguments: object
) -> Row:
    return Row(name, functools.partial(build, *arguments), target, suite)


TABLES = (64, 8192, 1024)
ROWS = [
    row("sum uniform d128", 65, "table", reduction, "sum", "uniform", 128),
    row("sum skewed d128", 35, "table", reduction, "sum", "skewed", 128),
    row("softmax uniform d128", 180, "table", softmax, "uniform", 128),
    row("softmax skewed d128", 75, "table", softmax, "skewed", 128),
    row("grouped_gather", 66, "table", grouped, "gather", *TABLES),
    row("grouped_scatter_sum", 140, "table", grouped, "scatter_sum", *TABLES),
    row("grouped_scatter_max", 160, "table", grouped, "scatter_max", *TABLES),
    row("grouped_scatter_sum hot entry", 280, "unusual", grouped, "scatter_sum", *TABLES, True),
    row("grouped_scatter_max hot entry", 320, "unusual", grouped, "scatter_max", *TABLES, True),
    row(
        "grouped_scatter_sum hot entry, one group",
        *(280, "unusual", grouped, "scatter_sum", 1, 64 * 8192, 64 * 1024, True),
    ),
    row("sum giant d128", None, "unusual", reduction, "sum", "giant", 128),
    row("sum tiny d128", None, "unusual", reduction, "sum", "tiny", 128),
    row("sum uniform d50", None, "unusual", reduction, "sum", "uniform", 50),
    row("max uniform d128", None, "unusual", reduction, "max", "uniform", 128),
    row("softmax giant d128", None, "unusual", softmax, "giant", 128),
    row("softmax tiny d128", None, "unusual", softmax, "tiny", 128),
    row("softmax uniform d1", None, "unusual", softmax, "uniform", 1),
    row("sum backward uniform d128", None, "unusual", reduction_backward, "sum", "uniform", 128),
    row(
        "softmax backward uniform d128",
        *(None, "unusual", reduction_backward, "softmax", "uniform", 128),
    ),
    row("sum skewed d64", None, "cpu", reduction, "sum", "skewed", 64),
    row("max skewed d64", None, "cpu", reduction, "max", "skewed", 64),
    row("softmax skewed d64", None, "cpu", softmax, "skewed", 64),
    row("grouped_gather small", None, "cpu", grouped, "gather", 8, 8192, 1024),
    row("grouped_scatter_sum small", None, "cpu", grouped, "scatter_sum", 8, 8192, 1024),
    row("grouped_scatter_max small", None, "cpu", grouped, "scatter_max", 8, 8192, 1024),
]
