"""Known answers and errors of the copies and of bmm. The suites over all cases cover the rest."""

import re
from pathlib import Path

import pytest
import torch

from harness import DEVICE, EVERY_KERNEL
from jagged import JaggedTensor, Kernel, ops

every_kernel = pytest.mark.parametrize("kernel", EVERY_KERNEL)


def tensor(entries, **options):
    return torch.tensor(entries, device=DEVICE, **options)


@every_kernel
def test_a_maximum_length_that_is_too_small_loses_nothing(kernel):
    left, right = tensor([[1], [2], [3], [4]]), tensor([[10], [20]])
    whole = ops.concat_2D_jagged(left, right, 2, 1, tensor([0, 3, 4]), tensor([0, 1, 2]), kernel)
    assert whole.flatten().tolist() == [1, 2, 3, 10, 4, 20]


@every_kernel
def test_truncations_gradient(kernel):
    values = tensor([1.0, 1, 1, 1], requires_grad=True)
    padded = JaggedTensor.from_lengths(values, [3, 1]).to_padded(2, kernel=kernel)
    padded.backward(tensor([[1.0, 2], [3, 4]]))
    assert values.grad.tolist() == [1, 2, 0, 3]


@every_kernel
def test_an_l2_row_shorter_than_its_context(kernel):
    x, old, l2 = tensor([1, 2, 3, 4, 5]), tensor([0, 1, 2]), tensor([0, 1, 3])
    parts = ops.hstu_split_l2_embeddings(3, x, old, l2, 2, kernel)
    assert [part.tolist() for part in parts] == [[2, 5], [1, 3, 4]]
    assert torch.equal(
        ops.hstu_concat_l2_embeddings(1, parts[0], old, 2, parts[1], l2, 2, kernel), x
    )


@every_kernel
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(torch.int64, 2**62 + 1), (torch.float32, -float("inf")), (torch.bool, True)],
)
def test_padding_values_are_exact(kernel, dtype, fill):
    jt = JaggedTensor.from_lengths(torch.zeros(1, dtype=dtype, device=DEVICE), [1])
    assert jt.to_padded(2, fill, kernel=kernel).tolist() == [[0, fill]]


@every_kernel
def test_a_padding_value_too_large_for_the_dtype_rounds_to_infinity(kernel):
    jt = JaggedTensor.from_lengths(torch.zeros(1, dtype=torch.float16, device=DEVICE), [1])
    assert jt.to_padded(2, -1e9, kernel=kernel).tolist() == [[0, -float("inf")]]


@every_kernel
def test_bmm_accumulates_in_float32(kernel):
    dtype = torch.float16 if DEVICE == "cpu" and kernel == Kernel.TRITON else torch.bfloat16
    ones = torch.ones(3072, 1, dtype=dtype, device=DEVICE)
    dense, bias = (
        torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=True)
        for shape in ((1, 1, 1), (1, 1))
    )
    JaggedTensor.from_lengths(ones, [3072]).bmm(dense, bias, kernel=kernel).values.sum().backward()
    assert dense.grad.item() == bias.grad.item() == 3072


def test_bmm_under_autocast():
    values = torch.ones(3, 2, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    dense = torch.ones(2, 2, 4, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = JaggedTensor.from_lengths(values, [2, 1]).bmm(dense).values
    out.sum().backward()
    assert (out.dtype, values.grad.dtype, dense.grad.dtype) == (
        values.dtype,
        values.dtype,
        dense.dtype,
    )
    assert dense.grad[:, 0, 0].tolist() == [2, 1]


@pytest.mark.gpu
def test_tf32_follows_torchs_setting(monkeypatch):
    values = torch.full((64, 64), 1 + 2**-12, device=DEVICE)
    jt, identity = JaggedTensor.from_lengths(values, [64]), torch.eye(64, device=DEVICE)[None]
    assert torch.equal(jt.bmm(identity).values, values)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert jt.bmm(identity).values.unique().tolist() == [1]


def test_second_derivatives():
    def chain(x, dense, bias):
        jt = JaggedTensor.from_lengths(x, [3, 0, 2])
        return jt.concat(jt.tail(1)).bmm(dense, bias).select([2, 0, 2]).to_padded(3)

    shapes = ((5, 2), (3, 2, 2), (3, 2))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(chain, inputs, fast_mode=True)


@pytest.mark.gpu
def test_a_copy_allocates_little_but_its_output():
    values = torch.randn(2**16, 128, device=DEVICE)[:, :64]
    jt = JaggedTensor.from_lengths(values, [2**15, 2**15])
    for call in (lambda: jt.concat(jt).values, lambda: jt.to_padded(2**15)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        size = call().nbytes
        assert torch.cuda.max_memory_allocated() - before <= size + 1024


X, O = torch.ones(3, 2), torch.tensor([0, 1, 3])  # noqa: E741
JT = JaggedTensor(X, O)
ERRORS = [
    (
        lambda: ops.concat_2D_jagged(X, X, 1, 1, torch.tensor([0, 3, 2]), O),
        ValueError,
        "offsets_left must never decrease, got 3 then 2",
    ),
    (
        lambda: ops.concat_2D_jagged(X, X, 1, 1, O, torch.tensor([1, 1, 3])),
        ValueError,
        "offsets_right must start at 0, got 1",
    ),
    (
        lambda: ops.concat_2D_jagged(X, X, 1, 1, O, O.float()),
        TypeError,
        "offsets_right must be torch.int32 or",
    ),
    (lambda: ops.concat_2D_jagged(X, X, 1, 1, O, O[::2]), ValueError, "a batch of 2 rows, got 1"),
    (lambda: ops.concat_2D_jagged(X, X, 1, 2, O, None), ValueError, "values_right is dense"),
    (
        lambda: ops.concat_2D_jagged(X, X, 1, None, O, None),
        ValueError,
        "max_len_right must be given",
    ),
    (
        lambda: ops.concat_2D_jagged(X, X[:, :1], 1, 1, O, O),
        ValueError,
        r"shape \[total, 2\], got \[3, 1\]",
    ),
    (
        lambda: ops.concat_2D_jagged([1], X, 1, 1, O, O),
        TypeError,
        "values_left must be of type Tensor, got list",
    ),
    (
        lambda: ops.split_2D_jagged(1, X, 1, 1),
        ValueError,
        "offsets_left or offsets_right must be given",
    ),
    (lambda: ops.split_2D_jagged(1, X, 1, 1, O, O), ValueError, "both sides, 3 and 3, got 3"),
    (
        lambda: ops.hstu_split_l2_embeddings(1, X, O, O.flip(0), 1),
        ValueError,
        "l2_offsets must start at 0",
    ),
    (
        lambda: ops.pack_sequence(torch.ones(2, 1), O),
        ValueError,
        "at most the dense length, 1, got 2",
    ),
    (
        lambda: ops.unpack_sequence(X, O, "left", (2, 1, 2)),
        ValueError,
        "at most the dense length, 1, got 2",
    ),
    (
        lambda: ops.unpack_sequence(X, O, "top"),
        ValueError,
        "padding_side must be 'left' or 'right'",
    ),
    (
        lambda: JT.to(torch.int8).to_padded(2, 300),
        ValueError,
        "padding_value must be a value of torch.int8",
    ),
    (lambda: JT.bmm(torch.ones(3, 2, 2)), ValueError, r"dense must have shape \[2, 2, N\]"),
    (lambda: JT.head(1, total=3), ValueError, "must end at the number of items, 3, got 2"),
    (lambda: JT.select([2]), IndexError, r"indices must lie in \[0, 2\), got 2"),
]


@pytest.mark.parametrize(("call", "kind", "message"), ERRORS, ids=[error[2] for error in ERRORS])
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux")
def test_a_large_result_on_a_cpu_asks_for_huge_pages():
    rows = JaggedTensor.from_lengths(torch.arange(3.0)[:, None].expand(3, 2**20), [1, 2])
    padded = rows.to_padded(2)
    assert torch.equal(padded, torch.tensor([[0.0, 0], [1, 2]])[..., None].expand(2, 2, 2**20))
    maps = Path("/proc/self/smaps").read_text()
    areas = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", maps)
    middle = padded[1].data_ptr()
    (flags,) = (flags for start, end, flags in areas if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
