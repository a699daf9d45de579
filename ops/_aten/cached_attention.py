"""Attention over cached keys. Having no loops, this form joins them to the new ones."""

from torch import Tensor

from .._cached_attention import CachedAttention, CachedSpec
from .._cached_layer import CachedHSTULayer
from .._concat import Concat
from .._core.checks import size_of
from .._core.dropout import Dropout
from .._core.rows import locate
from .._layer_step import HSTULayerStep, split_heads
from .attention import attend
from .lookup import at
from .mode import aten_form


def _attend_cached(q: Tensor, k: Tensor, v: Tensor, spec: CachedSpec) -> Tensor:
    whole, offsets = spec.without_cache(), spec.cache_offsets
    if offsets is None:
        return attend(q, k, v, whole)
    slots = None
    if spec.pages is not None:
        assert spec.cache_k is not None
        size, (rows, places) = spec.cache_k.shape[1], locate(offsets, size_of(offsets[-1]))
        pages = at(spec.pages.flatten(), rows * spec.pages.shape[1] + places // size)
        slots = pages * size + places % size

    def joined(old: Tensor | None, new: Tensor) -> tuple[Tensor, ...]:
        assert old is not None
        old = old if slots is None else at(old.flatten(0, 1), slots)
        return Concat(old, new, offsets, spec.offsets, None, None, None, "pytorch").run()

    k, whole_offsets = joined(spec.cache_k, k)
    times = None if spec.timestamps is None else joined(spec.cache_timestamps, spec.timestamps)[0]
    whole = whole._replace(
        offsets=whole_offsets,
        query_offsets=spec.offsets,
        num_targets=spec.offsets.diff() if spec.candidates else None,
        timestamps=times,
    )
    result = attend(q, k, joined(spec.cache_v, v)[0], whole, spec.softmax)
    return result * spec.scale if spec.softmax else result


@aten_form.register
def _cached_attention(call: CachedAttention) -> Tensor:
    call.check_form()
    return _attend_cached(call.q, call.k, call.v, call.spec).detach()


@aten_form.register
def _hstu_layer_step(call: HSTULayerStep) -> tuple[Tensor, ...]:
    layer, spec = call.checked_parts()
    out, uvqk = call.project(layer)
    layer.finish(out, uvqk, _attend_cached(*split_heads(uvqk, call.form), spec), Dropout(None, 0))
    return out.detach(), uvqk.detach(), call.kept_times(spec)


@aten_form.register
def _cached_hstu_layer(call: CachedHSTULayer) -> tuple[Tensor, ...]:
    return call.results(lambda part: part.run() if isinstance(part, Concat) else aten_form(part))
