"""The HSTU layer on new items that follow cached keys and values. Its results are detached."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks as checks
from ._attention import SPEC_SCHEMA, Spec, attend, check_spec, verify_spec
from ._concat import concat
from ._dropout import Dropout
from ._layer import AUTOCAST, FORM_SCHEMA, WEIGHTS_SCHEMA, Layer, Weights, timed
from ._library import define, only_needed


class _Cache(NamedTuple):
    k: Tensor
    v: Tensor
    offsets: Tensor
    timestamps: Tensor  # [total, 1], or [total, 0] if the layer read no times.


def _check_cache(cache: _Cache, layer: Layer, spec: Spec) -> None:
    checks.check_shape("cache.k", cache.k, "total", layer.heads, layer.dqk)
    total = cache.k.shape[0]
    checks.check_shape("cache.v", cache.v, total, layer.heads, layer.dv)
    for name, part in (("cache.k", cache.k), ("cache.v", cache.v)):
        checks.check_device(name, part, layer.x)
        if part.dtype != layer.dtype:
            raise TypeError(
                f"{name} must be {layer.dtype}, in which this call computes, got {part.dtype}"
            )
    checks.check_offsets("cache.offsets", cache.offsets, layer.x, spec.offsets.shape[0] - 1)
    checks.check_indices("cache.timestamps", cache.timestamps, layer.x, total, "0 or 1")


def _parse(args: tuple[Any, ...]) -> tuple[Layer, Spec, _Cache | None]:
    """Return the layer, the attention of the new items alone, and the cache before them."""
    x, (heads, dqk, dv, paper, _, kernel) = args[0], args[25:]
    layer = Layer(x, Weights(*args[1:9]), heads, dqk, dv, paper, kernel)
    spec = timed(Spec(*args[13:25]))
    layer.check()
    check_spec(spec, x, x.shape[0], x.shape[0])
    if spec.query_offsets is not None or spec.num_targets is not None:
        raise ValueError("query_offsets and num_targets must be None with a cache, got a tensor")
    if args[9] is None:
        return layer, spec, None
    cache = _Cache(*args[9:13])
    _check_cache(cache, layer, spec)
    return layer, spec, cache


def _fake(*args: Any) -> tuple[Tensor, ...]:
    layer, spec, cache = _parse(args)
    x, total, index = layer.x, layer.x.shape[0], spec.offsets.dtype
    if cache is not None:
        total, index = total + cache.k.shape[0], torch.promote_types(index, cache.offsets.dtype)
    return (
        x.new_empty(x.shape),
        x.new_empty((total, layer.heads, layer.dqk), dtype=layer.dtype),
        x.new_empty((total, layer.heads, layer.dv), dtype=layer.dtype),
        x.new_empty(spec.offsets.shape, dtype=index),
        x.new_empty((total, int(spec.timestamps is not None)), dtype=torch.int64),
    )


def _extend(cache: _Cache, new: _Cache, kernel: str) -> _Cache:
    if cache.timestamps.shape[1] != new.timestamps.shape[1]:
        raise ValueError(
            "timestamps must be given in all calls on a cache or in none, got "
            + ("a cache without them" if new.timestamps.shape[1] else "none now")
        )
    checks.verify_offsets("cache.offsets", cache.offsets, cache.k.shape[0])
    sides = (cache.offsets, new.offsets, None, None, None, kernel)
    k, offsets = concat(cache.k, new.k, *sides)
    if new.timestamps.shape[1]:
        times = concat(cache.timestamps.long(), new.timestamps, *sides)[0]
    else:
        times = new.timestamps.new_empty((k.shape[0], 0))
    return _Cache(k, concat(cache.v, new.v, *sides)[0], offsets, times)


def _run(*args: Any) -> tuple[Tensor, ...]:
    layer, spec, past = _parse(args)
    x, offsets, times, candidates = layer.x, spec.offsets, spec.timestamps, args[-2]
    verify_spec(spec, x.shape[0], x.shape[0])
    out, uvqk = layer.project()
    q, k, v = layer.qkv(uvqk)
    column = offsets.new_empty((x.shape[0], 0)) if times is None else times[:, None]
    new = _Cache(k, v, offsets, column.long())
    if past is None:
        cache = _Cache(*(part.clone(memory_format=torch.contiguous_format) for part in new))
    else:
        cache = _extend(past, new, layer.kernel)
    spec = spec._replace(
        offsets=cache.offsets,
        query_offsets=None if past is None else offsets,
        num_targets=offsets.diff() if candidates else None,
        timestamps=None if times is None else cache.timestamps[:, 0],
    )
    layer.finish(out, uvqk, attend(q, cache.k, cache.v, spec, layer.kernel), Dropout(None, 0))
    return out, *cache


def _detach(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output)


# The attention's arguments describe the new items alone, which are all targets if `candidates`.
# Returns their output, and the cache with them appended.
cached_hstu_layer = define(
    f"cached_hstu_layer(Tensor x, {WEIGHTS_SCHEMA}, Tensor? cache_k, Tensor? cache_v, "
    f"Tensor? cache_offsets, Tensor? cache_timestamps, {SPEC_SCHEMA}, {FORM_SCHEMA}, "
    "bool candidates, str kernel) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
    backward=lambda ctx, *grads: only_needed(ctx),
    save=_detach,
    autocast=AUTOCAST,
)
