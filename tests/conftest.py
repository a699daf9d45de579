import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from jagged._report import unusable_gpu
from slow import WIDE

pytest_plugins = ["absent", "slow"]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
# Shrinking takes minutes in the interpreter, so only the long profile does it.
settings.register_profile(
    "quick",
    max_examples=8 if WIDE else 5,
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],
    **COMMON,
)
settings.register_profile("long", max_examples=150, derandomize=True, **COMMON)
settings.load_profile("quick")

if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    importlib.import_module("quick_interpreter").speed_up()
elif importlib.util.find_spec("triton"):
    # Compiles are most of the suite's time on a GPU. The tests of this turn it on again.
    importlib.import_module("jagged.ops._core.ahead").ENABLED = False


def pytest_terminal_summary(terminalreporter):
    if problem := unusable_gpu():
        terminalreporter.write_sep("!", "NO TEST RAN ON THE GPU", red=True, bold=True)
        terminalreporter.write_line(problem, red=True, bold=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def poisoned(allocate):
    def allocate_and_fill(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and not tensor.is_meta:
            inexact = tensor.is_floating_point() or tensor.is_complex()
            tensor.detach().fill_(float("nan") if inexact else 77)
        return tensor

    return allocate_and_fill


@pytest.fixture(autouse=True)
def seeded_and_poisoned(request, monkeypatch):
    """Seed torch, and fill fresh allocations so that an unwritten element fails its test."""
    torch.manual_seed(0)
    if not request.node.get_closest_marker("compiles"):
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
