"""Sorting within rows, and searching rows that are sorted. NaN is greatest in both."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends
from ._core.define import Size, define, dynamic_size

_ORDER = Backends("order", triton=None)


def _check_numbers(name: str, values: Tensor) -> None:
    if values.ndim != 1:
        raise ValueError(
            f"{name} must hold one number for each item, got shape {list(values.shape)}"
        )
    if values.is_complex():
        raise TypeError(f"{name} must be real to have an order, got {values.dtype}")
    if values.is_floating_point():
        checks.check_floating(name, values)


class Argsort(NamedTuple):
    """Each row's places, in the stable order of their items.

    With `target`, the offsets of rows cut to `limit` items, only the first of them.
    """

    values: Tensor
    offsets: Tensor
    descending: bool
    target: Tensor | None
    limit: Size | None
    total: Size | None
    kernel: str

    def _check(self) -> None:
        _check_numbers("values", self.values)
        batch = checks.check_offsets("offsets", self.offsets, self.values)
        checks.check_count("total", self.total)
        if self.target is not None:
            checks.check_offsets("target", self.target, self.values, batch)

    def fake(self) -> Tensor:
        self._check()
        total = self.values.shape[0] if self.target is None else dynamic_size(self.total)
        return self.values.new_empty(total, dtype=torch.int64)

    def run(self) -> Tensor:
        self._check()
        values, offsets, target = self.values, self.offsets.contiguous(), self.target
        checks.verify_offsets("offsets", offsets, values.shape[0])
        total = values.shape[0] if target is None else checks.read_total(target, self.total)
        out = values.new_empty(total, dtype=torch.int64)
        backend = _ORDER.choose(self.kernel, values)
        if not checks.any_empty(out, values) and not checks.known(offsets.shape[0] == 1):
            backend.argsort(out, values, offsets, self.descending, target, self.limit)
        return out


class SearchRows(NamedTuple):
    """How many items of its sorted row are less than each key, or if `right` no greater.

    Without `key_offsets`, each row has one key.
    """

    values: Tensor
    offsets: Tensor
    keys: Tensor
    key_offsets: Tensor | None
    right: bool
    kernel: str

    def fake(self) -> Tensor:
        values, keys = self.values, self.keys
        _check_numbers("values", values)
        batch = checks.check_offsets("offsets", self.offsets, values)
        if self.key_offsets is None:
            checks.check_shape("keys", keys, batch)
        else:
            checks.check_offsets("the other operand's offsets", self.key_offsets, values, batch)
        _check_numbers("keys", keys)
        checks.check_device("keys", keys, values)
        return keys.new_empty(keys.shape, dtype=torch.int64)

    def run(self) -> Tensor:
        out, values, offsets, keys = self.fake(), self.values, self.offsets.contiguous(), self.keys
        checks.verify_offsets("offsets", offsets, values.shape[0])
        if self.key_offsets is not None:
            checks.verify_offsets("the other operand's offsets", self.key_offsets, keys.shape[0])
        backend = _ORDER.choose(self.kernel, values)
        if checks.any_empty(out, values) or checks.known(offsets.shape[0] == 1):
            return out.zero_()
        dtype = _common(values.dtype, keys.dtype)
        backend.search(out, values.to(dtype), offsets, keys.to(dtype), self.key_offsets, self.right)
        return out


def _common(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """A dtype in which to compare the two. Torch's choice would round times to float32."""
    if first == second:
        return first
    return torch.float64 if first.is_floating_point or second.is_floating_point else torch.int64


argsort = define("argsort_rows", Argsort, exportable=True)
search_rows = define("search_rows", SearchRows, exportable=True)
