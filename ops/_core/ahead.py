"""Compiling kernels before they are needed, side by side.

Where a batch's shape picks among kernels, the first call of each kind goes through all the choices
with launches that only compile. So new lengths never cause a compile.
"""

import contextlib
import gc
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .backend import interpreting

ENABLED = not interpreting()
_THREADS = 20  # One for each of a layer's kernels. Most of the compiler lets go of the interpreter.
_TURN_SECONDS = 0.0005
_MOST_KINDS = 1024
_met: set[Hashable] = set()


class Job(NamedTuple):
    slow: bool
    compile: Callable[[], object]


class _Thread(threading.local):
    jobs: dict[Hashable, Job] | None = None  # While there is one, a launch only adds to it.


thread = _Thread()


def is_new(kind: Hashable) -> bool:
    """Whether calls of this kind have yet to be compiled for."""
    return kind not in _met and ENABLED and len(_met) < _MOST_KINDS


@contextlib.contextmanager
def _short_waits() -> Iterator[None]:
    """Shorten a thread's waits for the interpreter: for its turn, and for garbage collections.

    A block puts back only what it changed, as another thread's may overlap it.
    """
    was_on, turn = gc.isenabled(), sys.getswitchinterval()
    gc.disable()
    sys.setswitchinterval(min(turn, _TURN_SECONDS))
    try:
        yield
    finally:
        if turn > _TURN_SECONDS:
            sys.setswitchinterval(turn)
        if was_on:
            gc.enable()


@contextlib.contextmanager
def compiling_together(kind: Hashable) -> Iterator[None]:
    """Run no kernel inside, and at the end of the outermost such block compile them all.

    A failure to compile is dropped here, as the real launch will meet it again.
    """
    if thread.jobs is not None:
        yield
    else:
        jobs = thread.jobs = {}
        try:
            yield
        finally:
            thread.jobs = None
        # Triton changes the warning filters as it compiles, and threads may not put them back.
        with warnings.catch_warnings(), _short_waits(), ThreadPoolExecutor(_THREADS) as pool:
            # The longest go first: the slow ones, and a backward's before its forward's.
            for job in sorted(jobs.values(), key=lambda job: job.slow)[::-1]:
                pool.submit(job.compile)
    _met.add(kind)
