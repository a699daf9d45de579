"""Arithmetic on sizes that a trace leaves open. Python's own would hold it to one outcome."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

_Result = TypeVar("_Result")


def larger(a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return a if a > b else b
    return torch.sym_max(a, b)


def smaller(a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return a if a < b else b
    return torch.sym_min(a, b)


def positive(size: int) -> int:
    """1 if `size` is above 0, and otherwise 0."""
    if type(size) is int:
        return 1 if size > 0 else 0
    return torch.sym_min(torch.sym_max(size, 0), 1)


def certain(condition: bool) -> bool:
    """`condition`, or False unless it holds for all the sizes that a trace leaves open."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def constant(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cache a function of plain values, and hide the tensors that it makes from any trace."""

    @functools.lru_cache(maxsize=64)
    @functools.wraps(function)
    def untraced(*args: Any) -> _Result:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*args)

    return untraced
