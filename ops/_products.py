"""Products of each item with its row's entry, which is read in place rather than repeated."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends
from ._core.define import Gradients, Saved, Scalar, define
from ._core.tensors import as_matrix
from ._rowmath import BroadcastRows, row_sum

_PRODUCTS = Backends("products")


class MultiplyRows(NamedTuple):
    """`values * broadcast_rows(entries)`, with torch's broadcasting of later axes and promotion."""

    values: Tensor
    offsets: Tensor
    entries: Tensor
    kernel: str

    def _outputs(self) -> tuple[Tensor, Tensor | None]:
        """The result to fill and the `[B, *dims]` entries, or a scalar's product and None."""
        values, entries = self.values, self.entries
        checks.check_jagged(values, self.offsets)
        if not isinstance(entries, Tensor) or not entries.ndim:
            return (values * entries).contiguous(), None
        entries = BroadcastRows(entries, self.offsets, values.shape, self.kernel).one_a_row()
        pairs = zip(values.shape[1:], entries.shape[1:], strict=True)
        dims = [other if checks.known(size == 1) else size for size, other in pairs]
        dtype = torch.promote_types(values.dtype, entries.dtype)
        return values.new_empty(values.shape[0], *dims, dtype=dtype), entries

    def fake(self) -> Tensor:
        return self._outputs()[0]

    def run(self) -> Tensor:
        (out, entries), values = self._outputs(), self.values
        if entries is not None:
            checks.verify_offsets("offsets", self.offsets, values.shape[0])
            backend = _PRODUCTS.choose(self.kernel, out)
            if not checks.any_empty(out, entries):
                backend.multiply(out, values, self.offsets.contiguous(), entries)
        return out

    def save(self, output: Tensor) -> Saved:
        learned = isinstance(self.entries, Tensor) and self.entries.requires_grad
        return dict(
            values=self.values if learned else None,
            entries=self.entries if self.values.requires_grad else None,
            real=(not self.values.is_complex(), learned and not self.entries.is_complex()),
            keepdim=learned and self.entries.ndim > output.ndim,
        )

    @staticmethod
    def backward(
        grad: Tensor,
        values: Tensor | None,
        offsets: Tensor,
        entries: Tensor | None,
        real: tuple[bool, bool],
        keepdim: bool,
        kernel: str,
    ) -> Gradients:
        # Autograd sums each gradient over the axes along which its input was broadcast.
        grads: Gradients = {}
        if entries is not None:
            entries = entries.conj() if isinstance(entries, Tensor) else entries.conjugate()
            back = multiply_rows(grad, offsets, entries, kernel)
            grads["values"] = torch.real(back) if real[0] else back
        if values is not None:
            sums = row_sum(grad * values.conj(), offsets, kernel)
            sums = sums[:, None] if keepdim else sums
            grads["entries"] = torch.real(sums) if real[1] else sums
        return grads


class DotRows(NamedTuple):
    values: Tensor
    offsets: Tensor
    vectors: Tensor
    kernel: str

    def fake(self) -> Tensor:
        values, vectors = self.values, self.vectors
        batch = checks.check_jagged(values, self.offsets)
        if values.ndim < 2:
            raise ValueError(
                f"values must have shape [total, ..., width] for dot, got {list(values.shape)}"
            )
        checks.check_floating("values", values)
        checks.check_floating("vectors", vectors)
        checks.check_shape("vectors", vectors, batch, *values.shape[1:])
        checks.check_device("vectors", vectors, values)
        dtype = torch.promote_types(values.dtype, vectors.dtype)
        return values.new_empty(values.shape[:-1], dtype=dtype)

    def run(self) -> Tensor:
        out, values, vectors = self.fake(), self.values, self.vectors
        checks.verify_offsets("offsets", self.offsets, values.shape[0])
        backend = _PRODUCTS.choose(self.kernel, out)
        if checks.any_empty(values, vectors):
            return out.zero_()
        backend.dot(
            as_matrix(out), as_matrix(values), self.offsets.contiguous(), as_matrix(vectors)
        )
        return out

    def save(self, output: Tensor) -> Saved:
        return dict(
            values=self.values if self.vectors.requires_grad else None,
            vectors=self.vectors if self.values.requires_grad else None,
        )

    @staticmethod
    def backward(
        grad: Tensor, values: Tensor | None, offsets: Tensor, vectors: Tensor | None, kernel: str
    ) -> Gradients:
        grads: Gradients = {}
        if vectors is not None:
            grads["values"] = multiply_rows(grad[..., None], offsets, vectors, kernel)
        if values is not None:
            grads["vectors"] = row_sum(grad[..., None] * values, offsets, kernel)
        return grads


multiply_rows = define("multiply_rows", MultiplyRows, exportable=True)
# A traced graph does not know an operand's type until it runs.
define("multiply_rows.scalar", MultiplyRows, retyped={"entries": Scalar})
dot_rows = define("dot_rows", DotRows, lower=("values", "vectors"), exportable=True)
