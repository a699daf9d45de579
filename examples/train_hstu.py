"""Train the HSTU paper's next-item model on a user, item, time log, trace it, and evaluate it.

Each user's last event is held out for the test. The hyperparameters are the paper's for MovieLens.
"""

import warnings
from collections.abc import Callable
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
FILLERS = 8  # Rows that pad a batch for a CUDA graph
TOP = 10


class Requests:
    """For each of the log's events at `positions`: the history before it, its time and its item.

    After these `count` requests come fillers, one of each length from 0 to `max_len`.
    """

    def __init__(self, log: logs.Log, positions: np.ndarray, max_len: int, device: torch.device):
        self.count, self.max_len, self.device = len(positions), max_len, device
        firsts = np.searchsorted(log.users, log.users[positions])
        events = np.stack([log.items, log.times], axis=1)
        real = windows(events, np.maximum(firsts, positions - max_len), positions)
        blank = np.zeros((max_len + 1, 2), np.int64)
        histories = jagged.cat([real, windows(blank, blank[:, 0], np.arange(max_len + 1))])
        self.lengths, self.histories = histories.lengths, histories.to(device)
        self.targets = torch.from_numpy(np.concatenate([events[positions], blank])).to(device)

    def plan(self, shuffle: bool, pad: bool = False) -> list[tuple[Tensor, int]]:
        """One pass in batches: the rows of each, on the device, and its number of events."""
        batches = (torch.randperm if shuffle else torch.arange)(self.count).split(BATCH_SIZE)
        rows = [self._padded(batch) if pad else batch for batch in batches]
        moved = torch.cat(rows).to(self.device).split([len(batch) for batch in rows])
        return list(zip(moved, (int(self.lengths[batch].sum()) for batch in rows), strict=True))

    def _padded(self, rows: Tensor) -> Tensor:
        """Add fillers, so that all batches have as many rows and only a few different totals."""
        missing = -int(self.lengths[rows].sum()) % (FILLERS * self.max_len)
        before = torch.arange(BATCH_SIZE + FILLERS - len(rows)) * self.max_len
        return torch.cat([rows, self.count + (missing - before).clamp(0, self.max_len)])

    def batch(self, rows: Tensor, total: int) -> tuple[JaggedTensor, JaggedTensor, Tensor, Tensor]:
        """Items, timestamps, request times and target items. Given `total`, it does not sync."""
        history = self.histories.select(rows, total=total)
        items, times = history.values.t().contiguous()
        targets, request_times = self.targets.index_select(0, rows).t().contiguous()
        return history.with_values(items), history.with_values(times), request_times, targets


Step = Callable[[Tensor, int], Tensor]


def replayed(step: Step, device: torch.device) -> Step:
    """Run `step` as one CUDA graph for each total. Launching its kernels outlasts running them."""
    graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
    # One graph runs at a time, so they can share their memory.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")

    def run(rows: Tensor, total: int) -> Tensor:
        with torch.cuda.device(device):
            if total not in graphs:
                loss = step(rows, total)  # This compiles the kernels; capturing runs nothing.
                graph, slot = torch.cuda.CUDAGraph(), rows.clone()
                with torch.cuda.graph(graph, pool, stream):
                    graphs[total] = graph, slot, step(slot, total)
                return loss
            graph, slot, loss = graphs[total]
            slot.copy_(rows)
            graph.replay()
            return loss.clone()

    return run


def train(model: NextItemModel, requests: Requests, epochs: int, graphs: bool) -> None:
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-3, (0.9, 0.98), weight_decay=0, fused=True, capturable=graphs
    )

    def step(rows: Tensor, total: int) -> Tensor:
        optimizer.zero_grad()
        loss = model.loss(*requests.batch(rows, total), weights=rows < requests.count)
        # With one device, autograd's worker thread only adds to the host's cost.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        optimizer.step()
        return loss.detach()

    run = replayed(step, requests.device) if graphs else step
    model.train()
    for _ in (progress := trange(epochs, desc="Training", unit="epoch")):
        losses = [run(rows, total) for rows, total in requests.plan(shuffle=True, pad=graphs)]
        progress.set_postfix(loss=f"{torch.stack(losses).mean():.4f}", refresh=False)
    model.eval()


def flat(items: JaggedTensor, times: JaggedTensor, request_times: Tensor) -> tuple[Tensor, ...]:
    """The traced graph's arguments."""
    return items.values, items.offsets, times.values, times.offsets, request_times


@torch.no_grad()
def recommend(score: Callable[..., Tensor], requests: Requests, seen: JaggedTensor) -> Tensor:
    """Each request's best items, less those in its row of `seen`; -1 where none is left."""
    best = []
    for rows, total in requests.plan(shuffle=False):
        scores = score(*requests.batch(rows, total)[:3])
        known = seen.select(rows.cpu()).to(scores.device)
        scores[torch.repeat_interleave(known.lengths), known.values] = -torch.inf
        top = scores.topk(min(TOP, scores.shape[1]))
        best.append(top.indices.masked_fill(top.values == -torch.inf, -1).cpu())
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
    parser.add_argument("--eager", action="store_true", help="train without CUDA graphs")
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
    requests = Requests(log, lasts[lengths >= 3] - 1, model.max_len, args.device)
    train(model, requests, epochs, graphs=args.device.type == "cuda" and not args.eager)

    users = np.flatnonzero(lengths >= 2)
    tests = Requests(log, lasts[users], model.max_len, args.device)
    graph = jagged.trace(model)
    request = tests.batch(*tests.plan(shuffle=False)[0])[:3]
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
