"""Concat, split, L2, padding and unpadding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from jagged import JaggedTensor, Kernel, ops

from ..workloads import DEVICE, DTYPE, Bench, Call, Peer, Row, lengths, rows, size

CONTEXT = 4


def _gr(name: str, *args: object) -> Call:
    from generative_recommenders.ops.triton import triton_jagged_tensors

    return partial(getattr(triton_jagged_tensors, name), *args)


def _fbgemm(name: str, *args: object) -> Call:
    import fbgemm_gpu  # noqa: F401

    return partial(getattr(torch.ops.fbgemm, name), *args)


def _fbgemm_unpad(dense: torch.Tensor, offsets: torch.Tensor, total: int) -> Call:
    call = _fbgemm("dense_to_jagged", dense, [offsets], total)
    return Peer(call, lambda: call()[0])


def _fla(name: str, *args: object) -> Call:
    from fla.ops.utils import pack

    return partial(getattr(pack, name), *args)


def join(op: str, workload: str, width: int, dtype: torch.dtype = DTYPE) -> Bench:
    counts = lengths(workload)
    more = np.random.RandomState(1).randint(1, 3 if workload == "tiny" else 33, len(counts))
    context = CONTEXT if "l2" in op else 0
    more = more.clip(min=context)  # gr reads past a row that is shorter than its context.
    a, b = rows(counts, width, dtype=dtype), rows(more, width, dtype=dtype)
    whole = a.concat(b).values
    most, offsets = (int(counts.max()), int(more.max())), (a.offsets, b.offsets)
    totals = len(a.values), len(b.values)
    ours: Callable[..., Any]
    plain: tuple[object, ...]
    multirow: tuple[object, ...]
    if op == "concat":
        ours = partial(ops.concat_2D_jagged, a.values, b.values, *most, *offsets)
    elif op == "l2 concat":
        sides = (most[0], a.values, a.offsets, most[1], b.values, b.offsets)
        ours = partial(ops.hstu_concat_l2_embeddings, *sides, context)
    elif op == "split":
        ours = partial(ops.split_2D_jagged, 0, whole, *most, *offsets, total_len_left=totals[0])
    else:
        ours = partial(
            ops.hstu_split_l2_embeddings, 0, whole, *offsets, context, total_l2_len=totals[1]
        )
    if "concat" in op:
        name, args = "triton_concat_2D_jagged", (a.values, b.values)
        plain, multirow = (*args, *most, *offsets), (*args, *offsets, *most)
    else:
        name = "triton_split_2D_jagged"
        plain = multirow = (whole, *totals, *most, *offsets)
    peers: dict[str, Callable[[], Call]] = {"gr": partial(_gr, name, sum(most), *plain, context)}
    if not context:
        peers["gr multirow"] = partial(_gr, f"{name}_multirow", sum(most), *multirow)
    if DEVICE == "cpu":
        peers = {"fbgemm, as our back end": lambda: partial(ours, kernel=Kernel.FBGEMM)}
        if op == "concat":
            cat = partial(torch.cat, [a.values, b.values])  # The same items, in another order
            peers["torch cat of the same bytes"] = lambda: Peer(
                cat, lambda: cat().amax(0), lambda: whole.amax(0)
            )
    other = Kernel.PYTORCH if DEVICE == "cuda" else Kernel.FBGEMM
    return Bench(ours, partial(ours, kernel=other), 2 * size(whole), peers=peers)


def _kept(jt: JaggedTensor, longest: int) -> torch.Tensor:
    return torch.arange(longest, device=DEVICE) < jt.lengths[:, None]


def to_padded(workload: str, width: int, dtype: torch.dtype = DTYPE) -> Bench:
    counts = lengths(workload)
    jt, longest = rows(counts, width, dtype=dtype), int(counts.max())
    shape = torch.Size((len(counts), longest, width))

    def masked() -> torch.Tensor:
        return jt.values.new_zeros(shape).index_put_((_kept(jt, longest),), jt.values)

    peers = {
        "fbgemm": lambda: _fbgemm(
            "jagged_to_padded_dense", jt.values, [jt.offsets], [longest], 0.0
        ),
        "fla": lambda: _fla("unpack_sequence", jt.values, jt.offsets, "right", shape),
        "torch": lambda: masked,
    }
    moved = size(jt.values) + shape.numel() * dtype.itemsize
    return Bench(partial(jt.to_padded, longest), masked, moved, peers=peers)


def from_padded(workload: str, width: int, dtype: torch.dtype = DTYPE) -> Bench:
    jt = rows(lengths(workload), width, dtype=dtype)
    dense, counts, total = jt.to_padded(), jt.lengths, len(jt.values)
    peers = {
        "fbgemm": lambda: _fbgemm_unpad(dense, jt.offsets, total),
        "fla": lambda: _fla("pack_sequence", dense, jt.offsets, "right"),
        "torch": lambda: lambda: dense[_kept(jt, dense.shape[1])],
    }
    return Bench(
        lambda: JaggedTensor.from_padded(dense, counts, total=total).values,
        lambda: jt.values,
        2 * size(jt.values),
        peers=peers,
    )


def pack(workload: str, width: int) -> Bench:
    jt = rows(lengths(workload), width)
    dense = jt.to_padded(side="left")
    ours = partial(ops.pack_sequence, dense, jt.offsets, total=len(jt.values))
    peers = {
        "fla": lambda: _fla("pack_sequence", dense, jt.offsets, "left"),
        "torch": lambda: lambda: dense[_kept(jt, dense.shape[1]).flip(1)],
    }
    return Bench(ours, lambda: jt.values, 2 * size(jt.values), peers=peers)


_OPS: dict[str, Callable[..., Bench]] = {
    **{op: partial(join, op) for op in ("concat", "split", "l2 concat", "l2 split")},
    "to_padded": to_padded,
    "from_padded": from_padded,
    "pack_sequence": pack,
}


def _row(
    op: str, workload: str, width: int, target: float | None = None, suite: str = "table"
) -> Row:
    build = partial(_OPS[op], workload, width)
    return Row(f"{op} {workload} d{width}", build, target, suite, wall=workload == "serving")


ROWS = [
    _row("concat", "uniform", 128, 106),
    _row("concat", "uniform", 512, 390),
    _row("concat", "skewed", 128, 38),
    _row("concat", "skewed", 512, 118),
    _row("split", "uniform", 128, 106),
    _row("split", "skewed", 128, 38),
    *(
        _row(op, workload, 128, round(1.1 * plain))
        for op in ("l2 concat", "l2 split")
        for workload, plain in (("uniform", 106), ("skewed", 38))
    ),
    _row("concat", "serving", 256, 35),
    _row("to_padded", "serving", 256, 30),
    _row("to_padded", "uniform", 128, 155),
    _row("to_padded", "skewed", 128, 800),
    _row("from_padded", "uniform", 128, 110),
    _row("from_padded", "skewed", 128, 38),
    _row("pack_sequence", "skewed", 128, 38),
    *(
        _row(op, workload, width, suite="unusual")
        for op in ("concat", "to_padded", "from_padded")
        for workload, width in (
            ("uniform", 1),
            ("uniform", 50),
            ("long", 4096),
            ("tiny", 64),
            ("tenfold", 128),
            ("movielens", 128),
        )
    ),
    _row("concat", "giant", 128, suite="unusual"),
    Row(
        "concat uniform d128 float32",
        partial(join, "concat", "uniform", 128, torch.float32),
        suite="unusual",
    ),
    *(
        _row(op, workload, 64, suite="cpu")
        for op in ("concat", "split", "l2 concat", "l2 split", "to_padded", "from_padded")
        for workload in ("uniform", "skewed")
    ),
]
