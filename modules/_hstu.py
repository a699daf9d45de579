"""The HSTU layer."""

from typing import Any

import torch
from torch import Tensor, nn

from jagged import JaggedTensor, ops

from ._cached import Cacheable, Step
from ._inputs import check_sizes, check_type, flat_times, number

# What generative-recommenders' STULayer calls each parameter.
_STU_NAMES = {
    "_input_norm_weight": "input_norm_weight",
    "_input_norm_bias": "input_norm_bias",
    "_uvqk_weight": "uvqk_weight",
    "_uvqk_beta": "uvqk_bias",
    "_output_norm_weight": "output_norm_weight",
    "_output_norm_bias": "output_norm_bias",
    "_output_weight": "output_weight",
}

_PARAMETERS = (*_STU_NAMES.values(), "output_bias", "position_bias", "time_bias")
_SETTINGS: tuple[str, ...] = ("num_heads", "attention_dim", "hidden_dim", "alpha", "scale", "form")
_SETTINGS += ("max_attn_len", "contextual_len")
_TIME_BUCKETS = 129  # As `ops.hstu_attention` defines them


def _parameter(*shape: int, present: bool) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(shape)) if present else None


class HSTULayer(Cacheable):
    """One HSTU block, from rows of `[length, dim]` to the same. With Triton it never syncs.

    With a the attention of q, k and v, the two forms are

    - "production": `u, v, q, k = LN(x) W + b`, SiLU on u, `x + dropout([u, a, u * LN(a)]) Wo`.
      It loads the state dict of generative-recommenders' `STULayer`.
    - "paper": `u, v, q, k = SiLU(LN(x) W)`, `x + dropout(u * LN(a)) Wo + bo`. Its norms learn
      nothing, and its attention has a learned position and time bias.

    The matmuls run in the autocast dtype, or else in the narrower of x's and the weights'. The
    result has x's dtype.

    Args:
        attention_dim: The size of a head of q and k.
        hidden_dim: The size of a head of u and v.
        scale: The constant that multiplies the attention's result.
        causal, max_attn_len, contextual_len: The mask, as in `jagged.ops.hstu_attention`.
        max_distance: Items further apart than this share the paper form's last position bias.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        attention_dim: int,
        hidden_dim: int,
        *,
        scale: float = 1 / 200,
        dropout: float = 0.0,
        form: str = "production",
        causal: bool = True,
        max_attn_len: int = 0,
        contextual_len: int = 0,
        max_distance: int = 256,
    ) -> None:
        super().__init__()
        check_sizes(
            1, dim=dim, num_heads=num_heads, attention_dim=attention_dim, hidden_dim=hidden_dim
        )
        check_sizes(
            0, max_attn_len=max_attn_len, contextual_len=contextual_len, max_distance=max_distance
        )
        if form not in ("production", "paper"):
            raise ValueError(f'form must be "production" or "paper", got {form!r}')
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must lie in [0, 1), got {dropout}")
        self.dim, self.num_heads = int(dim), int(num_heads)
        self.attention_dim, self.hidden_dim = int(attention_dim), int(hidden_dim)
        self.scale, self.dropout = number("scale", scale), number("dropout", dropout)
        self.form = form
        self.causal, self.max_attn_len = bool(causal), int(max_attn_len)
        self.contextual_len = int(contextual_len)
        paper, hidden = form == "paper", num_heads * hidden_dim
        self.alpha = 1.0 if paper else self.attention_dim**-0.5
        projected = 2 * (hidden + num_heads * attention_dim)
        self.input_norm_weight = _parameter(dim, present=not paper)
        self.input_norm_bias = _parameter(dim, present=not paper)
        self.uvqk_weight = nn.Parameter(torch.empty(dim, projected))
        self.uvqk_bias = _parameter(projected, present=not paper)
        self.output_norm_weight = _parameter(hidden, present=not paper)
        self.output_norm_bias = _parameter(hidden, present=not paper)
        self.output_weight = nn.Parameter(torch.empty(hidden if paper else 3 * hidden, dim))
        self.output_bias = _parameter(dim, present=paper)
        self.position_bias = _parameter(2 * max_distance + 1, present=paper)
        self.time_bias = _parameter(_TIME_BUCKETS, present=paper)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        normal = ("uvqk_weight", "position_bias", "time_bias") if self.form == "paper" else ()
        for name, parameter in self.named_parameters(recurse=False):
            if name in normal:
                nn.init.normal_(parameter, std=0.02)
            elif parameter.ndim == 2:
                nn.init.xavier_uniform_(parameter)
            else:
                nn.init.constant_(parameter, 1 if name.endswith("weight") else 0)

    def forward(
        self,
        x: JaggedTensor,
        num_targets: Tensor | None = None,
        timestamps: JaggedTensor | Tensor | None = None,
        query_times: JaggedTensor | Tensor | None = None,
        spans: Tensor | None = None,
    ) -> JaggedTensor:
        """Run the layer on rows whose last `num_targets [B]` items are candidates.

        `timestamps` and `query_times` are integers, `[total]` or in the rows of x: when each item
        happened, and when the one after it is asked for. Without them the paper form has only its
        position bias. The production form does not read them.

        `spans [total, 4]`, from `jagged.masks`, takes the place of `num_targets` and of the mask
        that the layer was built with.
        """
        check_type("x", x, JaggedTensor)
        out = ops.hstu_layer(
            x.values,
            x.offsets,
            dropout=self.dropout if self.training else 0.0,
            causal=self.causal,
            num_targets=num_targets,
            spans=spans,
            timestamps=flat_times("timestamps", timestamps, x),
            query_times=flat_times("query_times", query_times, x),
            **self._definition(),
        )
        return x.with_values(out)

    def _step(self, x: Tensor, step: Step) -> tuple[Tensor, ...]:
        return ops.hstu_layer_step(
            x,
            step.offsets,
            cache_k=step.cache_k,
            cache_v=step.cache_v,
            cache_offsets=step.cache_offsets,
            cache_timestamps=step.cache_timestamps,
            pages=step.pages,
            candidates=step.candidates,
            timestamps=step.timestamps,
            query_times=step.query_times,
            **self._definition(),
        )

    def _definition(self) -> dict[str, Any]:
        """The arguments that both of the layer's ops take from it."""
        # `getattr` finds a parameter only after a failed look-up, which costs the host more.
        own = () if torch.compiler.is_compiling() else self._parameters
        weights = {n: self.__getattr__(n) if n in own else getattr(self, n) for n in _PARAMETERS}
        return {name: getattr(self, name) for name in _SETTINGS} | {"weights": weights}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for theirs, ours in _STU_NAMES.items():
            if prefix + theirs in state_dict:
                state_dict[prefix + ours] = state_dict.pop(prefix + theirs)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        names = ["dim", "num_heads", "attention_dim", "hidden_dim", "scale", "dropout", "form"]
        names += ["causal", "max_attn_len", "contextual_len"]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
