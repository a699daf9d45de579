"""Softmax over shared items in Triton. The PyTorch back end says what each pass computes.

A program keeps a tile of one side, its own, and walks a share of the other side. A side with few
tiles has several shares, whose results are added in a fixed order.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._pytorch import softmax_loss as pytorch
from .._softmax_loss import Side
from .launch import Launcher, cdiv, dot_precision, is_hopper, power_of_two, processors

_LOG2_E = tl.constexpr(1.4426950408889634)
_WIDEST = 512  # Bytes of a vector. Wider ones leave no room for a tile, and go to torch's matmul.


@triton.jit
def _load_side(
    side: tl.tensor, first: tl.tensor, LINES: tl.constexpr, WIDTH: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The vectors, ids and base-2 terms of `LINES` lines of `(vectors, ids, terms, count)`."""
    lines, columns = first + tl.arange(0, LINES), tl.arange(0, WIDE)[None, :]
    live = lines < side[3]
    places = side[0] + lines[:, None].to(tl.int64) * WIDTH + columns
    vectors = tl.load(places, live[:, None] & (columns < WIDTH), 0.0)
    ids = lines
    if side[1] is not None:
        ids = tl.load(side[1] + lines, live, 0).to(tl.int32)
    terms = tl.where(live, 0.0, float("-inf"))
    if side[2] is not None:
        terms = tl.load(side[2] + lines, live, float("-inf")) * _LOG2_E
    return vectors, ids, terms


@Launcher
def _softmax_walk(
    out: tl.tensor,
    own_vectors: tl.tensor,
    own_ids: tl.tensor,
    own_terms: tl.tensor,
    other_vectors: tl.tensor,
    other_ids: tl.tensor,
    other_terms: tl.tensor,
    sharpness: tl.tensor,
    factors: tl.tensor,
    own_count: tl.int64,
    other_count: tl.int64,
    share_size: tl.int64,
    WEIGHTED: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    # One program sums exp(logit) over one share, for each line of its tile. It writes the sum's
    # logarithm, or with WEIGHTED the sum of the other side's vectors under those weights.
    count, others = tl.cast(own_count, tl.int32), tl.cast(other_count, tl.int32)
    tiles = tl.cdiv(count, OWN)
    share, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * OWN
    own, ids, terms = _load_side((own_vectors, own_ids, own_terms, count), first, OWN, WIDTH, WIDE)
    scale = tl.load(sharpness) * _LOG2_E
    peak, mass = tl.full([OWN], -3e38, tl.float32), tl.zeros([OWN], tl.float32)
    sums = tl.zeros([OWN, WIDE], tl.float32)
    size = tl.cast(share_size, tl.int32)
    for step in range(tl.cdiv(tl.minimum(size, others - share * size), OTHERS)):
        start = share * size + step * OTHERS
        other, their_ids, their_terms = _load_side(
            (other_vectors, other_ids, other_terms, others), start, OTHERS, WIDTH, WIDE
        )
        logits = tl.dot(own, other.T, input_precision=PRECISION) * scale + their_terms[None, :]
        if own_terms is not None:
            logits += terms[:, None]
        logits = tl.where(ids[:, None] == their_ids[None, :], float("-inf"), logits)
        if WEIGHTED:
            weights = tl.exp2(logits)
            if factors is not None:
                places = start + tl.arange(0, OTHERS)
                weights *= tl.load(factors + places, places < others, 0.0)[None, :]
            sums = tl.dot(weights.to(other.dtype), other, sums, input_precision=PRECISION)
        else:
            higher = tl.maximum(peak, tl.max(logits, 1))
            mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(logits - higher[:, None]), 1)
            peak = higher
    lines = first + tl.arange(0, OWN)
    at = share.to(tl.int64) * count + lines
    if WEIGHTED:
        columns = tl.arange(0, WIDE)[None, :]
        inside = (lines[:, None] < count) & (columns < WIDTH)
        tl.store(out + at[:, None] * WIDTH + columns, sums, inside)
    else:
        tl.store(out + at, (peak + tl.log2(mass)) / _LOG2_E, lines < count)


@functools.cache
def _tiling(width: int, size: int, weighted: bool, with_ids: bool, hopper: bool) -> dict[str, Any]:
    wide, warps = max(power_of_two(width), 16), 4
    if size == 4 or wide > 128:
        own, others, stages = 64, 32 if wide > 64 else 64, 2
    elif not weighted:
        own, others, stages = 128, 64, 3
    elif hopper and with_ids:
        # Long steps hide the wait for the other side's ids and terms. Two programs must still fit.
        own, others, stages = 64, 128, 2 if wide == 128 else 3
    elif hopper and wide == 128:  # On Triton 3.9, half this height is much slower.
        own, others, stages, warps = 128, 64, 3, 8
    else:
        own, others, stages = 64, 64, 3
    shape = {"WIDTH": width, "WIDE": wide, "OWN": own, "OTHERS": others}
    return {**shape, "WEIGHTED": weighted, "num_warps": warps, "num_stages": stages}


def _walk(
    own: Side, other: Side, sharpness: Tensor, factors: Tensor | None, weighted: bool
) -> Tensor:
    """Each share's result, `[shares, own]`, or `[shares, own, D]` if `weighted`."""
    vectors, others = own.vectors, len(other.vectors)
    count, width = vectors.shape
    tiling = _tiling(
        width, vectors.element_size(), weighted, other.ids is not None, is_hopper(vectors)
    )
    tiles, steps = cdiv(count, tiling["OWN"]), cdiv(others, tiling["OTHERS"])
    shares = max(min(4 * processors(vectors) // tiles, steps // 4), 1)
    share_size = cdiv(steps, shares) * tiling["OTHERS"]
    shares = cdiv(others, share_size)
    out = sharpness.new_empty((shares, count, width) if weighted else (shares, count))
    # Three TF32 products are as exact as one in float32, and several times as fast.
    exact = vectors.dtype == torch.float32 and dot_precision(vectors.dtype) == "ieee"
    tensors = (out, *own, *other, sharpness, factors)
    precision = "tf32x3" if exact else dot_precision(vectors.dtype)
    _softmax_walk(
        tiles * shares, *tensors, count, others, share_size, PRECISION=precision, **tiling
    )
    return out


def _suits(queries: Side, keys: Side) -> bool:
    size = queries.vectors.shape[1] * queries.vectors.element_size()
    counts = (len(queries.vectors), len(keys.vectors))
    return 0 < size <= _WIDEST and all(0 < count < 2**30 for count in counts)


def log_sums(queries: Side, keys: Side, sharpness: Tensor) -> Tensor:
    if not _suits(queries, keys):
        return pytorch.log_sums(queries, keys, sharpness)
    shares = _walk(queries, keys, sharpness, None, False)
    return shares[0] if len(shares) == 1 else shares.logsumexp(0)


def weighted_sums(
    queries: Side, keys: Side, sharpness: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if not _suits(queries, keys):
        return pytorch.weighted_sums(queries, keys, sharpness, factors)

    def summed(own: Side, other: Side, factors: Tensor | None) -> Tensor:
        shares = _walk(own, other, sharpness, factors, True)
        return shares[0] if len(shares) == 1 else shares.sum(0)

    return summed(queries, keys, None), None if factors is None else summed(keys, queries, factors)
