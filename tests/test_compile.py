"""A sample of `make test-compile`, which compiles every kernel for every chip without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import DEVICE

ROOT = Path(__file__).parent.parent
pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile for this GPU")


def compiled(options):
    done = subprocess.run(
        [sys.executable, ROOT / "tests/compile_kernels.py", *options.split()],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return set(done.stdout.split())


def test_every_kernel_compiles_for_hopper():
    sources = "".join(path.read_text() for path in (ROOT / "ops/_triton").rglob("*.py"))
    every = set(re.findall(r"^@.*Launcher.*\ndef (\w+)", sources, re.MULTILINE))
    assert compiled("--chips 90 --rules plain cached_bias --sizes 128 --dtypes bfloat16") == every


@pytest.mark.parametrize(
    ("chip", "rule", "size", "dtype"),
    [
        (80, "plain", 128, "bfloat16"),
        (86, "bias", 256, "float16"),
        (90, "plain", 128, "bfloat16"),
        (100, "softmax", 50, "bfloat16"),
        (120, "bias", 32, "float32"),
    ],
)
def test_attention_compiles(chip, rule, size, dtype):
    names = compiled(f"--chips {chip} --ops --rules {rule} --sizes {size} --dtypes {dtype}")
    backward = {"hopper_kernel"} if chip == 90 else {"query_kernel", "key_kernel"}
    assert {"forward_kernel", *backward} <= names


LOOP = """
/*00*/ UMOV UR4, URZ ;
/*10*/ UMOV UR5, 0x40 ;
/*20*/ UMOV UR6, 0x200 ;
/*30*/ UMOV UR7, 0x40 ;
.L_x_0:
/*40*/ @P0 BRA `(.L_x_1) ;
/*50*/ UIADD3 UR4, UR6, 0x2, URZ ;
/*60*/ HGMMA.64x64x16.F32 R24, gdesc[UR4], R24 ;
/*70*/ BRA `(.L_x_0) ;
.L_x_1:
/*80*/ {} ;
/*90*/ HGMMA.64x64x16.F32 R24, gdesc[UR4], R24 ;
/*a0*/ @P1 BRA `(.L_x_0) ;
/*b0*/ EXIT ;
"""


def test_a_descriptor_left_out_of_one_arm_of_a_branch_is_found():
    from machine_code import unsettled_descriptors

    assert unsettled_descriptors(LOOP.format("UIADD3 UR4, UR6, 0x2, URZ")) == []
    assert unsettled_descriptors(LOOP.format("NOP")) == ["90"]


HASHES = """
import importlib, pkgutil, sys
import triton.language as tl
from jagged.ops import _triton as package
from jagged.ops._triton.hashes import steady_hash
from jagged.ops._triton.launch import Launcher

names = [found.name for found in pkgutil.walk_packages(package.__path__, package.__name__ + ".")]
members = [x for name in names for x in vars(importlib.import_module(name)).values()]
kernels = [x.jit for x in members if type(x) is Launcher][:: int(sys.argv[1])]
print(sorted(map(steady_hash, kernels)))
for kernel in kernels:  # Triton would order two constants of one name by their modules' addresses.
    seen = {}
    for (name, _), (x, _) in kernel.used_global_vals.items():
        assert type(x) is not tl.constexpr or seen.setdefault(name, x.value) == x.value, name
"""


def test_a_kernels_hash_does_not_depend_on_what_ran_before():
    """Inductor's workers check it, and Triton's cache goes by it."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "0"}
    commands = ([sys.executable, "-c", HASHES, step] for step in ("1", "-1"))
    forwards, backwards = (subprocess.check_output(x, env=environment) for x in commands)
    assert forwards == backwards
