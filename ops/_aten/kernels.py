"""Replacing jagged's operators by their kernels' launches while a model is packaged."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._core import inline
from .._core.backend import backward_kernel
from .._core.define import DEFINED
from .._core.inline import rehearse, settled, symbols
from .mode import AtenOnly


class KernelsOnly(AtenOnly):
    """Where an operator launches no Triton kernel, it still takes its ATen form."""

    def replace(self, name: str, call: Any) -> Any:
        schema, _, autocast = DEFINED[name]
        args = schema.flatten(call)
        device = next(x.device.type for x in args if isinstance(x, Tensor))
        if torch.is_autocast_enabled(device):
            with torch.autocast(device, torch.get_autocast_dtype(device), enabled=False):
                return autocast(lambda *cast: self.replace(name, schema.pack(cast)), device, *args)
        if _may_use_triton(call):
            launches = _fix_widths(call)
            if isinstance(launches, Exception):
                message = f"{name} is packaged in its ATen form, as Triton cannot serve that call"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            elif launches:
                return settled(call).run()
        return super().replace(name, call)


def _may_use_triton(call: Any) -> bool:
    asked = backward_kernel(getattr(call, "kernel", "pytorch"))
    return inline.on_gpu(pytree.tree_leaves(call)) and not asked.endswith("pytorch")


def _by_symbol(sizes: Any) -> dict[Any, Any]:
    """Those of `sizes` that are one symbol, whose value the example gives."""
    open_sizes = [size for size in sizes if symbols(size) and size.node.hint is not None]
    return {size.node.expr: size for size in open_sizes if size.node.expr.is_symbol}


def _fix_widths(call: Any) -> list[str] | Exception:
    """Rehearse `call`, and hold to the example's the sizes that its kernels are compiled for."""
    launches = rehearse(call, {}, may_sync=True)
    if isinstance(launches, list):
        return launches
    tensors = [x for x in pytree.tree_leaves(call) if isinstance(x, Tensor)]
    # The first axes of the data and of its offsets and indices count rows or items.
    counted = [tensors[0], *(x for x in tensors if not x.is_floating_point())]
    counts = _by_symbol(size for x in counted for size in x.shape[:1])
    widths = _by_symbol(size for x in tensors for size in x.shape)
    fixed = {key: size.node.hint for key, size in widths.items() if key not in counts}
    launches = rehearse(call, fixed, may_sync=True)
    if isinstance(launches, list):
        for symbol, hint in list(fixed.items()):
            del fixed[symbol]
            if isinstance(rehearse(call, fixed, may_sync=True), Exception):
                fixed[symbol] = hint
                torch._check(widths[symbol] == hint)
    return launches
