"""Read the raw columns of an event log from delimited text or JSON Lines.

Arrow parses each file that is regular. Python walks the lines only of one that is not, and to
find the line that an error should name.
"""

import contextlib
import io
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice, takewhile, tee, zip_longest
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
import pyarrow.json as pajson

from ._columns import Choices, LogError, find_columns, positions
from ._values import MISSING, Column, tidy

# In order of preference when several fit: values hold commas more often than they hold tabs.
_DELIMITERS = ("\t", "::", ";", ",", "|")
_STAND_IN = "\x1e"  # For a delimiter such as "::", since Arrow splits on one byte
_MOVIELENS = {"user": 0, "item": 1, "rating": 2, "time": 3}
_QUOTED = r' *"([^"]*(?:""[^"]*)*)"[ \n]*'
_STARS = r"[0-5]([.,]\d+)?([eE]\+?0+)?"

Text = Callable[[], pa.NativeFile]  # Opens the log, as UTF-8


def read_text(
    text: Text, choices: Choices, delimiter: str | None, header: int | None
) -> list[Column]:
    sample = dict(islice(((n, line) for n, line in _lines(text) if line.strip(" \t\n,;")), 200))
    if not (start := "".join(sample.values())):
        raise LogError("the file is empty")
    if "\0" in start:
        raise LogError("this is neither Parquet nor text; save it as UTF-8 CSV")
    if re.match(r'\s*(\[\s*\{|\{ *\n|\{\s*"[^"]*":\s*\{\s*"0")', start):
        raise LogError("this is one JSON value; write JSON Lines, with an object for each event")
    reader: _JsonLines | _Delimited
    if re.match(r'\s*\{\s*"', start):
        reader = _JsonLines(text, len(sample))
    else:
        delimiter = delimiter or _find_delimiter(list(sample.values()), choices)
        reader = _Delimited(text, sample, choices, delimiter, header)
        choices = reader.choices
    roles = find_columns(reader.names, choices)
    if (table := reader.parse(list(roles))) is None:
        records, batches = reader.records(), []
        while rows := [cells for _, cells in islice(records, 1 << 16)]:
            batches.append(pa.table({str(i): [row[i] for row in rows] for i in roles}))
        table = pa.concat_tables(batches)

    def locate(row: int) -> str:
        return f"line {next(islice(reader.records(), row, None))[0]}"

    return [Column(roles[i], reader.names[i], table[n], locate) for n, i in enumerate(roles)]


def _lines(text: Text, skip: int = 0) -> Iterator[tuple[int, str]]:
    with io.TextIOWrapper(text(), "utf8") as file:
        # Files joined with `cat` have a byte-order mark at each seam.
        yield from islice(enumerate((line.lstrip("\ufeff") for line in file), 1), skip, None)


class _JsonLines:
    def __init__(self, text: Text, lines: int) -> None:
        self.text = text
        self.sample = [event for _, event in islice(self._objects(), lines)]
        self.names = list(dict.fromkeys(chain.from_iterable(self.sample)))

    def _objects(self) -> Iterator[tuple[int, dict]]:
        for number, line in _lines(self.text):
            try:
                if line.strip():
                    yield number, {**json.loads(line)}
            except (json.JSONDecodeError, TypeError) as error:
                raise LogError(f"line {number}: this is no JSON object ({error})") from None

    def parse(self, places: list[int]) -> pa.Table | None:
        """None unless each field keeps the type that it has in the first lines."""
        start = {self.names[i]: [event.get(self.names[i]) for event in self.sample] for i in places}
        with contextlib.suppress(pa.ArrowException, OverflowError):
            types = pajson.ParseOptions(pa.table(start).schema, unexpected_field_behavior="ignore")
            table = pajson.read_json(self.text(), parse_options=types)
            table.validate(full=True)
            return table
        return None

    def records(self) -> Iterator[tuple[int, list[str]]]:
        for number, event in self._objects():
            yield number, ["" if event.get(n) is None else str(event[n]) for n in self.names]


def _split(row: str, delimiter: str) -> list[str]:
    """Quotes count only around a whole value. Any other is a character like the rest."""
    if '"' not in row:
        return [cell.strip() for cell in row.split(delimiter)]
    cells = re.findall(f"(?s)(?:{_QUOTED}|(.*?)){re.escape(delimiter)}", row + delimiter)
    return [(quoted.replace('""', '"') or plain).strip() for quoted, plain in cells]


def _count_values(cells: Iterable[str]) -> int:
    """How many look like numbers or times."""
    return sum(bool(re.search(r"^[-+]?\d|\d:\d\d| \d{4}$", cell)) for cell in cells)


def _count_names(row: list[str], choices: Choices) -> int:
    """The roles that a row would name if it were the header."""
    return sum(
        any(positions(row, role, name) for name in [None, *chosen] if not str(name).isdecimal())
        for role, chosen in choices.items()
    )


def _find_delimiter(lines: list[str], choices: Choices) -> str:
    def fit(delimiter: str) -> tuple[int, int, int]:
        wide = [row for line in lines if len(row := _split(line, delimiter)) >= 3]
        values = list(map(_count_values, wide))
        named = max((_count_names(row, choices) for row in wide[:10]), default=0)
        return sum(map(bool, values)), named, sum(values)

    # Titles and dates hold spaces too, so a space is the delimiter of last resort.
    best = max(_DELIMITERS, key=fit)
    return " " if not any(fit(best)) and fit(" ")[0] >= len(lines) / 2 else best


class _Delimited:
    """A file's delimiter and header, found from its first lines, and two ways to parse the rest."""

    def __init__(
        self,
        text: Text,
        sample: dict[int, str],
        choices: Choices,
        delimiter: str,
        header: int | None,
    ) -> None:
        self.text, self.delimiter, self.choices = text, delimiter, choices
        rows = {n: _split(line, delimiter) for n, line in sample.items()}
        if not (wide := [row for row in rows.values() if len(row) >= 3]):
            raise LogError(
                "expected at least three columns (user, item, time), but the file starts with "
                f"{sample[min(sample)].rstrip():.80}; if they are there, give --delimiter"
            )
        self.names = unnamed = [str(i) for i in range(mode(map(len, wide)))]
        counts = list(map(_count_values, zip_longest(*wide, fillvalue="")))
        self.numeric = [2 * count >= max(*counts, 1) for count in counts]  # For each column
        header = self._find_header(rows) if header is None else header
        if header and header not in rows:
            raise LogError(f"line {header} (--header-line) is blank, or too far down for a header")
        # A short row may be a damaged event, so only a lone cell of words passes for a title.
        titles = takewhile(lambda n: not any(rows[n][1:]) and not rows[n][0].isdecimal(), rows)
        self.skip, self.names = header or max(titles, default=0), rows.get(header, unnamed)
        for n, row in rows.items():
            if n < self.skip and sum(map(bool, row)) > 1 and _count_values(row):
                warnings.warn(f"line {n} was taken for a title: {row}", stacklevel=2)
        self.rows = [row for n, row in rows.items() if n > self.skip]
        if not self.rows:
            raise LogError("the file holds no events")
        self.least = max(i + 1 for i, name in enumerate(self.names) if name)
        self.quoted = all('"' in line for n, line in sample.items() if n > self.skip)
        if self.names == unnamed:
            self._choose_by_position()

    def _is_event(self, row: list[str]) -> bool:
        values = _count_values(compress(row, self.numeric))
        return sum(map(bool, row)) >= 3 and 2 * values > sum(self.numeric)

    def _find_header(self, rows: dict[int, list[str]]) -> int:
        """The header's line, or 0. It lies above every event, and has words where they have not."""
        if rows[min(rows)] == self.names:  # pandas writes positions
            return min(rows)
        scores = {}
        for n, row in takewhile(lambda entry: not self._is_event(entry[1]), rows.items()):
            known, cells = _count_names(row, self.choices), list(compress(row, self.numeric))
            words = not _count_values(cells) and not any(re.match(MISSING, x) for x in cells)
            filled, width = sum(map(bool, row)), len(self.names)
            if filled >= 3 and (known >= 3 or (words and (known == 2 or len(row) == width))):
                scores[n] = known, filled == width
        header = max(scores, key=scores.__getitem__, default=0)
        if header and not scores[header][0] and None not in chain(*self.choices.values()):
            doubt = "if it is an event, give --header-line 0"
            warnings.warn(f"line {header} was taken for the header; {doubt}", stacklevel=2)
        return header

    def _choose_by_position(self) -> None:
        """Assume MovieLens's order for its own layouts only: other logs order theirs freely."""
        missing = [role for role, chosen in self.choices.items() if None in chosen]
        hint = "give positions, from 0, with " + ", ".join(f"--{role}-column" for role in missing)
        # The third column must look like stars, or a time could be taken for the rating.
        stars = [row for row in self.rows if len(row) >= 4 and re.fullmatch(_STARS, row[2])]
        four = len(stars) > 0.75 * len(self.rows) and not any(any(row[4:]) for row in self.rows)
        if four and self.delimiter in ("\t", "::"):
            guessed = [*missing, "rating"] if not self.choices["rating"] else missing
            self.choices = {**self.choices, **{role: [_MOVIELENS[role]] for role in guessed}}
            if order := ", ".join(f"{_MOVIELENS[role]} for the {role}" for role in missing):
                guess = f"guessed MovieLens's order, column {order}"
                warnings.warn(f"there is no header; {guess}. If wrong, {hint}", stacklevel=2)
        elif missing:
            raise LogError(f"there is no header to name the columns of {self.rows[0]}; {hint}")

    def _fits(self, cells: list[str]) -> bool:
        """Some writers end only the header, or only the events, with a delimiter."""
        return len(cells) >= self.least and not any(cells[len(self.names) :])

    def parse(self, places: list[int]) -> pa.Table | None:
        """None unless each line is an event. Guessing types would merge the ids "007" and "7"."""
        text, delimiter, names = self.text, self.delimiter, list(map(str, range(len(self.rows[0]))))
        if len(delimiter.encode()) > 1:
            data = text().read().replace(delimiter.encode(), _STAND_IN.encode())
            text, delimiter = partial(pa.BufferReader, data), _STAND_IN
        types = {str(i): pa.string() for i in places}
        rows = pacsv.ReadOptions(block_size=1 << 22, skip_rows=self.skip, column_names=names)
        wanted = pacsv.ConvertOptions(include_columns=list(types), column_types=types)
        for quoted in (self.quoted, not self.quoted) if self._fits(self.rows[0]) else ():
            if quoted and not _quotes_are_regular(text, delimiter):
                continue
            with contextlib.suppress(pa.ArrowInvalid):
                cells = pacsv.ParseOptions(delimiter=delimiter, quote_char=quoted and '"')
                table = pacsv.read_csv(text(), rows, cells, wanted)
                table = table if quoted else pa.table(list(map(_unquote, table)), list(types))
                # Spreadsheets write an empty row as ",,,".
                return None if tidy(table[0]).null_count else table
        return None

    def records(self) -> Iterator[tuple[int, list[str]]]:
        lines = _lines(self.text, self.skip)
        while entry := next(lines, None):
            number, first = entry
            cells = _split(first, self.delimiter)
            if first.count('"') % 2 and any(cell.startswith('"') for cell in cells):
                lines, ahead = tee(lines)
                rest = islice(lines, self._more_lines(first, (line for _, line in ahead)))
                cells = _split(first + "".join(line for _, line in rest), self.delimiter)
            if any(cells) and len(cells) < self.least:
                place = f"column {self.names[len(cells)]!r}, line {number}"
                raise LogError(f"{place}: the row ends early, after {cells}")
            if any(cells) and not self._fits(cells):
                cause = f"the row has {len(cells)} fields, not {len(self.names)}: {cells}"
                raise LogError(f"line {number}: {cause}; quote values that hold {self.delimiter!r}")
            if any(cells):
                yield number, cells

    def _more_lines(self, first: str, ahead: Iterator[str]) -> int:
        """How many more lines it takes to close a quote, or 0. A value never swallows an event."""

        def whole(line: str) -> bool:
            return self._fits(cells := _split(line, self.delimiter)) and self._is_event(cells)

        inside = takewhile(lambda x: not whole(x) or ('"' in x and not whole(first)), ahead)
        return next((n for n, line in enumerate(inside, 1) if line.count('"') % 2), 0)


def _quotes_are_regular(text: Text, delimiter: str) -> bool:
    """Arrow would drop the quotes of `"Al" Live`, and let `"Weird` swallow the lines after it."""
    end = rf"\x{ord(delimiter):02x}\r\n"
    cells = rf'^(("([^"\r\n{_STAND_IN}]|"")*"| *([^" {end}][^{end}]*)?)([{end}]|$))*$'
    with io.BufferedReader(text()) as file:
        blocks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
        return all(pc.match_substring_regex([x], cells)[0].as_py() for x in blocks if b'"' in x)


def _unquote(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if not any(b'"' in bytes(chunk.buffers()[2] or b"") for chunk in values.chunks):
        return values
    inside = pc.replace_substring(
        pc.replace_substring_regex(values, f"^{_QUOTED}$", r"\1"), '""', '"'
    )
    return pc.if_else(pc.match_substring_regex(values, f"^{_QUOTED}$"), inside, values)
