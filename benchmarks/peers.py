"""Other libraries' causal attention, each set up as its own model sets it up.

Each function raises ImportError unless its library is installed, and returns the call to time.
HSTU's weights are scaled by `1 / longest`, which is all that some of them offer.
"""

import importlib
from functools import cache, partial
from typing import Any

from torch import Tensor

from .workloads import Call


def tune_gr_for(longest: int) -> None:
    """Without this, gr keeps the tiles that it tuned for the first batch of the same size."""
    from generative_recommenders.common import set_static_max_seq_lens

    set_static_max_seq_lens([longest])


@cache
def _gr_backward_tuner() -> tuple[Any, list[Any]]:
    """The tuner of gr's backward, and all the configurations that it came with."""
    from generative_recommenders.ops.triton.triton_hstu_attention import _hstu_attn_bwd

    return _hstu_attn_bwd, list(_hstu_attn_bwd.configs)


def tune_gr_attention_for(longest: int, head_size: int) -> None:
    """At head size 128, its backward makes an illegal access when unrolled four times."""
    tune_gr_for(longest)
    tuner, configs = _gr_backward_tuner()
    tuner.configs = [c for c in configs if (head_size, c.kwargs["UNROLL"]) != (128, 4)]


def gr_triton(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, alpha: float, window: int = 0
) -> Call:
    """Meta's Triton kernels, in generative-recommenders."""
    from generative_recommenders.ops.triton.triton_hstu_attention import triton_hstu_mha

    tune_gr_attention_for(longest, q.shape[2])
    return partial(
        triton_hstu_mha, longest, alpha, q, k, v, offsets, max_attn_len=window, sort_by_length=True
    )


def meta_cutlass(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, alpha: float
) -> Call:
    """Meta's CUDA kernels, built from `ops/cpp` in generative-recommenders."""
    importlib.import_module("hstu._C")
    from generative_recommenders.ops.cpp.cuda_hstu_attention import cuda_hstu_mha

    options = {"causal": True, "sort_by_length": True, "use_bf16_dq_accum": False}
    return partial(cuda_hstu_mha, longest, alpha, q, k, v, offsets.int(), **options)


def nvidia_cutlass(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, alpha: float
) -> Call:
    """NVIDIA's CUDA kernels, built as part of FBGEMM or alone from its `experimental/hstu`."""
    try:
        from fbgemm_gpu.experimental.hstu import hstu_attn_varlen_func
    except ImportError:
        from hstu import hstu_attn_varlen_func

    starts = offsets.int()
    return partial(
        hstu_attn_varlen_func,
        *(q, k, v),
        cu_seqlens_q=starts,
        cu_seqlens_k=starts,
        seqused_q=None,
        seqused_k=None,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        scaling_seqlen=longest,
        num_contexts=None,
        num_targets=None,
        window_size=(-1, 0),
        alpha=alpha,
    )


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, alpha: float
) -> Call:
    """torch's own softmax attention for variable lengths."""
    from torch.nn.attention.varlen import varlen_attn

    starts = offsets.int()
    return partial(
        varlen_attn, q, k, v, starts, starts, longest, longest, scale=alpha, window_size=(-1, 0)
    )
