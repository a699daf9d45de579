"""`HyperConnection` against its formula."""

import pytest
import torch
from torch import nn

import jagged
from cases.sinkhorn import oracle
from harness import DEVICE, assert_matches
from jagged import JaggedTensor
from jagged.modules import HSTULayer, HyperConnection

DIM = 6


class Scaled(nn.Module):
    def forward(self, x, factor=2.0):
        return x.with_values(x.values.tanh() * factor)


def rows(lengths, *dims):
    values = torch.randn(sum(lengths), *dims, device=DEVICE, requires_grad=True)
    return JaggedTensor.from_lengths(values, lengths)


def connection(sublayer, n=3):
    layer = HyperConnection(sublayer, DIM, n, sinkhorn_iters=4).to(DEVICE)
    for parameter in (layer.hc_scale, layer.hc_base):
        nn.init.normal_(parameter)
    return layer


def formula(layer, x, update):
    flat = x.values.flatten(1)
    mixes = flat @ layer.hc_weight.T * (flat.square().mean(1, keepdim=True) + 1e-6).rsqrt()
    pre, post, comb = oracle(mixes, layer.hc_scale, layer.hc_base, layer.hc_mult, 4, 1e-6)
    f = update(x.with_values(torch.einsum("ti,tid->td", pre, x.values))).values
    return torch.einsum("tj,td->tjd", post, f) + torch.einsum("tij,tid->tjd", comb, x.values)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("hstu", [False, True])
def test_matches_the_formula_and_counts_the_residual_once(hstu, n):
    sublayer = HSTULayer(DIM, 1, 4, 4) if hstu else Scaled()
    layer, x = connection(sublayer, n), rows([3, 0, 5], n, DIM)
    extra = {"num_targets": torch.tensor([2, 0, 3], device=DEVICE)} if hstu else {"factor": 3.0}
    expected = formula(layer, x, lambda h: sublayer(h, **extra) - (h if hstu else 0))
    found, inputs = layer(x, **extra).values, [x.values, *layer.parameters()]
    assert_matches(found, expected, torch.float32)
    upstream = torch.randn_like(found)
    grads = [torch.autograd.grad(y, inputs, upstream) for y in (found, expected)]
    for actual, wanted in zip(*grads, strict=True):
        assert_matches(actual, wanted, torch.float32)


def test_starts_near_a_plain_residual_connection():
    layer, x = HyperConnection(Scaled(), DIM).to(DEVICE), rows([4, 2], DIM)
    found = layer.reduce(layer(layer.expand(x)))
    torch.testing.assert_close(found.values, (x + Scaled()(x)).values, rtol=0, atol=0.05)


def test_autocast_keeps_the_streams_in_float32():
    layer, x = connection(HSTULayer(DIM, 1, 4, 4)), rows([3, 2], 3, DIM)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = layer(x).values
    assert found.dtype == torch.float32
    assert_matches(found, layer(x).values, torch.bfloat16)


def test_traces():
    layer = connection(HSTULayer(DIM, 1, 4, 4))
    stock, flat = torch.fx.symbolic_trace(layer), jagged.trace(layer, (rows([1], 3, DIM),))
    for lengths in ([0, 0], [2, 2, 5]):
        x = rows(lengths, 3, DIM)
        assert_matches(stock(x).values, layer(x).values, torch.float32)
        assert_matches(flat(x.values, x.offsets)[0], layer(x).values, torch.float32)


@pytest.mark.compiles
def test_compiles_to_one_graph():
    layer, x = connection(HSTULayer(DIM, 1, 4, 4)), rows([3, 2], 3, DIM)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    grads = [
        torch.autograd.grad(f(x).values.square().sum(), x.values)[0] for f in (compiled, layer)
    ]
    assert_matches(*grads, torch.float32)


def test_errors():
    with pytest.raises(ValueError, match=r"x must have shape \[total, 3, 6\], got \[2, 6\]"):
        connection(Scaled())(rows([2], DIM))
    with pytest.raises(ValueError, match=r"hc_mult must lie in \[1, 8\], got 9"):
        HyperConnection(Scaled(), DIM, 9)
    with pytest.raises(TypeError, match="sublayer must be a Module, got function"):
        HyperConnection(lambda x: x, DIM)
