"""Running sums within rows."""

from typing import NamedTuple

from torch import Tensor

from ._core import checks
from ._core.backend import Backends
from ._core.define import Gradients, define
from ._items import window
from ._rowmath import NUMBERS, check_reduction, rewrite_rows

_SCAN = Backends("scan", triton=NUMBERS)


class RowCumsum(NamedTuple):
    values: Tensor
    offsets: Tensor
    kernel: str

    def fake(self) -> Tensor:
        checks.check_jagged(self.values, self.offsets)
        dtype = check_reduction("sum", "values", self.values, ("sum",))
        return self.values.new_empty(self.values.shape, dtype=dtype)

    def run(self) -> Tensor:
        out = self.fake()
        return rewrite_rows(_SCAN.choose(self.kernel, out).cumsum, out, self.values, self.offsets)

    @staticmethod
    def backward(grad: Tensor, offsets: Tensor, kernel: str) -> Gradients:
        def flipped(x: Tensor) -> Tensor:
            return window(x, offsets, offsets, x.shape[0], kernel, from_end=True)

        return dict(values=flipped(row_cumsum(flipped(grad), offsets, kernel)))


row_cumsum = define("row_cumsum", RowCumsum, exportable=True)
