"""Argument checks shared by the operators.

`check_*` functions look at shapes, dtypes and devices only, so fake implementations call them
too. `read_*` functions look at contents, which costs a sync on a GPU; a trace skips them.
"""

import contextvars
import os
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

INDEX_DTYPES = frozenset((torch.int32, torch.int64))
_FLOATING = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
REAL_TYPES = (Tensor, torch.nn.Parameter)  # Not fake, so their sizes are ints
# The dict behind `os.environ`, whose own `get` raises and catches two exceptions for a missing key.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_CHECK, _ON = os.environ.encodekey("JAGGED_CHECK"), os.environ.encodevalue("1")
# Set while tracing an operator that will not be there to check its sizes when the graph runs
guarding = contextvars.ContextVar("guarding", default=False)


def known(condition: bool) -> bool:
    """`condition`, or False where it depends on a size that a trace cannot know."""
    if type(condition) is bool:
        return condition
    if isinstance(condition, Tensor) and torch.jit.is_tracing():  # Its sizes are tensors.
        raise RuntimeError(
            "torch.jit.trace cannot record jagged's ops; use torch.jit.script(jagged.trace(model))"
        )
    # Imported late because it brings sympy, which is slow to import.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guarding.get():
        node = condition.node
        if getattr(node.expr, "rel_op", "") == "!=" and not node.hint:
            torch._check(torch.sym_not(condition))  # Sizes that differ would be an error.
    return guard_or_false(condition)


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` only stands for data, and its sizes may be symbols."""
    return type(tensor) not in REAL_TYPES and is_fake(tensor)


def on_host(tensor: Tensor) -> bool:
    """Whether reading `tensor` costs no sync, so that work can be cut to fit its contents."""
    return tensor.is_cpu and not is_traced(tensor)


def any_empty(*tensors: Tensor) -> bool:
    """Whether one of `tensors` has no elements. A trace goes on as if all had some."""
    for tensor in tensors:
        empty = tensor.numel() == 0
        if empty is True or (empty is not False and known(empty)):
            return True
    return False


def checks_contents(tensor: Tensor, asked: bool = False) -> bool:
    """Whether to read `tensor`'s contents: on a CPU, when `asked`, or under JAGGED_CHECK=1."""
    if tensor.is_cpu:
        return not is_traced(tensor)
    if asked or _ENVIRONMENT.get(_CHECK) == _ON:
        capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        return not (capturing or is_traced(tensor))
    return False


def check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"{name} must be on {like.device} with the data, got {tensor.device}")


def check_dtype(name: str, tensor: Tensor, like: Tensor) -> None:
    """Check that `tensor` has `like`'s dtype and device."""
    if tensor.dtype != like.dtype:
        raise TypeError(f"{name} must be {like.dtype} like the other data, got {tensor.dtype}")
    check_device(name, tensor, like)


def check_floating(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _FLOATING:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, *expected: int | str) -> torch.Size:
    """Check and return `tensor`'s shape. A string names any size; a last `...` allows more axes."""
    shape, last = tensor.shape, expected[-1] if expected else None
    if type(last) is int and type(tensor) in REAL_TYPES and shape == expected:
        return shape
    spare = len(shape) - len(expected)
    if not spare or (spare >= -1 and type(last) is str and last == "..."):
        for axis, wanted in enumerate(expected):
            differs = type(wanted) is not str and shape[axis] != wanted
            if differs is not False and known(differs):
                break
        else:
            return shape
    listed = ", ".join(map(str, expected))
    raise ValueError(f"{name} must have shape [{listed}], got {list(shape)}")


def check_count(name: str, count: int | None) -> None:
    if count is not None and (negative := count < 0) is not False and known(negative):
        raise ValueError(f"{name} must not be negative, got {count}")


def check_fill(name: str, fill: float, values: Tensor) -> None:
    """Check that the number `fill` would not change on its way into integer `values`."""
    if (given := fill != 0) is False or not known(given):
        return
    if not (values.is_floating_point() or values.is_complex()):
        info = None if values.dtype == torch.bool else torch.iinfo(values.dtype)
        low, high = (0, 1) if info is None else (info.min, info.max)
        if known(fill < low) or known(fill > high) or known(fill % 1 != 0):
            raise ValueError(f"{name} must be a value of {values.dtype}, got {fill}")


def check_indices(name: str, indices: Tensor, like: Tensor, *shape: int | str) -> None:
    """Check that `indices` is an int32 or int64 tensor of `shape` on `like`'s device."""
    if indices.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must be torch.int32 or torch.int64, got {indices.dtype}")
    check_shape(name, indices, *shape)
    check_device(name, indices, like)


def check_offsets(name: str, offsets: Tensor, like: Tensor, batch: int | None = None) -> int:
    """Check the form of `offsets`, which must describe `batch` rows if given; return that count."""
    if offsets.dtype not in INDEX_DTYPES or offsets.ndim != 1 or offsets.device != like.device:
        check_indices(name, offsets, like, "B + 1")
    rows = offsets.numel() - 1
    if type(rows) is int and rows >= 0 and (batch is None or (rows == batch) is True):
        return rows
    if known(rows < 0):
        raise ValueError(f"{name} must hold at least the leading 0, got an empty tensor")
    torch._check(rows >= 0)  # For a trace that could not tell
    if batch is not None and known(rows != batch):
        raise ValueError(f"{name} must describe a batch of {batch} rows, got {rows}")
    return rows


def check_jagged(
    values: Tensor, offsets: Tensor, names: tuple[str, str] = ("values", "offsets")
) -> int:
    """Check the form of a jagged tensor; return its batch size."""
    if values.ndim == 0:
        check_shape(names[0], values, "total", "...")
    return check_offsets(names[1], offsets, values)


def check_fits(name: str, dtype: torch.dtype, total: int) -> None:
    """Check that offsets of `dtype` can count `total` items."""
    if dtype == torch.int32 and known(total >= 2**31):
        raise ValueError(f"{name} must be torch.int64 to count {total} items, got torch.int32")


def size_of(count: Tensor, given: int | None = None) -> Any:
    """`given`, or else `count` on the host: in a trace, a size that the program reads."""
    size: Any = count.item() if given is None else given
    if type(size) is not int:
        torch._check(size >= 0)
    return size


def read_offsets(name: str, offsets: Tensor, total: int | None) -> Tensor:
    """Check that `offsets` rise from 0 to `total` (anywhere if None); return them on the CPU."""
    if is_traced(offsets):
        return offsets
    host = offsets.cpu()
    first, last = int(host[0]), int(host[-1])
    if first != 0:
        raise ValueError(f"{name} must start at 0, got {first}")
    falls = host[1:] < host[:-1]
    if falls.any():
        row = int(falls.nonzero()[0])
        raise ValueError(
            f"{name} must never decrease, got {int(host[row])} then {int(host[row + 1])} "
            f"at row {row}"
        )
    if total is not None and last != total:
        raise ValueError(f"{name} must end at the number of items, {total}, got {last}")
    return host


def read_total(target: Tensor, total: int | None) -> int:
    """The number of items in a result with `target` offsets. Without `total`, this syncs."""
    if total is None or checks_contents(target):
        return size_of(read_offsets("the result's offsets", target, total)[-1])
    return total


def verify_offsets(name: str, offsets: Tensor, total: int, asked: bool = False) -> None:
    """Check that `offsets` can count `total` items, and their contents where that is due."""
    if (total < 2**31) is not True:
        check_fits(name, offsets.dtype, total)
    if checks_contents(offsets, asked):
        read_offsets(name, offsets, total)


def exact_sum(counts: Tensor) -> int:
    """The sum of counts on the CPU, which in int64 could wrap."""
    if not is_traced(counts) and counts.numel() and int(counts.max()) * counts.numel() >= 2**63:
        return sum(counts.tolist())
    return size_of(counts.sum())


def read_lengths(name: str, lengths: Tensor, total: int | None = None) -> Tensor:
    """Check that `lengths` are not negative and add up to `total`; return them on the CPU."""
    if is_traced(lengths):
        return lengths
    host = lengths.cpu()
    if host.numel() and int(host.min()) < 0:
        raise ValueError(
            f"{name} must not be negative, got {int(host.min())} at row {int(host.argmin())}"
        )
    if total is not None and (found := exact_sum(host)) != total:
        raise ValueError(f"{name} must add up to the number of items, {total}, got {found}")
    return host


def check_range(name: str, low: int, high: int, size: int) -> None:
    """Check that indices whose extremes are `low` and `high` lie in `[0, size)`."""
    if low < 0 or high >= size:
        raise IndexError(f"{name} must lie in [0, {size}), got {low if low < 0 else high}")


def verify_indices(name: str, indices: Tensor, size: int, asked: bool = False) -> None:
    """Check that `indices` lie in `[0, size)`, where reading them is due."""
    if checks_contents(indices, asked) and indices.numel():
        low, high = torch.stack(indices.aminmax()).tolist()
        check_range(name, low, high, size)
