"""Finding an item's or a tile's row inside a kernel.

Whatever the offsets hold, every search ends, and returns a row in `[0, batch)`.
"""

import triton
import triton.language as tl


@triton.jit
def row_start(
    row: tl.tensor, offsets: tl.tensor, more: tl.tensor, step: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """`offsets[row] // TILE + more[row] + row * step`, where either array may be None.

    That is where a row starts in a jagged, dense or joined tensor, or in a grid of tiles.
    """
    start = row.to(tl.int64) * step
    if offsets is not None:
        start += tl.load(offsets + row).to(tl.int64) // TILE
    if more is not None:
        start += tl.load(more + row).to(tl.int64)
    return start


@triton.jit
def find_row(
    key: tl.tensor,
    batch: tl.tensor,
    offsets: tl.tensor,
    more: tl.tensor,
    step: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The last row whose `row_start` is at most the scalar `key`.

    A warp probes 32 rows at once, so 1,024 rows take two trips to memory rather than ten.
    """
    span = batch.to(tl.int32)
    row = span * 0
    while span > 1:
        gap = (span + 31) // 32
        probes = tl.arange(0, 32) * gap
        starts = row_start(row + tl.minimum(probes, span - 1), offsets, more, step, TILE)
        passed = tl.sum(((probes > 0) & (probes < span) & (starts <= key)).to(tl.int32)) * gap
        row += passed
        span = tl.minimum(gap, span - passed)
    return row


@triton.jit
def find_rows(
    first: tl.tensor,
    batch: tl.tensor,
    offsets: tl.tensor,
    more: tl.tensor,
    step: tl.tensor,
    ITEMS: tl.constexpr,
) -> tl.tensor:
    """The row of each of the `ITEMS` items from `first` on."""
    low = find_row(first, batch, offsets, more, step, 1)
    span = find_row(first + (ITEMS - 1), batch, offsets, more, step, 1) - low + 1
    items = first + tl.arange(0, ITEMS)
    rows = low + tl.zeros([ITEMS], tl.int32)
    while span > 1:
        half = span // 2
        rows += tl.where(row_start(rows + half, offsets, more, step, 1) <= items, half, 0)
        span -= half
    return rows


@triton.jit
def row_bounds(row: tl.tensor, offsets: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's first item and its end, in int64, held within `[0, total]`."""
    start = tl.minimum(tl.maximum(tl.load(offsets + row).to(tl.int64), 0), total)
    return start, tl.minimum(tl.maximum(tl.load(offsets + row + 1).to(tl.int64), start), total)


@triton.jit
def find_tile(
    slot: tl.tensor, batch: tl.tensor, offsets: tl.tensor, total: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The row that owns `slot`, its `row_bounds`, and which of its tiles the slot is.

    Row b's tiles of `TILE` items start at slot `offsets[b] // TILE + b`, so shapes alone give the
    number of slots, `total // TILE + batch`. A slot is spare if `start + tile * TILE >= end`.
    """
    row = find_row(slot, batch, offsets, None, 1, TILE)
    start, end = row_bounds(row, offsets, total)
    return row, start, end, tl.maximum(slot - start // TILE - row, 0)
