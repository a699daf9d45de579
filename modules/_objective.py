"""Training on several processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

LEAST_WEIGHT = 1e-12  # What a loss without events is divided by


def mean_loss(sums: Tensor, weights: Tensor) -> Tensor:
    """The sum of `sums / weights`, in which a loss without events counts as 0."""
    return (sums / weights.clamp(min=LEAST_WEIGHT)).sum()


class Objective(nn.Module):
    """A module whose forward is `model`'s loss, for `DistributedDataParallel` or `fully_shard`.

    Those share only the gradients of what `forward` computes, and average them over ranks. Here the
    loss is the mean over the events of all ranks, however they are spread, and each rank gets that
    same number. Every rank must call it at each step, if need be on an empty batch. Without a
    process group it is `model.loss`. It costs one small all-reduce, and never syncs.

    Args:
        model: Any module with a method `summed_loss`, as the shipped models have. That takes the
            arguments of this forward, and returns the sum of the events' losses and the sum of
            their weights: two numbers, or two `[tasks]` tensors whose means are added.
        group: The ranks over which gradients are averaged. By default, all.
    """

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or not hasattr(model, "summed_loss"):
            raise TypeError(f"model must be a module with summed_loss, got {type(model).__name__}")
        self.model: Any = model
        self.group = group

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        sums, weights = self.model.summed_loss(*args, **kwargs)
        if not (dist.is_available() and dist.is_initialized()):
            return mean_loss(sums, weights)
        totals = torch.stack([sums, weights]).detach()
        dist.all_reduce(totals, group=self.group)
        own = mean_loss(sums, totals[1]) * dist.get_world_size(self.group)
        return mean_loss(totals[0], totals[1]) + (own - own.detach())
