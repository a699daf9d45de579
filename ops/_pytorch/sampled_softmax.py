"""Sampled softmax in PyTorch: logits a few positions at a time, gradients as weighted bags."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._core.rows import sort_ids
from .._core.sums import bags
from .._logits import through_unit, unit
from .._sampled_softmax import SampledSoftmax, SampledSoftmaxBackward

_CPU_ELEMENTS = 2**19  # Gathered at once: on a CPU, few enough to stay in the cache.
_GPU_ELEMENTS = 2**24


def forward(losses: Tensor, logits: Tensor, call: SampledSoftmax) -> None:
    items, table, settings = call.items(), call.table, call.settings
    queries = unit(call.queries, logits.dtype, settings.normalize) * settings.sharpness(logits)
    # Normalise whichever is smaller: the table, or what is gathered from it.
    late = settings.normalize and len(table) > items.numel()
    if settings.normalize and not late:
        table = unit(table, logits.dtype, True)
    budget = _CPU_ELEMENTS if table.is_cpu else _GPU_ELEMENTS
    step = max(budget // max(items.shape[1] * table.shape[1], 1), 1)
    for out, ids, some in zip(*(x.split(step) for x in (logits, items, queries)), strict=True):
        vectors = table.index_select(0, ids.flatten()).unflatten(0, ids.shape)
        torch.linalg.vecdot(unit(vectors, logits.dtype, late), some[:, None], out=out)
    if settings.log_q is not None:
        logits -= settings.log_q[items]
    logits[:, 1:].masked_fill_(items[:, 1:] == items[:, :1], float("-inf"))
    torch.neg(logits.log_softmax(1)[:, 0], out=losses)


def table_gradient(weights: Tensor, call: SampledSoftmax) -> Tensor:
    """Each item sums the queries that drew it, in a fixed order, by the logits' gradient."""
    normalize = call.settings.normalize
    order, offsets = sort_ids(call.items().flatten(), len(call.table))
    queries = unit(call.queries, weights.dtype, normalize) * call.settings.sharpness(weights)
    shares = weights.flatten().index_select(0, order)
    sums = bags(queries, order // weights.shape[1], offsets, shares)
    return through_unit(sums, call.table, normalize)


def backward(grad_queries: Tensor, grad_table: Tensor | None, back: SampledSoftmaxBackward) -> None:
    call, weights = back.call, back.logits_gradient()
    normalize = call.settings.normalize
    table = unit(call.table, weights.dtype, normalize)
    sums = embedding_bag(call.items(), table, mode="sum", per_sample_weights=weights)
    sums *= call.settings.sharpness(weights)
    grad_queries.copy_(through_unit(sums, call.queries, normalize))
    if grad_table is not None:
        grad_table.copy_(table_gradient(weights, call))
