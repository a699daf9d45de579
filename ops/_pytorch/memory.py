"""Huge pages for a CPU's large results, whose time is otherwise mostly that of page faults."""

import ctypes
import functools
import mmap
from collections.abc import Callable

from torch import Tensor

from .._core.checks import on_host

_LARGE = 2**22  # Bytes, from which NumPy asks for them too


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    call = ctypes.CDLL(None).madvise
    call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return call


def about_to_fill(out: Tensor) -> Tensor:
    """The new tensor `out`, after asking Linux for huge pages under it. Linux may refuse."""
    if (
        hasattr(mmap, "MADV_HUGEPAGE")
        and on_host(out)
        and out.nbytes >= _LARGE
        and out.is_contiguous()
    ):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        whole_pages = (out.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(out.data_ptr() + skipped, whole_pages, mmap.MADV_HUGEPAGE)
    return out
