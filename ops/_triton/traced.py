"""Launches in a trace, which Inductor compiles into its own code.

torch can record only a kernel with flat arguments, and Inductor pastes its source into another
file, which few of ours would survive. So a launch records a small generated entry kernel. That
takes the tensors and the open sizes, and calls the real kernel, which it imports when it compiles.
"""

import functools
import importlib
import pickle
import sys
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch._inductor.codecache import PyCodeCache
from torch.library import wrap_triton

from .._core.backend import interpreting
from .._core.inline import rehearsal, settled
from .._core.tensors import wholes
from .hashes import steady_hash
from .writes import written

_OPTIONS = ("num_warps", "num_stages")  # Inductor has no way to pass on the others.
# Triton fails on a search whose loop it can tell never runs, as for a batch of one.
_UNSEEN_ZERO = "tl.program_id(1)"
_ENTRY = """
import triton
import triton.language as tl

@triton.constexpr_function
def part(index):
    from jagged.ops._triton.traced import entry_part
    return entry_part({parts!r}, index)

@triton.jit
def {name}({parameters}):
    if part(None):
        {effects}
    else:
        part(0)({arguments})
"""


class _Entry:
    """The entry kernel for one launch, and the `arguments` that it takes, by name."""

    def __init__(self, launcher: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        kernel = launcher.jit
        function = kernel.fn
        self.name = f"jagged_{function.__name__.lstrip('_')}"
        self.arguments: dict[str, Any] = {}
        # The hash covers all that the kernel calls, so that no cache serves an older one.
        version = "" if interpreting() else steady_hash(kernel)
        self._parts: list[Any] = [(function.__module__, function.__name__, version)]
        kinds = [function.__annotations__.get(name) for name in kernel.arg_names]
        given = [self._spell(arg, kind) for arg, kind in zip(args, kinds, strict=False)]
        named = [f"{n}={self._part(constants[n])}" for n in kernel.arg_names if n in constants]
        self._call = ", ".join(given + named)
        self._pickled = pickle.dumps(self._parts).hex()  # This fails for a size that is open.

    def _part(self, value: Any) -> str:
        self._parts.append(value)
        return f"part({len(self._parts) - 1})"

    def _spell(self, value: Any, kind: Any) -> str:
        """The expression that gives the real kernel `value` as an eager launch would."""
        if isinstance(value, Tensor) and value in wholes and type(value.storage_offset()) is int:
            return f"{self._spell(wholes[value], kind)} + {value.storage_offset()}"
        # torch would copy a tensor that is given twice, and may keep the copy that is not written.
        given = (name for name, earlier in self.arguments.items() if earlier is value)
        name = next(given, f"arg{len(self.arguments)}")
        if isinstance(value, Tensor):
            self.arguments[name] = value
            return f"{name}.to(tl.pointer_type(tl.uint8))" if value.dtype == torch.bool else name
        if kind is tl.float32:
            return f"tl.full([], {self._part(float(value))}, tl.float32)"
        if isinstance(value, torch.SymInt):
            self.arguments[name] = value
            return f"tl.cast({name}, tl.int64) + {_UNSEEN_ZERO}"
        if value is None or (value == 1 and kind is not tl.int64):  # A column stride of 1
            return self._part(value)
        number = f"tl.full([], {self._part(value)}, tl.int64)"
        return number if value > 0 and value % 16 == 0 else f"{number} + {_UNSEEN_ZERO}"

    def kernel(self) -> Any:
        types = tuple(getattr(value, "dtype", None) for value in self.arguments.values())
        return _generate(self.name, self._pickled, self._call, types)


@functools.cache
def _generate(name: str, parts: str, call: str, types: tuple[torch.dtype | None, ...]) -> Any:
    def load(effects: str) -> Any:
        parameters = ", ".join(f"arg{n}" for n in range(len(types)))
        fields = dict(name=name, parts=parts, parameters=parameters, arguments=call)
        return getattr(PyCodeCache.load(_ENTRY.format(effects=effects, **fields)), name)

    if interpreting():
        return load("pass")
    outputs = written(load("pass"), types)
    words = {n: f"arg{n}.to(tl.pointer_type(tl.int32))" for n, kind in enumerate(types) if kind}
    effects = [
        f"tl.atomic_or({w}, 0)" if n in outputs else f"tl.load({w})" for n, w in words.items()
    ]
    return load("; ".join(effects))


def entry_part(parts: str, index: int | None) -> Any:
    """A value for an entry kernel as it compiles: at 0 the real kernel, then its constants.

    None asks whether torch is only looking for what the kernel writes. It would blame any tensor
    that an address is worked out from, offsets above all, so it is shown just the effects.
    """
    if index is None:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_name != "generate_ttir":
            frame = frame.f_back
        return frame is not None
    value = pickle.loads(bytes.fromhex(parts))[index]
    if index > 0:
        return value
    module, name, version = value
    kernel = getattr(importlib.import_module(module), name).jit
    if version and version != steady_hash(kernel):
        raise RuntimeError(f"{name} has changed since this graph was traced; trace it again")
    return kernel


def launch(launcher: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Record `launcher(programs, *args, **constants)` in the graph that is being traced."""
    entry = _Entry(launcher, *settled((args, constants)))
    if (launches := rehearsal.get()) is not None:
        launches.append(entry.name)
    elif type(programs) is not int or programs:
        options = {name: constants[name] for name in _OPTIONS if name in constants}
        wrap_triton(entry.kernel())[(programs,)](**entry.arguments, **options)
