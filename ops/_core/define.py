"""Registration of the `torch.ops.jagged` operators.

Saved graphs name these operators, so a released schema may only gain trailing arguments that
have defaults. Those whose name ends in `_backward` are private, and may change.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Proxy

from . import inline
from .autograd import Gradients, Saved, hooks, refusing_tangents
from .schema import Scalar, Schema, Shape, Size
from .shortcut import Shortcut

__all__ = ["Gradients", "Saved", "Scalar", "Shape", "Size", "define", "dynamic_size"]


class _Library(torch.library.Library):
    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        fn = refusing_tangents(op_name, fn) if dispatch_key == "Autograd" else fn
        super().impl(op_name, fn, dispatch_key, **options)


_LIBRARY = _Library("jagged", "DEF")
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(
    torch._C.DispatchKey.AutocastCUDA
)


class Definition(NamedTuple):
    schema: Schema
    exportable: bool
    autocast: Callable[..., Any]  # `(function, device, *args)` calls it with what autocast gives.


DEFINED: dict[str, Definition] = {}  # By qualified name, such as "jagged::bmm"


def define(
    name: str,
    kind: Any,
    *,
    differentiable: int | None = None,
    lower: tuple[str, ...] = (),
    promote: tuple[str, ...] = (),
    exportable: bool = False,
    composite: bool = False,
    retyped: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Register an operator, and return a function that calls it with the fields of `kind`.

    `kind` is a NamedTuple of the arguments, from whose annotations the schema is read. Its methods:

    - `run()` and `fake()` both check the arguments, as no Proxy reaches them, and return new
      contiguous tensors that are not views. Autocast is off inside them.
    - `backward(*grads, **saved)`, a static method, returns gradients by their arguments' names. It
      is given the arguments that its parameters name, or as `call` all of them, and else `kernel`.
    - `save(output)` may return more for it by name, also in an argument's place.
    - `check()` may hold the checks of a backward operator. A plain eager call skips them, as the
      forward and autograd have checked all that a backward is given. With it, `run` may give None
      for an absent argument's gradient, which for the dispatcher becomes an empty tensor.

    Args:
        differentiable: How many of the first results have gradients, if not all.
        lower: Arguments that take the autocast dtype, as a matmul's do.
        promote: Arguments that under autocast take the widest dtype among them.
        exportable: `run` on the PyTorch back end can be traced, so it is the ATen form too.
        composite: `run` calls many torch ops, so an eager call gains by switching autograd off.
        retyped: Other annotations for some fields, to make an overload, named `operator.overload`.
    """
    schema = Schema(kind, retyped or {})
    base, _, overload = name.partition(".")
    _LIBRARY.define(name + schema.text, tags=(torch.Tag.pt2_compliant_tag,))

    def run(*args: Any) -> Any:
        call = schema.named(args)
        if not hasattr(kind, "check"):
            return call.run()
        call.check()
        if isinstance(results := call.run(), tuple):
            return tuple(args[0].new_empty(0) if x is None else x for x in results)
        return results

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    qualified = f"jagged::{name}"
    cast = [schema.places[field] for field in lower or promote]
    definition = Definition(schema, exportable, functools.partial(_autocast, cast, bool(promote)))
    fake = functools.partial(inline.fake, qualified, definition, _LIBRARY)
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    gradient = None
    if hasattr(kind, "backward") or base.endswith("_backward") or differentiable == 0:
        gradient = setup, backward = hooks(kind, schema, differentiable)
        torch.library.register_autograd(qualified, backward, setup_context=setup, lib=_LIBRARY)
    # TorchScript can call a packet, but not one of its overloads.
    packet = getattr(torch.ops.jagged, base)
    operator = getattr(packet, overload or "default")
    DEFINED.setdefault(f"jagged::{base}", definition)
    for device in ("cpu", "cuda"):
        under_autocast = functools.partial(definition.autocast, operator, device)
        _LIBRARY.impl(name, under_autocast, f"Autocast{device.upper()}")

    directly = Shortcut(base, kind, schema, gradient, composite).call
    numbers = [p.name for p in schema.parameters if p.kind in ("float", "Scalar")]
    flatten: Any = schema.flatten if schema.grouped else tuple
    count = -1 if schema.grouped else len(schema.parameters)

    def call(*args: Any, **named: Any) -> Any:
        packed = None
        if len(args) != count:
            packed = kind(*args, **named)
            args = flatten(packed)
        if not is_compiling() and (results := directly(args, packed)) is not None:
            return results
        for number in numbers:
            _refuse_learned(number, args[schema.places[number]])
        try:
            return packet(*args)
        except (RuntimeError, AttributeError):
            _check_types(schema, args)
            raise

    return call


def dynamic_size(size: int | None = None) -> int:
    """In a fake implementation: `size`, or if None a new size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size() if size is None else size  # type: ignore[return-value]


def _autocast(places: list[int], widest: bool, operator: Any, device: str, *args: Any) -> Any:
    arguments = list(args)
    given = [place for place in places if place < len(args) and args[place] is not None]
    narrow = [n for n in given if args[n].is_floating_point() and args[n].dtype != torch.float64]
    dtype = torch.get_autocast_dtype(device)
    if widest:
        dtype = functools.reduce(torch.promote_types, (args[place].dtype for place in given))
        narrow = narrow if narrow == given else []
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        for place in narrow:
            arguments[place] = args[place].to(dtype)
        return operator(*arguments)


def _refuse_learned(name: str, value: Any) -> None:
    """The dispatcher would read a tensor as a number, and so cut off its gradient."""
    if isinstance(value, Proxy) and value.node.op == "get_attr":
        value = dict(value.tracer.root.named_parameters()).get(value.node.target)  # type: ignore[attr-defined]
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"{name} must be a number, got a tensor that requires a gradient, which it would not "
            "get; apply it to the op's input or result instead"
        )


_PYTHON_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "Tensor": ("Tensor", (Tensor,)),
    "int": ("int", (int, torch.SymInt)),
    "SymInt": ("int", (int, torch.SymInt)),
    "float": ("float", (int, float, torch.SymFloat)),
    "Scalar": ("number", (int, float, complex)),
    "str": ("str", (str,)),
    "SymInt[]": ("List[int]", (list, tuple)),
}


def _check_types(schema: Schema, args: tuple[Any, ...]) -> None:
    """After a failed call, raise a TypeError if an argument of the wrong type was the cause."""
    for parameter, value in zip(schema.parameters, args, strict=True):
        if parameter.kind not in _PYTHON_TYPES or (parameter.optional and value is None):
            continue
        wording, allowed = _PYTHON_TYPES[parameter.kind]
        if not isinstance(value, (Proxy, *allowed)):
            raise TypeError(
                f"{parameter.name} must be of type {wording}, got {type(value).__name__}"
            ) from None
