"""Norms of items in PyTorch: alone, and with HSTU's gate and dropout.

The gate maps u (the first columns of `uvqk`) and the attention's result a to `SiLU(u) * norm(a)`,
after `SiLU(u)` and a themselves if `gated` has room for all three.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from .._core.dropout import FIRST, SECOND, STEP, Dropout
from .._core.tensors import accumulator
from .._norms import LAYER_NORM, Form

Pair = tuple[Tensor | None, Tensor | None]


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, form: Form
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor | None, Tensor | None]]]:
    """Return x's norm in float32 at least, and the function that gives its three gradients."""
    dtype = accumulator(x.dtype)
    x, shape = x.to(dtype), x.shape[1:]
    weight, bias = (None if part is None else part.to(dtype) for part in (weight, bias))
    if form.norm != "layer":
        return _other_norm(x, weight, bias, form)
    normed, mean, rstd = torch.ops.aten.native_layer_norm(x, shape, weight, bias, form.eps)
    saved = (x, shape, mean, rstd, weight, bias, (True, weight is not None, bias is not None))
    return normed, lambda grad: torch.ops.aten.native_layer_norm_backward(grad.to(dtype), *saved)


def _other_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, form: Form
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]]:
    grouped, groups = form.norm == "group", form.groups(weight)
    lines = x.unflatten(1, (groups, x.shape[1] // groups))
    lines = lines - lines.mean(2, keepdim=True) if grouped else lines
    factor = (lines.square().mean(2, keepdim=True) + form.eps).rsqrt()
    standard, spread = lines * factor, (-1, 1) if grouped else (-1,)
    scale = 1 if weight is None else weight.reshape(spread)
    normed = standard * scale if bias is None else standard * scale + bias.reshape(spread)

    def backward(grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad, axes = grad.to(x.dtype).reshape(lines.shape), (0, 2) if grouped else (0, 1)
        inner = grad * scale
        along = (inner * standard).mean(2, keepdim=True)
        inner = inner - inner.mean(2, keepdim=True) if grouped else inner
        dx = (inner - standard * along) * factor
        return dx.flatten(1), (grad * standard).sum(axes), grad.sum(axes)

    return normed.flatten(1), backward


def normalize(
    normed: Tensor,
    out: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form = LAYER_NORM,
) -> None:
    """Fill `normed` with the norm of x, and `out`, if given, with `x + shift`."""
    normed.copy_(_norm(x, weight, bias, form)[0])
    if out is not None:
        out.copy_(x if shift is None else x + shift)


def normalize_backward(
    dx: Tensor,
    normed: Tensor,
    grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    form: Form = LAYER_NORM,
    learned: bool = True,
) -> Pair:
    """Fill `dx`, given the norm's gradient in `normed`; return those of `weight` and `bias`.

    In a layer, `grad` is the gradient of `out`, and `normed` is left holding the norm's value.
    Unless the two parameters are `learned`, a back end may give None for them.
    """
    value, backward = _norm(x, weight, bias, form)
    through_norm, d_weight, d_bias = backward(normed)
    if grad is None:
        dx.copy_(through_norm)
    else:
        torch.add(through_norm, grad, out=dx)
        normed.copy_(value)
    return d_weight, d_bias


def _fold(bits: Tensor) -> Tensor:
    return bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF))


def _scramble(bits: Tensor) -> Tensor:
    return _fold(bits.mul_(FIRST)).mul_(SECOND)


def _keys(count: int, seed: Tensor) -> Tensor:
    places = torch.arange(count, device=seed.device).int()
    return _fold(_scramble(places.add_(seed.int())))


def _gains(like: Tensor, parts: int, dropout: Dropout) -> Tensor | None:
    """What dropout multiplies `parts` tensors shaped as `like` by, side by side."""
    if dropout.seed is None:
        return None
    (total, width), seed = like.shape, dropout.seed.long()
    draws = _scramble(_keys(total, seed)[:, None] ^ _keys(width, seed >> 32))
    gains = like.new_empty((total, parts * width))
    for index, part in enumerate(gains.split(width, 1)):
        part.copy_((draws.mul_(STEP) if index else draws) >= dropout.threshold)
    return gains.mul_(dropout.gain)


def _fill(gated: Tensor, u: Tensor, a: Tensor, normed: Tensor, gains: Tensor | None) -> None:
    value = u * normed
    if gated.shape[1] != a.shape[1]:
        value = torch.cat([u, a, value], 1)
    gated.copy_(value if gains is None else value.mul_(gains))


def gate(
    gated: Tensor,
    uvqk: Tensor,
    a: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout: Dropout,
    form: Form = LAYER_NORM,
) -> None:
    dtype, width = accumulator(a.dtype), a.shape[1]
    u = silu(uvqk.narrow(1, 0, width).to(dtype))
    gains = _gains(u, gated.shape[1] // width, dropout)
    _fill(gated, u, a, _norm(a, weight, bias, form)[0], gains)


def gated_matmul_for(x: Tensor, matrix: Tensor, projected: int) -> None:
    """This back end never gates within a matmul."""


def gate_backward(
    buffer: Tensor,
    da: Tensor,
    gated_width: int,
    uvqk: Tensor,
    a: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout: Dropout,
    form: Form = LAYER_NORM,
    grad: Tensor | None = None,
) -> Pair:
    """Fill `da`, and the first columns of `buffer` with du; return the norm's two gradients.

    The result's gradient is `grad`. Without that, the next `gated_width` columns of `buffer` come
    holding it, and are left holding the result.
    """
    dtype, width = accumulator(a.dtype), a.shape[1]
    raw = uvqk[:, :width].to(dtype)
    gated = buffer[:, width : width + gated_width] if grad is None else grad
    u, (normed, backward) = silu(raw), _norm(a, weight, bias, form)
    gains = _gains(u, gated.shape[1] // width, dropout)
    *direct, d_product = (gated.to(dtype) if gains is None else gated * gains).split(width, 1)
    du, (through_norm, d_weight, d_bias) = d_product * normed, backward(d_product * u)
    if direct:
        du += direct[0]
        through_norm += direct[1]
    buffer[:, :width] = torch.ops.aten.silu_backward(du, raw)
    da.copy_(through_norm)
    if grad is None:
        _fill(gated, u, a, normed, gains)
    return d_weight, d_bias
