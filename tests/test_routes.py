"""Every op and module on every route to production, run on shapes that it was not traced on."""

import io
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import jagged
import subjects
from harness import DEVICE
from jagged import modules
from subjects import RUN_ON, TRACED_ON, assert_same, each

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.filterwarnings("ignore:The TorchScript type system"),
    pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning"),
]


def assert_serves(subject, *routes, flat=False):
    module = subject.module()
    for lengths in RUN_ON:
        args = subject.args(lengths)
        expected = module(*args)
        for route in routes:
            assert_same(route(*(pytree.tree_leaves(args) if flat else args)), expected, lengths)


def assert_trains_without_recompiling(subject, backend):
    def step(function, lengths):
        args = subject.args(lengths, grad=subject.trains)
        results = function(*args)
        outputs = [y for y in pytree.tree_leaves(results) if y.requires_grad]
        if not subject.trains:
            return results
        inputs = [x for x in (*pytree.tree_leaves(args), *module.parameters()) if x.requires_grad]
        loss = sum(y.sin().sum() for y in outputs)
        return results, torch.autograd.grad(loss, inputs, materialize_grads=True)

    torch.compiler.reset()
    module = subject.module()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    with jagged.dynamic_sizes(), torch.set_grad_enabled(subject.trains):
        step(compiled, TRACED_ON)
        with torch.compiler.set_stance("fail_on_recompile"):
            for lengths in RUN_ON:
                assert_same(step(compiled, lengths), step(module, lengths), lengths)


def test_every_module_is_a_subject():
    assert set(modules.__all__) <= set(subjects.BY_NAME)


@each(subjects.MODULES)
def test_stock_fx(subject):
    graph = torch.fx.symbolic_trace(subject.module())
    assert_serves(subject, graph, pickle.loads(pickle.dumps(graph)))


@each(subjects.ALL)
def test_torchrecs_tracer(subject):
    tracer = pytest.importorskip("torchrec.fx", exc_type=ImportError)
    assert_serves(subject, tracer.symbolic_trace(subject.module()))


@each(subjects.ALL)
def test_a_flat_graph_traced_on_a_cpu_pickles_and_scripts(subject):
    graph = jagged.trace(subject.module("cpu"), subject.args(TRACED_ON))
    loaded = pickle.loads(pickle.dumps(graph)).to(DEVICE)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(graph), file)
    file.seek(0)
    assert_serves(subject, loaded, torch.jit.load(file, DEVICE), flat=True)


@each(subjects.ALL)
def test_compile(subject):
    assert_trains_without_recompiling(subject, "aot_eager")


@each(subjects.ALL)
def test_export_saved_and_loaded(subject):
    file = io.BytesIO()
    torch.export.save(jagged.export(subject.module(), subject.args(TRACED_ON)), file)
    file.seek(0)
    assert_serves(subject, torch.export.load(file).module())


@each([subject for subject in subjects.ALL if subject.name != "sampled_softmax"])
def test_export_aten_only(subject):
    program = jagged.export(subject.module(), subject.args(TRACED_ON), aten_only=True)
    assert not [node for node in program.graph.nodes if str(node.target).startswith("jagged.")]
    assert_serves(subject, program.module())
