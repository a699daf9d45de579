"""The kernels that attention picks by shape, and what no path may do: spread a NaN, or outgrow."""

import dataclasses
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from cases.attention import BIAS, attention_case, attention_oracle
from harness import DEVICE, Batch, assert_matches, check, leaves, run
from jagged import JaggedTensor, Kernel, ops
from jagged.ops._aten import AtenOnly
from jagged.ops._attention import Spec, visible
from jagged.ops._pytorch import attention as reference

CASES = {
    "causal": ((), {}),
    "full": ((), dict(causal=False)),
    "ranks": (("num_targets",), dict(max_attn_len=20, contextual_len=3)),
    "both ways": (("num_targets",), dict(causal=False, max_attn_len=70, contextual_len=66)),
    "spans": (("spans",), {}),
    "cached": (("query_offsets", "num_targets"), {}),
    "bias": (BIAS, {}),
    "all": (("num_targets", *BIAS), dict(causal=False, max_attn_len=20)),
    "softmax": ((), dict(softmax=True, causal=True)),
    "softmax window": (("num_targets",), dict(softmax=True, causal=True, max_attn_len=150)),
    "softmax across": (("query_offsets",), dict(softmax=True, causal=False)),
}


def case_named(name, heads=1):
    extras, options = CASES[name]
    return attention_case(name, extras, heads, **options)


@pytest.fixture
def paths(monkeypatch):
    """A function that makes any batch count as one of many short rows, or as a large one."""
    passes = pytest.importorskip("jagged.ops._triton.attention.passes", exc_type=ImportError)

    def force(crowded=False, large=False):
        monkeypatch.setattr(passes, "MANY_ROWS", 0 if crowded else 2**62)
        monkeypatch.setattr(passes, "SHORT_MEAN", 2**20)
        monkeypatch.setattr(passes, "LARGE", 0 if large else 2**62)

    return force


@pytest.mark.parametrize("name", ["causal", "full", "ranks", "spans", "softmax", "bias", "all"])
def test_short_rows_share_tiles_beside_long_ones(name, paths):
    paths(crowded=True)
    lengths = [3, 0, 1, 9, 66, 2, 17] + [64, 65, 5, 0, 200, 1] * (DEVICE == "cuda")
    check(case_named(name), Kernel.TRITON, Batch(lengths, (8,), torch.float16, torch.int32))


@pytest.mark.parametrize("name", ["ranks", "softmax", "bias"])
def test_wide_heads_leave_a_last_short_row_to_the_shared_tiles(name, paths):
    """Their programs take one task each, so there are some for the slots that no row uses."""
    paths(crowded=True)
    check(case_named(name), Kernel.TRITON, Batch([66, 2, 5], (72,)))


@pytest.mark.parametrize("name", ["causal", "softmax", "bias"])
def test_a_nan_never_leaves_its_row_in_a_shared_tile(name, paths):
    paths(crowded=True)
    check(case_named(name), Kernel.TRITON, Batch([3, 5, 2, 9], (8,), nan_row=1))


@pytest.mark.parametrize("size", [64, 128] if DEVICE == "cuda" else [4])
@pytest.mark.parametrize("name", ["ranks", "bias"])
def test_corrupt_offsets_stay_in_bounds_on_any_path(name, size, paths, monkeypatch, request):
    if name == "bias":  # Only in this mode do the tables' gradients repeat to the bit.
        request.getfixturevalue("deterministic")
    paths(crowded=True, large=True)
    case = case_named(name)
    good = case.inputs(Batch([3, 70, 0, 6], (size,), torch.float16))
    expected = run(case, Kernel.TRITON, leaves(good))
    with monkeypatch.context() as patch:
        patch.setattr("jagged.ops._core.checks.checks_contents", lambda *_: False)
        for offsets in ([0, 10**9, -5, 70, 2], [-(2**62), 79, 0, 79, 2**62]):
            run(case, Kernel.TRITON, leaves([*good[:3], torch.tensor(offsets), *good[4:]]))
    for after, before in zip(run(case, Kernel.TRITON, leaves(good)), expected, strict=True):
        assert torch.equal(after, before)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
@pytest.mark.parametrize("name", CASES)
@given(data=st.data())
def test_large_batches(name, size, dtype, paths, data):
    edges = st.sampled_from([0, 1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 257])
    lengths = data.draw(
        st.lists(edges | st.integers(0, 300), min_size=1, max_size=4), label="lengths"
    )
    paths(crowded=size == 64 and data.draw(st.booleans(), label="crowded"), large=True)
    check(case_named(name, 2), Kernel.TRITON, Batch(lengths, (size,), dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        ("causal", 256, torch.bfloat16),
        ("ranks", 192, torch.float16),
        ("softmax", 256, torch.float16),
    ],
)
def test_large_batches_of_wide_heads(name, size, dtype, paths):
    paths(large=True)
    lengths = [0, 1, 63, 129, 257, 128]
    check(case_named(name, 2), Kernel.TRITON, Batch(lengths, (size,), dtype))
    check(case_named(name, 2), Kernel.TRITON, Batch(lengths, (size,), dtype, nan_row=3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "heads", "size"),
    [
        ("causal", 3, 128),
        ("causal", 2, 64),
        ("causal", 2, 256),
        ("ranks", 2, 128),
        ("spans", 2, 128),
        ("cached", 2, 128),
        ("softmax", 2, 128),
    ],
)
def test_many_tasks_for_each_program_give_the_same_bits(name, heads, size):
    case, lengths = case_named(name, heads), [2000, *range(0, 700, 3)]
    tensors = case.inputs(Batch(lengths, (size,), torch.bfloat16))
    first, second = (run(case, Kernel.TRITON, leaves(tensors)) for _ in range(2))
    exact = leaves([x.double() if x.is_floating_point() else x for x in tensors])
    expected = run(case, Kernel.PYTORCH, exact)
    for one, other, wanted in zip(first, second, expected, strict=True):
        assert torch.equal(one, other)
        assert (one - wanted).norm() < 1e-2 * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", ["causal", "ranks", "spans", "softmax"])
def test_keys_that_a_query_does_not_see_get_exactly_none_of_its_gradient(name, size):
    case, query = case_named(name, 2), 70
    tensors = case.inputs(Batch([200], (size,), torch.bfloat16))
    results = []
    for kernel, dtype in ((Kernel.TRITON, torch.bfloat16), (Kernel.PYTORCH, torch.float64)):
        inputs = leaves([x.to(dtype) if x.is_floating_point() else x for x in tensors])
        loss = case.call(*inputs, kernel=kernel)[query].sum() * 2.0**40
        results.append([x.flatten(1).any(1) for x in torch.autograd.grad(loss, inputs[1:3])])
    for reached, expected in zip(*results, strict=True):
        assert not expected.all()
        assert torch.equal(reached, expected)


@pytest.mark.gpu
def test_no_path_compiles_after_the_first_call(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr("jagged.ops._core.ahead.ENABLED", True)
    case, compiled = case_named("causal", 2), []
    for lengths in ([5, 9], [3] * 1000 + [100], [4000] * 10):
        run(case, Kernel.TRITON, leaves(case.inputs(Batch(lengths, (64,), torch.float16))))
        hook = lambda **event: compiled.append(event["repr"])  # noqa: E731
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
    assert not compiled


@pytest.mark.gpu
@pytest.mark.parametrize("extras", [(), BIAS], ids=["plain", "biased"])
def test_an_unknown_triton_takes_the_plain_path(extras, paths, monkeypatch):
    paths(large=True)
    for name in ("launch.KNOWN_TRITON", "attention.settings.KNOWN_TRITON"):
        monkeypatch.setattr(f"jagged.ops._triton.{name}", False)
    settings = pytest.importorskip("jagged.ops._triton.attention.settings")
    monkeypatch.setattr(settings, "_configure", settings._configure.__wrapped__)  # Uncached
    monkeypatch.setattr("jagged.ops._triton.attention.passes._gluon_parts", None)
    check(attention_case("plain", extras), Kernel.TRITON, Batch([150, 3], (64,), torch.float16))


@pytest.mark.gpu
def test_a_new_threads_first_call():
    x = torch.randn(300, 2, 64, device=DEVICE, dtype=torch.float16)
    offsets, matrices = torch.tensor([0, 300], device=DEVICE), x[:64, :1].transpose(0, 1).clone()
    for call in (
        lambda: ops.hstu_attention(x, x, x, offsets, alpha=0.1, scale=0.1),
        lambda: JaggedTensor(x[:, 0], offsets).bmm(matrices).values,
    ):
        results = [call()]
        call()  # Its memory is then at hand, so the thread makes no CUDA call to allocate.
        thread = threading.Thread(target=lambda r=results, c=call: r.append(c()))
        thread.start()
        thread.join()
        assert len(results) == 2
        assert torch.equal(*results)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("kind", ["silu", "bias", "softmax"])
@pytest.mark.parametrize("path", ["pytorch", "aten", "triton", "crowded", "large"])
def test_a_bad_candidate_spoils_only_its_own_output(path, kind, bad, request):
    if path in ("crowded", "large"):
        if path == "large" and (kind == "bias" or DEVICE != "cuda"):
            pytest.skip("that is the plain Triton path")
        request.getfixturevalue("paths")(**{path: True})
    options = dict(softmax=True, causal=True) if kind == "softmax" else {}
    case = attention_case(kind, ("num_targets", *BIAS * (kind == "bias")), **options)
    tensors = list(case.inputs(Batch([4, 3], (64 if path == "large" else 4,), torch.float16)))
    tensors[4] = torch.tensor([2, 0])
    expected = case.oracle(*(x.double() if x.is_floating_point() else x for x in tensors))
    for operand in range(3):
        inputs = [x.to(DEVICE, copy=True) for x in tensors]
        inputs[operand][3] = bad
        kernel = Kernel.PYTORCH if path in ("pytorch", "aten") else Kernel.TRITON
        with AtenOnly() if path == "aten" else torch.no_grad():
            out = case.call(*inputs, kernel=kernel)
        others = [0, 1, 2, 4, 5, 6]
        assert_matches(out[others], expected[others], torch.float16)
        assert not out[3].isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 256])
def test_a_bad_candidate_in_the_last_of_many_rows_spoils_no_other(size, paths):
    """There are more tasks to do again than programs to do them."""
    paths(large=True)
    case, lengths = attention_case("many", ("num_targets",), heads=2), [5] * 2000
    inputs = [x.to(DEVICE) for x in case.inputs(Batch(lengths, (size,), torch.float16))]
    inputs[4].fill_(2)
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    expected = case.call(*exact, kernel=Kernel.PYTORCH)
    inputs[2][-1] = float("nan")
    out = case.call(*inputs, kernel=Kernel.TRITON)
    assert_matches(out[:-1], expected[:-1], torch.float16)
    assert out[-1].isnan().all()


@pytest.mark.parametrize("kernel", [Kernel.TRITON, Kernel.PYTORCH])
def test_tiles_between_a_masks_runs_are_skipped_and_none_is_lost(kernel):
    """Early keys are seen by the context, by their neighbours and by the end of the row."""
    length = 1500 if DEVICE == "cuda" else 330
    batch = Batch([length], (4,), torch.float16)
    rows = JaggedTensor(torch.zeros(length), torch.tensor([0, length]))
    spans = jagged.masks.hstu(rows, torch.tensor([3]), 2, 10, 4)
    case = attention_case("runs", ("spans",), heads=1)
    inputs = [*case.inputs(batch)[:4], spans]
    check(dataclasses.replace(case, inputs=lambda _: inputs), kernel, batch)


@pytest.mark.parametrize("candidates", [False, True], ids=["window", "candidates"])
def test_pytorchs_work_follows_the_visible_pairs(candidates, monkeypatch):
    pairs, logits = [], reference._logits

    def counted(*args):
        result = logits(*args)
        pairs[-1] += result.numel()
        return result

    monkeypatch.setattr(reference, "_logits", counted)
    for count in (1_600, 16_000):
        x, offsets = torch.randn(count, 1, 4), torch.tensor([0, count])
        targets = dict(num_targets=torch.tensor([count - 100]))
        pairs.append(0)
        mask = targets if candidates else dict(max_attn_len=16)
        ops.hstu_attention(x, x, x, offsets, alpha=1.0, scale=1.0, **mask)
    assert 8 < pairs[1] / pairs[0] < 12


def test_a_query_that_sees_nothing_gives_zero():
    q = JaggedTensor.from_lengths(torch.randn(3, 1, 4, device=DEVICE, requires_grad=True), [2, 1])
    k = JaggedTensor.from_lengths(torch.randn(2, 1, 4, device=DEVICE), [0, 2])
    out = jagged.attention(q, k, k).values
    exact = [x.detach().cpu().double() for x in (q.values, k.values, k.values)]
    options = dict(alpha=0.5, scale=1, softmax=True, causal=False, query_offsets=q.offsets.cpu())
    assert_matches(out, attention_oracle(*exact, k.offsets.cpu(), **options), torch.float32)
    assert not out[:2].any()
    assert not torch.autograd.grad(out.sum(), q.values)[0][:2].any()


@pytest.mark.parametrize("mask", ["causal", "window", "three runs"])
def test_a_plan_gives_each_part_the_tiles_that_it_sees_and_no_more(mask):
    passes = pytest.importorskip("jagged.ops._triton.attention.passes", exc_type=ImportError)
    length, offsets = 900, torch.tensor([0, 900], device=DEVICE)
    x = torch.zeros(length, 1, 16, device=DEVICE)
    options = {"causal": (), "window": (None, 0, 100), "three runs": ([30], 2, 100, 20)}[mask]
    spans = jagged.masks.hstu(JaggedTensor(x, offsets), *options)
    seen = visible(spans[None], torch.arange(length, device=DEVICE)[None])[0].cpu()
    spec = Spec(offsets, *[None] * 6, 1.0, 1.0, True, 0, 0, None if mask == "causal" else spans)
    problem, plan = passes._Problem(x, x, x, spec, None), passes._NO_PLAN
    for task, pairs, sides in (("dq", seen, (192, 64)), ("dkv", seen.T, (64, 128))):
        tiles = dict(QUERIES=sides[0], KEYS=sides[1], PLANNED=192, PASS=task)
        config, held = passes.for_kernel(problem.config, **tiles), max(sides)
        plan = problem.plan(problem.slots(task, held), config, plan)
        records = plan.records[passes.HEADER.value :].view(plan.count, -1).tolist()
        covered = torch.zeros_like(pairs)
        for record in records[: -(-length // held)]:
            asked, _, first, _, origin, turn, jump, last_turn, last_jump = record[3:12]
            for part in range(min(held, asked - first + 63) // 64):
                *_, whole_start, whole_end, begin, end = record[12 + 8 * part : 20 + 8 * part]
                lines, idle = slice(first + 64 * part, first + 64 * part + 64), 0
                for step in range(begin, end):
                    at = origin + 64 * step + jump * (step >= turn)
                    at += last_jump * (step >= last_turn)
                    tile = pairs[lines, at : at + 64]
                    assert tile.all() or not whole_start <= at <= whole_end - 64
                    assert not covered[lines, at : at + 64].any()
                    covered[lines, at : at + 64] = True
                    idle += not tile.any()
                # The walk is the whole tile's, so between its runs it has what other parts see.
                assert idle == 0 or mask == "three runs"
        assert not (pairs & ~covered).any()
        assert mask == "causal" or covered.sum() < 0.4 * length**2
