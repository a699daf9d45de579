"""What the modules do alike with their arguments. All of it traces.

Contents are checked as the ops check them: on a CPU, or with a sync under JAGGED_CHECK=1.
"""

import numbers
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from jagged import JaggedTensor

_REAL = frozenset((Tensor, nn.Parameter))


def _is_real(*tensors: Any) -> bool:
    """Whether these are tensors in eager code, rather than a trace's stand-ins."""
    return not torch.compiler.is_compiling() and _REAL.issuperset(map(type, tensors))


def _may_read(tensor: Tensor) -> bool:
    if tensor.is_cuda and os.environ.get("JAGGED_CHECK") == "1":
        return not torch.cuda.is_current_stream_capturing()
    return tensor.is_cpu


def check_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, (kind, Proxy)):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def check_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < least:
            raise ValueError(f"{name} must be at least {least}, got {size}")


def number(name: str, value: float) -> float:
    """`value` as a float. A learned one is refused, as it would never change."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, got a tensor that requires a gradient")
    return float(value)


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """Check a tensor's shape, unless it is being traced. A string names an axis of any size."""
    check_type(name, tensor, Tensor)
    if _is_real(tensor) and tensor.shape != shape:
        pairs = zip(tensor.shape, shape, strict=False)
        if tensor.ndim != len(shape) or any(isinstance(n, int) and n != m for m, n in pairs):
            listed = ", ".join(map(str, shape))
            raise ValueError(f"{name} must have shape [{listed}], got {list(tensor.shape)}")


def check_integers(name: str, tensor: Tensor, like: Tensor, *shape: int | str) -> None:
    """Check the form of ids or times, unless they are being traced."""
    check_type(name, tensor, Tensor)
    if _is_real(tensor, like):
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be torch.int32 or torch.int64, got {tensor.dtype}")
        if tensor.shape != shape:
            check_shape(name, tensor, *shape)
        if tensor.device != like.device:
            raise ValueError(f"{name} must be on {like.device} with the data, got {tensor.device}")


def check_ids(name: str, ids: Tensor, table: Tensor, *shape: int | str) -> None:
    """Check that `ids` name rows of `table`, unless they are being traced."""
    check_integers(name, ids, table, *shape)
    if _is_real(ids, table) and ids.numel() and _may_read(ids):
        low, high = torch.stack(ids.aminmax()).tolist()
        if low < 0 or high >= len(table):
            raise IndexError(
                f"{name} must lie in [0, {len(table)}), got {low if low < 0 else high}"
            )


def check_batch(name: str, jt: JaggedTensor, items: JaggedTensor) -> None:
    """Check that `jt` has as many rows as `items`."""
    check_type(name, jt, JaggedTensor)
    if _is_real(jt.offsets, items.offsets) and jt.batch_size != items.batch_size:
        raise ValueError(
            f"{name} must describe a batch of {items.batch_size} rows, got {jt.batch_size}"
        )


def in_rows_of(
    items: JaggedTensor, name: str, jt: JaggedTensor, owner: str = "items"
) -> JaggedTensor:
    """`jt`, one number an item, which must have the lengths of `items`, the argument `owner`."""
    check_type(owner, items, JaggedTensor)
    check_batch(name, jt, items)
    if jt.offsets is items.offsets:
        return jt
    if not _is_real(jt.offsets, items.offsets):  # The sum compares them when the graph runs.
        return items.with_values(jt.values.new_zeros(items.values.size()[:1])) + jt
    differ = _may_read(jt.offsets) and not torch.equal(jt.offsets, items.offsets)
    if differ or len(jt.values) != len(items.values):
        row = int((jt.lengths != items.lengths).int().argmax())
        raise ValueError(
            f"{name} must have the lengths of {owner}, got {int(jt.lengths[row])} for "
            f"{int(items.lengths[row])} at row {row}"
        )
    return items.with_values(jt.values)


def flat_times(name: str, times: JaggedTensor | Tensor | None, x: JaggedTensor) -> Tensor | None:
    """`times` as `[total]` or None. They may come as a JaggedTensor with the lengths of `x`."""
    if isinstance(times, JaggedTensor):
        return in_rows_of(x, name, times, "the events").values
    if isinstance(times, Proxy):
        return _flat_when_run(name, times, x.values, x.offsets)
    return times


# A leaf of traced graphs, where only a run tells what `times` is. Saved graphs name it.
@torch.fx.wrap
def _flat_when_run(
    name: str, times: Tensor | None, values: Tensor, offsets: Tensor
) -> Tensor | None:
    if not torch.jit.is_scripting():
        if isinstance(times, JaggedTensor):
            return flat_times(name, times, JaggedTensor(values, offsets))
    return times


def embed(name: str, ids: JaggedTensor, table: Tensor) -> JaggedTensor:
    """`table[ids]`. Its backward is two launches; `F.embedding`'s sorts."""
    check_type(name, ids, JaggedTensor)
    check_ids(name, ids.values, table, "total")
    return ids.with_values(table.index_select(0, ids.values))
