"""Tracing through an operator, so that a compiled graph launches its kernels without Python.

That is right only if the operator does the same for every size. So it is first rehearsed on sizes
that refuse to be compared, and is left whole if it tries.
"""

import contextlib
import contextvars
import functools
import hashlib
import importlib
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from . import checks, versions

_LARGE = 2**24  # Elements in the example, from which the GPU's time hides the host's
# During a rehearsal, the kernels that would have been launched
rehearsal: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("", default=None)


def symbols(sizes: Any) -> set[Any]:
    leaves = pytree.tree_leaves(sizes)
    return {s for size in leaves if isinstance(size, SymInt) for s in size.node.expr.free_symbols}


def settled(call: Any) -> Any:
    """`call` with plain ints for the sizes that a trace has come to fix, as tile rules need."""

    views: dict[int, Tensor] = {}  # A tensor that is given twice stays one.

    def size(value: Any) -> Any:
        return int(value) if isinstance(value, SymInt) and not symbols(value) else value

    def argument(value: Any) -> Any:
        if isinstance(value, Tensor) and any(size(n) is not n for n in value.shape):
            return views.setdefault(id(value), value.view([*map(size, value.shape)]))
        return size(value)

    return pytree.tree_map(argument, call)


@contextlib.contextmanager
def _rehearsing(launches: list[str]) -> Iterator[None]:
    token, quiet = rehearsal.set(launches), logging.root.manager.disable
    logging.disable(logging.ERROR)  # torch logs each failure that it raises.
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield
    finally:
        logging.disable(quiet)
        rehearsal.reset(token)


def rehearse(call: Any, fixed: Mapping[Any, int], may_sync: bool) -> list[str] | Exception:
    """The kernels that `call` launches for all sizes but those `fixed`, or what stopped it."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env = ShapeEnv(allow_scalar_outputs=may_sync, allow_dynamic_output_shape_ops=may_sync)
    unknown = dict(fixed)

    def size(value: Any) -> Any:
        if not isinstance(value, SymInt):
            return value
        for symbol in symbols(value) - unknown.keys():
            fresh = env.create_unbacked_symint()
            torch._check(fresh >= 0)
            unknown[symbol] = fresh.node.expr
        expression = value.node.expr.subs(unknown, simultaneous=True)
        return env.create_symintnode(expression, hint=None)

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return size(value)
        shape, strides = [*map(size, value.shape)], [*map(size, value.stride())]
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    launches: list[str] = []
    try:
        with _rehearsing(launches), FakeTensorMode(shape_env=env):
            with env.ignore_fresh_unbacked_symbols():
                pytree.tree_map(stand_in, call).run()
    except Exception as error:
        return error
    return launches


def on_gpu(args: Collection[Any]) -> bool:
    return any(isinstance(x, Tensor) and x.is_cuda for x in args)


def _compiling_inference(args: Collection[Any]) -> bool:
    """Whether `torch.compile` is at work, for a GPU, on a call that was made with gradients off."""
    if not versions.KNOWN_TORCH or not on_gpu(args) or torch.compiler.is_exporting():
        return False
    context = torch._guards.TracingContext.try_get()
    state = {} if context is None else context.global_context.global_state
    return "grad_enabled" in state and not state["grad_enabled"][1]


@contextlib.contextmanager
def _guarding() -> Iterator[None]:
    token = checks.guarding.set(True)
    try:
        yield
    finally:
        checks.guarding.reset(token)


def _checked() -> bool:
    return os.environ.get("JAGGED_CHECK") == "1"


def _gains_by_tracing(call: Any) -> bool:
    """A call that reads its offsets needs Python, and so do the kernels that suit a large one."""
    if getattr(call, "sync", False) or _checked():
        return False
    data = next(leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)).numel()
    return ((data.node.hint or 0) if isinstance(data, SymInt) else data) < _LARGE


def _decompose(definition: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    call = None if kwargs else definition.schema.named(args)
    if call and _compiling_inference(args) and _gains_by_tracing(call):
        launches = rehearse(call, {}, may_sync=False)
        has_kernels = "kernel" in definition.schema.places
        if isinstance(launches, list) and (launches or (definition.exportable and not has_kernels)):
            with mode, _guarding():
                return settled(call).run()
    return mode.__torch_dispatch__(op, types, args, kwargs)


@functools.cache
def _source_hash() -> str:
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_opened: set[str] = set()


def fake(name: str, definition: Any, library: Any, *args: Any) -> Any:
    """An operator's fake results. If it may be traced through next, this prepares for that."""
    call = definition.schema.named(args)
    if not _compiling_inference(args):
        return call.fake()
    # torch's cache knows an operator by its name, and would go on serving an older release's code.
    config: Any = importlib.import_module("torch._inductor.config")
    keys = config.unsafe_marked_cacheable_functions
    config.unsafe_marked_cacheable_functions = keys | {"jagged": f"{_source_hash()} {_checked()}"}
    if name not in _opened:
        _opened.add(name)
        rule = functools.partial(_decompose, definition)
        torch.library.register_torch_dispatch(name, FunctionalTensorMode, rule, lib=library)
    with _guarding():  # This also fixes the widths that the weights imply.
        return call.fake()
