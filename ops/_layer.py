"""The HSTU layer as one operator, and its backward as another.

The forward keeps the projection and the attention's result. The backward recomputes the two
matmuls' left operands, in the passes that read their gradients.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from ._attention import Spec, attend, attend_backward, check_spec, verify_spec
from ._core import ahead, checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, Saved, define
from ._core.dropout import Dropout
from ._core.tensors import note_views

NORMS = Backends("norms")
LARGE_PROJECTION = 2**28  # Elements, from which a matmul's time repays a dozen small launches
MANY_ITEMS = 2**15  # From here, training gains by a matmul that gates its own operand.


class Weights(NamedTuple):
    """A layer's parameters besides the bias tables. Each form lacks some."""

    input_norm_weight: Tensor | None
    input_norm_bias: Tensor | None
    uvqk_weight: Tensor
    uvqk_bias: Tensor | None
    output_norm_weight: Tensor | None
    output_norm_bias: Tensor | None
    output_weight: Tensor
    output_bias: Tensor | None

    @property
    def input_norm(self) -> tuple[Tensor | None, Tensor | None]:
        return self.input_norm_weight, self.input_norm_bias

    @property
    def output_norm(self) -> tuple[Tensor | None, Tensor | None]:
        return self.output_norm_weight, self.output_norm_bias


class Form(NamedTuple):
    num_heads: int
    attention_dim: int
    hidden_dim: int
    paper: bool


# These take the autocast dtype. As x keeps its own, so does the sum of the residuals.
MATMUL_WEIGHTS = ("uvqk_weight", "uvqk_bias", "output_weight")
_PARAMETERS = (*Weights._fields, "position_bias", "time_bias")
_LEARNED = ("x", *_PARAMETERS)


class Layer:
    """The steps of a layer on `x`, on either side of its attention."""

    def __init__(self, x: Tensor, weights: Weights, form: Form, kernel: str) -> None:
        heads, dqk, dv, paper = form
        self.x, self.weights, self.form, self.kernel = x, weights, form, kernel
        self.heads, self.dqk, self.dv, self.paper = heads, dqk, dv, paper
        self.hidden = heads * dv  # The widths of u, of the projection and of the gate's result.
        self.projected = 2 * heads * (dv + dqk)
        self.gated = self.hidden if paper else 3 * self.hidden
        narrower = x.element_size() < weights.uvqk_weight.element_size()
        self.dtype = x.dtype if narrower else weights.uvqk_weight.dtype

    def check(self) -> None:
        x, weights = self.x, self.weights
        dim = weights.uvqk_weight.shape[0] if weights.uvqk_weight.ndim else 0
        checks.check_floating("x", x)
        checks.check_shape("x", x, "total", dim)
        if torch.float64 in (x.dtype, weights.uvqk_weight.dtype):
            checks.check_dtype("x", x, weights.uvqk_weight)
        shapes = (
            *((dim,), (dim,), (dim, self.projected), (self.projected,)),
            *((self.hidden,), (self.hidden,), (self.gated, dim), (dim,)),
        )
        device = x.device
        for name, weight, shape in zip(Weights._fields, weights, shapes, strict=True):
            if weight is not None and (weight.shape != shape or weight.device != device):
                checks.check_shape(name, weight, *shape)
                checks.check_device(name, weight, x)

    def new(self, *dims: int) -> Tensor:
        """A tensor with x's items, in the dtype of the matmuls."""
        return self.x.new_empty(self.x.shape[0], *dims, dtype=self.dtype)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == self.dtype else tensor.to(dtype=self.dtype)

    def _norms(self, like: Tensor) -> ModuleType:
        return NORMS.choose(self.kernel, like)

    def _split(self, vqk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        total, heads, width = vqk.shape[0], self.heads, self.heads * self.dqk
        if self.dqk == self.dv:  # Fewer views cost the host less.
            v, q, k = vqk.view(total, 3, heads, self.dv).unbind(1)
            return q, k, v
        v, q, k = vqk.split_with_sizes((self.hidden, width, width), 1)
        shape = (total, heads, self.dqk)
        return q.view(shape), k.view(shape), v.view(total, heads, self.dv)

    def qkv(self, uvqk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        vqk = uvqk[:, self.hidden :]
        if self.paper:
            return self._split(silu(vqk))
        note_views(uvqk, *(parts := self._split(vqk)))
        return parts

    def _projection(self, x: Tensor, begun: Tensor | None) -> Tensor:
        weights, normed = self.weights, self.new(x.shape[1])
        self._norms(normed).normalize(normed, begun, x, *weights.input_norm, weights.output_bias)
        matrix = self._cast(weights.uvqk_weight)
        if weights.uvqk_bias is None:
            return torch.mm(normed, matrix)
        return torch.addmm(self._cast(weights.uvqk_bias), normed, matrix)

    def project(self) -> tuple[Tensor, Tensor]:
        """Return the output as begun, x plus its bias, and the projection before any SiLU."""
        x = self.x.contiguous()
        if self.weights.output_bias is None and checks.is_traced(x):
            # A compiler drops this copy, as its matmul makes one anyway.
            return x.clone(), self._projection(x, None)
        out = torch.empty_like(x)
        return out, self._projection(x, out)

    def finish(self, out: Tensor, uvqk: Tensor, attention: Tensor, dropout: Dropout) -> None:
        """Gate the attention's result, and add its projection to `out`."""
        gated, matrix = self.new(self.gated), self._cast(self.weights.output_weight)
        note_views(attention, flat := attention.flatten(1))
        self._norms(gated).gate(gated, uvqk, flat, *self.weights.output_norm, dropout)
        if out.dtype == self.dtype:
            out.addmm_(gated, matrix)
        else:
            out.add_(torch.mm(gated, matrix))

    def forward(self, spec: Spec, dropout: Dropout, many: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the projection and the attention's result."""
        x, weights = self.x, self.weights
        if many and not self.paper and x.dtype == self.dtype and weights.output_bias is None:
            x, matrix = x.contiguous(), self._cast(weights.output_weight)
            if gated_matmul := self._norms(x).gated_matmul_for(x, matrix, self.projected):
                uvqk = self._projection(x, None)
                out, attention = torch.empty_like(x), attend(*self.qkv(uvqk), spec, self.kernel)
                gate = (uvqk, attention.flatten(1), *weights.output_norm, dropout)
                gated_matmul(out, x, matrix, *gate)
                return out, uvqk, attention
        out, uvqk = self.project()
        attention = attend(*self.qkv(uvqk), spec, self.kernel)
        self.finish(out, uvqk, attention, dropout)
        return out, uvqk, attention

    def compile_ahead(self, spec: Spec, dropout: Dropout, trains: bool) -> None:
        """Before the first call of its kind, compile the kernels for batches of any size."""
        x, form, drops = self.x, self.form, dropout.seed is not None
        kind = (form, x.shape[1], x.dtype, self.dtype, x.get_device(), drops, trains)
        if not ahead.is_new(kind) or not NORMS.compiles(self.kernel, self.new(0)):
            return
        few = Layer(x.new_empty(2, x.shape[1]), self.weights, form, self.kernel)
        with ahead.compiling_together(kind):
            for large in (False, True):
                out, uvqk, attention = few.forward(spec, dropout, large and trains)
                if trains:
                    few.backward(out, uvqk, attention, spec, dropout, large)

    def backward(
        self,
        grad: Tensor,
        uvqk: Tensor,
        attention: Tensor,
        spec: Spec,
        dropout: Dropout,
        large: bool,
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of what `_LEARNED` names."""
        weights, hidden, grad = self.weights, self.hidden, grad.contiguous()
        upstream = self._cast(grad)
        # Beside u's gradient, one buffer holds in turn the gradient of the gate's result, that
        # result itself, and the gradients of v, q and k.
        buffer = self.new(max(self.projected, hidden + self.gated))
        gated = buffer[:, hidden : hidden + self.gated]
        torch.mm(upstream, self._cast(weights.output_weight).t(), out=gated)
        d_attention = torch.empty_like(attention)
        gate = (self.gated, uvqk, attention.flatten(1), *weights.output_norm, dropout)
        d_output_norm = self._norms(uvqk).gate_backward(buffer, d_attention.flatten(1), *gate)
        d_output_weight = torch.mm(gated.t(), upstream)

        d_uvqk = buffer[:, : self.projected] if hidden + self.gated > self.projected else buffer
        d_vqk = d_uvqk[:, hidden:]
        d_tables = attend_backward(
            self._split(d_vqk), d_attention, *self.qkv(uvqk), spec, self.kernel
        )
        del d_attention, upstream
        if self.paper:
            torch.ops.aten.silu_backward.grad_input(d_vqk, uvqk[:, hidden:], grad_input=d_vqk)
        d_output_bias = None if weights.output_bias is None else grad.sum(0)
        d_projection = self._project_backward(grad, d_uvqk, large)
        return *d_projection, *d_output_norm, d_output_weight, d_output_bias, *d_tables

    def _project_backward(
        self, grad: Tensor, d_uvqk: Tensor, large: bool
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of x, its norm's two parameters and the projection's two."""
        x, weights, dim = self.x.contiguous(), self.weights, self.x.shape[1]
        if large and d_uvqk.is_cuda and dim % 128 == 0:
            weight, bias = weights.input_norm
            if self.dtype.itemsize == 2 and not (weight is None or bias is None):
                return self._project_backward_large(grad, d_uvqk, weight, bias)
        if weights.uvqk_bias is None:
            normed = operand = self.new(dim)
        else:
            # Beside the norm, columns of ones make the matmul for the weight's gradient give the
            # bias's too, for a third of the cost of a sum. Widths and strides stay aligned.
            width = dim // 16 * 16 + 16
            operand = self.new(dim // 64 * 64 + 64)[:, :width]
            normed, ones = operand.split_with_sizes((dim, width - dim), 1)
            ones.fill_(1)
        torch.mm(d_uvqk, self._cast(weights.uvqk_weight).t(), out=normed)
        dx = torch.empty_like(x)
        d_norm = self._norms(normed).normalize_backward(dx, normed, grad, x, *weights.input_norm)
        product = torch.mm(operand.t(), d_uvqk)
        if weights.uvqk_bias is None:
            return dx, *d_norm, product, None
        return dx, *d_norm, product[:dim].clone(), product[dim].clone()

    def _project_backward_large(
        self, grad: Tensor, d_uvqk: Tensor, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, ...]:
        """The same without the columns of ones, which would cost the matmul another tile.

        A standardised item sums to 0. So with 1 added to it, the mean line of its product with
        `d_uvqk` is the bias's gradient. The norm's `weight` and `bias` come in after the matmul.
        """
        x, matrix, ones = self.x.contiguous(), self.weights.uvqk_weight, torch.ones_like(weight)
        weight, bias = weight.float()[:, None], bias.float()[:, None]
        operand, dx = torch.mm(d_uvqk, self._cast(matrix * weight).t()), torch.empty_like(x)
        self._norms(operand).normalize_backward(dx, operand, grad, x, None, ones, learned=False)
        product = torch.mm(operand.t(), d_uvqk, out_dtype=torch.float32)
        d_bias = product.mean(0)
        product -= d_bias
        d_norm = (matrix * product).sum(1), (matrix * d_bias).sum(1)
        return dx, *d_norm, torch.addcmul(product * weight, bias, d_bias), d_bias


def timed(spec: Spec) -> Spec:
    """`spec` without a time table that has no times to read, or times that have no table.

    In a traced graph, whether times are given is known only here, when it runs.
    """
    if (spec.time_bias is None) == (spec.timestamps is None and spec.query_times is None):
        return spec
    return spec._replace(time_bias=None, timestamps=None, query_times=None)


class HSTULayer(NamedTuple):
    """The output, then what the backward needs: the projection and the attention's result."""

    x: Tensor
    weights: Weights
    seed: Tensor | None
    spec: Spec
    form: Form
    dropout: float
    kernel: str

    def parts(self) -> tuple[Layer, Spec, Dropout]:
        layer = Layer(self.x, self.weights, self.form, self.kernel)
        spec = timed(self.spec)
        if spec.spans is not None:  # They stand in for the mask that the layer was built with.
            spec = spec._replace(causal=True, max_attn_len=0, contextual_len=0)
        return layer, spec, Dropout(self.seed, self.dropout)

    def checked_parts(self) -> tuple[Layer, Spec, Dropout]:
        (layer, spec, dropout), x = self.parts(), self.x
        layer.check()
        check_spec(spec, x, x.shape[0], x.shape[0])
        if spec.query_offsets is not None:
            raise ValueError("query_offsets must be None in a layer without a cache, got a tensor")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must lie in [0, 1), got {self.dropout}")
        if self.seed is not None:
            checks.check_indices("seed", self.seed, x, 1)
        return layer, spec, dropout

    def learned(self) -> tuple[Tensor | None, ...]:
        """The arguments that `_LEARNED` names."""
        return self.x, *self.weights, self.spec.position_bias, self.spec.time_bias

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        layer = self.checked_parts()[0]
        out = self.x.new_empty(*self.x.shape)
        return out, layer.new(layer.projected), layer.new(layer.heads, layer.dv)

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        layer, spec, dropout = self.checked_parts()
        verify_spec(spec, self.x.shape[0], self.x.shape[0])
        if checks.is_traced(self.x):
            return layer.forward(spec, dropout, False)
        trains = self.x.requires_grad or self.seed is not None  # A compiled graph hides the first.
        layer.compile_ahead(spec, dropout, trains)
        return layer.forward(spec, dropout, trains and self.x.shape[0] >= MANY_ITEMS)

    def save(self, output: tuple[Tensor, Tensor, Tensor]) -> Saved:
        _, uvqk, attention = output
        return dict(uvqk=uvqk, attention=attention)

    @staticmethod
    def backward(grad: Tensor, uvqk: Tensor, attention: Tensor, call: "HSTULayer") -> Gradients:
        return dict(zip(_LEARNED, _backward(grad, uvqk, attention, call), strict=True))


_Gradients: Any = tuple[(Tensor,) * len(_LEARNED)]  # type: ignore[misc]


class HSTULayerBackward(NamedTuple):
    grad: Tensor
    uvqk: Tensor
    attention: Tensor
    call: HSTULayer

    def check(self) -> None:
        layer, total = self.call.checked_parts()[0], self.grad.shape[0]
        checks.check_shape("grad", self.grad, *layer.x.shape)
        checks.check_shape("uvqk", self.uvqk, total, layer.projected)
        checks.check_shape("attention", self.attention, total, layer.heads, layer.dv)

    def fake(self) -> tuple[Tensor, ...]:
        grad, sources = self.grad, self.call.learned()
        return tuple(grad.new_empty(0) if x is None else x.new_empty(x.shape) for x in sources)

    def run(self) -> _Gradients:
        layer, spec, dropout = self.call.parts()
        saved = (self.uvqk.contiguous(), self.attention.contiguous())
        if not checks.is_traced(self.grad):
            layer.compile_ahead(spec, dropout, True)
        large = self.uvqk.numel() >= LARGE_PROJECTION
        grads, results = layer.backward(self.grad, *saved, spec, dropout, large), []
        for found, source in zip(grads, self.call.learned(), strict=True):
            if source is None or found is None:
                found = None
            elif found.shape != source.shape:  # The time table, in a call without times.
                found = source.new_zeros(source.shape)
            elif found.dtype != source.dtype:
                found = found.to(dtype=source.dtype)
            results.append(found)
        return tuple(results)


_operator = define("hstu_layer", HSTULayer, differentiable=1, lower=MATMUL_WEIGHTS, composite=True)
_backward = define("hstu_layer_backward", HSTULayerBackward, composite=True)


def named_parts(
    weights: Mapping[str, Tensor | None], form: str, heads: int, dqk: int, dv: int
) -> tuple[Weights, Form]:
    """The operators' groups of arguments, from those that users give."""
    if form not in ("production", "paper"):
        raise ValueError(f'form must be "production" or "paper", got {form!r}')
    if unknown := [name for name in weights if name not in _PARAMETERS]:
        raise ValueError(f"weights must have only the names {_PARAMETERS}, got {unknown}")
    tensors = Weights._make([weights.get(name) for name in Weights._fields])
    return tensors, Form(heads, dqk, dv, form == "paper")


def hstu_layer(
    x: Tensor,
    offsets: Tensor,
    weights: Mapping[str, Tensor | None],
    *,
    num_heads: int,
    attention_dim: int,
    hidden_dim: int,
    alpha: float,
    scale: float,
    form: str = "production",
    dropout: float = 0.0,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_len: int = 0,
    spans: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_times: Tensor | None = None,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """A whole HSTU layer as one operator, from `x [total, dim]` to the same.

    This is `jagged.modules.HSTULayer` as a function. `weights` holds that module's parameters by
    their names, less any that `form` lacks. `dropout` is always applied, so pass 0 to evaluate. The
    other arguments are the module's and `hstu_attention`'s, except that `spans` overrides `causal`,
    `max_attn_len` and `contextual_len`. With Triton it never syncs.
    """
    tensors, sizes = named_parts(weights, form, num_heads, attention_dim, hidden_dim)
    seed = torch.randint_like(offsets[:1], 2**62, dtype=torch.int64) if dropout else None
    bias = (weights.get("position_bias"), weights.get("time_bias"), timestamps, query_times)
    mask = (causal, max_attn_len, contextual_len, spans)
    spec = Spec(offsets, None, num_targets, *bias, alpha, scale, *mask)
    return _operator(x, tensors, seed, spec, sizes, dropout, kernel_name(kernel))[0]
