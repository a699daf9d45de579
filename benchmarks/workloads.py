"""What a benchmark row is, and the lengths and data that rows share."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagged import JaggedTensor

# The runner sets these for its workers.
DEVICE = os.environ.get("BENCHMARK_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
SEED = int(os.environ.get("BENCHMARK_SEED", "0"))
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32

Call = Callable[[], Any]


@dataclasses.dataclass
class Peer:
    """A peer's call, where its result cannot be compared with ours as it stands."""

    call: Call
    checked: Call  # Stands for `call` in the check
    expected: Call | None = None  # What `checked` must return; by default, our result

    def __call__(self) -> Any:
        return self.call()


@dataclasses.dataclass
class Bench:
    """One row's data, made ready to time."""

    ours: Call
    expected: Call  # What `ours` must return, computed another way
    moved: int  # Bytes that the op must read and write
    flops: int = 0  # If given, the floor is computed from peak rates instead of measured
    # Each peer's function imports its library and returns the call to time, which must give our
    # result or be a `Peer`. A name starts with the library, as in "gr multirow": torch, fbgemm,
    # gr, nvidia, meta, fla, megablocks or liger.
    peers: dict[str, Callable[[], Call]] = dataclasses.field(default_factory=dict)
    checked: Call | None = None  # Stands for `ours` in the check, where that is random


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[], Bench]
    target: float | None = None  # Microseconds on an H100
    suite: str = "table"  # "table" and "unusual" run on a GPU, "cpu" on a CPU
    wall: bool = False  # Time many eager calls by the wall clock, not a CUDA graph of one
    memory: float | None = None  # Target for the peak above the inputs, in MiB
    times_of: str | None = None  # A peer or another row: `target` is then a multiple of its time


def lengths(workload: str) -> np.ndarray:
    random = np.random.RandomState(SEED)
    if workload == "skewed":
        skewed = np.rint(random.lognormal(np.log(64), 1.2, 1024)).clip(0, 8192).astype(np.int64)
        skewed[0 if SEED == 0 else random.randint(1024)] = 8192
        return skewed
    if workload == "short":
        return random.geometric(1 / 9, 65535).clip(max=200)
    if workload == "equal":
        return np.full(32, 4096)
    if workload == "giant":
        return np.insert(random.randint(1, 33, 1000), 500, 1_000_000)
    if workload == "movielens":
        return _movielens()
    low, high, batch = {
        "uniform": (1, 1025, 1024),
        "tenfold": (1, 1025, 10240),
        "long": (1, 8193, 32),
        "serving": (1, 257, 16),
        "tiny": (0, 4, 1_000_000),
        "experts": (896, 1153, 64),
    }[workload]
    return random.randint(low, high, batch)


@functools.cache
def _movielens() -> np.ndarray:
    path = os.environ.get("BENCHMARK_RATINGS")
    if not path:
        raise FileNotFoundError("pass --ratings with a MovieLens ratings.csv")
    users = np.loadtxt(path, delimiter=",", skiprows=1, usecols=0, dtype=np.int64)
    return np.unique(users, return_counts=True)[1]


def random(*shape: int, dtype: torch.dtype = DTYPE, grad: bool = False) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def rows(
    counts: np.ndarray, *dims: int, dtype: torch.dtype = DTYPE, grad: bool = False
) -> JaggedTensor:
    values = random(int(counts.sum()), *dims, dtype=dtype, grad=grad)
    return JaggedTensor.from_lengths(values, torch.tensor(counts, device=DEVICE))


def size(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def backward(output: Tensor, inputs: Sequence[Tensor], grad: Tensor) -> Call:
    """A call that runs only the backward of `output`."""
    return lambda: torch.autograd.grad(output, inputs, grad, retain_graph=True)


def on_one_thread(bench: Bench) -> Bench:
    """`bench` without peers, and with its backward on the calling thread."""

    def ours() -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return bench.ours()

    return dataclasses.replace(bench, ours=ours, peers={})
