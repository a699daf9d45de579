"""The everyday expressions on every route to production, on shapes that they were not traced on."""

import io
import operator
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import expressions
import jagged
from absent import scripted
from expressions import parse
from harness import DEVICE
from jagged import GraphRunner, JaggedTensor
from slow import WIDEST, widest
from subjects import RUN_ON, TRACED_ON, Subject, assert_same, each
from test_routes import assert_serves, assert_trains_without_recompiling, exported
from test_runner import graphs  # noqa: F401

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit|degrees of freedom)"),
]

EVERY = [*expressions.ALL, *expressions.JAGGED_ONLY]
# One for each rule and each way to index, and all that Dynamo needs help with.
SAMPLE = parse("""
~m; 0 < s; ids << t; x @ net.matrix; r * x; torch.cat((h, h), dim=2); torch.rand_like(x) < 1
net.mlp(net.table(ids)); net.matrix[ids % 4]; net.loss(s, m.float()); torch.max(x, -1).values
torch.sum(s, -1); x.masked_fill(m[..., None], 0); x[m] + y[m]; ids[1:]; ids[t > 2, ::-1]
""")


def subject_of(texts):
    return Subject("expressions", lambda: expressions.Net(texts), expressions.inputs)


RECOMMEND = Subject("recommend", expressions.Recommend, expressions.request)
ALL = [subject_of(EVERY), RECOMMEND]
# Compilers are slow, and the type's code is the same on every device.
COMPILED = [subject_of(EVERY if WIDEST else SAMPLE), RECOMMEND]


@each(ALL if DEVICE == "cpu" else COMPILED)
def test_fx(subject):
    stock = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(subject.module())))
    assert_serves(subject, stock)
    graph = jagged.trace(subject.module(), subject.args(TRACED_ON))
    assert_serves(subject, pickle.loads(pickle.dumps(graph)), *scripted(graph, DEVICE), flat=True)


@each(COMPILED)
def test_torchrecs_tracer(subject):
    tracer = pytest.importorskip("torchrec.fx", exc_type=ImportError)
    assert_serves(subject, tracer.symbolic_trace(subject.module()))


@each(COMPILED)
def test_compile(subject):
    assert_trains_without_recompiling(subject, "aot_eager")


@widest
def test_inductor():
    assert_trains_without_recompiling(RECOMMEND, "inductor")


@each(COMPILED)
@pytest.mark.parametrize("aten_only", [False, pytest.param(True, marks=widest)])
def test_export(subject, aten_only):
    file = io.BytesIO()
    torch.export.save(exported(subject, aten_only=aten_only), file)
    file.seek(0)
    assert_serves(subject, torch.export.load(file).module())


def test_dynamo_is_extended_when_it_loads_after_jagged():
    script = (
        "import sys, torch, jagged\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "mask = jagged.JaggedTensor.from_list([[True], []])\n"
        "print(torch.compile(lambda m: ~m, fullgraph=True, backend='eager')(mask).tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[False], []]\n"


# Torch itself syncs for these: it copies a list to the GPU, or looks for distinct values.
SYNC_FREE = [text for text in expressions.ALL if "[3, 0]" not in text and "isin" not in text]
SHRINKING = parse("""
x[m]; ids[ids > t][:, -2:]; x[m] + y[m]; ids[:, ::-2]; ids.slice(t - 3, -1); x.head(t); x.tail(2)
ids.unique(); s.topk(2); (ids - 9)[ids == 9] == 0; net.table((ids - 5)[ids >= 5]); x[m].sum()
""")


@each([subject_of(SHRINKING + SYNC_FREE * WIDEST), RECOMMEND])
def test_graph_runner(subject, graphs):  # noqa: F811
    model = subject.module()
    runner = GraphRunner(model, subject.args([5, 1, 4]), [(4, 20)])
    for lengths in (*RUN_ON, [5] * 4, [20]):
        args = subject.args(lengths)
        assert_same(runner(*args), model(*args), lengths)
    assert runner.eager_calls == 0


def test_graph_runner_refuses_a_filters_bare_values(graphs):  # noqa: F811
    x = JaggedTensor.from_list([[1, -1], [2]], device=DEVICE)
    with pytest.raises(ValueError, match="so that padding can be cut off"):
        GraphRunner(lambda x: x[x > 0].values, (x,), [(2, 8)])


def test_without_examples_a_negative_dim_is_an_items_and_the_graph_checks_that():
    def model(x: JaggedTensor):
        return x.softmax(-1)

    graph, scores = jagged.trace(model), JaggedTensor.from_list([[1.0, 1.0], [3.0]])
    assert graph(scores.values[:, None], scores.offsets)[0].tolist() == [[1]] * 3
    with pytest.raises(AssertionError, match="use dim=1 for the jagged axis"):
        graph(scores.values, scores.offsets)
    shown = jagged.trace(model, (scores,))
    assert shown(scores.values, scores.offsets)[0].tolist() == [0.5, 0.5, 1]


def test_a_flat_graph_refuses_operands_that_would_broadcast_across_items():
    def model(a: JaggedTensor, b: JaggedTensor):
        return a + b

    x = JaggedTensor.from_list([[1.0, 2.0]])
    with pytest.raises(AssertionError, match="same number of axes"):
        jagged.trace(model)(x.values, x.offsets, x.values[:, None], x.offsets)


class BuiltInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, values, lengths, limits):
        ids = JaggedTensor.from_lengths(values, lengths)
        kept = ids[torch.where(ids < limits, ids > 0, limits > 5)][:, 1:]
        return self.table(kept).sum(), torch.cat([ids[..., None], (limits * ids)[..., None]], -1)


def test_stock_fx_takes_jagged_tensors_that_the_model_builds():
    model = BuiltInside()
    args = torch.tensor([3, 0, 2, 7, 9, 1, 8]), torch.tensor([4, 0, 3]), torch.tensor([4, 1, 8])
    assert_same(torch.fx.symbolic_trace(model)(*args), model(*args))


def test_a_buffer_is_indexed_by_jagged_ids_however_the_subscript_is_spelled():
    class Lookup(nn.Module):
        def forward(self, ids):
            return self.table[ids]

    # Taken for a tuple, these two rows would pick the table's diagonal.
    model, ids = Lookup(), JaggedTensor.from_list([[0, 1], [0, 1]])
    model.register_buffer("table", torch.tensor([[1, 2], [3, 4]]))
    graph = torch.fx.symbolic_trace(model)
    results = graph(ids), torch.fx.Interpreter(graph).run(ids), operator.getitem(model.table, ids)
    assert [result.tolist() for result in results] == [[[[1, 2], [3, 4]]] * 2] * 3


def test_a_flat_graph_takes_a_dense_operand_with_the_axis_that_keepdim_leaves():
    def model(x: JaggedTensor, r: torch.Tensor):
        return (x + r) * r

    x = JaggedTensor.from_list([[[1.0], [2.0]], [[3.0]]])
    r = torch.tensor([[[10.0]], [[20.0]]], requires_grad=True)
    values, _ = jagged.trace(model)(x.values, x.offsets, r)
    assert values.tolist() == [[110], [120], [460]]
    assert torch.autograd.grad(values.sum(), r)[0].tolist() == [[[43]], [[43]]]


def test_an_argument_without_annotation_is_found_to_be_jagged_through_modules():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2))
    model.forward = lambda ids: model[1](model[0](ids % 10).relu()).last()
    ids = JaggedTensor.from_list([[1, 12], [], [3]])
    assert_same(jagged.trace(model)(ids.values, ids.offsets), model(ids))
