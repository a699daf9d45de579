"""What the routes to production are tested on: every op, an area to a graph, and every module."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import cases
import jagged
from harness import DEVICE, Batch, assert_matches, differentiable, place
from jagged import JaggedTensor, Kernel, modules

TRACED_ON = [3, 1]
RUN_ON = ([0, 0], [7], [2, 2, 5], [1], [])
WIDTH = 16


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    make: Callable  # () -> a module
    inputs: Callable  # Batch -> its arguments, on the CPU
    trains: bool = True

    def module(self, device=DEVICE):
        torch.manual_seed(0)
        return self.make().to(device).eval()

    def args(self, lengths, grad=False):
        def leaf(x):
            return place(x).requires_grad_(grad and differentiable(x))

        return pytree.tree_map_only(Tensor, leaf, tuple(self.inputs(Batch(lengths, (WIDTH,)))))


def assert_same(actual, expected, what=""):
    """Compare two results leaf by leaf; `actual` may be flattened."""
    entries = pytree.tree_leaves_with_path(expected)
    for found, (path, wanted) in zip(pytree.tree_leaves(actual), entries, strict=True):
        assert found.dtype == wanted.dtype
        assert_matches(found, wanted, torch.float32, f"{what} result{pytree.keystr(path)}")


class Ops(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.calls = [(case, len(case.inputs(Batch(TRACED_ON)))) for case in group]

    def forward(self, inputs):
        return {
            case.name: case.call(*[inputs[case.name][i] for i in range(count)], kernel=Kernel.AUTO)
            for case, count in self.calls
        }


def area(name):
    group = importlib.import_module(f"cases.{name}").CASES
    # Once tensordict 0.12 is imported, a loaded program refuses any list among its arguments.
    return Subject(name, lambda: Ops(group), lambda b: [{c.name: (*c.inputs(b),) for c in group}])


def rows(b, lengths=None):
    return JaggedTensor(b.values(lengths=lengths), b.offsets(lengths))


class Methods(nn.Module):
    """JaggedTensors as arguments, as results and built inside, and the methods that no Case has."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x: JaggedTensor, y: JaggedTensor, per_row: Tensor, ids: Tensor):
        built = JaggedTensor.from_lengths(self.linear(x.values), x.lengths).validate()
        mixed = (built + x) * per_row / self.temperature - 1
        mixed += per_row
        mixed = (per_row - mixed) + per_row / (x * x + 1) - mixed / x.values.shape[1] ** 0.5
        joined = mixed.concat(y).concat(per_row[:, None])
        halves = joined.split(x.lengths)
        grouped = JaggedTensor.group_by(x.values, ids, 4)
        listed = JaggedTensor.from_list([x.values, y.values]).select([1, 1, 0])
        both = jagged.cat([-halves[1], JaggedTensor.from_offsets(y.values, y.offsets)])
        return both, joined.tail(2).to(torch.float64).mean(), grouped, listed, listed[2]


def methods_inputs(b):
    return rows(b), rows(b, b.counts(3)), b.tensor(b.size, WIDTH), torch.arange(b.total) % 4


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = modules.HSTUStack([layer(), layer()])

    def forward(self, history: JaggedTensor, events: JaggedTensor, candidates: JaggedTensor):
        cache = self.stack.append(self.stack.encode(history)[1], events)[1]
        return self.stack.score(cache, candidates)


def layer(**options):
    return modules.HSTULayer(WIDTH, 2, 8, 8, scale=0.25, dropout=0.1, **options)


def targets(b):
    return torch.tensor([min(length, 2) for length in b.lengths], dtype=torch.int64)


def timed(b):
    times = torch.arange(b.total) ** 3
    return rows(b), targets(b), times, times + 5


def ids(b, lengths=None):
    lengths = b.lengths if lengths is None else lengths
    return JaggedTensor(torch.arange(sum(lengths)) * 7 % 10, b.offsets(lengths))


def next_item_inputs(b):
    items = ids(b)
    return items, items.with_values(torch.arange(b.total) ** 3), torch.full((b.size,), 999)


def ranking_inputs(b):
    return torch.arange(b.size)[:, None], ids(b), ids(b), ids(b, b.counts(3))


def block(**options):
    return modules.HSTUBlock(WIDTH, 2, 8, 8, scale=0.25, dropout=0.1, **options)


def from_parts():
    encoder = modules.TimePositionEncoder(WIDTH, 9, 4, contextual_len=1)
    first = block(norm="group", rotary=True, attention="softmax")
    return modules.HSTUStack([encoder, first, modules.Truncate(2, 1), layer(form="paper")])


def encoder_inputs(b):
    x, counts, times, _ = timed(b)
    return x, x.with_values(times), counts


OPS = [area(module.name) for module in pkgutil.iter_modules(cases.__path__)]
MODULES = [
    Subject("methods", Methods, methods_inputs),
    Subject("HSTULayer", layer, lambda b: [rows(b)]),
    Subject("HSTUStack", lambda: modules.HSTUStack([layer(form="paper"), layer()]), timed),
    Subject("L2Layer", lambda: modules.L2Layer(layer(form="paper", contextual_len=1), 2), timed),
    Subject("HSTUBlock", lambda: block(norm="rms"), lambda b: [rows(b), targets(b)]),
    Subject("Truncate", from_parts, timed),
    Subject(
        "TimePositionEncoder",
        lambda: modules.TimePositionEncoder(WIDTH, 9, 4, from_start=True),
        encoder_inputs,
    ),
    Subject(
        "ActionEncoder",
        lambda: modules.ActionEncoder(4, [1, 6]),
        lambda b: [ids(b), ids(b, b.counts(2))],
    ),
    Subject(
        "MultiTaskHead",
        lambda: modules.MultiTaskHead(WIDTH, {"a": "binary", "b": "regression"}, hidden_dim=4),
        lambda b: [rows(b), rows(b)],
    ),
    Subject(
        "KVCache",
        Cached,
        lambda b: (rows(b), rows(b, b.counts(2)), rows(b, b.counts(3))),
        trains=False,
    ),
    Subject(
        "HyperConnection",
        lambda: modules.HyperConnection(layer(), WIDTH, 2, sinkhorn_iters=3),
        lambda b: [JaggedTensor(b.values(2, WIDTH), b.offsets())],
    ),
    Subject(
        "MixtureOfExperts",
        lambda: modules.MixtureOfExperts(WIDTH, 8, 3, return_loss=True),
        lambda b: [rows(b)],
    ),
    Subject(
        "NextItemModel",
        lambda: modules.NextItemModel(10, WIDTH, num_layers=1, head_dim=8, max_len=4),
        next_item_inputs,
    ),
    Subject(
        "RankingModel",
        lambda: modules.RankingModel(10, 10, 3, WIDTH, num_layers=1, head_dim=8),
        ranking_inputs,
    ),
]
ALL = OPS + MODULES
BY_NAME = {subject.name: subject for subject in ALL}


def named(*names):
    return [BY_NAME[name] for name in names]


def each(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=[s.name for s in subjects])
