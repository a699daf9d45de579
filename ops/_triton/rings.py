"""Rings of tiles in Hopper's shared memory, which a producer fills by TMA and consumers empty.

Each place in a ring has a barrier that says it is full and one that says it is free. Both sides
count their *uses* of the ring, from which follow the place and the barriers' phase. This is Gluon,
so it is imported only on a Triton that is known.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .._core.versions import gluon_copies

tma_load, tma_store = (getattr(tma, name) for name in gluon_copies(triton.__version__))


class Ring(NamedTuple):
    tiles: tl.tensor
    full: tl.tensor
    free: tl.tensor


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How a consumer's four warps hold a product's result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _stacked(count: int, block: list[int]) -> list[int]:
    return [count, *block]


@gluon.jit
def allocate(
    like: tl.tensor, PLACES: gl.constexpr, TILES: gl.constexpr, CONSUMERS: gl.constexpr
) -> Ring:
    """`PLACES` places, each for `TILES` of the tiles that the descriptor `like` moves."""
    shape: gl.constexpr = _stacked(PLACES * TILES, like.block_type.shape)
    full = gl.allocate_shared_memory(gl.int64, [PLACES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [PLACES, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(PLACES):
        mbarrier.init(full.index(place), count=1)
        mbarrier.init(free.index(place), count=CONSUMERS)
    return Ring(gl.allocate_shared_memory(like.dtype, shape, like.layout), full, free)


@gluon.jit
def claim(ring: Ring, use: tl.tensor) -> tl.tensor:
    """Wait until the place for this use is free, and return it."""
    PLACES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.free.index(use % PLACES), (use // PLACES + 1) & 1)
    return use % PLACES


@gluon.jit
def arrival(ring: Ring, use: tl.tensor) -> tl.tensor:
    """Wait until the place for this use is full, and return it."""
    PLACES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(use % PLACES), (use // PLACES) & 1)
    return use % PLACES


@gluon.jit
def release(ring: Ring, use: tl.tensor) -> None:
    mbarrier.arrive(ring.free.index(use % ring.full.shape[0]))
