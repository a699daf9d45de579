"""Split-Sinkhorn: the three sets of weights with which a hyper-connection mixes its streams."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, define
from ._core.tensors import accumulator

_SINKHORN = Backends("sinkhorn")
_MOST_STREAMS = 8  # A token's matrix stays in registers.


def check_settings(hc_mult: int, sinkhorn_iters: int, eps: float) -> None:
    if not 1 <= hc_mult <= _MOST_STREAMS:
        raise ValueError(f"hc_mult must lie in [1, {_MOST_STREAMS}], got {hc_mult}")
    if sinkhorn_iters < 1:
        raise ValueError(f"sinkhorn_iters must be at least 1, got {sinkhorn_iters}")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")


class SplitSinkhorn(NamedTuple):
    mixes: Tensor
    hc_scale: Tensor
    hc_base: Tensor
    hc_mult: int
    sinkhorn_iters: int
    eps: float
    kernel: str

    def leading(self) -> list[int]:
        """Check the arguments, and return the leading shape."""
        mixes, scale, base, n = self.mixes, self.hc_scale, self.hc_base, self.hc_mult
        check_settings(n, self.sinkhorn_iters, self.eps)
        width, shape = n * (n + 2), [*mixes.shape]
        if not shape or checks.known(shape[-1] != width):
            raise ValueError(f"mixes must have shape [..., {width}] for hc_mult={n}, got {shape}")
        checks.check_floating("mixes", mixes)
        checks.check_floating("hc_scale", scale)
        checks.check_floating("hc_base", base)
        checks.check_shape("hc_scale", scale, 3)
        checks.check_shape("hc_base", base, width)
        if not mixes.device == scale.device == base.device:
            checks.check_device("hc_scale", scale, mixes)
            checks.check_device("hc_base", base, mixes)
        return shape[:-1]

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        leading, n, new = self.leading(), self.hc_mult, self.mixes.new_empty
        return new(*leading, n), new(*leading, n), new(*leading, n, n)

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        pre, post, comb = outputs = self.fake()
        mixes, scale, base = (
            self.mixes.contiguous(),
            self.hc_scale.contiguous(),
            self.hc_base.contiguous(),
        )
        _SINKHORN.choose(self.kernel, mixes).forward(
            pre, post, comb, mixes, scale, base, self.hc_mult, self.sinkhorn_iters, self.eps
        )
        return outputs

    @staticmethod
    def backward(pre: Tensor, post: Tensor, comb: Tensor, call: "SplitSinkhorn") -> Gradients:
        mixes, sums = _backward(pre, post, comb, call)
        scale, base = sums.split_with_sizes((3, sums.numel() - 3))
        return {"mixes": mixes, "hc_scale": scale, "hc_base": base}


class SplitSinkhornBackward(NamedTuple):
    """The gradient of `mixes`, then those of `hc_scale` and `hc_base` end to end."""

    grad_pre: Tensor
    grad_post: Tensor
    grad_comb: Tensor
    call: SplitSinkhorn

    def check(self) -> None:
        leading, n = self.call.leading(), self.call.hc_mult
        for name, dims in (("grad_pre", [n]), ("grad_post", [n]), ("grad_comb", [n, n])):
            checks.check_shape(name, getattr(self, name), *leading, *dims)
            checks.check_dtype(name, getattr(self, name), self.call.mixes)

    def fake(self) -> tuple[Tensor, Tensor]:
        mixes = self.call.mixes
        sums = mixes.new_empty(3 + mixes.shape[-1], dtype=accumulator(mixes.dtype))
        return mixes.new_empty(mixes.shape), sums

    def run(self) -> tuple[Tensor, Tensor]:
        call = self.call
        mixes, scale, base = (
            call.mixes.contiguous(),
            call.hc_scale.contiguous(),
            call.hc_base.contiguous(),
        )
        out, backend = torch.empty_like(mixes), _SINKHORN.choose(call.kernel, mixes)
        grads = self.grad_pre.contiguous(), self.grad_post.contiguous(), self.grad_comb.contiguous()
        settings = (call.hc_mult, call.sinkhorn_iters, call.eps)
        return out, backend.backward(out, *grads, mixes, scale, base, *settings)


_split_sinkhorn = define("split_sinkhorn", SplitSinkhorn, exportable=True)
_backward = define("split_sinkhorn_backward", SplitSinkhornBackward)


def hc_split_sinkhorn(
    mixes: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int = 4,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    kernel: Kernel = Kernel.AUTO,
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn logits into a hyper-connection's `pre [..., n]`, `post [..., n]` and `comb [..., n, n]`.

    With `n = hc_mult`, from 1 to 8, the last axis of `mixes` and `hc_base` holds parts of `n`, `n`
    and `n * n` entries. Part p has logits `z = mixes * hc_scale[p] + hc_base`. `pre` is
    `sigmoid(z) + eps` and `post` is `2 * sigmoid(z)`. `comb` is `softmax(z, -1) + eps`, divided by
    (column sum + `eps`), then `sinkhorn_iters - 1` times by (row sum + `eps`) and by
    (column sum + `eps`).

    Computed in float32 at least and returned in the dtype of `mixes`. The backward saves only the
    inputs, and is repeatable. Never syncs.
    """
    parts = _split_sinkhorn(
        mixes, hc_scale, hc_base, hc_mult, sinkhorn_iters, eps, kernel_name(kernel)
    )
    return parts[0], parts[1], parts[2]
