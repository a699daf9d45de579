"""Launching kernels: on the data's device, on its current stream, at a small cost to the host."""

import functools
import importlib
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core import ahead
from .._core.checks import is_traced
from .._core.sizes import certain
from .._core.versions import known_triton, own_launchers
from .direct import entry_point, leave_room, reader
from .groups import flat_entry, flattener, is_group
from .hashes import steady_hash

# Most of Triton's launch is choosing a compiled kernel. On these versions, the choice is kept here.
KNOWN_TRITON = known_triton(triton.__version__)
_OPTIONS = {"enable_fp_fusion": True}  # Triton means to turn its default off.
_MOST_VARIANTS = 1024


class Constants(dict[str, Any]):
    """A launch's constants, made once and never changed, so that their identity stands for them."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class _InTurn:
    """Makes Triton's class of kernel sources translate one kernel's Python at a time.

    That stage holds the interpreter. Threads that shared it would all reach the later stages late.
    """

    _turn = threading.Lock()

    def make_ir(self, *args: Any) -> Any:
        with self._turn:
            return super().make_ir(*args)  # type: ignore[misc]


def _annotations(function: Callable[..., None]) -> dict[str, Any]:
    return {name: p.annotation for name, p in inspect.signature(function).parameters.items()}


class Launcher:
    """A Triton kernel, called as `kernel(programs, *arguments, **constants)`.

    Its parameters come in this order:

    1. `tl.tensor`: tensors, TMA descriptors or None. The first is always a tensor.
    2. `tl.int64` or `tl.float32`, at least one: sizes and scalars. They never cause a compile.
    3. `tl.tensor`: column strides. Triton compiles for 1, multiples of 16 and the rest.
    4. `tl.constexpr`: passed by keyword, as are `num_warps` and `num_stages`.

    A parameter may also be a NamedTuple of the first two kinds. Then the order is free.

    The grid has one axis, as the others stop at 65,535. Under torch's tracing, where tensors have
    no address and sizes may be symbols, a call is recorded instead; so launch code must not branch
    on either, except through `checks.known`.
    """

    def __init__(self, function: Callable[..., None], jit: Any = triton.jit) -> None:
        groups = [is_group(kind) for kind in _annotations(function).values()]
        self._starts_with_group, unpacking = groups[0], ""
        if any(groups):
            function, unpacking = flat_entry(function, jit)
        kinds = _annotations(function)
        scalar = [kind is tl.int64 or kind is tl.float32 for kind in kinds.values()]
        pointers = scalar.index(True)
        strides = pointers + sum(scalar)
        assert all(scalar[pointers:strides]), "scalars must stand together"
        self._constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        names = [name for name in kinds if name not in self._constants]
        self._unpacking, self._names = unpacking or ", ".join(names), names
        self._pointers, self._strides = pointers, strides
        self._variants: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._slow = jit is not triton.jit  # Gluon's kernels take the longest to compile.
        self.jit = jit(function, do_not_specialize=names[pointers:strides])

    @functools.cached_property
    def _read(self) -> Callable[..., Any]:
        return reader(self._unpacking, self._names, self._pointers, self._strides)

    @functools.cached_property
    def _flatten(self) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        return flattener(self._unpacking, self._names)

    def __call__(self, programs: int, /, *given: Any, **constants: Any) -> None:
        self.launch(programs, given, constants)

    def launch(self, programs: int, given: tuple[Any, ...], constants: dict[str, Any]) -> None:
        """The same call, at less cost to the host if `constants` are cached `Constants`."""
        first = given[0][0] if self._starts_with_group else given[0]
        if type(first) is not Tensor and is_traced(first):
            traced = importlib.import_module(f"{__package__}.traced")
            traced.launch(self, programs, self._flatten(given), constants)
            return
        if (jobs := ahead.thread.jobs) is not None:
            args = self._flatten(given)
            jobs[self, *constants.items(), *map(type, args)] = self._job(args, constants)
            return
        device = first.get_device()
        if device < 0:
            self._interpret(programs, self._flatten(given), constants)
            return
        if not programs:
            return
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self.launch(programs, given, constants)
            return
        traits, values = self._read(given)
        fixed = constants if type(constants) is Constants else (*constants, *constants.values())
        key = (device, traits, fixed)
        if (variant := self._variants.get(key)) is not None:
            run, setup, tail = variant
            run(programs, 1, 1, torch._C._cuda_getCurrentRawStream(device), *setup, *values, *tail)
            return
        args = self._flatten(given)
        if KNOWN_TRITON:
            leave_room(self._compile(args, constants))
        compiled = self.jit[(programs,)](*args, **constants, **_OPTIONS)
        if KNOWN_TRITON and compiled is not None:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            tail = [constants.get(name) for name in self._constants]
            self._variants[key] = (*entry_point(compiled), tail)

    def _job(self, args: tuple[Any, ...], constants: dict[str, Any]) -> ahead.Job:
        if KNOWN_TRITON:  # Two threads would each start the kernel's cache, and one would be lost.
            with torch.cuda.device(args[0].get_device()):
                _ = self.jit.device_caches[triton.runtime.driver.active.get_current_device()]
            if not issubclass(source := self.jit.ASTSource, _InTurn):
                self.jit.ASTSource = type(source.__name__, (_InTurn, source), {})
        steady_hash(self.jit)  # Left to its thread, a long kernel would miss its turn.
        return ahead.Job(self._slow, functools.partial(self._compile, args, constants))

    def _compile(self, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        """Compile what a launch with these would run."""
        steady_hash(self.jit)
        with torch.cuda.device(args[0].get_device()):
            compiled = self.jit.warmup(*args, grid=(1,), **constants, **_OPTIONS)
        if compiled is not None and own_launchers(triton.__version__):
            # The C compiler puts it in Triton's cache.
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
        return compiled

    def _interpret(self, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        if programs:
            self.jit[(programs,)](*args, **constants)


def alignment(*strides: int) -> int:
    """The `ALIGN` constant for `aligned`: the power of two, up to 16, that divides all strides."""
    if type(sum(strides)) is int:
        return math.gcd(16, *strides)
    return next(n for n in (16, 8, 4, 2, 1) if all(certain(s % n == 0) for s in strides))


@triton.jit
def aligned(stride: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`stride`, in a form that shows the compiler how wide its loads may be."""
    return stride // ALIGN * ALIGN


def cdiv(size: int, block: int) -> int:
    """`size / block`, rounded up. `triton.cdiv` costs the host a microsecond or two."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`, and at least 1."""
    return 1 << max(size - 1, 0).bit_length()


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` for `tl.dot`: TF32 only where torch's own setting allows it."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "ieee"


@functools.cache
def _properties(device: int) -> tuple[bool, int]:
    if device < 0:  # The interpreter follows Hopper's paths, on a small grid.
        return True, 2
    properties = torch.cuda.get_device_properties(device)
    return properties.major == 9, properties.multi_processor_count


def chip_of(tensor: Tensor) -> tuple[bool, int]:
    """Both `is_hopper` and `processors`."""
    return _properties(tensor.get_device())


def is_hopper(tensor: Tensor) -> bool:
    """Whether the device has TMA and 227 KB of shared memory. Others are held to 99 KB."""
    return _properties(tensor.get_device())[0]


def processors(tensor: Tensor) -> int:
    """The device's number of multiprocessors."""
    return _properties(tensor.get_device())[1]
