"""Running sums within rows, in float64. No other row's size or NaN can reach them."""

import numpy as np
import torch
from torch import Tensor

from .._core.checks import on_host
from .._core.rows import doublings, item_rows, locate, trusted
from .._core.sums import widest
from .._core.tensors import inexact, summable
from .memory import about_to_fill

_HUGE = 2.0**1000


def cumsum(out: Tensor, values: Tensor, offsets: Tensor) -> None:
    total = values.shape[0]
    offsets = trusted(offsets, total)
    if not inexact(values):  # Integers have no rounding, even where they wrap.
        sums = torch.cat([out.new_zeros(1, out.shape[1]), values.long()]).cumsum(0)
        out.copy_(sums[1:] - sums[offsets].index_select(0, item_rows(offsets, total)))
    elif not (on_host(out) and out.is_floating_point() and _in_one_pass(out, values, offsets)):
        sums, places = widest(summable(values)), locate(offsets, total)[1]
        items = torch.arange(total, device=out.device)
        for bit in range(doublings(offsets, total)):
            earlier = sums[(items - 2**bit).clamp(min=0)]
            sums = torch.where(places[:, None] >= 2**bit, sums + earlier, sums)
        out.copy_(sums)


def _in_one_pass(out: Tensor, values: Tensor, offsets: Tensor) -> bool:
    """One running sum over all rows, as a CPU adds in order. False if a row's is not finite.

    Each row's last two items make way for a huge number and its negative, which leave exactly 0 for
    the next row. Their own sums are made afterwards.
    """
    out, values = out.squeeze(1), values.squeeze(1)  # A vector is indexed twice as fast.
    wide = about_to_fill(torch.empty_like(out, dtype=torch.float64)).copy_(values)
    sums, bounds = wide.numpy(), offsets.numpy()  # NumPy's small calls cost a fraction of torch's.
    lengths, ends = bounds[1:] - bounds[:-1], bounds[1:]
    lone, lasts = ends.compress(lengths == 1) - 1, ends.compress(lengths > 1) - 1
    seconds = lasts - 1
    at_lone, at_seconds, at_lasts = (sums.take(items, 0) for items in (lone, seconds, lasts))
    sums[lone], sums[seconds], sums[lasts] = 0, _HUGE, -_HUGE
    wide.cumsum_(0)
    if sums.take(lasts, 0).any():
        return False
    with np.errstate(all="ignore"):
        # Before a row of two lies the 0 that ends another, or the last.
        at_seconds += sums.take(seconds - 1, 0)
        at_lasts += at_seconds
    sums[lone], sums[seconds], sums[lasts] = at_lone, at_seconds, at_lasts
    about_to_fill(out).copy_(wide)
    return True
