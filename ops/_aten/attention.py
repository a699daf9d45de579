"""Attention and the layers."""

import torch
from torch import Tensor

from .._attention import TIME_BUCKETS, HSTUAttention, Spec, query_spans, time_buckets, visible
from .._core.checks import size_of
from .._core.rows import locate, running_total, within
from .._core.tensors import accumulator
from .._layer import HSTULayer
from .._pytorch.attention import guarded_product
from .._softmax_attention import SoftmaxAttention
from .lookup import take
from .mode import aten_form

_TILE = 32


def attend(q: Tensor, k: Tensor, v: Tensor, spec: Spec, softmax: bool = False) -> Tensor:
    """One product for each pair of a tile of queries and a tile of keys in the same row."""
    offsets = spec.offsets.long()
    ends = offsets if spec.query_offsets is None else spec.query_offsets.long()
    down, across = ((side.diff() + _TILE - 1) // _TILE for side in (ends, offsets))
    pairs = running_total(down * across)
    rows, pair = locate(pairs, size_of(pairs[-1]))
    rows, pair, step = rows[:, None], pair[:, None], torch.arange(_TILE, device=q.device)
    length = offsets.diff()[rows]
    i = pair // across[rows] * _TILE + step + length - ends.diff()[rows]
    j = pair % across[rows] * _TILE + step
    queries, keys = ends[rows + 1] - length + i, offsets[rows] + j
    asked, seen = i < length, j < length

    logits = take(q, queries, asked).transpose(1, 2) @ take(k, keys, seen).permute(0, 2, 3, 1)
    logits = logits.to(accumulator(q.dtype)) * spec.alpha
    if spec.position_bias is not None:
        reach = spec.position_bias.shape[0] // 2
        distances = (j[:, None] - i[:, :, None]).clamp(-reach, reach)
        logits = logits + spec.position_bias[distances + reach][:, None]
    if spec.time_bias is not None:
        assert spec.query_times is not None and spec.timestamps is not None
        now, then = take(spec.query_times, queries, asked), take(spec.timestamps, keys, seen)
        buckets = time_buckets(now[:, :, None], then[:, None])
        logits = logits + spec.time_bias[within(buckets, TIME_BUCKETS)][:, None]
    spans = take(query_spans(spec, offsets, ends, q.shape[0]), queries, asked)
    hidden = ~visible(spans, j)[:, None]

    # The tiles' padding goes to a spare item in front.
    slots = within(torch.where(asked, queries + 1, 0), q.shape[0] + 1)

    def added(parts: Tensor) -> Tensor:
        sums = logits.new_zeros((q.shape[0] + 1, parts.shape[1], parts.shape[3]))
        return sums.index_put((slots,), parts.transpose(1, 2).to(sums.dtype), accumulate=True)

    factor: Tensor | float
    if softmax:
        logits = logits.masked_fill(hidden, -torch.inf)
        peaks = logits.amax(3).transpose(1, 2).flatten(0, 1)
        owners = slots.flatten()[:, None].expand_as(peaks)
        tops = logits.new_full((q.shape[0] + 1, q.shape[1]), torch.finfo(logits.dtype).min)
        tops = tops.scatter_reduce(0, owners, peaks, "amax")
        weights = (logits - tops[slots].transpose(1, 2)[..., None]).exp()
        factor = 1 / added(weights.sum(3, keepdim=True))[1:].clamp(min=1)
    else:
        weights, factor = torch.nn.functional.silu(logits).masked_fill(hidden, 0), spec.scale
    parts = guarded_product(weights.to(v.dtype), hidden, take(v, keys, seen).transpose(1, 2))
    return (added(parts)[1:] * factor).to(v.dtype)


@aten_form.register
def _hstu_attention(call: HSTUAttention) -> Tensor:
    return attend(call.q, call.k, call.v, call.spec)


@aten_form.register
def _softmax_attention(call: SoftmaxAttention) -> tuple[Tensor]:
    return (attend(call.q, call.k, call.v, call.spec(), softmax=True),)


@aten_form.register
def _hstu_layer(call: HSTULayer) -> tuple[Tensor]:
    layer, spec, dropout = call.checked_parts()
    out, uvqk = layer.project()
    layer.finish(out, uvqk, attend(*layer.qkv(uvqk), spec), dropout)
    return (out,)
