"""Replacing jagged's operators by torch's own while a model is exported."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core.define import DEFINED


@functools.singledispatch
def aten_form(call: Any) -> Any:
    """An operator's results. A form is registered for the NamedTuple of its arguments."""
    return NotImplemented


class AtenOnly(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for kind in types:
            if not issubclass(kind, Tensor):  # A JaggedTensor calls operators, which this must see.
                with self:
                    return kind.__torch_function__(func, types, args, kwargs)
        name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None)
        if name not in DEFINED:
            return func(*args, **(kwargs or {}))
        return self.replace(name, DEFINED[name].schema.named(tuple(args)))

    def replace(self, name: str, call: Any) -> Any:
        schema, exportable, _ = DEFINED[name]
        arguments = list(schema.flatten(call))
        if "kernel" in schema.places:
            arguments[schema.places["kernel"]] = "pytorch"
        call = schema.pack(tuple(arguments))
        # Outside an export, autograd would object to how the PyTorch back end fills its results.
        with contextlib.nullcontext() if torch.compiler.is_exporting() else torch.no_grad():
            results = call.run() if exportable else aten_form(call)
        if results is NotImplemented:
            name = name.removeprefix("jagged::")
            raise NotImplementedError(f"aten_only is for inference, and has no form of {name}")
        return results
