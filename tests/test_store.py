"""KVStore against the full forward: any order of calls, threads, interruptions and a soak."""

import collections
import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from harness import DEVICE, assert_matches
from jagged import JaggedTensor, Kernel, use_kernel
from jagged.modules import HSTUBlock, HSTULayer, HSTUStack, KVStore, L2Layer, _pool
from layers import DIM, FORMS, batch, make_layer, times_of

MODELS = {
    "production": lambda: make_layer(),
    "paper": lambda: make_layer("paper", max_attn_len=5),
    "blocks": lambda: HSTUStack(
        [
            HSTUBlock(DIM, 2, 4, 6, attention="softmax", rotary=True, max_attn_len=5),
            HSTUBlock(DIM, 1, 8, 8, norm="rms", rotary=True, scale=0.25, max_attn_len=3),
        ]
    ).to(DEVICE),
    "stack": lambda: HSTUStack(
        [make_layer("paper", max_attn_len=2), HSTUStack([make_layer(max_attn_len=6)])]
    ),
}


class Rerun:
    """Stands for the recorder of CUDA graphs on a CPU: a replay calls again."""

    skipping = False

    def record(self, call):
        call()
        return call

    def replay(self, graph):
        if not self.skipping:
            graph()

    def replay_aside(self, graph, after, place, given):
        place.copy_(torch.from_numpy(given))
        self.replay(graph)

    def read_later(self, tensor):
        return tensor.cpu


@pytest.fixture
def graphs(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(_pool, "recorder_for", lambda device: Rerun())


class Mirror:
    """A store, and beside it every user's whole history, to check each call by the forward."""

    def __init__(self, model, max_items, dtype=torch.float32, dim=DIM, **options):
        self.model, self.dtype, self.dim = model.eval(), dtype, dim
        self.store, self.histories = KVStore(model, max_items, **options), {}

    def request(self, lengths):
        x = batch(lengths, self.dtype, self.dim)
        return x.detach(), *map(x.with_values, times_of(x))

    def whole(self, users, request):
        """Each user's history and then their row of the request: values, and the two times."""
        return [
            [
                torch.cat([*(past[n] for past in self.histories.get(user, ())), part[row]])
                for n, part in enumerate(request)
            ]
            for row, user in enumerate(users)
        ]

    def check(self, found, whole, request, candidates):
        counts = request[0].lengths
        assert torch.equal(found.lengths, counts) and not found.values.requires_grad
        if whole:
            x, *times = map(JaggedTensor.from_list, zip(*whole, strict=True))
            with torch.no_grad(), use_kernel(Kernel.PYTORCH):
                out = self.model(x, counts if candidates else None, *(t.values for t in times))
            assert_matches(found.values, out.split(x.lengths - counts)[1].values, self.dtype)

    def append(self, users, lengths):
        request = self.request(lengths)
        whole = self.whole(users, request)
        self.check(self.store.append(users, *request), whole, request, False)
        self.histories |= {user: [parts] for user, parts in zip(users, whole, strict=True)}

    def score(self, users, lengths):
        request = self.request(lengths)
        self.check(self.store.score(users, *request), self.whole(users, request), request, True)


USERS = [0, 1, "1", "ann", -(2**70)]
ROWS = st.lists(st.tuples(st.sampled_from(USERS), st.integers(0, 13)), max_size=3)
PAGES, PAGE = 8, 4


class Machine(RuleBasedStateMachine):
    """Predicts who is evicted and what is refused, from the manual's rules."""

    def __init__(self, name, graphs):
        super().__init__()
        self.mirror = Mirror(MODELS[name](), PAGES * PAGE, page_size=PAGE, graphs=graphs)
        layers = [part for part in self.mirror.model.modules() if hasattr(part, "max_attn_len")]
        self.store, self.window = self.mirror.store, max(part.max_attn_len for part in layers)
        self.lengths = collections.OrderedDict()

    def pages(self, length):
        first = max(length - self.window, 0) if self.window else 0
        return {item // PAGE for item in range(first, length)}

    def free(self):
        return PAGES - sum(len(self.pages(length)) for length in self.lengths.values())

    def forget(self, user):
        self.lengths.pop(user, None)
        self.mirror.histories.pop(user, None)

    @rule(rows=ROWS)
    def append(self, rows):
        users, counts = [user for user, _ in rows], [count for _, count in rows]
        after = {user: self.lengths.get(user, 0) + count for user, count in rows}
        held = {user: self.pages(self.lengths.get(user, 0)) for user in users}
        needed = sum(len(self.pages(after[user]) - held[user]) for user in after)
        if len(after) < len(users) or needed + sum(map(len, held.values())) > PAGES:
            with pytest.raises(ValueError, match=r"twice|max_items must be at least"):
                self.store.append(users, *self.mirror.request(counts))
            return
        self.mirror.append(users, counts)
        while self.free() < needed:
            self.forget(next(user for user in self.lengths if user not in after))
        for user, length in after.items():
            self.lengths[user] = length
            self.lengths.move_to_end(user)

    @rule(rows=ROWS, only_known=st.booleans())
    def score(self, rows, only_known):
        rows = [row for row in rows if row[0] in self.lengths or not only_known]
        users, counts = [user for user, _ in rows], [count for _, count in rows]
        if not self.lengths.keys() >= set(users):
            with pytest.raises(KeyError, match="unknown or was evicted"):
                self.store.score(users, *self.mirror.request(counts))
            return
        self.mirror.score(users, counts)
        for user in users:
            self.lengths.move_to_end(user)

    @rule(user=st.sampled_from(USERS))
    def append_the_wrong_width(self, user):
        x = batch([30], dim=DIM + 1)
        with pytest.raises(ValueError, match="must have shape"):
            self.store.append([user], x, *times_of(x))

    @rule(user=st.sampled_from(USERS))
    def evict(self, user):
        self.store.evict([user, user])
        self.forget(user)

    @invariant()
    def holds_what_it_should(self):
        assert self.store.lengths(USERS) == [self.lengths.get(user, 0) for user in USERS]
        assert [user in self.store for user in USERS] == [user in self.lengths for user in USERS]
        assert (len(self.store), self.store.free_items) == (len(self.lengths), self.free() * PAGE)


@pytest.mark.parametrize(
    ("name", "replayed"),
    [("production", True), ("paper", False), ("blocks", True), ("stack", False)],
)
def test_any_order_of_calls(name, replayed, graphs):
    run_state_machine_as_test(
        lambda: Machine(name, replayed), settings=settings(stateful_step_count=30)
    )


@pytest.mark.parametrize("name", MODELS if DEVICE == "cuda" else ["paper", "blocks"])
def test_on_triton(name, graphs):
    mirror = Mirror(MODELS[name](), 64, page_size=4)
    with use_kernel(Kernel.TRITON):
        mirror.append([1, 2], [9, 0])
        mirror.append([2, 1], [2, 3])
        mirror.score([1, 2, 1], [2, 1, 1])
    assert (mirror.store.replays, mirror.store.eager_calls) == (3, 0)


@pytest.mark.gpu
def test_large_requests_in_bfloat16_and_scores_that_never_sync():
    stack = HSTUStack(HSTULayer(256, 2, 128, 128, form=form) for form in FORMS)
    mirror = Mirror(stack.to(DEVICE, torch.bfloat16), 20_000, torch.bfloat16, 256)
    mirror.append([1, 2, 3], [5000, 70, 0])
    mirror.append([3, 1], [100, 1])
    mirror.score([2, 1, 3], [1, 130, 7])
    assert (mirror.store.replays, mirror.store.eager_calls) == (2, 1)
    request = mirror.request([3, 140])
    torch.cuda.set_sync_debug_mode("error")
    try:
        mirror.store.score([1, 2], *request)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_the_next_call_waits_for_an_appends_write():
    mirror = Mirror(make_layer(), 64)
    mirror.append([1], [5])
    mirror.score([1], [2])
    event, candidates = mirror.request([1]), mirror.request([2])
    with torch.cuda.stream(mirror.store._pool._recorder._side):
        torch.cuda._sleep(10**9)
    mirror.store.append([1], *event)
    found = mirror.store.score([1], *candidates)
    mirror.histories[1] = mirror.whole([1], event)
    mirror.check(found, mirror.whole([1], candidates), candidates, True)


@pytest.mark.gpu
def test_a_call_that_cannot_be_recorded_runs_eagerly():
    mirror = Mirror(make_layer(), 64)
    with use_kernel(Kernel.PYTORCH):  # It reads the offsets on the host.
        mirror.append([1], [5])
    mirror.append([1], [5])
    assert (mirror.store.replays, mirror.store.eager_calls) == (1, 1)


def test_context_is_stored_in_one_append(graphs):
    mask = dict(contextual_len=3, max_attn_len=2)
    block = HSTUBlock(DIM, 2, 4, 6, attention="softmax", rotary=True, **mask).to(DEVICE)
    mirror = Mirror(HSTUStack([make_layer("paper", **mask), block]), 64, page_size=2)
    mirror.append([1, 2, 3], [9, 2, 4])
    with pytest.raises(ValueError, match="contextual_len must be 0 to append, got 3"):
        mirror.append([1], [1])
    mirror.score([3, 2, 1], [2, 2, 2])


def test_a_store_keeps_the_autocast_that_it_was_made_under(graphs):
    layer, x = make_layer(), batch([5, 2])
    with torch.autocast(DEVICE, torch.float16):
        store = KVStore(layer, 64)
        encoded, cache = layer.encode(x)
        scores = layer.score(cache, x)
    with torch.inference_mode():
        assert_matches(store.append([1, 2], x).values, encoded.values, torch.float16)
    assert_matches(store.score([1, 2], x).values, scores.values, torch.float16)
    with pytest.raises(TypeError, match="make the store under autocast"):
        KVStore(layer, 64).append([1, 2], x.to(torch.float16))


def step_of(optimizer, **options):
    def train(stack):
        stack(batch([3])).values.sum().backward()
        optimizer(stack.parameters(), lr=0.1, **options).step()

    return train


@pytest.mark.parametrize(
    "change",
    [
        step_of(torch.optim.SGD),
        step_of(torch.optim.AdamW, fused=True),
        lambda stack: stack.load_state_dict(HSTUStack([make_layer()]).state_dict()),
        lambda stack: stack.load_state_dict(HSTUStack([make_layer()]).state_dict(), assign=True),
        lambda stack: stack.layers.append(make_layer("paper")),
        lambda stack: stack.half().float(),
    ],
)
def test_changed_weights_are_refused_until_it_is_cleared(change, graphs):
    mirror = Mirror(HSTUStack([make_layer()]), 64)
    mirror.append([1], [3])
    change(mirror.model)
    for call in (mirror.append, mirror.score):
        with pytest.raises(RuntimeError, match=r"call clear\(\)"):
            call([1], [2])
    mirror.store.clear()
    mirror.histories.clear()
    mirror.append([1], [3])
    mirror.score([1], [2])


def test_bad_requests_change_nothing(graphs):
    mirror = Mirror(make_layer("paper"), 16)
    mirror.append([np.int64(7)], [3])
    store, (x, *times) = mirror.store, mirror.request([2])
    spoilt = batch([1, 1])
    spoilt.offsets.add_(1)
    for error, message, *args in [
        (TypeError, "users must be a list of ints or strings, got str", "a", x, *times),
        (TypeError, "users must be ints or strings, got float", [7.0], x, *times),
        (TypeError, "events must be a JaggedTensor", [8], x.values, *times),
        (ValueError, "a row for each of the 2 users, got 1", [8, 9], x, *times),
        (ValueError, r"events must have shape \[total, dim\]", [8], times[0], *times),
        (ValueError, "in all calls on a store or in none, got none now", [8], x),
        (ValueError, "must be given together", [8], x, times[0]),
        (ValueError, r"query_times must have shape \[2\]", [8], x, times[0], times[0].values[1:]),
        (ValueError, "offsets must", [8, 9], spoilt, *times_of(x)),
    ]:
        with pytest.raises(error, match=message):
            store.append(*args)
    with pytest.raises(KeyError, match="got 2 for 7, who now has 3"):
        store.append([7], x, *times, after=[2])
    assert store.lengths(torch.tensor([7, 8])) == [3, 0]
    mirror.score([7], [2])


def test_models_without_a_cache_are_refused():
    with pytest.raises(TypeError, match=r"model\.layers\[1\] must be an HSTULayer.*got L2Layer"):
        KVStore(HSTUStack([make_layer(), L2Layer(make_layer(), 2)]), 16)
    with pytest.raises(ValueError, match="causal must be True"):
        KVStore(make_layer(causal=False), 16)
    with pytest.raises(ValueError, match="max_items must be at least 1, got 0"):
        KVStore(make_layer(), 0)


def interrupted(call, line):
    """Whether `call` reached that many lines of the store's bookkeeping, and was stopped there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith("_pages.py"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_an_append_that_is_interrupted_happens_for_all_its_users_or_none():
    mirror, outcomes = Mirror(make_layer(max_attn_len=3), 16, page_size=2, graphs=False), set()
    first, second, store = mirror.request([3, 4, 4]), mirror.request([3, 3]), mirror.store
    encoded = mirror.whole([1, 2, 3], first)
    mirror.histories = {2: [encoded[1]]}
    extended = mirror.whole([2, 4], second)
    for line in itertools.count():
        store.append([1, 2, 3], *first)
        if not interrupted(lambda: store.append([2, 4], *second), line):
            break
        outcomes.add(tuple(lengths := store.lengths([1, 2, 3, 4])))
        wholes = dict(enumerate(encoded, 1)) | (
            {2: extended[0], 4: extended[1]} if 4 in store else {}
        )
        mirror.histories = {user: [whole] for user, whole in wholes.items()}
        known = [user for user, length in enumerate(lengths, 1) if length]
        mirror.score(known, [1] * len(known))
        store.evict(known)
        assert store.free_items == 16
    assert outcomes == {(3, 4, 4, 0), (0, 4, 4, 0), (0, 7, 4, 3)}


def test_threads_share_a_store(graphs):
    mirror = Mirror(MODELS["stack"](), 400, page_size=4)

    def serve(user):
        draw = random.Random(user).randint
        with torch.cuda.StreamContext(torch.cuda.Stream() if DEVICE == "cuda" else None):
            for _ in range(15 if DEVICE == "cuda" else 4):
                mirror.append([user], [draw(0, 40)])
                mirror.score([user, "shared"], [draw(0, 40), 2])

    mirror.append(["shared"], [9])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
    assert mirror.store.lengths(range(4)) == [len(mirror.histories[n][0][0]) for n in range(4)]


def test_memory_stays_flat_over_ten_thousand_requests(graphs):
    mirror, draw = Mirror(make_layer(max_attn_len=6), 1024, page_size=4), random.Random(0)
    store, requests = mirror.store, [mirror.request([n])[0] for n in range(1, 9)]

    def serve(rounds):
        for _ in range(rounds):
            # On a CPU, others' requests take only the host's steps, and leave their pages stale.
            with mock.patch.object(Rerun, "skipping", True):
                for _ in range(49):
                    user = draw.choice([draw.randrange(9), draw.randrange(10**9)])
                    store.append([user], draw.choice(requests))
                    store.score([user], draw.choice(requests))
            mirror.append(["regular"], [1])
            mirror.score(["regular"], [2])
        gc.collect()
        device = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
        return sys.getallocatedblocks(), device

    (objects, memory), (later_objects, later_memory) = serve(20), serve(80)
    assert store.replays == 10_000 and len(store) < 200
    assert later_objects - objects < 1000
    assert later_memory - memory < 8192  # The mirror's own copy of the history
