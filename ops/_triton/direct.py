"""Calling a compiled kernel without Triton's own launch, on the releases that are known.

The functions made here are written out, as a loop over the arguments would double a launch's cost.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from .._core.versions import own_launchers

_PLAIN_SHARED = 48 * 1024  # A kernel must ask for more shared memory than this.
_OWN_SHARED = 4 * 1024  # The most that a kernel here declares for itself, unseen by Triton
_GRID_AND_STREAM = 4  # A launch's first arguments


class _Thread(threading.local):
    has_context = False  # A descriptor needs CUDA's context, which a new thread lacks.


_thread = _Thread()
_READ_POINTER = """
    if {x} is None:
        {x}_trait = None
    elif isinstance({x}, Tensor):
        {x}_trait, {x} = {x}.dtype, {x}.data_ptr()
        if {x} & 15:
            {x}_trait = {x}_trait, "unaligned"
    else:
        thread.has_context or enter({x})
        {x}_trait = {x}.base.dtype, *{x}.block_shape"""


def reader(unpacking: str, names: list[str], pointers: int, strides: int) -> Callable[..., Any]:
    """A function of a kernel's arguments, which `unpacking` turns into `names`.

    It gives the traits that Triton compiles for, and the flat arguments with tensors as addresses.
    The first `pointers` are pointers, and those from `strides` on are column strides.
    """
    traits = [f"{name}_trait" for name in names[:pointers]] + names[strides:]
    source = f"def read(given):\n    {unpacking}, = given"
    source += "".join(_READ_POINTER.format(x=name) for name in names[:pointers])
    source += f"\n    return ({', '.join(traits)},), ({', '.join(names)},)"
    scope: dict[str, Any] = {"Tensor": Tensor, "thread": _thread, "enter": _enter_context}
    exec(source, scope)
    return scope["read"]


def _enter_context(descriptor: Any) -> None:
    torch.cuda.set_device(descriptor.base.get_device())
    _thread.has_context = True


def entry_point(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What launches a compiled kernel, and its arguments between the stream and the kernel's.

    It goes straight to Triton's C function, unless the kernel needs more of Triton's Python.
    """
    run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    needs = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if any(getattr(run, x, 0) for x in needs):
        return run, (compiled.function, *metadata)
    options, scratch = (run.launch_cooperative_grid, run.launch_pdl), (None, None)
    utils, packed = triton.runtime.driver.active.utils, not own_launchers(triton.__version__)
    if packed:
        types = (run.arg_annotations, run.kernel_signature)
        setup: tuple[Any, ...] = (compiled.function, *options, *metadata, *scratch, *types)
        launch, encode = utils.launch, utils.fill_tma_descriptor_tiled
    else:
        setup = (compiled.function, *options, *scratch, *metadata)
        if inspect.isbuiltin(run.launch):  # The kernel takes no descriptor.
            return run.launch, setup
        launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
        encode = utils.fill_tma_descriptor
    source = _launch_source(compiled, _GRID_AND_STREAM + len(setup), packed)
    return eval(source, {"launch": launch, "encode": encode}), setup


def _launch_source(compiled: Any, leading: int, packed: bool) -> str:
    """A lambda that calls `launch`, and `encode` on each TMA descriptor.

    The kernel's arguments follow `leading` others. If `packed`, they go in as one list.
    """
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    kinds = {f"x{place}": kind for place, kind in enumerate(compiled.src.signature.values())}
    values = {x: x for x in kinds}
    described = [x for x, kind in kinds.items() if str(kind).startswith("tensordesc")]
    for x, form in zip(described, compiled.metadata.tensordesc_meta or (), strict=True):
        kind = TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]]
        tile = f"{form['swizzle']}, {form['elem_size']}, {kind}, {tuple(form['block_size'])}"
        encoded = f"encode({x}.base.data_ptr(), {tile}, {x}.shape, {x}.strides, 0)"
        values[x] = f"{encoded}, *{x}.shape, *{x}.strides"
    others, own = ", ".join(f"s{place}" for place in range(leading)), ", ".join(values.values())
    return f"lambda {others}, {', '.join(kinds)}: launch({others}, {f'[{own}]' if packed else own})"


def leave_room(compiled: Any) -> None:
    """Make Triton ask for more shared memory where only a kernel's own would pass the limit."""
    if compiled is not None and 0 <= _PLAIN_SHARED - compiled.metadata.shared < _OWN_SHARED:
        # Loading reads this field. The size at a launch was packed when it compiled.
        compiled.metadata = compiled.metadata._replace(shared=_PLAIN_SHARED + 1)
