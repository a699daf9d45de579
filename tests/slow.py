"""Leaves out the slowest tests where there is no GPU, unless `JAGGED_WIDE_TESTS=1`.

Each has a quicker neighbour that takes the same path, so that two cores finish in minutes.
PYTEST_DONT_REWRITE, as conftest.py imports it first.
"""

import os
import re

import pytest
import torch

WIDEST = os.environ.get("JAGGED_WIDE_TESTS") == "1"  # For what is too slow on a GPU as well
WIDE = WIDEST or torch.cuda.is_available()
widest = pytest.mark.skipif(not WIDEST, reason="needs JAGGED_WIDE_TESTS=1")
wide = pytest.mark.skipif(not WIDE, reason="needs a GPU or JAGGED_WIDE_TESTS=1")

SLOW = (
    r"test_every_kernel_compiles_for_hopper",
    r"test_attention_compiles\[(80|86|120)-",
    r"test_routes.py::test_aot_inductor",
    r"test_routes.py::test_compile\[(?!attention|cached|NextItemModel)",
    r"test_tensor_routes.py::test_compile\[expressions",
    r"test_torch_is_told_just_what_a_kernel_writes",
    r"test_two_processes_under_torchrun_train_as_one_does",
    r"test_pages_export_as_torchs_own_operators",
    r"test_masks_in_any_combination\[False-triton",
    r"test_time_buckets_are_exact_\w+\[(?!1700000001-).*dtype0",
    r"test_unchecked_bad_metadata_stays_in_bounds\[(hstu_attention_everything|hstu_layer|order)",
    r"test_(unchecked_bad\w+|odd_sizes)\[(statistics|extremes|picks|moves)-triton",
    r"test_oracles.py::(?!test_random).*\[(hstu_attention_everything|hstu_layer_paper)-triton",
    r"test_same_bits_in_deterministic_mode\[.*-triton",
    r"test_a_long_history_beside_short_ones\[.*softmax",
    r"test_cache.py::test_compiles_whole",
    r"test_sasrec_learns",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in SLOW):
            item.add_marker(wide)
