"""Calling an operator's implementation directly, when the dispatcher would do nothing else.

A trip through the dispatcher and back into Python, twice with autograd, costs the host more than a
small op's checks, allocation and launch together. Anything that could observe or alter the call
(a trace, a mode, a subclass, autocast, `torch.func`, the profiler) still gets the operator.
"""

from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad, profiler

from . import versions
from .checks import REAL_TYPES
from .schema import Schema

# The exact Python types that the dispatcher would hand over unchanged, for each schema type.
_PLAIN: dict[str, tuple[type, ...]] = {
    "Tensor": REAL_TYPES,
    "int": (int,),
    "SymInt": (int,),
    "float": (float,),
    "bool": (bool,),
    "Scalar": (int, float, bool),
    "str": (str,),
    "SymInt[]": (torch.Size,),
}


class Shortcut:
    def __init__(self, name: str, kind: Any, schema: Schema, gradient: Any) -> None:
        self._allowed = [(*_PLAIN[p.kind], *[type(None)] * p.optional) for p in schema.parameters]
        self._tensors: dict[tuple[type, ...], list[int]] = {}
        run, pack = self._run, self._pack = kind.run, schema.pack
        self._run_with_grad = None
        if gradient is not None and versions.KNOWN_TORCH:
            setup, backward = gradient

            def forward(ctx: Any, *args: Any) -> Any:
                output = run(pack(args))
                setup(ctx, args, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            function: Any = type(f"jagged_{name}_", (torch.autograd.Function,), methods)
            function._backward_cls.apply = backward  # It would only look `backward` up.
            # `Function.apply` only adds what `torch.func` needs, and that never comes this way.
            self._run_with_grad = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def call(self, args: tuple[Any, ...]) -> Any:
        """The operator's results, or None if the dispatcher is needed."""
        if (
            not versions.KNOWN_TORCH
            or _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._is_any_autocast_enabled()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
            or profiler._is_profiler_enabled
            or forward_ad._current_level >= 0
        ):
            return None
        types = tuple(map(type, args))
        tensors = self._tensors.get(types)
        if tensors is None:
            tensors = self._tensors[types] = self._plain_tensors(types)
        if not tensors or args[tensors[0]].is_meta:
            return None
        needs_grad, recording = False, _C.is_grad_enabled()
        for position in tensors:
            tensor = args[position]
            if tensor.is_conj() or tensor.is_neg():
                return None
            if recording and tensor.requires_grad:
                needs_grad, recording = True, False
        if needs_grad:
            return self._run_with_grad and self._run_with_grad(*args)
        return self._run(self._pack(args))

    def _plain_tensors(self, types: tuple[type, ...]) -> list[int]:
        """Where the tensors are among arguments of these types; nowhere if any is not plain."""
        if not all(map(tuple.__contains__, self._allowed, types)):
            return []
        return [position for position, kind in enumerate(types) if issubclass(kind, Tensor)]
