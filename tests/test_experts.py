"""Routing tokens to experts, and the mixture-of-experts layer."""

import copy

import pytest
import torch

import cases
from harness import DEVICE, Batch, assert_matches, leaves
from jagged import JaggedTensor, Kernel, ops, route, testing, use_kernel
from jagged.modules import MixtureOfExperts

BOTH = pytest.mark.parametrize("kernel", [Kernel.TRITON, Kernel.PYTORCH])


def tensor(entries, **options):
    return torch.tensor(entries, device=DEVICE, **options)


def layout(**changes):
    """Three tokens, top 2, for experts [[2, 0], [2, 3], [0, 2]] in blocks of 2."""
    parts = {
        "indices": [1, 4, 0, 2, 5, 3],
        "bin_ids": [0, 0, 2, 2, 2, 3],
        "bins": [2, 2, 5, 6],
        "padded_bins": [2, 2, 6, 8],
    }
    return {name: tensor(part, dtype=torch.int32) for name, part in (parts | changes).items()}


@BOTH
def test_known_values(kernel):
    x, expected = tensor([1.0, 2, 3]), [1, 3, 1, 2, 3, 0, 2, 0]
    assert ops.padded_gather(x, **layout(), top_k=2, kernel=kernel).tolist() == expected
    roomy = ops.padded_gather(x, **layout(), top_k=2, kernel=kernel, total=11)
    assert roomy.tolist() == [*expected, 0, 0, 0]
    roomy[roomy == 0] = torch.nan
    for weights, sums in ((None, [2, 4, 6]), (tensor([1.0, 2, 3, 4, 5, 6]), [3, 14, 33])):
        found = ops.padded_scatter(roomy, **layout(), weights=weights, top_k=2, kernel=kernel)
        assert found.tolist() == sums


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.uint16, torch.int64, torch.complex128]
)
def test_gathers_take_any_dtype(dtype):
    x = tensor([1.0, 2, 3]).to(dtype)
    assert ops.padded_gather(x, **layout(), top_k=2).tolist() == [1, 3, 1, 2, 3, 0, 2, 0]
    assert ops.grouped_gather(x[None], tensor([[2, 0]])).tolist() == [[3, 1]]


@BOTH
def test_route_gives_a_row_to_each_expert(kernel):
    x, experts = tensor([1.0, 2, 3]), tensor([[2, 0], [2, 3], [0, 2]])
    routed, plan = route(x, experts, 5, kernel=kernel)
    assert [row.tolist() for row in routed] == [[1, 3], [], [1, 2, 3], [2], []]
    assert plan.counts.tolist() == [2, 0, 3, 1, 0]
    routed, plan = route(x, experts, 4, block=2, kernel=kernel)
    assert [row.tolist() for row in routed] == [[1, 3], [], [1, 2, 3, 0], [2, 0, 0, 0]]
    assert plan.owners.tolist() == [1, 4, 0, 2, 5, -1, 3, -1, -1, -1]
    assert plan.combine(routed, kernel=kernel).tolist() == [2, 4, 6]
    ids = plan.dispatch(tensor([2**60 + 1, 7, 8]))
    assert ids[0].tolist() == [2**60 + 1, 8]


@pytest.mark.parametrize("count", [254, 255, 256, 32767, 32768])
def test_any_number_of_experts(count):
    routed, _ = route(tensor([1.0, 2]), tensor([[count - 1], [0]]), count)
    assert (routed[0].tolist(), routed[-1].tolist()) == ([2], [1])


@BOTH
def test_weights_keep_their_dtype_under_autocast(kernel):
    half = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    x = torch.ones(8, 3, dtype=half, device=DEVICE, requires_grad=True)
    weights = torch.full((6,), 0.5, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE, half):
        out = ops.padded_scatter(x, **layout(), weights=weights, top_k=2, kernel=kernel)
    out.sum().backward()
    assert (out.dtype, x.grad.dtype, weights.grad.dtype) == (half, half, torch.float32)
    assert weights.grad.tolist() == [3] * 6
    assert x.grad[:, 0].tolist() == [0.5] * 5 + [0, 0.5, 0]


@pytest.mark.parametrize("name", ["padded_gather", "padded_scatter"])
def test_second_derivatives(name):
    case = cases.BY_NAME[name]
    inputs = leaves(case.inputs(Batch([1, 0, 2], (2,), torch.float64)))
    assert torch.autograd.gradgradcheck(lambda *x: case.call(*x, kernel=Kernel.PYTORCH), inputs)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": [1, 4, 0, 2, 5, 6]}, IndexError, r"indices must lie in \[0, 6\), got 6"),
        ({"indices": [1, 4, 0, 2, 5, 5]}, ValueError, "each assignment once, got 5"),
        ({"bin_ids": [0, 0, 1, 2, 2, 3]}, ValueError, "position 2 in expert 2, got 1"),
        ({"bins": [2, 2, 5, 7]}, ValueError, "bins must end at .* 6, got 7"),
        ({"padded_bins": [2, 2, 4, 8]}, ValueError, "expert 2 room for 3 tokens, got 2"),
        ({"padded_bins": [2, 2, 6]}, ValueError, r"padded_bins must have shape \[4\]"),
    ],
)
def test_a_layout_that_disagrees_is_an_error(changes, error, message, monkeypatch):
    monkeypatch.setenv("JAGGED_CHECK", "1")
    with pytest.raises(error, match=message):
        ops.padded_gather(tensor([1.0, 2, 3]), **layout(**changes), top_k=2)


def test_errors_name_their_cause(monkeypatch):
    monkeypatch.setenv("JAGGED_CHECK", "1")
    x, experts, plan = torch.ones(8, 2, device=DEVICE), tensor([[0], [2]]), layout()
    for message, call in [
        (r"x must have shape \[3, ...\]", lambda: ops.padded_gather(x, **plan, top_k=2)),
        ("top_k must be positive and divide the 6", lambda: ops.padded_gather(x, **plan, top_k=4)),
        ("at least 8 lines, got 7", lambda: ops.padded_gather(x[:3], **plan, top_k=2, total=7)),
        (r"weights must .* \[6\]", lambda: ops.padded_scatter(x, **plan, weights=x[0], top_k=2)),
        ("block must be positive, got 0", lambda: route(x[:2], experts, 3, block=0)),
        (r"experts must have shape \[tokens, top_k\]", lambda: route(x[:2], experts[0], 3)),
        (r"experts must lie in \[0, 2\), got 2", lambda: route(x[:2], experts, 2)),
        ("top_k must be at most num_experts, 2, got 3", lambda: MixtureOfExperts(2, 2, 2, 3)),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            call()


def by_loops(layer, tokens):
    outputs = []
    for token in tokens:
        probabilities = layer.router(token).softmax(0)
        chosen = probabilities.argsort(descending=True)[: layer.top_k]
        scale = probabilities[chosen].sum() if layer.normalize else 1
        result = 0
        for e in chosen:
            hidden = layer.activation(token @ layer.up_weight[e] + layer.up_bias[e])
            result += (
                probabilities[e] / scale * (hidden @ layer.down_weight[e] + layer.down_bias[e])
            )
        outputs.append(result)
    return torch.stack(outputs)


def batch(lengths, dim=6):
    return JaggedTensor.from_lengths(torch.randn(sum(lengths), dim, device=DEVICE), lengths)


@pytest.mark.parametrize(
    ("kernel", "normalize"), [(Kernel.TRITON, False), (Kernel.PYTORCH, True), (Kernel.FBGEMM, True)]
)
def test_the_layer_equals_a_loop_over_tokens(kernel, normalize):
    layer, x = MixtureOfExperts(6, 10, 4, normalize=normalize).to(DEVICE), batch([3, 0, 6])
    exact, tokens = copy.deepcopy(layer).double(), x.values.double().requires_grad_()
    x.values.requires_grad_()
    with use_kernel(kernel):
        out = layer(x)
    expected = by_loops(exact, tokens)
    assert out.offsets is x.offsets
    assert_matches(out.values, expected, torch.float32)
    found = torch.autograd.grad(out.values.sin().sum(), [x.values, *layer.parameters()])
    wanted = torch.autograd.grad(expected.sin().sum(), [tokens, *exact.parameters()])
    for pair in zip(found, wanted, strict=True):
        assert_matches(*pair, torch.float32)


def test_no_token_is_dropped_when_all_choose_one_expert():
    layer = MixtureOfExperts(6, 10, 4, top_k=1, return_loss=True).to(DEVICE)
    x = batch([40, 9])
    x.values[:, 0] = 1
    with torch.no_grad():
        layer.router.weight.zero_()[2, 0] = 50
    out, loss = layer(x)
    assert_matches(out.values, by_loops(layer, x.values), torch.float32)
    assert loss.item() == pytest.approx(4)


def test_the_loss_is_one_for_an_even_router_and_zero_for_no_tokens():
    layer = MixtureOfExperts(6, 10, 4, return_loss=True).to(DEVICE)
    torch.nn.init.zeros_(layer.router.weight)
    loss = layer(batch([5, 2]))[1]
    loss.backward()
    assert loss.item() == pytest.approx(1) and layer.router.weight.grad.any()
    out, loss = layer(batch([0, 0]))
    (out.values.sum() + loss).backward()
    assert loss == 0 and not layer.up_weight.grad.any()


def test_rows_are_independent_and_autocast_lowers_the_result():
    layer, x = MixtureOfExperts(6, 10, 4).to(DEVICE), batch([3, 0, 6])
    testing.assert_rows_independent(layer, x)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = layer(x)
    out.values.sum().backward()
    assert out.dtype == torch.bfloat16
    assert {p.grad.dtype for p in layer.parameters()} == {torch.float32}


@pytest.mark.gpu
def test_the_layer_never_syncs():
    layer, x = MixtureOfExperts(64, 128, 8, return_loss=True).cuda(), batch([300, 0, 90], 64)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, loss = layer(x)
        (out.values.sum() + loss).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.up_weight.grad.any()


@pytest.mark.gpu
@pytest.mark.large
def test_past_32_bit_addresses():
    count = 524_289
    x = torch.zeros(count, 4096, dtype=torch.bfloat16, device=DEVICE)
    x[-1] = 3
    routed, plan = route(x, torch.zeros(count, 1, dtype=torch.int32, device=DEVICE), 1, block=8)
    assert (routed.values[count - 1] == 3).all() and not routed.values[count:].any()
    assert (plan.combine(routed)[-1] == 3).all()
