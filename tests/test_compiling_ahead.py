"""Compiling kernels together at the first call, as a layer's training step does."""

import gc
import sys

import pytest
import torch

from harness import DEVICE
from jagged import Kernel, use_kernel
from jagged.modules import HSTULayer
from jagged.ops._core import ahead
from layers import FORMS, batch, make_layer, step, times_of


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_no_size_of_batch_compiles_after_the_first_call(form, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(ahead, "ENABLED", True)
    layer = HSTULayer(256, 2, 64, 64, form=form, dropout=0.2).to(DEVICE, torch.bfloat16)
    compiled = []
    for lengths in ([5, 9], [3] * 1000 + [100], [500] * 1100):
        x = batch(lengths, torch.bfloat16, 256)
        step(layer, x, None, *times_of(x))
        hook = lambda **event: compiled.append(event["repr"])  # noqa: E731
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
    assert not compiled


@pytest.mark.gpu
def test_kernels_compiled_together_are_translated_one_at_a_time(monkeypatch, tmp_path):
    if not pytest.importorskip("jagged.ops._triton.launch").KNOWN_TRITON:
        pytest.skip("an unknown Triton is left as it is")
    source = pytest.importorskip("triton.compiler").ASTSource
    translate, busy, counts = source.make_ir, [], []

    def watched(*args):
        busy.append(args)
        module = translate(*args)
        counts.append(len(busy))
        busy.pop()
        return module

    monkeypatch.setattr(source, "make_ir", watched)
    monkeypatch.setattr(ahead, "ENABLED", True)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    layer = HSTULayer(112, 7, 16, 16).to(DEVICE, torch.bfloat16)  # No other test has 7 heads.
    step(layer, batch([5, 9], torch.bfloat16, 112))
    assert len(counts) > 3 and max(counts) == 1


def test_a_schedule_of_dropout_rates_compiles_ahead_once(monkeypatch):
    pytest.importorskip("triton")
    asked = []

    def job(kernel, args, constants):
        asked.append(kernel)
        return ahead.Job(False, lambda: None)

    monkeypatch.setattr("jagged.ops._triton.launch.Launcher._job", job)
    monkeypatch.setattr(ahead, "ENABLED", True)
    monkeypatch.setattr(ahead, "_met", set())
    counts = []
    for rate in (0.1, 0.2):
        with use_kernel(Kernel.TRITON):
            step(make_layer(dropout=rate).train(), batch([2, 3]))
        counts.append(len(asked))
    assert counts[1] == counts[0] > 0


@pytest.mark.parametrize("collecting", [True, False])
def test_the_interpreter_is_tuned_for_the_threads_and_then_put_back(
    collecting, monkeypatch, request
):
    def settings():
        return gc.isenabled(), sys.getswitchinterval()

    monkeypatch.setattr(ahead, "_met", set())
    request.addfinalizer(gc.enable)
    (gc.enable if collecting else gc.disable)()
    before, seen = settings(), []
    with ahead.compiling_together("kind"):
        ahead.thread.jobs["kernel"] = ahead.Job(False, lambda: seen.append(settings()))
    assert seen == [(False, pytest.approx(0.0005))] and settings() == before


def test_compiles_that_overlap_leave_the_interpreter_as_it_was():
    before = gc.isenabled(), sys.getswitchinterval()
    first, second = ahead._short_waits(), ahead._short_waits()
    for block in (first, second):
        block.__enter__()
    for block in (first, second):
        block.__exit__(None, None, None)
    assert (gc.isenabled(), sys.getswitchinterval()) == before
