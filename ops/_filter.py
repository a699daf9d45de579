"""The operator that keeps the items under a mask, and its adjoint, which puts them back."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends
from ._core.define import Gradients, Saved, Size, define, dynamic_size
from ._core.tensors import as_matrix
from ._offsets import SameOffsets

_FILTER = Backends("filter", triton=None)


class Filter(NamedTuple):
    values: Tensor
    offsets: Tensor
    mask: Tensor
    mask_offsets: Tensor
    total: Size | None
    kernel: str

    def _check(self) -> None:
        values, mask = self.values, self.mask
        batch = checks.check_jagged(values, self.offsets)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be torch.bool, got {mask.dtype}; gather() takes places")
        checks.check_offsets("mask's offsets", self.mask_offsets, values, batch)
        checks.check_shape("mask's values", mask, values.shape[0])
        checks.check_device("mask", mask, values)
        checks.check_count("total", self.total)

    def _new(self, total: int) -> tuple[Tensor, Tensor]:
        out = self.values.new_empty(total, *self.values.shape[1:])
        return out, self.offsets.new_empty(self.offsets.shape)

    def fake(self) -> tuple[Tensor, Tensor]:
        self._check()
        return self._new(dynamic_size(self.total))

    def run(self) -> tuple[Tensor, Tensor]:
        self._check()
        values, offsets, mask, total = self.values, self.offsets, self.mask, self.total
        checks.verify_offsets("offsets", offsets, values.shape[0])
        checked = checks.checks_contents(offsets)
        if checked:
            SameOffsets(offsets, self.mask_offsets).run()
        if total is None or checked:
            found = checks.size_of(mask.sum() if checks.is_traced(mask) else mask.count_nonzero())
            if total is not None and total != found:
                raise ValueError(f"total must be the number of items kept, {found}, got {total}")
            total = found
        out, target = self._new(total)
        backend = _FILTER.choose(self.kernel, values)
        if checks.any_empty(mask):
            return out, target.zero_()
        backend.keep(as_matrix(out), target, as_matrix(values), offsets.contiguous(), mask)
        return out, target

    @staticmethod
    def backward(grad: Tensor, mask: Tensor, offsets: Tensor, kernel: str) -> Gradients:
        return dict(values=_put_back(grad, mask, offsets, kernel))


class PutBack(NamedTuple):
    """The items of `kept` where `mask` is true, and zeros between them."""

    kept: Tensor
    mask: Tensor
    offsets: Tensor
    kernel: str

    def fake(self) -> Tensor:
        checks.check_shape("mask", self.mask, "total")
        return self.kept.new_empty(self.mask.shape[0], *self.kept.shape[1:])

    def run(self) -> Tensor:
        out = self.fake()
        if checks.any_empty(out, self.kept):
            return out.zero_()
        _FILTER.choose(self.kernel, out).put_back(as_matrix(out), as_matrix(self.kept), self.mask)
        return out

    def save(self, output: Tensor) -> Saved:
        return dict(total=self.kept.shape[0])

    @staticmethod
    def backward(grad: Tensor, mask: Tensor, offsets: Tensor, total: int, kernel: str) -> Gradients:
        return dict(kept=filter_items(grad, offsets, mask, offsets, total, kernel)[0])


filter_items = define("filter_items", Filter, differentiable=1, exportable=True)
_put_back = define("filter_items_backward", PutBack)
