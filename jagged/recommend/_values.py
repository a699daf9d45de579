"""The raw values of an event log's column, and turning them into ids and ratings."""

import contextlib
import dataclasses
import re
import warnings
from bisect import bisect
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._columns import LogError

MISSING = r"^(|NA|N/A|n/a|#N/A|<NA>|NaN|nan|NaT|NULL|null|None|\\N)$"


def in_threads(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """Arrow and NumPy let go of the interpreter while they work."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, *arguments))


def try_cast(values: pa.ChunkedArray, to: pa.DataType) -> pa.ChunkedArray | None:
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        values[:100].cast(to)  # A failing cast is slow, and the first rows usually settle it.
        return values.cast(to)
    return None


def to_numbers(values: pa.ChunkedArray, dtype: type) -> np.ndarray | None:
    """The quick way for a regular column: None unless every value is a plain number."""
    to = pa.from_numpy_dtype(dtype)
    if is_number_or_text(values) and try_cast(values[:100], to) is not None:
        numbers: np.ndarray = np.empty(len(values), dtype)
        parts = np.split(numbers, np.cumsum(list(map(len, values.chunks))))
        with contextlib.suppress(pa.ArrowInvalid):
            in_threads(lambda out, x: np.copyto(out, x.cast(to).to_numpy()), parts, values.chunks)
            return numbers
    return None


def is_number_or_text(values: pa.ChunkedArray) -> bool:
    return bool(re.match("string|u?int|halffloat|float|double|decimal", str(values.type)))


def tidy(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Plain values for a dictionary's, and trimmed strings for any text; an empty one is null."""

    def plain(chunk: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(chunk.type):
            return plain(chunk.dictionary).take(chunk.indices)
        if str(chunk.type) not in ("string", "large_string", "string_view"):
            return chunk
        chunk = chunk.cast(pa.string())
        # Most large logs have no space, non-ASCII byte or empty value, and need no copy.
        if np.frombuffer(chunk.buffers()[2] or b"", np.int8).min(initial=127) <= ord(" "):
            chunk = pc.utf8_trim_whitespace(pc.utf8_ltrim(chunk, "\ufeff"))
        filled = pc.binary_length(chunk).cast(pa.bool_())
        return pc.if_else(filled, chunk, None) if filled.false_count else chunk

    return pa.chunked_array(in_threads(plain, values.chunks)) if len(values) else values


@dataclasses.dataclass
class Column:
    role: str
    name: str
    values: pa.ChunkedArray
    # Row index -> "line 12". A function, since only a failing read should pay to count lines.
    locate: Callable[[int], str]
    typed: bool = False  # The source has types, so that a "7" in it was meant as a string.

    def __post_init__(self) -> None:
        self.values = tidy(self.values)

    def error(self, row: int, cause: str) -> LogError:
        shown = "the value" if (value := self.values[row].as_py()) is None else repr(value)
        return LogError(f"column {self.name!r}, {self.locate(row)}: {shown} {cause}")

    def reject(self, bad: pa.ChunkedArray | np.ndarray, cause: str, *, warn: bool = False) -> None:
        """Raise, or warn, for the first row where `bad` holds, if there is one."""
        if (mask := np.asarray(bad)).any():
            if not warn:
                raise self.error(int(mask.argmax()), cause)
            warnings.warn(str(self.error(int(mask.argmax()), cause)), stacklevel=2)

    def complete(self) -> pa.ChunkedArray:
        """The values, none of which may be missing."""
        self.reject(self.values.is_null(nan_is_null=True), "is missing")
        return self.values

    def cast(self, values: pa.ChunkedArray, to: pa.DataType, what: str) -> pa.ChunkedArray:
        """Cast `values`, made from this column's, or name the first row that is not `what`."""
        if (result := try_cast(values, to)) is not None:
            return result
        # Arrow does not say which row failed.
        row = bisect(range(len(values)), False, key=lambda n: try_cast(values[: n + 1], to) is None)
        raise self.error(row, f"is not {what}")

    def decimals(self, to: pa.DataType, what: str) -> pa.ChunkedArray:
        """Accepts 4,5 for 4.5, except where the comma may separate thousands."""
        if (plain := try_cast(self.values, to)) is not None:
            return plain
        text = self.cast(self.values, pa.string(), what)
        grouped = pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2},\d{3}$")
        self.reject(grouped, "is ambiguous: the comma may mark decimals or thousands; use a point")
        return self.cast(pc.replace_substring(text, ",", "."), to, what)


def parse_ratings(column: Column) -> np.ndarray:
    if (ratings := to_numbers(column.complete(), np.float32)) is None:
        ratings = column.decimals(pa.float32(), "a number").to_numpy().copy()
    column.reject(~np.isfinite(ratings), "is not a finite number")
    return ratings


def parse_ids(column: Column, literal: bool) -> tuple[np.ndarray, pa.Array]:
    """Each event's code, by first appearance, and each code's id: an int64, or else a string."""
    values, text = column.complete(), column.values.type == pa.string()
    if pa.types.is_nested(values.type):
        raise column.error(0, "is several values, which are not ids; use one row per event")
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        rounded = np.abs(numbers) >= 2 ** (np.finfo(numbers.dtype).nmant + 1)
        column.reject(rounded, "is too large for a float to hold exactly; store ids as integers")
        values = column.cast(values, pa.int64(), "an id")
    # Integers are numbered several times faster than text, but "007" must stay as it is.
    if (integers := to_numbers(values, np.int64)) is not None:
        odd = values.filter(pc.less(values, "1")) if text else values[:0]
        if odd.equals(odd.cast(pa.int64()).cast(odd.type)):
            codes, ids = _encode_integers(integers)
            return codes, ids.cast(pa.string()) if text and column.typed else ids
    codes, ids = _encode(values)
    if not text:
        ids = pa.array([v.hex() if isinstance(v, bytes) else str(v) for v in ids.to_pylist()])
    elif not literal:
        if pc.all(pc.match_substring_regex(ids, r"^\d+[.,]0$")).as_py():  # Once held as floats
            whole = pc.utf8_slice_codeunits(values, 0, -2)
            return parse_ids(dataclasses.replace(column, values=whole), literal)
        _check_spellings(column, codes, ids)
    return codes, ids


def _encode(values: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    encoded = pc.dictionary_encode(values).combine_chunks()
    return encoded.indices.to_numpy().copy(), encoded.dictionary


def _encode_integers(numbers: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    count, high = len(numbers), int(numbers.max())
    if numbers.min() < 0 or not high < count < 2**31:
        return _encode(pa.chunked_array([numbers]))
    # Small numbers index a table, which is twice as fast as hashing them.
    table = np.full(high + 1, count, np.int32)
    np.minimum.at(table, numbers, np.arange(count, dtype=np.int32))
    distinct = numbers[np.sort(table[table < count])]
    table[distinct] = np.arange(len(distinct))
    return table.take(numbers), pa.array(distinct)


def _check_spellings(column: Column, codes: np.ndarray, ids: pa.StringArray) -> None:
    def reject(bad: np.ndarray, cause: str, warn: bool = False) -> None:
        if bad.any():
            column.reject(bad[codes], f"{cause}, or pass --literal-ids if it is meant", warn=warn)

    patterns = MISSING, r"^\d+([.,]0+)?$", r"^\d([.,]\d+)?[eE]\+\d+$"
    missing, numbers, rounded = (np.asarray(pc.match_substring_regex(ids, p)) for p in patterns)
    if (missing | numbers).all() and numbers.any():
        reject(missing, "marks a missing value; remove such events")
    reject(missing, "was read as an id, but may mark a missing one; remove such events", warn=True)
    reject(rounded, "is rounded by a spreadsheet; export ids as text")
    if numbers.all():
        plain = pc.replace_substring_regex(ids, r"^0*(\d+?)([.,]0+)?$", r"\1")
        firsts = pc.index_in(plain, plain).to_numpy()
        again = firsts != np.arange(len(ids))
        other = ids[firsts[again.argmax()]].as_py()
        reject(again, f"may or may not be the same id as {other!r}; spell each id one way")
