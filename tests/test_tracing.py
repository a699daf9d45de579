"""How `jagged.trace` and `jagged.export` treat arguments and results."""

import inspect
import pickle

import pytest
import torch
from torch import Tensor, nn

import jagged
from absent import scripted
from jagged import JaggedTensor, ops, testing
from jagged.modules import HSTULayer

pytestmark = pytest.mark.filterwarnings("ignore:The TorchScript type system")


def rows(*lengths):
    return JaggedTensor.from_lengths(torch.randn(sum(lengths), 4), lengths)


def parameters(graph):
    return list(inspect.signature(graph.forward).parameters)


def test_annotations_give_the_inputs_and_defaults_are_kept():
    def model(x: "JaggedTensor", n: int, gain: float, shift: Tensor, *, side="left", mask=None):
        assert mask is None
        return (x.tail(n) * gain + shift).to_padded(3, side=side), x

    graph = jagged.trace(model)
    assert parameters(graph) == ["x_values", "x_offsets", "n", "gain", "shift"]
    x, shift = rows(4, 0, 1), torch.randn(3, 4)
    for route in (graph, *scripted(graph)):
        padded, values, offsets = route(x.values, x.offsets, 2, 0.5, shift)
        torch.testing.assert_close(padded, model(x, 2, 0.5, shift)[0])
        testing.assert_close(JaggedTensor(values, offsets), x)


def test_an_argument_without_annotation_is_jagged_if_it_is_used_so():
    graph = jagged.trace(lambda x, weight, y: (x * 2).bmm(weight).to_padded(2) + y.values.sum())
    assert parameters(graph) == ["x_values", "x_offsets", "weight", "y_values", "y_offsets"]
    with pytest.raises(TypeError, match="y must be annotated as a Tensor or a JaggedTensor"):
        jagged.trace(lambda x, y: x.concat(y))


def test_examples_show_containers_and_optional_arguments():
    def model(features: dict[str, JaggedTensor], flip=False, n=None):
        first, second = ("b", "a") if flip else ("a", "b")
        return {"joined": features[first].concat(features[second]).head(n), "n": n}

    with pytest.raises(TypeError, match="example_args must be given to show what features holds"):
        jagged.trace(model)
    graph = jagged.trace(model, ({"a": rows(1), "b": rows(2)}, True), {"n": torch.tensor([1])})
    assert parameters(graph)[1:] == [
        "features_a_offsets",
        "features_b_values",
        "features_b_offsets",
        "n",
    ]
    a, b, n = rows(2, 0), rows(1, 3), torch.tensor([2, 2])
    values, offsets, _ = graph(a.values, a.offsets, b.values, b.offsets, n)
    testing.assert_close(JaggedTensor(values, offsets), b.concat(a).head(2))


class Branching(nn.Module):
    def forward(self, x: JaggedTensor) -> JaggedTensor:
        return x * 2 if len(x.values) > 2 else x


def test_leaf_modules():
    model = nn.Sequential(nn.Identity(), Branching(), HSTULayer(4, 1, 4, 4))
    graph = pickle.loads(pickle.dumps(jagged.trace(model, (rows(1),), leaf_modules=[Branching])))
    for x in (rows(1), rows(3, 2)):
        testing.assert_close(JaggedTensor(*graph(x.values, x.offsets)), model(x))


def test_a_method_that_takes_a_cache():
    layer, candidates = HSTULayer(4, 1, 4, 4), rows(2, 1)
    cache = layer.encode(rows(3, 0))[1]
    graph = jagged.trace(layer.score, (layer.encode(rows(1))[1], rows(1)))
    parts = (cache.k, cache.v, cache.offsets, cache.timestamps)
    found = JaggedTensor(*graph(*parts, candidates.values, candidates.offsets))
    testing.assert_close(found, layer.score(cache, candidates))


def test_a_graph_shares_weights_and_checks_offsets():
    layer, x = HSTULayer(4, 1, 4, 4), rows(3, 1)
    graph = jagged.trace(layer)
    graph(x.values, x.offsets)[0].sum().backward()
    assert layer.uvqk_weight.grad.any()
    with pytest.raises(ValueError, match="must end at the number of items, 4, got 5"):
        graph(x.values, torch.tensor([0, 5]))


@pytest.mark.compiles
def test_export_keeps_apart_arguments_that_shared_their_offsets():
    x = rows(1)
    program = jagged.export(lambda a, b: a.concat(b), (x,), {"b": x}).module()
    a, b = rows(2, 0), rows(1, 3)
    testing.assert_close(program(a, b=b), a.concat(b))


@pytest.mark.compiles
def test_export_warns_of_an_int_that_it_bakes_in():
    with pytest.warns(UserWarning, match="the argument 2 becomes a constant"):
        jagged.export(lambda x, n: x.head(n), (rows(3, 1), 2))


@pytest.mark.compiles
def test_errors():
    x, ids = rows(2), torch.tensor([0, 1])
    for route in (jagged.trace, jagged.export):
        with pytest.raises(
            TypeError, match="example_args must be a tuple of arguments, got Jagged"
        ):
            route(Branching(), x)
    with pytest.raises(TypeError, match="or a function, got str"):
        jagged.trace("model")
    with pytest.raises(NotImplementedError, match="has no form of sampled_softmax"):
        args = (x.values, x.values, ids, ids[:, None])
        jagged.export(
            lambda *x: ops.sampled_softmax_loss(*x, temperature=1.0), args, aten_only=True
        )


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::UserWarning")
def test_torchs_own_tracer_is_refused_with_the_route_that_works():
    x = rows(2, 3)
    with pytest.raises(RuntimeError, match=r"use torch.jit.script\(jagged.trace\(model\)\)"):
        torch.jit.trace(lambda *parts: JaggedTensor(*parts).sum(), (x.values, x.offsets))
