"""`jagged.package` and `torch.compile`, whose graphs launch the kernels without our operators."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops import triton_kernel_wrap
from torch.utils import _pytree as pytree

import jagged
import subjects
from harness import DEVICE, assert_matches
from jagged import JaggedTensor, Kernel, ops
from jagged._serving.package import flat_program
from jagged.modules import HSTULayer, HSTUStack
from jagged.ops._core import inline
from slow import WIDEST, wide
from subjects import RUN_ON, TRACED_ON, assert_same, each
from test_routes import INFERENCE

pytestmark = pytest.mark.compiles
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
ROOT = Path(__file__).parent.parent
QUICK = {
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
    "cpp.vec_isa_ok": False,  # Finding out compiles several programs.
}
LENGTHS = (*RUN_ON, [40, 0, 150])


class SizesFromData(torch.nn.Module):
    def forward(self, x, y):
        joined = x.tail(2).concat(y)
        return joined.softmax().sum(), (joined[..., 0] > 0).to_padded(padding_value=True)


MIXED = subjects.Subject("mixed", SizesFromData, lambda b: subjects.methods_inputs(b)[:2])


def tensors(args):
    return [leaf for leaf in pytree.tree_leaves(args) if torch.is_tensor(leaf)]


def assert_serves(subject, route, lengths=LENGTHS):
    module = subject.module()
    for rows in lengths:
        args = subject.args(rows)
        with torch.no_grad():
            assert_same(route(*tensors(args)), module(*args), rows)


@pytest.fixture
def launches_recorded(monkeypatch):
    """On a CPU, graphs record launches as on a GPU, and replay them in Triton's interpreter."""
    from jagged.ops._triton import traced

    class Recorded:
        def __init__(self, kernel):
            self.index = triton_kernel_wrap.kernel_side_table.add_kernel(kernel)

        def __getitem__(self, grid):
            constants = triton_kernel_wrap.kernel_side_table.add_constant_args({})
            record = triton_kernel_wrap.triton_kernel_wrapper_mutation
            return lambda num_warps=0, num_stages=0, **arguments: record(
                self.index, constants, [(*grid, 1, 1)], {}, arguments
            )

    if DEVICE == "cpu":
        monkeypatch.setattr(traced, "wrap_triton", Recorded)
        monkeypatch.setattr(inline, "on_gpu", lambda args: True)


def traced_with_kernels(subject):
    with jagged.use_kernel(Kernel.TRITON), warnings.catch_warnings():
        # Only this subject asks for what Triton lacks, a mean in float64.
        if subject.name != "methods":
            warnings.filterwarnings("error", ".* is packaged in its ATen form")
        return flat_program(subject.module(), subject.args(TRACED_ON))


@each([MIXED, *(INFERENCE if WIDEST else subjects.named("RankingModel") * (DEVICE == "cpu"))])
def test_traced_launches_serve_every_size(subject, launches_recorded, request):
    program = traced_with_kernels(subject)
    assert not [node for node in program.graph.nodes if str(node.target).startswith("jagged.")]
    request.getfixturevalue("deterministic")  # It fills new tensors, so an unwritten one shows.
    assert_serves(subject, program.module())


def attends(x, num_targets):
    q = x.values
    hstu = ops.hstu_attention(q, q, q, x.offsets, alpha=0.1, scale=0.1, num_targets=num_targets)
    return hstu, jagged.attention(x, x, x, causal=True).values


@wide
def test_a_package_plans_its_attention(launches_recorded, tmp_path):
    """On Hopper it does, for 16-bit heads of 64 or more. A bad candidate still harms no other."""
    from jagged.ops._triton.attention import passes

    def request(lengths):
        values = torch.randn(sum(lengths), 1, 64, device=DEVICE).half()
        targets = torch.tensor(lengths, dtype=torch.int64, device=DEVICE) // 2
        return JaggedTensor.from_lengths(values, lengths), targets

    spy = mock.patch.object(passes.planned_kernel, "launch", wraps=passes.planned_kernel.launch)
    with jagged.use_kernel(Kernel.TRITON), spy as planned:
        if DEVICE == "cuda":
            path = jagged.package(
                attends, request([3, 1]), tmp_path / "a.pt2", inductor_configs=QUICK
            )
            route = torch._inductor.aoti_load_package(path)
        else:
            route = flat_program(attends, request([3, 1])).module()
    assert planned.called == passes.chip_of(torch.empty(0, device=DEVICE))[0]
    for lengths in ([], [0, 0], [1], [70, 0, 5]):
        x, targets = request(lengths)
        x.values[68:69] = float("nan")
        with jagged.use_kernel(Kernel.PYTORCH):
            expected = attends(x.double(), targets)
        for found, wanted in zip(route(x.values, x.offsets, targets), expected, strict=True):
            assert torch.equal(found.isnan(), wanted.isnan())
            assert_matches(found, wanted, torch.float16)


def test_a_package_keeps_autocast_and_takes_contiguous_tensors(launches_recorded):
    def model(x, dense):
        with torch.autocast(DEVICE, torch.float16):
            return x.bmm(dense).values

    x = JaggedTensor.from_lengths(torch.randn(4, 5, device=DEVICE).T, [2, 3])
    dense = torch.randn(2, 4, 3, device=DEVICE)
    with jagged.use_kernel(Kernel.TRITON):
        program = flat_program(model, (x, dense)).module()
        assert_same(program(x.values.contiguous(), x.offsets, dense), model(x, dense))


def test_a_launch_that_compares_sizes_is_not_traced(launches_recorded, monkeypatch):
    from jagged.ops._triton import reduce

    launch = reduce.reduce_rows

    def unless_long(out, values, *rest):
        return launch(out, values, *rest) if values.shape[0] < 5 else out.zero_()

    monkeypatch.setattr(reduce, "reduce_rows", unless_long)
    short, long = (JaggedTensor.from_lengths(torch.ones(n, device=DEVICE), [n]) for n in (3, 9))
    with jagged.use_kernel(Kernel.TRITON), pytest.warns(match="reduce_rows is packaged in its AT"):
        program = flat_program(JaggedTensor.sum, (short,))
    assert program.module()(long.values, long.offsets).tolist() == [9]


def test_compile_traces_through_inference_but_not_checks(launches_recorded, monkeypatch):
    def kept(graph, inputs):
        names = {str(node.target) for node in graph.graph.nodes}
        operators.append({name.split(".")[1] for name in names if name.startswith("jagged.")})
        return make_boxed_func(graph)

    def model(values, lengths):
        return JaggedTensor.from_lengths(values, lengths).sum()

    if DEVICE == "cpu":  # torch cannot read an interpreted kernel.
        monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", lambda *args: ["arg0"])
    values, lengths = torch.ones(3, device=DEVICE), torch.tensor([2, 1], device=DEVICE)
    operators, backend = [], aot_autograd(fw_compiler=kept)
    for training, checked in ((False, "0"), (False, "1"), (True, "0")):
        torch.compiler.reset()
        monkeypatch.setenv("JAGGED_CHECK", checked)
        with jagged.use_kernel(Kernel.TRITON), torch.set_grad_enabled(training):
            assert torch.compile(model, backend=backend)(values, lengths).tolist() == [2, 1]
    whole = {"offsets_from_lengths", "reduce_rows"}
    assert operators == [{"offsets_from_lengths"}, whole, whole]


def test_compiled_inference_still_refuses_sizes_that_disagree(launches_recorded, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", lambda *args: ["arg1"])
    torch.compiler.reset()
    compiled = torch.compile(lambda x, dense: x.bmm(dense), dynamic=True, backend="aot_eager")
    x = JaggedTensor.from_lengths(torch.ones(3, 2, device=DEVICE), [2, 1])
    dense = x.values.new_ones(2, 2, 4)
    for tensor, axis in ((x.values, 1), (dense, 2)):
        torch._dynamo.mark_static(tensor, axis)
    with jagged.use_kernel(Kernel.TRITON), jagged.dynamic_sizes(), torch.no_grad():
        assert compiled(x, dense).values.tolist() == [[2] * 4] * 3
        with pytest.raises((ValueError, RuntimeError), match="dense must have shape"):
            compiled(x, dense[:1].clone())


WRITES = """
import torch, compile_kernels
from jagged.ops._triton import copy, traced
from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors, kernel_side_table
compile_kernels.compile_instead_of_launching(90)

def show(self, programs, args, constants):
    entry = traced._Entry(self, args, constants)
    kernel, fake = entry.kernel(), torch._subclasses.FakeTensorMode().from_tensor
    kernel.warmup(**entry.arguments, grid=(1,))
    arguments = {name: fake(x) for name, x in entry.arguments.items()}
    indices = kernel_side_table.add_kernel(kernel), kernel_side_table.add_constant_args({})
    print(*get_mutated_tensors(*indices, arguments, {}))

type(copy._join_kernel).launch = show
(x, left, right), (offsets, *sides) = torch.ones(3, 2, 4), torch.tensor([[0, 2]] * 3)
copy.concat(x, offsets, left, right, *sides, 0)
copy.split(x, 1, left, right, *sides, 0)
copy.split(x, 1, left, left, *sides, 0)
"""


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile for this GPU")
def test_torch_is_told_just_what_a_kernel_writes():
    """That is the whole and its offsets in a concat, and the two sides in a split, each once."""
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    del environment["TRITON_INTERPRET"]
    output = subprocess.check_output([sys.executable, "-c", WRITES], env=environment, text=True)
    assert output.splitlines() == ["arg0 arg5", "arg1 arg2", "arg1"]


WITHOUT_JAGGED = """
import sys, torch
model = torch._inductor.aoti_load_package("model.pt2")
request = torch.arange(4.0), torch.tensor([0, 3, 3, 4])
values, offsets = model(*(x.to(sys.argv[1]) for x in request))
assert "jagged" not in sys.modules
print(values.tolist(), offsets.tolist())
"""


@needs_compiler
def test_a_package_is_flat_and_loads_without_jagged(tmp_path):
    example = JaggedTensor.from_lengths(torch.ones(5, device=DEVICE), [2, 3])
    path = tmp_path / "model.pt2"
    written = jagged.package(JaggedTensor.tail, (example, 2), path, inductor_configs=QUICK)
    assert list(tmp_path.iterdir()) == [Path(written)] == [path]
    command = [sys.executable, "-c", WITHOUT_JAGGED, DEVICE]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output == "[1.0, 2.0, 3.0] [0, 2, 2, 3]\n"


def test_a_failure_leaves_an_earlier_package_whole(tmp_path, monkeypatch):
    def interrupted(program, package_path, **options):
        Path(package_path).write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", interrupted)
    example, path = (JaggedTensor.from_lengths(torch.ones(5), [2, 3]),), tmp_path / "model.pt2"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        jagged.package(JaggedTensor.sum, example, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(ValueError, match=r"path must end in \.pt2"):
        jagged.package(JaggedTensor.sum, example, tmp_path / "model.so")
    with pytest.raises(FileNotFoundError, match="a folder that exists"):
        jagged.package(JaggedTensor.sum, example, tmp_path / "absent/model.pt2")


def packaged(subject, folder):
    args = subject.args(TRACED_ON)
    return jagged.package(subject.module(), args, folder / "model.pt2", inductor_configs=QUICK)


@wide
@needs_compiler
@each([MIXED, *INFERENCE * WIDEST])  # Each package takes a minute to build.
def test_package(subject, tmp_path):
    assert_serves(subject, torch._inductor.aoti_load_package(packaged(subject, tmp_path)))


@wide
@needs_compiler
def test_the_cpp_example_scores_a_request(tmp_path):
    home, program = Path(torch.__file__).parent, tmp_path / "score"
    build = ["g++", "-std=c++20", ROOT / "examples/score.cpp", "-o", program, f"-I{home}/include"]
    build += [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib,--no-as-needed", "-ltorch", "-ltorch_cpu"]
    subject = subjects.BY_NAME["RankingModel"]
    with subprocess.Popen([*build, "-lc10"]) as compiler:
        path = packaged(subject, tmp_path)
    assert compiler.returncode == 0
    args = subject.args([5, 0, 9])
    request = "".join(
        " ".join(map(str, [*x.shape, ":", *x.flatten().tolist(), "\n"])) for x in tensors(args)
    )
    command = [program, path, *["--profile"] * (DEVICE == "cuda")]
    values, offsets, *profile = subprocess.check_output(command, input=request, text=True).split(
        "\n"
    )
    expected = subject.module()(*args).to("cpu")
    found = torch.tensor([*map(float, values.split())]).view_as(expected.values)
    assert_same((found, torch.tensor([*map(int, offsets.split())])), expected)
    if DEVICE == "cuda":
        assert any(line.startswith("kernel jagged_join_kernel") for line in profile)
        assert any(line.startswith("kernel jagged_forward_kernel") for line in profile)


def operators_and_kernels(call):
    with torch.profiler.profile() as profile:
        call()
        torch.cuda.synchronize()
    names = {event.name for event in profile.events()}
    return [{name for name in names if name.startswith(start)} for start in ("jagged::", "jagged_")]


@pytest.mark.gpu
def test_compiled_inference_launches_the_kernels_itself():
    torch.compiler.reset()
    stack = HSTUStack(HSTULayer(64, 2, 32, 32) for _ in range(2)).cuda().half().eval()
    compiled = torch.compile(stack, fullgraph=True, dynamic=True)

    def rows(lengths):
        return JaggedTensor.from_lengths(torch.randn(sum(lengths), 64).cuda().half(), lengths)

    with jagged.dynamic_sizes(), torch.no_grad():
        x = rows(TRACED_ON)
        compiled(x)
        operators, launched = operators_and_kernels(lambda: compiled(x))
        assert launched
        assert not operators
        with torch.compiler.set_stance("fail_on_recompile"):
            for x in map(rows, LENGTHS):
                jagged.testing.assert_close(compiled(x), stack(x), atol=1e-2, rtol=1e-2)
