"""Operators that cut or pad each row to another length: padding, unpadding, head and tail.

`resize` is the general one, and the backward of all. Its source and its target are jagged, or
dense `[B, length, *dims]` where their offsets are None. On side "left", rows lose and gain items
at their start; on side "right", at their end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Kernel, kernel_name
from ._core.define import Gradients, Saved, Scalar, Shape, Size, define, dynamic_size
from ._core.rows import after_zero
from ._core.sizes import constant
from ._offsets import COPY


def _is_left(side: str, name: str = "side") -> bool:
    if side not in ("left", "right"):
        raise ValueError(f"{name} must be 'left' or 'right', got {side!r}")
    return side == "left"


def _longest(lengths: Tensor) -> int:
    return checks.size_of(after_zero(lengths).max())


def _check_room(name: str, lengths: Tensor, room: int) -> None:
    if not checks.is_traced(lengths) and _longest(lengths) > room:
        raise ValueError(
            f"{name} must give rows of at most the dense length, {room}, got {_longest(lengths)} "
            f"at row {int(lengths.argmax())}"
        )


def _way_back(values: Tensor, source: Tensor | None, target: Tensor | None, side: str) -> Saved:
    """The arguments of the `resize` that takes a gradient from `target` rows back to `source`."""
    total = values.shape[1 if source is None else 0]
    return dict(offsets=target, target=source, total=total, side=side)


class Resize(NamedTuple):
    values: Tensor
    offsets: Tensor | None
    target: Tensor | None
    total: Size | None  # For a dense target, its length
    side: str
    kernel: str

    def _new(self, total: int, batch: int | None = None) -> Tensor:
        """The empty result. `batch` comes from a check of the source's offsets, if one was made."""
        values = self.values
        _is_left(self.side)
        checks.check_count("total", total)
        if self.offsets is None:
            batch, _, *dims = checks.check_shape("values", values, "B", "length", "...")
        else:
            batch = checks.check_jagged(values, self.offsets) if batch is None else batch
            _, *dims = values.shape
        if self.target is None:
            return values.new_empty(batch, total, *dims)
        checks.check_offsets("target", self.target, values, batch)
        return values.new_empty(total, *dims)

    def fake(self) -> Tensor:
        return self._new(dynamic_size(self.total))

    def run(self) -> Tensor:
        values, offsets, target, total = self.values, self.offsets, self.target, self.total
        batch = None if offsets is None else checks.check_jagged(values, offsets)
        if offsets is not None:
            checks.verify_offsets("offsets", offsets, values.shape[0])
        if target is not None:
            total = checks.read_total(target, total)
        if total is None:
            raise ValueError("total must be given for a dense result, got None")
        out = self._new(total, batch)
        backend = COPY.choose(self.kernel, values)
        backend.resize(out, target, values, offsets, self.side == "left", 0)
        return out

    def save(self, output: Tensor) -> Saved:
        return _way_back(self.values, self.offsets, self.target, self.side)

    @staticmethod
    def backward(grad: Tensor, **way: Any) -> Gradients:
        return dict(values=resize(grad, **way))


@constant
def _rounded(fill: float, dtype: torch.dtype) -> float:
    """`fill` as `dtype` holds it. Some of torch's fills refuse a value that rounds to infinity."""
    return torch.tensor(fill, dtype=torch.float64, device="cpu").to(dtype).item()


class ToPadded(NamedTuple):
    values: Tensor
    offsets: Tensor
    max_len: Size | None
    padding_value: Scalar
    side: str
    kernel: str

    def _check(self) -> int:
        _is_left(self.side)
        checks.check_count("max_len", self.max_len)
        checks.check_fill("padding_value", self.padding_value, self.values)
        return checks.check_jagged(self.values, self.offsets)

    def fake(self) -> Tensor:
        batch = self._check()
        return self.values.new_empty(batch, dynamic_size(self.max_len), *self.values.shape[1:])

    def run(self) -> Tensor:
        batch, values, offsets = self._check(), self.values, self.offsets
        (total, *dims), max_len, fill = values.shape, self.max_len, self.padding_value
        if max_len is None:
            max_len = _longest(checks.read_offsets("offsets", offsets, total).diff())
        else:
            checks.verify_offsets("offsets", offsets, total)
        if fill and values.is_floating_point():
            fill = _rounded(fill, values.dtype)
        out = values.new_empty(batch, max_len, *dims)
        backend = COPY.choose(self.kernel, values)
        backend.resize(out, None, values, offsets, self.side == "left", fill)
        return out

    def save(self, output: Tensor) -> Saved:
        return {"total": self.values.shape[0]}

    @staticmethod
    def backward(grad: Tensor, offsets: Tensor, total: int, side: str, kernel: str) -> Gradients:
        return {"values": resize(grad, None, offsets, total, side, kernel)}


class FromPadded(NamedTuple):
    dense: Tensor
    lengths: Tensor
    total: Size | None
    sync: bool
    side: str
    kernel: str

    def _check(self) -> bool:
        checks.check_shape("dense", self.dense, "B", "length", "...")
        checks.check_indices("lengths", self.lengths, self.dense, self.dense.shape[0])
        checks.check_count("total", self.total)
        return _is_left(self.side)

    def fake(self) -> tuple[Tensor, Tensor]:
        self._check()
        out = self.dense.new_empty(dynamic_size(self.total), *self.dense.shape[2:])
        return out, self.lengths.new_empty(self.lengths.shape[0] + 1)

    def run(self) -> tuple[Tensor, Tensor]:
        left, dense, lengths, total = self._check(), self.dense, self.lengths, self.total
        if total is None or checks.checks_contents(lengths, self.sync):
            host = checks.read_lengths("lengths", lengths, total)
            _check_room("lengths", host, dense.shape[1])
            total = checks.exact_sum(host)
        checks.check_fits("lengths", lengths.dtype, total)
        backend = COPY.choose(self.kernel, dense)
        offsets = backend.running_total(lengths)
        out = dense.new_empty(total, *dense.shape[2:])
        backend.resize(out, offsets, dense, None, left, None)
        return out, offsets

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        return _way_back(self.dense, None, output[1], self.side)

    @staticmethod
    def backward(grad: Tensor, **way: Any) -> Gradients:
        return dict(dense=resize(grad, **way))


class Pack(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor
    total: Size | None
    padding_side: str
    kernel: str

    def _check(self) -> bool:
        checks.check_shape("x", self.x, "B", "length", "...")
        checks.check_offsets("cu_seqlens", self.cu_seqlens, self.x, self.x.shape[0])
        checks.check_count("total", self.total)
        return _is_left(self.padding_side, "padding_side")

    def fake(self) -> Tensor:
        self._check()
        return self.x.new_empty(dynamic_size(self.total), *self.x.shape[2:])

    def run(self) -> Tensor:
        left, x, offsets, total = self._check(), self.x, self.cu_seqlens, self.total
        if total is None or checks.checks_contents(offsets):
            host = checks.read_offsets("cu_seqlens", offsets, total)
            _check_room("cu_seqlens", host.diff(), x.shape[1])
            total = checks.size_of(host[-1])
        out = x.new_empty(total, *x.shape[2:])
        COPY.choose(self.kernel, x).resize(out, offsets, x, None, left, None)
        return out

    def save(self, output: Tensor) -> Saved:
        return _way_back(self.x, None, self.cu_seqlens, self.padding_side)

    @staticmethod
    def backward(grad: Tensor, **way: Any) -> Gradients:
        return dict(x=resize(grad, **way))


class Unpack(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor
    desired_shape: Shape | None
    padding_side: str
    kernel: str

    def length(self) -> int | None:
        """Check the arguments, and return the dense length if `desired_shape` gives it."""
        batch = checks.check_jagged(self.x, self.cu_seqlens, ("x", "cu_seqlens"))
        _is_left(self.padding_side, "padding_side")
        if self.desired_shape is None:
            return None
        shape, dims = list(self.desired_shape), list(self.x.shape[1:])
        if len(shape) < 2 or checks.known(shape[0] != batch) or shape[2:] != dims:
            raise ValueError(f"desired_shape must be {[batch, 'length', *dims]}, got {shape}")
        checks.check_count("desired_shape[1]", shape[1])
        return shape[1]

    def fake(self) -> Tensor:
        length = dynamic_size(self.length())
        return self.x.new_empty(self.cu_seqlens.shape[0] - 1, length, *self.x.shape[1:])

    def run(self) -> Tensor:
        length, x, offsets = self.length(), self.x, self.cu_seqlens
        if length is None or checks.checks_contents(offsets):
            lengths = checks.read_offsets("cu_seqlens", offsets, x.shape[0]).diff()
            length = _longest(lengths) if length is None else length
            _check_room("cu_seqlens", lengths, length)
        out = x.new_empty(offsets.shape[0] - 1, length, *x.shape[1:])
        COPY.choose(self.kernel, x).resize(out, None, x, offsets, self.padding_side == "left", 0)
        return out

    def save(self, output: Tensor) -> Saved:
        return _way_back(self.x, self.cu_seqlens, None, self.padding_side)

    @staticmethod
    def backward(grad: Tensor, **way: Any) -> Gradients:
        return dict(x=resize(grad, **way))


resize = define("resize", Resize)
to_padded = define("to_padded", ToPadded)
from_padded = define("from_padded", FromPadded, differentiable=1)
_pack_operator = define("pack_sequence", Pack)
_unpack_operator = define("unpack_sequence", Unpack)


def pack_sequence(
    x: Tensor,
    cu_seqlens: Tensor,
    padding_side: str = "left",
    kernel: Kernel = Kernel.AUTO,
    *,
    total: int | None = None,
) -> Tensor:
    """Drop the padding on `padding_side` of `x [B, S, *dims]`, giving `[total, *dims]`.

    `cu_seqlens [B + 1]` are the result's offsets. Syncs once without `total`.

    >>> ops.pack_sequence(torch.tensor([[0, 1], [2, 3]]), torch.tensor([0, 1, 3])).tolist()
    [1, 2, 3]
    """
    return _pack_operator(x, cu_seqlens, total, padding_side, kernel_name(kernel))


def unpack_sequence(
    x: Tensor,
    cu_seqlens: Tensor,
    padding_side: str = "left",
    desired_shape: Sequence[int] | None = None,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Pad `x [total, *dims]` with zeros on `padding_side` to `desired_shape`, `[B, S, *dims]`.

    `cu_seqlens [B + 1]` are the offsets of x. Without that shape, S is the longest row, and the
    call syncs once.
    """
    return _unpack_operator(x, cu_seqlens, desired_shape, padding_side, kernel_name(kernel))
