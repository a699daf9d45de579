"""Jagged tensors for recommender systems."""

from . import ops
from ._export import dynamic_sizes, export
from ._flat import trace
from ._tensor import JaggedTensor, cat
from .ops._backend import Kernel, use_kernel

__version__ = "0.1.0"
__all__ = [
    "JaggedTensor",
    "Kernel",
    "cat",
    "dynamic_sizes",
    "export",
    "ops",
    "trace",
    "use_kernel",
]
