"""The HSTU layer on new items that follow cached ones. Its results are detached."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ._cached_attention import CachedSpec, attend_cached
from ._core import checks
from ._core.backend import Kernel, kernel_name
from ._core.define import define
from ._core.dropout import Dropout
from ._layer import MATMUL_WEIGHTS, Form, Layer, Weights, named_parts


def split_heads(uvqk: Tensor, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """The views q, k and v of a projection."""
    hidden, keyed = form.num_heads * form.hidden_dim, form.num_heads * form.attention_dim
    parts = uvqk.split_with_sizes((hidden, hidden, keyed, keyed), 1)
    q, k = (parts[n].unflatten(1, (form.num_heads, form.attention_dim)) for n in (2, 3))
    return q, k, parts[1].unflatten(1, (form.num_heads, form.hidden_dim))


def _timed(spec: CachedSpec) -> CachedSpec:
    """`spec` with the times that its attention reads. A traced graph knows them only as it runs."""
    if spec.time_bias is None:
        return spec._replace(timestamps=None, query_times=None, cache_timestamps=None)
    if spec.timestamps is None and spec.query_times is None:
        spec = spec._replace(time_bias=None)
    if (kept := spec.cache_timestamps) is None or spec.cache_k is None:
        return spec
    checks.check_indices("cache.timestamps", kept, spec.cache_k, *spec.cache_k.shape[:-2], "0 or 1")
    return spec._replace(cache_timestamps=kept[..., 0] if kept.shape[-1] else None)


class HSTULayerStep(NamedTuple):
    """The output, the projection that holds k and v, and the times to keep with them."""

    x: Tensor
    weights: Weights
    spec: CachedSpec
    form: Form
    kernel: str

    def checked_parts(self) -> tuple[Layer, CachedSpec]:
        layer, spec = Layer(self.x, self.weights, self.form, self.kernel), _timed(self.spec)
        layer.check()
        for name, part in (("cache.k", spec.cache_k), ("cache.v", spec.cache_v)):
            if part is not None and part.dtype != layer.dtype:
                raise TypeError(
                    f"{name} must be {layer.dtype}, in which this call computes, got {part.dtype}"
                )
        spec.check(self.x, layer.heads, layer.dqk, layer.dv, "cache.")
        return layer, spec

    @staticmethod
    def project(layer: Layer) -> tuple[Tensor, Tensor]:
        """`layer.project()`, with v, q and k as the attention reads them."""
        out, uvqk = layer.project()
        if layer.paper:
            torch.nn.functional.silu(uvqk[:, layer.hidden :], inplace=True)
        return out, uvqk

    def kept_times(self, spec: CachedSpec) -> Tensor:
        if spec.timestamps is None:
            return self.x.new_empty(self.x.shape[0], 0, dtype=torch.int64)
        return spec.timestamps[:, None].to(
            torch.int64, copy=True, memory_format=torch.contiguous_format
        )

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        layer, spec = self.checked_parts()
        return self.x.new_empty(self.x.shape), layer.new(layer.projected), self.kept_times(spec)

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        layer, spec = self.checked_parts()
        spec.verify(self.x.shape[0], "cache.")
        out, uvqk = self.project(layer)
        attention = attend_cached(*split_heads(uvqk, self.form), spec, self.kernel)
        layer.finish(out, uvqk, attention, Dropout(None, 0))
        return out, uvqk, self.kept_times(spec)


_operator = define(
    "hstu_layer_step", HSTULayerStep, differentiable=0, lower=MATMUL_WEIGHTS, composite=True
)


def hstu_layer_step(
    x: Tensor,
    offsets: Tensor,
    weights: Mapping[str, Tensor | None],
    cache_k: Tensor | None,
    cache_v: Tensor | None,
    cache_offsets: Tensor | None,
    *,
    num_heads: int,
    attention_dim: int,
    hidden_dim: int,
    alpha: float,
    scale: float,
    form: str = "production",
    candidates: bool = False,
    pages: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_len: int = 0,
    timestamps: Tensor | None = None,
    query_times: Tensor | None = None,
    cache_timestamps: Tensor | None = None,
    kernel: Kernel = Kernel.AUTO,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`hstu_layer` around `cached_attention`, for new items `x [total, dim]`.

    The arguments are those two functions'. The cache is three Nones where nothing is cached yet.
    With Triton it never syncs.

    Returns:
        The output `[total, dim]`, and what a cache keeps of the new items: k and v, as views
        `[total, H, D]`, and their times, `[total, 1]`, or `[total, 0]` if none were read.
        `cache_timestamps` has that last axis too. All are detached.
    """
    tensors, sizes = named_parts(weights, form, num_heads, attention_dim, hidden_dim)
    cache = (cache_k, cache_v, cache_offsets, cache_timestamps, pages)
    bias = (weights.get("position_bias"), weights.get("time_bias"), timestamps, query_times)
    mask = (candidates, False, max_attn_len, contextual_len)
    spec = CachedSpec(offsets, *cache, *bias, alpha, scale, *mask)
    results = _operator(x, tensors, spec, sizes, kernel_name(kernel))
    _, k, v = split_heads(results[1], sizes)
    return results[0], k, v, results[2]
