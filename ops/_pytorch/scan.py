"""Running sums within rows, in float64. No other row's size or NaN can reach them."""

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
    out, values = out.squeeze(1), values.squeeze(1)  # Torch indexes a vector twice as fast.
    firsts, lasts = offsets[:-1], offsets[1:] - 1
    single, lasts = lasts.masked_select(lasts == firsts), lasts.masked_select(lasts > firsts)
    seconds = lasts - 1
    tails = values.index_select(0, seconds), values.index_select(0, lasts)
    sums = about_to_fill(torch.empty_like(out, dtype=torch.float64))
    sums.copy_(values).index_fill_(0, single, 0)
    sums.index_fill_(0, seconds, _HUGE).index_fill_(0, lasts, -_HUGE).cumsum_(0)
    if sums.index_select(0, lasts).any():
        return False
    running = sums[seconds - 1]  # Before a row of two lies the 0 that ends another, or the last.
    sums.index_copy_(0, seconds, running.add_(tails[0]))
    sums.index_copy_(0, lasts, running.add_(tails[1]))
    about_to_fill(out).copy_(sums).index_copy_(0, single, values.index_select(0, single))
    return True
