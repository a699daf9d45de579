"""A log as a Recommender keeps it: each user's history, and the names of users and items."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from jagged import JaggedTensor

from ._files import pack_ids, unpack_ids
from ._log import Log
from ._ranking import ITEM, TIME


def as_names(ids: Iterable[Any]) -> pa.Array:
    """Ids as `read_log` spells them, so that 7, 7.0 and "7" are one user."""
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        ids = ids.to_pylist()
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    names = [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in ids]
    return pa.array(names, pa.large_string())


def find(names: pa.Array, among: pa.Array) -> Tensor:
    """Each name's place in `among`, or -1."""
    # Scanning millions of ids for a few is ten times faster than building a hash table of them.
    present = pc.indices_nonzero(pc.is_in(among, names)).cast(pa.int64())
    places = present.take(pc.index_in(names, among.take(present)))
    return torch.tensor(places.fill_null(-1).to_numpy())


@dataclasses.dataclass(frozen=True, eq=False)
class Events:
    histories: JaggedTensor  # A row of `[length, 2]` for each user: item code and time
    user_ids: pa.Array  # Code -> name
    item_ids: pa.Array
    integer_ids: tuple[str, ...]

    @staticmethod
    def from_log(log: Log, earlier: "Events | None" = None) -> "Events":
        """The items of `earlier` keep their codes, and new ones follow."""
        items, names, integer_ids = log.items, as_names(log.item_ids), log.integer_ids
        if earlier is not None:
            joined = pc.unique(pa.concat_arrays([earlier.item_ids, names]))
            items, names = find(names, joined).numpy()[items], joined
            integer_ids = tuple(role for role in integer_ids if role in earlier.integer_ids)
        histories = log.histories(np.stack([items, log.times], 1))
        return Events(histories, as_names(log.user_ids), names, integer_ids)

    @functools.cached_property
    def counts(self) -> Tensor:
        return self.histories.values[:, ITEM].bincount(minlength=len(self.item_ids))

    @functools.cached_property
    def usual_gap(self) -> int:
        """The median time from a user's event to their next, the test events aside."""
        times = self.histories[:: len(self.histories) // 10_000 + 1, :-1, TIME]
        gaps = times[:, 1:].values - times[:, :-1].values
        return int(gaps.median()) if len(gaps) else 0

    def soon_after(self, histories: JaggedTensor) -> Tensor:
        """When each history's next event may be expected, `[B]`."""
        return histories.last()[:, TIME] + self.usual_gap

    def in_own_type(self, role: str, names: pa.Array) -> pa.Array:
        """Integers if the log had them, unless a name is none, as an unknown user's may be."""
        plain = pc.all(pc.match_substring_regex(names, r"^(0|-?[1-9]\d*)$"), min_count=0).as_py()
        with contextlib.suppress(pa.ArrowInvalid):
            return names.cast(pa.int64() if plain and role in self.integer_ids else pa.string())
        return names.cast(pa.string())

    def pack(self) -> dict[str, Any]:
        names = {name: pack_ids(getattr(self, name)) for name in ("user_ids", "item_ids")}
        return {"histories": self.histories, **names, "integer_ids": list(self.integer_ids)}

    @staticmethod
    def unpack(saved: dict[str, Any]) -> "Events":
        names = unpack_ids(saved["user_ids"]), unpack_ids(saved["item_ids"])
        return Events(saved["histories"].validate(), *names, tuple(saved["integer_ids"]))
