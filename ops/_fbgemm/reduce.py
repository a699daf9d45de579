"""Sums, means and softmax on FBGEMM, in float32, as it accumulates in the input's dtype.

Its softmax only clips rows to the maximum length that it is given, so the total serves as one.
It adds a row's terms in order, so long rows are summed in parts, and corrected.
"""

import torch
from torch import Tensor

from .._core.rows import item_rows, tiles, trusted
from .._core.sums import SHORT_SUM, in_short_runs, slot_sums
from .._pytorch.reduce import store_sums

_GPU_RUN = 8 * 256  # There a sum takes 256 terms at a time.


def _row_sums(values: Tensor, offsets: Tensor) -> Tensor:
    total, width = values.shape
    columns = values.T.float().contiguous().view(-1)

    def add_runs(ends: Tensor) -> Tensor:
        # The operator sums runs of scalars, so each column of each run becomes one.
        starts = torch.arange(width, device=ends.device)[:, None] * total + ends[:-1]
        runs = torch.nn.functional.pad(starts.flatten(), (0, 1), value=total * width)
        return torch.ops.fbgemm.segment_sum_csr(1, runs, columns).view(width, -1).T

    if values.is_cpu:
        return in_short_runs(add_runs, offsets, total)
    rows, ends = tiles(offsets, total, _GPU_RUN)
    return slot_sums(add_runs(ends), rows, offsets.shape[0] - 1)


def _drifts(offsets: Tensor) -> bool:
    return not offsets.is_cpu or int(offsets.diff().max()) > SHORT_SUM


def reduce_rows(out: Tensor, values: Tensor, offsets: Tensor, reduction: str) -> None:
    offsets = trusted(offsets, values.shape[0])
    store_sums(out, _row_sums(values, offsets), offsets, reduction)


def softmax(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    total = values.shape[0]
    values, offsets = values.float().contiguous(), trusted(offsets, total)
    result = torch.ops.fbgemm.jagged_softmax_forward(values, offsets, total)
    if _drifts(offsets):
        result /= _row_sums(result, offsets).index_select(0, item_rows(offsets, total))
    # A row that is all masked comes back as NaN.
    out.copy_(result).masked_fill_(values == -torch.inf, 0)


def softmax_backward(out: Tensor, grad: Tensor, result: Tensor, offsets: Tensor) -> None:
    total = grad.shape[0]
    grad, result = grad.float().contiguous(), result.float().contiguous()
    offsets = trusted(offsets, total)
    back = torch.ops.fbgemm.jagged_softmax_backward(grad, result, offsets, total)
    if _drifts(offsets):  # A row's gradients add up to 0, but for the error in FBGEMM's sum.
        back -= result * _row_sums(back, offsets).index_select(0, item_rows(offsets, total))
    out.copy_(back)
