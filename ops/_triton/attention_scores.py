"""From a tile of `q . k` to attention weights: the learned bias, and SiLU with its slope.

`FAST` picks the GPU's approximate instructions, whose error is below a 16-bit input's rounding.
"""

import triton
import triton.language as tl

from .._attention import BUCKET_WIDTH, TIME_BUCKETS

_LAST_BUCKET = tl.constexpr(TIME_BUCKETS - 1)
_BUCKETS_PER_DOUBLING = tl.constexpr(0.6931471805599453 / BUCKET_WIDTH)


@triton.jit
def _instruction(TEXT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT + " $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def silu(half: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU at `2 * half`, and twice its slope there less 1."""
    if FAST:
        tanh = _instruction("tanh.approx.f32", half)
        value = half + half * tanh
    else:
        twice_sigmoid = 2.0 / (1.0 + tl.exp(tl.minimum(-2.0 * half, 80.0)))
        tanh, value = twice_sigmoid - 1.0, half * twice_sigmoid
    return value, value - value * tanh + tanh


@triton.jit
def _look_up(table: tl.tensor, index: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        # A `tl.load` would get a layout of its own, and the tile a trip through shared memory.
        address = (table + index).to(tl.int64)
        return tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [address], tl.float32, True, 1
        )
    else:
        return tl.load(table + index)


@triton.jit
def time_buckets(gaps: tl.tensor, edges: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """The bucket of each int64 time gap. `edges[b]` is the least gap beyond bucket b."""
    size = tl.maximum(tl.abs(gaps.to(tl.float32)), 1.0)
    if FAST:
        level = _instruction("lg2.approx.ftz.f32", size) * _BUCKETS_PER_DOUBLING - 0.499999
        # Adding 1.5 * 2**23 rounds to a whole number in the low bits, without a slow conversion.
        bucket = (level + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
        return tl.minimum(bucket, _LAST_BUCKET)
    else:
        # float32 cannot place a gap near an edge, so aim a little low and compare exactly.
        low = tl.minimum(
            (tl.log2(size) * _BUCKETS_PER_DOUBLING - 0.01).to(tl.int32), _LAST_BUCKET - 1
        )
        return low + (tl.abs(gaps) >= tl.load(edges + low)).to(tl.int32)


@triton.jit
def time_gaps(i: tl.tensor, j: tl.tensor, times: tl.tensor) -> tl.tensor:
    """Query time less key time. `times` is `(queries', keys', first query position, length)`."""
    query_times, timestamps, skipped, length = times
    asked = tl.load(query_times + (tl.minimum(i, length - 1) - skipped)).to(tl.int64)
    return asked - tl.load(timestamps + tl.minimum(j, length - 1)).to(tl.int64)


@triton.jit
def bias_tile(
    i: tl.tensor,
    j: tl.tensor,
    position_bias: tl.tensor,
    reach: tl.tensor,
    time_bias: tl.tensor,
    buckets: tl.tensor,
    FAST: tl.constexpr,
) -> tl.tensor:
    """The bias of queries `i` and keys `j`, which broadcast against each other."""
    bias = 0.0
    if position_bias is not None:
        span = reach.to(tl.int32)
        bias = _look_up(position_bias + span, tl.minimum(tl.maximum(j - i, -span), span), FAST)
    if time_bias is not None:
        if position_bias is None:
            bias = _look_up(time_bias, buckets, FAST)
        else:
            bias += _look_up(time_bias, buckets, FAST)
    return bias
