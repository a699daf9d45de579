"""Train the HSTU paper's next-item model on a user, item, time log, trace it, and evaluate it.

Each user's last event is held out for the test. The hyperparameters are the paper's for MovieLens.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

import jagged
import logs
from jagged import JaggedTensor
from jagged.modules import NextItemModel
from training import make_parser, windows

BATCH_SIZE = 128
TOP = 10


class Requests:
    """For each of the log's events at `positions`: the history before it, its time and its item."""

    def __init__(self, log: logs.Log, positions: np.ndarray, max_len: int, device: torch.device):
        firsts = np.searchsorted(log.users, log.users[positions])
        starts = np.maximum(firsts, positions - max_len)
        events = np.stack([log.items, log.times], axis=1)
        self.lengths = torch.from_numpy(positions - starts)
        self.histories = windows(events, starts, positions).to(device)
        self.targets = torch.from_numpy(events[positions]).to(device)

    def batches(self, shuffle: bool) -> Iterator[tuple[JaggedTensor, JaggedTensor, Tensor, Tensor]]:
        """Yield items, timestamps, request times and target items."""
        order = (torch.randperm if shuffle else torch.arange)(len(self.lengths))
        on_device = order.to(self.targets.device).split(BATCH_SIZE)
        for rows, lengths in zip(on_device, self.lengths[order].split(BATCH_SIZE), strict=True):
            # The host knows the total, so the step never waits for the GPU.
            history = self.histories.select(rows, total=int(lengths.sum()))
            items, times = history.values.t().contiguous()
            targets, request_times = self.targets[rows].t().contiguous()
            yield history.with_values(items), history.with_values(times), request_times, targets


def train(model: NextItemModel, requests: Requests, epochs: int) -> None:
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-3, betas=(0.9, 0.98), weight_decay=0, fused=True
    )
    model.train()
    for _ in (progress := trange(epochs, desc="Training", unit="epoch")):
        losses = []
        for batch in requests.batches(shuffle=True):
            optimizer.zero_grad()
            loss = model.loss(*batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        progress.set_postfix(loss=f"{torch.stack(losses).mean():.4f}", refresh=False)
    model.eval()


def flat(items: JaggedTensor, times: JaggedTensor, request_times: Tensor) -> tuple[Tensor, ...]:
    """The traced graph's arguments."""
    return items.values, items.offsets, times.values, times.offsets, request_times


@torch.no_grad()
def recommend(score: Callable[..., Tensor], requests: Requests, seen: JaggedTensor) -> Tensor:
    """Each request's best items, less those in its row of `seen`; -1 where none is left."""
    best, first = [], 0
    for items, times, request_times, _ in requests.batches(shuffle=False):
        scores = score(items, times, request_times)
        known = seen.select(torch.arange(first, first + len(items))).to(scores.device)
        scores[torch.repeat_interleave(known.lengths), known.values] = -torch.inf
        top = scores.topk(min(TOP, scores.shape[1]))
        best.append(top.indices.masked_fill(top.values == -torch.inf, -1).cpu())
        first += len(items)
    return torch.cat(best)


def metrics(best: Tensor, targets: Tensor) -> tuple[float, float]:
    """The hit rate and the NDCG of ranked lists with one relevant item each."""
    hits = (best == targets[:, None]).double()
    gains = hits / torch.arange(2, best.shape[1] + 2).log2()
    return hits.sum(1).mean().item(), gains.sum(1).mean().item()


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "(default: the paper's 101, or 30 on the synthetic log)")
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="write the trained model's traced graph here"
    )
    args = parser.parse_args(argv)
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        parser.error(f"argument --save: must be a file in a folder that exists, got {args.save}")
    log = logs.load(args, args.seed)
    lengths, num_items = log.lengths, len(log.item_ids)
    if lengths.max() < 3:
        raise SystemExit(
            f"error: some user must have 3 events or more, got {lengths.max()} at most"
        )
    print(f"{len(log.items):,} events, {len(lengths):,} users, {num_items:,} items; {args.device}")
    if lengths.min() < 2:
        print(f"Left out {(lengths < 2).sum():,} users who have a single event.")

    torch.manual_seed(args.seed)
    model = NextItemModel(num_items).to(args.device)
    lasts = lengths.cumsum() - 1
    epochs = args.epochs if args.epochs is not None else 101 if args.data else 30
    train(model, Requests(log, lasts[lengths >= 3] - 1, model.max_len, args.device), epochs)

    users = np.flatnonzero(lengths >= 2)
    tests = Requests(log, lasts[users], model.max_len, args.device)
    graph = jagged.trace(model)
    request = next(tests.batches(shuffle=False))[:3]
    with torch.no_grad():
        torch.testing.assert_close(graph(*flat(*request)), model(*request))
    print(f"The traced graph, of {len(graph.graph.nodes)} nodes, scores as the eager model does.")

    seen = windows(log.items, (lasts + 1 - lengths)[users], lasts[users])
    targets = torch.from_numpy(log.items[lasts[users]])
    best = recommend(lambda *request: graph(*flat(*request)), tests, seen)
    for user, row, target in zip(users[:3], best.numpy(), targets.numpy(), strict=False):
        names = ", ".join(log.item_ids[row[row >= 0][:5]]) or "nothing new"
        print(f"User {log.user_ids[user]}: recommended {names}; chose {log.item_ids[target]}")
    if args.save:
        torch.save(jagged.trace(model.cpu()), args.save)
        print(f"Saved the traced graph to {args.save}")

    counts = seen.values.bincount(minlength=num_items).float().to(args.device)
    popular = recommend(lambda items, *_: counts.repeat(len(items), 1), tests, seen)
    print("Most popular items: hit rate {:.4f}, NDCG {:.4f}".format(*metrics(popular, targets)))
    print("HR@10 {:.4f} NDCG@10 {:.4f}".format(*metrics(best, targets)))


if __name__ == "__main__":
    main()
