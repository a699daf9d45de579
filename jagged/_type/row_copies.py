"""JaggedTensor's methods that pad, join, cut and pick rows, and its matmul."""

from numbers import Integral
from typing import Any, Self

from torch import Tensor

from ..ops import _concat, _matmul, _resize, _select
from ..ops._core import checks
from ..ops._core.backend import Kernel, kernel_name
from .arguments import Integers, check_type, clipped, index_tensor
from .pointwise import Pair
from .row_items import RowItems, check_jagged
from .spare_rows import has_spare_rows, keep
from .tracing import defer, is_concrete, may_be_jagged


class RowCopies(RowItems):
    def to_padded(
        self,
        max_len: int | None = None,
        padding_value: float = 0,
        side: str = "right",
        *,
        kernel: Kernel = Kernel.AUTO,
    ) -> Tensor:
        """Pad with `padding_value` on `side`, "left" or "right", to `[B, max_len, *dims]`.

        A longer row loses its items on that side. Without `max_len`, it is the longest row, and the
        call syncs once.

        >>> JaggedTensor.from_list([[1, 2, 3], [4]]).to_padded(2, side="left").tolist()
        [[2, 3], [0, 4]]
        """
        name = kernel_name(kernel)
        return _resize.to_padded(self.values, self.offsets, max_len, padding_value, side, name)

    def concat(self, other: Self | Tensor, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """Append to each row that of `other`, jagged or dense `[B, n, *dims]`. Never syncs.

        >>> JaggedTensor.from_list([[1, 2], []]).concat(torch.tensor([[8], [9]])).tolist()
        [[1, 2, 8], [9]]
        """
        if isinstance(other, Pair):
            right, offsets, length = other.values, other.offsets, None
        elif may_be_jagged(other):
            return defer("concat", other, self, other, kernel=kernel_name(kernel))  # type: ignore[arg-type]
        else:
            check_type("other", other, Tensor, "a JaggedTensor or a Tensor")
            if is_concrete(other, self.values):
                checks.check_shape(
                    "other", other, len(self.offsets) - 1, "n", *self.values.shape[1:]
                )
            right, offsets, length = other.flatten(0, 1), None, other.size(1)
        name = kernel_name(kernel)
        parts = _concat.concat(self.values, right, self.offsets, offsets, None, length, None, name)
        return self._rewrap(parts[0], parts[1])

    def split(
        self,
        left_lengths: Integers | int,
        *,
        total: int | None = None,
        kernel: Kernel = Kernel.AUTO,
    ) -> tuple[Self, Self]:
        """Part each row after `left_lengths` items (an int or `[B]`, clipped to the row).

        Syncs once without `total`, the number of items on the left.

        >>> [part.tolist() for part in JaggedTensor.from_list([[1, 2, 3], [4]]).split(2)]
        [[[1, 2], [4]], [[3], []]]
        """
        left = clipped(self.offsets, "left_lengths", left_lengths, 0, kernel)
        return self._split(left, self.offsets - left, None, total, kernel)

    def head(
        self, n: Integers | int, *, total: int | None = None, kernel: Kernel = Kernel.AUTO
    ) -> Self:
        """Each row's first `n` items at most (an int or `[B]`).

        Syncs once without `total`, the number of items kept.
        """
        return self._resized(n, total, "right", kernel)

    def tail(
        self, n: Integers | int, *, total: int | None = None, kernel: Kernel = Kernel.AUTO
    ) -> Self:
        """Each row's last `n` items at most (an int or `[B]`).

        Syncs once without `total`, the number of items kept.

        >>> JaggedTensor.from_list([[1, 2, 3], [4]]).tail(2).tolist()
        [[2, 3], [4]]
        """
        return self._resized(n, total, "left", kernel)

    def _resized(self, n: Integers | int, total: int | None, side: str, kernel: Kernel) -> Self:
        if total is None and has_spare_rows(self):
            places: Any = self.positions(from_end=side == "left")
            kept = clipped(self.offsets, "n", n, 0, kernel).diff()
            return keep(self, places < kept, n if isinstance(n, int) else None)
        return self._end(n, side, total, kernel)

    def _split(
        self, left: Tensor, right: Tensor, context: int | None, total: int | None, kernel: Kernel
    ) -> tuple[Self, Self]:
        name = kernel_name(kernel)
        parts = _concat.split(self.values, left, right, None, None, context, total, None, name)
        return self._rewrap(parts[0], left), self._rewrap(parts[1], right)

    def select(
        self, indices: Integers, *, total: int | None = None, kernel: Kernel = Kernel.AUTO
    ) -> Self:
        """The rows that `indices`, a list or one axis of integers, name. They may repeat.

        Syncs once without `total`, the number of items in those rows.
        """
        indices = index_tensor(indices, self.offsets)
        parts = _select.select(self.values, self.offsets, indices, total, kernel_name(kernel))
        return self._rewrap(parts[0], parts[1])

    def split_l2(
        self,
        max_l2_len: int,
        contextual_len: int = 0,
        num_targets: Integers | int | None = None,
        *,
        total: int | None = None,
        kernel: Kernel = Kernel.AUTO,
    ) -> tuple[Self, Self]:
        """Part rows of `[context, old, recent, targets]` into `old` and the rest.

        Args:
            max_l2_len: The most items in `recent`.
            contextual_len: The number of items in `context`.
            num_targets: The number in `targets`, an int or `[B]`.
            total: The number of old items in the batch. Without it, the call syncs once.

        >>> [part.tolist() for part in JaggedTensor.from_list([[1, 2, 3, 4]]).split_l2(1, 1)]
        [[[2, 3]], [[1, 4]]]
        """
        for name, count in (("max_l2_len", max_l2_len), ("contextual_len", contextual_len)):
            if isinstance(count, Integral):
                checks.check_count(name, int(count))
        targets = 0 if num_targets is None else num_targets
        l2 = clipped(self.offsets, "num_targets", targets, max_l2_len + contextual_len, kernel)
        return self._split(self.offsets - l2, l2, contextual_len, total, kernel)

    def concat_l2(self, l2: Self, contextual_len: int = 0, *, kernel: Kernel = Kernel.AUTO) -> Self:
        """Undo `split_l2`: put these rows after the first `contextual_len` items of `l2`'s.

        Never syncs.
        """
        check_jagged("l2", l2)
        sides = (self.offsets, l2.offsets, None, None, contextual_len)
        parts = _concat.concat(self.values, l2.values, *sides, kernel_name(kernel))
        return self._rewrap(parts[0], parts[1])

    def bmm(
        self, dense: Tensor, bias: Tensor | None = None, *, kernel: Kernel = Kernel.AUTO
    ) -> Self:
        """Multiply row b, `[length, K]`, by `dense[b]`, `[K, N]`, and add `bias[b]`, `[N]`.

        Never syncs. For one matrix that all rows share, use `@`.
        """
        values = _matmul.bmm(self.values, self.offsets, dense, bias, kernel_name(kernel))
        return self._rewrap(values, self.offsets)
