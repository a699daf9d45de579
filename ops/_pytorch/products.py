"""Products of each item with its row's entry."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._core.checks import on_host
from .._core.rows import item_rows, trusted
from .._core.tensors import accumulator
from .memory import about_to_fill

_CACHED = 2**18  # Elements that a CPU's cache holds, with room for a temporary


def _in_parts(out: Tensor, values: Tensor, offsets: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """The result, the values and each item's row: on a CPU, in parts that stay in the cache."""
    whole = (out, values, item_rows(trusted(offsets, out.shape[0]), out.shape[0]))
    if not on_host(out):
        return [whole]
    about_to_fill(out)
    step = max(_CACHED * len(values) // values.numel(), 1)
    return zip(*(tensor.split(step) for tensor in whole), strict=True)


def multiply(out: Tensor, values: Tensor, offsets: Tensor, entries: Tensor) -> None:
    for products, items, rows in _in_parts(out, values, offsets):
        if on_host(out) and entries.shape[1:] == out.shape[1:] and entries.dtype == out.dtype:
            torch.index_select(entries, 0, rows, out=products).mul_(items)
        else:
            products.copy_(items * entries.index_select(0, rows))


def dot(out: Tensor, values: Tensor, offsets: Tensor, vectors: Tensor) -> None:
    vectors = vectors.to(accumulator(out.dtype))
    for sums, items, rows in _in_parts(out, values, offsets):
        terms = vectors.index_select(0, rows).mul_(items)
        sums.copy_(terms.unflatten(1, (out.shape[1], -1)).sum(2))
