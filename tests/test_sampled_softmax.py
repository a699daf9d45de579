"""The losses over a table, and retrieval from it, beyond the generic suites."""

import math

import pytest
import torch

from cases.sampled_softmax import corrected_case, oracle, sampled_case
from cases.top_items import oracle as best_items
from harness import DEVICE, Batch, assert_matches, check, leaves
from jagged import JaggedTensor, Kernel
from jagged.ops import sampled_softmax_loss, softmax_loss, top_items
from jagged.ops._pytorch import sampled_softmax as pytorch_backend
from jagged.ops._pytorch import softmax_loss as pytorch_shared
from jagged.ops._pytorch import top_items as pytorch_search

both_kernels = pytest.mark.parametrize("kernel", [Kernel.TRITON, Kernel.PYTORCH])


def inputs(positions=3, items=7, samples=4, width=5):
    ids = torch.randint(items, (positions,)), torch.randint(items, (positions, samples))
    return leaves([torch.randn(positions, width), torch.randn(items, width), *ids])


@both_kernels
@pytest.mark.parametrize(
    ("items", "samples", "width", "temperature", "normalize"),
    [
        (9, 128, 50, 0.05, True),
        (300, 600, 1, 2.0, False),
        (4, 0, 8, 1.0, True),
        (1, 3, 8, 1, False),
    ],
)
def test_settings(items, samples, width, temperature, normalize, kernel, monkeypatch):
    monkeypatch.setattr(pytorch_backend, "_CPU_ELEMENTS", 64)
    case = sampled_case(items, samples, temperature, normalize)
    check(case, kernel, Batch([1] * 3, (width,)))


@both_kernels
@pytest.mark.parametrize(
    ("items", "negatives", "positions", "width", "normalize"),
    [
        (9, lambda positions: (positions, 40), 3, 7, True),
        (9, lambda positions: (70,), 600, 3, False),
        (700, None, 5, 50, True),
        (4, lambda positions: (0,), 3, 8, True),
        (1, None, 3, 8, False),
    ],
    ids=["own", "many queries", "many items", "no negatives", "one item"],
)
def test_log_q_and_a_learned_temperature(
    items, negatives, positions, width, normalize, kernel, monkeypatch
):
    for name in ("_CPU_TILE", "_GPU_TILE"):
        monkeypatch.setattr(pytorch_shared, name, (256, 256 * 4))
    case = corrected_case("loss", items, negatives, normalize)
    check(case, kernel, Batch([1] * positions, (width,)))


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize(
    ("width", "dtype"), [(50, torch.float32), (128, torch.float16), (256, torch.bfloat16)]
)
def test_the_exact_loss_on_many_tiles_under_autocast(width, dtype, kernel):
    queries, table, positives, _ = inputs(1000, 20_000, 0, width)
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        found = softmax_loss(
            queries, table, positives, temperature=0.2, normalize=True, kernel=kernel
        )
    left, right = (torch.nn.functional.normalize(x.double()) for x in (queries, table))
    expected = torch.nn.functional.cross_entropy(
        left @ right.t() / 0.2, positives, reduction="none"
    )
    assert_matches(found, expected, dtype)
    # The table's gradient is float32, so even under float16 it needs no loss scaling.
    for source, factor in ((queries, 1.0), (table, 1e-6)):
        actual, wanted = (
            torch.autograd.grad(x.sum() * factor, source, retain_graph=True)[0]
            for x in (found, expected)
        )
        scale = wanted.abs().amax(1, keepdim=True)  # Most items are no query's positive.
        assert_matches(actual / scale, wanted / scale, dtype)


def test_the_exact_loss_never_holds_all_logits():
    queries, table, positives, _ = (x.detach().cpu() for x in inputs(1024, 4096, 0, 4))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        softmax_loss(queries.requires_grad_(), table.requires_grad_(), positives).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 1024 * 4096 * 4 / 8


@pytest.mark.parametrize(("items", "k"), [(1100, 3), (1100, 40), (5, 7), (0, 2), (5, 0)])
def test_top_items_across_stretches_and_past_the_last_item(items, k, monkeypatch):
    for name in ("_CPU_SCORES", "_GPU_SCORES"):
        monkeypatch.setattr(pytorch_search, name, 3 * 512)
    queries, table = torch.randn(3, 8, device=DEVICE), torch.randn(items, 8, device=DEVICE)
    order = (queries @ table.t()).argsort(descending=True)
    seen = [order[0, :4].repeat(2), order[1, :0], order[2]]
    scores, ids = top_items(queries, table, k, exclude=JaggedTensor.from_list(seen))
    expected = best_items(queries.cpu(), table.cpu(), k, [row.tolist() for row in seen])
    assert_matches(scores, expected[0], torch.float32)
    assert_matches(ids, expected[1])
    assert torch.equal(top_items(queries, table, k)[1][:, :items], order[:, :k])


def test_top_items_errors():
    queries, table = torch.ones(2, 3), torch.ones(4, 3)
    with pytest.raises(TypeError, match="exclude must be a JaggedTensor, got Tensor"):
        top_items(queries, table, 2, exclude=torch.tensor([1]))
    with pytest.raises(ValueError, match="exclude must describe a batch of 2 rows, got 1"):
        top_items(queries, table, 2, exclude=JaggedTensor.from_list([torch.tensor([1])]))
    with pytest.raises(ValueError, match="k must not be negative, got -1"):
        top_items(queries, table, -1)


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
        ({"temperature": torch.tensor(-1.0)}, ValueError, "temperature must be positive, got -1"),
        ({"temperature": torch.ones(2)}, ValueError, "temperature must be one number"),
        ({"log_q": torch.ones(6)}, ValueError, r"log_q must have shape \[7\]"),
        ({"log_q": torch.ones(7).requires_grad_()}, TypeError, "log_q must be a constant"),
        ({"negatives": torch.tensor([-1])}, IndexError, r"negatives must lie in \[0, 7\), got -1"),
    ],
)
def test_errors(change, error, message):
    names = ("queries", "table", "positives", "negatives")
    arguments = {name: x.cpu() for name, x in zip(names, inputs(), strict=True)}
    with pytest.raises(error, match=message):
        sampled_softmax_loss(**arguments | change)
