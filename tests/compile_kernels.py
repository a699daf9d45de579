"""Compile kernels without a GPU, within each chip's shared memory.

The interpreter accepts code that the compiler does not, and a compiler can fail on one tile size
alone. With no arguments, this compiles every op for one shape and every tile rule, for every chip.
"""

import argparse
import dataclasses
import itertools
import multiprocessing
import os
import types
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

import cases
from cases.attention import BIAS, attention_case
from cases.layer import WIDE_LAYER
from harness import Batch, leaves, run
from jagged import Kernel, ops
from jagged.ops._core import ahead, backend, checks
from jagged.ops._triton import launch
from jagged.ops._triton.attention import passes
from machine_code import disassemble, unsettled_descriptors

KIBIBYTES = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32")}
SIZES = (32, 50, 64, 128, 256)


def cached_with_bias(q, k, v, offsets, *cache, kernel):
    new, cached = (torch.zeros(len(x), dtype=torch.int64) for x in (q, cache[0]))
    bias = dict(
        time_bias=torch.zeros(129), timestamps=new, query_times=new, cache_timestamps=cached
    )
    out = ops.cached_attention(q, k, v, offsets, *cache, alpha=1.0, kernel=kernel, **bias)
    return sum((x[:0].sum() for x in (q, k, v, *cache[:2])), out)  # `run` wants gradients.


def as_in_a_package(*tensors, kernel):
    with mock.patch.object(passes._Problem, "suits_plan", lambda self: self.hopper):
        return RULES["softmax"].call(*tensors, kernel=kernel)


def as_a_large_batch(*tensors, kernel):
    with mock.patch("jagged.ops._layer.MANY_ITEMS", 0):
        return WIDE_LAYER.call(*tensors, kernel=kernel)


# The ops whose tiles depend on the chip, the size or the dtype
RULES = {
    "plain": attention_case("plain", heads=4),
    "bias": attention_case("bias", ("num_targets", *BIAS), heads=4),
    "softmax": attention_case("softmax", ("spans",), heads=4, softmax=True),
    "cached_bias": dataclasses.replace(cases.BY_NAME["cached_attention"], call=cached_with_bias),
    "softmax_loss": cases.BY_NAME["shared_negatives"],
    **{name: case for name, case in cases.BY_NAME.items() if name.startswith(("cached", "bmm"))},
}
OPS = {case.name: case for case in cases.ALL if Kernel.TRITON in case.kernels}
OPS["large_layer"] = dataclasses.replace(WIDE_LAYER, call=as_a_large_batch)
OPS["packaged"] = dataclasses.replace(RULES["softmax"], call=as_in_a_package)


def compile_instead_of_launching(capability):
    """Send CPU tensors down the Triton path, where a launch only compiles. Returns the results."""
    target = GPUTarget("cuda", capability, 32)
    driver = types.SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def compile_only(self, programs, args, constants):
        kernel = self.jit.warmup(*args, grid=(programs,), enable_fp_fusion=True, **constants)
        own = 4096 * (".shared .align 1024 .b32 levels" in kernel.asm["ptx"])
        assert kernel.metadata.shared + own <= 1024 * KIBIBYTES[capability], (
            kernel.name,
            constants,
        )
        if self.jit.is_gluon() and kernel.hash not in compiled:
            faulty = unsettled_descriptors(disassemble(kernel.asm["cubin"]))
            assert not faulty, f"ptxas miscompiled {kernel.name}'s products at {faulty}"
        compiled[kernel.hash] = kernel

    def compile_now(self, args, constants):  # A thread that compiles ahead would drop a failure.
        compile_only(self, 1, args, constants)
        return ahead.Job(False, lambda: None)

    launch.Launcher._interpret, launch.Launcher._job = compile_only, compile_now
    launch._properties = lambda device: (capability == 90, 132)
    backend.Backends._refusal = lambda *args: None
    # No kernel runs, so whatever one would have written is not there to check.
    checks.checks_contents = lambda tensor, asked=False: False
    return compiled


def compile_all(chip, jobs):
    """Compile each `(case name, size, dtype name)`; return the kernels' names and the failures."""
    compiled, failures = compile_instead_of_launching(chip), []
    for name, size, dtype in jobs:
        case = (OPS | RULES)[name]
        tensors = case.inputs(Batch([700, 3], (size,), DTYPES[dtype]))
        try:
            run(case, Kernel.TRITON, leaves(tensors), **case.sizes(*tensors))
        except Exception as error:
            failures.append(f"sm_{chip} {name} {size} {dtype}: {repr(error)[-600:]}")
    return {kernel.name for kernel in compiled.values()}, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, nargs="+", choices=KIBIBYTES, default=KIBIBYTES)
    parser.add_argument("--ops", nargs="*", choices=OPS, default=OPS, metavar="CASE")
    parser.add_argument("--rules", nargs="*", choices=RULES, default=RULES)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    args = parser.parse_args()
    jobs = [(name, 64, "bfloat16") for name in args.ops]
    jobs += itertools.product(args.rules, args.sizes, args.dtypes)
    if len(args.chips) == 1:
        results = [compile_all(*args.chips, jobs)]
    else:  # Attention remembers what it has compiled ahead, so each chip needs a new process.
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(args.processes, context, max_tasks_per_child=1) as pool:
            results = list(pool.map(compile_all, args.chips, itertools.repeat(jobs)))
    print(*sorted(set().union(*(names for names, _ in results))))
    if failures := [failure for _, failures in results for failure in failures]:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
