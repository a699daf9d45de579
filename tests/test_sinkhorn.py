"""Split-Sinkhorn beyond the generic suites."""

import pytest
import torch

from cases.sinkhorn import oracle, sinkhorn_case
from harness import DEVICE, Batch, assert_matches, check, leaves
from jagged import Kernel
from jagged.ops import hc_split_sinkhorn

both_kernels = pytest.mark.parametrize("kernel", [Kernel.TRITON, Kernel.PYTORCH])


def inputs(*leading, n=4):
    width = n * (n + 2)
    return leaves([torch.randn(*leading, width), torch.randn(3), torch.randn(width)])


@both_kernels
@pytest.mark.parametrize(
    ("n", "iters", "eps"),
    [
        (1, 2, 1e-6),
        (2, 1, 1e-6),
        (3, 9, 0.0),
        (4, 20, 1e-6),
        (4, 6, 0.1),
        (5, 4, 1e-3),
        (6, 2, 1e-6),
        (7, 5, 0.0),
        (8, 8, 1e-6),
    ],
)
def test_streams_rounds_and_eps(n, iters, eps, kernel):
    check(sinkhorn_case(n, iters, eps), kernel, Batch([300 if DEVICE == "cuda" else 9]))


@both_kernels
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)])
def test_any_leading_shape(leading, kernel):
    tensors = inputs(*leading)
    found, expected = hc_split_sinkhorn(*tensors, 4, 2, kernel=kernel), oracle(*tensors, 4, 2, 1e-6)
    for actual, wanted in zip(found, expected, strict=True):
        assert_matches(actual, wanted, torch.float32)


@both_kernels
def test_underflow(kernel):
    mixes = torch.tensor([[0.0, 0, 0, 0, 0, -200, 0, -200]])
    tensors = leaves([mixes, torch.ones(3), torch.zeros(8)])
    comb = hc_split_sinkhorn(*tensors, hc_mult=2, kernel=kernel)[2]
    assert_matches(comb, torch.full((1, 2, 2), 0.5), torch.float32)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(comb[0, 0, 1], tensors))


@both_kernels
def test_half_logits_with_float32_parameters_under_autocast(kernel):
    mixes, scale, base = inputs(5)
    with torch.autocast(DEVICE, torch.float16):
        found = hc_split_sinkhorn(mixes.half(), scale, base, 4, 2, kernel=kernel)
    expected = oracle(mixes, scale, base, 4, 2, 1e-6)
    assert {part.dtype for part in found} == {torch.float16}
    grads = [
        torch.autograd.grad(sum(part.square().sum() for part in parts), (mixes, scale, base))
        for parts in (found, expected)
    ]
    for actual, wanted in zip(*grads, strict=True):
        assert actual.dtype == torch.float32
        assert_matches(actual, wanted, torch.float16)


def test_the_backward_saves_only_the_inputs():
    tensors, saved = inputs(5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), id):
        hc_split_sinkhorn(*tensors)
    assert saved == [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hc_mult": 9}, ValueError, r"hc_mult must lie in \[1, 8\], got 9"),
        ({"hc_mult": 2}, ValueError, r"mixes must have shape \[..., 8\] .* got \[5, 24\]"),
        ({"hc_mult": 4.5}, TypeError, "hc_mult must be of type int, got float"),
        ({"sinkhorn_iters": 0}, ValueError, "sinkhorn_iters must be at least 1, got 0"),
        ({"eps": -1.0}, ValueError, "eps must not be negative, got -1"),
        ({"hc_scale": torch.ones(2)}, ValueError, r"hc_scale must have shape \[3\], got \[2\]"),
        ({"hc_base": torch.ones(24).long()}, TypeError, "hc_base must be float16.*got torch.int64"),
        ({"kernel": Kernel.FBGEMM}, ValueError, "no sinkhorn operator"),
    ],
)
def test_errors(change, error, message):
    arguments = dict(zip(("mixes", "hc_scale", "hc_base"), inputs(5), strict=True))
    with pytest.raises(error, match=message):
        hc_split_sinkhorn(**arguments | change)
