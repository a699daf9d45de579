"""Cut histories into training windows, and deal those out to batches and processes."""

import heapq
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jagged import JaggedTensor

from ._ranking import columns

Batch = tuple[JaggedTensor, JaggedTensor, Tensor, Tensor]  # Items, times, request times, targets

LEAST_STEPS = 8  # A small log gets smaller batches, so that an epoch still learns something.
# At about this length a row's attention costs as much as all its other work.
_ATTENTION_PARITY = 1000


def cut_windows(
    offsets: np.ndarray, held_out: int, max_len: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Windows `[start, stop)` in which each event predicts the next, up to a row's `held_out` last.

    Every such event lies in one window. A long row is cut at other places each time.
    """
    firsts, lasts = offsets[:-1], np.maximum(offsets[1:] - 1 - held_out, offsets[:-1])
    ends = lasts + np.where(lasts - firsts > max_len, rng.integers(max_len, size=len(firsts)), 0)
    counts = -((firsts - ends) // max_len)
    windows = JaggedTensor.from_lengths(torch.zeros(counts.sum()), torch.from_numpy(counts))
    rows = windows.row_ids().values.numpy()
    stops = ends[rows] - max_len * windows.positions().values.numpy()
    return np.maximum(stops - max_len, firsts[rows]), np.minimum(stops, lasts[rows])


def balance(lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Deal rows out so that the parts have about equal work: the longest first, to the idlest."""
    work, owners = lengths * (1 + lengths / _ATTENTION_PARITY), np.zeros(len(lengths), np.int64)
    loads = [(0.0, part) for part in range(parts)]
    for row in np.argsort(-work, kind="stable") if parts > 1 else ():
        load, owners[row] = loads[0]
        heapq.heapreplace(loads, (load + work[row], loads[0][1]))
    return [np.flatnonzero(owners == part) for part in range(parts)]


class Epoch:
    """This rank's batches of one pass. All ranks draw the same plan, and take as many steps."""

    def __init__(
        self,
        events: Tensor,
        windows: tuple[np.ndarray, np.ndarray],
        batch_events: int,
        rng: np.random.Generator,
        rank: int,
        ranks: int,
    ) -> None:
        starts, stops = windows
        lengths, order = stops - starts, rng.permutation(len(starts))
        steps = max(round(lengths.sum() / batch_events), LEAST_STEPS)
        cuts = np.searchsorted(lengths[order].cumsum(), lengths.sum() * np.arange(1, steps) / steps)
        batches = [batch for batch in np.split(order, cuts) if len(batch)]
        shares = [batch[balance(lengths[batch], ranks)[rank]] for batch in batches]
        self._totals = [int(lengths[share].sum()) for share in shares]

        # The windows, and the gaps between them, are rows of the log as it lies on the device.
        edges = np.zeros(len(events) + 1, bool)
        edges[[0, -1]] = edges[starts] = edges[stops] = True
        offsets = np.flatnonzero(edges)
        self._windows = JaggedTensor(events, torch.from_numpy(offsets).to(events.device))
        rows = np.searchsorted(offsets, starts)[np.concatenate([order[:0], *shares])]
        self._rows = torch.from_numpy(rows).to(events.device).split([len(s) for s in shares] or 1)

    def __len__(self) -> int:
        return len(self._totals)

    def __iter__(self) -> Iterator[Batch]:
        events, ends = self._windows.values, self._windows.offsets[1:]
        for rows, total in zip(self._rows, self._totals, strict=False):
            targets, request_times = events[ends[rows]].t().contiguous()
            yield *columns(self._windows.select(rows, total=total)), request_times, targets
