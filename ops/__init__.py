"""Functions on plain tensors, with the signatures that other libraries gave them."""

from ._attention import hstu_attention
from ._concat import (
    concat_2D_jagged,
    hstu_concat_l2_embeddings,
    hstu_split_l2_embeddings,
    split_2D_jagged,
)
from ._matmul import jagged_dense_bmm_broadcast_add
from ._resize import pack_sequence, unpack_sequence

__all__ = [
    "concat_2D_jagged",
    "hstu_attention",
    "hstu_concat_l2_embeddings",
    "hstu_split_l2_embeddings",
    "jagged_dense_bmm_broadcast_add",
    "pack_sequence",
    "split_2D_jagged",
    "unpack_sequence",
]
