"""Turn the raw columns of an event log into id codes, times and ratings."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from log_columns import Column

_MISSING = r"^(|NA|N/A|n/a|#N/A|<NA>|NaN|nan|NaT|NULL|null|None|\\N)$"
_NUMBER = r"^[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?$"
_GROUPED = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_ZONE = r"[T ]\d\d.*(Z|[-+]\d\d(:?\d\d)?)$"
_TIME_FORMS = "a Unix time or an ISO date such as 2024-01-31 or 2024-01-31T09:30:00"
# 1e11 is the year 5138 in seconds and 1973 in milliseconds, so real times reveal their unit.
_UNIT_LIMITS = (10**11, 10**14, 10**17)
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")

# Whole seconds, and a key that orders events within a second if the file is that precise.
Times = tuple[np.ndarray, np.ndarray | None]


def _reject(column: Column, bad: pa.ChunkedArray | np.ndarray, cause: str) -> None:
    """Raise for the first row where `bad` holds, if there is one."""
    mask = np.asarray(bad)
    if mask.any():
        row = int(mask.argmax())
        raise column.error(row, f"{column.values[row].as_py()!r} {cause}")


def _require_values(column: Column) -> None:
    values = column.values
    missing = pc.equal(values, "") if _is_text(values) else None
    missing = pc.is_null(values, nan_is_null=True) if missing is None else missing.fill_null(True)
    if pc.any(missing).as_py():
        raise column.error(pc.index(missing, True).as_py(), "the value is missing")


def _is_text(values: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(values.type))


def _is_number(values: pa.ChunkedArray) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(kind(values.type) for kind in kinds)


def _try_cast(values: pa.ChunkedArray, to: pa.DataType) -> pa.ChunkedArray | None:
    try:
        # A failing cast is slow on a long column, and the first rows usually settle it.
        values[:100].cast(to)
        return values.cast(to)
    except pa.ArrowInvalid:
        return None


def _cast(column: Column, values: pa.ChunkedArray, to: pa.DataType, what: str) -> pa.ChunkedArray:
    result = _try_cast(values, to)
    if result is not None:
        return result
    # Arrow does not say which row failed.
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        if _try_cast(values[low:middle], to) is None:
            high = middle
        else:
            low = middle
    raise column.error(low, f"{column.values[low].as_py()!r} is not {what}")


def _decimal_points(column: Column) -> pa.ChunkedArray:
    """Accept 4,5 for 4.5, except where the comma may separate thousands."""
    values = column.values
    if not pc.any(pc.match_substring(values, ",")).as_py():
        return values
    grouped = pc.match_substring_regex(values, _GROUPED)
    _reject(column, grouped, "is ambiguous: the comma may mark decimals or thousands; use a point")
    return pc.replace_substring(values, ",", ".")


def parse_ids(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return int64 codes, numbered by first appearance, and each code's id as a string."""
    _require_values(column)
    values = column.values
    if pa.types.is_nested(values.type):
        raise column.error(0, f"values of type {values.type} are not ids; use one row per event")
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        rounded = np.abs(numbers) >= 2 ** (np.finfo(numbers.dtype).nmant + 1)
        _reject(column, rounded, "is too large for a float to hold exactly; store ids as integers")
        values = _cast(column, values, pa.int64(), "an id")
    encoded = pc.dictionary_encode(values).combine_chunks()
    codes = encoded.indices.to_numpy().astype(np.int64)
    ids = encoded.dictionary
    if not _is_text(ids):
        names = [v.hex() if isinstance(v, bytes) else str(v) for v in ids.to_pylist()]
        return codes, np.array(names, dtype=object)

    for pattern, cause in (
        (_MISSING, "marks a missing value"),
        (r"^\d([.,]\d+)?[eE]\+\d+$", "is an id rounded by a spreadsheet; export ids as text"),
    ):
        _reject(column, np.asarray(pc.match_substring_regex(ids, pattern))[codes], cause)
    if pc.all(pc.match_substring_regex(ids, r"^\d+([.,]0+)?$")).as_py():
        plain = pc.replace_substring_regex(ids, r"^0*(\d+?)([.,]0+)?$", r"\1")
        if len(pc.unique(plain)) < len(ids):
            seen: dict[str, int] = {}
            for code, number in enumerate(plain.to_pylist()):
                if seen.setdefault(number, code) != code:
                    other = ids[seen[number]].as_py()
                    cause = f"may or may not be the same id as {other!r}; spell each id one way"
                    _reject(column, codes == code, cause)
    return codes, ids.to_numpy(zero_copy_only=False)


def parse_ratings(column: Column) -> np.ndarray:
    """Return finite float32 ratings."""
    _require_values(column)
    values = column.values
    if _is_text(values):
        values = _cast(column, _decimal_points(column), pa.float32(), "a number")
    elif not (_is_number(values) or pa.types.is_boolean(values.type)):
        raise column.error(0, f"values of type {values.type} are not ratings")
    ratings = values.cast(pa.float32(), safe=False).to_numpy()
    _reject(column, ~np.isfinite(ratings), "is not a finite number")
    return ratings


def parse_times(column: Column) -> Times:
    """Read Unix times in any unit, ISO dates or Parquet timestamps. No time zone means UTC."""
    _require_values(column)
    values = column.values
    if pa.types.is_date(values.type):
        return _from_timestamps(values.cast(pa.timestamp("ms")))
    if pa.types.is_timestamp(values.type):
        return _from_timestamps(values)
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        rounded = np.abs(numbers) >= (2**24 if numbers.dtype == np.float32 else 2**63)
        _reject(column, rounded, "is too large for its float type; store times as integers")
        floor = np.floor(numbers)
        return _from_numbers(column, floor.astype(np.int64), numbers - floor)
    if not (_is_text(values) or _is_number(values)):
        raise column.error(0, f"values of type {values.type} are not times")
    integers = _try_cast(values, pa.int64())
    if integers is not None:
        return _from_numbers(column, integers.to_numpy(), None)
    if _is_text(values):
        if not re.match(_NUMBER, values[0].as_py()):
            return _from_dates(column)
        rounded = pc.match_substring_regex(values, r"^\d([.,]\d{1,5})?E\+\d+$")
        _reject(column, rounded, "is a time rounded by a spreadsheet; export all its digits")
        values = _decimal_points(column)
    # A float64 would merge Unix times less than about 200 ns apart.
    exact = _cast(column, values, pa.decimal128(37, 18), "a Unix time like the rows above it")
    whole = exact.cast(pa.int64(), safe=False)
    fraction = pc.subtract(exact, whole).cast(pa.float64()).to_numpy()
    return _from_numbers(column, whole.to_numpy() - (fraction < 0), fraction % 1)


def _from_timestamps(values: pa.ChunkedArray) -> Times:
    per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[values.type.unit]
    seconds, rest = np.divmod(values.cast(pa.int64()).to_numpy(), per_second)
    return seconds, rest if rest.any() else None


def _from_numbers(column: Column, whole: np.ndarray, fraction: np.ndarray | None) -> Times:
    low, high = int(whole.min()), int(whole.max())
    if fraction is not None and not fraction.any():
        fraction = None
    if 25_569 <= low and high < 60_000:
        cause = f"{low} may be a spreadsheet's count of days, not seconds; export ISO dates"
        raise column.error(int(whole.argmin()), cause)
    for scale in (1, 10**4, 10**6):
        # Numbers that start with a year (20240131, 20240131093000) are implausible Unix times.
        if fraction is None and 19_000_101 * scale <= low and high < 21_000_000 * scale:
            digits = pa.chunked_array([whole * (10**6 // scale)]).cast(pa.string())
            parts = r"(....)(..)(..)(..)(..)(..)"
            iso = pc.replace_substring_regex(digits, parts, r"\1-\2-\3 \4:\5:\6")
            if _try_cast(iso[:100], pa.timestamp("s")) is not None:
                return _from_timestamps(_cast(column, iso, pa.timestamp("s"), "a valid date"))

    unit = sum(max(high, -low) >= limit for limit in _UNIT_LIMITS)
    if unit == 0:
        return whole, fraction
    smaller = np.abs(whole) < _UNIT_LIMITS[unit - 1]
    if smaller.mean() > 0.5:
        _reject(column, ~smaller, f"looks like {_UNITS[unit]}, unlike most rows; use one unit")
    _reject(column, smaller, f"is too small to be {_UNITS[unit]} like other rows; use one unit")
    seconds, rest = np.divmod(whole, 1000**unit)
    return seconds, rest if fraction is None else rest + fraction


def _from_dates(column: Column) -> Times:
    values = column.values
    for to in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        if (parsed := _try_cast(values, to)) is not None:
            return _from_timestamps(parsed)

    year_last = pc.match_substring_regex(values, r"^\d\d?[-/.]\d\d?[-/.]\d\d")
    _reject(column, year_last, f"does not say whether day or month is first; use {_TIME_FORMS}")
    # Near-ISO spellings that databases and spreadsheets write.
    for pattern, replacement in (
        (r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3"),
        (r" (\d:)", r" 0\1"),
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r" ?(UTC|GMT|z)$", "Z"),
        (r" ([-+]\d\d:?\d\d)$", r"\1"),
    ):
        values = pc.replace_substring_regex(values, pattern, replacement)
    zoned = np.asarray(pc.match_substring_regex(values, _ZONE))
    # With a zone on every row, a value that is no date at all gets the more useful message.
    clock = pc.replace_substring_regex(values, r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00")
    utc = pc.if_else(zoned, clock, pc.binary_join_element_wise(clock, "Z", ""))
    what = _TIME_FORMS if not re.match(r"\d{4}\D", values[0].as_py()) else "a valid ISO date"
    parsed = _cast(column, utc, pa.timestamp("ns", "UTC"), what)
    if zoned.any():
        _reject(column, ~zoned, "has no time zone, but other rows do; give all or none a zone")
    return _from_timestamps(parsed)
