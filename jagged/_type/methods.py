"""The methods that a JaggedTensor shares with a Tensor. Only a copy between devices syncs."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.fx import Proxy

from .axes import item_axis, values_axis
from .functions import apply, method_of_tensor
from .pointwise import Pair

if TYPE_CHECKING:
    from .tensor import JaggedTensor

_EACH = "of each number. Tensors among the arguments are as for `+`. Never syncs."
_ALONG = "along an item's own axis `dim`: 2 or later, or negative. Never syncs."


def _method(name: str, doc: str = _EACH) -> Callable[..., JaggedTensor]:
    on_values = method_of_tensor(name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return apply(name, on_values, (self, *args), kwargs)

    method.__name__ = name
    method.__qualname__, method.__doc__ = f"JaggedTensor.{name}", f"`Tensor.{name}` {doc}"
    return method


def _cast(dtype: torch.dtype) -> Callable[[Any], JaggedTensor]:
    def method(self: Any) -> Any:
        return self._rewrap(self.values.to(dtype=dtype), self.offsets)

    method.__doc__ = f"The same rows with values of `{dtype}`. Never syncs."
    return method


class _Shape:
    """`shape` while FX traces, when the number of axes is not known."""

    def __init__(self, size: Callable[[int], Any]) -> None:
        self._size = size

    def __getitem__(self, dim: int) -> Any:
        return self._size(dim)

    __iter__ = None


class TensorMethods(Pair):
    @property
    def ndim(self) -> builtins.int:
        """The number of axes: the batch, the jagged axis, and an item's own."""
        return self.values.dim() + 1

    def dim(self) -> builtins.int:
        """`ndim`."""
        return self.ndim

    @property
    def shape(self) -> Any:
        """`(B, None, *dims)`: the jagged axis has no one size. Under FX it can only be indexed."""
        if isinstance(self.values, Proxy):
            return _Shape(self.size)
        return (self.offsets.shape[0] - 1, None, *self.values.shape[1:])

    def size(self, dim: builtins.int | None = None) -> Any:
        """`shape`, or its entry `dim`."""
        if dim is None:
            return self.shape
        if not isinstance(self.values, Proxy):
            return self.shape[dim]
        if dim == 0:
            return self.offsets.size(0) - 1
        axis = values_axis("size", self.values, dim)
        return self.values.size(axis) if axis else None

    def numel(self) -> builtins.int:
        """How many numbers all rows hold."""
        return self.values.numel()

    def is_floating_point(self) -> builtins.bool:
        """Whether the values are."""
        return self.values.is_floating_point()

    @property
    def is_cuda(self) -> builtins.bool:
        """Whether it lies on a GPU."""
        return self.values.is_cuda

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether the values do."""
        return self.values.requires_grad

    @property
    def grad(self) -> Self | None:
        """The values' gradient in the same rows, or None if they have none."""
        grad = self.values.grad
        return None if grad is None else self._rewrap(grad, self.offsets)

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        """Set whether the values need a gradient, in place, and return this tensor."""
        self.values.requires_grad_(requires_grad)
        return self

    def detach(self) -> Self:
        """The same rows, cut off from autograd."""
        return self._rewrap(self.values.detach(), self.offsets)

    def contiguous(self) -> Self:
        """The same rows with contiguous values."""
        return self._rewrap(self.values.contiguous(), self.offsets)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """`Tensor.to` on the values. The offsets follow to their device and keep their dtype."""
        args = tuple([x.values if isinstance(x, Pair) else x for x in args])
        values = self.values.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", any(x is True for x in args[1:3]))
        return self._rewrap(values, self.offsets.to(values.device, non_blocking=non_blocking))

    def type_as(self, other: Self | Tensor) -> Self:
        """The same rows with the dtype and device of `other`."""
        return self.to(other.device, other.dtype)  # type: ignore[union-attr]

    def cpu(self) -> Self:
        """The same rows on the CPU. From a GPU, that syncs."""
        return self._rewrap(self.values.cpu(), self.offsets.cpu())

    def cuda(self, device: Any = None, non_blocking: builtins.bool = False) -> Self:
        """The same rows on `device`, by default the current GPU."""
        values = self.values.cuda(device, non_blocking)
        return self._rewrap(values, self.offsets.cuda(device, non_blocking))

    def pin_memory(self) -> Self:
        """The same rows in page-locked memory, from which a copy to a GPU need not block."""
        return self._rewrap(self.values.pin_memory(), self.offsets.pin_memory())

    def unsqueeze(self, dim: builtins.int) -> Self:
        """Add an axis of size 1 to each item, at `dim`: 2 or later, or negative."""
        axis = item_axis("unsqueeze", self.values, dim, added=1)
        return self._rewrap(self.values.unsqueeze(axis), self.offsets)

    def squeeze(self, dim: builtins.int | None = None) -> Self:
        """Drop the item's axis `dim` if its size is 1; by default, all such axes of an item."""
        values = self.values
        if dim is not None:
            return self._rewrap(values.squeeze(item_axis("squeeze", values, dim)), self.offsets)
        item = values.new_empty(values.size()[1:]).squeeze()
        return self._rewrap(values.reshape(values.size()[:1] + item.size()), self.offsets)

    def flatten(self, start_dim: builtins.int = 2, end_dim: builtins.int = -1) -> Self:
        """Merge an item's axes from `start_dim` to `end_dim`, by default all of them."""
        start, end = (item_axis("flatten", self.values, dim) for dim in (start_dim, end_dim))
        return self._rewrap(self.values.flatten(start, end), self.offsets)

    def unflatten(self, dim: builtins.int, sizes: Sequence[builtins.int]) -> Self:
        """Part the item's axis `dim` into axes of `sizes`, as in `x.unflatten(-1, (heads, -1))`."""
        axis = item_axis("unflatten", self.values, dim)
        return self._rewrap(torch.unflatten(self.values, axis, sizes), self.offsets)

    def transpose(self, dim0: builtins.int, dim1: builtins.int) -> Self:
        """Swap two of an item's axes."""
        first, second = (item_axis("transpose", self.values, dim) for dim in (dim0, dim1))
        return self._rewrap(self.values.transpose(first, second), self.offsets)

    def where(self, condition: Any, other: Any) -> Self:
        """These items where `condition` is true, and else `other`'s. Both are as for `+`."""
        return apply("where", torch.where, (condition, self, other), {})

    double = _cast(torch.float64)
    float = _cast(torch.float32)
    half = _cast(torch.float16)
    bfloat16 = _cast(torch.bfloat16)
    long = _cast(torch.int64)
    int = _cast(torch.int32)
    short = _cast(torch.int16)
    bool = _cast(torch.bool)

    amax = _method("amax", _ALONG)
    amin = _method("amin", _ALONG)
    norm = _method("norm", _ALONG)
    prod = _method("prod", _ALONG)
    std = _method("std", _ALONG)
    chunk: Any = _method("chunk", _ALONG)
    matmul = _method("matmul", "of each item, as `@`. Never syncs.")

    abs = _method("abs")
    acos = _method("acos")
    add = _method("add")
    addcdiv = _method("addcdiv")
    addcmul = _method("addcmul")
    asin = _method("asin")
    atan = _method("atan")
    atan2 = _method("atan2")
    bitwise_and = _method("bitwise_and")
    bitwise_not = _method("bitwise_not")
    bitwise_or = _method("bitwise_or")
    bitwise_xor = _method("bitwise_xor")
    ceil = _method("ceil")
    clamp = _method("clamp")
    clamp_max = _method("clamp_max")
    clamp_min = _method("clamp_min")
    clip = _method("clip")
    clone = _method("clone")
    cos = _method("cos")
    cosh = _method("cosh")
    div = _method("div")
    eq = _method("eq")
    erf = _method("erf")
    exp = _method("exp")
    exp2 = _method("exp2")
    expm1 = _method("expm1")
    floor = _method("floor")
    floor_divide = _method("floor_divide")
    fmod = _method("fmod")
    frac = _method("frac")
    ge = _method("ge")
    gt = _method("gt")
    isclose = _method("isclose")
    isfinite = _method("isfinite")
    isinf = _method("isinf")
    isnan = _method("isnan")
    le = _method("le")
    lerp = _method("lerp")
    log = _method("log")
    log10 = _method("log10")
    log1p = _method("log1p")
    log2 = _method("log2")
    logaddexp = _method("logaddexp")
    logical_and = _method("logical_and")
    logical_not = _method("logical_not")
    logical_or = _method("logical_or")
    logical_xor = _method("logical_xor")
    logit = _method("logit")
    lt = _method("lt")
    masked_fill = _method("masked_fill")
    maximum = _method("maximum")
    minimum = _method("minimum")
    mul = _method("mul")
    nan_to_num = _method("nan_to_num")
    ne = _method("ne")
    neg = _method("neg")
    pow = _method("pow")
    reciprocal = _method("reciprocal")
    relu = _method("relu")
    remainder = _method("remainder")
    round = _method("round")
    rsqrt = _method("rsqrt")
    sigmoid = _method("sigmoid")
    sign = _method("sign")
    sin = _method("sin")
    sinh = _method("sinh")
    sqrt = _method("sqrt")
    square = _method("square")
    sub = _method("sub")
    tan = _method("tan")
    tanh = _method("tanh")
    trunc = _method("trunc")
