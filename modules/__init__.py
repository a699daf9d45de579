"""Layers and models on JaggedTensor."""

from ._cache import KVCache
from ._hstu import HSTULayer
from ._stack import HSTUStack, L2Layer

__all__ = ["HSTULayer", "HSTUStack", "KVCache", "L2Layer"]
