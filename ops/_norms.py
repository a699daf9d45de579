"""Norms of each item, alone or fused with HSTU's gate and dropout."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, define
from ._core.dropout import Dropout

_NORMS = Backends("norms")


class Form(NamedTuple):
    """Which norm. The default is the fused layer's."""

    norm: str = "layer"
    eps: float = 1e-6

    def groups(self, weight: Tensor | None) -> int:
        return weight.shape[0] if self.norm == "group" and weight is not None else 1

    def check(self, name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
        if self.norm not in ("layer", "rms", "group"):
            raise ValueError(f'norm must be "layer", "rms" or "group", got {self.norm!r}')
        if not self.eps > 0:
            raise ValueError(f"eps must be positive, got {self.eps}")
        checks.check_floating(name, x)
        checks.check_shape(name, x, "total", "width")
        size = x.shape[1]
        if self.norm == "group":
            if weight is None:
                raise ValueError("weight must have an entry for each group, got None")
            checks.check_shape("weight", weight, "groups")
            size = weight.shape[0]
            if checks.known(size == 0) or checks.known(x.shape[1] % size != 0):
                raise ValueError(f"the groups must divide the width, {x.shape[1]}, got {size}")
        for label, parameter in (("weight", weight), ("bias", bias)):
            if parameter is not None:
                checks.check_floating(label, parameter)
                checks.check_shape(label, parameter, size)
                checks.check_device(label, parameter, x)


LAYER_NORM = Form()


def _like(sources: tuple[Tensor | None, ...], other: Tensor) -> tuple[Tensor, ...]:
    return tuple(other.new_empty(0) if x is None else x.new_empty(x.shape) for x in sources)


def _as_given(found: Tensor | None, source: Tensor | None, other: Tensor) -> Tensor:
    """A parameter's gradient in its dtype: zeros if none was found, and empty if it is absent."""
    if source is None:
        return other.new_empty(0)
    return source.new_zeros(source.shape) if found is None else found.to(source.dtype)


def _unit_step(values: Tensor) -> Tensor:
    """`values`, copied unless its items are contiguous and evenly spaced, as in a projection."""
    steps = values.stride()
    return values if steps[1] == 1 and steps[0] >= values.shape[1] else values.contiguous()


class ItemNorm(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    like: Tensor  # Empty. Autocast lowers it, and the result takes its dtype.
    kernel: str
    form: Form

    def fake(self) -> Tensor:
        self.form.check("x", self.x, self.weight, self.bias)
        checks.check_floating("like", self.like)
        return self.x.new_empty(self.x.shape, dtype=self.like.dtype)

    def run(self) -> Tensor:
        out = self.fake()
        backend = _NORMS.choose(self.kernel, out)
        if not checks.any_empty(out):
            backend.normalize(
                out, None, self.x.contiguous(), self.weight, self.bias, None, self.form
            )
        return out

    @staticmethod
    def backward(grad: Tensor, call: "ItemNorm") -> Gradients:
        return dict(zip(("x", "weight", "bias"), _norm_backward(grad, call), strict=True))


class ItemNormBackward(NamedTuple):
    grad: Tensor
    call: ItemNorm

    def check(self) -> None:
        checks.check_shape("grad", self.grad, *self.call.fake().shape)
        checks.check_device("grad", self.grad, self.call.x)

    def fake(self) -> tuple[Tensor, ...]:
        return _like((self.call.x, self.call.weight, self.call.bias), self.grad)

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        call, grad = self.call, self.grad.contiguous()
        dx, d_weight, d_bias = call.x.new_empty(call.x.shape), None, None
        if dx.numel():
            inputs = (grad, None, call.x.contiguous(), call.weight, call.bias, call.form)
            d_weight, d_bias = _NORMS.choose(call.kernel, grad).normalize_backward(dx, *inputs)
        return dx, _as_given(d_weight, call.weight, grad), _as_given(d_bias, call.bias, grad)


class GatedNorm(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    dropout: float
    concat: bool
    kernel: str
    form: Form

    def fake(self) -> Tensor:
        x = self.x
        self.form.check("x", x, self.weight, self.bias)
        checks.check_shape("gate", self.gate, *x.shape)
        checks.check_dtype("gate", self.gate, x)
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must lie in [0, 1), got {self.dropout}")
        if self.seed is not None:
            checks.check_indices("seed", self.seed, x, 1)
        return x.new_empty(x.shape[0], x.shape[1] * (3 if self.concat else 1))

    def operands(self) -> tuple[object, ...]:
        """What a back end takes after its outputs."""
        tensors = (_unit_step(self.gate), self.x.contiguous(), self.weight, self.bias)
        return *tensors, Dropout(self.seed, self.dropout), self.form

    def run(self) -> Tensor:
        out = self.fake()
        backend = _NORMS.choose(self.kernel, out)
        if not checks.any_empty(out):
            backend.gate(out, *self.operands())
        return out

    @staticmethod
    def backward(grad: Tensor, call: "GatedNorm") -> Gradients:
        return dict(zip(("x", "gate", "weight", "bias"), _gated_backward(grad, call), strict=True))


class GatedNormBackward(NamedTuple):
    grad: Tensor
    call: GatedNorm

    def check(self) -> None:
        checks.check_shape("grad", self.grad, *self.call.fake().shape)
        checks.check_device("grad", self.grad, self.call.x)

    def fake(self) -> tuple[Tensor, ...]:
        return _like((self.call.x, self.call.gate, self.call.weight, self.call.bias), self.grad)

    def run(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        call, grad, d_weight, d_bias = self.call, self.grad.contiguous(), None, None
        dx, d_gate = _like((call.x, call.gate), grad)
        if dx.numel():
            inputs = (grad.shape[1], *call.operands(), grad)
            d_weight, d_bias = _NORMS.choose(call.kernel, dx).gate_backward(d_gate, dx, *inputs)
        return dx, d_gate, _as_given(d_weight, call.weight, dx), _as_given(d_bias, call.bias, dx)


_norm = define("item_norm", ItemNorm, lower=("like",), exportable=True)
_norm_backward = define("item_norm_backward", ItemNormBackward)
_gated = define("gated_norm", GatedNorm, lower=("x", "gate"), exportable=True)
_gated_backward = define("gated_norm_backward", GatedNormBackward)


def item_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm: str = "layer",
    eps: float = 1e-6,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Normalise each item of `x [total, width]`, multiply by `weight` and add `bias`.

    It computes in float32 at least, and keeps only `x` for the backward. The result has the
    autocast dtype, ready for a matmul, or else x's. Never syncs.

    Args:
        norm: "layer" or "rms", with parameters of `[width]`; or "group", with parameters of
            `[groups]`: a layer norm of that many equal parts, each with one scale and shift.

    >>> ops.item_norm(torch.tensor([[1.0, 3.0]])).round()
    tensor([[-1.,  1.]])
    """
    like = x.new_empty([0]) if hasattr(x, "new_empty") else x
    return _norm(x, weight, bias, like, kernel_name(kernel), Form(norm, eps))


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm: str = "layer",
    eps: float = 1e-6,
    dropout: float = 0.0,
    concat: bool = False,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """`dropout(u * item_norm(x))` with `u = SiLU(gate)`, in one pass. Never syncs.

    `x` and `gate` are `[total, width]`; `gate` may be a slice of a projection, and is not copied.
    `weight`, `bias`, `norm` and `eps` are as for `item_norm`. Only the inputs are kept for the
    backward.

    Args:
        dropout: The share of elements to drop; pass 0 outside training. A call draws one seed from
            torch's generator, and every back end makes the same mask of it.
        concat: Give `dropout([u, x, u * item_norm(x)])`, `[total, 3 * width]`, as the production
            HSTU layer does.

    >>> ops.gated_norm(torch.tensor([[1.0, 3.0]]), torch.full((1, 2), 20.0), concat=True).round()
    tensor([[ 20.,  20.,   1.,   3., -20.,  20.]])
    """
    seed = torch.randint_like(x.new_empty([1], dtype=torch.int64), 2**62) if dropout else None
    return _gated(
        x, gate, weight, bias, seed, dropout, concat, kernel_name(kernel), Form(norm, eps)
    )
