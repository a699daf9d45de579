"""Split-Sinkhorn in Triton.

Matrices are loaded as `[row * token, column]` and viewed as `[row, token, column]`. The threads
then cover one row of a tile's tokens, so each holds whole columns, and with 2 or 4 streams a whole
matrix: the rounds need no traffic between threads. A load in three axes does not fix that layout.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.backend import interpreting
from .launch import Constants, Launcher, cdiv, power_of_two

_INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """`1 / x` within one ulp, in one instruction where a division takes five."""
    if _INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    return result


@triton.jit
def _block(
    tokens: tl.tensor, ROWS: tl.constexpr, N: tl.constexpr, SIDE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens, a part's `ROWS x SIDE` entries, and which entries and cells exist."""
    line = tl.arange(0, ROWS * TILE)[:, None]
    token = tl.program_id(0).to(tl.int64) * TILE + line % TILE
    row, column = line // TILE, tl.arange(0, SIDE)[None, :]
    real = (row < N) & (column < N)
    return token, row * N + column, real, real & (token < tokens)


@triton.jit
def _logits(
    inputs: tl.tuple, block: tl.tuple, PART: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One part of `mixes`, and its logits."""
    mixes, scale, base = inputs
    token, entry, real, live = block
    x = tl.load(mixes + token * (N * (N + 2)) + PART * N + entry, live, 0).to(tl.float32)
    shift = tl.load(base + PART * N + entry, real, 0).to(tl.float32)
    return x, x * tl.load(scale + PART).to(tl.float32) + shift


@triton.jit
def _matrices(lines: tl.tensor) -> tl.tensor:
    return tl.reshape(lines, (lines.shape[1], lines.shape[0] // lines.shape[1], lines.shape[1]))


@triton.jit
def _softmax(logits: tl.tensor, real: tl.tensor) -> tl.tensor:
    top = tl.max(tl.where(real, logits, -3e38), 1, keep_dims=True)
    powers = tl.exp(tl.where(real, logits - top, float("-inf")))
    # A real row sums to 1 or more. The bound keeps the padding's rows at 0.
    return powers * _reciprocal(tl.maximum(tl.sum(powers, 1, keep_dims=True), 0.5))


@triton.jit
def _divisor(matrix: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """The sums along `AXIS` plus `eps`, or 1 for the padding, which would give 0 / 0."""
    lines = tl.arange(0, matrix.shape[0])
    lines = lines[None, None, :] if AXIS == 0 else lines[:, None, None]
    return tl.sum(matrix, AXIS, keep_dims=True) + tl.where(lines < N, eps, 1.0)


@triton.jit
def _rounds(matrix: tl.tensor, count: tl.tensor, eps: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Normalise the rows and then the columns, `count` times."""
    while count > 0:
        matrix *= _reciprocal(_divisor(matrix, eps, 2, N))
        matrix *= _reciprocal(_divisor(matrix, eps, 0, N))
        count -= 1
    return matrix


@Launcher
def _sinkhorn_forward(
    pre: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    mixes: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    tokens: tl.int64,
    rounds: tl.int64,
    eps: tl.float32,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program computes the three results of `TILE` tokens."""
    inputs = (mixes, scale, base)
    vector, square = _block(tokens, 1, N, SIDE, TILE), _block(tokens, SIDE, N, SIDE, TILE)
    _, pre_logits = _logits(inputs, vector, 0, N)
    _, post_logits = _logits(inputs, vector, 1, N)
    _, logits = _logits(inputs, square, 2, N)
    token, entry, _real, live = vector
    tl.store(pre + token * N + entry, tl.sigmoid(pre_logits) + eps, live)
    tl.store(post + token * N + entry, tl.sigmoid(post_logits) * 2, live)

    token, entry, real, live = square
    matrix = _matrices(tl.where(real, _softmax(logits, real) + eps, 0.0))
    matrix *= _reciprocal(_divisor(matrix, eps, 0, N))
    matrix = _rounds(matrix, rounds.to(tl.int32), eps, N)
    tl.store(comb + token * (N * N) + entry, tl.reshape(matrix, live.shape), live)


@triton.jit
def _store_gradients(
    outputs: tl.tuple,
    grad: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    block: tl.tuple,
    PART: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """From the gradient of a part's logits: that of `mixes`, and this program's partial sums."""
    grad_mixes, partials = outputs
    token, entry, _real, live = block
    factor = tl.load(scale + PART).to(tl.float32)
    tl.store(grad_mixes + token * (N * (N + 2)) + PART * N + entry, grad * factor, live)
    grad = tl.where(live, grad, 0.0)
    partials += tl.program_id(0)
    programs = tl.num_programs(0).to(tl.int64)
    tl.store(partials + PART * programs, tl.sum(tl.sum(grad * x, 1), 0))
    sums = tl.sum(tl.reshape(grad, (grad.shape[0] // TILE, TILE, grad.shape[1])), 1)
    row, column = tl.arange(0, sums.shape[0])[:, None], tl.arange(0, sums.shape[1])[None, :]
    tl.store(partials + (3 + (PART + row) * N + column) * programs, sums, (row < N) & (column < N))


@triton.jit
def _undo_rounds(
    grad: tl.tensor,
    matrix: tl.tensor,
    count: tl.tensor,
    last: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Carry `grad` back through the `min(count, SPAN)` rounds that start from `matrix`.

    Between rounds it is the gradient of the matrix's logarithm, which stays bounded however small
    the entries get. After the `last` round it is that of the matrix.
    """
    divisors: tl.tuple = ()
    for step in tl.static_range(2 * SPAN):
        divisor = tl.where(step // 2 < count, _divisor(matrix, eps, 2 - step % 2 * 2, N), 1.0)
        matrix *= _reciprocal(divisor)
        divisors += (divisor,)
    grad *= tl.where(last, matrix, 1.0)
    for step in tl.static_range(2 * SPAN - 1, -1, -1):
        sums = tl.sum(grad, 2 - step % 2 * 2, keep_dims=True)
        grad -= matrix * tl.where(step // 2 < count, sums, 0.0)
        matrix *= divisors[step]
    return grad


@Launcher
def _sinkhorn_backward(
    grad_mixes: tl.tensor,
    partials: tl.tensor,
    grad_pre: tl.tensor,
    grad_post: tl.tensor,
    grad_comb: tl.tensor,
    mixes: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    tokens: tl.int64,
    rounds: tl.int64,
    eps: tl.float32,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program computes the gradients of `TILE` tokens, and their share of the parameters'.

    Undoing a round takes its divisors. Those of `SPAN` rounds fit in registers, so the rounds are
    undone a span at a time, last first, each after a replay from the start.
    """
    inputs, outputs = (mixes, scale, base), (grad_mixes, partials)
    vector = _block(tokens, 1, N, SIDE, TILE)
    token, entry, real, live = vector
    for part in tl.static_range(2):
        x, logits = _logits(inputs, vector, part, N)
        gate = tl.sigmoid(logits)
        grad = tl.load((grad_post if part else grad_pre) + token * N + entry, live, 0)
        grad = grad.to(tl.float32) * gate * (1 - gate) * (part + 1)
        _store_gradients(outputs, grad, x, scale, vector, part, N, TILE)

    square = _block(tokens, SIDE, N, SIDE, TILE)
    token, entry, real, live = square
    x, logits = _logits(inputs, square, 2, N)
    softmax = _softmax(logits, real)
    first = _matrices(tl.where(real, softmax + eps, 0.0))
    first *= _reciprocal(_divisor(first, eps, 0, N))
    grad = _matrices(tl.load(grad_comb + token * (N * N) + entry, live, 0).to(tl.float32))
    count = rounds.to(tl.int32)
    for span in range(tl.maximum(tl.cdiv(count, SPAN), 1)):
        end = count - span * SPAN
        start = tl.maximum(end - SPAN, 0)
        matrix = _rounds(first, start, eps, N)
        grad = _undo_rounds(grad, matrix, end - start, span == 0, eps, N, SPAN)
    grad = tl.reshape(grad - first * tl.sum(grad, 0, keep_dims=True), live.shape)
    grad *= softmax * _reciprocal(tl.maximum(softmax + eps, 1e-37))
    grad -= softmax * tl.sum(grad, 1, keep_dims=True)
    _store_gradients(outputs, grad, x, scale, square, 2, N, TILE)


@functools.cache
def _tiling(n: int, backward: bool) -> Constants:
    """One token a thread where its rows load as single vectors, else one for a few threads."""
    side = power_of_two(n)
    sharing = side // min(n & -n, 4)
    tiling = {"N": n, "SIDE": side, "TILE": 32 // sharing, "num_warps": 1}
    if interpreting():  # Its cost is by the program, whatever the size.
        tiling["TILE"] = 512
    return Constants(tiling, SPAN=7 if side <= 4 else 5) if backward else Constants(tiling)


def forward(
    pre: Tensor,
    post: Tensor,
    comb: Tensor,
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    n: int,
    iters: int,
    eps: float,
) -> None:
    tiling, tokens = _tiling(n, False), pre.numel() // n
    arguments = (pre, post, comb, mixes, scale, base, tokens, iters - 1, eps)
    _sinkhorn_forward.launch(cdiv(tokens, tiling["TILE"]), arguments, tiling)


def backward(
    grad_mixes: Tensor,
    grad_pre: Tensor,
    grad_post: Tensor,
    grad_comb: Tensor,
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    n: int,
    iters: int,
    eps: float,
) -> Tensor:
    tiling, tokens = _tiling(n, True), grad_pre.numel() // n
    programs = cdiv(tokens, tiling["TILE"])
    partials = mixes.new_empty(3 + n * (n + 2), programs, dtype=torch.float32)
    tensors = (grad_mixes, partials, grad_pre, grad_post, grad_comb, mixes, scale, base)
    _sinkhorn_backward.launch(programs, (*tensors, tokens, iters - 1, eps), tiling)
    return partials.sum(1)
