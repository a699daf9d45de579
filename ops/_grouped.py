"""Lookups in a batch of tables, and the scatters that are their adjoints."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Kernel, kernel_name
from ._core.define import Gradients, Saved, Size, define
from ._core.tensors import as_matrix
from ._rowmath import GATHER, SCATTER, check_reduction

_TIES = ("sum", "mean")


def _verify(indices: Tensor, table_size: int) -> None:
    if checks.known(table_size == 0) and not checks.any_empty(indices):
        raise IndexError(f"indices must be empty for tables of no slots, got {indices.numel()}")
    checks.verify_indices("indices", indices, table_size)


class GroupedGather(NamedTuple):
    params: Tensor
    indices: Tensor
    kernel: str

    def fake(self) -> Tensor:
        params = self.params
        checks.check_shape("params", params, "G", "T", "...")
        checks.check_indices("indices", self.indices, params, params.shape[0], "L")
        return params.new_empty(*self.indices.shape, *params.shape[2:])

    def run(self) -> Tensor:
        out = self.fake()
        _verify(self.indices, self.params.shape[1])
        backend = GATHER.choose(self.kernel, out)
        if not checks.any_empty(out):
            backend.gather(as_matrix(out, 2), as_matrix(self.params, 2), self.indices)
        return out

    def save(self, output: Tensor) -> Saved:
        return dict(table_size=self.params.shape[1])

    @staticmethod
    def backward(grad: Tensor, indices: Tensor, table_size: int, kernel: str) -> Gradients:
        return dict(params=grouped_scatter(grad, indices, table_size, "sum", "sum", kernel))


class GroupedScatter(NamedTuple):
    data: Tensor
    indices: Tensor
    table_size: Size
    reduction: str
    backwards_mode: str
    kernel: str

    def fake(self) -> Tensor:
        data = self.data
        checks.check_shape("data", data, "G", "L", "...")
        checks.check_indices("indices", self.indices, data, *data.shape[:2])
        checks.check_count("table_size", self.table_size)
        if self.backwards_mode not in _TIES:
            raise ValueError(f"backwards_mode must be 'sum' or 'mean', got {self.backwards_mode!r}")
        dtype = check_reduction(self.reduction, "data", data, ("sum", "max"))
        return data.new_empty(data.shape[0], self.table_size, *data.shape[2:], dtype=dtype)

    def run(self) -> Tensor:
        out = self.fake()
        _verify(self.indices, self.table_size)
        backend = SCATTER.choose(self.kernel, self.data)
        if checks.any_empty(self.data):
            return out.zero_()
        backend.scatter(as_matrix(out, 2), as_matrix(self.data, 2), self.indices, self.reduction)
        return out

    def save(self, output: Tensor) -> Saved:
        return dict(data=self.data if self.reduction == "max" else None)

    @staticmethod
    def backward(
        grad: Tensor, data: Tensor | None, indices: Tensor, backwards_mode: str, kernel: str
    ) -> Gradients:
        if data is None:
            return dict(data=_grouped_gather(grad, indices, kernel))
        return dict(data=_max_backward(grad, data, indices, backwards_mode, kernel))


class GroupedMaxBackward(NamedTuple):
    grad: Tensor
    data: Tensor
    indices: Tensor
    backwards_mode: str
    kernel: str

    def fake(self) -> Tensor:
        checks.check_dtype("grad", self.grad, self.data)
        out = GroupedGather(self.grad, self.indices, self.kernel).fake()
        checks.check_shape("data", self.data, *out.shape)
        return out

    def run(self) -> Tensor:
        out = self.fake()
        if not checks.any_empty(out, self.grad):
            matrices = (as_matrix(x, 2) for x in (out, self.grad, self.data))
            backend = SCATTER.choose(self.kernel, out)
            backend.scatter_max_backward(*matrices, self.indices, self.backwards_mode == "mean")
        return out

    @staticmethod
    def backward(upstream: Tensor, call: "GroupedMaxBackward") -> Gradients:
        terms = upstream * _max_backward(*call._replace(grad=torch.ones_like(call.grad)))
        size = call.grad.shape[1]
        return dict(grad=grouped_scatter(terms, call.indices, size, "sum", "sum", call.kernel))


_grouped_gather = define("grouped_gather", GroupedGather)
grouped_scatter = define("grouped_scatter", GroupedScatter)
_max_backward = define("grouped_max_backward", GroupedMaxBackward)


def grouped_gather(params: Tensor, indices: Tensor, kernel: Kernel = Kernel.AUTO) -> Tensor:
    """`out[g, i] = params[g, indices[g, i]]`, for `params [G, T, *dims]` and `indices [G, L]`.

    Returns `[G, L, *dims]`. Never syncs.

    >>> ops.grouped_gather(torch.tensor([[5, 6], [7, 8]]), torch.tensor([[1], [0]])).tolist()
    [[6], [7]]
    """
    return _grouped_gather(params, indices, kernel_name(kernel))


def grouped_scatter_sum(
    data: Tensor, indices: Tensor, table_size: int, kernel: Kernel = Kernel.AUTO
) -> Tensor:
    """Add `data[g, i]` into slot `indices[g, i]` of table g, for `data [G, L, *dims]`.

    Returns `[G, table_size, *dims]`, accumulated in float32 at least. Never syncs.
    """
    return grouped_scatter(data, indices, table_size, "sum", "sum", kernel_name(kernel))


def grouped_scatter_max(
    data: Tensor,
    indices: Tensor,
    table_size: int,
    backwards_mode: str = "sum",
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """The maximum of the `data [G, L, *dims]` that `indices [G, L]` send to each slot.

    Returns `[G, table_size, *dims]`; an empty slot is 0. Tied maxima each get the whole gradient
    if `backwards_mode` is "sum", and share it if that is "mean". Never syncs.
    """
    return grouped_scatter(data, indices, table_size, "max", backwards_mode, kernel_name(kernel))
