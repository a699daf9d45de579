"""What the losses over a table of items share: their arguments, and vectors of unit length."""

from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from ._core import checks
from ._core.tensors import accumulator

LEAST_NORM = 1e-6


class Logits(NamedTuple):
    """How dot products become logits. The two temperatures multiply."""

    temperature: float
    normalize: bool
    log_q: Tensor | None = None
    learned_temperature: Tensor | None = None

    def check(self, table: Tensor) -> None:
        if not self.temperature > 0:
            raise ValueError(f"temperature must be positive, got {self.temperature}")
        if self.log_q is not None:
            checks.check_floating("log_q", self.log_q)
            checks.check_shape("log_q", self.log_q, table.shape[0])
            checks.check_device("log_q", self.log_q, table)
        if self.learned_temperature is not None:
            if checks.known(self.learned_temperature.numel() != 1):
                shape = list(self.learned_temperature.shape)
                raise ValueError(f"temperature must be one number, got shape {shape}")
            checks.check_device("temperature", self.learned_temperature, table)

    def verify(self) -> None:
        learned = self.learned_temperature
        if learned is not None and checks.checks_contents(learned) and not learned.item() > 0:
            raise ValueError(f"temperature must be positive, got {learned.item()}")

    def refuse_learned_log_q(self) -> None:
        if self.log_q is not None and self.log_q.requires_grad:
            raise TypeError(
                "log_q must be a constant, got a tensor that requires a gradient, which it would "
                "not get; detach it"
            )

    def sharpness(self, like: Tensor) -> Tensor:
        """One over the temperature, as a tensor of no axes."""
        fixed = like.new_full((), 1 / self.temperature, dtype=accumulator(like.dtype))
        learned = self.learned_temperature
        return fixed if learned is None else fixed.div_(learned.reshape(()))

    def new_temperature_gradient(self, like: Tensor) -> Tensor:
        learned = self.learned_temperature
        return like.new_empty(0) if learned is None else learned.new_empty(learned.shape)


def logit_settings(
    positives: Tensor, temperature: float | Tensor, normalize: bool, log_q: Tensor | None
) -> Logits:
    if isinstance(temperature, (Tensor, Proxy)) and isinstance(positives, (Tensor, Proxy)):
        # The product is a tensor on the data's device, even if a Proxy turns out to be a number.
        learned = positives.new_ones((), dtype=torch.float32) * temperature
        return Logits(1.0, normalize, log_q, learned)
    # The test for `float` comes first, as that for the abstract `Real` is slow.
    number = float(temperature) if isinstance(temperature, (float, Real)) else temperature
    return Logits(number, normalize, log_q)


def check_catalogue(queries: Tensor, table: Tensor) -> None:
    checks.check_floating("queries", queries)
    checks.check_shape("queries", queries, "positions", "D")
    checks.check_floating("table", table)
    checks.check_shape("table", table, "items", queries.shape[1])
    checks.check_device("table", table, queries)


def check_positives(positives: Tensor, queries: Tensor, table: Tensor) -> None:
    checks.check_indices("positives", positives, queries, queries.shape[0])
    if checks.known(table.shape[0] == 0):
        raise ValueError("table must hold at least one item, got none")


def _norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=accumulator(vectors.dtype))


def unit(vectors: Tensor, dtype: torch.dtype, normalize: bool) -> Tensor:
    """`vectors` in `dtype`, divided by their lengths if `normalize`."""
    if not normalize:
        return vectors.to(dtype)
    out = vectors.new_empty(vectors.shape, dtype=dtype)
    return torch.div(vectors, _norms(vectors).clamp_(min=LEAST_NORM), out=out)


def through_unit(grad: Tensor, vectors: Tensor, normalize: bool) -> Tensor:
    """Turn the gradient of `unit(vectors)` into that of `vectors`, in place."""
    if not normalize:
        return grad
    norms = _norms(vectors)
    along = (grad * vectors).sum(1, keepdim=True) / norms.square()
    grad.addcmul_(vectors, along.masked_fill_(norms < LEAST_NORM, 0), value=-1)
    return grad.div_(norms.clamp_(min=LEAST_NORM))
