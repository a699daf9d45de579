"""Compiling and exporting once for every batch size and total."""

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._type.tensor import is_jagged
from ..ops._aten import AtenOnly
from ..ops._core import versions
from .trace import check_examples


@contextlib.contextmanager
def dynamic_sizes() -> Iterator[None]:
    """Within this, `torch.compile(dynamic=True)` makes one graph that serves every size.

    By default torch compiles again for sizes 0 and 1, and when two sizes that were equal differ.
    """
    inductor: Any = importlib.import_module("torch._inductor.config")
    # Inductor's choice of whether to pad a matmul would put a condition on the total.
    options: dict[str, Any] = {"shape_padding": False}
    if versions.KNOWN_TORCH:
        _mend_inductor_views()
        _keep_floats_static()
    if versions.INDUCTOR_NEEDS_SIZES:
        _mend_inductor_slices()
        options["triton.max_tiles"] = 1  # A grid of two axes divides by zero when one is empty.
    with _size_oblivious(True), inductor.patch(options):
        yield


def _size_oblivious(on: bool) -> Any:
    config: Any = importlib.import_module("torch.fx.experimental._config")
    return config.patch(backed_size_oblivious=on, use_duck_shape=False)


@functools.cache
def _keep_floats_static() -> None:
    """Treat a float as constant until it changes, as torch does without `dynamic=True`.

    Otherwise each call makes two tensors of every float, such as each layer's `alpha`.
    """
    builder: Any = importlib.import_module("torch._dynamo.variables.builder")
    config: Any = importlib.import_module("torch.fx.experimental._config")
    wrap = builder.VariableBuilder.wrap_symfloat

    def wrap_symfloat(*args: Any) -> Any:
        if not config.backed_size_oblivious:
            return wrap(*args)
        with builder.config.patch(assume_static_by_default=True):
            return wrap(*args)

    builder.VariableBuilder.wrap_symfloat = wrap_symfloat


@functools.cache
def _mend_inductor_views() -> None:
    """To view a slice of columns as heads, Inductor would ask whether there are two items."""
    fakes: Any = importlib.import_module("torch._subclasses.fake_impls")
    config: Any = importlib.import_module("torch.fx.experimental._config")
    compute = fakes._compute_stride

    def compute_stride(*sizes: Any, size_oblivious: bool = False) -> Any:
        strides = compute(*sizes, size_oblivious=True) if config.backed_size_oblivious else None
        return strides or compute(*sizes, size_oblivious=size_oblivious)

    fakes._compute_stride = compute_stride


@functools.cache
def _mend_inductor_slices() -> None:
    """Older Inductors fail to lower `offsets[1:]` while it may not ask whether that is in range."""
    lowerings = importlib.import_module("torch._inductor.lowering").lowerings
    lower = lowerings[torch.ops.aten.slice.Tensor]

    @functools.wraps(lower)
    def lower_with_guards(*args: Any, **kwargs: Any) -> Any:
        with _size_oblivious(False):
            return lower(*args, **kwargs)

    lowerings[torch.ops.aten.slice.Tensor] = lower_with_guards


def export(
    model: nn.Module | Callable[..., Any],
    example_args: Sequence[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    aten_only: bool = False,
) -> torch.export.ExportedProgram:
    """Export a module, a module's method or a function for every batch size and total, from 0 up.

    The program takes and returns what the model does, JaggedTensors included. Axes of plain
    tensors are dynamic too, unless the model fixes them. The shape of a JaggedTensor's items,
    dtypes and the device are the example's.

    Args:
        aten_only: Write jagged's operators as torch's own, so that the program loads without this
            package, and its AOTInductor package without Python. That is for inference, checks no
            offsets, and gives up the Triton kernels, which `jagged.package` keeps.
    """
    (args, kwargs), shapes = examples(example_args, example_kwargs)
    for leaf in pytree.tree_leaves((args, kwargs)):
        if type(leaf) in (int, float):
            warnings.warn(
                f"the argument {leaf} becomes a constant, and an AOTInductor package ignores any "
                "other value given for it; pass a tensor if it varies",
                stacklevel=2,
            )
    module = model if isinstance(model, nn.Module) and not aten_only else _Call(model, aten_only)
    return export_for_all_sizes(module, args, kwargs, shapes)


def examples(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """Copies of the example's `(args, kwargs)`, and which of their axes are to stay open."""
    check_examples(args)
    # Export makes one input of a tensor that comes twice, as shared offsets do.
    copies = pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone(), (tuple(args), dict(kwargs or {}))
    )
    shapes: Any = torch.export.ShapesCollection()
    auto = torch.export.Dim.AUTO
    for leaf in pytree.tree_leaves(copies, is_jagged):
        if is_jagged(leaf):
            shapes[leaf.values], shapes[leaf.offsets] = {0: auto}, {0: auto}
        elif isinstance(leaf, Tensor):
            # A later axis of size 1 may be there to be broadcast, which a dynamic one cannot be.
            shapes[leaf] = {axis: auto for axis, n in enumerate(leaf.shape) if n != 1 or not axis}
    return copies, shapes


def export_for_all_sizes(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> torch.export.ExportedProgram:
    with _size_oblivious(True):
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)


class _Call(nn.Module):
    """A module that holds `model`'s weights, and whose forward has the signature of its call."""

    def __init__(self, model: Callable[..., Any], aten_only: bool) -> None:
        super().__init__()
        self.model = getattr(model, "__self__", model)

        def forward(*args: Any, **kwargs: Any) -> Any:
            with AtenOnly() if aten_only else contextlib.nullcontext():
                return model(*args, **kwargs)

        forward.__signature__ = inspect.signature(getattr(model, "forward", model))  # type: ignore[attr-defined]
        self.forward = forward
