"""Decide which columns of an event log hold the user, the item, the time and the rating."""

import re
import warnings
from collections.abc import Mapping, Sequence

# Role -> its columns' names or positions. None looks for a usual name; so does an empty list,
# for a role that is left out unless it is evident.
Choices = Mapping[str, Sequence[str | int | None]]

USUAL_NAMES = {
    "user": "user(id|idx)?|uid|customer(id)?|(visitor|reviewer)id",
    "item": "item(id|idx)?|iid|(movie|product)(id)?|articleid|asin",
    "time": "(timestamp|time|ts|(date|event|unix|unixreview)time)([mun]s)?|date|createdat",
    "rating": "ratings?|score|stars|overall",
}
# These stand in only where no column has a usual name: a session may lie beside its user.
_OTHER_NAMES = {
    "user": "session(id)?|(usersession|client|member|account|profile|playlist)(id)?",
    "item": "parentasin|sku|(video|track|song|book|news|content|business|game|app|anime)(id)?",
    "time": "event(date|timestamp|ts)|(review|order|invoice)(date|time)|tdat|day",
    "rating": "starrating",
}


class LogError(ValueError):
    """An event log is ambiguous or broken. The message says where and why."""


def _fold(name: str) -> str:
    """Make "userId", "USER_ID", " User ID " and RecBole's "user_id:token" the same."""
    return re.sub(r":(token|float)$|[\W_]", "", name.casefold())


def positions(names: Sequence[str], role: str, choice: str | int | None) -> list[int]:
    if choice in names:
        return [i for i, name in enumerate(names) if name == choice]
    if re.fullmatch(r"-?\d+", str(choice)):
        return [i for i in range(len(names)) if i == int(str(choice))]
    patterns = [USUAL_NAMES[role], _OTHER_NAMES[role]] if choice is None else [_fold(str(choice))]
    found = ([i for i, name in enumerate(names) if re.fullmatch(p, _fold(name))] for p in patterns)
    return next(filter(None, found), [])


def find_columns(names: Sequence[str], choices: Choices) -> dict[int, str]:
    """Map positions to roles."""
    roles: dict[int, str] = {}
    for role, chosen in choices.items():
        for choice in chosen or [None]:
            found, flag = positions(names, role, choice), f"--{role}-column"
            if not chosen and (len(found) != 1 or found[0] in roles):
                continue
            if not found:
                wanted = f"{role} column" if choice is None else f"column {choice!r}"
                hint = f"give {flag} a name, or a position from 0"
                raise LogError(f"found no {wanted} among {', '.join(map(repr, names))}; {hint}")
            if len(found) > 1:
                rivals = " or ".join(f"{names[i]!r} (position {i})" for i in found)
                both = ", or give it twice for a date and a time of day" * (role == "time")
                raise LogError(f"the {role} column could be {rivals}; choose with {flag}{both}")
            if other := roles.get(found[0]):
                raise LogError(f"column {names[found[0]]!r} cannot be both the {other} and {role}")
            roles[found[0]] = role
    time = next(names[i] for i, role in roles.items() if role == "time")
    finer = [n for n in names if re.search(r"(?i:time|hour|_ts$|_at$)|[a-z]At$", n)]
    if None in choices["time"] and re.search("dat$|date$|day$", _fold(time)) and finer:
        doubt = f"if {finer[0]!r} tells their order within a day, give --time-column for both"
        warnings.warn(f"events are in the order of {time!r}; {doubt}", stacklevel=2)
    return roles
