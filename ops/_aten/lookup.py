"""Lookups that hold for any data, an empty tensor included."""

import torch
from torch import Tensor

from .._core.rows import within
from .._core.tensors import indexed


def at(values: Tensor, items: Tensor) -> Tensor:
    return indexed(values, within(items, values.shape[0]))


def take(values: Tensor, items: Tensor, real: Tensor, fill: float = 0) -> Tensor:
    """`values[items]` where `real`, and `fill` elsewhere. `values` may be empty."""
    # Only a scalar's fill rounds a value that is too large to infinity; others refuse it.
    filler = values.new_full((), fill).expand(1, *values.shape[1:])
    return at(torch.cat([filler, values]), torch.where(real, items + 1, 0))
