"""Every op, on every back end, against its loop oracle: forward and backward."""

import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cases
from harness import DEVICE, LAYOUTS, Batch, check, each_kernel, float_dtypes
from jagged import Kernel, testing

COPIES = [case for case in cases.ALL if case.copies]
DIMS = [(), (1,), (3,), (16,), (50,), (2, 2, 2)]


def forms(case, kernel):
    """Choices of dims, dtype, index dtype and layout. Where each costs a compile, a case has 12."""
    every = [*itertools.product(DIMS, float_dtypes(kernel), [torch.int64, torch.int32], LAYOUTS)]
    compiles = DEVICE == "cuda" and kernel == Kernel.TRITON
    return random.Random(case.name).sample(every, 12) if compiles else every


@each_kernel(cases.ALL)
@given(data=st.data())
def test_random_batches(case, kernel, data):
    lengths = data.draw(testing.lengths(max_batch_size=5, max_length=70), label="lengths")
    *form, layout = data.draw(st.sampled_from(forms(case, kernel)), label="form")
    batch = Batch(lengths, *form, data.draw(st.integers(0, 99), label="seed"))
    check(case, kernel, batch, layout, sized=data.draw(st.booleans(), label="sized"))


@each_kernel(cases.ALL)
def test_empty_rows_batches_and_widths(case, kernel):
    for lengths in ([0, 0], [], [0, 3, 0]):
        check(case, kernel, Batch(lengths))
    check(case, kernel, Batch([2, 1], dims=(0,)))


@each_kernel(cases.ALL)
def test_strided_inputs_and_gradients(case, kernel):
    check(case, kernel, Batch([3, 0, 6]), flat_gradient=True)
    for layout in LAYOUTS[1:]:
        check(case, kernel, Batch([3, 0, 6]), layout)


@each_kernel(cases.ALL)
def test_odd_sizes(case, kernel):
    for dims in ((), (25,), (5000,), (2, 2, 2)):
        check(case, kernel, Batch([2, 5], dims))


@each_kernel(cases.ALL)
def test_a_long_row_among_many_short_ones(case, kernel):
    lengths = [1, 0, 2] * (2 if case.quadratic else 12) + [150 if case.quadratic else 1100, 3]
    check(case, kernel, Batch(lengths, (16,), torch.float16, torch.int32))


@each_kernel(cases.ALL)
def test_nan_stays_in_its_row(case, kernel):
    check(case, kernel, Batch([3, 5, 2], (16,), torch.float16, nan_row=1))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
@each_kernel(COPIES)
def test_ids_and_masks_are_copied_exactly(case, kernel, dtype):
    check(case, kernel, Batch([3, 0, 6], dtype=dtype))


@pytest.mark.parametrize(
    "dtype",
    [torch.int8, torch.uint16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128],
)
@each_kernel([cases.BY_NAME[name] for name in ("concat", "split", "to_padded_left", "select")])
def test_other_dtypes_are_copied_exactly(case, kernel, dtype):
    if dtype == torch.bfloat16 and dtype not in float_dtypes(Kernel.TRITON):
        dtype = torch.float8_e4m3fn
    check(case, kernel, Batch([3, 0, 6], dtype=dtype))
