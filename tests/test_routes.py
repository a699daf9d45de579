"""Every op and module on every route to production, run on shapes that it was not traced on."""

import io
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

import jagged
import subjects
from absent import scripted
from harness import DEVICE
from jagged import modules
from jagged.ops._aten import AtenOnly
from slow import WIDE, wide
from subjects import RUN_ON, TRACED_ON, assert_same, each

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.filterwarnings("ignore:The TorchScript type system"),
    pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning"),
]

# Compilers are slow, so on a CPU they get fewer subjects unless this variable is set.
WITHIN_OTHERS = (
    "layer",
    "norms",
    "Truncate",
    "TimePositionEncoder",
    "HSTULayer",
    "HSTUStack",
    "matmul",
    "sinkhorn",
)
INFERENCE = [subject for subject in subjects.ALL if subject.name != "sampled_softmax"]


def exported(subject, **options):
    return jagged.export(subject.module(), subject.args(TRACED_ON), **options)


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


def test_floats_stay_constants_until_they_change():
    """As inputs of the graph, they would cost each call more than a small layer's kernels do."""

    def counted(graph, inputs):
        doubles.append(sum(getattr(x, "dtype", None) == torch.float64 for x in inputs))
        return graph

    torch.compiler.reset()
    doubles, x = [], jagged.JaggedTensor.from_lengths(torch.ones(3), [2, 1])
    compiled = torch.compile(lambda x, gain: x.sum() * gain, dynamic=True, backend=counted)
    with jagged.dynamic_sizes():
        for gain in (0.5, 1.5, 2.5):
            assert compiled(x, gain).tolist() == [2 * gain, gain]
    assert doubles == [0, 1]


def test_every_module_is_a_subject():
    never_traced = {"KVStore", "Objective", "stochastic_length"}
    assert set(modules.__all__) - never_traced <= set(subjects.BY_NAME)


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
    assert_serves(subject, loaded, *scripted(graph, DEVICE), flat=True)


@each([subject for subject in subjects.ALL if WIDE or subject.name not in WITHIN_OTHERS])
def test_compile(subject):
    assert_trains_without_recompiling(subject, "aot_eager")


@wide
@each(subjects.named("methods", "HSTUStack", "MixtureOfExperts"))
def test_inductor(subject):
    assert_trains_without_recompiling(subject, "inductor")


@each(subjects.ALL)
def test_export_saved_and_loaded(subject):
    file = io.BytesIO()
    torch.export.save(exported(subject), file)
    file.seek(0)
    assert_serves(subject, torch.export.load(file).module())


@each(INFERENCE)
def test_aten_forms(subject):
    module = subject.module()
    for lengths in (*RUN_ON, [40, 0, 70]):
        args = subject.args(lengths)
        with AtenOnly():
            actual = module(*args)
        assert_same(actual, module(*args), lengths)


def test_an_exported_padding_value_too_large_for_the_dtype_rounds_to_infinity():
    jt = jagged.JaggedTensor.from_lengths(torch.zeros(3, 2, dtype=torch.float16), [1, 2])
    program = jagged.export(lambda x: x.to_padded(2, -1e9), (jt,), aten_only=True)
    assert program.module()(jt)[0].tolist() == [[0, 0], [-float("inf")] * 2]


@pytest.mark.parametrize("count", [9, 3000, 2**15 + 1])
def test_exported_sorts_take_any_number_of_ids(count):
    def sorts(values, ids):
        routed = jagged.route(values, ids[:, None], 3)[0]
        return jagged.JaggedTensor.group_by(values, ids, 3).values, routed.values

    program = jagged.export(sorts, (torch.arange(5.0), torch.arange(5) % 3), aten_only=True)
    expected = sorted(range(count), key=lambda n: n % 3)
    for result in program.module()(torch.arange(float(count)), torch.arange(count) % 3):
        assert result.tolist() == expected


def test_aten_sums_stay_complex():
    jt = jagged.JaggedTensor.from_lengths(torch.tensor([1.5 + 2j, 2, 3j]), [2, 0, 1])
    with AtenOnly():
        assert jt.sum().tolist() == [3.5 + 2j, 0, 3j]


@each(INFERENCE if WIDE else subjects.named("HSTULayer"))
def test_export_aten_only(subject):
    program = exported(subject, aten_only=True)
    assert not [node for node in program.graph.nodes if str(node.target).startswith("jagged.")]
    assert_serves(subject, program.module())


@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
@pytest.mark.parametrize(
    ("name", "aten_only"),
    [
        ("L2Layer", False),
        pytest.param("RankingModel", False, marks=wide),
        pytest.param("RankingModel", True, marks=wide),
    ],
)
def test_aot_inductor(name, aten_only, tmp_path):
    subject = subjects.BY_NAME[name]
    path = torch._inductor.aoti_compile_and_package(
        exported(subject, aten_only=aten_only),
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs={"aot_inductor.compile_wrapper_opt_level": "O0", "triton.max_tiles": 1},
    )
    assert_serves(subject, torch._inductor.aoti_load_package(path))


FRESH_PROCESS = """
import glob, sys, torch
args, expected = torch.load("data.pt")
assert "jagged" not in sys.modules
pickled = torch.load("graph.pt", weights_only=False)  # This imports jagged.
for graph in (pickled, *(torch.jit.load(file) for file in glob.glob("script.pt"))):
    torch.testing.assert_close(graph(*args), expected)
import jagged
jts = [jagged.JaggedTensor(*args[i : i + 2]) for i in (1, 3, 5)]
program = torch.export.load("program.pt2").module()
torch.testing.assert_close(program(args[0], *jts).values, expected[0])
"""


def test_saved_graphs_load_in_a_fresh_process(tmp_path):
    subject = subjects.BY_NAME["RankingModel"]
    model, args = subject.module(), subject.args([2, 0, 5])
    graph = jagged.trace(model)
    torch.save(graph, tmp_path / "graph.pt")
    for script in scripted(graph):
        script.save(tmp_path / "script.pt")
    torch.export.save(exported(subject), tmp_path / "program.pt2")
    torch.save([pytree.tree_leaves(x) for x in (args, model(*args))], tmp_path / "data.pt")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], cwd=tmp_path, env=environment, check=True)


@pytest.mark.gpu
def test_a_graph_traced_on_a_cpu_runs_triton(monkeypatch):
    from jagged.ops._triton import attention

    calls, forward = [], attention.forward
    monkeypatch.setattr(attention, "forward", lambda *args: calls.append(forward(*args)))
    subject = subjects.BY_NAME["HSTULayer"]
    jagged.trace(subject.module("cpu")).cuda()(*pytree.tree_leaves(subject.args([7])))
    assert len(calls) == 1
