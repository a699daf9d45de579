"""Kernels whose parameters come in named groups.

Triton would compile again for each new size within a tuple, and takes no TMA descriptor in one.
So such a kernel is launched through an entry with flat parameters, which rebuilds the groups.
"""

import inspect
import linecache
from collections.abc import Callable
from typing import Any

import triton.language as tl

# In the order that `Launcher` wants them
_ANNOTATIONS = [(tl.tensor, "tl.tensor"), (tl.int64, "tl.int64"), (tl.float32, "tl.float32")]


def is_group(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "_fields")


def flat_entry(
    function: Callable[..., None], jit: Callable[..., Any]
) -> tuple[Callable[..., None], str]:
    """The entry of a kernel, and the pattern that unpacks its arguments into the entry's."""
    scope = {"__name__": function.__module__, "tl": tl, "body": jit(function)}
    fields: list[tuple[str, Any]] = []  # Names and annotations
    given, constants, arguments = [], [], []
    for name, parameter in inspect.signature(function).parameters.items():
        kind = parameter.annotation
        if is_group(kind):
            members = [f"{name}_{field}" for field in kind._fields]
            fields += zip(members, kind.__annotations__.values(), strict=True)
            given.append(f"({', '.join(members)},)")
            scope[kind.__name__], name = kind, f"{kind.__name__}({', '.join(members)})"
        elif kind is tl.constexpr:
            constants.append(f"{name}: tl.constexpr")
        else:
            fields.append((name, kind))
            given.append(name)
        arguments.append(name)
    ordered = {name: text for hint, text in _ANNOTATIONS for name, kind in fields if kind is hint}
    parameters = ", ".join([f"{name}: {text}" for name, text in ordered.items()] + constants)
    source = f"def {function.__name__}({parameters}):\n    body({', '.join(arguments)})\n"
    path = f"<entry of {function.__module__}.{function.__name__}>"
    linecache.cache[path] = (len(source), None, source.splitlines(True), path)  # Triton reads it.
    exec(compile(source, path, "exec"), scope)
    return scope[function.__name__], ", ".join(given)


def flattener(unpacking: str, names: list[str]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function that unpacks a kernel's arguments by this pattern, and gives those `names`."""
    scope: dict[str, Any] = {}
    exec(f"def flatten(given):\n {unpacking}, = given\n return {', '.join(names)},", scope)
    return scope["flatten"]
