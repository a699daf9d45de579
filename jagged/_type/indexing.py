"""`jt[rows, places, *within_items]`, by way of the methods that pick rows and items."""

import dis
import operator
import sys
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .arguments import index_tensor, is_array
from .pointwise import Pair
from .tracing import assume, defer, is_concrete, is_number, may_be_jagged, require

_READ = "BINARY_SUBSCR" if sys.version_info < (3, 14) else "BINARY_OP"
_SUBSCRIPTS = (dis.opmap[_READ], dis.opmap["STORE_SUBSCR"])
_GETITEMS = (Tensor.__getitem__, operator.getitem, "__getitem__")
# What a mode, such as export's, and FX's interpreter call the function that they pass on
_PASSED_ON = {"__torch_function__": "func", "call_function": "target", "call_method": "target"}
_RETRACE = "this index was traced for another number of axes; give jagged.trace example_args"


def refuse_to_be_a_tuple() -> None:
    """Fail `__len__` when a subscript calls it, as `table[ids]` does.

    Torch takes an index that has a length below 32 and holds tensors for a tuple of indices, one
    for each axis, before it looks for `__torch_function__`. Without a length, it does look.
    """
    if torch.compiler.is_dynamo_compiling() or (frame := sys._getframe(1).f_back) is None:
        return
    code = frame.f_code
    if code.co_name in _PASSED_ON:
        subscript = frame.f_locals.get(_PASSED_ON[code.co_name]) in _GETITEMS
    else:
        # FX spells a buffer's subscript as a call of `__getitem__`.
        names = code.co_names
        called = ("__getitem__" in names or "getitem" in names) and "len" not in names
        subscript = called or code.co_code[frame.f_lasti] in _SUBSCRIPTS
    if subscript:
        raise TypeError("a JaggedTensor is one index, not a tuple of them")


def index(jt: Any, key: Any) -> Any:
    keys = key if isinstance(key, tuple) else (key,)
    for part in keys:
        if may_be_jagged(part):
            return defer(operator.getitem, part, jt, key)
    if keys and isinstance(keys[0], Pair):  # A mask stands for the batch and the jagged axis.
        return _within_items(jt.filter(keys[0]), keys[1:])
    rows, places, rest = _by_axis(jt, keys)
    if _is_one(rows):
        row = _row(jt, rows)
        return row if _is_all(places) and not rest else row[(places, *rest)]
    jt = _within_items(jt, rest)
    jt = jt if _is_all(rows) else _rows(jt, rows)
    if _is_all(places):
        return jt
    return _slice(jt, places) if isinstance(places, slice) else _place(jt, places)


def _is_all(key: Any) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None and key.step is None


def _is_one(key: Any) -> bool:
    """Whether `key` is a single integer."""
    if isinstance(key, Proxy):
        return is_number(key.node) or not assume(key.dim() > 0, _RETRACE)  # type: ignore[operator]
    if isinstance(key, Tensor) or is_array(key):
        return key.ndim == 0
    if key is None or isinstance(key, (slice, list, tuple, range)):
        return False
    return isinstance(key, (int, torch.SymInt)) or hasattr(key, "__index__")


def _by_axis(jt: Any, keys: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    """The keys for the batch, for the jagged axis, and for an item's own axes."""
    lead = next((i for i, key in enumerate(keys[:2]) if key is ...), None)
    if lead is None:
        keys = (*keys, *[slice(None)] * (2 - len(keys)))
    else:
        before, after = keys[:lead], keys[lead + 1 :]
        used = sum(key is not None for key in after)
        if not used or assume(jt.values.dim() > used, _RETRACE):
            keys = (*before, *[slice(None)] * (2 - lead), ..., *after)
        elif not lead and assume(jt.values.dim() == used, _RETRACE):
            keys = (slice(None), *after)
        else:
            keys = (*before, *after)
    if keys[0] is None or keys[1] is None:
        raise IndexError("None can only add an axis to the items, as in jt[..., None]")
    return keys[0], keys[1], keys[2:]


def _within_items(jt: Any, keys: tuple[Any, ...]) -> Any:
    if not keys or (len(keys) == 1 and keys[0] is ...):
        return jt
    if any(isinstance(key, Pair) for key in keys):
        raise TypeError("a jagged mask must be the first index, as in jt[mask]")
    plain = (slice, int, type(None), type(...))
    listed = [key for key in keys if not isinstance(key, plain) and not _is_one(key)]
    if len(listed) > 1:  # Torch may move their axis in front of the items'.
        raise IndexError("only one of an item's axes can take a list of indices; see map()")
    used = sum(key is not None and key is not ... for key in keys)
    for key in listed:
        if isinstance(key, Tensor) and key.dtype == torch.bool:
            used += key.ndim - 1
    require(jt.values.dim() > used, IndexError, "too many indices for this JaggedTensor")
    return jt._rewrap(jt.values[(slice(None), *keys)], jt.offsets)


def _row(jt: Any, row: Any) -> Tensor:
    if not is_concrete(jt.offsets):
        start = jt.offsets[:-1][row]
        return jt.values.narrow(0, start.item(), jt.lengths[row].item())
    row, batch = operator.index(row), jt.batch_size
    if not -batch <= row < batch:
        raise IndexError(f"row must lie in [{-batch}, {batch}), got {row}")
    start, end = jt.offsets[row % batch : row % batch + 2].tolist()
    return jt.values[start:end]


def _rows(jt: Any, rows: Any) -> Any:
    offsets, batch = jt.offsets, jt.batch_size
    if isinstance(rows, slice):
        return _row_range(jt, rows)
    rows = index_tensor(rows, offsets, bools=True)
    if isinstance(rows, Proxy) or isinstance(offsets, Proxy):  # Its dtype is not known.
        return jt.select(torch.arange(batch, device=offsets.device)[rows])
    if not isinstance(rows, Tensor):
        raise TypeError(
            "rows must be picked by an int, a slice, integers, bools or a jagged mask, got "
            f"{type(rows).__name__}"
        )
    rows = rows.to(offsets.device)
    if rows.dtype != torch.bool:
        return jt.select(torch.where((rows < 0) & (rows >= -batch), rows + batch, rows))
    if rows.ndim != 1 or (is_concrete(rows, offsets) and rows.shape[0] != batch):
        raise IndexError(f"a mask of rows must have shape [{batch}], got {list(rows.shape)}")
    return jt.select(rows.nonzero()[:, 0])


def _row_range(jt: Any, rows: slice) -> Any:
    if is_concrete(jt.values, jt.offsets):
        picked = range(jt.batch_size)[rows]
        if picked.step == 1:
            offsets = jt.offsets[picked.start : picked.start + len(picked) + 1]
            start, end = offsets[:: max(len(picked), 1)].expand(2).tolist()
            return jt._rewrap(jt.values[start:end], offsets - start)
    # Each row becomes an item of a single row. Slicing a tensor would bind the graph to its size.
    batch, device = jt.batch_size, jt.offsets.device
    ids = jt._rewrap(torch.arange(batch, device=device), torch.arange(2, device=device) * batch)
    return jt.select(_slice(ids, rows).values)


def _slice(jt: Any, places: slice) -> Any:
    start, stop, step = places.start, places.stop, 1 if places.step is None else places.step
    if not isinstance(step, (int, Integral)):
        raise TypeError(f"a slice's step must be an int, got {type(step).__name__}")
    if step == 0:
        raise ValueError("a slice's step must not be 0")
    if step < 0:
        jt, step = jt.flip(), -step
        start, stop = (None if end is None else -1 - end for end in (start, stop))
    if start is not None or stop is not None:
        jt = jt.slice(0 if start is None else start, stop)
    return jt if step == 1 else jt.filter(jt.positions() % step == 0)


def _place(jt: Any, place: Any) -> Tensor:
    """`jt[:, i]`: the item at one place in every row, `[B, *dims]`."""
    if not _is_one(place):
        raise TypeError(
            f"the jagged axis takes an int or a slice, got {type(place).__name__}; jt[mask] "
            "filters, and gather() takes places for each row"
        )
    lengths = jt.lengths
    ends = torch.arange(jt.offsets.size(0), dtype=lengths.dtype, device=lengths.device)
    return jt.gather(jt._rewrap(lengths * (place < 0) + place, ends)).values
