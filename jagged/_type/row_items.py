"""JaggedTensor's methods that number the items of each row, pick them and move them."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Proxy

from ..ops import _filter, _items, _offsets, _resize, _rowmath
from ..ops._core import checks
from ..ops._core.backend import Kernel, kernel_name
from .arguments import Integers, check_type, clipped, index_tensor
from .pointwise import Pair
from .spare_rows import has_spare_rows, keep, keep_slice
from .tracing import is_concrete

_FAR = 2**62  # Beyond the end of any row, and safe to add a length to


def integer(name: str, value: Any) -> Any:
    """`value`, which must be an int or stand for one in a trace."""
    if isinstance(value, (Proxy, torch.SymInt)):
        return value
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return value if torch.compiler.is_compiling() else max(-_FAR, min(int(value), _FAR))


def check_jagged(name: str, value: Any) -> None:
    check_type(name, value, RowItems, "a JaggedTensor")


def _fill(fill: Any) -> Any:
    if isinstance(fill, (int, float, complex, Tensor, Proxy, torch.SymInt)):
        return fill
    if isinstance(fill, Real):  # As NumPy's numbers are
        return int(fill) if isinstance(fill, Integral) else float(fill)
    raise TypeError(f"fill must be a number or a Tensor, got {type(fill).__name__}")


class RowItems(Pair):
    def row_ids(self, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """Each item's row, as jagged int64. Never syncs."""
        return self._numbered("row", kernel)

    def positions(self, from_end: bool = False, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """Each item's place in its row, from 0 at the start or the end, as int64. Never syncs.

        >>> JaggedTensor.from_list([torch.ones(3), torch.ones(1)]).positions(from_end=True)
        JaggedTensor([[2, 1, 0], [0]], batch_size=2, total=4, dtype=torch.int64)
        """
        return self._numbered("place_from_end" if from_end else "place", kernel)

    def _numbered(self, by: str, kernel: Kernel) -> Self:
        numbers = _items.number_items(self.offsets, self.values.size(0), by, kernel_name(kernel))
        return self._rewrap(numbers, self.offsets)

    def broadcast(self, x: Tensor, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """`x[b]` for each item of row b, where `x` is `[B, *any]`. Never syncs."""
        x = index_tensor(x, self.offsets)
        check_type("x", x, Tensor)
        values = _rowmath.repeat_rows(x, self.offsets, self.values.size(0), kernel_name(kernel))
        return self._rewrap(values, self.offsets)

    def first(self, fill: float | Tensor = 0, *, kernel: Kernel = Kernel.AUTO) -> Tensor:
        """Each row's first item, `[B, *dims]`. An empty row gives `fill`, as in `shift`."""
        name = kernel_name(kernel)
        return _items.window(self.values, self.offsets, None, None, name, fill=_fill(fill))

    def last(self, fill: float | Tensor = 0, *, kernel: Kernel = Kernel.AUTO) -> Tensor:
        """Each row's last item, `[B, *dims]`. An empty row gives `fill`, as in `shift`.

        >>> JaggedTensor.from_lengths(torch.tensor([1, 2, 3]), [2, 0, 1]).last(-1).tolist()
        [2, -1, 3]
        """
        name, fill = kernel_name(kernel), _fill(fill)
        return _items.window(self.values, self.offsets, None, None, name, fill=fill, from_end=True)

    def slice(
        self,
        start: int | Integers | None,
        stop: int | Integers | None = None,
        *,
        total: int | None = None,
        kernel: Kernel = Kernel.AUTO,
    ) -> Self:
        """`row[start:stop]` for each row, as in Python. Each end is an int, `[B]` or None.

        Syncs once without `total`, the number of items kept.

        >>> JaggedTensor.from_lengths(torch.arange(6), [4, 2]).slice(1, -1)
        JaggedTensor([[1, 2], []], batch_size=2, total=2, dtype=torch.int64)
        """
        name, start = kernel_name(kernel), 0 if start is None else start
        if total is None and has_spare_rows(self):
            return keep_slice(self, start, stop)
        if type(start) is int and start < 0 and stop is None:
            return self._end(integer("start", -start), "left", total, kernel)
        if type(start) is int and start == 0 and type(stop) is int and stop >= 0:
            return self._end(integer("stop", stop), "right", total, kernel)
        ends = (
            self._each_row("start", start),
            self._each_row("stop", _FAR if stop is None else stop),
        )
        cut = _items.slice_rows(self.offsets, *ends, name)
        starts, target = cut[0], cut[1]
        values = _items.window(self.values, self.offsets, target, total, name, starts=starts)
        return self._rewrap(values, target)

    def _end(self, n: Integers | int, side: str, total: int | None, kernel: Kernel) -> Self:
        target, name = clipped(self.offsets, "n", n, 0, kernel), kernel_name(kernel)
        values = _resize.resize(self.values, self.offsets, target, total, side, name)
        return self._rewrap(values, target)

    def _each_row(self, name: str, end: Any) -> Tensor:
        end = index_tensor(end, self.offsets)
        if isinstance(end, Tensor) and end.ndim:
            return end
        if not isinstance(end, (Tensor, Proxy, int, Integral, torch.SymInt)):
            raise TypeError(f"{name} must be an int or a Tensor, got {type(end).__name__}")
        # Under FX, this serves a number and a tensor alike.
        zeros = torch.zeros_like(self.offsets[1:], dtype=torch.int64)
        return zeros + (end if isinstance(end, Tensor) else integer(name, end))

    def filter(
        self, mask: RowItems, *, total: int | None = None, kernel: Kernel = Kernel.AUTO
    ) -> Self:
        """The items where `mask`, a JaggedTensor with one bool for each, is true.

        Syncs once without `total`, the number of items kept.

        >>> x = JaggedTensor.from_lengths(torch.arange(5), [3, 2])
        >>> x.filter(x.with_values(x.values % 2 == 0))
        JaggedTensor([[0, 2], [4]], batch_size=2, total=3, dtype=torch.int64)
        """
        check_jagged("mask", mask)
        if total is None and has_spare_rows(self):
            return keep(self, mask)
        kept = _filter.filter_items(
            self.values, self.offsets, mask.values, mask.offsets, total, kernel_name(kernel)
        )
        return self._rewrap(kept[0], kept[1])

    def gather(self, index: RowItems, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """The items at the places that `index`, jagged integers, gives for each row.

        The result has the lengths of `index`. Places may repeat. Never syncs.
        """
        check_jagged("index", index)
        places, target = index.values, index.offsets
        values = _items.gather_items(self.values, self.offsets, places, target, kernel_name(kernel))
        return self._rewrap(values, target)

    def shift(self, n: int = 1, fill: float | Tensor = 0, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """Item i takes item `i - n` of its row, or `fill`: a number or `[B, *dims]`. Never syncs.

        >>> items = JaggedTensor.from_lengths(torch.tensor([1, 2, 3, 7]), [3, 1])
        >>> items.shift(-1, torch.tensor([4, 8]))
        JaggedTensor([[2, 3, 4], [8]], batch_size=2, total=4, dtype=torch.int64)
        """
        fill = _fill(index_tensor(fill, self.offsets))
        return self._moved(kernel, start=-integer("n", n), fill=fill)

    def flip(self, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """Each row reversed. Never syncs."""
        return self._moved(kernel, from_end=True)

    def _moved(self, kernel: Kernel, **how: Any) -> Self:
        values, offsets, name = self.values, self.offsets, kernel_name(kernel)
        moved = _items.window(values, offsets, offsets, values.size(0), name, **how)
        return self._rewrap(moved, offsets)

    def interleave(self, *others: RowItems, kernel: Kernel = Kernel.AUTO) -> Self:
        """Rows `a0, b0, a1, b1...` from JaggedTensors of equal lengths and items. Never syncs.

        It is one `torch.stack` on every back end, and promotes dtypes as that does.

        >>> a = JaggedTensor.from_lengths(torch.tensor([1, 2, 3]), [2, 1])
        >>> a.interleave(a * 10)
        JaggedTensor([[1, 10, 2, 20], [3, 30]], batch_size=2, total=6, dtype=torch.int64)
        """
        kernel_name(kernel)
        offsets, parts = self.offsets, [self.values]
        for other in others:
            check_jagged("each of others", other)
            if other.offsets is not self.offsets:
                offsets = _offsets.same_offsets(offsets, other.offsets)
            if is_concrete(self.values, other.values):
                checks.check_shape("the other operand's values", other.values, *self.values.shape)
            parts.append(other.values)
        offsets = _items.scale_offsets(offsets, self.values.size(0), len(parts), 1)
        return self._rewrap(torch.stack(parts, 1).flatten(0, 1), offsets)

    def deinterleave(self, n: int = 2, *, kernel: Kernel = Kernel.AUTO) -> tuple[Self, ...]:
        """Undo `interleave`: `n` views, of which the first has items 0, n, 2n... of each row.

        Every row's length must be a multiple of `n`. Never syncs.
        """
        kernel_name(kernel)
        if (n := integer("n", n)) < 1:
            raise ValueError(f"n must be at least 1, got {n}")
        total = self.values.size(0)
        offsets = _items.scale_offsets(self.offsets, total, 1, n)
        groups = torch.unflatten(self.values, 0, [total // n, n])
        return tuple([self._rewrap(groups.select(1, part), offsets) for part in range(n)])
