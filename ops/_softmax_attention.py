"""The softmax attention operator, which shares HSTU attention's masks and back ends."""

from typing import NamedTuple

from torch import Tensor

from ._attention import Softmax, Spec, attend, attend_backward, check_qkv, verify_spec
from ._core import checks
from ._core.define import Gradients, Saved, define
from ._core.tensors import accumulator


class SoftmaxAttention(NamedTuple):
    """The result, and for the backward each softmax's `log2` of its sum, `[H, total]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor
    query_offsets: Tensor | None
    num_targets: Tensor | None
    spans: Tensor | None
    causal: bool
    max_attn_len: int
    scale: float | None
    kernel: str

    def spec(self) -> Spec:
        if self.spans is not None and self.causal:
            raise ValueError("spans must be the only mask, got causal=True too")
        size = self.q.shape[-1] if self.q.ndim else 1
        return Spec(
            self.offsets,
            self.query_offsets,
            self.num_targets,
            position_bias=None,
            time_bias=None,
            timestamps=None,
            query_times=None,
            alpha=max(size, 1) ** -0.5 if self.scale is None else self.scale,
            scale=1.0,
            causal=self.causal or self.spans is not None,
            max_attn_len=self.max_attn_len,
            contextual_len=0,
            spans=self.spans,
        )

    def _new_log_sums(self) -> Tensor:
        q = self.q
        return q.new_empty(q.shape[1], q.shape[0], dtype=accumulator(q.dtype))

    def fake(self) -> tuple[Tensor, Tensor]:
        check_qkv(self.q, self.k, self.v, self.spec())
        return self.v.new_empty(self.q.shape[0], *self.v.shape[1:]), self._new_log_sums()

    def run(self) -> tuple[Tensor, Tensor]:
        q, k, v, spec = self.q, self.k, self.v, self.spec()
        check_qkv(q, k, v, spec)
        verify_spec(spec, q.shape[0], k.shape[0], any_lengths=spec.unmasked)
        log_sums = self._new_log_sums()
        return attend(q, k, v, spec, self.kernel, log_sums), log_sums

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        return dict(out=output[0], log_sums=output[1])

    @staticmethod
    def backward(
        grad: Tensor, out: Tensor, log_sums: Tensor, call: "SoftmaxAttention"
    ) -> Gradients:
        q, k, v = _backward(grad, Softmax(out, log_sums), call)
        return dict(q=q, k=k, v=v)


class SoftmaxAttentionBackward(NamedTuple):
    grad: Tensor
    softmax: Softmax
    call: SoftmaxAttention

    def check(self) -> None:
        out, log_sums = self.call.fake()
        checks.check_shape("grad", self.grad, *out.shape)
        checks.check_shape("out", self.softmax.out, *out.shape)
        checks.check_shape("log_sums", self.softmax.log_sums, *log_sums.shape)

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.call.q, self.call.k, self.call.v
        return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        grads, call = self.fake(), self.call
        operands = (call.q, call.k, call.v, call.spec(), call.kernel)
        attend_backward(grads, self.grad, *operands, self.softmax)
        return grads


softmax_attention = define(
    "softmax_attention", SoftmaxAttention, differentiable=1, lower=("q", "k", "v")
)
_backward = define("softmax_attention_backward", SoftmaxAttentionBackward)
