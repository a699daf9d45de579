"""Compiling and exporting once for every batch size and total."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ._flat import check_examples


@contextlib.contextmanager
def dynamic_sizes() -> Iterator[None]:
    """Within this, `torch.compile(dynamic=True)` makes one graph that serves every size.

    By default torch compiles again for sizes 0 and 1, and when two sizes that were equal differ.
    """
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True, use_duck_shape=False):
        yield


def export(
    model: nn.Module | Callable[..., Any],
    example_args: Sequence[Any],
    example_kwargs: Mapping[str, Any] | None = None,
) -> torch.export.ExportedProgram:
    """Export a module, a module's method or a function for every batch size and total, from 0 up.

    The program takes and returns what the model does, JaggedTensors included. Each tensor's first
    axis is dynamic unless the model fixes it; other axes, dtypes and the device are the example's.
    """
    check_examples(example_args)
    # Export makes one input of a tensor that comes twice, as shared offsets do.
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone(), (tuple(example_args), dict(example_kwargs or {}))
    )
    shapes = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, Tensor) and leaf.ndim:
            shapes[leaf] = {0: torch.export.Dim.AUTO}
    module = model if isinstance(model, nn.Module) else _Call(model)
    with dynamic_sizes():
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner = getattr(function, "__self__", None)
        self.forward = function  # type: ignore[method-assign]
