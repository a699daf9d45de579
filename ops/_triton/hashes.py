"""The hash by which Triton's cache, and a traced graph, know a kernel."""

import re
from typing import Any

import triton


def steady_hash(kernel: Any, callers: tuple[Any, ...] = ()) -> str:
    """Hash `kernel` after all that it calls, so that every process gets the same answer.

    Before 3.8, Triton counts a helper's constants only if that helper was hashed earlier. The hash
    would then depend on the order in which kernels first ran.
    """
    if getattr(kernel, "hash", None) is None:
        callers = (*callers, kernel.fn)
        for helper in map(kernel.fn.__globals__.get, re.findall(r"\w+", kernel.src)):
            if isinstance(helper, triton.JITFunction) and helper.fn not in callers:
                steady_hash(helper, callers)
    return kernel.cache_key
