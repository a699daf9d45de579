"""Checks on what JaggedTensor's methods are given. FX proxies pass them all."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Proxy

from ..ops import _offsets
from ..ops._core import checks
from ..ops._core.backend import Kernel, kernel_name
from .tracing import is_concrete


class _Array(Protocol):
    """A NumPy array, named without importing NumPy."""

    def __array__(self) -> Any: ...


Integers = Tensor | Sequence[int] | _Array  # What `index_tensor` takes


def check_type(name: str, value: Any, kind: type, wording: str | None = None) -> None:
    if not isinstance(value, (kind, Proxy)):
        raise TypeError(
            f"{name} must be {wording or 'a ' + kind.__name__}, got {type(value).__name__}"
        )


def check_parts(values: Tensor, offsets: Tensor, sync: bool) -> bool:
    """Check what can be known of the two tensors now; return whether they were concrete."""
    check_type("values", values, Tensor)
    check_type("offsets", offsets, Tensor)
    if isinstance(values, Proxy) or isinstance(offsets, Proxy):
        return False
    checks.check_jagged(values, offsets)
    if not is_concrete(values, offsets):
        return False
    if not offsets.is_meta:
        checks.verify_offsets("offsets", offsets, values.shape[0], sync)
    return True


def check_total(name: str, values: Tensor, like: Tensor) -> None:
    """Check that two tensors hold equally many items, a number that may depend on the data."""
    if not torch.compiler.is_compiling() or not values.ndim:
        checks.check_shape(name, values, like.shape[0], "...")
    else:
        torch._check(values.shape[0] == like.shape[0])


def check_alike(
    name: str,
    parts: Sequence[Any],
    kind: type,
    keys: Sequence[str] | None = None,
    any_dtype: bool = False,
) -> None:
    """Check that there are `parts`, all of this `kind`, whose items share a shape and dtype."""
    if len(parts) == 0:
        raise ValueError(f"{name} must hold at least one {kind.__name__} to give a dtype, got none")
    names = [f"{name}[{key}]" for key in keys or range(len(parts))]
    for label, part in zip(names, parts, strict=True):
        check_type(label, part, kind)
    tensors = [part if kind is Tensor else part.values for part in parts]
    if is_concrete(*tensors):
        for label, tensor in zip(names, tensors, strict=True):
            checks.check_shape(label, tensor, "length", *tensors[0].shape[1:])
            (checks.check_device if any_dtype else checks.check_dtype)(label, tensor, tensors[0])


def integer_tensor(entries: Sequence[int], like: Tensor) -> Tensor:
    """An int64 tensor of `entries`, which may be traced sizes, on `like`'s device."""
    if is_concrete(like):
        return torch.tensor(entries, dtype=torch.int64, device=like.device)
    # Unlike the call above, this bakes in no device, and TorchScript takes it.
    parts = [like.new_full([1], entry, dtype=torch.int64) for entry in entries]
    return torch.cat(parts) if parts else like.new_zeros([0], dtype=torch.int64)


def _is_index(entry: Any) -> bool:
    return isinstance(entry, Integral) and not isinstance(entry, bool)


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array. Nothing here imports NumPy, which is optional."""
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def array_tensor(array: Any) -> Tensor:
    """A copy of a NumPy array, which may be read-only or have negative strides."""
    return torch.from_numpy(array.copy())


def index_tensor(indices: Any, like: Tensor, bools: bool = False) -> Any:
    """Let a list or a NumPy array of ints, or if asked of bools, stand for a tensor of them."""
    if isinstance(indices, Tensor) or not isinstance(like, (Tensor, Proxy)):
        return indices
    if is_array(indices):
        if isinstance(like, Proxy):
            return index_tensor(indices.tolist(), like, bools)
        tensor = array_tensor(indices).to(like.device)
        integers = not (tensor.is_floating_point() or tensor.dtype == torch.bool)
        return tensor.long() if integers or not tensor.numel() else tensor
    if isinstance(indices, (list, tuple, range)):
        if all(map(_is_index, indices)):
            return integer_tensor(indices, like)
        if bools and all(type(entry).__name__ in ("bool", "bool_") for entry in indices):
            return integer_tensor([int(entry) for entry in indices], like) != 0
    return indices


def clipped(offsets: Tensor, name: str, limit: Any, extra: int, kernel: Kernel) -> Tensor:
    """Offsets of the same rows cut to `limit + extra` items, where `limit` is an int or `[B]`."""
    if not isinstance(limit, int) and isinstance(limit, Integral):  # As NumPy's integers are
        limit = int(limit)
    if isinstance(limit, int):
        checks.check_count(name, limit)
        return _offsets.clip_offsets(offsets, None, limit + extra, name, kernel_name(kernel))
    if not isinstance(limit, torch.SymInt):
        limit = index_tensor(limit, offsets)
        check_type(name, limit, Tensor, "an int or a Tensor")
    return _offsets.clip_offsets(offsets, limit, extra, name, kernel_name(kernel))
