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

from .._core.versions import bare_launcher

_PLAIN_SHARED = 48 * 1024  # A kernel must ask for more shared memory than this.
_OWN_SHARED = 4 * 1024  # The most that a kernel here declares for itself, unseen by Triton
_SETUP = 13  # The arguments of Triton 3.6's C function that come before the kernel's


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
    """What launches a compiled kernel, and its arguments between the stream and the kernel's."""
    run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    if bare_launcher(triton.__version__) and not (
        run.global_scratch_size or run.profile_scratch_size
    ):
        options = (run.launch_cooperative_grid, run.launch_pdl, None, None)
        launch = _encoding(run.launch, len(compiled.src.signature))
        return launch, (compiled.function, *options, *metadata)
    return run, (compiled.function, *metadata)


def _encoding(launch: Any, count: int) -> Callable[..., None]:
    """Triton 3.6's `launch` for `count` arguments, less its loop that looks for TMA descriptors."""
    if inspect.isbuiltin(launch):
        return launch
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    found = inspect.getclosurevars(launch).nonlocals
    names = [f"x{place}" for place in range(_SETUP + count)]
    values = names.copy()
    places = sorted(found["tensordesc_indices"])
    for place, form in zip(places, found["tensordesc_meta"], strict=True):
        x, kind = names[_SETUP + place], TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]]
        tile = f"{form['swizzle']}, {form['elem_size']}, {kind}, {tuple(form['block_size'])}"
        encoded = f"encode({x}.base.data_ptr(), {tile}, {x}.shape, {x}.strides, 0)"
        values[_SETUP + place] = f"{encoded}, *{x}.shape, *{x}.strides"
    encode = triton.runtime.driver.active.utils.fill_tma_descriptor
    source = f"lambda {', '.join(names)}: launch({', '.join(values)})"
    return eval(source, {"launch": found["launcher"], "encode": encode})


def leave_room(compiled: Any) -> None:
    """Make Triton ask for more shared memory where only a kernel's own would pass the limit."""
    if compiled is not None and 0 <= _PLAIN_SHARED - compiled.metadata.shared < _OWN_SHARED:
        # Loading reads this field. The size at a launch was packed when it compiled.
        compiled.metadata = compiled.metadata._replace(shared=_PLAIN_SHARED + 1)
