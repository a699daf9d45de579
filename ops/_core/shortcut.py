"""Calling an operator's implementation directly, when the dispatcher would do nothing else.

A trip through the dispatcher and back into Python, twice with autograd, costs the host more than a
small op's checks, allocation and launch together. Anything that could observe or alter the call
(a trace, a mode, a subclass, autocast, `torch.func`, the profiler) still gets the operator.
"""

from collections.abc import Callable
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


def _below_autograd(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`run`, whose torch ops skip autograd's bookkeeping. That is a third of what a view costs."""

    def guarded(call: Any) -> Any:
        with _C._AutoDispatchBelowADInplaceOrView():
            return run(call)

    return guarded


class Shortcut:
    def __init__(
        self, name: str, kind: Any, schema: Schema, gradient: Any, composite: bool
    ) -> None:
        self._allowed = [(*_PLAIN[p.kind], *[type(None)] * p.optional) for p in schema.parameters]
        self._tests: dict[tuple[type, ...], Callable[[Any], bool | None]] = {}
        run, pack = self._run, self._pack = kind.run, schema.pack
        if composite:
            run = self._run = _below_autograd(run)
        self._run_with_grad = None
        if gradient is not None and versions.KNOWN_TORCH:
            setup, backward = gradient

            def forward(ctx: Any, *args: Any) -> Any:
                call = pack(args)
                output = run(call)
                setup(ctx, args, output, call)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            function: Any = type(f"jagged_{name}_", (torch.autograd.Function,), methods)
            function._backward_cls.apply = backward  # It would only look `backward` up.
            # `Function.apply` only adds what `torch.func` needs, and that never comes this way.
            self._run_with_grad = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def call(self, args: tuple[Any, ...], named: Any) -> Any:
        """The results, or None if the dispatcher is needed. `named` is `args` packed, or None."""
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
        test = self._tests.get(types)
        if test is None:
            test = self._tests[types] = self._test(types)
        needs_grad = test(args)
        if needs_grad is None:
            return None
        if needs_grad:
            return self._run_with_grad and self._run_with_grad(*args)
        return self._run(named or self._pack(args))

    def _test(self, types: tuple[type, ...]) -> Callable[[Any], bool | None]:
        """Tells whether arguments of these types need a gradient, or None if any is not plain.

        It is written out, as a loop over the tensors would cost as much as reading them.
        """
        tensors = [f"args[{place}]" for place, kind in enumerate(types) if issubclass(kind, Tensor)]
        if not tensors or not all(map(tuple.__contains__, self._allowed, types)):
            return lambda args: None
        lazy = " or ".join(f"{x}.is_conj() or {x}.is_neg()" for x in tensors)
        learned = " or ".join(f"{x}.requires_grad" for x in tensors)
        test = f"None if {tensors[0]}.is_meta or {lazy} else recording() and ({learned})"
        return eval(f"lambda args: {test}", {"recording": _C.is_grad_enabled})
