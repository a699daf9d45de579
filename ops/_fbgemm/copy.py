"""Segment copies on FBGEMM, mostly as `jagged_index_select` over runs of items."""

import torch
from torch import Tensor

from .._core.backend import FLOATS
from .._core.rows import trusted
from .._core.runs import flat_rows, interleave, joined_runs, kept_runs, side_offsets, side_runs
from .._core.tensors import as_matrix
from .._pytorch.copy import add_selected

__all__ = ["add_selected", "concat", "resize", "running_total", "select", "split"]

_WORDS = {2: torch.float16, 4: torch.int32, 8: torch.int64}
_MAX_COLUMNS = 1024  # FBGEMM gives an item one CUDA block, with a thread for each column.


def running_total(lengths: Tensor) -> Tensor:
    return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.contiguous())


def _gather(out: Tensor, values: Tensor, starts: Tensor, offsets: Tensor) -> None:
    """Fill run r of `out`, as trusted `offsets` mark it, from item `starts[r]` of `values` on."""
    if not out.numel() or not values.numel():
        return
    out, values = as_matrix(out), as_matrix(values).contiguous()
    if values.element_size() == 1:  # FBGEMM has no one-byte types.
        out, values = out.view(torch.uint8), values.view(torch.uint8).int()
    else:
        word = _WORDS[min(values.element_size(), 8)]
        out, values = out.view(-1).view(word), values.view(-1).view(word).view(values.shape[0], -1)
    width = values.shape[1]
    columns = next(n for n in range(min(width, _MAX_COLUMNS), 0, -1) if width % n == 0)
    pieces = width // columns
    # The operator reads the start of row i from `input_offsets[i - 1]`.
    rows = torch.arange(1, starts.shape[0] + 1, device=out.device)
    gathered = torch.ops.fbgemm.jagged_index_select_2d_forward(
        values.view(-1, columns),
        rows,
        starts * pieces,
        offsets[1:] * pieces,
        out.numel() // columns,
    )
    out.copy_(gathered.view(out.shape))


def concat(
    whole: Tensor,
    offsets: Tensor,
    left: Tensor,
    right: Tensor,
    left_rows: Tensor | int,
    right_rows: Tensor | int,
    context: int,
) -> None:
    batch = offsets.shape[0] - 1
    sides = side_offsets(left_rows, batch, left), side_offsets(right_rows, batch, right)
    offsets.copy_(sides[0] + sides[1])
    if batch:
        _gather(whole, torch.cat([left, right]), *joined_runs(*sides, context))


def split(
    whole: Tensor,
    batch: int,
    left: Tensor,
    right: Tensor,
    left_rows: Tensor | int,
    right_rows: Tensor | int,
    context: int,
) -> None:
    if batch:
        sides = side_offsets(left_rows, batch, left), side_offsets(right_rows, batch, right)
        for part, runs in zip((left, right), side_runs(*sides, context), strict=True):
            _gather(part, whole, *runs)


def resize(
    out: Tensor,
    out_offsets: Tensor | None,
    values: Tensor,
    offsets: Tensor | None,
    left: bool,
    fill: float | None,
) -> None:
    if not out.numel() or not values.numel():
        out.fill_(fill or 0)
        return
    flat_out, target = flat_rows(out, out_offsets)
    flat, source = flat_rows(values, offsets)
    batch, width = target.shape[0] - 1, flat.shape[1]
    # The two padding operators know one side, floating types and 32-bit indices only.
    direct = not left and values.dtype in FLOATS and max(out.numel(), values.numel()) < 2**31
    if direct and out_offsets is None:
        padded = torch.ops.fbgemm.jagged_to_padded_dense_forward(
            flat.contiguous(), [source], [out.shape[1]], float(fill or 0)
        )
        out.copy_(padded.view(out.shape))
    elif direct and offsets is None and fill is None:
        dense = flat.contiguous().view(batch, -1, width)
        flat_out.copy_(torch.ops.fbgemm.dense_to_jagged_forward(dense, [target], out.shape[0]))
    else:
        kept, _, starts = kept_runs(target, source, left)
        padding = flat.new_full((out.shape[1 if out_offsets is None else 0], width), fill or 0)
        runs = [(starts, kept), (torch.full_like(kept, flat.shape[0]), target.diff() - kept)]
        starts, lengths = (
            interleave(*pair) for pair in zip(*runs[:: -1 if left else 1], strict=True)
        )
        _gather(flat_out, torch.cat([flat, padding]), starts, running_total(lengths))


def select(out: Tensor, picked: Tensor, values: Tensor, offsets: Tensor, rows: Tensor) -> None:
    # Two guards keep a wrong `total` or corrupt offsets from reading past the values.
    picked = trusted(picked, out.shape[0])
    starts = trusted(offsets, values.shape[0])[rows]
    if not out.is_cpu:
        values = torch.cat([values, torch.empty_like(out)])
    _gather(out, values, starts, picked)
