"""An event log, and reading one from a file or a table."""

import codecs
import dataclasses
import os
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as pads
import torch

from jagged import JaggedTensor

from ._columns import Choices, LogError, find_columns
from ._text import read_text
from ._times import TIME_UNITS, parse_times
from ._values import Column, in_threads, parse_ids, parse_ratings

_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22M": "lz4"}
_FORMATS = {b"PAR1": "parquet", b"ARROW1": "ipc", b"PK\x03\x04": "archive", b"\xfd7zXZ": "archive"}
_FORMATS |= dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16")
_BLOCK = 1 << 15


@dataclasses.dataclass(frozen=True)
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
    integer_ids: tuple[str, ...] = ()  # "user" and "item", if the source has them as integers
    description: str = ""  # Which columns were taken, and the unit of time

    @property
    def lengths(self) -> np.ndarray:
        """The number of events of each user, as int64."""
        return np.bincount(self.users, minlength=len(self.user_ids)).astype(np.int64)

    def histories(self, column: np.ndarray) -> JaggedTensor:
        """`column [events, ...]`, such as `log.items`, with a row for each user. Shares memory."""
        return JaggedTensor.from_lengths(torch.as_tensor(column), torch.as_tensor(self.lengths))


def read_log(
    path: Any,
    *,
    user: str | int | None = None,
    item: str | int | None = None,
    time: str | int | Sequence[str | int] | None = None,
    rating: str | int | None = None,
    need_ratings: bool = False,
    time_unit: str | None = None,
    time_format: str | None = None,
    literal_ids: bool = False,
    delimiter: str | None = None,
    header_line: int | None = None,
    encoding: str | None = None,
) -> Log:
    """Read a log of one event a row, or raise `LogError` with the file, the line and the cause.

    Args:
        path: A file of delimited text, JSON Lines, Parquet or Arrow, a folder of Parquet files, a
            pandas or polars frame, or an Arrow table. A file's content decides, not its name.
        user, item, time, rating: Column names, or positions from 0. Usual names are found without
            them. `time` may list several, such as a date and a time of day.
        need_ratings: Without it or `rating`, broken ratings give a warning and `ratings=None`.
        time_unit: For numbers: "s", "ms", "us", "ns", a spreadsheet's "days", or "order" if they
            are no times. By default their size tells.
        time_format: A `strptime` format, for dates that are not ISO. No time zone means UTC.
        literal_ids: Take ids as they are spelled, even "NULL" among numbers, or "007" beside "7".
        delimiter, header_line, encoding: For text, in place of the guesses. Lines count from 1,
            and 0 means no header.

    >>> import pyarrow as pa
    >>> from jagged.recommend import read_log
    >>> log = read_log(pa.table({"user": [7, 3, 7], "item": ["b", "a", "a"], "time": [9, 5, 2]}))
    >>> log.item_ids[log.items].tolist(), log.lengths.tolist()
    (['a', 'b', 'a'], [2, 1])
    """
    if time_unit not in (None, *TIME_UNITS):
        raise ValueError(f"time_unit must be one of {', '.join(TIME_UNITS)}, got {time_unit!r}")
    given: dict[str, Any] = {"user": user, "item": item, "time": time, "rating": rating}
    choices = {role: list(c) if np.ndim(c) else [c] for role, c in given.items()}
    need_ratings = need_ratings or rating is not None
    choices["rating"] = choices["rating"] if need_ratings else []
    is_file = isinstance(path, str | os.PathLike)
    try:
        if is_file:
            columns = _read_file(Path(path).expanduser(), choices, encoding, delimiter, header_line)
        else:
            columns = _read_frame(path, choices)
        return _build(columns, need_ratings, literal_ids, time_unit, time_format)
    except (LogError, OSError, UnicodeError, pa.ArrowException) as error:
        cause = error if isinstance(error, LogError) else f"cannot be read: {error}"
        raise LogError(f"{path if is_file else 'the log'}: {cause}") from None


def _read_file(path: Path, choices: Choices, encoding: str | None, *layout: Any) -> list[Column]:
    if not path.exists():
        raise LogError("there is no such file")
    if path.is_dir():
        if not any(path.rglob("*.parquet")):
            raise LogError("this is a folder without Parquet files; name a file in it")
        return _read_frame(pads.dataset(path, partitioning="hive"), choices)
    source = str(path) if path.is_file() else pa.py_buffer(path.read_bytes())  # A pipe
    stream = partial(pa.input_stream, source, _kind(pa.input_stream(source, None), _CODECS))
    if (kind := _kind(stream(), _FORMATS)) in ("parquet", "ipc"):
        return _read_frame(pads.dataset(path, format=kind, partitioning="hive"), choices)
    if kind == "archive":
        raise LogError("this is a zip archive, an xz file or a workbook; unpack it or save as CSV")

    def text(encoding: str) -> pa.NativeFile:
        return pa.transcoding_input_stream(stream(), encoding, "utf8")

    try:
        return read_text(partial(text, encoding or kind or "utf8"), choices, *layout)
    except UnicodeDecodeError:
        if encoding or kind:
            raise
    warnings.warn("not UTF-8, so read as Latin-1; for another, give --encoding", stacklevel=3)
    # Latin-1 keeps distinct ids distinct whichever code page the file is really in.
    return read_text(partial(text, "latin-1"), choices, *layout)


def _kind(stream: pa.NativeFile, kinds: dict[bytes, str]) -> str | None:
    start = stream.read(8)
    return next((kind for magic, kind in kinds.items() if start.startswith(magic)), None)


def _read_frame(frame: Any, choices: Choices) -> list[Column]:
    # One column at a time, since one that is unused may be large, or of no type that Arrow has.
    if isinstance(frame, pads.Dataset):
        names, get = frame.schema.names, lambda i: frame.to_table([names[i]])[0]
    elif hasattr(frame, "iloc") and frame.ndim == 2:
        names, get = list(map(str, frame.columns)), lambda i: pa.table({"": frame.iloc[:, i]})[0]
    elif hasattr(frame, "schema") and hasattr(frame, "__len__"):
        table = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
        names, get = table.column_names, table.column
    else:
        kinds = "a path, a pandas or polars frame or an Arrow table"
        raise TypeError(f"a log must be {kinds}, got {type(frame).__name__}")
    roles = find_columns(names, choices)
    return [Column(roles[i], names[i], get(i), lambda row: f"row {row + 1}", True) for i in roles]


def _build(
    columns: list[Column], need_ratings: bool, literal_ids: bool, unit: str | None, form: str | None
) -> Log:
    if not len(columns[0].values):
        raise LogError("it holds no events")
    taken = [f"{column.role} {column.name!r}" for column in columns if column.role != "rating"]
    # Popping frees each column's text as soon as it is parsed.
    try:
        ratings = parse_ratings(columns.pop()) if columns[-1].role == "rating" else None
    except LogError as error:
        if need_ratings:
            raise
        ratings = None
        warnings.warn(f"{error}; going on without ratings", stacklevel=3)
    parsed = in_threads(parse_ids, [columns.pop(0), columns.pop(0)], [literal_ids] * 2)
    (users, user_ids), (items, item_ids) = parsed
    pa.default_memory_pool().release_unused()
    seconds, finer, form = parse_times([columns.pop(0) for _ in taken[2:]], unit, form)
    pa.default_memory_pool().release_unused()
    span = np.array([seconds.min(), seconds.max()], "datetime64[s]").astype("datetime64[D]")
    description = f"{', '.join(taken)} in {form}" + f", {span[0]} to {span[1]}" * (unit != "order")
    keys = [users, seconds, *(key for key in finer if key.any())]
    _sort_in_place(keys, [items] if ratings is None else [items, ratings])
    ids = {"user": user_ids, "item": item_ids}
    integers = tuple(role for role in ids if ids[role].type == pa.int64())
    user_ids, item_ids = (x.cast(pa.string()).to_numpy(zero_copy_only=False) for x in ids.values())
    users, items = users.astype(np.int64), items.astype(np.int64)
    return Log(users, items, seconds, ratings, user_ids, item_ids, integers, description)


def _sort_in_place(keys: list[np.ndarray], others: list[np.ndarray]) -> None:
    """Group the events by `keys[0]`, then sort a few groups at a time, within the CPU's cache."""

    def sort(start: int, stop: int, count: int | None = None) -> None:
        order = _stable_order([key[start:stop] for key in keys[:count]])
        for column in keys + others if (order[1:] < order[:-1]).any() else ():
            column[start:stop] = column[start:stop].take(order)

    users = keys[0]
    if (users[1:] < users[:-1]).any():
        sort(0, len(users), 1)
    cuts = np.unique([*np.searchsorted(users, users[::_BLOCK]), len(users)])
    in_threads(sort, cuts[:-1], cuts[1:])


def _stable_order(keys: list[np.ndarray]) -> np.ndarray:
    """NumPy sorts values ten times faster than places, so keys and place become one integer."""
    packed, bits = np.arange(len(keys[0])), len(keys[0]).bit_length()
    mask = (1 << bits) - 1
    for key in reversed(keys):
        more = (int(key.max()) - int(key.min())).bit_length()
        if key.dtype.kind != "i" or bits + more > 63:
            order = _stable_order(keys[1:]) if keys[1:] else np.argsort(key, kind="stable")
            return order.take(_stable_order([keys[0].take(order)])) if keys[1:] else order
        packed |= np.subtract(key, key.min(), dtype=np.int64) << bits
        bits += more
    packed.sort()
    return np.bitwise_and(packed, mask, out=packed)
