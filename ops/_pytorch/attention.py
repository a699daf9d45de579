"""Attention in blocks of bounded size, whose work follows the pairs that are visible.

Rows are cut into strips of queries, each with the keys that any of them sees. Strips of like size
make a block. Planning the blocks reads the offsets on the host.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._attention import Softmax, Spec, query_spans, time_buckets, visible
from .._core.rows import locate, running_total, trusted
from .._core.sums import widest
from .._core.tensors import accumulator

_CPU_SCORES = 2**19  # Scores in a block: on a CPU, few enough to stay in the cache.
_GPU_SCORES = 2**24
_STRIP = 128


class _Strips(NamedTuple):
    """Each field has an entry for each strip. Keys are places in the strip's row."""

    first_query: Tensor  # An item of q
    queries: Tensor
    first_place: Tensor  # That of the first query
    row_start: Tensor  # An item of k
    first_key: Tensor
    keys: Tensor
    gap_at: Tensor  # After this many keys come `gap` that no query sees.
    gap: Tensor


class _Block(NamedTuple):
    """n strips against their keys. Padding repeats a strip's last item, hidden."""

    queries: Tensor  # [n, m] items of q
    keys: Tensor  # [n, l] items of k and v
    real: Tensor  # [n, m], which queries are no padding
    hidden: Tensor  # [n, 1, m, l]
    lookups: dict[str, tuple[Tensor, Tensor]]  # For each bias, its table and [n, m, l] indices


def _strips(spec: Spec, queries: int, keys: int) -> tuple[_Strips, Tensor]:
    """The strips, and each query's spans."""
    offsets = trusted(spec.offsets, keys)
    ends = offsets if spec.query_offsets is None else trusted(spec.query_offsets, queries)
    spans, asked = query_spans(spec, offsets, ends, queries), ends.diff()
    counts = running_total((asked + _STRIP - 1) // _STRIP)
    rows, first = locate(counts, int(counts[-1]))
    first *= _STRIP
    sizes = (asked[rows] - first).clamp(max=_STRIP)
    owners = locate(running_total(sizes), queries)[0][:, None].expand(-1, 2)
    # The least span that covers all first spans of a strip, and likewise all second ones
    starts, stops = spans[:, ::2], spans[:, 1::2]
    empty, blank = starts >= stops, spans.new_zeros((len(rows), 2))
    starts = (blank + keys).scatter_reduce(0, owners, starts.masked_fill(empty, keys), "amin")
    stops = blank.scatter_reduce(0, owners, stops.masked_fill(empty, 0), "amax")
    (low, later), high = starts.sort(1).values.unbind(1), stops.amax(1)
    early_end = stops.gather(1, starts.argmin(1, keepdim=True))[:, 0]
    gap = (later.minimum(high) - early_end).clamp(min=0)
    place = offsets.diff()[rows] - asked[rows] + first
    query = (ends[rows] + first, sizes, place, offsets[rows])
    return _Strips(*query, low, high - low - gap, early_end - low, gap), spans


def _groups(queries: Tensor, keys: Tensor, scores: int) -> Iterator[tuple[Tensor, int, int]]:
    """Yield strips whose sizes differ by under 1.5 times, with their most queries and keys."""
    order = keys.argsort()[int((keys <= 0).sum()) :]
    classes = 64 * (2 * keys[order].log2()).ceil() + queries[order].log2().ceil()
    for size in classes.unique().tolist():
        alike = order[classes == size]
        largest = int(queries[alike].max()) * int(keys[alike[-1]])
        for strips in alike.split(max(scores // largest, 1)):
            yield strips, int(queries[strips].max()), int(keys[strips[-1]])


def _blocks(q: Tensor, k: Tensor, spec: Spec) -> Iterator[_Block]:
    every, spans = _strips(spec, q.shape[0], k.shape[0])
    spans = spans.int()
    scores = (_CPU_SCORES if q.is_cpu else _GPU_SCORES) // q.shape[1]
    for group, most_queries, most_keys in _groups(every.queries.cpu(), every.keys.cpu(), scores):
        group = group.to(q.device)
        strip = _Strips(*(field[group, None] for field in every))
        down, across = (torch.arange(n, device=q.device) for n in (most_queries, most_keys))
        real, used = down < strip.queries, across < strip.keys
        down, across = down.minimum(strip.queries - 1), across.minimum(strip.keys - 1)
        j = strip.first_key + across + (across >= strip.gap_at) * strip.gap
        queries, keys = strip.first_query + down, strip.row_start + j
        seen = spans[queries, : 2 if spec.plain else 4] * real[..., None]
        hidden = visible(seen, j.int().masked_fill(~used, -1)).logical_not_()
        lookups = {}
        if spec.position_bias is not None:
            reach, i = spec.position_bias.shape[0] // 2, strip.first_place + down
            distances = (j[:, None] - i[:, :, None]).clamp_(-reach, reach).add_(reach)
            lookups["position"] = spec.position_bias, distances
        if spec.time_bias is not None:
            assert spec.query_times is not None and spec.timestamps is not None
            asked, made = spec.query_times[queries][:, :, None], spec.timestamps[keys][:, None]
            lookups["time"] = spec.time_bias, time_buckets(asked, made)
        yield _Block(queries, keys, real, hidden[:, None], lookups)


def _take(values: Tensor, items: Tensor) -> Tensor:
    """`values[items]` as `[n, H, items, D]`, in the dtype of sums."""
    taken = values.index_select(0, items.flatten()).unflatten(0, items.shape)
    return taken.transpose(1, 2).to(accumulator(values.dtype))


def _logits(q: Tensor, k: Tensor, block: _Block, alpha: float) -> Tensor:
    logits = (q @ k.mT).mul_(alpha)
    for table, indices in block.lookups.values():
        logits += table.index_select(0, indices.flatten()).view(indices.shape)[:, None]
    return logits


def guarded_product(weights: Tensor, hidden: Tensor, values: Tensor) -> Tensor:
    """`weights @ values`, where a value that is not finite spoils only the queries that see it."""
    bad = ~values.isfinite()
    spoilt = (~hidden).to(values.dtype) @ bad.to(values.dtype) > 0
    return (weights @ values.masked_fill(bad, 0)).masked_fill(spoilt, math.nan)


def forward(
    out: Tensor, log_sums: Tensor | None, q: Tensor, k: Tensor, v: Tensor, spec: Spec
) -> None:
    out.zero_()
    if log_sums is not None:
        log_sums.zero_()
    finite = bool(v.sum(dtype=accumulator(v.dtype)).isfinite())
    for block in _blocks(q, k, spec):
        logits = _logits(_take(q, block.queries), _take(k, block.keys), block, spec.alpha)
        places, values = block.queries[block.real], _take(v, block.keys)
        if log_sums is None:
            weights = torch.nn.functional.silu(logits)
        else:
            sums = logits.masked_fill_(block.hidden, -math.inf).logsumexp(3, keepdim=True)
            log_sums[:, places] = sums[..., 0].transpose(0, 1)[:, block.real] / math.log(2)
            weights = logits.sub_(sums).exp_()
        weights.masked_fill_(block.hidden, 0)
        result = weights @ values if finite else guarded_product(weights, block.hidden, values)
        out[places] = result.mul_(spec.scale).transpose(1, 2)[block.real].to(out.dtype)


def backward(
    grads: tuple[Tensor, ...],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spec: Spec,
    softmax: Softmax | None,
) -> None:
    names = ("q", "k", "v", "position", "time")
    zeros = (part.new_zeros(part.shape, dtype=accumulator(q.dtype)) for part in grads)
    sums = dict(zip(names, zeros, strict=True))
    for name in ("position", "time"):  # One entry may get a term from nearly every pair.
        sums[name] = widest(sums[name])
    for block in _blocks(q, k, spec):
        queries, keys = _take(q, block.queries), _take(k, block.keys)
        upstream = _take(grad, block.queries) * spec.scale
        logits = _logits(queries, keys, block, spec.alpha)
        pull = upstream @ _take(v, block.keys).mT
        if softmax is None:
            weights = torch.nn.functional.silu(logits).masked_fill_(block.hidden, 0)
            grad_logits = torch.ops.aten.silu_backward(pull, logits)
        else:
            weights = logits.masked_fill_(block.hidden, -math.inf).softmax(3)
            pull.masked_fill_(block.hidden, 0).mul_(weights.masked_fill_(block.hidden, 0))
            grad_logits = pull.sub_(weights * pull.sum(3, keepdim=True))
        grad_logits.masked_fill_(block.hidden, 0)
        for name, items, part in (
            ("q", block.queries, (grad_logits @ keys).mul_(spec.alpha)),
            ("k", block.keys, (grad_logits.mT @ queries).mul_(spec.alpha)),
            ("v", block.keys, weights.mT @ upstream),
        ):
            sums[name].index_add_(0, items.flatten(), part.transpose(1, 2).flatten(0, 1))
        for name, (_, indices) in block.lookups.items():
            sums[name].index_add_(0, indices.flatten(), widest(grad_logits.sum(1)).flatten())
    for part, total in zip(grads, sums.values(), strict=True):
        part.copy_(total)
