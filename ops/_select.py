"""The operator that picks whole rows, and its adjoint, which adds them back."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import FLOATS
from ._core.define import Gradients, Saved, Size, define, dynamic_size
from ._core.sizes import certain, larger
from ._offsets import COPY


def _check(values: Tensor, offsets: Tensor, indices: Tensor, total: int | None) -> int:
    checks.check_indices("indices", indices, values, "rows")
    checks.check_count("total", total)
    return checks.check_jagged(values, offsets)


class Select(NamedTuple):
    values: Tensor
    offsets: Tensor
    indices: Tensor
    total: Size | None
    kernel: str

    def fake(self) -> tuple[Tensor, Tensor]:
        _check(self.values, self.offsets, self.indices, self.total)
        out = self.values.new_empty(dynamic_size(self.total), *self.values.shape[1:])
        return out, self.offsets.new_empty(self.indices.shape[0] + 1)

    def run(self) -> tuple[Tensor, Tensor]:
        values, offsets, indices, total = self.values, self.offsets, self.indices, self.total
        batch = _check(values, offsets, indices, total)
        checks.verify_offsets("offsets", offsets, values.shape[0])
        if certain(indices.numel() > 0) and certain(batch == 0):
            raise IndexError(f"indices must be empty for a batch of no rows, got {indices.numel()}")
        rows = indices.clamp(0, larger(batch - 1, 0))
        lengths = offsets.diff()[rows]
        if checks.is_traced(indices):
            total = checks.size_of(lengths.sum()) if total is None else total
        elif not indices.numel() or total is None or checks.checks_contents(indices):
            found = 0
            if indices.numel():
                low, high, found = torch.stack([*indices.aminmax(), lengths.sum()]).tolist()
                checks.check_range("indices", low, high, batch)
            if total is not None and total != found:
                raise ValueError(f"total must be the number of items picked, {found}, got {total}")
            total = found
        checks.check_fits("offsets", offsets.dtype, total)
        backend = COPY.choose(self.kernel, values)
        picked = backend.running_total(lengths)
        out = values.new_empty(total, *values.shape[1:])
        backend.select(out, picked, values, offsets, rows)
        return out, picked

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        return dict(picked=output[1], total=self.values.shape[0])

    @staticmethod
    def backward(
        grad: Tensor, picked: Tensor, indices: Tensor, offsets: Tensor, total: int, kernel: str
    ) -> Gradients:
        return dict(values=_add_back(grad, picked, indices, offsets, total, kernel))


class AddSelected(NamedTuple):
    grad: Tensor
    picked: Tensor
    indices: Tensor
    offsets: Tensor
    total: Size
    kernel: str

    def fake(self) -> Tensor:
        _check(self.grad, self.offsets, self.indices, self.total)
        checks.check_offsets("picked", self.picked, self.grad, self.indices.shape[0])
        return self.grad.new_empty(self.total, *self.grad.shape[1:])

    def run(self) -> Tensor:
        out, grad, offsets = self.fake(), self.grad, self.offsets
        if checks.any_empty(grad, out):
            return out.zero_()
        # Other back ends copy any dtype, but sum only these.
        backend = COPY.choose(self.kernel if grad.dtype in FLOATS else "pytorch", grad)
        rows = self.indices.clamp(0, offsets.shape[0] - 2)
        backend.add_selected(out, offsets, grad, self.picked, rows)
        return out

    def save(self, output: Tensor) -> Saved:
        return dict(total=self.grad.shape[0])

    @staticmethod
    def backward(
        grad: Tensor, offsets: Tensor, indices: Tensor, total: int, kernel: str
    ) -> Gradients:
        return dict(grad=select(grad, offsets, indices, total, kernel)[0])


select = define("select", Select, differentiable=1, exportable=True)
_add_back = define("select_backward", AddSelected)
