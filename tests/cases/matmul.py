from harness import EVERY_KERNEL, Case, joined, rows
from jagged import JaggedTensor, ops


def inputs(b):
    n = b.width % 37 + 2
    return b.values(b.width), b.offsets(), b.tensor(b.size, b.width, n), b.tensor(b.size, n)


def oracle(x, offsets, dense, bias=None):
    products = [row @ matrix for row, matrix in zip(rows(x, offsets), dense, strict=True)]
    if bias is not None:
        products = [row + shift for row, shift in zip(products, bias, strict=True)]
    return joined(products, x.new_zeros(0, dense.shape[2]))


CASES = [
    Case(
        "jagged_dense_bmm_broadcast_add",
        inputs,
        lambda x, o, w, bias, kernel: ops.jagged_dense_bmm_broadcast_add(1, o, x, w, bias, kernel),
        oracle,
        EVERY_KERNEL,
    ),
    Case(
        "bmm",
        lambda b: (b.values(b.width), b.offsets(), b.tensor(b.size, b.width, 16)),
        lambda x, o, w, kernel: JaggedTensor(x, o).bmm(w, kernel=kernel).values,
        oracle,
        EVERY_KERNEL,
    ),
]
