"""Time the layer's first training step with an empty Triton cache, then one on other lengths."""

import os
import sys
import tempfile
import time

import torch

from .rows.layer import step

TARGET_SECONDS = 20


def seconds(workload: str) -> float:
    call = step(workload).ours
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        print(f"layer, first step: {seconds('skewed'):.1f} s (target {TARGET_SECONDS} s)")
        print(f"layer, first step on another batch size and lengths: {seconds('long'):.3f} s")


if __name__ == "__main__":
    main()
