"""Keeping the items under a mask, and putting them back, as index operations."""

import torch
from torch import Tensor

from .._core.checks import on_host
from .._core.rows import running_total, within
from .._core.tensors import select_into, words
from .memory import about_to_fill


def keep(out: Tensor, target: Tensor, values: Tensor, offsets: Tensor, mask: Tensor) -> None:
    if on_host(mask):
        items = mask.nonzero()[:, 0]
        target.copy_(torch.searchsorted(items, offsets.long()))
    else:
        ranks = running_total(mask.long())
        target.copy_(ranks[within(offsets, ranks.shape[0])])
        places = torch.arange(out.shape[0], device=out.device)
        items = within(torch.searchsorted(ranks, places, right=True) - 1, mask.shape[0])
    select_into(about_to_fill(out), values, items)


def put_back(out: Tensor, kept: Tensor, mask: Tensor) -> None:
    select_into(about_to_fill(out), kept, within(mask.cumsum(0) - 1, kept.shape[0]))
    words(out).masked_fill_(~mask[:, None], 0)
