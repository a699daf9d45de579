"""Tensors of more than 2**31 elements through every Triton kernel, forward and backward."""

import gc

import pytest
import torch

import cases
from cases.layer import WIDE_LAYER
from harness import Batch, as_tuple, differentiable, each_case, gradients
from jagged import JaggedTensor, Kernel

pytestmark = [pytest.mark.gpu, pytest.mark.large]
LENGTH, DIMS = 255, (128,)
# The other copies launch the same kernels as these.
COPIES = ("concat_l2", "to_padded_left", "from_padded_left", "select")
CASES = [
    case
    for case in (*cases.ALL, WIDE_LAYER)
    if Kernel.TRITON in case.kernels
    and (not case.copies or case.name in COPIES)
    # Its table is a sliver of its result. It is the backward of grouped_scatter_sum, at that size.
    and case.name != "grouped_gather"
    # Their temporaries would not fit. test_rowmath.py takes their kernels to this size.
    and case.name not in ("extremes", "statistics", "cumsum")
]


class DeviceBatch(Batch):
    def tensor(self, *shape, dtype=None):
        return torch.randn(shape, dtype=dtype or self.dtype, device="cuda")


def batch_past_int32(case):
    def largest(rows):
        tensors = case.inputs(Batch([LENGTH] * rows, DIMS))
        return max(x.numel() for x in tensors if x.is_floating_point())

    per_row = (largest(512) - largest(256)) / 256
    return DeviceBatch([LENGTH] * int(1.03 * 2**31 / per_row), DIMS, torch.bfloat16, torch.int32)


def results(case, kernel, inputs):
    outputs = as_tuple(case.call(*inputs, kernel=kernel))
    found = gradients(outputs, inputs, [y.detach() for y in outputs])
    return [y.detach() for y in (*outputs, *found)]


def samples(tensors):
    """Both ends of each tensor, and a comb through the rest."""
    flat = [y.flatten() for y in tensors]
    return [part.double() for y in flat for part in (y[: 2**20], y[-(2**20) :], y[::1021])]


def last_rows(inputs, batch, count=64):
    """The inputs of the batch's last rows alone, and how many entries each size has in them."""
    kept = {batch: count, batch + 1: count + 1, batch * LENGTH: count * LENGTH}
    kept |= {int(x[-1]): int(x[-1] - x[-1 - count]) for x in inputs if len(x) == batch + 1}
    parts = [x.detach()[-kept.get(len(x), len(x)) :] for x in inputs]
    parts = [y - y[0] if len(x) == batch + 1 else y for x, y in zip(inputs, parts, strict=True)]
    return [y.requires_grad_(differentiable(y)) for y in parts], kept


def last_columns(tensors):
    return [x[:, -16:].clone() if x.is_floating_point() else x for x in map(torch.detach, tensors)]


@each_case(CASES)
def test_past_int32(case):
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties(0).total_memory < 75 * 2**30:
        pytest.skip("needs a GPU of 80 GB")
    batch = batch_past_int32(case)
    inputs = [x.cuda().requires_grad_(differentiable(x)) for x in case.inputs(batch)]
    assert max(x.numel() for x in inputs) > 2**31
    found = results(case, Kernel.TRITON, inputs)
    # Where PyTorch's back end would not fit, it takes a part that reaches past 2**31.
    if case.name == "select":
        inputs = [x.requires_grad_(differentiable(x)) for x in last_columns(inputs)]
        found = last_columns(found)
    if case.quadratic or case.name == "gated_norm_group":
        inputs, kept = last_rows(inputs, batch.size)
        assert all(y.isfinite().all() for y in found)
        compared = [index for index, y in enumerate(found) if len(y) in kept]
        found = samples(found[index][-kept[len(found[index])] :] for index in compared)
    else:
        compared, found = range(len(found)), samples(found)
    expected = results(case, Kernel.PYTORCH, inputs)
    for actual, wanted in zip(found, samples(expected[index] for index in compared), strict=True):
        assert (actual - wanted).norm() <= 2e-2 * wanted.norm()


def test_int32_offsets_never_wrap():
    half = torch.zeros(1, dtype=torch.uint8, device="cuda").expand(2**30)
    lengths = torch.tensor([2**30, 2**30], dtype=torch.int32, device="cuda")
    jt = JaggedTensor.from_lengths(half, lengths[:1])
    with pytest.raises(ValueError, match=r"must be torch\.int64 to count 2147483648 items"):
        jt.concat(jt)
    whole = torch.zeros(2**31 + 2, dtype=torch.uint8, device="cuda")
    whole[-2:] = 7
    counts = torch.tensor([2**31 - 1, 3], device="cuda")
    tails = JaggedTensor.from_lengths(whole, counts).tail(3)
    assert tails.values.tolist() == [0, 0, 0, 0, 7, 7]
