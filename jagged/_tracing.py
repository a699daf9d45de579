"""What `JaggedTensor` methods need to know while they are being traced."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy


def is_concrete(*tensors: Any) -> bool:
    """Whether these are real tensors in eager code, whose contents Python may read."""
    if torch.compiler.is_compiling():
        return False
    return all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)


def may_be_jagged(value: Any) -> bool:
    """Whether `value` is an FX Proxy that could stand for a whole JaggedTensor.

    Stock tracers make one Proxy of a JaggedTensor argument. A tracer that expands such arguments
    says so with a true `expands_jagged` attribute.
    """
    if not isinstance(value, Proxy) or getattr(value.tracer, "expands_jagged", False):
        return False
    return value.node.type is not Tensor and value.node.op != "get_attr"


def defer(method: str, proxy: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Record a method call whole, so that it sees its operands' types when the graph runs."""
    return proxy.tracer.create_proxy("call_method", method, args, kwargs)
