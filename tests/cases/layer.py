import torch
from torch.nn.functional import layer_norm, silu

from harness import Case
from jagged import Kernel, ops
from jagged.ops._layer import Weights

from .attention import BIAS, attention_oracle, times, within

HEADS = 1


def layer_oracle(x, offsets, weights, heads, dqk, dv, paper, gains=1, **attention):
    """The layer as the manual defines it. `gains` stands for dropout."""
    w = Weights(*weights)
    uvqk = layer_norm(x, x.shape[1:], w.input_norm_weight, w.input_norm_bias, 1e-6) @ w.uvqk_weight
    uvqk = silu(uvqk) if paper else uvqk + w.uvqk_bias
    u, *vqk = uvqk.split([heads * dv, heads * dv, heads * dqk, heads * dqk], 1)
    v, q, k = (part.unflatten(1, (heads, -1)) for part in vqk)
    a = attention_oracle(q, k, v, offsets, alpha=1 if paper else dqk**-0.5, **attention).flatten(1)
    normed = layer_norm(a, a.shape[1:], w.output_norm_weight, w.output_norm_bias, 1e-6)
    if paper:
        return x + (u * normed * gains) @ w.output_weight + w.output_bias
    return x + (torch.cat([silu(u), a, silu(u) * normed], 1) * gains) @ w.output_weight


def layer_case(name, paper, dqk=5, dv=16, least_dim=0):
    """Inputs are x, offsets, num_targets, the form's weights, and the paper's tables and times."""
    hidden, projected = HEADS * dv, 2 * HEADS * (dqk + dv)
    # The norm undoes any change in the size of the attention's result, so the tables' gradients
    # are sums that nearly cancel, unless that result is small enough for the norm's eps to count.
    scale = 1e-4 if paper else 0.25

    def inputs(b):
        # A norm of very few numbers, or of tiny ones, magnifies their rounding without bound. So
        # items are not narrow, and the production form's logits are kept above 0.
        dim = max(b.width if b.width >= 16 else b.width + 8, least_dim)
        first = b.values(dim), b.offsets(), b.integers(within(b, 4))
        uvqk = b.tensor(dim, projected) * dim**-0.5
        output = b.tensor(hidden if paper else 3 * hidden, dim) / 8
        if paper:
            position = b.tensor(9) / 4
            position[0] = -20  # Or this entry's gradient would sum the rounding of most pairs.
            bias = position, b.tensor(129) / 4, times(b, b.total), times(b, b.total)
            return *first, uvqk, output, b.tensor(dim), *bias
        input_norm, output_norm = ((1 + b.tensor(n) / 4, b.tensor(n) / 4) for n in (dim, hidden))
        shift = b.tensor(projected)
        uvqk[:, 2 * hidden :] /= 4
        shift[2 * hidden :] = 1
        return *first, *input_norm, uvqk, shift, *output_norm, output

    def arrange(rest):
        if paper:
            return (None, None, rest[0], None, None, None, *rest[1:3]), rest[3:]
        return (*rest, None), (None,) * 4

    def call(x, offsets, num_targets, *rest, kernel):
        weights, bias = arrange(rest)
        named = dict(zip((*Weights._fields, *BIAS[:2]), (*weights, *bias[:2]), strict=True))
        return ops.hstu_layer(
            *(x, offsets, named),
            **dict(num_heads=HEADS, attention_dim=dqk, hidden_dim=dv, scale=scale),
            **dict(alpha=1.0, form="paper") if paper else dict(alpha=dqk**-0.5),
            **dict(num_targets=num_targets, timestamps=bias[2], query_times=bias[3], kernel=kernel),
        )

    def oracle(x, offsets, num_targets, *rest):
        weights, bias = arrange(rest)
        attention = dict(zip(BIAS, bias, strict=True), scale=scale, num_targets=num_targets)
        return layer_oracle(x, offsets, weights, HEADS, dqk, dv, paper, **attention)

    return Case(name, inputs, call, oracle, quadratic=True, syncing=(Kernel.PYTORCH,))


CASES = [layer_case("hstu_layer", paper=False), layer_case("hstu_layer_paper", paper=True)]
# With enough items, a layer so wide takes its projection's gradients another way.
WIDE_LAYER = layer_case("wide_layer", paper=False, dqk=64, dv=128, least_dim=256)
