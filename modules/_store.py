"""Many users' keys and values, kept between requests."""

import itertools
import math
import numbers
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from jagged import JaggedTensor

from ._cached import Cacheable, Times
from ._inputs import check_integers, check_sizes, check_type, flat_times
from ._pages import EMPTY, History, PageTable, User
from ._pool import Plane, Pool, Request
from ._stack import HSTUStack
from ._watch import WeightWatch


class KVStore:
    """Keeps users' keys and values for `model`, in pages of one pool on its device.

    `model` is an `HSTULayer`, an `HSTUBlock` or an `HSTUStack` of them. Calls give what its
    `forward` would, without dropout or gradients. They run under the autocast that was on when the
    store was made. Users are ints or strings. Threads may share a store.

    On a GPU, requests are padded to a few sizes, and the first of each size records a CUDA graph
    for the rest.

    Args:
        max_items: The pool's size, rounded up to whole pages. It is allocated here, once.
        page_size: Items in a page. Each user takes whole pages.
        graphs: Whether to record CUDA graphs. `torch.cuda.synchronize()` fails in another thread
            while one is being recorded; a stream's own `synchronize()` does not.

    >>> store = jagged.modules.KVStore(jagged.modules.HSTULayer(8, 2, 4, 4), max_items=1024)
    >>> events = JaggedTensor.from_lengths(torch.randn(5, 8), [3, 2])
    >>> encoded = store.append(["ann", "bo"], events)
    >>> store.lengths(["bo", "cy"])
    [2, 0]
    >>> store.score(["bo"], JaggedTensor.from_lengths(torch.randn(4, 8), [4])).values.shape
    torch.Size([4, 8])
    """

    def __init__(
        self, model: nn.Module, max_items: int, *, page_size: int = 16, graphs: bool = True
    ) -> None:
        check_sizes(1, max_items=max_items, page_size=page_size)
        self.model, self._use_graphs = model, bool(graphs)
        self._shape = (-(-int(max_items) // int(page_size)), int(page_size))
        kind = next(next(_layers_of(model)).parameters()).device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._lock = threading.Lock()
        self.clear()

    @property
    def replays(self) -> int:
        """How many calls replayed a CUDA graph."""
        return self._pool.replays

    @property
    def eager_calls(self) -> int:
        """How many calls did not: all on a CPU, and on a GPU the largest."""
        return self._pool.eager_calls

    @property
    def free_items(self) -> int:
        """How many items the pages that no user holds have room for."""
        with self._lock:
            return self._table.free_pages() * self._table.size

    def __len__(self) -> int:
        return len(self._table.histories)

    def __contains__(self, user: User) -> bool:
        return _names([user])[0] in self._table.histories

    def lengths(self, users: Sequence[User]) -> list[int]:
        """How many items were appended for each user: 0 for one who is unknown or was evicted."""
        users = _names(users)
        with self._lock:
            return [self._table.histories.get(user, EMPTY).length for user in users]

    def evict(self, users: Sequence[User]) -> None:
        """Forget these users, if they are known, and free their pages."""
        users = _names(users)
        with self._lock:
            self._table.evict(users)

    def clear(self) -> None:
        """Forget all users, and take the model's weights as they are now."""
        with self._lock:
            self._weights: WeightWatch | None = None  # Calls fail until this has finished.
            layers = list(_layers_of(self.model))
            planes, device = _planes(layers, *self._autocast), next(layers[0].parameters()).device
            self._contextual = max(layer.contextual_len for layer in layers)
            windows = [layer.max_attn_len for layer in layers]
            window = max(windows) if all(windows) and not self._contextual else 0
            self._table, self._timed = PageTable(*self._shape, window), False
            pool: Pool | None = getattr(self, "_pool", None)
            if pool is not None and (pool.planes, pool.device) == (planes, device):
                pool.drop_graphs()
                pool.layers = layers
            else:
                self._pool = Pool(layers, planes, self._shape, device, self._autocast)
            self._weights = WeightWatch(self.model)

    @torch.no_grad()
    def append(
        self,
        users: Sequence[User],
        events: JaggedTensor,
        timestamps: Times = None,
        query_times: Times = None,
        *,
        after: Sequence[int] | None = None,
    ) -> JaggedTensor:
        """Add row b of `events` to the history of `users[b]`, and return the events' output.

        A new user starts empty. If the pool is full, the least recently used other users go. A
        request that cannot fit, or names a user twice, is a ValueError that changes nothing. The
        times are as in the model's `forward`. With several users it syncs once, to read the
        events' lengths.

        Args:
            after: The `lengths` that the events follow. If another thread has since appended for
                one of the users or evicted one, the call is a KeyError that changes nothing.
        """
        users = _names(users)
        if len(set(users)) != len(users):
            twice = next(user for place, user in enumerate(users) if user in users[:place])
            raise ValueError(f"users must differ in an append, got {twice!r} twice")
        with self._lock:
            histories = [self._table.histories.get(user, EMPTY) for user in users]
            if after is not None:
                _check_lengths(users, histories, after)
            if self._contextual and any(history.length for history in histories):
                raise ValueError(
                    f"contextual_len must be 0 to append, got {self._contextual}: context items "
                    "see the whole history, so new events change them; evict the user first"
                )
            request = self._request("events", events, timestamps, query_times, histories)
            total = events.values.shape[0]
            read_offsets = self._pool.read_later(events.offsets, total)
            if total > math.prod(self._shape):  # Refuse it before it can exhaust the memory.
                self._table.pages_needed(histories, _counts(read_offsets(), total))
            # The GPU starts on the events while the host finds them room.
            out, write = self._pool.run(request, self._use_graphs and not self._contextual)
            with self._table.appending(users, _counts(read_offsets(), total)) as slots:
                write(slots)
                self._timed = bool(request.times)
        return events.with_values(out)

    @torch.no_grad()
    def score(
        self,
        users: Sequence[User],
        candidates: JaggedTensor,
        timestamps: Times = None,
        query_times: Times = None,
    ) -> JaggedTensor:
        """What `forward` gives row b of `candidates` as targets after the history of `users[b]`.

        A user who is unknown, or was evicted, is a KeyError. With Triton it never syncs, except to
        record a graph.
        """
        users = _names(users)
        with self._lock:
            try:
                histories = [self._table.histories[user] for user in users]
            except KeyError as error:
                raise KeyError(
                    f"users must be in the store, got {error.args[0]!r}, who is unknown or was "
                    "evicted; append the history first"
                ) from None
            request = self._request("candidates", candidates, timestamps, query_times, histories)
            out = self._pool.run(request, self._use_graphs)[0]
            self._table.touch(users)
        return candidates.with_values(out)

    def _request(
        self,
        name: str,
        x: JaggedTensor,
        timestamps: Times,
        query_times: Times,
        histories: list[History],
    ) -> Request:
        """Check a call, and put it in line behind those on other streams."""
        if self._weights is None or self._weights.changed():
            raise RuntimeError(
                "the model's weights must stay as they were when the keys were stored, got "
                "changed ones; call clear(), and append the histories again"
            )
        check_type(name, x, JaggedTensor)
        values, pool = x.values, self._pool
        if values.ndim != 2:
            raise ValueError(f"{name} must have shape [total, dim], got {list(values.shape)}")
        if values.device != pool.device:
            raise ValueError(f"{name} must be on {pool.device} with the model, got {values.device}")
        if values.element_size() < pool.planes[0].dtype.itemsize:
            raise TypeError(
                f"{name} must be {pool.planes[0].dtype} like the store, got {values.dtype}; to "
                "store narrower keys, cast the model or make the store under autocast"
            )
        if x.batch_size != len(histories):
            raise ValueError(
                f"{name} must have a row for each of the {len(histories)} users, got {x.batch_size}"
            )
        times: list[Tensor] = []
        if len(pool.planes) > 2 * len(pool.layers):
            times = _checked_times(x, timestamps=timestamps, query_times=query_times)
            if self._table.histories and bool(times) != self._timed:
                raise ValueError(
                    "timestamps must be given in all calls on a store or in none, got "
                    + ("a store without them" if times else "none now")
                )
        pool.take_turn()
        return Request(values, x.offsets, times, histories, name == "candidates")


def _layers_of(model: nn.Module, name: str = "model") -> Iterator[Cacheable]:
    if isinstance(model, Cacheable):
        model._check_causal()
        yield model
    elif isinstance(model, HSTUStack) and len(model.layers):
        for index, layer in enumerate(model.layers):
            yield from _layers_of(layer, f"{name}.layers[{index}]")
    else:
        raise TypeError(
            f"{name} must be an HSTULayer, an HSTUBlock or an HSTUStack of at least one, "
            f"got {type(model).__name__}"
        )


def _planes(layers: list[Cacheable], autocast: torch.dtype, enabled: bool) -> list[Plane]:
    planes = []
    for layer in layers:
        dtype = max(layer.parameters(), key=Tensor.dim).dtype
        dtype = autocast if enabled and dtype != torch.float64 else dtype
        sizes = (layer.attention_dim, layer.hidden_dim)
        planes += [Plane((layer.num_heads, size), dtype) for size in sizes]
    if any(getattr(layer, "time_bias", None) is not None for layer in layers):
        planes.append(Plane((1,), torch.int64))
    return planes


def _names(users: Sequence[User]) -> list[User]:
    """`users` as plain ints and strings. A tensor's elements would each be a new user."""
    if isinstance(users, (Tensor, np.ndarray)) and users.ndim == 1:
        users = users.tolist()
    if not isinstance(users, (list, tuple, range)):
        raise TypeError(f"users must be a list of ints or strings, got {type(users).__name__}")
    if {int, str}.issuperset(map(type, users)):
        return list(users)
    for user in users:
        if isinstance(user, bool) or not isinstance(user, (numbers.Integral, str)):
            raise TypeError(f"users must be ints or strings, got {type(user).__name__}")
    return [user if isinstance(user, str) else int(user) for user in users]


def _check_lengths(users: list[User], histories: list[History], after: Sequence[int]) -> None:
    if len(after) != len(users):
        raise ValueError(
            f"after must have a length for each of the {len(users)} users, got {len(after)}"
        )
    for user, history, length in zip(users, histories, after, strict=True):
        if history.length != length:
            raise KeyError(
                f"after must be the users' lengths, got {length} for {user!r}, "
                f"who now has {history.length}"
            )


def _checked_times(x: JaggedTensor, **given: Times) -> list[Tensor]:
    times = []
    for name, time in given.items():
        if (flat := flat_times(name, time, x)) is not None:
            check_integers(name, flat, x.values, x.values.shape[0])
            times.append(flat)
    if len(times) == 1:
        raise ValueError("timestamps and query_times must be given together, got one of them")
    return times


def _counts(offsets: list[int], total: int) -> list[int]:
    counts = [end - start for start, end in itertools.pairwise(offsets)]
    if offsets[0] != 0 or offsets[-1] != total or min(counts, default=0) < 0:
        raise ValueError(f"events' offsets must rise from 0 to their {total} items, got {offsets}")
    return counts
