"""A next-item model together with the log's ids and histories."""

import dataclasses
import numbers
import os
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import jagged
from jagged import JaggedTensor
from jagged.modules import NextItemModel

from ._events import Events, as_names, find
from ._files import FilePath, check_destination, read_model, write_model
from ._log import Log, read_log
from ._ranking import ITEM, TIME, best_items, gains, popular_items
from ._settings import SHAPES, Settings
from ._training import Trainer, Weights, rank_and_size

Device = str | torch.device | None


def choose_device(device: Device) -> torch.device:
    name = str(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device must be cpu, cuda or cuda:N, got {name}")
    if kind == "cuda" and int(index or 0) >= (found := torch.cuda.device_count()):
        raise ValueError(f"device must be one of the {found} GPUs that torch sees, got {name}")
    return torch.device(name)


@dataclasses.dataclass
class _Fitted:
    events: Events
    shapes: dict[str, Any]
    weights: Weights  # Those that recommend
    training: dict[str, Any]
    model: NextItemModel | None = None


@dataclasses.dataclass(kw_only=True, eq=False)
class Recommender(Settings):
    """Learn from a log what each user takes next, and recommend it in the log's own ids.

    A `log` is whatever `read_log` takes, or its result. Recommendations are an Arrow table of
    `user`, `item`, `rank` (from 1) and `score`, a cosine; call `to_pandas()` for a frame.

    Args:
        epochs, patience: Training stops after `epochs`, or `patience` without a better score.
        allow_repeats: Also recommend, and validate on, items that a user has already seen.
        dim, num_layers, num_heads, max_len, dropout, temperature: As in `NextItemModel`.
        batch_events: About how many events a step takes, over all processes.
        device: By default the GPU, if there is one.
        verbose: Print each epoch's scores.

    >>> import pyarrow as pa
    >>> from jagged.recommend import Recommender
    >>> log = pa.table({"user": [1] * 4 + [2] * 3, "item": list("abcdabc"), "time": range(7)})
    >>> recommender = Recommender(epochs=1, dim=8, num_layers=1, verbose=False).fit(log)
    >>> recommender.recommend([2])["item"].to_pylist()
    ['d']
    """

    device: Device = None
    verbose: bool = True

    def __post_init__(self) -> None:
        self._check()
        choose_device(self.device)
        self._state: _Fitted | None = None

    @property
    def _fitted(self) -> _Fitted:
        if self._state is None:
            raise RuntimeError("this Recommender has not been trained: call fit or load")
        return self._state

    @property
    def model(self) -> NextItemModel:
        """The trained model, on the device. Its item n is `item_ids[n]`."""
        fitted = self._fitted
        if fitted.model is None:
            settings = dataclasses.replace(self, **fitted.shapes)
            with torch.random.fork_rng([]):
                model = settings._make_model(len(fitted.events.item_ids))
            model.load_state_dict(fitted.weights, assign=True)
            fitted.model = model.eval()
        return fitted.model.to(choose_device(self.device))

    @property
    def user_ids(self) -> pa.Array:
        """Every user of the log."""
        return self._fitted.events.in_own_type("user", self._fitted.events.user_ids)

    @property
    def item_ids(self) -> pa.Array:
        """The catalogue."""
        return self._fitted.events.in_own_type("item", self._fitted.events.item_ids)

    def fit(self, log: Any, *, resume: bool = False, checkpoint: FilePath | None = None) -> Self:
        """Train, validating on each user's last event but one. Their last is left for `evaluate`.

        In a `torch.distributed` group every rank calls it with the same log, and shares the work.

        Args:
            resume: Go on from this Recommender's last epoch. On another log, start from its best
                weights, and add the new users and items.
            checkpoint: Save here every few epochs, and at the end.
        """
        self._check()
        if checkpoint is not None:
            check_destination(Path(checkpoint))
        earlier, shapes = self._fitted if resume else None, {n: getattr(self, n) for n in SHAPES}
        if earlier and shapes != earlier.shapes:
            raise ValueError(f"resuming must keep the model's {earlier.shapes}, got {shapes}")
        events = Events.from_log(_as_log(log), earlier.events if earlier else None)
        if (longest := int(events.histories.lengths.max())) < 3:
            raise ValueError(f"some user must have 3 events or more, got {longest} at most")
        device, leads = choose_device(self.device), rank_and_size()[0] == 0
        verbose = self.verbose and leads

        def say(text: str) -> None:
            if verbose:
                print(text, flush=True)

        def keep(weights: Weights, training: dict[str, Any]) -> None:
            self._state = _Fitted(events, shapes, weights, training)
            if checkpoint is not None and leads:
                self.save(checkpoint)

        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            trainer = Trainer(self, events, device, verbose)
            if earlier:
                same = jagged.equal(events.histories, earlier.events.histories)
                trainer.restore(earlier.training, same)
                say(f"Resuming after epoch {trainer.epoch}" if same else _growth(earlier, events))
            due = 0.0
            while not trainer.done:
                outcome = trainer.next_epoch()
                if (start := time.monotonic()) >= due:
                    keep(trainer.best, trainer.state())
                    due = start + 10 * (time.monotonic() - start)  # A tenth of the time at most
                    outcome += "; saved" * (checkpoint is not None)
                say(outcome)
            say(f"Keeping epoch {trainer.best_epoch}, and learning the validation events too")
            training = trainer.state()
            keep(trainer.finish(), training)
        return self

    def recommend(
        self, users: Iterable[Any] | None = None, k: int = 10, *, now: int | None = None
    ) -> pa.Table:
        """The `k` best items for each of `users`, or for all, after their whole history in the log.

        `now` is the request's Unix time; by default a usual gap after each user's last event. An
        unknown user gets the most popular items, scored by their share of events, and a warning.
        """
        events = self._fitted.events
        names = events.user_ids if users is None else as_names(_listed("users", users))
        rows = find(names, events.user_ids)
        if unknown := names.filter((rows < 0).numpy()).to_pylist():
            warnings.warn(
                f"unknown users get the most popular items: {_some(unknown)}", stacklevel=2
            )
        histories = events.histories[rows.clamp(min=0)]
        histories = histories.head(histories.lengths * (rows >= 0))
        return self._table(events.in_own_type("user", names), histories, k, now)

    def recommend_for(self, histories: Any, k: int = 10, *, now: int | None = None) -> pa.Table:
        """As `recommend`, for histories that the log did not hold.

        `histories` is a list of lists of item ids, oldest first, whose places become the users; a
        dict of such lists by user; or a log, which also tells the model when things happened.
        Unknown items are left out with a warning. An empty history gets the most popular items.
        """
        events = self._fitted.events
        if isinstance(histories, list | tuple | np.ndarray | Mapping):
            users = list(histories if isinstance(histories, Mapping) else range(len(histories)))
            lists = [as_names(_listed("each history", histories[user])) for user in users]
            names = pa.concat_arrays([as_names([]), *lists])
            lengths = torch.tensor([len(ids) for ids in lists], dtype=torch.int64)
            items = JaggedTensor.from_lengths(find(names, events.item_ids), lengths)
            times = int(now or 0) - (items.positions(from_end=True) + 1) * events.usual_gap
            rows = items.with_values(torch.stack([items.values, times.values], 1))
            owners = pa.array(users) if len(set(map(type, users))) == 1 else as_names(users)
            unknown = names.filter((items.values < 0).numpy()).unique()
        else:
            given = Events.from_log(_as_log(histories), events)
            rows, owners = given.histories, given.in_own_type("user", given.user_ids)
            unknown = given.item_ids[len(events.item_ids) :]
        if len(unknown):
            warnings.warn(f"unknown items are left out: {_some(unknown.to_pylist())}", stacklevel=2)
        return self._table(owners, self._known(rows), k, now)

    def evaluate(self, log: Any, k: int = 10) -> dict[str, float]:
        """Rank each user's last event as `recommend_for` would, given their earlier ones.

        Returns "HR@k" and "NDCG@k", "popular HR@k" and "popular NDCG@k" for the items that are
        most frequent among the earlier events, and the number of "users", those with two events
        or more. An unknown item is a miss, and so is a repeat unless `allow_repeats`.
        """
        _check_k(k)
        known = self._fitted.events
        events = Events.from_log(_as_log(log), known)
        tested = events.histories.lengths >= 2
        if not tested.any():
            raise ValueError("some user must have 2 events or more, got 1 at most")
        rows = events.histories[tested]
        before, (targets, times) = rows[:, :-1], rows.last().t()
        owners = find(events.user_ids, known.user_ids)[tested]
        shorter = (owners >= 0) & (times < known.histories.last()[owners, TIME])
        if shorter.any():
            warnings.warn(
                f"{int(shorter.sum()):,} users' test events are older than their last in the "
                "training log, so the model may have learned them",
                stacklevel=2,
            )
        counts = before.values[:, ITEM].bincount(minlength=len(events.item_ids))
        top = min(k, len(events.item_ids))
        lists = {
            "": self._rank(self._known(before), None, top)[1],
            "popular ": popular_items(counts, before[..., ITEM], top, self.allow_repeats)[1],
        }
        scores = {
            f"{source}{name}@{k}": gain.mean().item()
            for source, codes in lists.items()
            for name, gain in zip(("HR", "NDCG"), gains(codes, targets), strict=True)
        }
        return {**scores, "users": len(rows)}

    def save(self, path: FilePath) -> None:
        """Write the weights, ids, histories and optimizer. An earlier file is whole until then."""
        self._check()
        fitted = self._fitted
        content = {"settings": self._values() | fitted.shapes, "events": fitted.events.pack()}
        write_model({**content, "weights": fitted.weights, "training": fitted.training}, path)

    @classmethod
    def load(cls, path: FilePath, device: Device = None) -> Self:
        """Read what `save` wrote, without running code from it, or raise ValueError."""
        saved = read_model(path)
        recommender = cls(**saved["settings"], device=device)
        shapes = {name: saved["settings"][name] for name in SHAPES}
        events = Events.unpack(saved["events"])
        recommender._state = _Fitted(events, shapes, saved["weights"], saved["training"])
        return recommender

    def _known(self, histories: JaggedTensor) -> JaggedTensor:
        items = histories[..., ITEM]
        return histories.filter((items >= 0) & (items < len(self._fitted.events.item_ids)))

    def _rank(self, histories: JaggedTensor, now: int | None, k: int) -> tuple[Tensor, Tensor]:
        asked = self._fitted.events.soon_after(histories)
        asked = asked if now is None else torch.full_like(asked, int(now))
        scores, codes = best_items(self.model, histories, asked, k, self.allow_repeats)
        if (empty := histories.lengths == 0).any():
            nothing = histories[:1].head(0)[..., ITEM]
            scores[empty], codes[empty] = popular_items(
                self._fitted.events.counts, nothing, k, True
            )
        return scores, codes

    def _table(self, users: pa.Array, histories: JaggedTensor, k: int, now: int | None) -> pa.Table:
        _check_k(k)
        if now is not None and not isinstance(now, numbers.Real):
            raise TypeError(f"now must be a Unix time in seconds, got {now!r}")
        events = self._fitted.events
        scores, codes = self._rank(histories, now, min(k, len(events.item_ids)))
        rows, places = (codes >= 0).nonzero().t().numpy()
        items = events.in_own_type("item", events.item_ids.take(codes.numpy()[rows, places]))
        found = [users.take(rows), items, places + 1, scores.numpy()[rows, places]]
        return pa.table(found, names=["user", "item", "rank", "score"])


def _as_log(log: Any) -> Log:
    return log if isinstance(log, Log) else read_log(log)


def _check_k(k: int) -> None:
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ValueError(f"k must be a positive int, got {k!r}")


def _listed(name: str, ids: Any) -> Iterable[Any]:
    if isinstance(ids, str | bytes | os.PathLike) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} must be a list of ids, got {ids!r}")
    return ids


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)


def _growth(earlier: _Fitted, events: Events) -> str:
    old = earlier.events
    rows = find(old.user_ids, events.user_ids)
    if lost := int((events.histories.lengths[rows] * (rows >= 0) < old.histories.lengths).sum()):
        warnings.warn(
            f"{lost:,} users have fewer events in this log than in the last; "
            "histories come from this log alone, so give the whole log, not only its new part",
            stacklevel=3,
        )
    users = len(events.user_ids) - int((rows >= 0).sum())
    items = len(events.item_ids) - len(old.item_ids)
    return f"Resuming on another log, with {users:,} new users and {items:,} new items"
