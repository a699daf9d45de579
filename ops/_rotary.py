"""Rotary position embeddings, at any positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, define

_ROTARY = Backends("rotary")


class Rotary(NamedTuple):
    x: Tensor
    positions: Tensor
    base: float
    inverse: bool
    kernel: str

    def fake(self) -> Tensor:
        checks.check_floating("x", self.x)
        checks.check_shape("x", self.x, "total", "H", "D")
        checks.check_indices("positions", self.positions, self.x, self.x.shape[0])
        if not self.base > 0:
            raise ValueError(f"base must be positive, got {self.base}")
        return self.x.new_empty(self.x.shape)

    def run(self) -> Tensor:
        out, pairs = self.fake(), self.x.shape[2] // 2
        backend = _ROTARY.choose(self.kernel, out)
        if not pairs or checks.any_empty(out):
            return out.copy_(self.x)
        # Turns a position, in float64: whole turns can then be dropped without loss.
        first = -math.log10(2 * math.pi)
        last = first - math.log10(self.base) * (pairs - 1) / pairs
        rates = torch.logspace(first, last, pairs, dtype=torch.float64, device=out.device)
        backend.rotate(out, self.x, self.positions.contiguous(), rates, -1 if self.inverse else 1)
        return out

    @staticmethod
    def backward(
        grad: Tensor, positions: Tensor, base: float, inverse: bool, kernel: str
    ) -> Gradients:
        return dict(x=_rotary(grad, positions, base, not inverse, kernel))


_rotary = define("rotary", Rotary, exportable=True)


def rotary(
    x: Tensor, positions: Tensor, *, base: float = 10000.0, kernel: Kernel = Kernel.AUTO
) -> Tensor:
    """Rotate each head of `x [total, H, D]` by its item's integer in `positions [total]`.

    With n = D // 2, columns i and n + i are a pair, which turns by `position * base ** (-i / n)`
    radians. An odd last column stays. The product of a rotated query and key then depends only on
    their distance. Angles stay exact for positions as large as Unix times. Never syncs.

    >>> ops.rotary(torch.tensor([[[1.0, 0.0]]]), torch.tensor([1]))
    tensor([[[0.5403, 0.8415]]])
    """
    return _rotary(x, positions, base, False, kernel_name(kernel))
