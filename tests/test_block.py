"""HSTUBlock, and stacks of any modules."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import linear, silu

import jagged
from cases.norms import gated, gated_case, norm_case, normalized, rotated
from harness import DEVICE, Batch, assert_matches, check, leaves
from jagged import JaggedTensor, ops
from jagged.modules import HSTUBlock, HSTUStack, HyperConnection, L2Layer, Truncate
from layers import DIM, KERNELS, assert_all_match, batch, make_layer, times_of

LENGTHS, TARGETS = [7, 0, 4], [2, 0, 1]
each_kernel = pytest.mark.parametrize("kernel", KERNELS)
KINDS = [
    {"norm": "group"},
    {"norm": "rms", "rotary": True, "max_attn_len": 2},
    {"attention": "softmax", "rotary": True},
    {"attention": "softmax", "contextual_len": 2},
]
each_kind = pytest.mark.parametrize("options", KINDS, ids=lambda kind: "-".join(kind))


def make_block(**options):
    block = HSTUBlock(DIM, 2, 4, 6, scale=0.25, **options)
    for name, parameter in block.named_parameters():
        nn.init.normal_(parameter, "norm.weight" in name, 0.3)
    return block.to(DEVICE)


def targets():
    return torch.tensor(TARGETS, device=DEVICE)


def oracle_row(block, x, candidates):
    def norm(child):
        return child.weight, 0 if child.bias is None else child.bias, child.norm

    n, history = len(x), len(x) - candidates
    uvqk = linear(normalized(x, *norm(block.input_norm)), block.uvqk.weight, block.uvqk.bias)
    u, *heads = uvqk.split([12, 12, 8, 8], 1)
    v, q, k = (part.unflatten(1, (2, -1)) for part in heads)
    places = torch.arange(n, device=DEVICE).clamp(max=history)
    if block.rotary:
        q, k = rotated(q, places), rotated(k, places)
    i, j = places[:, None], places[None, :]
    seen = (j < i) | ((i < block.contextual_len) & (j < history))
    seen = (seen & (i - j <= (block.max_attn_len or n))) | torch.eye(n, dtype=bool, device=DEVICE)
    logits = torch.einsum("ihd,jhd->hij", q, k) / 2
    weights = silu(logits) * seen * 0.25
    if block.attention == "softmax":
        weights = logits.masked_fill(~seen, -torch.inf).softmax(2)
    a = torch.einsum("hij,jhd->ihd", weights, v).flatten(1)
    return x + linear(gated(a, u, *norm(block.output_norm), True), block.output.weight)


def step(module, x, *args, **kwargs):
    out = module(x, *args, **kwargs).values
    return out, *torch.autograd.grad(out.sin().sum(), [x.values, *module.parameters()])


@each_kernel
@pytest.mark.parametrize("norm", ["layer", "rms", "group"])
def test_every_norm_alone_and_gated(norm, kernel):
    for case in (norm_case(norm), gated_case(norm, False), gated_case(norm, True)):
        check(case, kernel, Batch([170, 3], (20,)))


@pytest.mark.parametrize("norm", ["layer", "group"])
def test_dropout_is_alike_on_both_back_ends_and_in_the_backward(norm):
    inputs, results = leaves(gated_case(norm, True).inputs(Batch([60], (20,)))), []
    for kernel in KERNELS:
        torch.manual_seed(1)
        out = ops.gated_norm(*inputs, norm=norm, dropout=0.25, concat=True, kernel=kernel)
        results.append((out, *torch.autograd.grad(out.sin().sum(), inputs)))
    kept = out != 0
    expected = gated(*inputs, norm, True) * kept / 0.75
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    expected = (expected, *torch.autograd.grad(expected.sin().sum(), inputs))
    for found in results:
        assert_all_match(found, expected)


@each_kernel
def test_rotary_is_exact_at_unix_times(kernel):
    x, places = torch.randn(3, 2, 8, device=DEVICE), torch.arange(3, device=DEVICE) + 1_700_000_000
    assert_matches(ops.rotary(x, places, kernel=kernel), rotated(x, places), torch.float32)


@each_kernel
@each_kind
def test_against_one_row_at_a_time(options, kernel):
    block, x = make_block(**options), batch(LENGTHS)
    with jagged.use_kernel(kernel):
        found = step(block, x, targets())
    exact = copy.deepcopy(block).double()
    rows = [oracle_row(exact, row, n) for row, n in zip(x.double(), TARGETS, strict=True)]
    out = torch.cat(rows)
    grads = torch.autograd.grad(out.sin().sum(), [x.values, *exact.parameters()])
    assert_all_match(found, (out, *grads))


@pytest.mark.parametrize("autocast", [False, True])
def test_from_layer_gives_the_layers_results_dropout_included(autocast):
    layer, x, results = make_layer(dropout=0.3, contextual_len=1), batch(LENGTHS), []
    block = HSTUBlock.from_layer(layer)
    for module in (layer, block):
        torch.manual_seed(3)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            results.append(module(x, targets()).values)
    assert results[1].dtype == torch.float32
    assert_matches(*results, torch.bfloat16 if autocast else torch.float32)
    assert block.input_norm.weight.data_ptr() != layer.input_norm_weight.data_ptr()
    with pytest.raises(ValueError, match=r"layer\.form must be \"production\", got 'paper'"):
        HSTUBlock.from_layer(make_layer("paper"))


@pytest.mark.parametrize("child", ["input_norm", "uvqk", "output_norm", "output"])
def test_a_hook_and_a_wrapper_see_a_childs_own_result(child):
    block, x = make_block(), batch(LENGTHS)
    hooked, wrapped, doubled = (copy.deepcopy(block) for _ in range(3))
    getattr(hooked, child).register_forward_hook(lambda module, args, out: 2 * out)
    twice = nn.Identity()
    twice.forward = lambda out: 2 * out
    setattr(wrapped, child, nn.Sequential(getattr(wrapped, child), twice))
    for parameter in getattr(doubled, child).parameters():
        parameter.detach().mul_(2)
    for changed in (hooked, wrapped):
        assert_all_match(step(changed, x)[:2], step(doubled, x)[:2])


@each_kind
def test_spans_that_spell_the_causal_mask(options):
    own = {name: options.get(name, 0) for name in ("contextual_len", "max_attn_len")}
    block, x = make_block(**options), batch(LENGTHS)
    other = make_block(**options | {"contextual_len": 1, "max_attn_len": 1})  # Spans replace these.
    other.load_state_dict(block.state_dict())
    spans = jagged.masks.hstu(x, **own)
    for stack in (HSTUStack([other]), torch.fx.symbolic_trace(HSTUStack([other]))):
        assert_matches(stack(x, spans=spans).values, block(x).values, torch.float32)
    with pytest.raises(ValueError, match="spans must be the only mask"):
        block(x, targets(), spans=spans)


@each_kind
def test_a_cache_gives_the_forwards_results(options):
    stack = HSTUStack([make_block(**options), make_layer(), make_block(**options)])
    history, events, candidates = batch([4, 2, 3]), batch([2, 0, 1]), batch([3, 1, 0])
    whole = stack(history.concat(events).concat(candidates), candidates.lengths)
    if "contextual_len" in options:
        cache = stack.encode(history.concat(events))[1]
    else:
        cache = stack.append(stack.encode(history)[1], events)[1]
    expected = whole.tail(candidates.lengths).values
    assert_matches(stack.score(cache, candidates).values, expected, torch.float32)


class Renamed(nn.Module):
    def forward(self, x, count, when, asked):
        return x + x.with_values(asked - when)[..., None] / 1e4


class Reordered(nn.Module):
    def forward(self, x, query_times, timestamps, num_targets):
        return Renamed()(x, num_targets, timestamps, query_times)


class Variadic(nn.Module):
    def forward(self, *args):
        return Renamed()(*args)


def test_a_stack_looks_through_torchs_wrappers():
    linear, x = nn.Linear(DIM, DIM).to(DEVICE), batch(LENGTHS)
    arguments = (targets(), *times_of(x))
    found = HSTUStack([checkpoint_wrapper(linear), Variadic()])(x, *arguments)
    assert jagged.equal(found, Renamed()(linear(x), *arguments))


def test_a_stack_gives_each_module_the_arguments_that_it_takes():
    mlp = nn.Sequential(nn.Linear(DIM, DIM), nn.SiLU()).to(DEVICE)
    block, x = make_block(contextual_len=1), batch(LENGTHS)
    arguments = (targets(), *times_of(x))
    found = HSTUStack([mlp, Renamed(), Reordered(), L2Layer(block, 2)])(x, *arguments)
    moved = Renamed()(Renamed()(mlp(x), *arguments), *arguments)
    old, recent = moved.split_l2(2, 1, targets())
    assert_matches(found.values, old.concat_l2(block(recent, targets()), 1).values, torch.float32)
    hyper = HyperConnection(mlp, DIM, 2).to(DEVICE)
    streams = hyper.expand(x)
    assert jagged.equal(HSTUStack([hyper])(streams, *arguments), hyper(streams))
    with pytest.raises(ValueError, match="spans must be None, as Renamed takes none"):
        HSTUStack([Renamed()])(x, None, *arguments[1:], spans=jagged.masks.hstu(x))


@pytest.mark.parametrize("nested", [False, True])
def test_after_a_truncate_layers_get_the_times_that_are_left(nested):
    first, last, x = make_layer("paper"), make_layer("paper"), batch(LENGTHS)
    cuts = [Truncate(3, 1), Truncate(2, 1)]
    stack = HSTUStack([HSTUStack([first, *cuts]), last] if nested else [first, *cuts, last])
    times, kept = times_of(x), [0, 3, 4, 5, 6, 7, 8, 9, 10]
    short = JaggedTensor.from_lengths(first(x, targets(), *times).values[kept], [5, 0, 4])
    expected = last(short, targets(), *(part[kept] for part in times))
    found = stack(x, targets(), x.with_values(times[0]), times[1])
    assert found.lengths.tolist() == [5, 0, 4]
    assert_matches(found.values, expected.values, torch.float32)


def test_spans_follow_the_items_past_a_truncate_and_into_an_l2_layer():
    block, x = make_block(contextual_len=1), batch(LENGTHS)
    spans = jagged.masks.semi_local(x, 2, 1)
    old, recent = x.split_l2(3, 1)
    expected = block(recent, spans=jagged.masks.semi_local(recent, 2, 1))
    found = HSTUStack([Truncate(3, 1), block])(x, spans=spans)
    assert_matches(found.values, expected.values, torch.float32)
    found = HSTUStack([L2Layer(block, 3)])(x, spans=spans)
    assert_matches(found.values, old.concat_l2(expected, 1).values, torch.float32)


@pytest.mark.gpu
@each_kind
def test_a_step_never_syncs(options):
    block, x, counts = make_block(dropout=0.1, **options), batch(LENGTHS), targets()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(block, x, counts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def test_errors():
    for options, message in (
        ({"norm": "batch"}, "norm must be"),
        ({"attention": ""}, "attention must"),
    ):
        with pytest.raises(ValueError, match=message):
            make_block(**options)
    with pytest.raises(ValueError, match=r"x must have shape \[total, 10\], got \[2, 3\]"):
        make_block()(batch([2], dim=3))
    x = torch.ones(2, 6)
    with pytest.raises(ValueError, match="the groups must divide the width, 6, got 4"):
        ops.item_norm(x, torch.ones(4), norm="group")
    with pytest.raises(ValueError, match=r"gate must have shape \[2, 6\], got \[2, 5\]"):
        ops.gated_norm(x, x[:, :5])
    with pytest.raises(ValueError, match=r"dropout must lie in \[0, 1\), got 1"):
        ops.gated_norm(x, x, dropout=1.0)
