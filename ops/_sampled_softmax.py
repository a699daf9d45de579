"""Sampled softmax against rows of an embedding table, without gathering them into one tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, Saved, define
from ._core.rows import within
from ._core.tensors import accumulator, contiguous
from ._logits import Logits, check_catalogue, check_positives, logit_settings
from ._softmax_loss import shared_softmax

_SAMPLED = Backends("sampled_softmax")


class SampledSoftmax(NamedTuple):
    """The losses, and the logits `[positions, 1 + samples]`, the positive's first.

    Shared negatives come here only from FX graphs, which are made before their shape is known.
    """

    queries: Tensor
    table: Tensor
    positives: Tensor
    negatives: Tensor
    settings: Logits
    kernel: str

    def check_form(self) -> None:
        queries, table, negatives = self.queries, self.table, self.negatives
        check_catalogue(queries, table)
        checks.check_dtype("table", table, queries)
        check_positives(self.positives, queries, table)
        positions = () if negatives.ndim == 1 else (queries.shape[0],)
        checks.check_indices("negatives", negatives, queries, *positions, "samples")
        self.settings.check(table)

    def laid_out(self) -> "SampledSoftmax":
        """The call as a back end takes it: contiguous, with negatives for each query."""
        negatives = self.negatives
        if negatives.ndim == 1:
            negatives = negatives.expand(len(self.queries), -1)
        *tensors, log_q = contiguous(
            self.queries, self.table, self.positives, negatives, self.settings.log_q
        )
        return SampledSoftmax(*tensors, self.settings._replace(log_q=log_q), self.kernel)  # type: ignore[call-arg,arg-type]

    def items(self) -> Tensor:
        """The table's row for each logit of a call that is laid out, safe to index with."""
        return within(
            torch.cat([self.positives[:, None], self.negatives], 1).long(), len(self.table)
        )

    def fake(self) -> tuple[Tensor, Tensor]:
        self.check_form()
        losses = self.queries.new_empty(self.positives.shape, dtype=accumulator(self.queries.dtype))
        return losses, losses.new_empty(losses.shape[0], self.negatives.shape[-1] + 1)

    def run(self) -> tuple[Tensor, Tensor]:
        losses, logits = self.fake()
        checks.verify_indices("positives", self.positives, self.table.shape[0])
        checks.verify_indices("negatives", self.negatives, self.table.shape[0])
        self.settings.verify()
        _SAMPLED.choose(self.kernel, self.queries).forward(losses, logits, self.laid_out())
        return losses, logits

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        self.settings.refuse_learned_log_q()
        return dict(for_table=self.table.requires_grad, logits=output[1])

    @staticmethod
    def backward(
        grad: Tensor, for_table: bool, logits: Tensor, call: "SampledSoftmax"
    ) -> Gradients:
        queries, table, temperature = _backward(grad, for_table, logits, call)
        return dict(queries=queries, table=table, learned_temperature=temperature)


class SampledSoftmaxBackward(NamedTuple):
    grad: Tensor
    for_table: bool
    logits: Tensor
    call: SampledSoftmax

    def check(self) -> None:
        self.call.check_form()
        positions, samples = self.call.queries.shape[0], self.call.negatives.shape[-1]
        checks.check_shape("grad", self.grad, positions)
        checks.check_shape("logits", self.logits, positions, samples + 1)
        checks.check_device("logits", self.logits, self.call.queries)
        checks.check_dtype("grad", self.grad, self.logits)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        queries, table = self.call.queries, self.call.table
        return (
            queries.new_empty(*queries.shape),
            table.new_empty(table.shape if self.for_table else 0),
            self.call.settings.new_temperature_gradient(table),
        )

    def logits_gradient(self) -> Tensor:
        chances = self.logits.softmax(1)
        chances[:, 0].sub_(1)
        return chances.mul_(self.grad[:, None]).contiguous()

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        queries, table, temperature = self.fake()
        if not queries.numel():
            return queries, table.zero_(), temperature.zero_()
        call, settings = self.call.laid_out(), self.call.settings
        backend = _SAMPLED.choose(call.kernel, queries)
        backend.backward(queries, table if self.for_table else None, self._replace(call=call))
        if settings.learned_temperature is not None:
            scaled = self.logits.masked_fill(self.logits.isneginf(), 0)
            if settings.log_q is not None:
                scaled += settings.log_q[call.items()]
            pulls = self.logits_gradient() * scaled
            temperature.copy_(-pulls.sum() / settings.learned_temperature)
        return queries, table, temperature


_sampled_softmax = define(
    "sampled_softmax", SampledSoftmax, differentiable=1, promote=("queries", "table")
)
_backward = define("sampled_softmax_backward", SampledSoftmaxBackward)


def sampled_softmax_loss(
    queries: Tensor,
    table: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    normalize: bool = False,
    kernel: Kernel = Kernel.AUTO,
    log_q: Tensor | None = None,
) -> Tensor:
    """Each query's cross entropy for its positive item among its negatives, `[positions]`.

    The result is float32 at least. No `[positions, samples, D]` tensor is built. The table's
    gradient is dense, and repeatable in torch's deterministic mode. Never syncs.

    Args:
        queries: `[positions, D]`.
        table: `[items, D]`.
        positives: `[positions]`, rows of the table.
        negatives: Rows of the table: `[positions, samples]`, or `[samples]` for all queries, which
            costs a matmul and runs as `softmax_loss` does. Pass `positives` for in-batch negatives.
            One that equals a query's positive is left out for that query.
        temperature: A logit is a dot product over this. It may be a learned tensor.
        normalize: First divide both vectors by their length, or by 1e-6 if that is more.
        log_q: `[items]`, the logarithm of each item's chance to be drawn. It is subtracted from
            every logit, the positive's too, and gets no gradient.

    >>> ids = torch.tensor([0, 1, 1])
    >>> ops.sampled_softmax_loss(torch.ones(3, 2), torch.ones(5, 2), ids, ids).exp().round()
    tensor([3., 2., 2.])
    """
    shared = isinstance(negatives, Tensor) and negatives.ndim == 1
    loss = shared_softmax if shared else _sampled_softmax
    settings = logit_settings(positives, temperature, normalize, log_q)
    return loss(queries, table, positives, negatives, settings, kernel_name(kernel))[0]
