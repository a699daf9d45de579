"""Decide which columns of an event log hold the user, the item, the time and the rating."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

# Role -> the name or position that the caller gave, or None to look for a usual name.
Choices = Mapping[str, str | int | None]

USUAL_NAMES = {
    "user": [
        "userid",
        "user",
        "uid",
        "useridx",
        "customerid",
        "customer",
        "visitorid",
        "reviewerid",
    ],
    "item": [
        "itemid",
        "item",
        "iid",
        "itemidx",
        "movieid",
        "movie",
        "productid",
        "product",
        "articleid",
        "asin",
    ],
    "time": [
        "timestamp",
        "time",
        "ts",
        "datetime",
        "date",
        "eventtime",
        "createdat",
        "unixtime",
        "unixreviewtime",
    ],
    "rating": ["rating", "ratings", "score", "stars", "overall"],
}


class LogError(ValueError):
    """An event log is ambiguous or broken. The message says where and why."""


@dataclass(frozen=True)
class Column:
    """The raw values of one column, and what is needed to point at one of them."""

    path: str
    name: str
    values: pa.ChunkedArray
    # Row index -> "line 12". A function, since only a failing read should pay to count lines.
    locate: Callable[[int], str]

    def error(self, row: int, cause: str) -> LogError:
        return LogError(f"{self.path}: column {self.name!r}, {self.locate(row)}: {cause}")


def fold(name: str) -> str:
    """Make "userId", "USER_ID" and " User ID " the same."""
    return re.sub(r"[\W_]", "", name.casefold())


def count_known_names(cells: Sequence[str], choices: Choices) -> int:
    """Count the roles that a row would name if it were the header."""
    folded = {fold(cell) for cell in cells}
    count = 0
    for role, choice in choices.items():
        named = isinstance(choice, str) and not choice.isdecimal() and fold(choice) in folded
        count += named or not folded.isdisjoint(USUAL_NAMES[role])
    return count


def find_column(path: str, names: Sequence[str], role: str, choice: str | int | None) -> int | None:
    """Return the position of a role's column, or None if none is chosen or has a usual name."""
    listing = ", ".join(repr(name) for name in names)
    if choice is None:
        found = [i for i, name in enumerate(names) if fold(name) in USUAL_NAMES[role]]
    else:
        found = [i for i, name in enumerate(names) if name == choice]
        if not found and isinstance(choice, str) and not fold(choice).isdecimal():
            found = [i for i, name in enumerate(names) if fold(name) == fold(choice)]
        if not found and str(choice).isdecimal() and int(choice) < len(names):
            found = [int(choice)]
        if not found:
            raise LogError(
                f"{path}: there is no column {choice!r} (--{role}-column); "
                f"the columns are {listing}, and positions count from 0"
            )
    if len(found) > 1:
        rivals = " or ".join(f"{names[i]!r} (position {i})" for i in found)
        raise LogError(
            f"{path}: the {role} column could be {rivals}; choose one with --{role}-column"
        )
    return found[0] if found else None


def find_columns(
    path: str, names: Sequence[str], choices: Choices, need_ratings: bool
) -> dict[str, int]:
    """Map each role to a position. The rating is left out if it is optional and not evident."""
    positions: dict[str, int] = {}
    for role, choice in choices.items():
        optional = role == "rating" and choice is None and not need_ratings
        try:
            position = find_column(path, names, role, choice)
        except LogError:
            if optional:
                continue
            raise
        if optional and (position is None or position in positions.values()):
            continue
        if position is None:
            listing = ", ".join(repr(name) for name in names)
            raise LogError(
                f"{path}: found no {role} column among {listing}; name it with --{role}-column"
            )
        for other, taken in positions.items():
            if taken == position:
                raise LogError(
                    f"{path}: column {names[position]!r} cannot be both the {other} and the {role}"
                )
        positions[role] = position
    return positions
