"""Attention over cached keys on Triton: tile sizes and launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._cached_attention import CachedSpec
from .._core.tensors import contiguous
from .attention.buckets import edges
from .attention.cached import Logits, Times, cached_kernel, merge_kernel
from .attention.cached_plan import Pages, Pieces
from .attention.operands import Operand, Rows, for_kernel
from .attention.settings import configure
from .launch import alignment, is_hopper, processors
from .tiles import unit_step


class _Tiles(NamedTuple):
    queries: int
    keys: int
    stages: int
    least_steps: int = 4  # The fewest tiles of keys that are worth a piece of their own
    programs: int = 2  # How many share a multiprocessor
    warps: int = 4
    merged_lines: int = 4
    merge_stages: int = 8


def _tiles(like: Tensor, width: int, paged: bool, biased: bool) -> _Tiles:
    if like.dtype == torch.float32:
        return _Tiles(16, 16, 1) if width > 128 else _Tiles(32, 32, 2)
    if width > 128 or not is_hopper(like):
        return _Tiles(64, 32, 2)
    if biased:
        return _Tiles(64, 32, 3)
    # Triton shares the stages between the lookups of pages and the loads that wait for them.
    return _Tiles(64, 64, 5 if paged else 3)


def forward(out: Tensor, q: Tensor, k: Tensor, v: Tensor, spec: CachedSpec) -> None:
    assert spec.cache_k is not None and spec.cache_v is not None and spec.cache_offsets is not None
    batch, paged = spec.offsets.shape[0] - 1, spec.pages is not None
    biased = spec.position_bias is not None or spec.time_bias is not None
    plain = spec.candidates or not spec.max_attn_len
    config = configure(q, v, not spec.candidates, plain, spec.softmax, biased)
    tiles = _tiles(q, max(config.WIDE_QK, config.WIDE_V), paged, biased)

    most = max(tiles.programs * processors(q) // config.HEADS, 4)  # So many fill the GPU once.
    lines = (most, config.HEADS, tiles.queries)
    sums = q.new_empty(*lines, config.WIDE_V, dtype=torch.float32)
    norms = q.new_empty(*lines, 2, dtype=torch.float32) if spec.softmax else None
    pieces = Pieces(sums, norms, q.new_empty(most, 3, dtype=torch.int64), most)

    cache_k, cache_v = unit_step(spec.cache_k), unit_step(spec.cache_v)
    tensors = (unit_step(q), unit_step(k), unit_step(v), cache_k, cache_v)
    operands = [Operand(part, *part.stride()[-3:-1]) for part in tensors]
    strides = [stride for part in tensors for stride in part.stride()[:-1]]
    pages = Pages(None, 0, 0, 0)
    if spec.pages is not None:
        table = spec.pages.contiguous()
        pages = Pages(table, table.shape[1], cache_k.stride(0), cache_v.stride(0))
    sizes = (batch, spec.cache_k.shape[0], q.shape[0], spec.max_attn_len, spec.contextual_len)
    position_bias, time_bias = contiguous(spec.position_bias, spec.time_bias)
    terms = Logits(
        position_bias,
        time_bias,
        None if spec.time_bias is None else edges(q.device),
        0 if spec.position_bias is None else spec.position_bias.shape[0] // 2,
        spec.alpha,
    )
    config = for_kernel(config, QUERIES=tiles.queries, KEYS=tiles.keys, ALIGN=alignment(*strides))
    cached_kernel(
        (q.shape[0] // tiles.queries + batch + most) * lines[1],
        out,
        pieces,
        Rows(spec.cache_offsets.contiguous(), spec.offsets.contiguous(), None, None, *sizes),
        pages,
        *operands,
        Times(*contiguous(spec.query_times, spec.timestamps, spec.cache_timestamps)),
        terms,
        spec.scale,
        C=config,
        PAGE=int(spec.cache_k.shape[1]) if paged else 0,
        LEAST_STEPS=tiles.least_steps,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    merge_kernel(
        most * lines[1] * (tiles.queries // tiles.merged_lines),
        *(out, pieces, spec.scale),
        C=config,
        LINES=tiles.merged_lines,
        STAGES=tiles.merge_stages,
    )
