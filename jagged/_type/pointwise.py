"""Calling a function of single numbers on the values of JaggedTensors."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Proxy

from ..ops import _offsets, _products, _rowmath
from ..ops._core.backend import Kernel, kernel_name
from .arguments import check_total, is_array
from .tracing import is_number, require


class Pair:
    """What the classes that make up JaggedTensor know of it."""

    values: Tensor
    offsets: Tensor

    def _rewrap(self, values: Tensor, offsets: Tensor) -> Self:
        raise NotImplementedError


def shared_rows(parts: Sequence[Pair]) -> Tensor:
    """The offsets of `parts`, which must all have the same."""
    first, offsets = parts[0], parts[0].offsets
    for other in parts[1:]:
        if other.offsets is first.offsets:
            continue
        offsets = _offsets.same_offsets(offsets, other.offsets)
        if isinstance(first.values, Tensor) and isinstance(other.values, Tensor):
            # A GPU does not compare the offsets, and torch would broadcast a total of 1.
            check_total("the other operand's values", other.values, first.values)
    return offsets


def pointwise(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function` of scalars, `[B, *dims]` tensors and JaggedTensors that have equal offsets."""
    parts = [operand for operand in (*args, *kwargs.values()) if isinstance(operand, Pair)]
    first, offsets = parts[0], shared_rows(parts)
    values = function(
        *[_flat(operand, first) for operand in args],
        **{name: _flat(operand, first) for name, operand in kwargs.items()},
    )
    return first._rewrap(values, offsets.to(values.device) if "device" in kwargs else offsets)


def product(function: Callable[..., Any], left: Any, right: Any) -> Any:
    """As `pointwise` for `*`, which reads a `[B, *dims]` operand without repeating it first."""
    jt, other = (left, right) if isinstance(left, Pair) else (right, left)
    if isinstance(other, Proxy):
        dense = not is_number(other.node)
    else:
        dense = isinstance(other, Tensor) and other.ndim > 0
    if not dense:
        return pointwise(function, (left, right), {})
    _settle_broadcasts(jt.values, other)
    values = _products.multiply_rows(jt.values, jt.offsets, other, kernel_name(Kernel.AUTO))
    return jt._rewrap(values, jt.offsets)


def _flat(operand: Any, like: Pair) -> Any:
    """`operand` as what lines up with the values of `like`."""
    if operand is like:
        return like.values
    if isinstance(operand, Pair):
        _check_axes(operand.values, like.values)
        flat = operand.values
    elif isinstance(operand, Proxy):
        return operand if is_number(operand.node) else _spread(operand, like)
    elif isinstance(operand, Tensor):
        flat = _spread(operand, like) if operand.ndim else operand
    elif is_array(operand) and operand.ndim:  # Torch would spread it over items, not rows.
        raise TypeError(f"the other operand must be a Tensor, got {type(operand).__name__}")
    else:
        return operand
    _settle_broadcasts(like.values, flat)
    return flat


def _settle_broadcasts(values: Tensor, other: Tensor) -> None:
    """Under `dynamic_sizes()`, an axis is broadcast only once it is known to be 1."""
    if torch.compiler.is_compiling():
        for size in (*values.shape[1:], *other.shape[1:]):
            if size == 1:
                torch._check(size == 1)


def _check_axes(other: Tensor, values: Tensor) -> None:
    """With unequal numbers of axes, torch would broadcast one operand's items over the other's."""
    hint = "add an axis with [..., None]"
    if isinstance(other, Proxy) or isinstance(values, Proxy):
        message = f"both operands' values must have the same number of axes; {hint}"
        require(other.dim() == values.dim(), ValueError, message)
    elif other.ndim != values.ndim:
        raise ValueError(
            f"the other operand's values must have shape {list(values.shape)}, got "
            f"{list(other.shape)}; {hint}"
        )


def _spread(entries: Any, like: Pair) -> Tensor:
    return _rowmath.broadcast_rows(entries, like.values, like.offsets, kernel_name(Kernel.AUTO))
