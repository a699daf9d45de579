"""The user/item/time event log that the example scripts train on.

`read_log` takes MovieLens in its three layouts (ratings.csv, u.data, ratings.dat), other
delimited text and Parquet. `add_arguments` and `load` put it behind command-line flags.
"""

from __future__ import annotations

import argparse
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from log_columns import USUAL_NAMES, LogError
from log_formats import read_columns
from log_values import parse_ids, parse_ratings, parse_times

__all__ = ["Log", "LogError", "add_arguments", "load", "read_log", "synthetic_log"]


@dataclass(frozen=True)
class Log:
    """One entry an event, sorted by user, then by time, then by position in the file.

    Codes count from 0 in order of first appearance in the file, so they do not depend on how
    the ids are spelled.
    """

    users: np.ndarray  # int64 codes
    items: np.ndarray  # int64 codes
    times: np.ndarray  # int64 Unix seconds; the order also reflects any finer digits
    ratings: np.ndarray | None  # float32
    user_ids: np.ndarray  # code -> original id, as a str
    item_ids: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """The number of events of each user, as int64."""
        return np.bincount(self.users, minlength=len(self.user_ids)).astype(np.int64)


def read_log(
    path: str | os.PathLike[str],
    *,
    user: str | int | None = None,
    item: str | int | None = None,
    time: str | int | None = None,
    rating: str | int | None = None,
    need_ratings: bool = False,
) -> Log:
    """Read a log, or raise `LogError` with the file, the column and the cause.

    `user`, `item`, `time` and `rating` are column names, or positions counting from 0. Usual
    names are found without them. Ratings that were neither named nor needed do not stop the
    read: if they are broken, there is a warning and `Log.ratings` is None.
    """
    choices = {"user": user, "item": item, "time": time, "rating": rating}
    columns = read_columns(Path(path).expanduser(), choices, need_ratings)
    # Popping frees each column's text as soon as it is parsed.
    users, user_ids = parse_ids(columns.pop("user"))
    items, item_ids = parse_ids(columns.pop("item"))
    times, within_second = parse_times(columns.pop("time"))
    ratings = None
    if "rating" in columns:
        try:
            ratings = parse_ratings(columns.pop("rating"))
        except LogError as error:
            if need_ratings or rating is not None:
                raise
            warnings.warn(f"{error}; going on without ratings", stacklevel=2)
    order = _event_order(users, times, within_second)
    ratings = None if ratings is None else ratings[order]
    return Log(users[order], items[order], times[order], ratings, user_ids, item_ids)


def _event_order(
    users: np.ndarray, times: np.ndarray, within_second: np.ndarray | None
) -> np.ndarray:
    elapsed = times - times.min()
    span = int(elapsed.max()) + 1
    # One combined key sorts several times faster than two, most of all in a file grouped by user.
    fits = (int(users.max()) + 1) * span < 2**63
    keys = [users * span + elapsed] if fits else [times, users]
    return np.lexsort(keys if within_second is None else [within_second, *keys])


def synthetic_log(seed: int) -> Log:
    """Make a small log in which both the next item and the rating can be learned.

    Each item has three likely successors, which a popularity ranking cannot know. A rating is
    the item's quality plus the user's generosity and taste for the item's genre, plus noise.
    """
    num_users, num_items, num_genres = 300, 200, 5
    rng = np.random.default_rng(seed)
    lengths = np.clip(4 + np.ceil(rng.lognormal(2.6, 0.9, num_users)), 5, 80).astype(np.int64)
    popularity = 1 / (rng.permutation(num_items) + 10)
    popularity /= popularity.sum()
    successors = np.stack([rng.permutation(num_items) for _ in range(3)], axis=1)

    walks = rng.choice(num_items, (num_users, lengths.max()), p=popularity)
    for step in range(1, lengths.max()):
        following = successors[walks[:, step - 1], rng.choice(3, num_users, p=[0.6, 0.25, 0.15])]
        walks[:, step] = np.where(rng.random(num_users) < 0.8, following, walks[:, step])
    starts = rng.integers(1_600_000_000, 1_630_000_000, (num_users, 1))
    clocks = starts + np.cumsum(np.ceil(rng.lognormal(9, 1.5, walks.shape)), axis=1)
    kept = np.arange(lengths.max()) < lengths[:, None]
    users, items = np.nonzero(kept)[0].astype(np.int64), walks[kept]

    genre = rng.integers(num_genres, size=num_items)
    quality = rng.normal(0, 0.8, num_items)
    taste = rng.normal(0, 0.4, (num_users, 1)) + rng.normal(0, 0.6, (num_users, num_genres))
    scores = 3.3 + quality[items] + taste[users, genre[items]] + rng.normal(0, 0.3, len(items))

    # Renumber as read_log does, so that no code is unused.
    seen = items[np.sort(np.unique(items, return_index=True)[1])]
    codes = np.zeros(num_items, dtype=np.int64)
    codes[seen] = np.arange(len(seen))
    return Log(
        users=users,
        items=codes[items],
        times=clocks[kept].astype(np.int64),
        ratings=np.clip(np.rint(scores), 1, 5).astype(np.float32),
        user_ids=np.array([f"u{user}" for user in range(num_users)], dtype=object),
        item_ids=np.array([f"i{item}" for item in seen], dtype=object),
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `load` reads."""
    group = parser.add_argument_group("event log")
    group.add_argument(
        "--data",
        metavar="PATH",
        help="MovieLens ratings, another CSV file or Parquet (default: a small synthetic log)",
    )
    for role in USUAL_NAMES:
        group.add_argument(
            f"--{role}-column",
            metavar="COLUMN",
            help=f"name of the {role} column, or its position from 0 (default: a usual name)",
        )


def load(args: argparse.Namespace, seed: int, need_ratings: bool = False) -> Log:
    """Return the log that the flags ask for, or exit with a message."""
    choices = {role: getattr(args, f"{role}_column") for role in USUAL_NAMES}
    if args.data is None:
        for role, choice in choices.items():
            if choice is not None:
                raise SystemExit(f"error: --{role}-column needs --data")
        print("No --data given: using a small synthetic log.")
        return synthetic_log(seed)
    try:
        return read_log(args.data, need_ratings=need_ratings, **choices)
    except LogError as error:
        raise SystemExit(f"error: {error}") from None
