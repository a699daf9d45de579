"""The HSTU attention operator."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, define
from ._core.rows import locate
from ._masks import rank_spans, verify_targets

ATTENTION = Backends("attention")
TIME_BUCKETS = 129
BUCKET_WIDTH = 0.301  # In the natural logarithm of a time gap.


class Spec(NamedTuple):
    """All that defines an attention besides q, k and v; `hstu_attention` explains each field."""

    offsets: Tensor
    query_offsets: Tensor | None
    num_targets: Tensor | None
    position_bias: Tensor | None
    time_bias: Tensor | None
    timestamps: Tensor | None
    query_times: Tensor | None
    alpha: float
    scale: float
    causal: bool
    max_attn_len: int
    contextual_len: int
    spans: Tensor | None = None

    @property
    def plain(self) -> bool:
        """Whether `causal` alone describes the mask."""
        limited = self.max_attn_len or self.contextual_len
        return self.spans is None and self.num_targets is None and not limited

    @property
    def unmasked(self) -> bool:
        return self.plain and not self.causal


class Softmax(NamedTuple):
    """What the backward of softmax attention needs from its forward."""

    out: Tensor
    log_sums: Tensor


def query_spans(spec: Spec, offsets: Tensor, query_offsets: Tensor, queries: int) -> Tensor:
    """Any mask as `[queries, 4]` spans within the rows, given trusted offsets."""
    rows, places = locate(query_offsets, queries)
    lengths = offsets.diff()[rows]
    spans, places = spec.spans, places + lengths - query_offsets.diff()[rows]
    if spec.plain:
        none = places * 0
        spans = torch.stack([none, places + 1 if spec.causal else lengths, none, none], 1)
    elif spans is None:
        history = lengths if spec.num_targets is None else lengths - spec.num_targets[rows]
        mask = (spec.contextual_len, spec.max_attn_len, spec.causal)
        spans = rank_spans(places, lengths, history, *mask)
    return spans.long().clamp(min=0).minimum(lengths[:, None])


def visible(spans: Tensor, keys: Tensor) -> Tensor:
    """Which of `keys [n, l]` lie in the one or two `spans [n, m, 2 or 4]`, as `[n, m, l]`."""
    keys, (start, end, *second) = keys[:, None], spans.unsqueeze(3).unbind(2)
    seen = (keys >= start) & (keys < end)
    return seen | ((keys >= second[0]) & (keys < second[1])) if second else seen


def time_buckets(asked: Tensor, made: Tensor) -> Tensor:
    """The bucket of the gap between two integer times, which broadcast."""
    # Their high and low parts are subtracted apart, as their difference may not fit an int64.
    asked, made = asked.long(), made.long()
    high = (asked >> 32).double() - (made >> 32).double()
    gaps = ((asked & 0xFFFFFFFF).double() - (made & 0xFFFFFFFF).double()).add_(high, alpha=2**32)
    return gaps.abs_().clamp_(min=1).log_().div_(BUCKET_WIDTH).clamp_(max=TIME_BUCKETS - 1).long()


def check_spec(spec: Spec, like: Tensor, queries: int, keys: int) -> None:
    """Check the form of `spec`, for these totals of queries and keys on `like`'s device."""
    batch = checks.check_offsets("offsets", spec.offsets, like)
    if spec.query_offsets is not None:
        checks.check_offsets("query_offsets", spec.query_offsets, like, batch)
    elif checks.known(queries != keys):
        raise ValueError(f"q must have as many items as k, {keys}, got {queries}")
    if spec.num_targets is not None:
        checks.check_indices("num_targets", spec.num_targets, like, batch)
    checks.check_count("max_attn_len", spec.max_attn_len)
    checks.check_count("contextual_len", spec.contextual_len)
    if spec.spans is not None:
        checks.check_indices("spans", spec.spans, like, queries, 4)
        others = dict(num_targets=spec.num_targets is not None, causal=not spec.causal)
        others.update(max_attn_len=spec.max_attn_len > 0, contextual_len=spec.contextual_len > 0)
        if given := [name for name, is_given in others.items() if is_given]:
            raise ValueError(f"spans must be the only mask, got {' and '.join(given)} too")
    if spec.position_bias is not None:
        _check_table("position_bias", spec.position_bias, like, "2 * reach + 1")
        if checks.known(spec.position_bias.shape[0] % 2 == 0):
            raise ValueError(
                "position_bias must have an odd length, with distance 0 in the middle, "
                f"got {spec.position_bias.shape[0]}"
            )
    if spec.time_bias is not None:
        _check_table("time_bias", spec.time_bias, like, TIME_BUCKETS)
        if spec.timestamps is None or spec.query_times is None:
            raise ValueError("time_bias needs both timestamps and query_times, got None")
        checks.check_indices("timestamps", spec.timestamps, like, keys)
        checks.check_indices("query_times", spec.query_times, like, queries)
    elif spec.timestamps is not None or spec.query_times is not None:
        raise ValueError("timestamps and query_times need a time_bias, got None")


def _check_table(name: str, table: Tensor, like: Tensor, size: int | str) -> None:
    checks.check_floating(name, table)
    checks.check_shape(name, table, size)
    checks.check_device(name, table, like)


def verify_spec(spec: Spec, queries: int, keys: int, any_lengths: bool = False) -> None:
    """Check the contents of `spec`'s offsets and counts, where reading them is due.

    Queries are their row's last items, unless they may have `any_lengths` or have spans.
    """
    if not checks.checks_contents(spec.offsets):
        return
    lengths = checks.read_offsets("offsets", spec.offsets, keys).diff()
    if spec.query_offsets is not None:
        asked = checks.read_offsets("query_offsets", spec.query_offsets, queries).diff()
        if not any_lengths and spec.spans is None:
            verify_targets("query_offsets", asked, lengths)
    if spec.num_targets is not None:
        verify_targets("num_targets", checks.read_lengths("num_targets", spec.num_targets), lengths)


def attend(
    q: Tensor, k: Tensor, v: Tensor, spec: Spec, kernel: str, log_sums: Tensor | None = None
) -> Tensor:
    """Run the forward on arguments that have been checked: given `log_sums` to fill, a softmax."""
    out = v.new_empty(q.shape[0], *v.shape[1:])
    backend = ATTENTION.choose(kernel, q)
    if checks.any_empty(out, v) or checks.known(spec.offsets.shape[0] == 1):
        if log_sums is not None:
            log_sums.zero_()
        return out.zero_()
    backend.forward(out, log_sums, q, k, v, spec)
    return out


def attend_backward(
    grads: tuple[Tensor, Tensor, Tensor],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spec: Spec,
    kernel: str,
    softmax: Softmax | None = None,
) -> tuple[Tensor, Tensor]:
    """Fill `grads` for q, k and v, which may be slices whose last stride is 1.

    Returns the gradients of the position and time tables, empty for a table that is absent.
    """
    position, time = _table_grads(spec, q)
    if grad.numel() and v.numel() and spec.offsets.shape[0] > 1:
        ATTENTION.choose(kernel, q).backward((*grads, position, time), grad, q, k, v, spec, softmax)
    else:
        for part in (*grads, position, time):
            part.zero_()
    return position, time


def _table_grads(spec: Spec, like: Tensor) -> tuple[Tensor, Tensor]:
    position, time = spec.position_bias, spec.time_bias
    position = like.new_empty(0) if position is None else torch.empty_like(position)
    return position, like.new_empty(0) if time is None else torch.empty_like(time)


def check_qkv(q: Tensor, k: Tensor, v: Tensor, spec: Spec) -> None:
    checks.check_floating("q", q)
    queries, heads, width = checks.check_shape("q", q, "total", "H", "Dqk")
    keys, _, _ = checks.check_shape("k", k, "total", heads, width)
    checks.check_shape("v", v, keys, heads, "Dv")
    checks.check_dtype("k", k, q)
    checks.check_dtype("v", v, q)
    check_spec(spec, q, queries, keys)


class HSTUAttention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    spec: Spec
    kernel: str

    def fake(self) -> Tensor:
        check_qkv(self.q, self.k, self.v, self.spec)
        return self.v.new_empty(self.q.shape[0], *self.v.shape[1:])

    def run(self) -> Tensor:
        check_qkv(self.q, self.k, self.v, self.spec)
        verify_spec(self.spec, self.q.shape[0], self.k.shape[0])
        return attend(self.q, self.k, self.v, self.spec, self.kernel)

    @staticmethod
    def backward(grad: Tensor, call: "HSTUAttention") -> Gradients:
        q, k, v, position, time = _backward(grad, call)
        return dict(q=q, k=k, v=v, position_bias=position, time_bias=time)


class HSTUAttentionBackward(NamedTuple):
    grad: Tensor
    call: HSTUAttention

    def check(self) -> None:
        checks.check_shape("grad", self.grad, *self.call.fake().shape)

    def _new(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.call.q, self.call.k, self.call.v
        return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)

    def fake(self) -> tuple[Tensor, ...]:
        return *self._new(), *_table_grads(self.call.spec, self.grad)

    def run(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        grads = self._new()
        return *grads, *attend_backward(grads, self.grad, *self.call)


_operator = define("hstu_attention", HSTUAttention, lower=("q", "k", "v"))
_backward = define("hstu_attention_backward", HSTUAttentionBackward)


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    alpha: float,
    scale: float,
    causal: bool = True,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_len: int = 0,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_times: Tensor | None = None,
    query_offsets: Tensor | None = None,
    kernel: Kernel = Kernel.AUTO,
    spans: Tensor | None = None,
) -> Tensor:
    """`out_i = scale * sum_j visible(i, j) * SiLU(alpha * q_i . k_j + bias_ij) * v_j`, in each row.

    q and k are `[total, H, Dqk]`; v and the result are `[total, H, Dv]`. Triton takes head sizes
    up to 256 and never syncs; the PyTorch back end reads the offsets, so on a GPU it does.

    Args:
        scale: A constant of the model, such as 1 / 200. One taken from the batch's longest row
            would make a user's score depend on the other users.
        num_targets: `[B]`, how many of each row's last items are candidates. They see the
            history and themselves, never each other.
        max_attn_len: If positive, how many ranks away an item sees.
        contextual_len: How many of each row's first items are context. They share one rank, and
            see the whole history.
        position_bias: `[2 * reach + 1]`, read at `reach + clamp(j - i, -reach, reach)`.
        time_bias: `[129]`, read at `floor(ln(max(|query_times_i - timestamps_j|, 1)) / 0.301)`,
            at most 128.
        timestamps: Integer times, one for each key.
        query_times: Integer times, one for each query: when the item after it is asked for.
        query_offsets: `[B + 1]`, if q holds only each row's last items, as when scoring against
            cached keys. The result then has q's items.
        spans: `[total, 4]`, a mask from `jagged.masks` for q's items, in place of `causal`,
            `num_targets`, `max_attn_len` and `contextual_len`.

    >>> x, offsets = torch.ones(2, 1, 1), torch.tensor([0, 2])
    >>> ops.hstu_attention(x, x, x, offsets, alpha=1.0, scale=0.25).flatten()
    tensor([0.1828, 0.3655])
    """
    tensors = (
        offsets,
        query_offsets,
        num_targets,
        position_bias,
        time_bias,
        timestamps,
        query_times,
    )
    spec = Spec(*tensors, alpha, scale, causal, max_attn_len, contextual_len, spans)
    return _operator(q, k, v, spec, kernel_name(kernel))
