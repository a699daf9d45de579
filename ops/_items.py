"""Operators that number a row's items, and that copy items by their places in the row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends
from ._core.define import Gradients, Saved, Scalar, Size, define, dynamic_size
from ._grouped import grouped_scatter
from ._offsets import COPY
from ._rowmath import row_sum

ITEMS = Backends("items", triton=None)
_NUMBERS = ("row", "place", "place_from_end")


class NumberItems(NamedTuple):
    offsets: Tensor
    total: Size
    by: str
    kernel: str

    def fake(self) -> Tensor:
        checks.check_offsets("offsets", self.offsets, self.offsets)
        if self.by not in _NUMBERS:
            raise ValueError(f"by must be one of {', '.join(_NUMBERS)}, got {self.by!r}")
        return self.offsets.new_empty(self.total, dtype=torch.int64)

    def run(self) -> Tensor:
        out, offsets = self.fake(), self.offsets
        checks.verify_offsets("offsets", offsets, self.total)
        backend = ITEMS.choose(self.kernel, out)
        if not checks.any_empty(out) and not checks.known(offsets.shape[0] == 1):
            backend.number(out, offsets.contiguous(), self.by)
        return out


class Window(NamedTuple):
    """Place i of each `target` row takes place `start + starts[row] + i` of the same source row.

    Where the source has no such place, it takes the row's `fill`, or else `number`. Either side
    may count its places from the row's end, and has one item a row if its offsets are None.
    """

    values: Tensor
    offsets: Tensor | None
    target: Tensor | None
    total: Size | None
    start: Size
    starts: Tensor | None
    fill: Tensor | None
    number: Scalar
    source_from_end: bool
    target_from_end: bool
    kernel: str

    def _check(self) -> int:
        values, fill = self.values, self.fill
        checks.check_shape("values", values, "total", "...")
        checks.check_count("total", self.total)
        batch = values.shape[0]
        if self.offsets is not None:
            batch = checks.check_offsets("offsets", self.offsets, values)
        if self.target is not None:
            checks.check_offsets("target", self.target, values, batch)
        if self.starts is not None:
            checks.check_indices("starts", self.starts, values, batch)
        if not isinstance(fill, Tensor):
            checks.check_fill("fill", self.number if fill is None else fill, values)
            return batch
        if fill.dtype != values.dtype and not torch.can_cast(fill.dtype, values.dtype):
            raise TypeError(f"fill must be of a type that {values.dtype} holds, got {fill.dtype}")
        if fill.ndim:
            checks.check_shape("fill", fill, batch, *values.shape[1:])
            checks.check_device("fill", fill, values)
        return batch

    def fake(self) -> Tensor:
        batch = self._check()
        total = batch if self.target is None else dynamic_size(self.total)
        return self.values.new_empty(total, *self.values.shape[1:])

    def run(self) -> Tensor:
        batch, values, offsets, target = self._check(), self.values, self.offsets, self.target
        if offsets is not None:
            checks.verify_offsets("offsets", offsets, values.shape[0])
        total = batch if target is None else checks.read_total(target, self.total)
        dims = values.shape[1:]
        out = values.new_empty(total, *dims)
        backend = ITEMS.choose(self.kernel, values)
        if not checks.any_empty(out) and not checks.known(batch == 0):
            if (fill := self._fill()) is not None and not fill.ndim:
                fill = fill.expand(batch, *dims)
            backend.window(
                *(out, target, values, offsets),
                fill=fill,
                start=self.start,
                starts=self.starts,
                source_from_end=self.source_from_end,
                target_from_end=self.target_from_end,
            )
        return out

    def _fill(self) -> Tensor | None:
        """The fill in the values' dtype, or None for zeros."""
        values, fill = self.values, self.number if self.fill is None else self.fill
        if isinstance(fill, Tensor):
            suits = fill.dtype == values.dtype and fill.device == values.device
            return fill if suits else fill.to(values.device, values.dtype, non_blocking=True)
        if checks.known(fill == 0):
            return None
        if values.is_floating_point() and checks.known(abs(fill) > torch.finfo(values.dtype).max):
            # A fill refuses a number that rounds to infinity, and a cast does not.
            return values.new_full((), fill, dtype=torch.float64).to(values.dtype)
        return values.new_full((), fill)

    def save(self, output: Tensor) -> Saved:
        learned = isinstance(self.fill, Tensor) and self.fill.requires_grad
        return dict(total=self.values.shape[0], learned_fill=learned)

    @staticmethod
    def backward(
        grad: Tensor,
        offsets: Tensor | None,
        target: Tensor | None,
        starts: Tensor | None,
        start: int,
        total: int,
        source_from_end: bool,
        target_from_end: bool,
        learned_fill: bool,
        kernel: str,
    ) -> Gradients:
        back = None if starts is None else -starts
        from_end, ends = (source_from_end, target_from_end), (target_from_end, source_from_end)
        grads: Gradients = dict(
            values=_window(grad, target, offsets, total, -start, back, None, 0, *ends, kernel)
        )
        if learned_fill:
            source = grad.new_zeros(total, dtype=torch.bool)
            filled = _window(
                source, offsets, target, grad.shape[0], start, starts, None, 1, *from_end, kernel
            )
            terms = torch.where(filled.view(-1, *[1] * (grad.ndim - 1)), grad, 0)
            grads["fill"] = terms if target is None else row_sum(terms, target, kernel)
        return grads


class SliceRows(NamedTuple):
    """Where Python's `row[start:stop]` starts in each row, and the offsets of those slices."""

    offsets: Tensor
    start: Tensor
    stop: Tensor
    kernel: str

    def _check(self) -> None:
        batch = checks.check_offsets("offsets", self.offsets, self.offsets)
        checks.check_indices("start", self.start, self.offsets, batch)
        checks.check_indices("stop", self.stop, self.offsets, batch)

    def fake(self) -> tuple[Tensor, Tensor]:
        self._check()
        starts = self.start.new_empty(self.start.shape, dtype=torch.int64)
        return starts, self.offsets.new_empty(self.offsets.shape)

    def run(self) -> tuple[Tensor, Tensor]:
        self._check()
        lengths, ends = self.offsets.diff(), torch.stack([self.start, self.stop]).long()
        ends = torch.where(ends < 0, ends + lengths, ends).clamp(min=0).minimum(lengths)
        kept = (ends[1] - ends[0]).clamp(min=0).to(lengths.dtype)
        return ends[0].clone(), COPY.choose(self.kernel, kept).running_total(kept)


class GatherItems(NamedTuple):
    values: Tensor
    offsets: Tensor
    index: Tensor  # type: ignore[assignment]
    index_offsets: Tensor
    kernel: str

    def fake(self) -> Tensor:
        values = self.values
        batch = checks.check_jagged(values, self.offsets)
        checks.check_indices("index", self.index, values, "total")
        checks.check_offsets("index's offsets", self.index_offsets, values, batch)
        return values.new_empty(self.index.shape[0], *values.shape[1:])

    def run(self) -> Tensor:
        out, values, offsets, target = self.fake(), self.values, self.offsets, self.index_offsets
        checks.verify_offsets("offsets", offsets, values.shape[0])
        checks.verify_offsets("index's offsets", target, out.shape[0])
        if checks.checks_contents(self.index):
            self._read_index()
        backend = ITEMS.choose(self.kernel, values)
        if not checks.any_empty(out) and not checks.known(offsets.shape[0] == 1):
            backend.gather(out, target, values, offsets, self.index)
        return out

    def _read_index(self) -> None:
        index, counts = self.index, self.index_offsets.diff()
        lengths = self.offsets.diff().repeat_interleave(counts, output_size=index.shape[0])
        for (item,) in ((index < 0) | (index >= lengths)).nonzero()[:1].tolist():
            row = int((self.index_offsets <= item).sum()) - 1
            raise IndexError(
                f"index must lie in [0, {int(lengths[item])}), the places of row {row}, got "
                f"{int(index[item])}"
            )

    def save(self, output: Tensor) -> Saved:
        return dict(total=self.values.shape[0])

    @staticmethod
    def backward(
        grad: Tensor, offsets: Tensor, total: int, index: Tensor, index_offsets: Tensor, kernel: str
    ) -> Gradients:
        numbers = torch.arange(total, device=grad.device)
        items = gather_items(numbers, offsets, index, index_offsets, kernel)
        sums = grouped_scatter(grad[None], items[None], total, "sum", "sum", kernel)
        return dict(values=sums.squeeze(0))


class ScaleOffsets(NamedTuple):
    """The offsets of rows `times` as long, or `parts` times as short, for `total` items."""

    offsets: Tensor
    total: Size
    times: int
    parts: int

    def fake(self) -> Tensor:
        checks.check_offsets("offsets", self.offsets, self.offsets)
        checks.check_fits("offsets", self.offsets.dtype, self.total * self.times)
        return self.offsets.new_empty(self.offsets.shape)

    def run(self) -> Tensor:
        out, offsets, parts = self.fake(), self.offsets, self.parts
        checks.verify_offsets("offsets", offsets, self.total)
        if parts == 1:
            return out.copy_(offsets * self.times)
        rule = f"every row's length must be a multiple of n, {parts}"
        if checks.checks_contents(offsets):
            for (row,) in (offsets.diff() % parts).nonzero()[:1].tolist():
                raise ValueError(f"{rule}, got {int(offsets.diff()[row])} at row {row}")
        if type(self.total) is int and self.total % parts:
            raise ValueError(f"{rule}, got {self.total} items in all")
        return out.copy_(offsets // parts * self.times)


number_items = define("number_items", NumberItems, exportable=True)
_window = define("window", Window, exportable=True)
# A traced graph does not know whether a fill is a number until it runs.
define("window.scalar", Window, retyped={"fill": Scalar})
slice_rows = define("slice_rows", SliceRows, exportable=True)
gather_items = define("gather_items", GatherItems, exportable=True)
scale_offsets = define("scale_offsets", ScaleOffsets, exportable=True)


def window(
    values: Tensor,
    offsets: Tensor,
    target: Tensor | None,
    total: int | None,
    kernel: str,
    *,
    start: int = 0,
    starts: Tensor | None = None,
    fill: Any = 0,
    from_end: bool = False,
) -> Tensor:
    """See `Window`. `fill` is a number or a tensor."""
    fills = (None, fill) if isinstance(fill, (int, float, complex)) else (fill, 0)
    return _window(values, offsets, target, total, start, starts, *fills, from_end, False, kernel)
