"""Compiling several kernels at once. Most of Triton's compiler lets go of the interpreter."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .launch import Launcher

_THREADS = 8


def _compile(kernel: Launcher, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    with torch.cuda.device(args[0].get_device()):
        kernel.jit.warmup(*args, grid=(1,), enable_fp_fusion=True, **constants)


@contextlib.contextmanager
def compiling_together() -> Iterator[Callable[..., None]]:
    """Yield a stand-in for `kernel(programs, ...)` that only compiles, on another thread.

    A failure is dropped here, as the real launch will meet it again.
    """
    with ThreadPoolExecutor(_THREADS) as pool:

        def submit(kernel: Launcher, programs: int, *given: Any, **constants: Any) -> None:
            args = given if kernel._flatten is None else kernel._flatten(given)
            pool.submit(_compile, kernel, args, constants)

        yield submit
