"""Reading and writing tiles of one row of a `[total, heads, width]` tensor, by TMA or by pointers.

Either way, what lies outside the row reads as zero and is never written, so that a NaN in one
row cannot reach another. In a kernel, an operand is `(tensor, item stride, head stride)`.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged

from .launch import aligned, is_hopper


def unit_step(values: Tensor) -> Tensor:
    """`values`, copied only if its last axis is strided."""
    return values if values.stride(-1) == 1 else values.contiguous()


def suits_tma(*tensors: Tensor) -> bool:
    """Whether Hopper's copy engine can address all these tensors."""
    for tensor in tensors:
        *strides, step = tensor.stride()
        if step != 1 or tensor.data_ptr() % 16 or not tensor.numel() or tensor.shape[0] > 2**30:
            return False
        for stride in strides:
            if not 0 < stride < 2**32 or stride * tensor.element_size() % 16:
                return False
    return is_hopper(tensors[0])


def descriptors(*operands: tuple[Tensor, int, int], wanted: bool) -> tuple[list[Any], bool]:
    """Kernel arguments for `(tensor, tile height, tile width)`s, and whether they use TMA."""
    tensors = [tensor for tensor, _, _ in operands]
    if not (wanted and suits_tma(*tensors)):
        return tensors, False
    return [create_ragged_descriptor(x, [items, 1, width]) for x, items, width in operands], True


@triton.jit
def _places(
    operand: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    stride = aligned(operand[1], ALIGN)
    items, columns = tl.arange(0, ITEMS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    corner = operand[0] + ((start + first) * stride + head * aligned(operand[2], ALIGN))
    mask = items < length - first
    if WIDTH % COLUMNS != 0 or WIDTH == 0:
        mask &= columns < WIDTH
    return corner + (items.to(tl.int64) * stride + columns), mask


@triton.jit
def load_tile(
    operand: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The `[ITEMS, COLUMNS]` tile at `(first, column)` of the row of `length` items at `start`."""
    if TMA:
        tile = load_ragged(operand[0], start.to(tl.int32), length, [first, head, column])
        return tile.reshape(ITEMS, COLUMNS)
    else:
        places, mask = _places(
            operand, start, length, first, head, column, ITEMS, COLUMNS, WIDTH, ALIGN
        )
        return tl.load(places, mask, other=0.0)


@triton.jit
def store_tile(
    operand: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Write a tile as wide as the operand."""
    if TMA:
        block = tile.to(operand[0].dtype).reshape(tile.shape[0], 1, tile.shape[1])
        store_ragged(operand[0], start.to(tl.int32), length, [first, head, 0], block)
    else:
        places, mask = _places(
            operand, start, length, first, head, 0, tile.shape[0], tile.shape[1], WIDTH, ALIGN
        )
        tl.store(places, tile, mask)
