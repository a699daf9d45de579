"""Ragged matrix products as one batched product over tiles about as tall as the mean row."""

import torch
from torch import Tensor

from .._core.rows import tiles, trusted
from .._core.sums import slot_sums
from .._core.tensors import accumulator
from .copy import resize

# On a CPU, rows with this many multiply-adds each repay a call of their own, which copies nothing.
_WORK_FOR_OWN_CALL = 2**17


def mean_tiles(offsets: Tensor, total: int) -> tuple[int, Tensor, Tensor]:
    """Return a tile height, and `tiles` of it: at most 2 B of them, so at most twice the data."""
    height = total // (offsets.shape[0] - 1) + 1
    return height, *tiles(trusted(offsets, total), total, height)


def sum_tiles(out: Tensor, rows: Tensor, parts: Tensor) -> None:
    """Set `out[b]` to the sum of the parts of row b."""
    out.copy_(slot_sums(parts.flatten(1), rows, out.shape[0]).view(out.shape))


def _row_by_row(values: Tensor, matrices: Tensor) -> bool:
    work = values.shape[0] * matrices.shape[1] * matrices.shape[2]
    return values.is_cpu and work >= _WORK_FOR_OWN_CALL * matrices.shape[0]


def _pad(values: Tensor, offsets: Tensor, height: int) -> Tensor:
    padded = values.new_empty((offsets.shape[0] - 1, height, values.shape[1]))
    resize(padded, None, values, offsets, False, 0)
    return padded


def bmm(out: Tensor, values: Tensor, offsets: Tensor, dense: Tensor, bias: Tensor | None) -> None:
    if _row_by_row(values, dense):
        lengths = offsets.diff().tolist()
        for b, (row, result) in enumerate(
            zip(values.split(lengths), out.split(lengths), strict=True)
        ):
            if bias is None:
                torch.mm(row, dense[b], out=result)
            else:
                torch.addmm(bias[b], row, dense[b], out=result)
        return
    height, rows, tile_offsets = mean_tiles(offsets, values.shape[0])
    padded = _pad(values, tile_offsets, height)
    if bias is None:
        products = torch.bmm(padded, dense[rows])
    else:
        products = torch.baddbmm(bias[rows, None], padded, dense[rows])
    resize(out, tile_offsets, products, None, False, None)


def row_products(
    products: Tensor,
    sums: Tensor | None,
    back: Tensor | None,
    left: Tensor,
    right: Tensor,
    offsets: Tensor,
    dense: Tensor | None,
) -> None:
    if back is not None and dense is not None:
        bmm(back, right, offsets, dense.transpose(1, 2), None)
    left, right = left.to(accumulator(left.dtype)), right.to(accumulator(left.dtype))
    if _row_by_row(left, products):
        lengths = offsets.diff().tolist()
        for b, (first, second) in enumerate(
            zip(left.split(lengths), right.split(lengths), strict=True)
        ):
            products[b] = first.T @ second
            if sums is not None:
                sums[b] = second.sum(0)
        return
    height, rows, tile_offsets = mean_tiles(offsets, left.shape[0])
    left, right = _pad(left, tile_offsets, height), _pad(right, tile_offsets, height)
    sum_tiles(products, rows, torch.bmm(left.transpose(1, 2), right))
    if sums is not None:
        sum_tiles(sums, rows, right.sum(1))
