"""Connects an operator's `save` and `backward`, which speak in names, to autograd's positions."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from .backend import backward_kernel
from .schema import Schema

Saved = dict[str, Any]
Gradients = dict[str, Tensor | None]


def hooks(
    kind: Any, schema: Schema, differentiable: int | None
) -> tuple[Callable[..., None], Callable[..., Any]]:
    """The `setup_context` and the `backward` that `torch.library.register_autograd` takes."""
    places, kernel = schema.places, schema.places.get("kernel")
    tensor_places = [places[p.name] for p in schema.parameters if p.kind == "Tensor"]
    save, differentiate = getattr(kind, "save", None), getattr(kind, "backward", None)
    taken = [*inspect.signature(differentiate).parameters] if differentiate else []
    wanted = taken[differentiable or schema.results :]  # After the gradients
    arguments = [(name, places[name]) for name in wanted if name in places and name != "kernel"]
    whole = "call" in wanted

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if differentiable is not None:
            results = (output,) if isinstance(output, Tensor) else output
            ctx.mark_non_differentiable(*results[differentiable:])
            ctx.set_materialize_grads(False)
        if differentiate is None:
            return
        saved = {} if save is None else save(schema.pack(inputs), output)
        for name, place in arguments:
            saved.setdefault(name, inputs[place])
        names, tensors = [], []
        for name, value in saved.items():
            if isinstance(value, Tensor):
                names.append(name)
                tensors.append(value)
                saved[name] = None
        if whole:
            saved["call"] = rest = list(inputs)
            for place in tensor_places:
                tensors.append(rest[place])
                rest[place] = None
            if kernel is not None:
                rest[kernel] = backward_kernel(rest[kernel])
        elif kernel is not None:
            saved["kernel"] = backward_kernel(inputs[kernel])
        ctx.save_for_backward(*tensors)
        ctx.kept = saved, names

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        results: list[Tensor | None] = [None] * len(needed)
        if differentiable is not None:
            grads = grads[:differentiable]
            if not grads or grads[0] is None:
                return tuple(results)
        if differentiate is None:
            raise NotImplementedError("this jagged op has no second derivative")
        (saved, names), tensors = ctx.kept, iter(ctx.saved_tensors)
        saved = saved.copy()
        for name in names:
            saved[name] = next(tensors)
        if whole:
            args = saved["call"].copy()
            for place in tensor_places:
                args[place] = next(tensors)
            saved["call"] = schema.pack(tuple(args))
        for name, grad in differentiate(*grads, **saved).items():
            # The dispatcher drops trailing arguments that are at their default.
            if places[name] < len(needed) and needed[places[name]]:
                results[places[name]] = grad
        return tuple(results)

    return setup, backward


def refusing_tangents(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """An autograd kernel that raises where torch would drop a forward-mode tangent in silence."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            for tensor in args:
                if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor)[1] is not None:
                    raise NotImplementedError(
                        f"jagged's {name} has no forward-mode derivative; use torch.autograd.grad"
                    )
        return kernel(*args, **kwargs)

    return checked
