"""Reading and writing tiles of one row of a `[total, heads, width]` tensor, by TMA or by pointers.

Either way, what lies outside the row reads as zero and is never written, so that a NaN in one
row cannot reach another. In a kernel, an operand is `(tensor, item stride, head stride)`.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .._core.checks import is_traced
from .launch import aligned, is_hopper

_SPAN = 2**30
SPAN = tl.constexpr(_SPAN)
# In a product's result, a thread's columns agree in these bits, and its lines in all but the next.
# Adding the two parts of an index apart leaves a thread one address, and constant offsets from it.
LANE_COLUMNS, OWN_LINES = tl.constexpr(6), tl.constexpr(8)


def unit_step(values: Tensor) -> Tensor:
    """`values`, copied only if its last axis is strided."""
    return values if values.stride()[-1] == 1 else values.contiguous()


@functools.lru_cache(maxsize=1024)
def _suit_tma(strides: tuple[int, ...], element_size: int) -> bool:
    *outer, step = strides
    return step == 1 and all(0 < n < 2**32 and n * element_size % 16 == 0 for n in outer)


def suits_tma(*tensors: Tensor) -> bool:
    """Whether Hopper's copy engine can address all these tensors."""
    if is_traced(tensors[0]):
        return False
    for tensor in tensors:
        steps_fit = _suit_tma(tensor.stride(), tensor.element_size())
        if not steps_fit or tensor.data_ptr() % 16 or not tensor.numel() or tensor.shape[0] > 2**30:
            return False
    return is_hopper(tensors[0])


def describe(tensor: Tensor, block: list[int], kind: Any = TensorDescriptor) -> Any:
    """A TMA descriptor of a tensor that `suits_tma`, without Triton's slow second check of that."""
    descriptor = kind.__new__(kind)
    descriptor.base, descriptor.block_shape = tensor, block
    descriptor.shape, descriptor.strides = tensor.shape, tensor.stride()
    return descriptor


def row_descriptor(tensor: Tensor, items: int, columns: int, kind: Any = TensorDescriptor) -> Any:
    """A descriptor whose bounds check can be laid on any row's end, after Triton's `ragged_tma`.

    Items are addressed by three axes. The last is `SPAN` long and indexed back from its end, so
    the hardware checks it; the second adds the row's end; and the first, whose stride wraps
    around 2**64, takes `SPAN` items off again.

    The items must be the block's last axis but one. Otherwise Triton keeps a tile in registers
    across a loop of products, and ptxas 12.8 overwrites those registers.
    """
    sizes, steps, descriptor = tensor.shape, tensor.stride(), kind.__new__(kind)
    heads, item = sizes[1] if len(steps) == 3 else 1, steps[0]  # A matrix has one head.
    descriptor.base, descriptor.block_shape = tensor, [1, 1, 1, items, columns]
    descriptor.shape = [_SPAN + 1, _SPAN + 1, heads, _SPAN, sizes[-1]]
    descriptor.strides = [2**34 - item, item, steps[-2], item, 1]
    return descriptor


@triton.jit
def load_directly(places: tl.tensor, ASM: tl.constexpr) -> tl.tensor:
    """A `tl.load` straight into registers. Triton's own would pass through shared memory."""
    if not ASM:
        return tl.load(places)
    elif places.dtype.element_ty == tl.int64:
        text: tl.constexpr = "ld.global.nc.b64 $0, [$1];"
        return tl.inline_asm_elementwise(text, "=l,l", [places.to(tl.int64)], tl.int64, True, 1)
    else:
        single: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
        return tl.inline_asm_elementwise(single, "=f,l", [places.to(tl.int64)], tl.float32, True, 1)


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
    if WIDTH // COLUMNS * COLUMNS != WIDTH or WIDTH == 0:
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
        end, item = (start + length).to(tl.int32), first - length + SPAN
        return operand[0].load([SPAN, end, head, item, column]).reshape(ITEMS, COLUMNS)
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
    column: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Write a tile where `load_tile` would read it."""
    if TMA:
        end, item = (start + length).to(tl.int32), first - length + SPAN
        block = tile.to(operand[0].dtype).reshape(1, 1, 1, tile.shape[0], tile.shape[1])
        operand[0].store([SPAN, end, head, item, column], block)
    else:
        places, mask = _places(
            operand, start, length, first, head, column, tile.shape[0], tile.shape[1], WIDTH, ALIGN
        )
        tl.store(places, tile, mask)
