"""Views and dtypes that operators and back ends share."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .checks import is_traced
from .sizes import certain

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
wholes = WeakIdKeyDictionary()  # For each of `note_views`, its whole


def as_matrix(values: Tensor, leading: int = 1) -> Tensor:
    """`values` as `[items, width]`, where the first `leading` axes count items."""
    if values.ndim == 2 and leading == 1:
        return values
    if leading == 1 and values.ndim:
        return values.unsqueeze(1) if values.ndim == 1 else flat_items(values)
    return values.reshape(math.prod(values.shape[:leading]), math.prod(values.shape[leading:]))


def flat_items(values: Tensor, leading: int = 1) -> Tensor:
    """`values` with one axis after the `leading` ones."""
    shape, strides = values.shape, values.stride()
    flat = (*shape[:leading], math.prod(shape[leading:]))
    inner = range(leading + 1, len(shape))
    if is_traced(values) and all(certain(strides[n - 1] == strides[n] * shape[n]) for n in inner):
        return values.view(flat)  # `reshape` would ask whether there is just one item.
    return values.reshape(flat)


def note_views(whole: Tensor, *views: Tensor) -> None:
    """Let a traced launch take `whole`, a new tensor, in place of these views that it only reads.

    Each view and each argument costs compiled code a microsecond or two.
    """
    if is_traced(whole):
        for view in views:
            wholes[view] = whole


def words(values: Tensor) -> Tensor:
    """View `values` as integers, as index operations lack float8 and most unsigned types."""
    if values.dtype == torch.bool and is_traced(values):
        return values  # Inductor cannot compile this view, so a traced launch casts the pointer.
    return values.view(_WORDS[values.element_size()])


def indexed(values: Tensor, *indices: Tensor) -> Tensor:
    """`values[indices]`, for the unsigned types too."""
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return words(values)[indices].view(values.dtype)
    return values[indices]


def into(out: Tensor, function: Callable[..., Tensor], *args: Tensor) -> Tensor:
    """`function(*args, out=out)`. That very call would hold a trace to one size."""
    return out.copy_(function(*args)) if is_traced(out) else function(*args, out=out)


def select_into(out: Tensor, values: Tensor, items: Tensor) -> None:
    """`out[:] = values[items]`, for any dtype."""
    if is_traced(out):  # An `out=` would hold a trace to one size.
        out.copy_(indexed(values, items))
    else:
        torch.index_select(words(values), 0, items, out=words(out))


@functools.cache  # `promote_types` goes through the dispatcher.
def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are taken."""
    return torch.promote_types(dtype, torch.float32)


def inexact(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def summable(values: Tensor) -> Tensor:
    """`values` in float32 at least, or in int64."""
    return values.to(accumulator(values.dtype) if inexact(values) else torch.int64)


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
