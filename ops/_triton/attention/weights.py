"""From a tile's products to its weights, and back: SiLU and softmax.

SiLU is computed from half the logit, and softmax from the logit in base 2. `logit_factor` gives
either from a product.
"""

import triton
import triton.language as tl

from .operands import Weighing

LOWEST = tl.constexpr(-1e38)  # A softmax's first peak: finite, so that a hidden key gives no NaN.
DEAD = tl.constexpr(-64.0)  # Half a logit at which the fast SiLU and its slope are exactly 0


@triton.jit
def logit_factor(weighing: Weighing, C: tl.constexpr) -> tl.tensor:
    return weighing.alpha * (1.4426950408889634 if C.SOFTMAX else 0.5)


@triton.jit
def gradient_factor(weighing: Weighing, C: tl.constexpr) -> tl.tensor:
    """What turns sums of `pull_back`'s results into the gradients of q and k."""
    return weighing.alpha * weighing.scale * (1.0 if C.SOFTMAX else 0.5)


@triton.jit
def silu(half: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU at `2 * half`, and twice its slope there less 1.

    `FAST` takes the GPU's approximate tanh, whose error is below a 16-bit input's rounding.
    """
    if FAST:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1
        )
        value, slope = half + half * tanh, tanh + half * (1.0 - tanh * tanh)
    else:
        twice_sigmoid = 2.0 / (1.0 + tl.exp(tl.minimum(-2.0 * half, 80.0)))
        tanh, value = twice_sigmoid - 1.0, half * twice_sigmoid
        slope = value - value * tanh + tanh
    return value, slope


@triton.jit
def softmax_step(logits: tl.tensor, peak: tl.tensor, mass: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's weights, the new peak and mass, and what the result so far shrinks by."""
    top = tl.maximum(peak, tl.max(logits, 1))
    weights, shrink = tl.exp2(logits - top[:, None]), tl.exp2(peak - top)
    return weights, top, mass * shrink + tl.sum(weights, 1), shrink


@triton.jit
def finish_softmax(
    result: tl.tensor, peak: tl.tensor, mass: tl.tensor, log_sums: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """Store the `real` queries' `log_sums`, and return the result over its mass."""
    mass = tl.where(mass == 0, 1.0, mass)
    tl.store(log_sums, peak + tl.log2(mass), real)
    return result * (1.0 / mass)[:, None]


@triton.jit
def load_softmax(
    weighing: Weighing, places: tl.tensor, real: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What a backward needs to know of the queries at `places`."""
    if C.SOFTMAX:
        log_sums = tl.load(weighing.log_sums + places, real, other=0.0)
        return log_sums, tl.load(weighing.means + places, real, other=0.0)
    else:
        return places, places


@triton.jit
def weigh_again(
    logits: tl.tensor, softmax: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In a backward: the weights, and what `pull_back` needs of them."""
    if C.SOFTMAX:
        weights = tl.exp2(logits - softmax[0])
        return weights, weights
    else:
        return silu(logits, C.FAST)


@triton.jit
def pull_back(pull: tl.tensor, slope: tl.tensor, softmax: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The logits' gradient, from `pull`, the weights'."""
    if C.SOFTMAX:
        return slope * (pull - softmax[1])
    else:
        return pull + pull * slope


@triton.jit
def all_finite(tile: tl.tensor, AXIS: tl.constexpr = 0) -> tl.tensor:
    """For sm_100, Triton crashes on a tile of 64 unless the outer sum's `AXIS` is None."""
    return tl.sum(tl.sum(tl.abs(tile), 1), AXIS) < float("inf")


@triton.jit
def guarded_dot(
    weights: tl.tensor,
    seen: tl.tensor,
    other: tl.tensor,
    result: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`result + weights @ other`, where a NaN or infinity in `other` spoils only who has `seen` it.

    A plain product would spread it, as a hidden pair's weight of 0 times a NaN is NaN.
    """
    fine = tl.abs(other) < float("inf")
    spoilt = seen & (tl.min(fine.to(tl.int32), 1) == 0)[None, :]
    weights = tl.where(spoilt, float("nan"), weights)
    clean = tl.where(fine, other, 0.0).to(other.dtype)
    return tl.dot(weights.to(other.dtype), clean, result, input_precision=PRECISION)
