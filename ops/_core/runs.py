"""Copies between jagged tensors, planned as runs of adjacent items."""

import torch
from torch import Tensor

from .rows import running_total, trusted
from .tensors import as_matrix

Runs = tuple[Tensor, Tensor]  # Where runs of items start, and their offsets when laid end to end.


def side_offsets(rows: Tensor | int, batch: int, values: Tensor) -> Tensor:
    """Trusted offsets of `values`, whose rows have these offsets or all this length."""
    if isinstance(rows, Tensor):
        return trusted(rows, values.shape[0])
    return torch.arange(batch + 1, device=values.device) * rows


def interleave(*columns: Tensor) -> Tensor:
    return torch.stack(columns, 1).flatten()


def side_runs(left: Tensor, right: Tensor, context: int) -> tuple[Runs, Runs]:
    """Where the items of the two sides, given by their offsets, lie in the joined tensor."""
    lead = right.diff().clamp_(max=context)
    start = left[:-1] + right[:-1]
    starts = interleave(start, left[1:] + right[:-1] + lead)
    offsets = torch.cat([interleave(right[:-1], right[:-1] + lead), right[-1:]])
    return (start + lead, left), (starts, offsets)


def joined_runs(left: Tensor, right: Tensor, context: int) -> Runs:
    """Where the joined tensor's items lie, in the left side's followed by the right side's."""
    lead, behind = right.diff().clamp(max=context), right[:-1] + left[-1]
    lengths = interleave(lead, left.diff(), right.diff() - lead)
    return interleave(behind, left[:-1], behind + lead), running_total(lengths)


def flat_rows(values: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """A jagged tensor, or a dense one if `offsets` is None, as a matrix and trusted offsets."""
    if offsets is None:
        return as_matrix(values, 2), side_offsets(values.shape[1], values.shape[0], values)
    return as_matrix(values), trusted(offsets, values.shape[0])


def kept_runs(target: Tensor, source: Tensor, left: bool) -> tuple[Tensor, Tensor, Tensor]:
    """How many items each row keeps when resized, and where they start in target and source."""
    kept = torch.minimum(target.diff(), source.diff())
    if left:
        return kept, target[1:] - kept, source[1:] - kept
    return kept, target[:-1], source[:-1]
