"""The ops within rows: beside peers, at their edges, on the kernels' rarer paths; their errors."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cases
import jagged
from harness import DEVICE, Batch, check_large, leaves
from jagged import JaggedTensor, Kernel, testing

BOTH = pytest.mark.parametrize("kernel", [Kernel.TRITON, Kernel.PYTORCH])
INF, NAN = math.inf, math.nan
LISTS = st.lists(st.lists(st.integers(-3, 6), max_size=12), min_size=1, max_size=5)


def rows(lists, dtype=None):
    return JaggedTensor.from_list(lists, dtype=dtype, device=DEVICE)


def tensor(entries, **options):
    return torch.tensor(entries, device=DEVICE, **options)


@given(LISTS, st.integers(0, 4), st.integers(0, 4))
def test_agrees_with_arrow(lists, start, count):
    pa, pc = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.compute")
    array, x = pa.array(lists, pa.list_(pa.int64())), rows(lists, torch.int64)
    each, other = [row.values for row in array], rows([[1, 5]] * len(lists))
    assert x.row_ids().values.tolist() == pc.list_parent_indices(array).to_pylist()
    stop = start + count + 1
    assert x.slice(start, stop).tolist() == pc.list_slice(array, start, stop).to_pylist()
    for ours, theirs in (
        (x.argsort(), pc.array_sort_indices),
        (x.argsort(True), lambda row: pc.array_sort_indices(row, order="descending")),
        (x.topk(count).values, lambda row: row.sort("descending")[:count]),
        (x.unique(), pc.unique),
        (x.cumsum(), pc.cumulative_sum),
        (x.filter(x > 1), lambda row: row.filter(pc.greater(row, 1))),
        (x.isin(other), lambda row: pc.is_in(row, pa.array([1, 5]))),
    ):
        assert ours.tolist() == [theirs(row).to_pylist() for row in each]
    assert x.min().tolist() == [pc.min(row).as_py() or 0 for row in each]
    variances = [pc.variance(row, ddof=1).as_py() or 0 for row in each]
    assert x.double().var().tolist() == pytest.approx(variances)


@pytest.mark.parametrize("name", "sum mean amax amin argmax argmin any all softmax".split())
def test_agrees_with_nested_tensors(name):
    x = JaggedTensor.from_lengths(torch.randn(9, 4, device=DEVICE), [3, 1, 5])
    x = x > 0 if name in ("any", "all") else x
    for dim in (1, 2):
        ours = getattr(x, {"amax": "max", "amin": "min"}.get(name, name))(dim)
        theirs = getattr(torch, name)(x.to_nested(), dim=dim)
        if theirs.is_nested:
            ours, theirs = ours.values, theirs.values()
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["var", "logsumexp", "log_softmax", "cumsum", "min", "argmax"])
def test_dim(name):
    x = JaggedTensor.from_lengths(torch.randn(4, 3, 2, device=DEVICE), [3, 1])
    method, dense = getattr(x, name), getattr(x.values, "amin" if name == "min" else name)
    testing.assert_close(method(dim=2), x.with_values(dense(dim=1)))
    testing.assert_close(method(dim=-1), x.with_values(dense(dim=2)))
    assert method(dim=-3).tolist() == method().tolist()
    with pytest.raises(TypeError, match=f"{name} along dim=0 would mix rows"):
        method(dim=0)


@BOTH
def test_slices_and_shifts_far_past_a_row(kernel):
    lists, ends = [[1, 2, 3], [], [4]], (None, -(2**70), -2, 1, 2**40)
    x = JaggedTensor.from_lengths(tensor([1, 2, 3, 4]), tensor([3, 0, 1], dtype=torch.int32))
    for start in ends:
        for stop in ends:
            assert x.slice(start, stop, kernel=kernel).tolist() == [r[start:stop] for r in lists]
    assert x.slice([1, 0, -9], tensor([9, -1, 1]), kernel=kernel).tolist() == [[2, 3], [], [4]]
    for n in (3, -3, 2**70):
        assert x.shift(n, -1, kernel=kernel).tolist() == [[-1] * 3, [], [-1]]
    assert x.half().first(-1e9, kernel=kernel).tolist() == [1, -INF, 4]


@BOTH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("copies", [1, 6], ids=["counted", "sorted"])
def test_nan_is_greatest_and_zeros_tie(kernel, dtype, copies):
    row = tensor([0.0, NAN, -INF, -0.0, INF, -NAN, -1e-38, 1] * copies, dtype=dtype)
    x = JaggedTensor.from_list([row])
    for descending in (False, True):
        expected = row.cpu().argsort(descending=descending, stable=True).tolist()
        assert x.argsort(descending, kernel=kernel).values.tolist() == expected
    assert x.topk(20, kernel=kernel).indices.values.tolist() == expected[:20]
    assert x.isin(x, kernel=kernel).values.tolist() == (row == row).tolist()
    assert x.unique(kernel=kernel).lengths.item() == 5 + 2 * copies


def assert_sorts(lengths, dtype, kernel, most=50):
    """Few distinct keys, the extremes among them, so that most items tie."""
    pool = Batch([]).tensor(most, dtype=dtype)
    if not dtype.is_floating_point:
        pool[0], pool[1] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = pool[torch.randint(most, (sum(lengths),))]
    x = JaggedTensor.from_lengths(values.to(DEVICE), lengths)
    order = values.argsort(descending=True, stable=True)
    order = order[x.row_ids().values.cpu()[order].argsort(stable=True)]
    expected = x.with_values(order.to(DEVICE)) - x.offsets[:-1]
    assert jagged.equal(x.argsort(True, kernel=kernel), expected)
    for k in (20, 70):
        assert jagged.equal(x.topk(k, kernel=kernel).indices, expected.head(k))


@pytest.mark.parametrize(("dtype", "most"), [(torch.int32, 2), (torch.float64, 50)])
def test_rows_that_take_several_merges(dtype, most, monkeypatch):
    order = pytest.importorskip("jagged.ops._triton.order")
    if DEVICE == "cuda":
        lengths = [3, 1024, 1025, 0, 33, 16384, 32, 16385, 129, 300_000, 256, 513]
    else:
        lengths = [3, 65, 0, 33, 270]
        monkeypatch.setattr(order, "_RUN_BITS", 6)
        monkeypatch.setitem(order._MERGE, "WAYS", 4)
        for constants in (order._NETWORK, order._ONE_BY_ONE):
            monkeypatch.setitem(constants, "LEAST_BITS", 6)
    for kernel in (Kernel.TRITON, Kernel.PYTORCH):
        assert_sorts(lengths, dtype, kernel, most)


@pytest.mark.parametrize(("dtype", "most"), [(torch.int32, 2), (torch.float32, 100_000)])
def test_topk_of_rows_that_are_padded_past_the_longest(dtype, most):
    assert_sorts([900, 0, 7, 600, 1100], dtype, Kernel.PYTORCH, most)


@BOTH
def test_searches_compare_exactly_across_dtypes(kernel):
    times = rows([[2**24, 2**24 + 1, 2**24 + 1], [], [5]])
    keys = rows([[2**24 + 1, 0], [3], []], torch.int32)
    assert times.searchsorted(keys, kernel=kernel).tolist() == [[1, 0], [0], []]
    assert times.searchsorted(keys, True, kernel=kernel).tolist() == [[3, 0], [0], []]
    assert times.searchsorted(tensor([2.0**24, 0, 5.5]), True, kernel=kernel).tolist() == [1, 0, 1]


@BOTH
def test_products_broadcast_and_promote_as_torch_does(kernel):
    for dims, entry_dims, dtype in (
        ((2, 1), (1, 3), torch.float32),
        ((5,), (1,), torch.float16),
        ((1,), (5,), torch.int64),
    ):
        values = (torch.randn(4, *dims, device=DEVICE) * 9).to(dtype)
        entries = torch.randn(3, *entry_dims, device=DEVICE, requires_grad=True)
        inputs = [entries, values.requires_grad_()] if dtype.is_floating_point else [entries]
        with jagged.use_kernel(kernel):
            found = (JaggedTensor.from_lengths(values, [3, 0, 1]) * entries).values
        expected = values * entries[[0, 0, 0, 2]]
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected)]
        torch.testing.assert_close(*grads, rtol=2e-3, atol=0)


def test_complex_products_have_torchs_gradients():
    values, entries = torch.randn(3, dtype=torch.complex128), torch.randn(2, dtype=torch.complex128)
    for pair in ((values, entries), (values.real, entries), (values, entries.real)):
        assert torch.autograd.gradcheck(
            lambda x, y: (JaggedTensor.from_lengths(x, [2, 1]) * y).values,
            [x.clone().requires_grad_() for x in pair],
        )


def test_dot_takes_the_autocast_dtype():
    x, vectors = rows([[[1.0, 2.0]]], torch.bfloat16), tensor([[3.0, 4.0]], requires_grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        scores = x.dot(vectors)
    scores.values.sum().backward()
    assert (scores.dtype, scores.tolist()) == (torch.bfloat16, [[11]])
    assert (vectors.grad.dtype, vectors.grad.tolist()) == (torch.float32, [[1, 2]])


@pytest.mark.parametrize("name", ["moves", "picks", "cumsum", "products", "statistics"])
def test_second_derivatives(name):
    case = cases.BY_NAME[name]
    inputs = leaves(case.inputs(Batch([4, 0, 3], (1,), torch.float64)))
    assert torch.autograd.gradgradcheck(
        lambda *x: case.call(*x, kernel=Kernel.PYTORCH), inputs, fast_mode=True, nondet_tol=1e-12
    )


def takes_anything(x, other, n, fill):
    ordered = x.sort().values
    return (
        *(x.shift(n, fill), x.last(fill), x.slice(n, -n), x.topk(n).indices),
        *(ordered.searchsorted(other), ordered.searchsorted(x.max()), x.isin(other)),
        *(x.gather(x.argsort()), x.filter(x > 2), x.interleave(x).deinterleave()[1]),
    )


def test_every_argument_may_be_a_proxy():
    graph = torch.fx.symbolic_trace(takes_anything)
    x, other = rows([[3, 1, 2, 5], [], [4]]), rows([[2], [7], [4, 9]])
    for n, fill in ((1, -1), (2, tensor([7, 8, 9]))):
        pairs = zip(graph(x, other, n, fill), takes_anything(x, other, n, fill), strict=True)
        for found, expected in pairs:
            assert found.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("x.filter(x)", TypeError, "mask must be torch.bool, got torch.int64"),
        ("x.filter(x.values > 1)", TypeError, "mask must be a JaggedTensor, got Tensor"),
        ("x.filter(other > 1)", ValueError, "same offsets, got 2 and 1"),
        ("wide.filter(wide > 1)", ValueError, r"mask's values must have shape \[3\]"),
        ("x.filter(x > 1, total=3)", ValueError, "number of items kept, 2, got 3"),
        ("x.topk(1, total=3)", ValueError, "must end at the number of items, 3, got 2"),
        ("x.topk(-1)", ValueError, "k must not be negative"),
        ("x.topk(1.0)", TypeError, "k must be an int, got float"),
        ("x.gather(x - 1)", IndexError, r"lie in \[0, 1\), the places of row 1, got 2"),
        ("x.gather(-x)", IndexError, "the places of row 0, got -1"),
        ("x.gather(x.float())", TypeError, "index must be torch.int32 or torch.int64"),
        ("x.isin(x[:1])", ValueError, "must describe a batch of 1 rows, got 2"),
        ("x.interleave(other)", ValueError, "same offsets"),
        ("x.interleave(wide)", ValueError, r"must have shape \[3\], got \[3, 2\]"),
        ("x.concat(x).deinterleave(3)", ValueError, "multiple of n, 3, got 4 at row 0"),
        ("x.deinterleave(0)", ValueError, "n must be at least 1"),
        ("x.shift(1, 0.5)", ValueError, "fill must be a value of torch.int64, got 0.5"),
        ("x.shift(1, x.values)", ValueError, r"fill must have shape \[2\], got \[3\]"),
        ("x.last(wide.sum()[:, 0])", TypeError, "that torch.int64 holds, got torch.float32"),
        ("x.slice(x.values)", ValueError, r"start must have shape \[2\], got \[3\]"),
        ("x.slice(0, 1.5)", TypeError, "stop must be an int or a Tensor, got float"),
        ("x.broadcast(x.values)", ValueError, r"x must have shape \[2, ...\], got \[3\]"),
        ("wide.sort()", ValueError, r"one number for each item, got shape \[3, 2\]"),
        ("(x * 1j).argsort()", TypeError, "must be real to have an order"),
        ("x.searchsorted(x.values)", ValueError, r"keys must have shape \[2\], got \[3\]"),
        ("wide.dot(wide.values)", ValueError, r"vectors must have shape \[2, 2\], got \[3, 2\]"),
        ("x.float().dot(x.max())", ValueError, r"shape \[total, ..., width\]"),
        ("x.var()", TypeError, "values must be float16"),
        ("wide.var(-1)", ValueError, "correction must not be negative, got -1; .* dim="),
    ],
)
def test_errors(text, error, message, monkeypatch):
    monkeypatch.setenv("JAGGED_CHECK", "1")
    x = rows([[1, 2], [3]])
    wide = x.with_values(torch.ones(3, 2, device=DEVICE))
    with pytest.raises(error, match=message):
        eval(text, {"x": x, "other": rows([[1], [2, 3]]), "wide": wide})


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[3] * 10**6, [5, 10**6, 2]], ids=["short", "long"])
def test_a_million_rows_and_a_row_of_a_million(lengths):
    assert_sorts(lengths, torch.float32, Kernel.TRITON, 1000)
    for name in ("moves", "cumsum", "products", "extremes"):
        check_large(cases.BY_NAME[name], Kernel.TRITON, Batch(lengths))
