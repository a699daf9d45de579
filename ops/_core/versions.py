"""All that depends on the version of torch or Triton.

A few shortcuts lean on how a release works inside. They are taken on the releases that the tests
have run on, and a newer one gets the plain path: slower, but as right.
"""

import torch


def release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


TORCH = release(torch.__version__)
# An eager call may skip the dispatcher.
KNOWN_TORCH = TORCH <= (2, 16)
# Inductor fails on a slice that may be out of range, and on a grid of two axes with one empty.
INDUCTOR_NEEDS_SIZES = TORCH < (2, 13)

# The release of each back end that was made for a torch. torchrec shares FBGEMM's numbers.
MADE_FOR = {
    "triton": {
        (2, 11): "3.6",
        (2, 12): "3.7",
        (2, 13): "3.7",
        (2, 14): "3.8",
        (2, 15): "3.9",
        (2, 16): "3.9",
    },
    "fbgemm": {(2, 11): "1.6", (2, 12): "1.7", (2, 13): "1.8", (2, 14): "1.9"},
}


def known_triton(version: str) -> bool:
    """Whether launches may skip Triton's own, and kernels may count on its register layouts."""
    return (3, 6) <= release(version) <= (3, 9)


def interpreter_predates_numpy(version: str) -> bool:
    """Whether this Triton's interpreter needs a mend to run with NumPy 2.4."""
    return release(version) == (3, 6)


def gluon_copies(version: str) -> tuple[str, str]:
    """What Gluon calls a TMA load and a TMA store."""
    if release(version) < (3, 8):
        return "async_copy_global_to_shared", "async_copy_shared_to_global"
    return "async_load", "async_store"


def own_launchers(version: str) -> bool:
    """Whether Triton builds a C function to launch each kernel. Later ones have one for all."""
    return release(version) == (3, 6)
