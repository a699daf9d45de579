"""Sampled softmax beyond the generic suites."""

import math

import pytest
import torch

from cases.sampled_softmax import oracle, sampled_case
from harness import DEVICE, Batch, assert_matches, check, leaves
from jagged import Kernel
from jagged.ops import sampled_softmax_loss
from jagged.ops._pytorch import sampled_softmax as pytorch_backend

both_kernels = pytest.mark.parametrize("kernel", [Kernel.TRITON, Kernel.PYTORCH])


def inputs(positions=3, items=7, samples=4, width=5):
    ids = torch.randint(items, (positions,)), torch.randint(items, (positions, samples))
    return leaves([torch.randn(positions, width), torch.randn(items, width), *ids])


@both_kernels
@pytest.mark.parametrize(
    ("items", "samples", "width", "temperature", "normalize"),
    [(9, 128, 50, 0.05, True), (300, 32, 1, 2.0, False), (4, 0, 8, 1.0, True), (1, 3, 8, 1, False)],
)
def test_settings(items, samples, width, temperature, normalize, kernel, monkeypatch):
    monkeypatch.setattr(pytorch_backend, "_CPU_ELEMENTS", 64)
    case = sampled_case(items, samples, temperature, normalize)
    check(case, kernel, Batch([1] * 3, (width,)))


@both_kernels
def test_the_deterministic_path_is_right(kernel, deterministic):
    check(sampled_case(6, 9, 0.2, True), kernel, Batch([1] * 5, (7,)))


@both_kernels
def test_a_negative_equal_to_the_positive_is_left_out(kernel):
    ids = torch.tensor([1]), torch.tensor([[1, 0, 1, 2]])
    loss = sampled_softmax_loss(*leaves([torch.ones(1, 2), torch.ones(3, 2), *ids]), kernel=kernel)
    assert loss.item() == pytest.approx(math.log(3))


@both_kernels
def test_zero_vectors_and_huge_logits_stay_finite(kernel):
    queries, table, *ids = inputs(samples=12)
    with torch.no_grad():
        queries[0] = table[0] = 0
    for settings in ({"normalize": True}, {"temperature": 1e-4}):
        losses = sampled_softmax_loss(queries, table, *ids, kernel=kernel, **settings)
        grads = torch.autograd.grad(losses.sum(), (queries, table))
        assert all(x.isfinite().all() for x in (losses, *grads))


@both_kernels
def test_autocast_and_a_frozen_table(kernel):
    queries, table, *ids = inputs()
    with torch.autocast(DEVICE, torch.float16):
        losses = sampled_softmax_loss(queries.half(), table.detach(), *ids, kernel=kernel)
    assert losses.dtype == torch.float32
    grads = [
        torch.autograd.grad(x.sum(), queries)[0]
        for x in (losses, oracle(queries, table, *ids, 1, False))
    ]
    assert_matches(*grads, torch.float16)


def test_no_tensor_holds_every_drawn_vector():
    positions, samples, width = 512, 128, 64
    tensors = [x.detach().cpu() for x in inputs(positions, 100, samples, width)]
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        floats = [x.requires_grad_() for x in tensors[:2]]
        sampled_softmax_loss(*floats, *tensors[2:], normalize=True).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < positions * samples * width * 4 / 4


@pytest.mark.gpu
@pytest.mark.large
def test_a_table_past_two_to_the_31_elements():
    table = torch.zeros(2**24 + 4, 128, device=DEVICE)
    queries, small, positives, negatives = inputs(items=4, width=128)
    table[-4:] = small.detach()
    ids = [(x + 2**24).int() for x in (positives, negatives)]
    losses = sampled_softmax_loss(queries, table.requires_grad_(), *ids, normalize=True)
    expected = oracle(queries, small, positives, negatives, 1, True)
    assert_matches(losses, expected, torch.float32)
    (losses.sum() + expected.sum()).backward()
    assert_matches(table.grad[-4:], small.grad, torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"table": torch.ones(7, 6)}, ValueError, r"table must have shape \[items, 5\]"),
        ({"table": torch.ones(0, 5)}, ValueError, "table must hold at least one item"),
        ({"table": torch.ones(7, 5).double()}, TypeError, "table must be torch.float32"),
        ({"positives": torch.tensor([0, 1])}, ValueError, r"positives must have shape \[3\]"),
        ({"positives": torch.tensor([0, 7, 1])}, IndexError, r"must lie in \[0, 7\), got 7"),
        ({"negatives": torch.ones(3, 4)}, TypeError, "negatives must be torch.int32 or"),
        ({"temperature": 0.0}, ValueError, "temperature must be positive, got 0"),
    ],
)
def test_errors(change, error, message):
    names = ("queries", "table", "positives", "negatives")
    arguments = {name: x.cpu() for name, x in zip(names, inputs(), strict=True)}
    with pytest.raises(error, match=message):
        sampled_softmax_loss(**arguments | change)
