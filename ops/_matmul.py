"""Ragged matrix products: each row times its own matrix, and the product over a row's items."""

from typing import Any

from torch import Tensor

from . import _checks as checks
from ._backend import FLOATS, Backends, Kernel, backward_kernel, kernel_name
from ._library import define, lower

_MATMUL = Backends("matmul", fbgemm=FLOATS)


def _bmm_fake(
    values: Tensor, offsets: Tensor, dense: Tensor, bias: Tensor | None, kernel: str
) -> Tensor:
    checks.check_floating("values", values)
    checks.check_shape("values", values, "total", "K")
    batch = checks.check_offsets("offsets", offsets, values)
    checks.check_shape("dense", dense, batch, values.shape[1], "N")
    checks.check_dtype("dense", dense, values)
    if bias is not None:
        checks.check_shape("bias", bias, batch, dense.shape[2])
        checks.check_dtype("bias", bias, values)
    return values.new_empty((values.shape[0], dense.shape[2]))


def _bmm(
    values: Tensor, offsets: Tensor, dense: Tensor, bias: Tensor | None, kernel: str
) -> Tensor:
    out = _bmm_fake(values, offsets, dense, bias, kernel)
    checks.verify_offsets("offsets", offsets, values.shape[0])
    backend = _MATMUL.choose(kernel, values)
    if out.numel() and dense.shape[0]:
        backend.bmm(out, values, offsets.contiguous(), dense, bias)
    return out


def _bmm_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.kernel = backward_kernel(inputs[-1])


def _bmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, offsets, dense = ctx.saved_tensors
    for_values, _, for_dense, for_bias, _ = ctx.needs_input_grad
    grad_values = grad_dense = grad_bias = None
    if for_values:
        grad_values = bmm(grad, offsets, dense.transpose(1, 2), None, ctx.kernel)
    if for_dense or for_bias:
        left = values if for_dense else values[:, :0]
        grad_dense, grad_bias = _row_products(left, grad, offsets, for_bias, ctx.kernel)
    return (
        grad_values,
        None,
        grad_dense if for_dense else None,
        grad_bias if for_bias else None,
        None,
    )


bmm = define(
    "bmm(Tensor values, Tensor offsets, Tensor dense, Tensor? bias, str kernel) -> Tensor",
    _bmm,
    _bmm_fake,
    backward=_bmm_backward,
    save=_bmm_save,
    autocast=lower(0, 2, 3),
)


def _products_fake(
    left: Tensor, right: Tensor, offsets: Tensor, with_sums: bool, kernel: str
) -> tuple[Tensor, Tensor]:
    checks.check_shape("left", left, "total", "K")
    checks.check_shape("right", right, left.shape[0], "N")
    checks.check_dtype("right", right, left)
    batch, width = checks.check_offsets("offsets", offsets, left), right.shape[1]
    sums = left.new_empty((batch, width if with_sums else 0))
    return left.new_empty((batch, left.shape[1], width)), sums


def _products(
    left: Tensor, right: Tensor, offsets: Tensor, with_sums: bool, kernel: str
) -> tuple[Tensor, Tensor]:
    products, sums = _products_fake(left, right, offsets, with_sums, kernel)
    checks.verify_offsets("offsets", offsets, left.shape[0])
    if not right.numel() or not products.shape[0]:
        return products.zero_(), sums.zero_()
    backend = _MATMUL.choose(kernel, left)
    backend.row_products(products, sums if with_sums else None, left, right, offsets.contiguous())
    return products, sums


def _products_backward(ctx: Any, products: Tensor, sums: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offsets = ctx.saved_tensors
    grad_left = bmm(right, offsets, products.transpose(1, 2), None, ctx.kernel)
    bias = sums if sums.shape[1] else None
    return grad_left, bmm(left, offsets, products, bias, ctx.kernel), None, None, None


# For each row, `left.T @ right` and the sum of `right`: the gradients of `dense` and `bias`.
_row_products = define(
    "row_products(Tensor left, Tensor right, Tensor offsets, bool with_sums, str kernel) "
    "-> (Tensor, Tensor)",
    _products,
    _products_fake,
    backward=_products_backward,
    save=_bmm_save,
)


def jagged_dense_bmm_broadcast_add(
    max_seq_len: int,
    seq_offsets: Tensor,
    jagged: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Multiply row b of `jagged [total, K]` by `dense[b]` (`[B, K, N]`) and add `bias[b]`.

    Returns `[total, N]`. `max_seq_len` is not used. Never syncs.
    """
    return bmm(jagged, seq_offsets, dense, bias, kernel_name(kernel))
