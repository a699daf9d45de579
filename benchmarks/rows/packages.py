"""Five production layers as a package and under `torch.compile`, beside eager calls.

Times are by the wall clock.
"""

import functools
import tempfile
from typing import Any

import numpy as np
import torch

import jagged
from jagged.modules import HSTULayer, HSTUStack

from ..workloads import DEVICE, DTYPE, Bench, Row, rows

WIDTH = 512
# These shorten one build for a GPU, and change none of its kernels.
_QUICK = {"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": False}
EAGER = "torch eager, our layers"


@functools.cache
def layers() -> HSTUStack:
    return HSTUStack(HSTULayer(WIDTH, 4, 128, 128) for _ in range(5)).to(DEVICE, DTYPE).eval()


def request(users: int, items: int, candidates: int) -> tuple[jagged.JaggedTensor, torch.Tensor]:
    return rows(np.full(users, items), WIDTH), torch.full((users,), candidates, device=DEVICE)


@functools.cache
def packaged() -> Any:
    example = request(3, 100, 10)
    with tempfile.TemporaryDirectory() as folder:
        path = jagged.package(layers(), example, f"{folder}/layers.pt2", inductor_configs=_QUICK)
        model = torch._inductor.aoti_load_package(path)
    return lambda x, num_targets: model(x.values, x.offsets, num_targets)[0]


@functools.cache
def compiled(**options: Any) -> Any:
    model = torch.compile(layers(), fullgraph=True, dynamic=True, options=options)
    with jagged.dynamic_sizes(), torch.no_grad():
        model(*request(3, 100, 10))
    return lambda *args: model(*args).values


def serving(route: Any, *shape: int) -> Bench:
    args, model = request(*shape), route()
    eager = torch.no_grad()(lambda: layers()(*args).values)
    ours = torch.no_grad()(lambda: model(*args))
    return Bench(ours, eager, moved=0, peers={EAGER: lambda: eager})


def _row(name: str, share: float, *arguments: Any, memory: float | None = None) -> Row:
    build = functools.partial(serving, *arguments)
    return Row(name, build, share, wall=True, memory=memory, times_of=EAGER)


ROWS = [
    _row("package one user", 1 / 3, packaged, 1, 256, 16),
    _row("package 32 users", 1.15, packaged, 32, 3072, 2048, memory=1024),
    _row("compiled one user", 1 / 2, compiled, 1, 256, 16),
    _row(
        "compiled to C++ one user", 1 / 2, functools.partial(compiled, cpp_wrapper=True), 1, 256, 16
    ),
]
