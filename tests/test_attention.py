"""HSTU attention's masks, bias and errors. The suites over all cases cover the rest."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cases.attention import BIAS, attention_case
from harness import DEVICE, Batch, assert_matches, check
from jagged import Kernel, ops
from jagged.ops._attention import Spec

both_kernels = pytest.mark.parametrize("kernel", [Kernel.TRITON, Kernel.PYTORCH])


@both_kernels
@pytest.mark.parametrize("causal", [True, False])
@given(data=st.data())
def test_masks_in_any_combination(kernel, causal, data):
    extras = [name for name in ("num_targets", "query_offsets") if data.draw(st.booleans(), name)]
    case = attention_case(
        "masks",
        extras,
        heads=1,
        causal=causal,
        max_attn_len=data.draw(st.sampled_from([0, 1, 20, 70]), label="max_attn_len"),
        contextual_len=data.draw(st.sampled_from([0, 1, 5, 45]), label="contextual_len"),
    )
    lengths = [
        data.draw(st.integers(60, 170 if DEVICE == "cuda" else 110), label="long"),
        data.draw(st.integers(0, 6), label="short"),
    ]
    check(case, kernel, Batch(lengths, (4,), seed=data.draw(st.integers(0, 99), label="seed")))


@both_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("tables", [BIAS[:1], BIAS[1:]], ids=["position", "time"])
def test_either_bias_alone_and_far_past_the_table(kernel, tables, dtype):
    check(
        attention_case("bias", tables, heads=1, causal=False),
        kernel,
        Batch([140 if DEVICE == "cuda" or dtype == torch.float16 else 70], (8,), dtype),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bursts_of_events_whose_tiles_lie_in_one_bucket(dtype, monkeypatch):
    def bursts(batch, count):
        return 1_500_000_000 + torch.arange(count) // 100 * 90_000 + torch.arange(count)

    monkeypatch.setattr("cases.attention.times", bursts)
    case = attention_case("bursts", BIAS[1:], heads=1, causal=False)
    check(case, Kernel.TRITON, Batch([200], (8,), dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bias_gradients_in_deterministic_mode(dtype, deterministic):
    check(attention_case("bias", BIAS), Kernel.TRITON, Batch([70, 3], (8,), dtype))


@both_kernels
def test_a_nan_row_spoils_only_the_table_entries_that_it_reads(kernel):
    batch = Batch([3, 5, 2], (16,), torch.float16, nan_row=1)
    check(attention_case("bias", BIAS, heads=1, causal=False), kernel, batch)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("extras", [(), ("num_targets", *BIAS)], ids=["plain", "biased"])
def test_every_tiling(size, dtype, extras):
    check(attention_case("sizes", extras), Kernel.TRITON, Batch([333, 0, 64], (size,), dtype))


@pytest.mark.parametrize(("heads", "size"), [(4, 8), (6, 32), (3, 64), (2, 64), (2, 50)])
def test_heads_that_share_a_program(heads, size):
    lengths = [200, 0, 65] if DEVICE == "cuda" else [40, 0, 3]
    check(
        attention_case("heads", BIAS, heads), Kernel.TRITON, Batch(lengths, (size,), torch.float16)
    )


@both_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("start", [1_700_000_001, 1_700_000_001 * 10**9 + 1, -(2**63)])
def test_time_buckets_are_exact_at_their_edges(kernel, dtype, start):
    edges = (torch.arange(1, 131, dtype=torch.float64) * 0.301).exp().ceil().long()
    margins = edges >> 45  # Beyond 2**45, float64's logarithm cannot tell neighbours apart.
    gaps = torch.cat([edges - 1 - margins, edges + margins, torch.tensor([0, 2**62])])
    buckets = (gaps.double().clamp(min=1).log() / 0.301).floor().clamp(max=128)
    q = torch.zeros(len(gaps), 1, 1, device=DEVICE, dtype=dtype)
    table = torch.arange(129.0, device=DEVICE, requires_grad=True)
    now = torch.full_like(gaps, start, device=DEVICE)
    out = ops.hstu_attention(
        *(q, q, q + 1, torch.tensor([0, len(gaps)], device=DEVICE)),
        num_targets=torch.tensor([len(gaps)], device=DEVICE),  # Each item sees only itself.
        alpha=1.0,
        scale=1.0,
        time_bias=table,
        timestamps=now,
        query_times=now + gaps.to(DEVICE),
        kernel=kernel,
    )
    exact = torch.arange(129, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.silu(exact[buckets.long()])
    assert_matches(out.flatten(), expected, dtype)
    assert_matches(*torch.autograd.grad([out.sum(), expected.sum()], [table, exact]), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("now", "sign"), [(0, 1), (1_700_000_001, 1), (2**31 - 35, -1), (2**62 + 1, -1)]
)
def test_time_buckets_are_exact_in_tiles_that_straddle_an_edge(now, sign, dtype):
    firsts = torch.tensor([[17], [30], [55], [71], [72]], dtype=torch.float64)  # 2**31 lies in 71.
    edges = (firsts * 0.301).exp().ceil().long()
    items = torch.arange(70)
    made = (now + items).expand(len(edges), -1)
    asked = now + sign * edges + items
    buckets = ((asked[:, :, None] - made[:, None]).abs().double().log() / 0.301).floor().long()
    # SiLU is the identity from 32 on, and 0 at 0: results count the pairs in odd buckets.
    table = (torch.arange(129.0, device=DEVICE) % 2 * 32).requires_grad_()
    q = torch.zeros(made.numel(), 1, 1, device=DEVICE, dtype=dtype)
    v = (q + 1).requires_grad_()
    out = ops.hstu_attention(
        *(q, q, v, torch.arange(len(edges) + 1, device=DEVICE) * len(items)),
        alpha=1.0,
        scale=1 / 32,
        causal=False,
        time_bias=table,
        timestamps=made.flatten().to(DEVICE),
        query_times=asked.flatten().to(DEVICE),
        kernel=Kernel.TRITON,
    )
    dv, d_table = torch.autograd.grad(out.sum(), (v, table))
    assert out.flatten().round().tolist() == (buckets % 2).sum(2).flatten().tolist()
    assert dv.flatten().round().tolist() == (buckets % 2).sum(1).flatten().tolist()
    slopes = torch.where(table == 0, 0.5, 1)
    counts = buckets.flatten().bincount(minlength=129)
    assert (32 * d_table / slopes).round().tolist() == counts.tolist()


@both_kernels
def test_a_gap_too_wide_for_int64_lies_in_the_last_bucket(kernel):
    q, times = torch.zeros(1, 1, 1, device=DEVICE), torch.tensor([2**63 - 1], device=DEVICE)
    bias = dict(time_bias=torch.arange(129.0, device=DEVICE), timestamps=-times, query_times=times)
    offsets = torch.tensor([0, 1], device=DEVICE)
    out = ops.hstu_attention(q, q, q + 1, offsets, alpha=1.0, scale=1.0, kernel=kernel, **bias)
    assert out.item() == pytest.approx(128)


@both_kernels
@pytest.mark.parametrize("offsets", [[0, 2], [0, 2, 9]])
def test_a_score_does_not_depend_on_the_batch(kernel, offsets):
    x = torch.ones(offsets[-1], 1, 1, device=DEVICE)
    offsets = torch.tensor(offsets, device=DEVICE)
    out = ops.hstu_attention(x, x, x, offsets, alpha=1, scale=1 / 4, kernel=kernel)
    assert out.flatten()[:2].tolist() == pytest.approx([0.1828, 0.3655], abs=1e-4)


@pytest.mark.gpu
def test_slices_of_one_projection_are_not_copied():
    q, k, v = torch.randn(4096, 3, 4, 64, device=DEVICE, dtype=torch.bfloat16).unbind(1)
    offsets = torch.tensor([0, 4096], device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.hstu_attention(q, k, v, offsets, alpha=0.1, scale=0.01)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_targets": [3, 2]}, "num_targets must count no more than a row's 1 items, got 2"),
        ({"query_offsets": [0, 2, 4]}, "query_offsets must count no more than"),
        ({"position_bias": [0.0, 0.0]}, "position_bias must have an odd length"),
        ({"time_bias": [0.0] * 129}, "time_bias needs both timestamps and query_times"),
        ({"time_bias": [0.0] * 3}, r"time_bias must have shape \[129\]"),
        ({"spans": [[0] * 4] * 3}, r"spans must have shape \[4, 4\]"),
        ({"spans": [[0] * 4] * 4, "num_targets": [0, 0]}, "only mask, got num_targets too"),
        ({"timestamps": [0] * 4}, "need a time_bias"),
    ],
)
def test_bad_options(options, message):
    x, tensors = torch.ones(4, 1, 2), {name: torch.tensor(v) for name, v in options.items()}
    with pytest.raises(ValueError, match=message):
        ops.hstu_attention(x, x, x, torch.tensor([0, 3, 4]), alpha=1.0, scale=1.0, **tensors)


@pytest.mark.parametrize("start", [-500, 1_700_000_000, 2**62])
def test_each_run_of_times_gets_tight_bounds(start):
    bias = pytest.importorskip("jagged.ops._triton.attention.bias", exc_type=ImportError)
    times = torch.randint(10**6, (2, 300), device=DEVICE) + start
    x, table = torch.zeros(300, 1, 4, device=DEVICE), torch.zeros(129, device=DEVICE)
    spec = Spec(None, None, None, None, table, *times, 1.0, 1.0, True, 0, 0, None)
    bounds = bias.prepare(spec, x, x).times.chunk(2)[1].view(torch.float32).view(-1, 2).tolist()
    flat = times.flatten().tolist()
    for first, (low, high) in enumerate(bounds[: len(flat)]):
        run = flat[first : first + 32]
        slack = max(map(abs, run)) * 2**-22
        assert min(run) - slack <= low <= min(run)
        assert max(run) <= high <= max(run) + slack


def test_head_size_limit():
    x, offsets = torch.ones(1, 1, 257, device=DEVICE), torch.tensor([0, 1], device=DEVICE)
    with pytest.raises(ValueError, match="head sizes up to 256, got 257"):
        ops.hstu_attention(x, x, x, offsets, alpha=1.0, scale=1.0, kernel=Kernel.TRITON)
