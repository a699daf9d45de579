"""Connects an operator's `save` and `backward`, which speak in names, to autograd's positions."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from .backend import backward_kernel
from .schema import Schema

_PLAIN = {type(None), bool, int, float, str, tuple}  # `isinstance` is slow to refuse them.
Saved = dict[str, Any]
Gradients = dict[str, Tensor | None]


def picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function that gives a tuple's entries at `places`, without a loop in Python."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def hooks(
    kind: Any, schema: Schema, differentiable: int | None
) -> tuple[Callable[..., None], Callable[..., Any]]:
    """The `setup_context` and the `backward` that `torch.library.register_autograd` takes."""
    places, kernel = schema.places, schema.places.get("kernel")
    tensor_places = [places[p.name] for p in schema.parameters if p.kind == "Tensor"]
    plain_places = [place for place in places.values() if place not in (*tensor_places, kernel)]
    # A whole call is kept as its tensors, its plain arguments and last its kernel.
    kept_order = [*tensor_places, *plain_places, kernel]
    tensors_of, plain_of = picker(tensor_places), picker(plain_places)
    in_order = picker([kept_order.index(place) for place in places.values()])
    save, differentiate = getattr(kind, "save", None), getattr(kind, "backward", None)
    taken = [*inspect.signature(differentiate).parameters] if differentiate else []
    wanted = taken[differentiable or schema.results :]  # After the gradients
    arguments = [(name, places[name]) for name in wanted if name in places and name != "kernel"]
    whole = "call" in wanted

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any, call: Any = None) -> None:
        if differentiable is not None:
            results = output if isinstance(output, tuple) else (output,)
            ctx.mark_non_differentiable(*results[differentiable:])
            ctx.set_materialize_grads(False)
        if differentiate is None:
            return
        saved = {} if save is None else save(call or schema.pack(inputs), output)
        for name, place in arguments:
            if name not in saved:
                saved[name] = inputs[place]
        names, tensors = [], []
        for name, value in saved.items():
            if type(value) not in _PLAIN and isinstance(value, Tensor):
                names.append(name)
                tensors.append(value)
                saved[name] = None
        request = None if kernel is None else backward_kernel(inputs[kernel])
        if whole:
            saved["call"] = (*plain_of(inputs), request)
            tensors += tensors_of(inputs)
        elif request is not None:
            saved["kernel"] = request
        ctx.save_for_backward(*tensors)
        ctx.kept = saved, names

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        count = len(needed)
        results: list[Tensor | None] = [None] * count
        if differentiable is not None:
            grads = grads[:differentiable]
            if not grads or grads[0] is None:
                return tuple(results)
        if differentiate is None:
            raise NotImplementedError("this jagged op has no second derivative")
        (saved, names), tensors = ctx.kept, ctx.saved_tensors
        saved, place = saved.copy(), 0
        for name in names:
            saved[name] = tensors[place]
            place += 1
        if whole:
            saved["call"] = schema.pack(in_order(tensors[place:] + saved["call"]))
        for name, grad in differentiate(*grads, **saved).items():
            # The dispatcher drops trailing arguments that are at their default.
            if (place := places[name]) < count and needed[place]:
                results[place] = grad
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
