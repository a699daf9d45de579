"""Ragged matrix products: each row times its own matrix, and the product over a row's items."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import FLOATS, Backends, Kernel, kernel_name
from ._core.define import Gradients, Saved, define

_MATMUL = Backends("matmul", fbgemm=FLOATS)


class Bmm(NamedTuple):
    values: Tensor
    offsets: Tensor
    dense: Tensor
    bias: Tensor | None
    kernel: str

    def _check(self) -> tuple[int, int, int]:
        """Return the numbers of rows, of items and of the result's columns."""
        values, dense, bias = self.values, self.dense, self.bias
        checks.check_floating("values", values)
        total, k = checks.check_shape("values", values, "total", "K")
        rows = checks.check_offsets("offsets", self.offsets, values)
        batch, _, n = checks.check_shape("dense", dense, rows, k, "N")
        checks.check_dtype("dense", dense, values)
        if bias is not None:
            checks.check_floating("bias", bias)
            checks.check_shape("bias", bias, rows, n)
            checks.check_device("bias", bias, values)
        return batch, total, n

    def fake(self) -> Tensor:
        _, total, n = self._check()
        return self.values.new_empty(total, n)

    def run(self) -> Tensor:
        (batch, total, n), values, bias = self._check(), self.values, self.bias
        out = values.new_empty(total, n)
        checks.verify_offsets("offsets", self.offsets, total)
        backend = _MATMUL.choose(self.kernel, out)
        if bias is not None and bias.dtype != out.dtype:
            bias = bias.to(out.dtype)
        if not checks.known(total * n == 0) and not checks.known(batch == 0):
            backend.bmm(out, values, self.offsets.contiguous(), self.dense, bias)
        return out

    def save(self, output: Tensor) -> Saved:
        for_bias = self.bias is not None and self.bias.requires_grad
        return dict(wanted=(self.values.requires_grad, self.dense.requires_grad, for_bias))

    @staticmethod
    def backward(
        grad: Tensor,
        values: Tensor,
        offsets: Tensor,
        dense: Tensor,
        wanted: tuple[bool, ...],
        kernel: str,
    ) -> Gradients:
        for_values, for_dense, for_bias = wanted
        grads: Gradients = {}
        together = for_values and for_dense and not torch.is_grad_enabled()
        if for_dense or for_bias:
            left = values if for_dense else values[:, :0]
            grads["dense"], grads["bias"], grads["values"] = _row_products(
                left, grad, offsets, dense if together else None, for_bias, kernel
            )
        if for_values and not together:
            grads["values"] = bmm(grad, offsets, dense.transpose(1, 2), None, kernel)
        return grads


class RowProducts(NamedTuple):
    """For each row, `left.T @ right`, the sum of `right`, and `right @ dense.T`.

    Those are all of bmm's gradients, from one read of `right`. The third is asked for only where
    no second derivative will follow.
    """

    left: Tensor
    right: Tensor
    offsets: Tensor
    dense: Tensor | None
    with_sums: bool
    kernel: str

    def check(self) -> None:
        left, right = self.left, self.right
        checks.check_shape("left", left, "total", "K")
        checks.check_shape("right", right, left.shape[0], "N")
        checks.check_dtype("right", right, left)
        batch = checks.check_offsets("offsets", self.offsets, left)
        if self.dense is not None:
            checks.check_shape("dense", self.dense, batch, left.shape[1], right.shape[1])

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        left, batch = self.left, self.offsets.shape[0] - 1
        k, n = left.shape[1], self.right.shape[1]
        sums = left.new_empty(batch, n if self.with_sums else 0)
        back = left.new_empty(0 if self.dense is None else left.shape)
        return left.new_empty(batch, k, n), sums, back

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        products, sums, back = self.fake()
        checks.verify_offsets("offsets", self.offsets, self.left.shape[0])
        if not self.right.numel() or not products.shape[0]:
            return products.zero_(), sums.zero_(), back.zero_()
        outputs = (products, sums if self.with_sums else None, back if back.numel() else None)
        inputs = (self.left, self.right, self.offsets.contiguous())
        backend = _MATMUL.choose(self.kernel, self.left)
        backend.row_products(*outputs, *inputs, self.dense if back.numel() else None)
        return products, sums, back

    @staticmethod
    def backward(
        products: Tensor,
        sums: Tensor,
        _: Tensor,
        left: Tensor,
        right: Tensor,
        offsets: Tensor,
        kernel: str,
    ) -> Gradients:
        return dict(
            left=bmm(right, offsets, products.transpose(1, 2), None, kernel),
            right=bmm(left, offsets, products, sums if sums.shape[1] else None, kernel),
        )


bmm = define("bmm", Bmm, lower=("values", "dense", "bias"))
_row_products = define("bmm_backward", RowProducts)


def jagged_dense_bmm_broadcast_add(
    max_seq_len: int,
    seq_offsets: Tensor,
    jagged: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Multiply row b of `jagged [total, K]` by `dense[b]` (`[B, K, N]`) and add `bias[b]`.

    `seq_offsets` is `[B + 1]`, and `bias` is `[B, N]` or None. Returns `[total, N]` in the dtype of
    `jagged`. `max_seq_len` is not used. Never syncs.

    >>> x, offsets = torch.ones(3, 2), torch.tensor([0, 2, 3])
    >>> dense = torch.tensor([[[1.0], [1.0]], [[5.0], [5.0]]])
    >>> ops.jagged_dense_bmm_broadcast_add(2, offsets, x, dense, None).tolist()
    [[2.0], [2.0], [10.0]]
    """
    return bmm(jagged, seq_offsets, dense, bias, kernel_name(kernel))
