"""Jagged tensors for recommender systems."""

from . import _registration, ops, testing  # noqa: F401
from ._export import dynamic_sizes, export
from ._flat import trace
from ._keyed import from_keyed, to_keyed
from ._routing import RoutingPlan, route
from ._runner import GraphRunner
from ._tensor import JaggedTensor, cat
from .ops._backend import Kernel, use_kernel

__version__ = "0.1.0"
__all__ = [
    "GraphRunner",
    "JaggedTensor",
    "Kernel",
    "RoutingPlan",
    "cat",
    "dynamic_sizes",
    "export",
    "from_keyed",
    "ops",
    "route",
    "testing",
    "to_keyed",
    "trace",
    "use_kernel",
]
