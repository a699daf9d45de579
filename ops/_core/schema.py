"""An operator's schema, read from the NamedTuple that names its arguments.

A field that is itself a NamedTuple is a group, whose fields the schema lists in its place. Fields
with defaults go last, wherever they are declared, so that a released schema can gain them.
"""

import functools
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor

Size = Annotated[int, "SymInt"]  # An int that a trace may leave open
Shape = Annotated[Sequence[int], "SymInt[]"]
Scalar = Annotated[float, "Scalar"]  # An int, a float or a bool, kept as it is

_REQUIRED = object()


class Parameter(NamedTuple):
    name: str
    kind: str  # As the schema spells it
    optional: bool
    default: Any

    def __str__(self) -> str:
        default = "" if self.default is _REQUIRED else f"={self.default!r}"
        return f"{self.kind}{'?' * self.optional} {self.name}{default}"


def _is_group(hint: Any) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_fields")


def _hints(owner: Any) -> dict[str, Any]:
    return typing.get_type_hints(owner, include_extras=True)


def _parameters(group: Any, retyped: Mapping[str, Any]) -> Iterator[Parameter]:
    for name, hint in _hints(group).items():
        hint = retyped.get(name, hint)
        if _is_group(hint):
            yield from _parameters(hint, retyped)
            continue
        optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        hint = typing.get_args(hint)[0] if optional else hint
        kind = hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint.__name__
        default = group._field_defaults.get(name, _REQUIRED)
        yield Parameter(name, kind, optional, default)


class Schema:
    """Turns the flat arguments that torch passes into the NamedTuple `kind`, and back."""

    def __init__(self, kind: Any, retyped: Mapping[str, Any]) -> None:
        found = _parameters(kind, retyped)
        self.parameters = sorted(found, key=lambda parameter: parameter.default is not _REQUIRED)
        self.places = {parameter.name: place for place, parameter in enumerate(self.parameters)}
        self.defaults = tuple(parameter.default for parameter in self.parameters)
        hint = _hints(kind.run)["return"]
        self.results = len(hint._fields if _is_group(hint) else typing.get_args(hint) or [hint])
        results = "Tensor" if hint is Tensor else f"({', '.join(['Tensor'] * self.results)})"
        self.text = f"({', '.join(map(str, self.parameters))}) -> {results}"
        self.grouped = any(map(_is_group, _hints(kind).values()))
        # Every call runs these two, so they are written out, as `namedtuple` does its methods.
        scope: dict[str, Any] = {"new": tuple.__new__}
        flat = "".join(f"x{place}, " for place in self.places.values())
        packed, nested = self._spell(kind, scope)
        exec(f"def pack(args):\n {flat} = args\n return {packed}", scope)
        exec(f"def flatten(call):\n {nested} = call\n return {flat}", scope)
        self.pack = scope["pack"] if self.grouped else functools.partial(tuple.__new__, kind)
        self.flatten = scope["flatten"]

    def _spell(self, group: Any, scope: dict[str, Any]) -> tuple[str, str]:
        """Source that builds `group` from flat arguments, and a target that unpacks it to them."""
        scope[group.__name__], fields = group, []
        for name, hint in _hints(group).items():
            is_group = _is_group(hint)
            fields.append(self._spell(hint, scope) if is_group else (f"x{self.places[name]}",) * 2)
        packed, nested = map(", ".join, zip(*fields, strict=True))
        return f"new({group.__name__}, ({packed},))", f"({nested},)"

    def named(self, args: tuple[Any, ...]) -> Any:
        """`pack` for the dispatcher, which drops trailing arguments at their default."""
        return self.pack(args + self.defaults[len(args) :])
