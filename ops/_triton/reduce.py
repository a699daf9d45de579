"""Reductions within rows. A scatter is one too, over the rows that its inverted index makes."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .._offsets import sort_ids
from .._pytorch.gather import flat_slots
from .launch import Launcher, alignment, cdiv, is_hopper, power_of_two, processors
from .reduce_kernels import merge_kernel, pieces_kernel, rows_kernel
from .tiles import unit_step


class _Tiles(NamedTuple):
    depth: int = 4
    warps: int = 4
    chunks: int = 4  # For each multiprocessor
    least: int = 8  # Tiles in a chunk
    merge_depth: int = 16
    merge_warps: int = 4
    overlap: bool = False


def _tiles(mode: str) -> _Tiles:
    return _Tiles()


_LOOKUPS = 512
_RESIDENT = 16  # Programs that a multiprocessor holds at once, at most


@functools.cache
def _constants(
    mode: str, width: int, align: int, element_size: int
) -> tuple[_Tiles, dict[str, Any], dict[str, Any]]:
    """The tiles, the constants of the kernels that read items, and those of the merge."""
    tiles = _tiles(mode)

    def shape(depth: int, warps: int, vector: int) -> dict[str, Any]:
        # A thread holds the columns of one load, at every depth.
        columns = min(power_of_two(width), 32 * warps * vector)
        return {
            "WIDTH": width,
            "MODE": mode,
            "DEPTH": depth,
            "LANES": 32 * warps * vector // columns,
            "COLUMNS": columns,
            "num_warps": warps,
        }

    items = shape(tiles.depth, tiles.warps, max(min(align, 16 // element_size), 2))
    return (
        tiles,
        items | {"ALIGN": align},
        shape(tiles.merge_depth, tiles.merge_warps, min(align, 4)),
    )


def _run(
    mode: str,
    out: Tensor,
    values: Tensor,
    other: Tensor | None,
    offsets: Tensor,
    order: Tensor | None = None,
) -> None:
    (items, width), batch = values.shape, offsets.shape[0] - 1
    values, other = unit_step(values), None if other is None else unit_step(other)
    strides = (values.stride(0), 0 if other is None else other.stride(0))
    tiles, shape, merge = _constants(mode, width, alignment(width, *strides), out.element_size())
    lanes, across, units = shape["LANES"], cdiv(width, shape["COLUMNS"]), processors(values)
    tile = tiles.depth * lanes
    chunk = min(max(cdiv(items * across, tiles.chunks * units * tile), tiles.least) * tile, 2**30)
    chunks = cdiv(items, chunk) if items > chunk else 0
    # Rows share a program when they would leave its tiles half empty, and are too many to all
    # run at once.
    abreast = 2 * items <= tile * batch and batch * across > _RESIDENT * units
    short = max(3 * items // batch, 4 * tiles.depth) if abreast else -1
    parts = values.new_empty((2 * chunks, 2, width), dtype=torch.float32)
    sizes = (offsets, parts, batch, items, chunk)
    arguments = (out, values, other, order, *sizes, *strides)
    programs = 2 * chunks + (cdiv(batch, lanes) if abreast else batch)
    overlap = tiles.overlap and values.is_cuda and is_hopper(values)
    rows_kernel(programs * across, *arguments, 2 * chunks, short, OVERLAP=overlap, **shape)
    # These run even with nothing to do, so that the first long row causes no compile.
    programs = max(chunks * cdiv(width, merge["COLUMNS"]), 1)
    merge_kernel(programs, out, *sizes, OVERLAP=overlap, launch_pdl=overlap, **merge)
    if mode not in ("sum", "mean", "max"):
        pieces_kernel(max(2 * chunks * across, 1), *arguments, **shape)


@Launcher
def _invert_kernel(
    offsets: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    indices: tl.tensor,
    count: tl.int64,
    group_size: tl.int64,
    table_size: tl.int64,
    LOOKUPS: tl.constexpr,
) -> None:
    """A program does one of the two passes of a counting sort, for a tile of lookups.

    Without `order`, it counts them into `offsets` and notes their ranks within their slots. With
    it, the counts have been summed, and it files each lookup at its slot's offset plus its rank.
    """
    lookups = tl.program_id(0).to(tl.int64) * LOOKUPS + tl.arange(0, LOOKUPS)
    index = tl.load(indices + lookups, lookups < count, other=-1)
    valid = (index >= 0) & (index < table_size)
    slots = lookups // group_size * table_size + index
    if order is None:
        # Atomics on one address take turns. A slot that two neighbours share is likely a popular
        # one, so its lookups are counted here and added at once.
        repeats = valid & (index == tl.load(indices + lookups + 1, lookups + 1 < count, other=-1))
        hot = tl.max(tl.where(repeats, slots, -1))
        is_hot = (valid & (slots == hot)).to(tl.int32)
        rank = tl.atomic_add(offsets + slots + 1, 1, valid & (is_hot == 0), sem="relaxed")
        before = tl.atomic_add(offsets + hot + 1, tl.sum(is_hot), hot >= 0, sem="relaxed")
        rank = tl.where(is_hot == 0, rank, before + tl.cumsum(is_hot) - 1)
        tl.store(ranks + lookups, rank, valid)
    else:
        places = tl.load(offsets + slots, valid) + tl.load(ranks + lookups, valid)
        tl.store(order + places, lookups, valid)


def _invert(indices: Tensor, table_size: int, repeatable: bool) -> tuple[Tensor, Tensor]:
    """Return offsets with a row for each slot of each group, and the lookups in those rows.

    Lookups out of range are in no row. Unless `repeatable`, the order within a row is arbitrary.
    """
    count, slots = indices.numel(), indices.shape[0] * table_size
    if repeatable:
        keys = flat_slots(indices, table_size)
        # A radix sort's time goes with the size of its keys.
        order, offsets = sort_ids(keys.int() if slots < 2**31 - 1 else keys, slots)
        return offsets, order
    offsets = indices.new_zeros(slots + 1, dtype=torch.int64)
    ranks, order = offsets.new_empty(count, dtype=torch.int32), offsets.new_empty(count)
    rest = (indices.contiguous(), count, indices.shape[1], table_size)
    _invert_kernel(cdiv(count, _LOOKUPS), offsets, ranks, None, *rest, LOOKUPS=_LOOKUPS)
    offsets.cumsum_(0)
    _invert_kernel(cdiv(count, _LOOKUPS), offsets, ranks, order, *rest, LOOKUPS=_LOOKUPS)
    return offsets, order


def reduce_rows(out: Tensor, values: Tensor, offsets: Tensor, reduction: str) -> None:
    _run(reduction, out, values, None, offsets)


def row_max_backward(out: Tensor, grad: Tensor, values: Tensor, offsets: Tensor) -> None:
    _run("max_shared", out, values, grad, offsets)


def softmax(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    _run("softmax", out, values, None, offsets)


def softmax_backward(out: Tensor, grad: Tensor, result: Tensor, offsets: Tensor) -> None:
    _run("softmax_backward", out, result, grad, offsets)


def scatter(out: Tensor, data: Tensor, indices: Tensor, reduction: str) -> None:
    repeatable = reduction == "sum" and torch.are_deterministic_algorithms_enabled()
    inverse = _invert(indices, out.shape[0] // indices.shape[0], repeatable)
    _run(reduction, out, data, None, *inverse)


def scatter_max_backward(
    out: Tensor, grad: Tensor, data: Tensor, indices: Tensor, shared: bool
) -> None:
    inverse = _invert(indices, grad.shape[0] // indices.shape[0], False)
    _run("max_shared" if shared else "max_whole", out, data, grad, *inverse)
