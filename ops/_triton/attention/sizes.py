"""The tile sizes of attention's kernels, by rule."""

from typing import NamedTuple

from .operands import Config


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # At most, for a thread


class HopperTiles(NamedTuple):
    consumers: int
    streamed: int  # The lines of a streamed tile
    ring: int
    depth: int


CONSUMER_LINES = 64  # Of the held tile: the height of one of Hopper's products
PLANNED_TILES = Tiles(CONSUMER_LINES, 64, 4, 3)
_THREE_PROGRAMS, _FOUR_PROGRAMS = 168, 128  # The registers at which so many fit a multiprocessor
# By pass, the width of a program's heads together, and bias. Triton waits for each product before
# it goes on, so these are small enough for several programs to share a multiprocessor.
_ON_HOPPER = {
    ("out", 64, False): Tiles(64, 64, 4, 3),
    ("dq", 64, False): Tiles(64, 64, 4, 2, _THREE_PROGRAMS),
    ("dkv", 64, False): Tiles(32, 64, 4, 3),
    ("out", 128, False): Tiles(64, 64, 4, 2),
    ("dq", 128, False): Tiles(64, 64, 4, 2),
    ("dkv", 128, False): Tiles(32, 64, 4, 3),
    ("out", 64, True): Tiles(64, 64, 4, 2),
    ("dq", 64, True): Tiles(64, 32, 4, 3, _THREE_PROGRAMS),
    ("dkv", 64, True): Tiles(32, 64, 4, 3, _THREE_PROGRAMS),
    ("out", 128, True): Tiles(64, 32, 4, 3, _THREE_PROGRAMS),
    ("dq", 128, True): Tiles(64, 32, 4, 3),
    ("dkv", 128, True): Tiles(64, 64, 4, 2),
}
# By pass and width, and apart for a mask or a softmax where its extra registers would spill
_SPECIALIZED = {
    ("out", 64): HopperTiles(3, 64, 16, 3),
    ("dq", 64): HopperTiles(3, 64, 8, 3),
    ("dkv", 64): HopperTiles(3, 64, 8, 3),
    ("out", 128): HopperTiles(3, 64, 8, 2),
    ("dq", 128): HopperTiles(2, 64, 6, 2),
    ("dkv", 128): HopperTiles(2, 64, 6, 2),
    ("out", 256): HopperTiles(2, 64, 5, 1),
}
_SPECIALIZED_MASKED = _SPECIALIZED | {("dkv", 64): HopperTiles(2, 64, 8, 4)}
_SPECIALIZED_SOFTMAX = _SPECIALIZED_MASKED | {
    ("out", 64): HopperTiles(2, 64, 16, 4),
    ("out", 128): HopperTiles(2, 64, 8, 3),
    ("dkv", 128): HopperTiles(2, 32, 12, 2),
}


def hopper_tiles(task: str, config: Config) -> HopperTiles:
    by_mask = _SPECIALIZED if config.PLAIN else _SPECIALIZED_MASKED
    rules = _SPECIALIZED_SOFTMAX if config.SOFTMAX else by_mask
    return rules[task, max(config.WIDE_QK, config.WIDE_V)]


def backward_at_once(config: Config) -> bool:
    """Whether dq and dkv share a launch. They need equal tiles, and two consumers' registers."""
    tiles = hopper_tiles("dq", config)
    return tiles == hopper_tiles("dkv", config) and tiles.consumers == 2


def general_tiles(
    task: str, width: int, half: bool, hopper: bool, biased: bool, align: int, tma: bool
) -> Tiles:
    if not half:
        # Sides stay below 64. From there Hopper's products take the split operands from registers
        # that the loop keeps, which ptxas 12.8 overwrites.
        if width > 128:
            return Tiles(16, 16, 4, 1)
        if task == "out":
            return Tiles(32, 32, 2, 2) if width <= 64 else Tiles(32, 16, 2, 1)
        return Tiles(16, 32, 2, 2) if task == "dkv" else Tiles(32, 16, 2, 2)
    if not hopper:
        return Tiles(64, 64, 4, 2) if width <= 64 else Tiles(32, 32, 4, 2 if width <= 128 else 1)
    if width <= 128:
        if (task, biased, tma) == ("dkv", True, True) and width <= 64:
            return Tiles(32, 64, 4, 2, _FOUR_PROGRAMS)  # TMA spares it the addresses.
        tiles = _ON_HOPPER[task, max(width, 64), biased]
        # Loads of under 16 bytes need many addresses, and each stage keeps its own.
        return tiles._replace(stages=2) if task == "out" and align < 8 else tiles
    if task == "dkv":
        return Tiles(64, 64, 8, 2)
    return Tiles(64, 32, 4, 3) if biased else Tiles(128, 32, 8, 3)


def short_tiles(backward: bool, config: Config, half: bool) -> Tiles:
    size = max(config.WIDE_QK, config.WIDE_V) * (1 if half else 2)
    registers = _FOUR_PROGRAMS if size <= 64 else None
    if backward:
        return Tiles(16, 16, 2 if size <= 128 else 4, 2 if size <= 256 else 1, registers)
    return Tiles(16, 16, max(size // 128, 1), 1, registers)
