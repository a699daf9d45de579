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

from .._core.checks import is_traced
from .._core.sizes import certain
from .._core.versions import bare_launcher, known_triton
from .groups import flat_entry, is_group
from .hashes import steady_hash

# Most of Triton's launch is choosing a compiled kernel. On these versions, the choice is kept here.
KNOWN_TRITON = known_triton(triton.__version__)
_OPTIONS = {"enable_fp_fusion": True}  # Triton means to turn its default off.
_MOST_VARIANTS = 1024
_PLAIN_SHARED = 48 * 1024  # A kernel must ask for more shared memory than this.
_OWN_SHARED = 4 * 1024  # The most that a kernel here declares for itself, unseen by Triton


class _Thread(threading.local):
    has_context = False  # A descriptor needs CUDA's context, which a new thread lacks.


_thread = _Thread()


class Constants(dict[str, Any]):
    """A launch's constants, made once and never changed, so that their identity stands for them."""

    __hash__ = object.__hash__  # type: ignore[assignment]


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
        self._flatten = None
        if any(map(is_group, _annotations(function).values())):
            function, self._flatten = flat_entry(function, jit)
        kinds = _annotations(function)
        scalar = [kind is tl.int64 or kind is tl.float32 for kind in kinds.values()]
        self._pointers = scalar.index(True)
        self._strides = self._pointers + sum(scalar)
        assert all(scalar[self._pointers : self._strides]), "scalars must stand together"
        self._constants = [name for name, kind in kinds.items() if kind is tl.constexpr]
        self._readers: dict[tuple[type, ...], Callable[..., Any]] = {}
        self._variants: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        scalars = list(kinds)[self._pointers : self._strides]
        self.jit = jit(function, do_not_specialize=scalars)

    def __call__(self, programs: int, /, *given: Any, **constants: Any) -> None:
        self.launch(programs, given, constants)

    def launch(self, programs: int, given: tuple[Any, ...], constants: dict[str, Any]) -> None:
        """The same call, at less cost to the host if `constants` are cached `Constants`."""
        args = given if self._flatten is None else self._flatten(given)
        if type(args[0]) is not Tensor and is_traced(args[0]):
            importlib.import_module(f"{__package__}.traced").launch(self, programs, args, constants)
            return
        device = args[0].get_device()
        if device < 0:
            self._interpret(programs, args, constants)
            return
        if not programs:
            return
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self.launch(programs, given, constants)
            return
        types = tuple(map(type, args[: self._pointers]))
        read = self._readers.get(types)
        if read is None:
            read = self._readers[types] = _reader(types, self._strides, len(args))
        traits, values = read(*args)
        fixed = constants if type(constants) is Constants else (*constants, *constants.values())
        key = (device, read, traits, fixed)
        if (variant := self._variants.get(key)) is not None:
            run, setup, tail = variant
            run(programs, 1, 1, torch._C._cuda_getCurrentRawStream(device), *setup, *values, *tail)
            return
        if KNOWN_TRITON:
            _leave_room(self.compile(given, constants))
        compiled = self.jit[(programs,)](*args, **constants, **_OPTIONS)
        if KNOWN_TRITON and compiled is not None:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            tail = [constants.get(name) for name in self._constants]
            self._variants[key] = (*_entry_point(compiled), tail)

    def compile(self, given: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        """Compile what a launch with these would run."""
        steady_hash(self.jit)
        args = given if self._flatten is None else self._flatten(given)
        with torch.cuda.device(args[0].get_device()):
            compiled = self.jit.warmup(*args, grid=(1,), **constants, **_OPTIONS)
        if compiled is not None and bare_launcher(triton.__version__):
            # Each kernel has a launcher of its own, which the C compiler puts in Triton's cache.
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
        return compiled

    def _interpret(self, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        if programs:
            self.jit[(programs,)](*args, **constants)


def _reader(types: tuple[type, ...], strides: int, count: int) -> Callable[..., Any]:
    """A function of `count` arguments, which start with pointers of these types.

    It gives the traits that Triton compiles for, and the arguments with tensors as addresses. It is
    written out because a loop over them would double the cost of a launch.
    """
    names = [f"x{place}" for place in range(count)]
    context, traits, values = [], names[strides:], names.copy()
    for place, (name, kind) in enumerate(zip(names, types, strict=False)):
        if issubclass(kind, Tensor):
            traits += [f"{name}.dtype", f"(at_{name} := {name}.data_ptr()) & 15 == 0"]
            values[place] = f"at_{name}"
        elif kind is not type(None):
            context = [f"thread.has_context or enter({name})"]
            traits += [f"{name}.base.dtype", f"*{name}.block_shape"]
    source = f"lambda {', '.join(names)}: (({', '.join(context + traits)}), ({', '.join(values)}))"
    return eval(source, {"thread": _thread, "enter": _enter_context})


def _enter_context(descriptor: Any) -> bool:
    torch.cuda.set_device(descriptor.base.get_device())
    _thread.has_context = True
    return True


def _entry_point(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What launches a compiled kernel, and its arguments between the stream and the kernel's."""
    run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    if bare_launcher(triton.__version__) and not (
        run.global_scratch_size or run.profile_scratch_size
    ):
        options = (run.launch_cooperative_grid, run.launch_pdl, None, None)
        return run.launch, (compiled.function, *options, *metadata)
    return run, (compiled.function, *metadata)


def _leave_room(compiled: Any) -> None:
    """Make Triton ask for more shared memory where only a kernel's own would pass the limit."""
    if compiled is not None and 0 <= _PLAIN_SHARED - compiled.metadata.shared < _OWN_SHARED:
        # Loading reads this field. The size at a launch was packed when it compiled.
        compiled.metadata = compiled.metadata._replace(shared=_PLAIN_SHARED + 1)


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


def is_hopper(tensor: Tensor) -> bool:
    """Whether the device has TMA and 227 KB of shared memory. Others are held to 99 KB."""
    return _properties(tensor.get_device())[0]


def processors(tensor: Tensor) -> int:
    """The device's number of multiprocessors."""
    return _properties(tensor.get_device())[1]
