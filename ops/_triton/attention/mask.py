"""Any mask inside a kernel, as each query's spans: it sees the places `[s0, s1)` and `[s2, s3)`."""

import triton
import triton.language as tl

from ..tiles import LANE_COLUMNS
from .operands import Rows


@triton.jit
def history_of(rows: Rows, index: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The place of a row's first candidate."""
    history = length
    if rows.num_targets is not None:
        targets = tl.maximum(tl.load(rows.num_targets + index), 0)
        history -= tl.minimum(targets, length).to(tl.int32)
    return history


@triton.jit
def _ranking(rows: Rows, length: tl.tensor, history: tl.tensor) -> tuple[tl.tensor, ...]:
    """A row's context and window, how far ranks lag behind places, and the candidates' rank."""
    context = tl.minimum(rows.context, length + 1).to(tl.int32)
    window = tl.where(rows.window > 0, tl.minimum(rows.window, length), length).to(tl.int32)
    shift = tl.maximum(context - 1, 0)
    return context, window, shift, tl.maximum(history - shift, 0)


@triton.jit
def _rank_spans(
    rows: Rows, place: tl.tensor, length: tl.tensor, history: tl.tensor, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """As `rank_spans` among the operators."""
    context, window, shift, last_rank = _ranking(rows, length, history)
    rank = tl.minimum(tl.maximum(place - shift, 0), last_rank)
    low = tl.where(rank > window, rank - window + shift, 0)
    if CAUSAL:
        high = place + 1
    else:
        high = tl.where(last_rank - rank > window, rank + window + shift + 1, length)
    high = tl.where(place < context, tl.maximum(high, history), high)
    apart = (place >= history) | (last_rank == 0)
    high = tl.where(apart, tl.where(last_rank > 0, history, 0), high)
    return low, high, tl.where(apart, tl.maximum(place, 0), 0), tl.where(apart, place + 1, 0)


@triton.jit
def spans_seeing(
    rows: Rows, key: tl.tensor, length: tl.tensor, history: tl.tensor, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The reverse of `_rank_spans`: the two spans of places whose queries see `key`."""
    context, window, shift, last_rank = _ranking(rows, length, history)
    rank = tl.minimum(tl.maximum(key - shift, 0), last_rank)
    low = key if CAUSAL else tl.where(rank > window, rank - window + shift, 0)
    high = tl.where(last_rank - rank > window, rank + window + shift + 1, length)
    apart = (key >= history) | (last_rank == 0)
    high = tl.where(apart, tl.where(last_rank > 0, history, 0), high)
    return low, high, tl.where(apart, key, 0), tl.where(apart, key + 1, context)


@triton.jit
def _given(entry: tl.tensor, length: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(entry, real, other=0), 0), length).to(tl.int32)


@triton.jit
def spans_of(
    rows: Rows,
    item: tl.tensor,
    place: tl.tensor,
    length: tl.tensor,
    history: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The spans of the queries that are these items of q. One at `length` or beyond has none."""
    real, none = place < length, place * 0
    if rows.spans is not None:
        entries = rows.spans + item.to(tl.int64) * 4
        s0, s1 = _given(entries, length, real), _given(entries + 1, length, real)
        return s0, s1, _given(entries + 2, length, real), _given(entries + 3, length, real)
    elif C.PLAIN:
        return none, tl.where(real, place + 1 if C.CAUSAL else length, 0), none, none
    else:
        s0, s1, s2, s3 = _rank_spans(rows, place, length, history, C.CAUSAL)
        return s0, tl.where(real, s1, 0), s2, tl.where(real, s3, 0)


@triton.jit
def visible(spans: tl.tensor, key: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether the places `key`, none of them negative, lie in `spans`. The two broadcast."""
    if C.PLAIN:
        return key < spans[1]
    else:
        return ((key >= spans[0]) & (key < spans[1])) | ((key >= spans[2]) & (key < spans[3]))


@triton.jit
def from_column(columns: tl.tensor, least: tl.tensor) -> tl.tensor:
    """`columns >= least` in a product's tile, at the cost of one comparison for each entry.

    `columns` is the range that numbers them, and a thread's differ by constants.
    """
    return (columns & (-1 - LANE_COLUMNS)) >= least - (columns & LANE_COLUMNS)


@triton.jit
def _bits_from(place: tl.tensor) -> tl.tensor:
    return (place * 0 - 1).to(tl.int64) << tl.minimum(tl.maximum(place, 0), 63).to(tl.int64)


@triton.jit
def in_line_spans(spans: tl.tensor, first: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Whether `first + columns` lies in each line's spans, in a product's tile.

    A thread turns a line's spans into a bit for each column, and then tests one for each entry.
    """
    tl.static_assert(columns.shape[1] <= 64)
    own = first + (columns & LANE_COLUMNS)
    bits = _bits_from(spans[0] - own) & ~_bits_from(spans[1] - own)
    bits |= _bits_from(spans[2] - own) & ~_bits_from(spans[3] - own)
    return (bits >> (columns & (-1 - LANE_COLUMNS)).to(tl.int64)) & 1 != 0
