"""Compiling several kernels at once. Most of Triton's compiler lets go of the interpreter."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from .launch import Launcher

_THREADS = 8


@contextlib.contextmanager
def compiling_together() -> Iterator[Callable[..., object]]:
    """Yield a stand-in for `Launcher.launch` that only compiles, on another thread.

    A failure is dropped here, as the real launch will meet it again.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        yield lambda kernel, programs, *call: pool.submit(Launcher.compile, kernel, *call)
