"""The production HSTU layer with 4 heads: a training step, and scoring against a cache."""

import sys
from functools import partial
from unittest.mock import Mock

import numpy as np
import torch
from torch import Tensor

from jagged import Kernel, use_kernel
from jagged.modules import HSTULayer

from ..peers import tune_gr_attention_for
from ..workloads import DEVICE, DTYPE, Bench, Call, Peer, Row, lengths, random, rows, size

HEADS, DROPOUT = 4, 0.1
USERS, HISTORY, CANDIDATES = 16, 4096, 1024


def make_layer(dim: int, longest: int, dtype: torch.dtype = DTYPE) -> HSTULayer:
    head = min(dim // HEADS, 128)
    layer = HSTULayer(dim, HEADS, head, head, scale=1 / longest, dropout=DROPOUT)
    return layer.to(DEVICE, dtype)


def _flops(layer: HSTULayer, items: int, pairs: int) -> tuple[int, int]:
    """Those of a forward's matmuls, and of its attention over `pairs` of a query and a key."""
    weights = layer.uvqk_weight.numel() + layer.output_weight.numel()
    return 2 * items * weights, 4 * HEADS * layer.hidden_dim * pairs


def step(workload: str, dim: int = 512, autocast: bool = False) -> Bench:
    """Forward and backward. Under `autocast`, the input and the weights are float32."""
    counts, dtype = lengths(workload), torch.float32 if autocast else DTYPE
    x, longest = rows(counts, dim, dtype=dtype, grad=True), int(counts.max())
    layer, grad = make_layer(dim, longest, dtype), random(*x.values.shape, dtype=dtype)

    def ours() -> tuple[Tensor, ...]:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            out = layer(x).values
        return out, *torch.autograd.grad(out, (x.values, *layer.parameters()), grad)

    def seeded(kernel: Kernel) -> tuple[Tensor, ...]:
        torch.manual_seed(0)  # One seed gives one dropout mask on every back end.
        with use_kernel(kernel):
            return ours()

    def gr() -> Call:
        # It imports, for ops that the layer never calls, a module that torchrec's releases lack.
        sys.modules.setdefault("torchrec.modules.sorted_index_select", Mock())
        from generative_recommenders.modules.stu import STULayer, STULayerConfig
        from generative_recommenders.ops.triton import triton_hstu_preprocess_and_attention as fused

        # Its TMA descriptors take q, k and v to be contiguous, but this layer passes slices.
        fused._should_enable_tma = lambda: False
        config = STULayerConfig(dim, HEADS, layer.hidden_dim, layer.attention_dim, DROPOUT)
        peer = STULayer(config).to(DEVICE, dtype)
        tune_gr_attention_for(longest, layer.attention_dim)
        forward = partial(peer, x.values, x.lengths, x.offsets, longest, None)
        twin = make_layer(dim, longest, dtype).eval()
        twin.load_state_dict(peer.state_dict())

        def with_gradient(out: Tensor) -> tuple[Tensor, ...]:
            return out, *torch.autograd.grad(out, x.values, grad)

        def without_dropout() -> tuple[Tensor, ...]:
            peer.eval()
            result = with_gradient(forward())
            peer.train()
            return result

        return Peer(
            lambda: torch.autograd.grad(forward(), (x.values, *peer.parameters()), grad),
            without_dropout,
            lambda: with_gradient(twin(x).values),
        )

    matmuls, attention = _flops(layer, len(grad), int((counts**2).sum()) // 2)
    return Bench(
        ours,
        partial(seeded, Kernel.PYTORCH),
        4 * size(grad),
        int(3 * matmuls + 3.5 * attention),
        {} if autocast or DEVICE == "cpu" else {"gr": gr},
        partial(seeded, Kernel.AUTO),
    )


def scoring(cached: bool) -> Bench:
    """Each of the two ways to score candidates is checked against the other."""
    layer = make_layer(512, HISTORY + CANDIDATES).eval().requires_grad_(False)
    history, candidates = (rows(np.full(USERS, n), 512) for n in (HISTORY, CANDIDATES))
    cache, whole, targets = layer.encode(history)[1], history.concat(candidates), candidates.lengths

    def score() -> Tensor:
        return layer.score(cache, candidates).values

    def forward() -> Tensor:
        return layer(whole, targets).values.view(USERS, -1, 512)[:, HISTORY:]

    items = len((candidates if cached else whole).values)
    pairs = USERS * HISTORY * (CANDIDATES if cached else CANDIDATES + HISTORY // 2)
    ours, other = (score, forward) if cached else (forward, score)
    return Bench(
        ours,
        lambda: other().reshape(ours().shape),
        size(cache.k, cache.v, candidates.values, candidates.values),
        sum(_flops(layer, items, pairs)),
    )


ROWS = [
    Row("layer long", partial(step, "long"), 9800, memory=2023),
    Row("layer uniform", partial(step, "uniform"), 16500, memory=7287),
    Row("layer skewed", partial(step, "skewed"), 6500, memory=1817),
    Row("scoring 1,024 on 4,096, cached", partial(scoring, True)),
    Row("scoring 1,024 on 4,096, full forward", partial(scoring, False)),
    Row("layer skewed autocast", partial(step, "skewed", autocast=True), suite="unusual"),
    Row("layer skewed d200", partial(step, "skewed", 200), suite="unusual"),
    Row("layer skewed d4096", partial(step, "skewed", 4096), suite="unusual"),
    Row("layer serving", partial(step, "serving"), suite="unusual", wall=True),
    Row("layer serving d64", partial(step, "serving", 64), suite="cpu"),
]
