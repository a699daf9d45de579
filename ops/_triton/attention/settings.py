"""The compile-time settings of attention's kernels, for a call and a pass."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.backend import interpreting
from ..launch import KNOWN_TRITON, Constants, dot_precision, power_of_two
from .operands import Config, for_kernel
from .sizes import CONSUMER_LINES, Tiles, backward_at_once, general_tiles, hopper_tiles

MAX_HEAD_SIZE = 256
_INTERPRETED = interpreting()


def configure(
    q: Tensor, v: Tensor, causal: bool, plain: bool, softmax: bool, biased: bool
) -> Config:
    """The settings that do not depend on a kernel's tiles."""
    (_, heads, dqk), dtype = q.shape, q.dtype
    sizes, half = (int(heads), int(dqk), int(v.shape[2])), dtype != torch.float32
    return _configure(*sizes, half, dot_precision(dtype), causal, plain, softmax, biased)


@functools.cache
def _configure(
    heads: int,
    dqk: int,
    dv: int,
    half: bool,
    precision: str,
    causal: bool,
    plain: bool,
    softmax: bool,
    biased: bool,
) -> Config:
    if max(dqk, dv) > MAX_HEAD_SIZE:
        raise ValueError(
            f"Triton's attention takes head sizes up to {MAX_HEAD_SIZE}, got {max(dqk, dv)}; "
            "use more heads, or kernel=Kernel.PYTORCH"
        )
    if not half and precision == "ieee" and max(dqk, dv) <= 128:
        # Three TF32 products are as accurate as one in float32, and faster.
        precision = "tf32x3"
    return Config(
        *(heads, dqk, dv),
        WIDE_QK=max(power_of_two(dqk), 16),
        WIDE_V=max(power_of_two(dv), 16),
        CAUSAL=causal,
        PLAIN=plain,
        SOFTMAX=softmax,
        BIASED=biased,
        PRECISION=precision,
        FAST=half and not _INTERPRETED,
        ASM=KNOWN_TRITON and not _INTERPRETED,
    )


def fits_hopper(config: Config, backward: bool) -> bool:
    """Whether Hopper's kernel takes such heads."""
    if config.BIASED:
        return False
    widest = 128 if backward or config.WIDE_QK != config.WIDE_V else 256
    return config.FAST and config.ASM and 64 <= max(config.WIDE_QK, config.WIDE_V) <= widest


def holds_by_tma(config: Config) -> bool:
    """Whether the tiles outside the loop move by TMA too.

    Triton waits for each in turn, which the bias' slower programs feel.
    """
    return not config.BIASED


@functools.cache
def tiled(config: Config, tiles: Tiles, **changes: Any) -> Constants:
    """A launch's constants, for `config` with these tiles and changes."""
    settings = for_kernel(config, QUERIES=tiles.queries, KEYS=tiles.keys, **changes)
    return Constants(
        C=settings, num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers
    )


@functools.cache
def plan_settings(config: Config, second: bool) -> Constants:
    """On Hopper, a backward's `second` plan starts while the first is being made."""
    return Constants(C=config, num_warps=1, launch_pdl=second and bool(config.CONSUMERS))


class GeneralSettings(NamedTuple):
    held: int  # The lines of the two tiles
    streamed: int
    programs: int  # For each slot
    striding: bool  # Fewer programs will do.
    constants: Constants


@functools.cache
def general_settings(
    config: Config, task: str, half: bool, hopper: bool, align: int, tma: bool, rounded: bool
) -> GeneralSettings:
    """`rounded` says that the terms of the time table's gradient may be rounded to 16 bits."""
    tuned, width = half and hopper, max(config.WIDE_QK, config.WIDE_V)
    # Narrow heads share a program, and with it the work on the bias. That takes all of dkv's
    # registers, so it needs TMA, and heads of 64 are faster apart.
    shared = tuned and config.BIASED and (task != "dkv" or (tma and width <= 32))
    group = math.gcd(config.HEADS, max(128 // max(width, 32), 1)) if shared else 1
    tiles = general_tiles(task, group * width, half, tuned, config.BIASED, align, tma)
    # What Hopper's forward spoils is done again by a few programs, which must take all the tasks.
    stands_by = task == "out" and tma and fits_hopper(config, False)
    striding = stands_by or (not config.BIASED and width <= (128 if half else 64))
    overlapping = task != "out" and hopper and config.ASM
    constants = tiled(
        config,
        tiles,
        PLANNED=CONSUMER_LINES,
        ALIGN=align,
        TMA=tma,
        HELD_TMA=tma and holds_by_tma(config),
        GROUP=group,
        STRIDING=striding,
        OVERLAPPING=overlapping,
        HOPPER=hopper,
        BY_WARP=rounded and shared and config.ASM and tiles.queries == 16 * tiles.warps,
    )
    if task == "out":
        plain = dict(TMA=False, HELD_TMA=False, GROUP=1, ASM=False)
        guarded = for_kernel(constants["C"], QUERIES=16, KEYS=16, **plain)
        constants = Constants(constants, GUARDED=guarded)
    elif task == "dq" and overlapping:
        constants = Constants(constants, launch_pdl=True)
    held, streamed = (tiles.keys, tiles.queries) if task == "dkv" else (tiles.queries, tiles.keys)
    return GeneralSettings(held, streamed, config.HEADS // group, striding, constants)


class HopperSettings(NamedTuple):
    held: int  # The lines of the two tiles
    streamed: int
    constants: Constants


@functools.lru_cache(maxsize=1024)
def hopper_settings(config: Config, task: str, dtype: torch.dtype, alpha: float) -> HopperSettings:
    tiles = hopper_tiles(task, config)
    held = CONSUMER_LINES * tiles.consumers
    both = task != "out" and backward_at_once(config)
    exact = dtype == torch.bfloat16 and math.frexp(alpha)[0] == 0.5 and 2**-8 < alpha <= 2
    settings = for_kernel(
        config,
        QUERIES=tiles.streamed if task == "dkv" else held,
        KEYS=held if task == "dkv" else tiles.streamed,
        PLANNED=CONSUMER_LINES * hopper_tiles("dq", config).consumers if task == "dkv" else 0,
        PASS=task,
        PASSES=2 if both else 1,
        CONSUMERS=tiles.consumers,
        RING=tiles.ring,
        DEPTH=tiles.depth,
        PRESCALED=exact and not config.SOFTMAX,
    )
    registers = 512 // (tiles.consumers + 1) // 8 * 8
    second = None
    if both and task == "dq":
        second = hopper_settings(config, "dkv", dtype, alpha).constants["C"]
    constants = Constants(C=settings, SECOND=second, maxnreg=registers, launch_pdl=True)
    return HopperSettings(held, tiles.streamed, constants)
