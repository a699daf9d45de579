"""Jagged tensors for recommender systems."""

from . import ops
from ._tensor import JaggedTensor, cat
from .ops._backend import Kernel, use_kernel

__version__ = "0.1.0"
__all__ = ["JaggedTensor", "Kernel", "cat", "ops", "use_kernel"]
