"""Reductions within rows. A scatter is one too, over the rows that its inverted index makes."""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .._core.keys import comparable, from_comparable
from .._core.rows import flat_slots, sort_ids
from .._core.sizes import larger, positive, smaller
from .launch import Constants, Launcher, alignment, cdiv, is_hopper, power_of_two, processors
from .reduce_kernels import merge_kernel, pieces_kernel, rows_kernel
from .tiles import unit_step

_THREADS = 128  # Triton's default of four warps
_CHUNKS = 4  # For each multiprocessor
_LEAST_CHUNK = 32  # Items for each lane
_RESIDENT = 16  # Programs that a multiprocessor holds at once, at most
_LOOKUPS = 512


@functools.cache
def _plan(mode: str, width: int, align: int, dtype: torch.dtype, overlap: bool) -> tuple[Any, ...]:
    """Constants for the kernels of rows, of pieces and of the merge, and sizes that follow."""

    def shape(depth: int, vector: int) -> dict[str, Any]:
        # At every depth, a thread holds the `vector` columns of one load.
        columns = min(power_of_two(width), _THREADS * vector)
        lanes = _THREADS * vector // columns
        return {"WIDTH": width, "MODE": mode, "DEPTH": depth, "LANES": lanes, "COLUMNS": columns}

    vector = max(min(align, 16 // dtype.itemsize), 2)
    pieces = Constants(shape(4 if vector * dtype.itemsize == 16 else 8, vector), ALIGN=align)
    # Unless it is offered registers, ptxas saves them by making the merge's loads take turns.
    merge = Constants(shape(16, min(align, 4)), maxnreg=168, OVERLAP=overlap, launch_pdl=overlap)
    lanes, wide = pieces["LANES"], torch.float32 if dtype.is_floating_point else dtype
    across, merges = cdiv(width, pieces["COLUMNS"]), cdiv(width, merge["COLUMNS"])
    rows = Constants(OVERLAP=overlap, **pieces)
    return rows, pieces, merge, lanes, pieces["DEPTH"] * lanes, across, merges, wide


def _run(
    mode: str,
    out: Tensor,
    values: Tensor,
    other: Tensor | None,
    offsets: Tensor,
    order: Tensor | None = None,
) -> None:
    (items, width), batch, (stride, step) = values.shape, offsets.numel() - 1, values.stride()
    if step != 1:
        stride = (values := values.contiguous()).stride(0)
    other_stride = 0 if other is None else (other := unit_step(other)).stride(0)
    align, overlap = alignment(width, stride, other_stride), values.is_cuda and is_hopper(values)
    plan, units = _plan(mode, width, align, out.dtype, overlap), processors(values)
    rows, pieces, merge, lanes, tile, across, merges, wide = plan
    share = cdiv(items * across, _CHUNKS * units * tile) * tile
    chunk = smaller(larger(share, _LEAST_CHUNK * lanes), 2**30)
    chunks = cdiv(items, chunk) * positive(items - chunk)
    # Rows share a program when they would leave its tiles half empty, and are too many to all
    # run at once.
    abreast = positive(smaller(tile * batch + 1 - 2 * items, batch * across - _RESIDENT * units))
    short = (larger(3 * items // larger(batch, 1), 16) + 1) * abreast - 1
    parts = values.new_empty(2 * chunks, 2, width, dtype=wide)
    sizes = (offsets, parts, batch, items, chunk)
    arguments = (out, values, other, order, *sizes, stride, other_stride)
    programs = 2 * chunks + cdiv(batch, 1 + (lanes - 1) * abreast)
    rows_kernel.launch(programs * across, (*arguments, 2 * chunks, short), rows)
    # These run even with nothing to do, so that the first long row causes no compile.
    least = positive(batch)
    merge_kernel.launch(larger(chunks * merges, least), (out, *sizes), merge)
    if mode not in ("sum", "mean", "max", "min", "logsumexp"):
        pieces_kernel.launch(larger(2 * chunks * across, least), arguments, pieces)


def reduce_rows(
    out: Tensor, values: Tensor, offsets: Tensor, reduction: str, order: Tensor | None = None
) -> None:
    """The kernels take integers as int64, which holds all but uint64 in their order."""
    floating = values.dtype.is_floating_point
    if floating or out.dtype == torch.int64:
        _run(reduction, out, values if floating else values.long(), None, offsets, order)
        return
    wide = out.new_empty(out.shape, dtype=torch.int64)
    if values.dtype != torch.uint64:
        _run(reduction, wide, values.long(), None, offsets, order)
        out.copy_(wide)
        return
    _run(reduction, wide, comparable(values), None, offsets, order)
    wide.masked_fill_(offsets.diff()[:, None] == 0, torch.iinfo(torch.int64).min)
    out.copy_(from_comparable(wide, out.dtype))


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
        order, offsets = sort_ids(flat_slots(indices, table_size), slots)
        return offsets, order
    offsets = indices.new_zeros(slots + 1, dtype=torch.int64)
    ranks, order = offsets.new_empty(count, dtype=torch.int32), offsets.new_empty(count)
    rest = (indices.contiguous(), count, indices.shape[1], table_size)
    _invert_kernel(cdiv(count, _LOOKUPS), offsets, ranks, None, *rest, LOOKUPS=_LOOKUPS)
    offsets.cumsum_(0)
    _invert_kernel(cdiv(count, _LOOKUPS), offsets, ranks, order, *rest, LOOKUPS=_LOOKUPS)
    return offsets, order


def row_max_backward(out: Tensor, grad: Tensor, values: Tensor, offsets: Tensor) -> None:
    _run("max_shared", out, values, grad, offsets)


def softmax(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    _run("softmax", out, values, None, offsets)


def log_softmax(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    _run("log_softmax", out, values, None, offsets)


def softmax_backward(out: Tensor, grad: Tensor, result: Tensor, offsets: Tensor) -> None:
    _run("softmax_backward", out, result, grad, offsets)


def scatter(out: Tensor, data: Tensor, indices: Tensor, reduction: str) -> None:
    repeatable = reduction == "sum" and torch.are_deterministic_algorithms_enabled()
    offsets, order = _invert(indices, out.shape[0] // larger(indices.shape[0], 1), repeatable)
    reduce_rows(out, data, offsets, reduction, order)


def scatter_max_backward(
    out: Tensor, grad: Tensor, data: Tensor, indices: Tensor, shared: bool
) -> None:
    inverse = _invert(indices, grad.shape[0] // indices.shape[0], False)
    _run("max_shared" if shared else "max_whole", out, data, grad, *inverse)
