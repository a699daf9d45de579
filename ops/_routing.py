"""Moving tokens to their experts and back.

Assignment `a` belongs to token `a // top_k`. A plan is two int64 tensors that invert each other:
`places [tokens, top_k]`, each assignment's line in the routed tensor, and `owners`, each of those
lines' assignment, or -1 for padding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._core import checks
from ._core.backend import Backends, Kernel, kernel_name
from ._core.define import Gradients, Saved, Size, define, dynamic_size
from ._core.rows import after_zero, item_rows, running_total, sort_ids
from ._core.tensors import as_matrix, contiguous
from ._rowmath import GATHER

_LINK = Backends("gather", triton=None)


def _check_plan(call: "Combine | Dispatch") -> None:
    x, places, weights = call.x, call.places, call.weights
    checks.check_device("the routing indices", places, x)
    checks.check_indices("places", places, x, "tokens", "top_k")
    checks.check_indices("owners", call.owners, x, "total")
    if weights is not None:
        checks.check_floating("x", x)
        checks.check_floating("weights", weights)
        checks.check_device("weights", weights, x)
        shape = (places.numel(),) if weights.ndim == 1 else places.shape
        checks.check_shape("weights", weights, *shape)


class Combine(NamedTuple):
    """Each token's weighted sum of the items at its places."""

    x: Tensor
    places: Tensor
    owners: Tensor
    weights: Tensor | None
    kernel: str

    def fake(self) -> Tensor:
        _check_plan(self)
        if not self.x.is_complex():
            checks.check_floating("x", self.x)
        checks.check_shape("x", self.x, self.owners.shape[0], "...")
        return self.x.new_empty(self.places.shape[0], *self.x.shape[1:])

    def run(self) -> Tensor:
        out = self.fake()
        backend = GATHER.choose(self.kernel, out)
        if checks.any_empty(self.x, self.places):
            return out.zero_()
        places = self.places.long().contiguous()
        backend.combine(as_matrix(out), as_matrix(self.x), places, *contiguous(self.weights))
        return out

    def save(self, output: Tensor) -> Saved:
        partner = self.x if self.weights is not None and self.weights.requires_grad else None
        return dict(places=self.places, owners=self.owners, weights=self.weights, partner=partner)

    @staticmethod
    def backward(grad: Tensor, **plan: Any) -> Gradients:
        routed, dots = dispatch(grad, **plan)
        return dict(x=routed, weights=dots)


class Dispatch(NamedTuple):
    """The adjoint of `combine`.

    With `partner`, the routed tensor that was combined, it also returns each assignment's dot
    product with that: the gradient of `weights`.
    """

    x: Tensor
    places: Tensor
    owners: Tensor
    weights: Tensor | None
    partner: Tensor | None
    kernel: str

    def fake(self) -> tuple[Tensor, Tensor]:
        _check_plan(self)
        checks.check_shape("x", self.x, self.places.shape[0], "...")
        out = self.x.new_empty(self.owners.shape[0], *self.x.shape[1:])
        if self.partner is None:
            return out, out.new_empty(0)
        if self.weights is None:
            raise ValueError("weights must come with a partner, got None")
        checks.check_shape("partner", self.partner, *out.shape)
        checks.check_dtype("partner", self.partner, out)
        return out, self.weights.new_empty(self.weights.shape)

    def run(self) -> tuple[Tensor, Tensor]:
        out, dots = self.fake()
        backend = GATHER.choose(self.kernel, out)
        if checks.any_empty(out, self.places):
            return out.zero_(), dots.zero_()
        plan = contiguous(self.places.long(), self.owners.long(), self.weights)
        partner = None if self.partner is None else as_matrix(self.partner)
        backend.dispatch(as_matrix(out), dots, as_matrix(self.x), *plan, partner)
        return out, dots

    def save(self, output: tuple[Tensor, Tensor]) -> Saved:
        return dict(x=None if self.weights is None else self.x)

    @staticmethod
    def backward(
        grad: Tensor,
        grad_dots: Tensor,
        x: Tensor | None,
        places: Tensor,
        owners: Tensor,
        weights: Tensor | None,
        partner: Tensor | None,
        kernel: str,
    ) -> Gradients:
        grads = dict(x=combine(grad, places, owners, weights, kernel))
        if partner is not None:
            grads["x"] = grads["x"] + combine(partner, places, owners, grad_dots, kernel)
            grads["partner"], grads["weights"] = dispatch(
                x, places, owners, grad_dots, grad, kernel
            )
        elif weights is not None:
            grads["weights"] = dispatch(x, places, owners, weights, grad, kernel)[1]
        return grads


def _empty_plan(like: Tensor, tokens: int, top_k: int, total: int) -> tuple[Tensor, Tensor]:
    places = like.new_empty(tokens, top_k, dtype=torch.int64)
    return places, places.new_empty(total)


def _link(plan: tuple[Tensor, Tensor], kernel: str, *layout: Tensor) -> tuple[Tensor, Tensor]:
    """Fill in a plan from `indices`, `bins` and `padded_bins`."""
    places, owners = plan
    backend = _LINK.choose(kernel, places)
    if checks.any_empty(places):
        owners.fill_(-1)
    else:
        backend.link(places, owners, *contiguous(*layout))
    return plan


class PlanFromBins(NamedTuple):
    indices: Tensor
    bin_ids: Tensor
    bins: Tensor
    padded_bins: Tensor
    top_k: int
    total: Size | None
    kernel: str

    def _tokens(self) -> int:
        """Check the form of the layout; return its number of tokens."""
        indices, top_k = self.indices, self.top_k
        checks.check_indices("indices", indices, indices, "tokens * top_k")
        count = indices.shape[0]
        checks.check_indices("bin_ids", self.bin_ids, indices, count)
        checks.check_indices("bins", self.bins, indices, "experts")
        checks.check_indices("padded_bins", self.padded_bins, indices, self.bins.shape[0])
        if top_k < 1 or checks.known(count % top_k != 0):
            raise ValueError(f"top_k must be positive and divide the {count} indices, got {top_k}")
        if checks.known(self.bins.shape[0] == 0):
            raise ValueError("bins must hold at least one expert, got none")
        return count // top_k

    def _read(self) -> None:
        count, indices, bin_ids = self.indices.shape[0], self.indices.cpu(), self.bin_ids.cpu()
        offsets = checks.read_offsets("bins", after_zero(self.bins), count)
        padded = checks.read_offsets("padded_bins", after_zero(self.padded_bins), None)
        counts, room = offsets.diff(), padded.diff()
        for (e,) in (room < counts).nonzero()[:1].tolist():
            raise ValueError(
                f"padded_bins must give expert {e} room for {int(counts[e])} tokens, "
                f"got {int(room[e])}"
            )
        experts = item_rows(offsets.long(), count)
        for (s,) in (bin_ids != experts).nonzero()[:1].tolist():
            raise ValueError(
                f"bin_ids must agree with bins, which put position {s} in expert "
                f"{int(experts[s])}, got {int(bin_ids[s])}"
            )
        checks.verify_indices("indices", indices, count)
        for (a,) in (torch.bincount(indices) > 1).nonzero()[:1].tolist():
            raise ValueError(f"indices must list each assignment once, got {a} more than once")

    def fake(self) -> tuple[Tensor, Tensor]:
        tokens = self._tokens()
        checks.check_count("total", self.total)
        return _empty_plan(self.indices, tokens, self.top_k, dynamic_size(self.total))

    def run(self) -> tuple[Tensor, Tensor]:
        tokens, indices, total = self._tokens(), self.indices, self.total
        needed, reads = indices.shape[0], checks.checks_contents(indices)
        if reads:
            self._read()
        if reads or total is None:
            needed = checks.size_of(self.padded_bins[-1])
            if checks.known(needed < indices.shape[0]):
                raise ValueError(f"padded_bins must end at {len(indices)} or more, got {needed}")
        if total is not None and checks.known(total < needed):
            raise ValueError(f"the padded tensor must have at least {needed} lines, got {total}")
        plan = _empty_plan(indices, tokens, self.top_k, needed if total is None else total)
        return _link(plan, self.kernel, indices, self.bins, self.padded_bins)


class PlanFromExperts(NamedTuple):
    """A plan, then the routed tensor's offsets and each expert's number of assignments."""

    experts: Tensor
    num_experts: int
    block: int
    kernel: str

    def fake(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        experts, count, block = self.experts, self.num_experts, self.block
        checks.check_indices("experts", experts, experts, "tokens", "top_k")
        for name, size in (("num_experts", count), ("block", block)):
            if size < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        # The most that rounding each expert's count up to a block can come to
        total = (experts.numel() + count * (block - 1)) // block * block
        places, owners = _empty_plan(experts, experts.shape[0], experts.shape[1], total)
        return places, owners, places.new_empty(count + 1), places.new_empty(count)

    def run(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        (places, owners, _, _), block = self.fake(), self.block
        checks.verify_indices("experts", self.experts, self.num_experts)
        order, offsets = sort_ids(self.experts.flatten(), self.num_experts)
        bins, counts = offsets[1:], offsets.diff()
        if block > 1:
            offsets = running_total((counts + (block - 1)) // block * block)
            offsets[-1:].fill_(owners.shape[0])
        return *_link((places, owners), self.kernel, order, bins, offsets[1:]), offsets, counts


combine = define("combine", Combine)
dispatch = define("dispatch", Dispatch)
_plan_from_bins = define("plan_from_bins", PlanFromBins, exportable=True)
plan_from_experts = define("plan_from_experts", PlanFromExperts, exportable=True)


def padded_gather(
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
    kernel: Kernel = Kernel.AUTO,
    *,
    total: int | None = None,
) -> Tensor:
    """Copy each token of `x [tokens, *dims]` to its `top_k` experts, and zero the padding.

    `indices` lists the assignments sorted by expert and `bin_ids` their experts. `bins` and
    `padded_bins` are running totals of the experts' counts, the second after padding each.
    Returns `[padded_bins[-1], *dims]` and syncs once; or with `total`, which may be any larger
    number too, returns that many lines and never syncs.
    """
    name = kernel_name(kernel)
    plan = _plan_from_bins(indices, bin_ids, bins, padded_bins, top_k, total, name)
    return dispatch(x, plan[0], plan[1], None, None, name)[0]


def padded_scatter(
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
    kernel: Kernel = Kernel.AUTO,
) -> Tensor:
    """Give each token the sum of its `top_k` lines of `x`, laid out as `padded_gather` does.

    The line of assignment `a` counts `weights[a]` times, or once if that is None. Returns
    `[tokens, *dims]` in the dtype of `x`, accumulated in float32 at least. Never syncs.
    """
    name = kernel_name(kernel)
    plan = _plan_from_bins(indices, bin_ids, bins, padded_bins, top_k, x.size(0), name)
    return combine(x, plan[0], plan[1], weights, name)
