"""Which pages of a pool hold whose history. All of it is on the host."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

User = int | str


class History(NamedTuple):
    length: int
    dropped: int  # Its first items, whose pages were freed as nothing can see them any more
    pages: np.ndarray


EMPTY = History(0, 0, np.empty(0, np.int64))


class PageTable:
    """Users' histories, from the least recently used on, and the pages that none of them holds.

    A history is replaced and never changed, and the free pages can be found from the histories.
    That is what keeps the table whole wherever a call is interrupted.
    """

    def __init__(self, count: int, size: int, window: int) -> None:
        self.count, self.size, self.window = count, size, window
        self.histories: OrderedDict[User, History] = OrderedDict()
        self._stack, self._free = np.empty(count, np.int64), 0  # The first so many are free.
        self._trusted = False

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """If the last change did not finish, find the free pages again."""
        if not self._trusted:
            unused = np.ones(self.count, bool)
            for history in self.histories.values():
                unused[history.pages] = False
            self._free = 0
            self._release(np.flatnonzero(unused)[::-1])
        self._trusted = False
        yield
        self._trusted = True

    def _release(self, pages: np.ndarray) -> None:
        self._stack[self._free : self._free + len(pages)] = pages
        self._free += len(pages)

    def _take(self, count: int) -> np.ndarray:
        self._free -= count
        return self._stack[self._free : self._free + count][::-1]

    def free_pages(self) -> int:
        with self._changing():
            return self._free

    def touch(self, users: Iterable[User]) -> None:
        for user in users:
            self.histories.move_to_end(user)

    def evict(self, users: Iterable[User]) -> None:
        with self._changing():
            for user in users:
                self._release(self.histories.pop(user, EMPTY).pages)

    def _growth(self, history: History, count: int) -> tuple[int, int]:
        """With `count` more items: how many will have been dropped, and how many pages it needs."""
        size, length = self.size, history.length + count
        dropped = max(length - self.window, 0) // size * size if self.window else 0
        return dropped, math.ceil(length / size) - math.ceil(max(history.length, dropped) / size)

    def pages_needed(self, histories: Sequence[History], counts: Sequence[int]) -> int:
        """How many more pages an append takes. A ValueError if it cannot fit, whoever goes."""
        needed = sum(self._growth(*pair)[1] for pair in zip(histories, counts, strict=True))
        least = needed + sum(len(history.pages) for history in histories)
        if least > self.count:
            raise ValueError(
                f"max_items must be at least {least * self.size} for this request's users, who "
                f"each take whole pages of {self.size} items, got {self.count * self.size}"
            )
        return needed

    def _victims(self, users: Sequence[User], needed: int) -> list[User]:
        """The least recently used others who must go, for `needed` pages to be free."""
        named, victims, free = set(users), [], self.free_pages()
        for user, history in self.histories.items():
            if free >= needed:
                break
            if user not in named:
                victims.append(user)
                free += len(history.pages)
        return victims

    @contextlib.contextmanager
    def appending(self, users: Sequence[User], counts: Sequence[int]) -> Iterator[np.ndarray]:
        """Make room, yield the new items' slots to be written, and then lengthen the histories."""
        before = [self.histories.get(user, EMPTY) for user in users]
        if needed := self.pages_needed(before, counts):
            self.evict(self._victims(users, needed))
        with self._changing():
            after, freed = {}, []
            for user, old, count in zip(users, before, counts, strict=True):
                (dropped, more), pages = self._growth(old, count), old.pages
                if gone := (dropped - old.dropped) // self.size:
                    freed.append(pages[:gone])
                if gone or more:
                    pages = np.concatenate([pages[gone:], self._take(more)])
                after[user] = History(old.length + count, dropped, pages)
            yield self._last_slots(list(after.values()), counts)
            self.histories.update(after)
            self.touch(users)
            for pages in freed:
                self._release(pages)

    def _last_slots(self, histories: list[History], counts: Sequence[int]) -> np.ndarray:
        """Where each history's last `counts` items lie. Dropped ones get a spare page's slots."""
        if all(count == 1 for count in counts):  # As in most live requests
            last = [h.pages[-1] * self.size + (h.length - 1) % self.size for h in histories]
            return np.array(last, np.int64)
        pages = np.concatenate([[self.count], *(history.pages for history in histories)])
        sizes = [(h.length - h.dropped, len(h.pages)) for h in histories]
        held, widths = np.array(sizes, np.int64).reshape(-1, 2).T
        repeats = np.array(counts, np.int64)
        places = np.arange(sum(counts)) + np.repeat(held - repeats.cumsum(), repeats)
        index = np.repeat(1 + widths.cumsum() - widths, repeats) + places // self.size
        return pages[index * (places >= 0)] * self.size + places % self.size
