"""The ATen back end: operators as pure functions of torch's own, for export.

It holds only the operators whose PyTorch back end cannot be traced, as that branches on sizes and
contents for speed.
"""

from . import attention, cached_attention, copy, rows  # noqa: F401, as importing them registers their forms
from .kernels import KernelsOnly
from .mode import AtenOnly

__all__ = ["AtenOnly", "KernelsOnly"]
