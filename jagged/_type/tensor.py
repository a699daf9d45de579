"""The JaggedTensor. Its methods unpack, call an operator and rewrap, so that they all trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._interop import arrow as _arrow
from .._interop import nested as _nested
from .._interop import torchrec as _torchrec
from ..ops import _offsets, _resize
from ..ops._core import checks
from ..ops._core.backend import Kernel, kernel_name
from . import display as _display
from . import indexing as _indexing
from . import lists as _lists
from .arguments import Integers, check_alike, check_parts, check_total, check_type, index_tensor
from .methods import TensorMethods
from .operators import Operators
from .row_copies import RowCopies
from .row_maths import RowMaths
from .row_order import RowOrder
from .tracing import is_concrete


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class JaggedTensor(Operators, RowOrder, RowMaths, RowCopies, TensorMethods):
    """A batch of B rows of different lengths: row b is `values[offsets[b]:offsets[b + 1]]`.

    It acts as a tensor of shape `[B, jagged, *dims]` for operators, indexing, and the torch
    functions and modules that treat each item alone. A method's `kernel` names its back end.

    Args:
        values: `[total, *dims]`, of any dtype.
        offsets: `[B + 1]`, int32 or int64, on the same device, rising from 0 to `total`. This
            constructor never syncs, so on a GPU it leaves their contents unchecked; the named
            constructors check them.

    >>> x = JaggedTensor(torch.tensor([1, 2, 3, 4]), torch.tensor([0, 3, 3, 4]))
    >>> (x[x > 1] * 10).tolist()
    [[20, 30], [], [40]]
    """

    values: Tensor
    offsets: Tensor

    def __post_init__(self) -> None:
        check_parts(self.values, self.offsets, sync=False)

    # Build

    @staticmethod
    def from_offsets(values: Tensor, offsets: Integers, *, check: bool = True) -> JaggedTensor:
        """Wrap `values [total, *dims]` and `offsets [B + 1]`. On a GPU, `check` costs one sync."""
        ends = index_tensor(offsets, values)
        if not check_parts(values, ends, sync=check) and check:
            ends = _offsets.checked_offsets(values, ends, True)
        return wrap(values, ends)

    @staticmethod
    def from_lengths(
        values: Tensor, lengths: Integers, *, check: bool = True, kernel: Kernel = Kernel.AUTO
    ) -> JaggedTensor:
        """Cut `values [total, *dims]` into rows of `lengths [B]`: a tensor, a list or an array.

        On a GPU, `check`, that they add up to `total`, costs one sync.

        >>> JaggedTensor.from_lengths(torch.arange(4), [3, 0, 1]).tolist()
        [[0, 1, 2], [], [3]]
        """
        check_type("values", values, Tensor, "of type Tensor")
        lengths = index_tensor(lengths, values)
        offsets = _offsets.offsets_from_lengths(lengths, values, check, kernel_name(kernel))
        return wrap(values, offsets)

    @staticmethod
    def from_list(
        tensors: Sequence[Any], *, dtype: torch.dtype | None = None, device: Any = None
    ) -> JaggedTensor:
        """Copy B rows of `[length, *dims]`, each a tensor, a NumPy array or a nested list.

        `dtype` and `device` are the result's; by default the rows', as `torch.tensor` finds them.
        Without `dtype` there must be a row. On a GPU, sending the offsets syncs.

        >>> JaggedTensor.from_list([[1, 2, 3], [], [4]])
        JaggedTensor([[1, 2, 3], [], [4]], batch_size=3, total=4, dtype=torch.int64)
        """
        return wrap(*_lists.join_rows(tensors, dtype, device))

    @staticmethod
    def from_padded(
        dense: Tensor,
        lengths: Integers,
        side: str = "right",
        *,
        total: int | None = None,
        check: bool = False,
        kernel: Kernel = Kernel.AUTO,
    ) -> JaggedTensor:
        """Drop the padding on `side` of `dense [B, S, *dims]`, to leave rows of `lengths [B]`.

        Without `total`, their sum, it syncs once and checks them. With it, only `check` does so.

        >>> JaggedTensor.from_padded(torch.tensor([[1, 2], [3, 0]]), [2, 1]).tolist()
        [[1, 2], [3]]
        """
        lengths = index_tensor(lengths, dense)
        parts = _resize.from_padded(dense, lengths, total, check, side, kernel_name(kernel))
        return wrap(parts[0], parts[1])

    @staticmethod
    def group_by(
        values: Tensor, ids: Integers, num_rows: int, *, check: bool = True
    ) -> JaggedTensor:
        """Put item i of `values [total, *dims]` in row `ids[i]` of `num_rows`, keeping their order.

        On a GPU, `check`, that the ids are in range, costs one sync.

        >>> JaggedTensor.group_by(torch.tensor([7, 8, 9]), [2, 0, 2], 3).tolist()
        [[8], [], [7, 9]]
        """
        groups = _offsets.group_ids(index_tensor(ids, values), values, num_rows, check)
        return wrap(values.index_select(0, groups[0]), groups[1])

    def validate(self) -> JaggedTensor:
        """Check the contents of the offsets, with one sync on a GPU, and return this tensor."""
        if not check_parts(self.values, self.offsets, sync=True):
            return JaggedTensor.from_offsets(self.values, self.offsets)
        return self

    # Read

    @property
    def lengths(self) -> Tensor:
        """The number of items in each row, `[B]`, in the offsets' dtype. Never syncs."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def batch_size(self) -> int:
        """B, the number of rows, as `len` gives too."""
        return self.offsets.shape[0] - 1

    @property
    def dtype(self) -> torch.dtype:
        """The values' dtype."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """The device of the values and the offsets."""
        return self.values.device

    def __len__(self) -> int:
        _indexing.refuse_to_be_a_tuple()
        return self.batch_size

    def __getitem__(self, row: Any) -> Any:
        """Index rows, then places in each row, then an item's own axes.

        - `jt[i]` is a view of one row, `[length, *dims]`.
        - `jt[a:b]`, `jt[indices]` and `jt[bools]` pick rows.
        - `jt[:, a:b]` slices each row as Python would, and `jt[:, i]` is `[B, *dims]`.
        - `jt[mask]`, with a jagged bool mask, filters.
        - `jt[..., 0]` and `jt[..., None]` index each item.

        `jt[:, i]` and indexing of items never sync. The others do, to learn the result's size.

        >>> jt = JaggedTensor.from_list([[1, 2, 3], [], [4]])
        >>> jt[:, -2:].tolist(), jt[jt > 1].tolist(), jt[[2, 0]].tolist()
        ([[2, 3], [], [4]], [[2, 3], [], [4]], [[4], [1, 2, 3]])
        """
        return _indexing.index(self, row)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.to_list())

    def to_list(self) -> list[Tensor]:
        """Views of all rows, each `[length, *dims]`, as iteration gives too. Syncs once."""
        lengths = checks.read_offsets("offsets", self.offsets, self.values.shape[0]).diff()
        return list(self.values.split(lengths.tolist())) if len(lengths) else []

    def tolist(self) -> list[list[Any]]:
        """The rows as nested lists of Python numbers, which `from_list` takes back. Syncs."""
        return _lists.split_rows(self.values, self.offsets)

    def __repr__(self) -> str:
        return _display.describe(self.values, self.offsets)

    # Rewrap

    def with_values(self, values: Tensor) -> JaggedTensor:
        """The same rows with other `values`, `[total, *any]`. Never syncs."""
        if isinstance(values, Tensor) and isinstance(self.values, Tensor):
            check_total("values", values, self.values)
            checks.check_device("values", values, self.offsets)
        else:
            check_type("values", values, Tensor)
        return wrap(values, self.offsets)

    def map(self, function: Callable[[Tensor], Tensor]) -> JaggedTensor:
        """The same rows with `function(values)`, which must be `[total, *any]`.

        The function sees the items of all rows together, so it is for you to keep them apart.
        It adds no sync.

        >>> JaggedTensor.from_list([[1, 2], [3]]).map(lambda v: torch.stack([v, -v], 1)).tolist()
        [[[1, -1], [2, -2]], [[3, -3]]]
        """
        return self.with_values(function(self.values))

    def _rewrap(self, values: Tensor, offsets: Tensor) -> JaggedTensor:
        return wrap(values, offsets)

    # Interop

    @staticmethod
    def from_torchrec(jt: Any, *, drop_weights: bool = False, check: bool = True) -> JaggedTensor:
        """Share the values of `jt`, a torchrec JaggedTensor.

        Weights are an error unless `drop_weights`. On a GPU, `check` costs one sync.
        """
        return JaggedTensor.from_offsets(*_torchrec.from_torchrec(jt, drop_weights), check=check)

    def to_torchrec(self, weights: Tensor | None = None) -> Any:
        """A torchrec JaggedTensor that shares these values, with `weights [total]`. Never syncs."""
        return _torchrec.to_torchrec(self.values, self.offsets, weights)

    @staticmethod
    def from_nested(nested: Tensor, *, check: bool = True) -> JaggedTensor:
        """The rows of `nested`, shared if they lie end to end in the jagged layout.

        On a GPU it syncs to `check` the offsets, or to copy rows that lie otherwise.
        """
        return JaggedTensor.from_offsets(*_nested.from_nested(nested, check), check=check)

    def to_nested(self) -> Tensor:
        """A nested tensor `[B, j, *dims]`, in the jagged layout, of these values. Never syncs."""
        return _nested.to_nested(self.values, self.offsets)

    @staticmethod
    def from_arrow(array: Any) -> JaggedTensor:
        """Copy the rows of an Arrow list `array`, which may be sliced or chunked, to the CPU.

        Fixed-size lists within it become an item's axes. Nulls are an error.
        """
        return JaggedTensor(*_arrow.from_arrow(array))

    def to_arrow(self) -> Any:
        """An Arrow list array, large if the offsets are int64. From a GPU it copies and syncs."""
        return _arrow.to_arrow(self.values, self.offsets)


def wrap(values: Tensor, offsets: Tensor) -> JaggedTensor:
    """A JaggedTensor without checks: for operators' results, and for pytrees' arbitrary leaves."""
    jt = object.__new__(JaggedTensor)
    object.__setattr__(jt, "values", values)
    object.__setattr__(jt, "offsets", offsets)
    return jt


def is_jagged(value: Any) -> TypeGuard[JaggedTensor]:
    """As a pytree function's `is_leaf`, this keeps JaggedTensors whole."""
    return isinstance(value, JaggedTensor)


def cat(tensors: Sequence[JaggedTensor]) -> JaggedTensor:
    """Stack batches: the rows of the first of `tensors`, then those of the second, and so on.

    Their items share a shape and a dtype. Never syncs.

    >>> jagged.cat([JaggedTensor.from_list([[1, 2]]), JaggedTensor.from_list([[3], []])]).tolist()
    [[1, 2], [3], []]
    """
    check_alike("tensors", tensors, JaggedTensor, any_dtype=True)
    offsets, total = [tensors[0].offsets], tensors[0].values.shape[0]
    for jt in tensors[1:]:
        offsets.append(jt.offsets[1:] + total)
        total = total + jt.values.shape[0]
    if is_concrete(*offsets):
        for part in offsets[1:]:
            checks.check_fits("offsets", part.dtype, total)
    return wrap(torch.cat([jt.values for jt in tensors]), torch.cat(offsets))


def equal(a: JaggedTensor, b: JaggedTensor) -> bool:
    """Whether `a` and `b` have the same lengths and equal values. Syncs.

    >>> jagged.equal(JaggedTensor.from_list([[1], [2]]), JaggedTensor.from_list([[1, 2], []]))
    False
    """
    check_type("a", a, JaggedTensor)
    check_type("b", b, JaggedTensor)
    return torch.equal(a.offsets.long(), b.offsets.long()) & torch.equal(a.values, b.values)


JaggedTensor.__module__ = "jagged"  # Saved files and graphs hold this name.
