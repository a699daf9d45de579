"""Exact retrieval: each query's best items, from one stretch of the table at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, Saved, define
from ._core.rows import item_rows, trusted
from ._core.tensors import accumulator
from ._grouped import grouped_scatter
from ._logits import check_catalogue

_SEARCH = Backends("top_items", triton=())


class TopItems(NamedTuple):
    queries: Tensor
    table: Tensor
    k: int
    excluded: Tensor | None
    offsets: Tensor | None
    kernel: str

    def fake(self) -> tuple[Tensor, Tensor]:
        queries = self.queries
        check_catalogue(queries, self.table)
        checks.check_count("k", self.k)
        if (self.excluded is None) != (self.offsets is None):
            raise ValueError("excluded and offsets must be given together, got one of them")
        if self.excluded is not None and self.offsets is not None:
            checks.check_indices("exclude", self.excluded, queries, "total")
            checks.check_offsets("exclude", self.offsets, queries, queries.shape[0])
        scores = queries.new_empty(queries.shape[0], self.k, dtype=accumulator(queries.dtype))
        return scores, scores.new_empty(scores.shape, dtype=torch.int64)

    def run(self) -> tuple[Tensor, Tensor]:
        (scores, ids), pairs = self.fake(), None
        if self.excluded is not None and self.offsets is not None:
            total = self.excluded.shape[0]
            checks.verify_offsets("exclude's offsets", self.offsets, total)
            checks.verify_indices("exclude", self.excluded, self.table.shape[0])
            pairs = item_rows(trusted(self.offsets, total), total), self.excluded.long()
        backend = _SEARCH.choose(self.kernel, self.queries)
        if checks.any_empty(scores):
            return scores, ids
        return backend.search(self.queries, self.table, self.k, pairs)

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        return dict(ids=output[1], for_table=self.table.requires_grad)

    @staticmethod
    def backward(
        grad: Tensor, queries: Tensor, table: Tensor, ids: Tensor, for_table: bool, kernel: str
    ) -> Gradients:
        if checks.known(table.shape[0] == 0):
            return dict(queries=torch.zeros_like(queries), table=torch.zeros_like(table))
        grad, ids = grad.masked_fill(ids < 0, 0)[:, :, None], ids.clamp(min=0)
        grads: Gradients = dict(queries=(grad * table[ids]).sum(1))
        if for_table:
            shares, slots = (grad * queries[:, None]).flatten(0, 1)[None], ids.flatten()[None]
            sums = grouped_scatter(shares, slots, table.shape[0], "sum", "sum", kernel)
            grads["table"] = sums.squeeze(0)
        return grads


_top_items = define("top_items", TopItems, differentiable=1, lower=("queries",), exportable=True)


def top_items(
    queries: Tensor, table: Tensor, k: int, *, exclude: Any = None, kernel: Kernel = Kernel.AUTO
) -> tuple[Tensor, Tensor]:
    """Each query's `k` largest dot products with rows of `table`, and those rows: both `[B, k]`.

    `queries` is `[B, D]` and `table` is `[items, D]`. `exclude` is a JaggedTensor of the ids that
    each query may not get, such as those that its user has seen. The best comes first, and equal
    scores in any order. Where no item is left, the score is -inf and the id -1.

    The products run in the autocast dtype, or else in that of `queries`; the scores are float32 at
    least. No `[B, items]` tensor is built, except in an `aten_only` export. Never syncs.

    >>> table = torch.tensor([[1.0], [3.0], [2.0]])
    >>> seen = JaggedTensor.from_list([torch.tensor([1])])
    >>> ops.top_items(torch.ones(1, 1), table, 3, exclude=seen)
    (tensor([[2., 1., -inf]]), tensor([[ 2,  0, -1]]))
    """
    if exclude is not None and (isinstance(exclude, Tensor) or not hasattr(exclude, "offsets")):
        raise TypeError(f"exclude must be a JaggedTensor, got {type(exclude).__name__}")
    excluded = (None, None) if exclude is None else (exclude.values, exclude.offsets)
    found = _top_items(queries, table, k, *excluded, kernel_name(kernel))
    return found[0], found[1]
