"""Cross entropy against items that all queries share: a whole table, or a sample of it.

No `[queries, items]` tensor is kept. The forward leaves two logits a query: its positive's, and the
log-sum-exp of the other items'. The backward computes the products again.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, Saved, define
from ._core.rows import within
from ._core.sums import add_to_slots
from ._core.tensors import accumulator
from ._logits import Logits, check_catalogue, check_positives, logit_settings, through_unit, unit

_PRODUCTS = Backends("softmax_loss")
_GAIN = 2.0**14  # Lifts small probabilities into float16's range, for the backward's products.


class Side(NamedTuple):
    """Queries or keys. A pair's logit is `sharpness * dot + both terms`, or -inf for equal ids."""

    vectors: Tensor  # [n, D], contiguous
    ids: Tensor | None  # [n]. None stands for 0, 1, 2 and so on.
    terms: Tensor | None  # [n]. None stands for zeros.


class SoftmaxLoss(NamedTuple):
    """The losses, and the logits `[positions, 2]`. Without `negatives`, every item is one."""

    queries: Tensor
    table: Tensor
    positives: Tensor
    negatives: Tensor | None
    settings: Logits
    kernel: str

    def fake(self) -> tuple[Tensor, Tensor]:
        queries = self.queries
        check_catalogue(queries, self.table)
        check_positives(self.positives, queries, self.table)
        if self.negatives is not None:
            checks.check_indices("negatives", self.negatives, queries, "samples")
        self.settings.check(self.table)
        losses = queries.new_empty(queries.shape[0], dtype=accumulator(queries.dtype))
        return losses, losses.new_empty(queries.shape[0], 2)

    def query_side(self) -> Side:
        vectors = unit(self.queries, self.queries.dtype, self.settings.normalize)
        return Side(vectors.contiguous(), within(self.positives.long(), len(self.table)), None)

    def item_side(self, ids: Tensor | None) -> Side:
        vectors, log_q, dtype = self.table, self.settings.log_q, self.queries.dtype
        if ids is not None:
            ids = within(ids.long(), len(vectors))
            vectors, log_q = vectors.index_select(0, ids), None if log_q is None else log_q[ids]
        terms = None if log_q is None else -log_q.to(accumulator(dtype)).contiguous()
        return Side(unit(vectors, dtype, self.settings.normalize).contiguous(), ids, terms)

    def run(self) -> tuple[Tensor, Tensor]:
        losses, logits = self.fake()
        checks.verify_indices("positives", self.positives, len(self.table))
        if self.negatives is not None:
            checks.verify_indices("negatives", self.negatives, len(self.table))
        self.settings.verify()
        backend = _PRODUCTS.choose(self.kernel, self.queries)
        queries, positives = self.query_side(), self.item_side(self.positives)
        sharpness = self.settings.sharpness(losses)
        own = (queries.vectors.to(losses.dtype) * positives.vectors).sum(1).mul_(sharpness)
        own = own if positives.terms is None else own.add_(positives.terms)
        others = backend.log_sums(queries, self.item_side(self.negatives), sharpness)
        torch.stack([own, others], 1, out=logits)
        return torch.logaddexp(others.sub_(own), own.zero_(), out=losses), logits

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        self.settings.refuse_learned_log_q()
        return dict(for_table=self.table.requires_grad, logits=output[1])

    @staticmethod
    def backward(grad: Tensor, for_table: bool, logits: Tensor, call: "SoftmaxLoss") -> Gradients:
        queries, table, temperature = _backward(grad, for_table, logits, call)
        return dict(queries=queries, table=table, learned_temperature=temperature)


class SoftmaxLossBackward(NamedTuple):
    grad: Tensor
    for_table: bool
    logits: Tensor
    call: SoftmaxLoss

    def check(self) -> None:
        for name, like in zip(("grad", "logits"), self.call.fake(), strict=True):
            checks.check_shape(name, getattr(self, name), *like.shape)
            checks.check_dtype(name, getattr(self, name), like)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        queries, table = self.call.queries, self.call.table
        return (
            queries.new_empty(queries.shape),
            table.new_empty(table.shape if self.for_table else 0),
            self.call.settings.new_temperature_gradient(table),
        )

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        call, settings = self.call, self.call.settings
        d_queries, d_table, d_temperature = self.fake()
        if not d_queries.numel():
            return d_queries, d_table.zero_(), d_temperature.zero_()
        sharpness, totals = settings.sharpness(self.grad), self.logits.logsumexp(1)
        queries = call.query_side()._replace(terms=math.log(_GAIN) - totals)
        positives, keys = call.item_side(call.positives), call.item_side(call.negatives)
        upstream = self.grad * sharpness
        largest = upstream.abs().amax().clamp_(min=torch.finfo(upstream.dtype).tiny)
        pulls, pushes = _PRODUCTS.choose(call.kernel, d_queries).weighted_sums(
            queries, keys, sharpness, upstream / largest if self.for_table else None
        )
        missed = (self.logits[:, 1] - totals).exp_().mul_(upstream)[:, None]
        pulls.mul_(upstream[:, None] / _GAIN).addcmul_(missed, positives.vectors, value=-1)
        if settings.learned_temperature is not None:
            d_temperature.copy_(-(pulls * queries.vectors).sum() / settings.learned_temperature)
        d_queries.copy_(through_unit(pulls, call.queries, settings.normalize))
        if self.for_table:
            own = within(call.positives.long(), len(call.table))
            pushes.mul_(largest / _GAIN)
            self._fill_table(d_table, pushes, keys.ids, -missed * queries.vectors, own)
        return d_queries, d_table, d_temperature

    def _fill_table(
        self, out: Tensor, for_keys: Tensor, ids: Tensor | None, for_own: Tensor, own: Tensor
    ) -> None:
        """Fill `out` from the gradients of the keys' and the positives' unit vectors."""
        table, normalize = self.call.table, self.call.settings.normalize
        if ids is None:
            out.copy_(through_unit(add_to_slots(for_keys, own, for_own), table, normalize))
            return
        ids, shares = torch.cat([ids, own]), torch.cat([for_keys, for_own])
        shares = through_unit(shares, table.index_select(0, ids), normalize)
        sums = out if out.dtype == shares.dtype else shares.new_empty(out.shape)
        out.copy_(add_to_slots(sums.zero_(), ids, shares))


shared_softmax = define("softmax_loss", SoftmaxLoss, differentiable=1, lower=("queries",))
_backward = define("softmax_loss_backward", SoftmaxLossBackward)


def softmax_loss(
    queries: Tensor,
    table: Tensor,
    positives: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    normalize: bool = False,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Each query's cross entropy for its positive item among all items, `[positions]`.

    `queries` is `[positions, D]`, `table` is `[items, D]`, and `positives [positions]` are rows of
    the table. A logit is a dot product over `temperature`, which may be a learned tensor. With
    `normalize`, both vectors are first divided by their length, or by 1e-6 if that is more.

    The products run in the autocast dtype, or else in that of `queries`. Logits and the result are
    float32 at least. No `[positions, items]` tensor is built. Never syncs.

    >>> ops.softmax_loss(torch.ones(1, 2), torch.ones(4, 2), torch.tensor([3])).exp().round()
    tensor([4.])
    """
    settings = logit_settings(positives, temperature, normalize, None)
    return shared_softmax(queries, table, positives, None, settings, kernel_name(kernel))[0]
