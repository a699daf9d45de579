"""Sorts and searches within rows, on integer keys."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.checks import on_host
from .._core.keys import comparable, sort_keys
from .._core.rows import after_zero, doublings, item_rows, spans, trusted, within
from .._core.runs import side_offsets
from .memory import about_to_fill

_CACHED = 2**19  # Items


def _flat_order(keys: Tensor, rows: Tensor) -> Tensor:
    """The stable order by row, and within a row by key."""
    if keys.element_size() <= 4:
        return (rows * 2**32 + keys).sort(stable=True).indices
    order = keys.sort(stable=True).indices
    return order[rows[order].sort(stable=True).indices]


def _like_rows(lengths: Tensor) -> Iterator[Tensor]:
    """The rows that have items, in groups of like length that fit a CPU's cache when padded."""
    classes = lengths.double().log2_().ceil_().clamp_(min=4)
    for kind in classes[lengths > 0].unique().tolist():
        rows = ((classes == kind) & (lengths > 0)).nonzero()[:, 0]
        yield from rows.split(max(_CACHED >> int(kind), 1))


def _padded_width(length: int, k: int) -> int:
    """From a width of `64 * k`, torch's `topk` uses a heap, which costs an item far less.

    A row of under `40 * k` is left as it is, as its padding would take back that gain.
    """
    return max(length, 64 * k) if length >= 40 * k else length


def _greatest(out: Tensor, values: Tensor, offsets: Tensor, target: Tensor, limit: int) -> None:
    """On a CPU, `topk` of rows of like length, padded. Only rows with ties need a sort."""
    lengths, values = offsets.diff(), comparable(values.detach())
    lowest = -torch.inf if values.is_floating_point() else torch.iinfo(values.dtype).min
    longest = _padded_width(int(lengths.max()), limit + 1)
    room = about_to_fill(values.new_empty(values.shape[0] + longest))
    values = torch.cat([values, values.new_zeros(longest)], out=room)
    beyond, found = torch.arange(2 * longest) >= longest, out.new_empty(out.shape[0] + 1)
    for rows in _like_rows(lengths):
        counts = lengths[rows]
        shortest, width = int(counts.min()), _padded_width(int(counts.max()), limit + 1)
        # Entry i of an unfolded vector is the run that starts at i, which is copied whole.
        padding = beyond.unfold(0, width, 1).index_select(0, longest - counts)
        padded = values.unfold(0, width, 1).index_select(0, offsets[rows])
        padded[:, shortest:].masked_fill_(padding[:, shortest:], lowest)
        best, places = padded.topk(min(limit + 1, width))
        clear = (best[:, :-1] > best[:, 1:]) | padding[:, : best.shape[1] - 1]
        if (tied := (~clear.all(1)).nonzero()[:, 0]).numel():
            order = padded[tied].sort(descending=True, stable=True).indices
            places[tied] = order[:, : places.shape[1]]
        # Padding is written to a spare line.
        lines = target[rows, None] + torch.arange(min(limit, width))
        found[lines.masked_fill_(padding[:, :limit], -1)] = places[:, :limit]
    out.copy_(found[:-1])


def argsort(
    out: Tensor,
    values: Tensor,
    offsets: Tensor,
    descending: bool,
    target: Tensor | None,
    limit: int | None,
) -> None:
    total = values.shape[0]
    offsets = trusted(offsets, total)
    if on_host(out) and descending and target is not None and limit is not None:
        _greatest(out, values, offsets, target.long(), limit)
        return
    rows = item_rows(offsets, total)
    places = _flat_order(sort_keys(values, descending), rows) - offsets.index_select(0, rows)
    if target is not None:
        kept = spans(offsets[:-1], trusted(target, out.shape[0]), out.shape[0])
        places = places[within(kept, total)]
    out.copy_(places)


def search(
    out: Tensor, values: Tensor, offsets: Tensor, keys: Tensor, target: Tensor | None, right: bool
) -> None:
    """A binary search for all keys at once, which finds each result's bits from the highest."""
    count, offsets = keys.shape[0], trusted(offsets, values.shape[0])
    rows = item_rows(side_offsets(1 if target is None else target, count, keys), count)
    starts, ends = offsets[rows], offsets[rows + 1]
    before, keys, found = after_zero(sort_keys(values)), sort_keys(keys), starts
    for bit in reversed(range(doublings(offsets, values.shape[0]))):
        probes = torch.minimum(found + 2**bit, ends)
        items = before.index_select(0, within(probes, before.shape[0]))
        found = torch.where(items <= keys if right else items < keys, probes, found)
    out.copy_(found - starts)
