"""Turn the raw time columns of an event log into seconds, and keys that order events."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._values import Column, is_number_or_text, to_numbers, try_cast

TIME_UNITS = {
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
    "days": "a spreadsheet's days",
    "order": "numbers that only give the order",
}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY, _YEAR_1985, _SPREADSHEET_1970 = 86_400, 5 * 10**8, 25_569
_FORMS = "a Unix time or an ISO date such as 2024-01-31T09:30:00; for others, give --time-format"
# Spellings that databases and spreadsheets write, and what makes them ISO
_NEAR_ISO = {
    r"^(\d{4})[/.](\d\d)[/.](\d\d)": r"\1-\2-\3",
    r"^(\d{4}-\d\d-\d\d)$": r"\1T00:00",
    r" (\d:)": r" 0\1",
    r"(:\d\d),(\d)": r"\1.\2",
    r" ?(UTC|GMT|z)$": "Z",
    r" ([-+]\d\d:?\d\d)$": r"\1",
}


class Times(NamedTuple):
    seconds: np.ndarray
    finer: list[np.ndarray]  # Keys that order the events of one second, the weightiest first
    form: str


def parse_times(columns: list[Column], unit: str | None, form: str | None) -> Times:
    """A later column is a time of day, a finer time, or else a number that breaks ties."""
    seconds, finer, form = _parse(columns[0], unit, form)
    for column in columns[1:]:
        if re.match(r"\d\d?:\d\d", str(column.complete()[0])):
            dated = pc.binary_join_element_wise("1970-01-01", column.values.cast(pa.string()), " ")
            clock = _from_timestamps(_from_iso(column, dated))
            seconds, finer = seconds - seconds % _DAY + clock.seconds, clock.finer
            continue
        more = _parse(column, "order", None)
        finer = [*finer, more.seconds, *more.finer]
        for per_second in _PER_SECOND.values():
            if np.abs(more.seconds // per_second - seconds).max() < 2 * _DAY:
                seconds = more.seconds // per_second
    return Times(seconds, finer, form)


def _parse(column: Column, unit: str | None, form: str | None) -> Times:
    values = column.complete()
    if not is_number_or_text(values):
        if not re.match("date|timestamp", str(values.type)):
            raise column.error(0, f"is not a time, but of type {values.type}")
        return _from_timestamps(values.cast(pa.timestamp(getattr(values.type, "unit", "s"))))
    if form is not None:
        values = pc.strptime(values.cast(pa.string()), form, "s", error_is_null=True)
        column.reject(values.is_null(), f"does not fit the time format {form!r}")
        return _from_timestamps(values)
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy()
        rounded = np.abs(numbers) >= (2**24 if numbers.dtype == np.float32 else 2**63)
        column.reject(rounded, "is too large for its float type; store times as integers")
        return _from_numbers(column, np.floor(numbers).astype(np.int64), numbers % 1, unit)
    if (integers := to_numbers(values, np.int64)) is not None:
        return _from_numbers(column, integers, np.zeros(1), unit)
    if not re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", str(values[0])):
        times, lengths = _from_iso(column, values), pc.binary_length(values).to_numpy()
        if len(lengths) > 1 and lengths[-1] < 19 <= lengths[:-1].min():
            column.reject(lengths < 19, "is shorter than all above: is it cut off?", warn=True)
        return _from_timestamps(times)
    rounded = pc.match_substring_regex(values.cast(pa.string()), r"^\d([.,]\d{1,5})?E\+\d+$")
    column.reject(rounded, "is a time rounded by a spreadsheet; export all its digits")
    # A float64 would merge Unix times less than about 200 ns apart.
    exact = column.decimals(pa.decimal128(37, 18), "a Unix time like the rows above it")
    whole = exact.cast(pa.int64(), safe=False)
    fraction = pc.subtract(exact, whole).cast(pa.float64()).to_numpy()
    return _from_numbers(column, whole.to_numpy() - (fraction < 0), fraction % 1, unit)


def _from_timestamps(values: pa.ChunkedArray) -> Times:
    seconds, rest = np.divmod(values.cast(pa.int64()).to_numpy(), _PER_SECOND[values.type.unit])
    return Times(seconds, [rest], "UTC")


def _from_numbers(column: Column, whole: np.ndarray, part: np.ndarray, unit: str | None) -> Times:
    low, high = int(whole.min()), int(whole.max())
    typical = int(np.quantile(whole[:: len(whole) // 1000 + 1], 0.5, method="higher"))
    # Numbers that start with a year (20240131, 20240131093000) are implausible Unix times.
    if not unit and re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", str(typical)) and not part.any():
        digits = pa.chunked_array([whole * 10 ** (14 - len(str(typical)))]).cast(pa.string())
        iso = pc.replace_substring_regex(digits, "^(....)" + "(..)" * 5 + "$", r"\1-\2-\3T\4:\5:\6")
        if try_cast(iso[: min(len(iso) // 2 + 1, 100)], pa.timestamp("s")) is not None:
            return _from_timestamps(column.cast(iso, pa.timestamp("s"), "a valid date"))
    if not unit and _SPREADSHEET_1970 <= low and high < 60_000:
        cause = "may be a spreadsheet's count of days; give --time-unit days or s"
        # Whole numbers are in the same order, and as likely to be a counter.
        column.reject(whole == low, cause, warn=not part.any())
    if unit == "days":
        seconds = np.rint((whole - _SPREADSHEET_1970 + part) * _DAY).astype(np.int64)
        return Times(seconds, [part], TIME_UNITS[unit])
    typical = typical if typical > _YEAR_1985 else high  # Most may be 0, for "not known".
    unit = unit or _unit_of(typical)
    per_second, name = _PER_SECOND.get(unit, 1), TIME_UNITS[unit]
    if unit != "order" and typical > _YEAR_1985 * per_second and high > 5 * low:
        # A digit lost or gained moves a time tenfold, and leaves a gap that no counter has.
        small, large = whole < typical // 5, whole // 5 > typical
        usual = whole[~small & ~large]
        if whole[small].max(initial=0) < usual.min() // 2:
            cause = f"is no Unix time in {name} like the rest: is the line cut off?"
            column.reject(small, f"{cause} If it is meant, give --time-unit order")
        if whole[large].min(initial=high) // 2 > usual.max():
            other = TIME_UNITS[_unit_of(whole[large.argmax()])]
            size = "too large" if other == name else f"more like {other}"
            column.reject(large, f"is {size}, among {name}; use one unit")
    seconds, *rest = np.divmod(whole, per_second) if per_second > 1 else [whole]
    return Times(seconds, [*rest, part], name)


def _unit_of(time: int) -> str:
    """1e11 is the year 5138 in seconds and 1973 in milliseconds, so real times reveal a unit."""
    return next(unit for unit, n in _PER_SECOND.items() if abs(int(time)) < 10**11 * n)


def _from_iso(column: Column, values: pa.ChunkedArray) -> pa.ChunkedArray:
    for zone in (None, "UTC"):
        if (parsed := try_cast(values, pa.timestamp("ns", zone))) is not None:
            return parsed
    year_last = pc.match_substring_regex(values, r"^\d\d?[-/.]\d\d?[-/.]\d\d")
    example = "give --time-format, such as '%d/%m/%Y %H:%M'"
    column.reject(year_last, f"does not say whether day or month is first; {example}")
    for pattern, replacement in _NEAR_ISO.items():
        values = pc.replace_substring_regex(values, pattern, replacement)
    zoned = np.asarray(pc.match_substring_regex(values, r"[T ]\d\d.*(Z|[-+]\d\d(:?\d\d)?)$"))
    # With a zone on every row, a value that is no date at all gets the more useful message.
    utc = pc.if_else(zoned, values, pc.binary_join_element_wise(values, "Z", ""))
    what = "a valid ISO date" if re.match(r"\d{4}\D", values[0].as_py()) else _FORMS
    parsed = column.cast(utc, pa.timestamp("ns", "UTC"), what)
    column.reject(~zoned & zoned.any(), "has no time zone, but other rows do; give all or none one")
    return parsed
