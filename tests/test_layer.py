"""The HSTU layer, its stack and its L2 wrapper as modules."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cases.layer import WIDE_LAYER, layer_case, layer_oracle
from harness import DEVICE, Batch, assert_matches, check, rows
from jagged import JaggedTensor, Kernel, use_kernel
from jagged.modules import HSTULayer, HSTUStack, L2Layer
from jagged.ops._core.dropout import Dropout
from jagged.ops._layer import NORMS, Weights
from layers import DIM, FORMS, KERNELS, assert_all_match, batch, make_layer, step, times_of

each_form = pytest.mark.parametrize("form", FORMS)
each_backend = pytest.mark.parametrize("kernel", KERNELS)


def oracle_of(layer, gains=1, **attention):
    """A stand-in for `layer`'s forward, in float64 on the CPU."""

    def exact(tensor):
        return None if tensor is None else tensor.to("cpu", torch.float64)

    def forward(x):
        weights = [exact(getattr(layer, name)) for name in Weights._fields]
        form = (layer.num_heads, layer.attention_dim, layer.hidden_dim, layer.form == "paper")
        options = {"position_bias": exact(layer.position_bias), "scale": layer.scale, **attention}
        if "timestamps" in attention:
            options["time_bias"] = exact(layer.time_bias)
        out = layer_oracle(exact(x.values), x.offsets.cpu(), weights, *form, gains, **options)
        return x.with_values(out.to(DEVICE))

    return forward


def gains(kernel, seed, rate, total, width):
    """What dropout multiplies the production gate by, read from one whose parts are constant."""
    ones = torch.ones(total, width, device=DEVICE)
    norm, dropped, kept = (ones[0], ones[0]), ones.repeat(1, 3), ones.repeat(1, 3)
    gate = NORMS.choose(kernel, ones).gate
    gate(dropped, ones, ones, *norm, Dropout(torch.tensor([seed], device=DEVICE), rate))
    gate(kept, ones, ones, *norm, Dropout(None, 0))
    return (dropped / kept).cpu()


@each_form
@each_backend
@pytest.mark.parametrize("mask", [{"max_attn_len": 3, "contextual_len": 2}, {"causal": False}])
def test_masks_and_dropout_against_the_oracle(form, kernel, mask, monkeypatch):
    layer, x = make_layer(form, dropout=0.3, **mask), batch([7, 0, 9])
    targets, times = torch.tensor([2, 0, 1]), times_of(x)
    monkeypatch.setattr(torch, "randint_like", lambda like, *a, **k: torch.full_like(like, 2**40))
    with use_kernel(kernel):
        found = step(layer, x, targets.to(DEVICE), *times)
    kept = gains("pytorch", 2**40, 0.3, 16, 12)[:, : len(layer.output_weight)]
    if form == "paper":
        mask = {**mask, "timestamps": times[0].cpu(), "query_times": times[1].cpu()}
    oracle = oracle_of(layer, kept, num_targets=targets, **mask)
    assert_all_match(found, step(layer, x, forward=oracle))


def test_the_paper_form_without_times_has_only_its_position_bias():
    layer, x = make_layer("paper"), batch([4, 6])
    out, *grads = step(layer, x)
    assert_matches(out, oracle_of(layer)(x).values, torch.float32)
    assert torch.equal(grads[-1], torch.zeros_like(layer.time_bias))


def test_loads_the_state_dict_of_an_stu_layer_and_stack():
    shapes = {
        "_input_norm_weight": (DIM,),
        "_input_norm_bias": (DIM,),
        "_uvqk_weight": (DIM, 40),
        "_uvqk_beta": (40,),
        "_output_norm_weight": (12,),
        "_output_norm_bias": (12,),
        "_output_weight": (36, DIM),
    }
    state, x = {name: torch.randn(shape) for name, shape in shapes.items()}, batch([5, 0, 3])
    layer, stack = make_layer(), HSTUStack([make_layer()])
    layer.load_state_dict(state)
    stack.load_state_dict({f"_stu_layers.0.{name}": value for name, value in state.items()})
    assert list(state) == list(shapes)
    weights = [*(value.double() for value in state.values()), None]
    values, offsets = x.values.cpu().double(), x.offsets.cpu()
    expected = layer_oracle(values, offsets, weights, 2, 4, 6, False, scale=layer.scale)
    assert_matches(layer(x).values, expected, torch.float32)
    assert_matches(stack(x).values, expected, torch.float32)


def test_both_back_ends_drop_the_same_elements():
    for seed in (0, 2**62 - 1, 0x1234_5678_9ABC_DEF0):
        triton, pytorch = (gains(kernel, seed, 0.4, 70, 50) for kernel in KERNELS)
        assert torch.equal(triton > 0, pytorch > 0)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_draws_are_even_and_independent(rate):
    found, reseeded = (gains("pytorch", seed, rate, 2048, 128) for seed in (7, 7 + 2**32))
    assert found.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    z, other = (((x == 0).double() - rate) / (rate - rate**2) ** 0.5 for x in (found, reseeded))
    first, second, third = z.split(128, 1)
    products = {
        "elements": z,
        "items": z[1:] * z[:-1],
        "columns": z[:, 1:] * z[:, :-1],
        "squares": z[1:, 1:] * z[1:, :-1] * z[:-1, 1:] * z[:-1, :-1],
        "parts": z * z.roll(128, 1),
        "three parts": first * second * third,
        "seeds": z * other,
    }
    for name, product in products.items():  # Each has mean 0 and variance 1.
        assert abs(product.mean()) < 4 / product.numel() ** 0.5, name
    for axis in (0, 1):
        assert z.sum(axis).var() / z.shape[axis] == pytest.approx(1, abs=0.25)


def test_dropout_follows_the_seed_and_the_training_mode():
    layer, x = make_layer(dropout=0.5), batch([6])
    torch.manual_seed(1)
    first, second = layer(x).values, layer(x).values
    torch.manual_seed(1)
    assert torch.equal(layer(x).values, first)
    assert not torch.equal(first, second)
    assert_matches(layer.eval()(x).values, oracle_of(layer)(x).values, torch.float32)


@each_backend
def test_checkpointing_repeats_the_dropout_mask(kernel):
    layer, x = make_layer(dropout=0.5), batch([5, 3])
    results = []
    for forward in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        torch.manual_seed(1)
        with use_kernel(kernel):
            out = forward(x)
        results.append(step(layer, x, forward=lambda x, out=out: out))
    assert_all_match(*results)


@each_form
@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_keeps_the_dtypes_of_x_and_of_gradients(form, kernel, dtype):
    layer, x = make_layer(form), batch([5, 3], dtype)
    with use_kernel(kernel), torch.autocast(DEVICE, torch.float16):
        found = step(layer, x)
        assert layer.encode(x)[1].k.dtype == torch.float16
    assert [part.dtype for part in found] == [dtype] * 2 + [torch.float32] * (len(found) - 2)
    wide = x.with_values(x.values.detach().float().requires_grad_())
    assert_all_match(found, step(layer, wide), torch.float16)


def test_float32_weights_follow_a_narrower_input():
    layer, x = make_layer(), batch([5, 3], torch.bfloat16)
    found = step(layer, x)
    assert (found[0].dtype, found[-1].dtype) == (torch.bfloat16, torch.float32)
    assert_all_match(found, step(layer, x, forward=oracle_of(layer)), torch.bfloat16)


@each_backend
@pytest.mark.parametrize(("dim", "heads", "size"), [(50, 1, 50), (4096, 1, 3), (16, 16, 256)])
def test_narrow_and_wide_layers(kernel, dim, heads, size):
    layer = HSTULayer(dim, heads, 4, size, scale=1).to(DEVICE)
    x = batch([3], dim=dim)
    with use_kernel(kernel):
        assert_all_match(step(layer, x), step(layer, x, forward=oracle_of(layer)))


def test_the_backward_can_run_twice():
    x = batch([5, 3])
    loss = make_layer("paper", dropout=0.2)(x).values.square().sum()
    first, second = (torch.autograd.grad(loss, x.values, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_l2_runs_the_layer_on_context_recent_items_and_targets():
    inner, x = make_layer("paper", contextual_len=2), batch([9, 0, 1, 7])
    targets, times = torch.tensor([1, 0, 0, 2], device=DEVICE), times_of(x)
    kept = torch.tensor([0, 1, 5, 6, 7, 8, 9, *range(10, 17)], device=DEVICE)

    def by_index(x, *_):
        recent = JaggedTensor.from_lengths(x.values[kept], [6, 0, 1, 7])
        out = inner(recent, targets, *(part[kept] for part in times)).values
        return x.with_values(x.values.index_copy(0, kept, out))

    layer = L2Layer(inner, 3)
    expected = step(layer, x, forward=by_index)
    assert_all_match(step(layer, x, targets, *times), expected)
    assert_all_match(step(layer, x, targets, *times, 3), expected)


def test_l2_takes_jagged_times():
    model, x = L2Layer(make_layer("paper"), 2).eval(), batch([5, 0, 2])
    times = times_of(x)
    jagged_times = [JaggedTensor(flat, x.offsets.clone()) for flat in times]
    for route in (model, torch.fx.symbolic_trace(model)):
        assert torch.equal(route(x, None, *jagged_times).values, model(x, None, *times).values)


def test_a_row_does_not_depend_on_its_batch():
    stack, x = HSTUStack(map(make_layer, FORMS)), batch([2, 30])
    alone = stack(JaggedTensor.from_list([x[0]])).values
    assert_matches(rows(stack(x).values, x.offsets)[0], alone, torch.float32)


def test_stock_fx_leaves_optional_arguments_open():
    model = HSTUStack([make_layer(dropout=0.3), L2Layer(make_layer("paper"), 3)])
    graph = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    for lengths in ([0, 0], [7], [2, 2, 5]):
        x = batch(lengths)
        for args in ((), (x.lengths // 2, *times_of(x))):
            results = []
            for module in (graph, model):
                torch.manual_seed(1)
                results.append(module(x, *args).values)
            assert torch.equal(*results)


@pytest.mark.compiles
def test_compiles_whole_with_dropout_and_checkpointing():
    stack, dropping = HSTUStack(map(make_layer, FORMS)), make_layer(dropout=0.3)

    def forward(x, *args):
        return [checkpoint(part, x, *args, use_reentrant=False) for part in (stack, dropping)]

    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([3, 0, 6], [4, 2, 5, 2]):
        x = batch(lengths)
        args = x, None, *times_of(x)
        assert_all_match(step(stack, *args, forward=lambda *a: compiled(*a)[0]), step(stack, *args))
        # A compiled graph draws other seeds than eager code. But the layer's addition to x is
        # linear in this weight, so the two sums agree if the backward drops what the forward did.
        out, weight = compiled(*args)[1].values, dropping.output_weight
        (grad,) = torch.autograd.grad(out, weight, out - x.values)
        assert_matches((grad * weight).sum(), (out - x.values).square().sum(), torch.float32)
        assert not torch.equal(out, compiled(*args)[1].values)


@pytest.mark.gpu
def test_a_step_peaks_under_thirteen_activations():
    layer = HSTULayer(512, 4, 128, 128, dropout=0.1).to(DEVICE, torch.bfloat16)
    x = batch([512] * 128, torch.bfloat16, 512)
    grad = torch.randn_like(x.values)
    for _ in range(2):  # The first step allocates cuBLAS's workspaces.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(layer(x).values, (x.values, *layer.parameters()), grad)
    assert torch.cuda.max_memory_allocated() - before < 13 * grad.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_batch_with_dropout_agrees_across_back_ends(dtype):
    layer = HSTULayer(512, 4, 128, 128, dropout=0.1).to(DEVICE)
    x, results = batch([100, 0, 301] * 60, dtype, 512), []
    for kernel in KERNELS:
        torch.manual_seed(1)
        with use_kernel(kernel):
            results.append(step(layer, x))
    assert_all_match(*results, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_ways_for_large_batches_against_the_oracle(dtype, monkeypatch):
    monkeypatch.setattr("jagged.ops._layer.LARGE_PROJECTION", 0)
    monkeypatch.setattr("jagged.ops._layer.MANY_ITEMS", 0)
    for lengths in ([1], [70, 0, 57, 2]):
        check(WIDE_LAYER, Kernel.TRITON, Batch(lengths, dtype=dtype))
    check(WIDE_LAYER, Kernel.TRITON, Batch([3, 5, 2], dtype=dtype, nan_row=1), "reversed")
    unaligned = layer_case("unaligned", paper=False, dqk=5, dv=64, least_dim=256)
    check(unaligned, Kernel.TRITON, Batch([70, 3], dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("total", "hidden", "dim", "dtype", "rate", "affine"),
    [
        (40_001, 512, 512, torch.bfloat16, 0.3, True),
        (17_000, 64, 768, torch.float16, 0.1, False),
        (65, 704, 256, torch.bfloat16, 0, True),
    ],
)
def test_the_gate_within_a_matmul_against_the_oracle(total, hidden, dim, dtype, rate, affine):
    def random(*shape):
        return torch.randn(*shape, device=DEVICE).to(dtype)

    x, uvqk, matrix = random(total, dim), random(total, 3 * hidden), random(3 * hidden, dim) / 16
    a, norm = random(total, hidden), (random(hidden), random(hidden)) if affine else (None, None)
    a[1], a[2], a[3, 5] = a[1] + 200, 7, float("nan")  # A large mean, no spread, and a bad item
    gated_matmul = NORMS.choose("triton", x).gated_matmul_for(x, matrix, 3 * hidden)
    if gated_matmul is None:
        pytest.skip("that kernel needs Hopper")
    dropout, results = Dropout(torch.tensor([2**40 + 5], device=DEVICE) if rate else None, rate), []
    for _ in range(2):
        results.append(torch.empty_like(x))
        gated_matmul(results[-1], x, matrix, uvqk, a, *norm, dropout)
    u, exact = torch.nn.functional.silu(uvqk[:, :hidden].double()), a.double()
    weight, bias = (None if part is None else part.double() for part in norm)
    normed = torch.nn.functional.layer_norm(exact, [hidden], weight, bias, 1e-6)
    gated = torch.cat([u, exact, u * normed], 1)
    if rate:
        gated *= gains("pytorch", 2**40 + 5, rate, total, hidden).to(DEVICE)
    expected, fine = x + gated @ matrix.double(), torch.arange(total, device=DEVICE) != 3
    assert results[0][3].isnan().all()
    assert torch.equal(results[0][fine], results[1][fine])
    errors = (results[0] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors[fine].max() < torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "form must be", lambda: make_layer("research")),
        (ValueError, r"dropout must lie in \[0, 1\), got 1", lambda: make_layer(dropout=1)),
        (ValueError, "num_heads must be at least 1, got 0", lambda: HSTULayer(8, 0, 4, 4)),
        (TypeError, "dim must be an int, got float", lambda: HSTULayer(8.0, 1, 4, 4)),
        (ValueError, "max_l2_len must be at least 0", lambda: L2Layer(make_layer(), -1)),
        (TypeError, "x must be a JaggedTensor, got Tensor", lambda: make_layer()(torch.ones(2))),
        (ValueError, r"x must have shape \[total, 10\]", lambda: make_layer()(batch([2], dim=3))),
        (TypeError, "x must be torch.float32", lambda: make_layer()(batch([2], torch.float64))),
        (
            ValueError,
            r"num_targets must have shape \[2\], got \[3\]",
            lambda: make_layer()(x := batch([2, 1]), x.offsets),
        ),
        (
            ValueError,
            "needs both timestamps and query_times",
            lambda: make_layer("paper")(x := batch([2]), None, times_of(x)[0]),
        ),
        (
            ValueError,
            r"timestamps must have shape \[5\], got \[2\]",
            lambda: L2Layer(make_layer("paper"), 2)(batch([5]), None, *times_of(batch([2]))),
        ),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()
