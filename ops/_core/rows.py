"""Index arithmetic on offsets, in torch's own operators. It never syncs, and it exports."""

import torch
from torch import Tensor

from .checks import is_traced

_KEYS = [(dtype, torch.iinfo(dtype).max - 1) for dtype in (torch.uint8, torch.int16, torch.int32)]
_RADIX_SORT = 2**15  # From this many keys on, torch sorts ten times faster on a CPU.


def after_zero(entries: Tensor) -> Tensor:
    # Not `pad`: Inductor's CPU code for that reads past its input, and faults on an empty one.
    return torch.cat([entries.new_zeros(1), entries])


def running_total(lengths: Tensor) -> Tensor:
    """The offsets of rows with these lengths, in their dtype."""
    return after_zero(lengths).cumsum(0, dtype=lengths.dtype)


def within(indices: Tensor, size: int) -> Tensor:
    """Exported indices go through this, as AOTInductor times GPU kernels on made-up data."""
    return indices.clamp(min=0).clamp(max=size - 1)


def trusted(offsets: Tensor, total: int) -> Tensor:
    """`offsets` as int64, made if need be to rise from 0 to `total`, so that they index safely."""
    offsets = offsets.long().contiguous()
    if offsets.is_cpu or is_traced(offsets):  # The operator has checked them, or nothing will.
        return offsets
    offsets = offsets.clamp(0, total)
    offsets[:1].zero_()
    offsets[-1:].fill_(total)
    return offsets.cummax(0).values


def item_rows(offsets: Tensor, total: int) -> Tensor:
    """The row of each item, `[total]`, for trusted offsets."""
    traced = is_traced(offsets)
    if offsets.is_cpu and not traced:
        return torch.repeat_interleave(offsets.diff(), output_size=total)
    # On a GPU, repeat_interleave gives a whole row to one warp.
    rows = torch.searchsorted(offsets, torch.arange(total, device=offsets.device), right=True) - 1
    return within(rows, offsets.shape[0] - 1) if traced else rows


def locate(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each item's row, and its position in that row."""
    offsets = offsets.long()
    rows = item_rows(offsets, total)
    return rows, torch.arange(total, device=offsets.device) - offsets.index_select(0, rows)


def spans(starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Indices that count up from `starts[b]` through each row b of trusted `offsets`."""
    shifts = (starts - offsets[:-1]).index_select(0, item_rows(offsets, total))
    return shifts.add_(torch.arange(total, device=offsets.device))


def tiles(offsets: Tensor, total: int, height: int) -> tuple[Tensor, Tensor]:
    """Cut rows into `total // height + B` tiles of at most `height` items, some of them empty.

    Returns each tile's row, and the tiles' offsets. `offsets` must be trusted.
    """
    batch = offsets.shape[0] - 1
    slots = offsets // height + torch.arange(batch + 1, device=offsets.device)
    rows, places = locate(slots, total // height + batch)
    starts = offsets[rows] + places * height
    return rows, torch.cat([torch.minimum(starts, offsets[rows + 1]), offsets[-1:]])


def doublings(offsets: Tensor, total: int) -> int:
    """How many times a count of 1 must double to pass the length of any row."""
    if is_traced(offsets):
        return 31
    return (int(offsets.diff().max()) if offsets.is_cpu else total).bit_length()


def flat_slots(indices: Tensor, table_size: int) -> Tensor:
    """`indices [G, L]`, held within their tables, as `[G * L]` indices of those laid end to end."""
    groups = torch.arange(indices.shape[0], device=indices.device)[:, None]
    return (groups * table_size + within(indices, table_size)).flatten()


def sort_ids(ids: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Return the stable order that groups `ids`, and the groups' int64 offsets."""
    count = ids.shape[0]
    if is_traced(ids):  # The choices below would hold a trace to their conditions.
        return _sort(ids.long(), num_rows)
    # A radix sort's time goes with the size of its keys.
    keys = ids.to(next((dtype for dtype, most in _KEYS if num_rows <= most), torch.int64))
    if not (ids.is_cpu and _RADIX_SORT // 16 <= count < _RADIX_SORT):
        return _sort(keys, num_rows)
    padded = torch.nn.functional.pad(keys, (0, _RADIX_SORT - count), value=num_rows)
    order, offsets = _sort(padded, num_rows)
    return order[:count].clone(), offsets


def _sort(keys: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    ordered, order = torch.sort(keys.contiguous(), stable=True)
    rows = torch.arange(num_rows + 1, dtype=keys.dtype, device=keys.device)
    return order, torch.searchsorted(ordered, rows)
