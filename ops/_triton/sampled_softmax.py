"""Sampled softmax in Triton. Table rows go straight to registers, a block of samples at a time."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.backend import interpreting
from .._core.tensors import contiguous
from .._logits import LEAST_NORM
from .._pytorch.sampled_softmax import table_gradient
from .._sampled_softmax import SampledSoftmax, SampledSoftmaxBackward
from .launch import Constants, Launcher, power_of_two

_LEAST_SQUARE = tl.constexpr(LEAST_NORM**2)
_LOGITS = tl.constexpr(256)  # Read at a time


@triton.jit
def _load_unit(
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rows `[n, 1]` of `matrix` in float32, scaled to unit length, and their squared lengths."""
    column = tl.arange(0, COLUMNS)[None, :]
    vectors = tl.load(matrix + rows * WIDTH + column, live & (column < WIDTH), 0).to(tl.float32)
    squares = tl.sum(vectors * vectors, 1, keep_dims=True)
    if NORMALIZE:
        vectors *= tl.rsqrt(tl.maximum(squares, _LEAST_SQUARE))
    return vectors, squares


@triton.jit
def _through_unit(
    grad: tl.tensor, units: tl.tensor, squares: tl.tensor, NORMALIZE: tl.constexpr
) -> tl.tensor:
    """The gradient of the rows that `_load_unit` read, from that of the `units` it returned."""
    if NORMALIZE:
        along = tl.where(squares < _LEAST_SQUARE, 0.0, tl.sum(grad * units, 1, keep_dims=True))
        grad = (grad - units * along) * tl.rsqrt(tl.maximum(squares, _LEAST_SQUARE))
    return grad


@triton.jit
def _draw(
    positives: tl.tensor,
    negatives: tl.tensor,
    position: tl.tensor,
    slot: tl.tensor,
    samples: tl.tensor,
    items: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The items in a position's slots, of which 0 is the positive, and which of them count."""
    positive = tl.load(positives + position).to(tl.int64)
    sampled = (slot > 0) & (slot <= samples)
    item = tl.load(negatives + position * samples + slot - 1, sampled, 0).to(tl.int64)
    item = tl.where(sampled, item, positive)
    return tl.minimum(tl.maximum(item, 0), items - 1), (slot == 0) | (item != positive)


@Launcher
def _sampled_forward(
    losses: tl.tensor,
    logits: tl.tensor,
    log_q: tl.tensor,
    queries: tl.tensor,
    table: tl.tensor,
    positives: tl.tensor,
    negatives: tl.tensor,
    learned_temperature: tl.tensor,
    samples: tl.int64,
    items: tl.int64,
    sharpness: tl.float32,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """A program computes one position's logits, and its loss by a running log-sum-exp."""
    position = tl.program_id(0).to(tl.int64)
    row = position + tl.zeros([1, 1], tl.int64)
    query, _squares = _load_unit(queries, row, row >= 0, WIDTH, COLUMNS, NORMALIZE)
    if learned_temperature is not None:
        sharpness /= tl.load(learned_temperature).to(tl.float32)
    top = tl.full([SLOTS, 1], -3e38, tl.float32)
    mass = tl.zeros([SLOTS, 1], tl.float32)
    positive = tl.zeros([SLOTS, 1], tl.float32)
    first = position * 0
    while first <= samples:
        slot = first + tl.arange(0, SLOTS)[:, None]
        item, live = _draw(positives, negatives, position, slot, samples, items)
        vectors, _lengths = _load_unit(table, item, live, WIDTH, COLUMNS, NORMALIZE)
        scores = tl.sum(vectors * query, 1, keep_dims=True) * sharpness
        if log_q is not None:
            scores -= tl.load(log_q + item, live, 0).to(tl.float32)
        scores = tl.where(live, scores, float("-inf"))
        tl.store(logits + position * (samples + 1) + slot, scores, slot <= samples)
        positive = tl.where(slot == 0, scores, positive)
        higher = tl.maximum(top, scores)
        mass = mass * tl.exp(top - higher) + tl.exp(scores - higher)
        top = higher
        first += SLOTS
    peak = tl.max(top)
    tl.store(losses + position, peak - tl.sum(positive) + tl.log(tl.sum(mass * tl.exp(top - peak))))


@triton.jit
def _peak_and_share(logits: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The greatest of some logits, and the chance that a softmax gives it."""
    peak, mass, first = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32), count * 0
    while first < count:
        slot = first + tl.arange(0, _LOGITS)
        scores = tl.load(logits + slot, slot < count, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
        peak = higher
        first += _LOGITS
    return peak, tl.div_rn(1.0, mass)


@Launcher
def _sampled_backward(
    grad_queries: tl.tensor,
    grad_table: tl.tensor,
    grad: tl.tensor,
    logits: tl.tensor,
    queries: tl.tensor,
    table: tl.tensor,
    positives: tl.tensor,
    negatives: tl.tensor,
    learned_temperature: tl.tensor,
    samples: tl.int64,
    items: tl.int64,
    sharpness: tl.float32,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """A program computes one query's gradient, and adds its share to `grad_table` if given."""
    position = tl.program_id(0).to(tl.int64)
    row, column = position + tl.zeros([1, 1], tl.int64), tl.arange(0, COLUMNS)[None, :]
    query, query_squares = _load_unit(queries, row, row >= 0, WIDTH, COLUMNS, NORMALIZE)
    if learned_temperature is not None:
        sharpness /= tl.load(learned_temperature).to(tl.float32)
    logits += position * (samples + 1)
    peak, share = _peak_and_share(logits, samples + 1)
    upstream = tl.load(grad + position) * sharpness
    pulls = tl.zeros([SLOTS, COLUMNS], tl.float32)
    first = position * 0
    while first <= samples:
        slot = first + tl.arange(0, SLOTS)[:, None]
        item, live = _draw(positives, negatives, position, slot, samples, items)
        vectors, squares = _load_unit(table, item, live, WIDTH, COLUMNS, NORMALIZE)
        chances = tl.exp(tl.load(logits + slot, live, float("-inf")) - peak) * share
        weights = tl.where(slot == 0, chances - 1, chances) * upstream
        pulls += weights * vectors
        if grad_table is not None:
            shares = _through_unit(weights * query, vectors, squares, NORMALIZE)
            targets = grad_table + item * WIDTH + column
            tl.atomic_add(targets, shares, live & (column < WIDTH), sem="relaxed")
        first += SLOTS
    pull = _through_unit(tl.sum(pulls, 0, keep_dims=True), query, query_squares, NORMALIZE)
    tl.store(grad_queries + row * WIDTH + column, pull, column < WIDTH)


@functools.cache
def _constants(width: int, normalize: bool) -> Constants:
    """Small blocks leave registers for many programs, which hide each other's scattered reads."""
    columns = power_of_two(width)
    slots = min(max(256 // columns, 4 if columns <= 256 else 1), 32)
    if interpreting():  # Its cost is by the block, whatever the size.
        slots = 32
    warps = min(max(columns // 512, 1), 16)
    return Constants(
        NORMALIZE=normalize, WIDTH=width, COLUMNS=columns, SLOTS=slots, num_warps=warps
    )


def _launch(kernel: Launcher, call: SampledSoftmax, *tensors: Tensor | None) -> None:
    settings, (items, width) = call.settings, call.table.shape
    inputs = (
        call.queries,
        call.table,
        call.positives,
        call.negatives,
        settings.learned_temperature,
    )
    scalars = (call.negatives.shape[1], items, 1 / settings.temperature)
    constants = _constants(width, settings.normalize)
    kernel.launch(call.queries.shape[0], (*tensors, *inputs, *scalars), constants)


def forward(losses: Tensor, logits: Tensor, call: SampledSoftmax) -> None:
    _launch(_sampled_forward, call, losses, logits, call.settings.log_q)


def backward(grad_queries: Tensor, grad_table: Tensor | None, back: SampledSoftmaxBackward) -> None:
    sums, call = None, back.call
    if grad_table is not None:
        if torch.are_deterministic_algorithms_enabled():
            grad_table.copy_(table_gradient(back.logits_gradient(), call))
        else:
            sums = grad_table.float().zero_()
    _launch(_sampled_backward, call, grad_queries, sums, *contiguous(back.grad, back.logits))
    if grad_table is not None and sums is not None and sums is not grad_table:
        grad_table.copy_(sums)
