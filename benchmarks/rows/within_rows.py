"""The ops within rows, beside what users write in torch for them."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from jagged import JaggedTensor, Kernel

from ..workloads import DEVICE, Bench, Call, Peer, Row, lengths, random, rows, size

K = 10


def scores(workload: str) -> JaggedTensor:
    return rows(lengths(workload), dtype=torch.float32)


def row_ids(jt: JaggedTensor) -> Tensor:
    return torch.repeat_interleave(jt.lengths, output_size=jt.values.shape[0])


def spread(entries: Tensor, jt: JaggedTensor) -> Tensor:
    return entries.index_select(0, row_ids(jt))


def places(jt: JaggedTensor, owners: Tensor) -> Tensor:
    """Each item's place in its row, given its `row_ids`."""
    return torch.arange(len(owners), device=DEVICE).sub_(jt.offsets.index_select(0, owners))


def beside(ours: Callable[[], Tensor], peer: Callable[[], Tensor], moved: int) -> Bench:
    """A row whose peer also gives the expected result."""
    return Bench(ours, peer, moved, peers={"torch": lambda: peer})


def positions(workload: str) -> Bench:
    jt = scores(workload)
    return beside(
        lambda: jt.positions().values, lambda: places(jt, row_ids(jt)), 2 * size(jt.values)
    )


def argsort(workload: str) -> Bench:
    jt = scores(workload)

    def peer() -> Tensor:
        order, owners = jt.values.argsort(stable=True), row_ids(jt)
        by_row = (
            owners.index_select(0, order).int().argsort(stable=True)
        )  # Narrow keys sort faster.
        return order.index_select(0, by_row).sub_(jt.offsets.index_select(0, owners))

    return beside(lambda: jt.argsort().values, peer, 3 * size(jt.values))


def topk(workload: str) -> Bench:
    jt = scores(workload)
    batch, count = jt.batch_size, len(jt.values)
    longest, total = max(int(jt.lengths.max()), K), int(jt.lengths.clamp(max=K).sum())

    def scattered() -> Tensor:
        shifts = torch.arange(batch, device=DEVICE) * longest - jt.offsets[:-1]
        slots = spread(shifts, jt).add_(torch.arange(count, device=DEVICE))
        padded = jt.values.new_full((batch * longest,), -torch.inf)
        return padded.scatter_(0, slots, jt.values).view(batch, longest)

    def masked() -> Tensor:
        kept = torch.arange(longest, device=DEVICE) < jt.lengths[:, None]
        return jt.values.new_full((batch, longest), -torch.inf).masked_scatter_(kept, jt.values)

    def by_operator() -> Tensor:
        pad = torch.ops.aten._jagged_to_padded_dense_forward  # What nested tensors call
        return pad(jt.values[:, None], [jt.offsets], [longest], -torch.inf)[..., 0]

    def peer(pad: Callable[[], Tensor]) -> Peer:
        def best() -> Tensor:
            return pad().topk(K).values

        return Peer(best, lambda: JaggedTensor.from_padded(best(), jt.lengths.clamp(max=K)).values)

    pads = {"torch": scattered, "torch masked_scatter": masked, "torch nested": by_operator}
    peers: dict[str, Callable[[], Call]] = {
        name: functools.partial(peer, pad) for name, pad in pads.items()
    }
    return Bench(
        lambda: jt.topk(K, total=total).values.values,
        lambda: jt.sort(True, kernel=Kernel.PYTORCH).values.head(K).values,
        size(jt.values),
        peers={} if workload == "giant" else peers,
    )


def cumsum(workload: str) -> Bench:
    jt = scores(workload)

    def peer(values: Tensor = jt.values) -> Tensor:
        sums = torch.cat([values.new_zeros(1), values]).cumsum(0)
        return sums[1:] - spread(sums.index_select(0, jt.offsets), jt)

    return Bench(
        lambda: jt.cumsum().values,
        lambda: peer(jt.values.double()).float(),
        2 * size(jt.values),
        peers={"torch": lambda: peer},
    )


def filter_half(workload: str, width: int) -> Bench:
    jt = rows(lengths(workload), width)
    mask = scores(workload) > 0
    total = int(mask.values.sum())

    def peer() -> Tensor:
        flat = mask.values  # A GPU would sync for `nonzero`, which is the faster on a CPU.
        kept = (flat.nonzero() if DEVICE == "cpu" else flat.nonzero_static(size=total))[:, 0]
        torch.searchsorted(kept, jt.offsets)
        return jt.values.index_select(0, kept)

    return beside(lambda: jt.filter(mask, total=total).values, peer, size(jt.values))


def each_way(
    ours: Callable[[], Tensor],
    finish: Callable[[Tensor], Tensor],
    entries: Tensor,
    jt: JaggedTensor,
) -> Bench:
    """A row whose peers repeat `entries`, and `finish`."""

    def selected() -> Tensor:
        return finish(spread(entries, jt))

    def indexed() -> Tensor:
        return finish(entries[row_ids(jt)])

    def compiled() -> Call:
        fused = torch.compile(lambda owners: finish(entries[owners]), dynamic=False)
        return lambda: fused(row_ids(jt))

    peers: dict[str, Callable[[], Call]] = {"torch": lambda: selected}
    peers["torch indexing"] = lambda: indexed
    if DEVICE == "cuda":
        peers["torch compiled"] = compiled
    return Bench(ours, selected, size(jt.values), peers=peers)


def dot(workload: str, width: int) -> Bench:
    jt = rows(lengths(workload), width)
    vectors, ones = random(jt.batch_size, width), jt.values.new_ones(width)
    bench = each_way(
        lambda: jt.dot(vectors).values, lambda x: x.mul_(jt.values).sum(1), vectors, jt
    )
    bench.peers["torch mv"] = lambda: lambda: spread(vectors, jt).mul_(jt.values) @ ones
    return bench


def multiply(workload: str, width: int) -> Bench:
    jt = rows(lengths(workload), width)
    entries = random(jt.batch_size, width)
    bench = each_way(lambda: (jt * entries).values, lambda x: x.mul_(jt.values), entries, jt)
    return dataclasses.replace(bench, moved=2 * bench.moved)


def row(build: Callable[..., Bench], suite: str, target: float | None, *arguments: object) -> Row:
    words = [f"d{word}" if isinstance(word, int) else str(word) for word in arguments]
    name = " ".join([build.__name__.removesuffix("_half"), *words])
    return Row(name, functools.partial(build, *arguments), target, suite)


ROWS = [
    row(positions, "table", 40, "tenfold"),
    row(argsort, "table", 350, "tenfold"),
    row(argsort, "table", 80, "skewed"),
    row(topk, "table", 120, "tenfold"),
    row(topk, "table", 40, "skewed"),
    row(cumsum, "table", 50, "tenfold"),
    row(filter_half, "table", 660, "tenfold", 128),
    row(filter_half, "table", 38, "skewed", 128),
    row(dot, "table", 600, "tenfold", 128),
    row(dot, "table", 25, "skewed", 128),
    row(multiply, "table", 1180, "tenfold", 128),
    *(
        row(build, suite, None, workload)
        for build in (positions, argsort, topk, cumsum)
        for suite, workload in (("unusual", "giant"), ("unusual", "tiny"), ("cpu", "tenfold"))
    ),
    *(row(build, "cpu", None, "skewed") for build in (positions, argsort, topk, cumsum)),
    *(row(build, "unusual", None, "tiny", 128) for build in (filter_half, dot, multiply)),
    *(
        row(build, "cpu", None, workload, 128)
        for build in (filter_half, dot, multiply)
        for workload in ("skewed", "tenfold")
    ),
]
