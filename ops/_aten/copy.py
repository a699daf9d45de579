"""The copies that cut or pad rows, each as one lookup."""

import torch
from torch import Tensor

from .._core.checks import size_of
from .._core.rows import after_zero, locate, running_total, within
from .._core.tensors import indexed
from .._resize import FromPadded, Pack, Resize, ToPadded, Unpack
from .lookup import at, take
from .mode import aten_form


@aten_form.register
def _to_padded(call: ToPadded) -> Tensor:
    lengths = call.offsets.diff()[:, None]
    size = size_of(after_zero(lengths[:, 0]).max(), call.max_len)
    places = torch.arange(size, device=lengths.device)[None]
    places = places - size + lengths if call.side == "left" else places
    real = (places >= 0) & (places < lengths)
    return take(call.values, call.offsets[:-1, None] + places, real, call.padding_value)


@aten_form.register
def _unpack(call: Unpack) -> Tensor:
    length, side = call.length(), call.padding_side
    return _to_padded(ToPadded(call.x, call.cu_seqlens, length, 0, side, call.kernel))


@aten_form.register
def _pack(call: Pack) -> Tensor:
    dense, offsets = call.x, call.cu_seqlens
    rows, places = locate(offsets, size_of(offsets[-1], call.total))
    if call.padding_side == "left":
        places = places + dense.shape[1] - offsets.diff()[rows]
    return indexed(dense, rows, within(places, dense.shape[1]))


@aten_form.register
def _from_padded(call: FromPadded) -> tuple[Tensor, Tensor]:
    offsets = running_total(call.lengths)
    return _pack(Pack(call.dense, offsets, call.total, call.side, call.kernel)), offsets


@aten_form.register
def _resize(call: Resize) -> Tensor:
    offsets, target = call.offsets, call.target
    assert offsets is not None and target is not None, "forward, it only ever cuts jagged rows"
    rows, places = locate(target, size_of(target[-1], call.total))
    starts = offsets[1:] - target.diff() if call.side == "left" else offsets[:-1]
    return at(call.values, starts[rows] + places)
