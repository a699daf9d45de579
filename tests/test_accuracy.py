"""Masked rows, long sums and unsigned integers, on every back end and in the ATen forms."""

import contextlib
import math

import pytest
import torch

import jagged
from harness import DEVICE
from jagged import JaggedTensor, Kernel, ops
from jagged.ops._aten import AtenOnly

INF, MILLION = math.inf, 1_000_000
# Triton's interpreter would take minutes over a million items.
LONG = ["pytorch", "fbgemm", "aten", pytest.param("triton", marks=pytest.mark.gpu)]
every_backend = pytest.mark.parametrize("name", ["triton", "pytorch", "fbgemm", "aten"])


@contextlib.contextmanager
def backend(name):
    with AtenOnly() if name == "aten" else jagged.use_kernel(Kernel(name)):
        yield


def rows(lists, dtype=None):
    return JaggedTensor.from_list(lists, dtype=dtype, device=DEVICE)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, torch.full_like(actual, expected), rtol=1e-6, atol=0)


@every_backend
def test_a_row_that_is_all_masked(name):
    x = rows([[-INF, -INF], [0, -INF, 0], [-INF] * 40]).requires_grad_(name != "aten")
    with backend(name):
        shares, logs, sums = x.softmax(), x.log_softmax(), x.logsumexp()
    half = pytest.approx(-math.log(2))
    assert shares.tolist() == [[0, 0], [0.5, 0, 0.5], [0] * 40]
    assert logs.tolist() == [[-INF, -INF], [half, -INF, half], [-INF] * 40]
    assert (-sums).tolist() == [INF, half, INF]
    if name == "aten":  # It is for inference.
        return
    for out, middle in (
        (shares.values, [-0.5, 0, 0.5]),
        (logs.values, [-2.5, 3, -0.5]),
        (sums, [0.5, 0, 0.5]),
    ):
        upstream = torch.arange(len(out), dtype=out.dtype, device=DEVICE)
        (grad,) = torch.autograd.grad(out, x.values, upstream)
        assert x.with_values(grad).tolist() == [[0, 0], pytest.approx(middle), [0] * 40]


@every_backend
def test_logsumexp_of_huge_items(name):
    with backend(name):
        sums = rows([[INF, 0, INF], [1e30, 1e30], [], [math.nan, INF]]).logsumexp().tolist()
    assert sums == pytest.approx([INF, 1e30, -INF, math.nan], nan_ok=True)


@pytest.mark.parametrize("name", LONG)
def test_long_sums_are_as_accurate_as_torchs(name):
    tenths = torch.full((MILLION + 1,), 0.1, device=DEVICE)
    x = JaggedTensor.from_lengths(tenths, [1, MILLION])
    logits = x.with_values(torch.arange(MILLION + 1, device=DEVICE) % 2 * 0.3)
    slots = torch.zeros(1, MILLION + 1, dtype=torch.int64, device=DEVICE)
    total = MILLION / 2 * (1 + math.exp(0.3))
    with backend(name):
        assert_near(x.mean(), 0.1)
        assert_near(x.cumsum().values[-1], 1e5)
        assert_near(logits.var(0)[1], 0.15**2)
        assert_near(logits.logsumexp()[1], math.log(total))
        assert_near(logits.softmax().values[2::2], 1 / total)
        assert_near(ops.grouped_scatter_sum(tenths[None], slots, 1), 0.1 * (MILLION + 1))


@pytest.mark.parametrize("name", ["pytorch", "fbgemm"])
def test_long_sums_in_gradients(name):
    count = 20_000
    zeros = torch.zeros(count, dtype=torch.int64, device=DEVICE)
    one = JaggedTensor.from_lengths(torch.ones(1, 1, device=DEVICE), [1])
    long = JaggedTensor.from_lengths(zeros[:, None].float(), [count])
    skewed = JaggedTensor.from_lengths(long.values + 1, [count] + [0] * count)
    for call in (
        lambda w: long.broadcast(w),
        lambda w: (long + 1) * w,
        lambda w: (long + 1).dot(w),
        lambda w: one.with_values(w).select(zeros),
        lambda w: one.with_values(w).gather(long.with_values(zeros)),
        lambda w: skewed.bmm(w.expand(count + 1, 1, 1)),
    ):
        weight = torch.ones(1, 1, device=DEVICE, requires_grad=True)
        with backend(name):
            out = call(weight).values
        assert_near(torch.autograd.grad(out, weight, torch.full_like(out, 0.1))[0], count / 10)
    with backend(name):
        shares = long.requires_grad_().softmax().values
    (grad,) = torch.autograd.grad(shares, long.values, torch.full_like(shares, 0.1))
    assert grad.abs().max() <= 1e-6 * 0.1 / count


@pytest.mark.parametrize(
    "call",
    [
        lambda q, table, ids: ops.top_items(q, table, 1)[0],
        lambda q, table, ids: ops.softmax_loss(q, table, ids),
        lambda q, table, ids: ops.sampled_softmax_loss(q, table, ids, ids[:, None] + 1),
        lambda q, table, ids: ops.sampled_softmax_loss(q, table, ids, ids[:1] + 1),
        lambda q, table, ids: ops.hstu_attention(
            *[q[:300, None]] * 3,
            ids.new_tensor([0, 300]),
            alpha=1,
            scale=1,
            position_bias=table[:, 0],
        ),
    ],
    ids=["top_items", "softmax_loss", "sampled", "shared_negatives", "position_bias"],
)
def test_a_popular_entrys_gradient_on_a_cpu(call):
    def gradient(dtype):
        table = torch.tensor([[1], [0.5], [0.25]], dtype=dtype, device="cpu", requires_grad=True)
        queries = table.new_full((30_000, 1), 0.1)
        out = call(queries, table, queries[:, 0].long())
        return torch.autograd.grad(out.sum(), table)[0].double()

    torch.testing.assert_close(gradient(torch.float32), gradient(torch.float64), rtol=5e-6, atol=0)


@pytest.mark.parametrize("name", ["triton", "pytorch", "aten"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_integers(dtype, name):
    top = torch.iinfo(dtype).max
    values = torch.tensor([7, 8, top, 0, top - 1], dtype=dtype, device=DEVICE)
    x = JaggedTensor.from_lengths(values, [2, 0, 3])
    slots = torch.tensor([[0, 0, 2, 2, 2]], device=DEVICE)
    with backend(name):
        assert (x.max().tolist(), x.min().tolist()) == ([8, 0, top], [7, 0, 0])
        assert (x.argmax().tolist(), x.argmin().tolist()) == ([1, -1, 0], [0, -1, 1])
        assert (x.any().tolist(), x.all().tolist()) == ([True, False, True], [True, True, False])
        assert (x.sum()[0], x.cumsum().values[1]) == (15, 15)
        assert ops.grouped_scatter_max(values[None], slots, 3).tolist() == [[8, 0, top]]
        assert x.sort().values.tolist() == [[7, 8], [], [0, top - 1, top]]
        assert x.topk(1).values.tolist() == [[8], [], [top]]
        assert x.shift(1, 9).isin(x).tolist() == [[False, True], [], [False, True, True]]
        assert x.concat(x).unique().tolist() == x.tolist()


@pytest.mark.parametrize("name", ["triton", "pytorch", "aten"])
@pytest.mark.parametrize("neighbour", [1e30, math.nan, INF])
def test_no_other_row_affects_a_running_sum(neighbour, name):
    row = torch.randn(1500, device=DEVICE)
    with backend(name):
        alone = JaggedTensor.from_list([row]).cumsum().values
        beside = JaggedTensor.from_list([row.new_full((777,), neighbour), row]).cumsum()
    assert torch.equal(beside[1], alone)
    assert torch.equal(alone, row.double().cumsum(0).float())


@pytest.mark.parametrize("name", ["triton", "pytorch"])
def test_variance_far_from_zero(name):
    with backend(name):
        assert rows([[1e7, 1e7 + 1], [5], []]).var().tolist() == [0.5, 0, 0]
        assert rows([[2046, 2047], [0.1] * 7], torch.float16).var(0).tolist() == [0.25, 0]
