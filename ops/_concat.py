"""Operators that join two jagged tensors row by row, and part them again.

A side without offsets is dense, with `len_*` items a row. With a `context`, the sides are an
HSTU history's old and L2 parts, and the first `context` items of the right side go in front.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Kernel, kernel_name
from ._core.define import Gradients, Saved, Size, define, dynamic_size
from ._offsets import COPY


class _Names(NamedTuple):
    values: str
    offsets: str
    length: str


_PLAIN = (
    _Names("values_left", "offsets_left", "max_len_left"),
    _Names("values_right", "offsets_right", "max_len_right"),
)
_L2 = (_Names("minus_l2_x", "minus_l2_offsets", ""), _Names("l2_x", "l2_offsets", ""))

Rows = Tensor | int  # One side's rows: their offsets, or the length that they all have.


def _dense_length(names: _Names, length: int | None) -> int:
    if length is None:
        raise ValueError(f"{names.length} must be given when {names.offsets} is None")
    checks.check_count(names.length, length)
    return length


def _check_sides(
    call: "Concat | Split", like: Tensor
) -> tuple[tuple[_Names, _Names], Rows, Rows, int | None]:
    """Return the sides' names and rows, and the batch size if either side has offsets."""
    names, batch = _PLAIN if call.context is None else _L2, None
    if call.context is not None:
        checks.check_count("contextual_seq_len", call.context)
    left: Rows
    right: Rows
    if call.offsets_left is None:
        left = _dense_length(names[0], call.max_len_left)
    else:
        left = call.offsets_left
        batch = checks.check_offsets(names[0].offsets, left, like)
    if call.offsets_right is None:
        right = _dense_length(names[1], call.max_len_right)
    else:
        right = call.offsets_right
        batch = checks.check_offsets(names[1].offsets, right, like, batch)
    return names, left, right, batch


def _check_dense(names: _Names, rows: Rows, batch: int, total: int) -> None:
    if not isinstance(rows, Tensor) and checks.known(batch * rows != total):
        raise ValueError(
            f"{names.values} is dense, so it must hold {batch} rows of {names.length}={rows} "
            f"items, got {total} items"
        )


def _read_sides(context: int | None, *sides: tuple[Tensor, Rows]) -> None:
    for names, (values, rows) in zip(_PLAIN if context is None else _L2, sides, strict=True):
        if isinstance(rows, Tensor):
            checks.read_offsets(names.offsets, rows, values.shape[0])


class Concat(NamedTuple):
    values_left: Tensor
    values_right: Tensor
    offsets_left: Tensor | None
    offsets_right: Tensor | None
    max_len_left: Size | None
    max_len_right: Size | None
    context: int | None
    kernel: str

    def _outputs(self) -> tuple[Tensor, Tensor, Rows, Rows]:
        left, right = self.values_left, self.values_right
        names, left_rows, right_rows, batch = _check_sides(self, left)
        shape, other_shape = left.shape, right.shape
        if not shape or not other_shape:
            checks.check_shape(names[0].values, left, "total", "...")
            checks.check_shape(names[1].values, right, "total", "...")
        (total_left, *dims), (total_right, *other_dims) = shape, other_shape
        if dims != other_dims:
            checks.check_shape(names[1].values, right, "total", *dims)
        checks.check_device(names[1].values, right, left)
        total = total_left + total_right
        if batch is None:
            length = (self.max_len_left or 0) + (self.max_len_right or 0)
            batch = total // length if length else 0
        like, other = self.offsets_left, self.offsets_right
        if like is None or other is None:
            _check_dense(names[0], left_rows, batch, total_left)
            _check_dense(names[1], right_rows, batch, total_right)
        # The joined offsets are int32 only if all that were given are.
        if like is None or (other is not None and like.dtype is torch.int32):
            like = other
        if like is None:
            offsets = left.new_empty(batch + 1, dtype=torch.int64)
        else:
            offsets = like.new_empty(batch + 1)
        if left.dtype is right.dtype:
            return left.new_empty(total, *dims), offsets, left_rows, right_rows
        dtype = torch.promote_types(left.dtype, right.dtype)
        return left.new_empty(total, *dims, dtype=dtype), offsets, left_rows, right_rows

    def fake(self) -> tuple[Tensor, Tensor]:
        return self._outputs()[:2]

    def run(self) -> tuple[Tensor, Tensor]:
        left, right = self.values_left, self.values_right
        whole, offsets, left_rows, right_rows = self._outputs()
        if offsets.dtype is torch.int32:
            checks.check_fits("the offsets", torch.int32, whole.shape[0])
        if checks.checks_contents(left):
            _read_sides(self.context, (left, left_rows), (right, right_rows))
        if left.dtype is not right.dtype:
            left, right = left.to(whole.dtype), right.to(whole.dtype)
        backend = COPY.choose(self.kernel, left)
        backend.concat(whole, offsets, left, right, left_rows, right_rows, self.context or 0)
        return whole, offsets

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        left, right, offsets = self.offsets_left, self.offsets_right, output[1]
        if left is None and right is None:  # `split` counts rows by offsets.
            rows = torch.arange(offsets.shape[0], device=offsets.device)
            left = rows * _dense_length(_PLAIN[0], self.max_len_left)
        totals = (self.values_left.shape[0], self.values_right.shape[0])
        sizes = (self.max_len_left, self.max_len_right, self.context, *totals)
        return {"left": left, "right": right, "sizes": sizes}

    @staticmethod
    def backward(grad: Tensor, left: Any, right: Any, sizes: Any, kernel: str) -> Gradients:
        left, right = split(grad, left, right, *sizes, kernel)
        return {"values_left": left, "values_right": right}


class Split(NamedTuple):
    values: Tensor
    offsets_left: Tensor | None
    offsets_right: Tensor | None
    max_len_left: Size | None
    max_len_right: Size | None
    context: int | None
    total_len_left: Size | None
    total_len_right: Size | None
    kernel: str

    def _check(self) -> tuple[tuple[_Names, _Names], Rows, Rows, int, int | None]:
        """Return the sides' names and rows, the batch size, and the left total if it is known."""
        total = (self.values.shape or checks.check_shape("values", self.values, "total", "..."))[0]
        if self.offsets_left is None and self.offsets_right is None:
            raise ValueError("offsets_left or offsets_right must be given, got None for both")
        names, left_rows, right_rows, batch = _check_sides(self, self.values)
        assert batch is not None
        total_left, total_right = self.total_len_left, self.total_len_right
        checks.check_count("total_len_left", total_left)
        checks.check_count("total_len_right", total_right)
        if total_left is None and not isinstance(left_rows, Tensor):
            total_left = batch * left_rows
        if total_right is None and not isinstance(right_rows, Tensor):
            total_right = batch * right_rows
        if total_left is not None:
            left, right = total_left, total - total_left if total_right is None else total_right
        elif total_right is not None:
            left, right = total - total_right, total_right
        else:
            return names, left_rows, right_rows, batch, None
        if checks.known(left < 0) or checks.known(right < 0) or checks.known(left + right != total):
            raise ValueError(
                f"values must hold the items of both sides, {max(left, 0)} and {max(right, 0)}, "
                f"got {total}"
            )
        if self.offsets_left is None or self.offsets_right is None:
            _check_dense(names[0], left_rows, batch, left)
            _check_dense(names[1], right_rows, batch, right)
        return names, left_rows, right_rows, batch, left

    def fake(self) -> tuple[Tensor, Tensor]:
        left, right, (total, *dims) = self._check()[-1], self.total_len_right, self.values.shape
        right = total - left if right is None and left is not None else right
        new = self.values.new_empty
        return new(dynamic_size(left), *dims), new(dynamic_size(right), *dims)

    def run(self) -> tuple[Tensor, Tensor]:
        names, left_rows, right_rows, batch, total_left = self._check()
        values, read = self.values, total_left is None
        total, *dims = values.shape
        if total_left is None:
            assert isinstance(left_rows, Tensor) and isinstance(right_rows, Tensor)
            sides = (left_rows, right_rows)
            hosts = sides if checks.is_traced(values) else torch.stack(sides).cpu()  # One sync
            total_left, total_right = (
                checks.size_of(checks.read_offsets(name.offsets, side, None)[-1])
                for name, side in zip(names, hosts, strict=True)
            )
            self._replace(total_len_left=total_left, total_len_right=total_right)._check()
        else:
            given = self.total_len_right
            total_right = total - total_left if given is None else given
        left, right = values.new_empty(total_left, *dims), values.new_empty(total_right, *dims)
        if not read and checks.checks_contents(values):
            _read_sides(self.context, (left, left_rows), (right, right_rows))
        backend = COPY.choose(self.kernel, values)
        backend.split(values, batch, left, right, left_rows, right_rows, self.context or 0)
        return left, right

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        names = ("offsets_left", "offsets_right", "max_len_left", "max_len_right", "context")
        return {name: getattr(self, name) for name in names}

    @staticmethod
    def backward(left: Tensor, right: Tensor, **sides: Any) -> Gradients:
        # Each side's offsets may be int32 while the whole is too long for that.
        total = left.shape[0] + right.shape[0]
        if type(total) is int and total >= 2**31:
            sides = {name: x.long() if isinstance(x, Tensor) else x for name, x in sides.items()}
        return dict(values=concat(left, right, **sides)[0])


concat = define("concat", Concat, differentiable=1, exportable=True)
split = define("split", Split, exportable=True)


def concat_2D_jagged(
    values_left: Tensor,
    values_right: Tensor,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Join `[total_left, *dims]` and `[total_right, *dims]` row by row, left then right.

    A side whose offsets are None is dense, with `max_len_*` items a row; otherwise `max_len_*` is
    not used. Two dtypes are promoted as in `torch.cat`. Never syncs.

    >>> left, right = torch.tensor([1, 2, 3, 4]), torch.tensor([10, 20])
    >>> ops.concat_2D_jagged(left, right, None, 1, torch.tensor([0, 3, 4])).tolist()
    [1, 2, 3, 10, 4, 20]
    """
    sides = (offsets_left, offsets_right, max_len_left, max_len_right)
    return concat(values_left, values_right, *sides, None, kernel_name(kernel))[0]


def split_2D_jagged(
    max_seq_len: int,
    values: Tensor,
    max_len_left: int | None = None,
    max_len_right: int | None = None,
    offsets_left: Tensor | None = None,
    offsets_right: Tensor | None = None,
    kernel: Kernel = Kernel.AUTO,
    *,
    total_len_left: int | None = None,
    total_len_right: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Part each row of `values [total, *dims]` in two, which undoes `concat_2D_jagged`.

    `offsets_* [B + 1]` are those of the two results. One may be None: that side is dense, with
    `max_len_*` items a row. `max_seq_len` is not used. `total_len_*` are the results' sizes.

    Syncs once, unless a side is dense or either total is given.
    """
    sides = (offsets_left, offsets_right, max_len_left, max_len_right)
    parts = split(values, *sides, None, total_len_left, total_len_right, kernel_name(kernel))
    return parts[0], parts[1]


def hstu_split_l2_embeddings(
    max_seq_len: int,
    x: Tensor,
    minus_l2_offsets: Tensor,
    l2_offsets: Tensor,
    contextual_seq_len: int,
    kernel: Kernel = Kernel.AUTO,
    *,
    total_minus_l2_len: int | None = None,
    total_l2_len: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Part rows of `[context, old, recent]` into `old` and `[context, recent]`.

    `x` is `[total, *dims]`, and the two offsets, `[B + 1]`, are those of the results.
    A row's context is `min(contextual_seq_len, its L2 length)` items. `max_seq_len` is not used.
    Syncs once, unless either total is given.
    """
    sides = (minus_l2_offsets, l2_offsets, None, None, contextual_seq_len)
    parts = split(x, *sides, total_minus_l2_len, total_l2_len, kernel_name(kernel))
    return parts[0], parts[1]


def hstu_concat_l2_embeddings(
    max_minus_l2_len: int,
    minus_l2_x: Tensor,
    minus_l2_offsets: Tensor,
    max_l2_len: int,
    l2_x: Tensor,
    l2_offsets: Tensor,
    contextual_seq_len: int,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Join rows of `old` and of `[context, recent]` into `[context, old, recent]`.

    This undoes `hstu_split_l2_embeddings`. Each side is `[total, *dims]` with offsets `[B + 1]`.
    The two maximum lengths are not used. Never syncs.
    """
    sides = (minus_l2_offsets, l2_offsets, None, None, contextual_seq_len)
    return concat(minus_l2_x, l2_x, *sides, kernel_name(kernel))[0]
