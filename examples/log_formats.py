"""Read the raw columns of an event log from delimited text or Parquet."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
import pyarrow.dataset as pads

from log_columns import Choices, Column, LogError, count_known_names, find_columns

# CSV parsers split on one character, so "::" is swapped for this one before parsing.
_COLONS = "\x1e"
# In order of preference when several fit: values hold commas more often than they hold tabs.
_DELIMITERS = ("\t", "::", ";", ",", "|")
_MOVIELENS = {"user": 0, "item": 1, "rating": 2, "time": 3}
_STARS = re.compile(r"[0-5]([.,]\d+)?([eE]\+?0+)?")
_SAMPLE_LINES = 200
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d.,:/ +\-TZeE]*(UTC)?")


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str] | None
    skip: int  # lines above the first event
    rows: list[list[str]]  # the first events

    @property
    def width(self) -> int:
        usual = Counter(map(len, self.rows)).most_common(1)[0][0]
        if self.header is None:
            return usual
        # Some writers end only the header, or only the events, with a delimiter.
        named = max(i + 1 for i, name in enumerate(self.header) if name)
        if usual >= named and not any(any(row[len(self.header) :]) for row in self.rows):
            return usual
        return len(self.header)


def read_columns(path: Path, choices: Choices, need_ratings: bool) -> dict[str, Column]:
    """Return the column of each role. The format is told from the content, not the name."""
    if not path.exists():
        raise LogError(f"{path}: there is no such file")
    try:
        if path.is_dir():
            if not any(path.rglob("*.parquet")):
                raise LogError(f"{path}: this is a folder without Parquet files; name a file in it")
            return _read_parquet(path, choices, need_ratings)
        with pa.input_stream(str(path)) as stream:  # also unpacks .gz, .bz2 and .zst
            is_parquet = stream.read(4) == b"PAR1"
        if is_parquet:
            return _read_parquet(path, choices, need_ratings)
        return _read_text(str(path), choices, need_ratings)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise LogError(f"{path}: cannot be read: {error}") from error


def _read_parquet(path: Path, choices: Choices, need_ratings: bool) -> dict[str, Column]:
    dataset = pads.dataset(path, format="parquet", partitioning="hive")
    names = dataset.schema.names
    positions = find_columns(str(path), names, choices, need_ratings)
    table = dataset.to_table(columns=[names[i] for i in positions.values()])
    if table.num_rows == 0:
        raise LogError(f"{path}: the file holds no events")
    columns = {}
    for role, values, name in zip(positions, table.columns, table.column_names, strict=True):
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if pa.types.is_large_string(values.type) or str(values.type) == "string_view":
            values = values.cast(pa.string())
        if pa.types.is_string(values.type):
            values = pc.utf8_trim_whitespace(values)
        columns[role] = Column(str(path), name, values, lambda row: f"row {row + 1}")
    return columns


def _read_text(path: str, choices: Choices, need_ratings: bool) -> dict[str, Column]:
    data = _read_utf8(path)
    layout = _find_layout(path, data, choices)
    if layout.delimiter == "::":
        data = data.replace(b"::", _COLONS.encode())
    if layout.header is None:
        names = [str(i) for i in range(layout.width)]
        choices = _choices_without_header(path, layout, choices, need_ratings)
    else:
        names = (layout.header + [""] * layout.width)[: layout.width]
    positions = find_columns(path, names, choices, need_ratings)
    values = _parse(path, data, layout, list(positions.values()))

    def locate(row: int) -> str:
        for line, _ in islice(_events(path, data, layout), row, None):
            return f"line {line}"
        return f"row {row + 1}"

    blank = pc.equal(values[0], "")
    if pc.any(blank).as_py():
        # Spreadsheets write an empty row as ",,,".
        for other in values[1:]:
            blank = pc.and_(blank, pc.equal(other, ""))
        values = [column.filter(pc.invert(blank)) for column in values]
    if len(values[0]) == 0:
        raise LogError(f"{path}: the file holds no events")
    return {
        role: Column(path, names[position], column, locate)
        for (role, position), column in zip(positions.items(), values, strict=True)
    }


def _read_utf8(path: str) -> bytes:
    """Return the text as UTF-8 with "\\n" line ends and no byte-order mark."""
    with pa.input_stream(path) as stream:
        data: bytes = stream.read()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16").encode()
    if data.startswith(b"PK\x03\x04"):
        raise LogError(f"{path}: this is a zip archive or a workbook; unpack it or save it as CSV")
    if b"\0" in data:
        raise LogError(f"{path}: this is neither Parquet nor text; save it as UTF-8 CSV")
    if not data.isascii():
        # Files joined with `cat` have a mark at each seam, where it would become part of an id.
        data = data.replace(codecs.BOM_UTF8, b"")
        try:
            data.decode()
        except UnicodeDecodeError:
            # Latin-1 keeps distinct ids distinct whichever code page the file is really in.
            data = data.decode("latin-1").encode()
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == "::":
        line, delimiter = line.replace("::", _COLONS), _COLONS
    # The cut keeps a huge cell under the csv module's field limit.
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter), [])
    return [cell.strip() for cell in cells]


def _has_values(cells: list[str]) -> bool:
    return any(_NUMBER_OR_DATE.fullmatch(cell) for cell in cells)


def _find_layout(path: str, data: bytes, choices: Choices) -> _Layout:
    """Find the delimiter and the header, passing over a title and blank lines."""
    numbered = ((n, line) for n, line in enumerate(io.BytesIO(data)) if line.strip(b" \t\n,;"))
    lines = {n: line.decode().rstrip("\n") for n, line in islice(numbered, _SAMPLE_LINES)}
    if not lines:
        raise LogError(f"{path}: the file is empty")

    def fit(delimiter: str) -> tuple[int, int, int]:
        rows = [_split(line, delimiter) for line in lines.values()]
        wide = [row for row in rows if len(row) >= 3]
        named = max((count_known_names(row, choices) for row in wide), default=0)
        return named if named >= 2 else 0, len(wide), sum(map(_has_values, wide))

    # Titles and dates hold spaces too, so a space is the delimiter of last resort.
    delimiter = max(_DELIMITERS, key=fit)
    if fit(delimiter)[1] == 0 and fit(" ")[2] > len(lines) / 2:
        delimiter = " "
    elif fit(delimiter)[1] == 0:
        raise LogError(
            f"{path}: expected at least three columns (user, item, time) separated by commas, "
            f"semicolons, tabs or '::', but the file starts with {next(iter(lines.values())):.80}"
        )
    rows = {n: _split(line, delimiter) for n, line in lines.items()}
    width = Counter(len(row) for row in rows.values() if len(row) >= 3).most_common(1)[0][0]

    # A short row with a number in it may be a damaged event, which must not pass for a title.
    events = [
        n
        for n, row in rows.items()
        if sum(map(bool, row)) >= 2 and _has_values(row if len(row) >= 3 else row[:1])
    ]
    start = events[0] if events else max(rows) + 1
    above = [n for n in rows if n < start and sum(map(bool, rows[n])) >= 3]
    known = {n: count_known_names(row, choices) for n, row in rows.items()}
    head = max(known, key=lambda n: (known[n], len(rows[n]) == width, -n))
    header: list[str] | None = rows[head]
    if known[head] >= 2:
        for n in events:
            numbers = sum(_has_values([cell]) for cell in rows[n])
            if n < head and len(rows[n]) == width and all(rows[n]) and numbers >= 2:
                raise LogError(f"{path}: line {n + 1}: an event above the header (line {head + 1})")
        start = head + 1
    elif above and len(rows[above[-1]]) == width:
        head = above[-1] if events else above[0]
        header, start = rows[head], head + 1
    elif rows.get(start) == [str(i) for i in range(width)]:
        header, start = None, start + 1  # pandas writes positions for unnamed columns
    else:
        header = None
    body = [row for n, row in rows.items() if n >= start]
    if not body:
        raise LogError(f"{path}: the file holds no events")
    return _Layout(delimiter, header, start, body)


def _choices_without_header(
    path: str, layout: _Layout, choices: Choices, need_ratings: bool
) -> Choices:
    """Assume MovieLens's column order for its own layouts only: other logs order theirs freely."""
    # The third column must look like stars, or a time could be taken for the rating.
    stars = [len(row) > 2 and bool(_STARS.fullmatch(row[2])) for row in layout.rows]
    four = layout.width >= 4 and not any(any(row[4:]) for row in layout.rows)
    if layout.delimiter in ("\t", "::") and four and sum(stars) > 0.75 * len(stars):
        return {role: _MOVIELENS[role] if c is None else c for role, c in choices.items()}
    missing = [r for r, c in choices.items() if c is None and (r != "rating" or need_ratings)]
    if missing:
        flags = ", ".join(f"--{role}-column" for role in missing)
        raise LogError(
            f"{path}: there is no header to say which column is which (the first row is "
            f"{layout.rows[0]}); give positions, counting from 0, with {flags}"
        )
    return choices


def _parse(path: str, data: bytes, layout: _Layout, positions: list[int]) -> list[pa.ChunkedArray]:
    """Read columns as text: guessing types here would merge the ids "007" and "7"."""
    offset = sum(map(len, islice(io.BytesIO(data), layout.skip)))
    names = [str(i) for i in range(layout.width)]
    wanted = [names[i] for i in positions]
    quoted = data.find(b'"', offset) >= 0
    try:
        table = pacsv.read_csv(
            pa.BufferReader(pa.py_buffer(data).slice(offset)),
            # One thread, because the row handler below calls back into Python.
            pacsv.ReadOptions(column_names=names, block_size=1 << 24, use_threads=False),
            pacsv.ParseOptions(
                delimiter=layout.delimiter.replace("::", _COLONS),
                newlines_in_values=quoted,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(" \t" + layout.delimiter) else "skip"
                ),
            ),
            pacsv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        _check_rows(path, data, layout)
        raise
    lines = data.count(b"\n", offset) + (not data.endswith(b"\n")) if quoted else 0
    if table.num_rows < lines:
        # Arrow lets an unclosed quote swallow the rows after it without complaint.
        _check_rows(path, data, layout)
    # Trimming is a fifth of the whole read, and most large logs have nothing to trim.
    spaces = (space.encode() for space in " \t" if space != layout.delimiter)
    padded = quoted or not data.isascii() or any(space in data for space in spaces)
    return [pc.utf8_trim_whitespace(column) if padded else column for column in table.columns]


def _events(path: str, data: bytes, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield each event's line number and cells. Slow, so kept for explaining a problem."""
    lines = (line.decode() for line in islice(io.BytesIO(data), layout.skip, None))
    reader = csv.reader(lines, delimiter=layout.delimiter.replace("::", _COLONS), strict=True)
    line = layout.skip + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = layout.skip + reader.line_num + 1
    except csv.Error as error:
        raise LogError(f"{path}: line {line}: a quote is not closed properly ({error})") from error


def _check_rows(path: str, data: bytes, layout: _Layout) -> None:
    width, header = layout.width, layout.header or []
    for line, cells in _events(path, data, layout):
        count = len(cells)
        if count < width:
            name = header[count] if count < len(header) else str(count)
            raise LogError(
                f"{path}: column {name!r}, line {line}: "
                f"the row ends early, after {count} of {width} fields: {cells}"
            )
        if count > width:
            raise LogError(
                f"{path}: line {line}: the row has {count} fields, not {width}: {cells}; "
                f"quote values that contain {layout.delimiter!r}"
            )
