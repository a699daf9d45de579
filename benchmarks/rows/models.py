"""A training step of the paper's MovieLens recipe, and its sampled softmax alone."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, normalize

import jagged
from jagged import JaggedTensor, Kernel
from jagged.modules import NextItemModel
from jagged.ops import sampled_softmax_loss

from ..workloads import DEVICE, SEED, Bench, Call, Row, on_one_thread, random, size

MOVIES = 9724  # As in ml-latest-small
SAMPLES, TEMPERATURE = 128, 0.05


def draw(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape, device=DEVICE)


class _Replay:
    """`step` as a CUDA graph. It keeps `step`, and so the tensors that the graph writes to."""

    def __init__(self, step: Call) -> None:
        self._step, self._graph = step, torch.cuda.CUDAGraph()
        step()
        with torch.cuda.graph(self._graph):
            step()

    def __call__(self) -> None:
        self._graph.replay()


def training_step(replay: bool = False) -> Bench:
    """Loss, backward and AdamW in float32, for 128 users with lengths like ml-latest-small's."""
    counts = np.random.RandomState(SEED).lognormal(np.log(70), 1.1, 128).clip(18, 200).astype(int)
    total = int(counts.sum())
    items = JaggedTensor.from_lengths(draw(MOVIES, total), counts.tolist())
    times = items.with_values(draw(10**4, total).cumsum(0))
    batch = (items, times, times.values[items.offsets[1:] - 1] + 60, draw(MOVIES, len(counts)))
    model = NextItemModel(MOVIES).to(DEVICE)
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=1e-3,
        betas=(0.9, 0.98),
        weight_decay=0,
        fused=True,
        capturable=replay,
    )

    def step() -> None:
        optimizer.zero_grad()
        model.loss(*batch).backward()
        optimizer.step()

    def gradients(kernel: Kernel) -> tuple[Tensor, ...]:
        """Those of the summed loss, without dropout and for fixed negatives."""
        torch.manual_seed(SEED)
        with jagged.use_kernel(kernel):
            loss = model.eval().loss(*batch)
        model.train()
        return loss, *torch.autograd.grad(loss * total, list(model.parameters()))

    return Bench(
        _Replay(step) if replay else step,
        lambda: gradients(Kernel.PYTORCH),
        7 * size(*model.parameters()),  # What AdamW reads and writes
        checked=lambda: gradients(Kernel.AUTO),
    )


def sampled_softmax(positions: int, items: int, width: int) -> Bench:
    queries, table = (random(n, width, dtype=torch.float32, grad=True) for n in (positions, items))
    positives, negatives = draw(items, positions), draw(items, positions, SAMPLES)

    def ours() -> tuple[Tensor, ...]:
        losses = sampled_softmax_loss(
            queries, table, positives, negatives, temperature=TEMPERATURE, normalize=True
        )
        return torch.autograd.grad(losses.sum(), (queries, table))

    def gathered() -> tuple[Tensor, ...]:
        ids = torch.cat([positives[:, None], negatives], 1)
        vectors = normalize(embedding(ids, table), dim=2)
        logits = (vectors @ normalize(queries)[:, :, None])[:, :, 0] / TEMPERATURE
        logits[:, 1:].masked_fill_(negatives == positives[:, None], -torch.inf)
        loss = cross_entropy(logits, torch.zeros_like(positives), reduction="sum")
        return torch.autograd.grad(loss, (queries, table))

    moved = 2 * size(queries, table, negatives)
    return Bench(ours, gathered, moved, peers={"torch": lambda: gathered})


def round_trip() -> Bench:
    """The least that a forward and a backward cost this host: one tiny torch op."""
    x, grad = random(8, grad=True), random(8)
    return Bench(lambda: torch.autograd.grad(2 * x, x, grad)[0], lambda: 2 * grad, moved=0)


ROWS = [
    Row("torch's 2 * x with backward", round_trip),
    Row("training step", training_step, 6000, wall=True),
    Row("training step, one thread", lambda: on_one_thread(training_step()), wall=True),
    Row("training step as a CUDA graph", lambda: training_step(replay=True), 6000, wall=True),
    *(
        Row(
            f"sampled softmax with backward {name}",
            functools.partial(sampled_softmax, *sizes),
            suite=suite,
        )
        for name, sizes, suite in (
            ("movielens", (12_000, MOVIES, 50), "unusual"),
            ("4M items", (12_000, 4_000_000, 128), "unusual"),
            ("cpu", (2_000, MOVIES, 50), "cpu"),
        )
    ),
]
