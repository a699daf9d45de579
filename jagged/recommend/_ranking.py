"""Each user's best items, by the model or by popularity, and the scores of such lists.

Histories are JaggedTensors of `[length, 2]`: an item's code and its time, oldest first.
"""

import torch
from torch import Tensor

from jagged import JaggedTensor, ops
from jagged.modules import NextItemModel

ITEM, TIME = 0, 1
_USERS_AT_ONCE = 1024


def autocast(device: torch.device) -> torch.autocast:
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.autocast(device.type, torch.bfloat16, enabled=fast)


def columns(histories: JaggedTensor) -> tuple[JaggedTensor, JaggedTensor]:
    """Items and times, which share their offsets."""
    items, times = histories.values.t().contiguous()
    return histories.with_values(items), histories.with_values(times)


@torch.no_grad()
def best_items(
    model: NextItemModel, histories: JaggedTensor, now: Tensor, k: int, repeats: bool
) -> tuple[Tensor, Tensor]:
    """Scores and codes `[B, k]` on the CPU, for requests at `now [B]`; -1 where none is left."""
    device, table = model.item_table.device, model.item_vectors()
    scores, codes = torch.zeros(len(now), k), torch.zeros(len(now), k, dtype=torch.int64)
    for start in range(0, len(now), _USERS_AT_ONCE):
        users = slice(start, start + _USERS_AT_ONCE)
        rows = histories[users].to(device)
        with autocast(device):
            states = model.encode(*columns(rows.tail(model.max_len)), now[users].to(device))
        seen = None if repeats else rows[..., ITEM]
        scores[users], codes[users] = ops.top_items(states.float(), table, k, exclude=seen)
    return scores, codes


def popular_items(
    counts: Tensor, seen: JaggedTensor, k: int, repeats: bool
) -> tuple[Tensor, Tensor]:
    """As `best_items`, where a score is the item's share of all events."""
    seen, order = seen.head(0) if repeats else seen, counts.argsort(descending=True, stable=True)
    codes, ranks = torch.zeros(len(seen), k, dtype=torch.int64), order.argsort()
    for start in range(0, len(seen), 16 * _USERS_AT_ONCE):
        rows = seen[start : start + 16 * _USERS_AT_ONCE]
        # A user's list lies among this many of the most popular items. Strike out those seen.
        lengths = (rows.lengths + k).clamp(max=len(order))
        free = JaggedTensor.from_lengths(torch.ones(int(lengths.sum()), dtype=torch.bool), lengths)
        users, places = rows.row_ids().values, ranks[rows.values]
        free.values[(free.offsets[users] + places)[places < lengths[users]]] = False
        best = free.positions().filter(free).head(k)
        codes[start : start + len(rows)] = best.with_values(order[best.values]).to_padded(k, -1)
    return counts[codes] / counts.sum(), codes


def gains(codes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each list's hit and NDCG, `[B]`, for one relevant item. A target of -1 is a miss."""
    hits = ((codes == targets[:, None]) & (codes >= 0)).double()
    return hits.sum(1), hits @ (1 / torch.arange(2, codes.shape[1] + 2).double().log2())
