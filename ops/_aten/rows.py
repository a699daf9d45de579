"""Products, lookups and routing."""

import torch
from torch import Tensor

from .._core.rows import flat_slots, locate, tiles, within
from .._core.tensors import accumulator, as_matrix, indexed
from .._grouped import GroupedGather, GroupedScatter
from .._matmul import Bmm
from .._pytorch.reduce import by_slot
from .._routing import Combine, Dispatch
from .lookup import take
from .mode import aten_form

_BMM_TILE = 32


@aten_form.register
def _bmm(call: Bmm) -> Tensor:
    """Cuts rows into tiles, and multiplies each by a copy of its row's matrix."""
    values, offsets, total = call.values, call.offsets.long(), call.values.shape[0]
    owners, ends = tiles(offsets, total, _BMM_TILE)
    items = ends[:-1, None] + torch.arange(_BMM_TILE, device=offsets.device)
    products = torch.bmm(take(values, items, items < ends[1:, None]), call.dense[owners])
    tile, places = locate(ends, total)
    result = products[tile, within(places, _BMM_TILE)]
    return result if call.bias is None else result + call.bias[owners[tile]].to(result.dtype)


@aten_form.register
def _grouped_gather(call: GroupedGather) -> Tensor:
    groups = torch.arange(call.indices.shape[0], device=call.indices.device)
    return indexed(call.params, groups[:, None], call.indices)


@aten_form.register
def _grouped_scatter(call: GroupedScatter) -> Tensor:
    like, size = call.fake(), call.table_size
    data, slots = as_matrix(call.data.flatten(0, 1)), flat_slots(call.indices, size)
    tables = by_slot(data, slots, like.shape[0] * size, call.reduction)
    return tables.to(like.dtype).view(like.shape)


@aten_form.register
def _dispatch(call: Dispatch) -> tuple[Tensor, None]:
    """Forward, this operator has no weights."""
    return take(call.x, call.owners // call.places.shape[1], call.owners >= 0), None


@aten_form.register
def _combine(call: Combine) -> Tensor:
    terms = call.x[call.places].to(accumulator(call.x.dtype))
    if call.weights is not None:
        terms = terms * call.weights.reshape(*call.places.shape, *[1] * (terms.ndim - 2))
    return terms.sum(1).to(call.x.dtype)
