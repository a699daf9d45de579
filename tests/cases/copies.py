from functools import partial

import torch

import jagged
from harness import EVERY_KERNEL, Case, joined, offsets_of, rows
from jagged import JaggedTensor, ops

Copy = partial(Case, kernels=EVERY_KERNEL, copies=True)
CONTEXT = 2
DENSE = 2  # Items in each row of a dense side


def parts(*jts):
    return tuple(tensor for jt in jts for tensor in (jt.values, jt.offsets))


def stacked(like, *groups):
    return tuple(x for group in groups for x in (joined(group, like), offsets_of(group)))


def one(b):
    return b.values(), b.offsets()


def two(b):
    other = b.counts(4)
    return b.values(), b.offsets(), b.values(lengths=other), b.offsets(other)


def whole(b):
    other = b.counts(4)
    both = [m + n for m, n in zip(b.lengths, other, strict=True)]
    return b.values(lengths=both), b.offsets(), b.offsets(other)


def with_counts(b):
    return b.values(), b.offsets(), b.integers(b.counts(6))


def with_dense(b):
    return b.values(), b.offsets(), b.tensor(b.size, DENSE, *b.dims)


def concat_rows(left, right, context=0):
    return [torch.cat([r[:context], m, r[context:]]) for m, r in zip(left, right, strict=True)]


def split_rows(whole_rows, left_lengths, context=0):
    left, right = [], []
    for row, count in zip(whole_rows, left_lengths, strict=True):
        lead = min(context, len(row) - count)
        left.append(row[lead : lead + count])
        right.append(torch.cat([row[:lead], row[lead + count :]]))
    return left, right


def concat_oracle(x, ox, y, oy, context=0):
    return joined(concat_rows(rows(x, ox), rows(y, oy), context), x)


def split_oracle(x, left, right, context=0):
    sides = split_rows(rows(x, left + right), left.diff().tolist(), context)
    return tuple(joined(side, x) for side in sides)


def l2_oracle(x, offsets, targets):
    pairs = zip(offsets.diff().tolist(), targets.tolist(), strict=True)
    old = [max(0, length - 3 - CONTEXT - count) for length, count in pairs]
    return stacked(x, *split_rows(rows(x, offsets), old, CONTEXT))


def cut(x, offsets, counts, piece):
    return [piece(row, n) for row, n in zip(rows(x, offsets), counts.tolist(), strict=True)]


def head(row, n):
    return row[:n]


def tail(row, n):
    return row[max(len(row) - n, 0) :]


def kept(x, offsets, counts):
    return {"total": int(offsets.diff().minimum(counts).sum())}


def longest(offsets):
    return max(offsets.diff().tolist(), default=0)


def pad_oracle(x, offsets, side, length=None, fill=0):
    length = longest(offsets) if length is None else length
    padded = []
    for row in rows(x, offsets):
        row = (tail if side == "left" else head)(row, length)
        padding = x.new_full((length - len(row), *x.shape[1:]), fill)
        padded.append(torch.cat([padding, row] if side == "left" else [row, padding]))
    return joined(padded, x).reshape(len(padded), length, *x.shape[1:])


def unpad_oracle(dense, lengths, side):
    piece = tail if side == "left" else head
    unpadded = [piece(row, n) for row, n in zip(dense, lengths.tolist(), strict=True)]
    return stacked(dense.flatten(0, 1), unpadded)


def padded(b):
    room = max(b.lengths, default=0) + 1
    return b.values(lengths=[room] * b.size).reshape(b.size, room, *b.dims)


def picks(b):
    return b.values(), b.offsets(), b.integers(b.counts(max(b.size - 1, 0)) * 2)


def select_oracle(x, offsets, indices):
    every = rows(x, offsets)
    return stacked(x, [every[index] for index in indices.tolist()])


def padding_cases(side):
    return [
        Copy(
            f"to_padded_{side}",
            one,
            lambda x, o, kernel: JaggedTensor(x, o).to_padded(4, 1, side, kernel=kernel),
            lambda x, o: pad_oracle(x, o, side, 4, 1),
        ),
        Copy(
            f"from_padded_{side}",
            lambda b: (padded(b), b.integers(b.lengths)),
            lambda x, n, kernel, **sizes: parts(
                JaggedTensor.from_padded(x, n, side, kernel=kernel, **sizes)
            ),
            lambda x, n: unpad_oracle(x, n, side),
            sizes=lambda x, n: {"total": int(n.sum())},
        ),
    ]


CASES = [
    Copy(
        "concat_2D_jagged",
        two,
        lambda x, ox, y, oy, kernel: ops.concat_2D_jagged(x, y, 1, 1, ox, oy, kernel),
        concat_oracle,
    ),
    Copy(
        "concat_2D_jagged_dense_left",
        with_dense,
        lambda x, o, y, kernel: ops.concat_2D_jagged(y.flatten(0, 1), x, DENSE, 1, None, o, kernel),
        lambda x, o, y: joined(concat_rows(y, rows(x, o)), x),
    ),
    Copy(
        "concat_2D_jagged_both_dense",
        lambda b: (b.values(lengths=[3] * b.size), b.tensor(b.size, DENSE, *b.dims)),
        lambda x, y, kernel: ops.concat_2D_jagged(x, y.flatten(0, 1), 3, DENSE, None, None, kernel),
        lambda x, y: joined(concat_rows(x.unflatten(0, (len(y), 3)), y), x),
    ),
    Copy(
        "concat",
        two,
        lambda x, ox, y, oy, kernel: parts(
            JaggedTensor(x, ox).concat(JaggedTensor(y, oy), kernel=kernel)
        ),
        lambda x, ox, y, oy: stacked(x, concat_rows(rows(x, ox), rows(y, oy))),
    ),
    Copy(
        "concat_dense",
        with_dense,
        lambda x, o, y, kernel: parts(JaggedTensor(x, o).concat(y, kernel=kernel)),
        lambda x, o, y: stacked(x, concat_rows(rows(x, o), y)),
    ),
    Copy(
        "split_2D_jagged",
        whole,
        lambda x, ol, o, kernel, **sizes: ops.split_2D_jagged(1, x, 1, 1, ol, o, kernel, **sizes),
        split_oracle,
        sizes=lambda x, ol, o: {"total_len_left": int(ol[-1]), "total_len_right": int(o[-1])},
    ),
    Copy(
        "split_2D_jagged_dense_right",
        lambda b: (b.values(lengths=[n + DENSE for n in b.lengths]), b.offsets()),
        lambda x, o, kernel: ops.split_2D_jagged(1, x, None, DENSE, o, None, kernel),
        lambda x, o: split_oracle(x, o, torch.arange(len(o)) * DENSE),
    ),
    Copy(
        "split",
        with_counts,
        lambda x, o, n, kernel, **sizes: parts(
            *JaggedTensor(x, o).split(n, kernel=kernel, **sizes)
        ),
        lambda x, o, n: stacked(x, cut(x, o, n, head), cut(x, o, n, lambda row, n: row[n:])),
        sizes=kept,
    ),
    Copy(
        "hstu_concat_l2_embeddings",
        two,
        lambda x, ox, y, oy, kernel: ops.hstu_concat_l2_embeddings(
            1, x, ox, 1, y, oy, CONTEXT, kernel
        ),
        partial(concat_oracle, context=CONTEXT),
    ),
    Copy(
        "hstu_split_l2_embeddings",
        whole,
        lambda x, old, l2, kernel, **sizes: ops.hstu_split_l2_embeddings(
            1, x, old, l2, CONTEXT, kernel, **sizes
        ),
        partial(split_oracle, context=CONTEXT),
        sizes=lambda x, old, l2: {"total_l2_len": int(l2[-1])},
    ),
    Copy(
        "split_l2",
        lambda b: (b.values(), b.offsets(), b.integers(b.counts(2))),
        lambda x, o, n, kernel, **sizes: parts(
            *JaggedTensor(x, o).split_l2(3, CONTEXT, n, kernel=kernel, **sizes)
        ),
        l2_oracle,
        sizes=lambda x, o, n: {"total": len(l2_oracle(x, o, n)[0])},
    ),
    Copy(
        "concat_l2",
        two,
        lambda x, ox, y, oy, kernel: parts(
            JaggedTensor(x, ox).concat_l2(JaggedTensor(y, oy), CONTEXT, kernel=kernel)
        ),
        lambda x, ox, y, oy: stacked(x, concat_rows(rows(x, ox), rows(y, oy), CONTEXT)),
    ),
    *padding_cases("left"),
    *padding_cases("right"),
    Copy(
        "to_padded_longest",
        one,
        lambda x, o, kernel, **sizes: JaggedTensor(x, o).to_padded(kernel=kernel, **sizes),
        lambda x, o: pad_oracle(x, o, "right"),
        sizes=lambda x, o: {"max_len": longest(o)},
    ),
    Copy(
        "pack_sequence",
        lambda b: (padded(b), b.offsets()),
        lambda x, o, kernel, **sizes: ops.pack_sequence(x, o, kernel=kernel, **sizes),
        lambda x, o: unpad_oracle(x, o.diff(), "left")[0],
        sizes=lambda x, o: {"total": int(o[-1])},
    ),
    Copy(
        "unpack_sequence",
        one,
        lambda x, o, kernel, **sizes: ops.unpack_sequence(x, o, kernel=kernel, **sizes),
        lambda x, o: pad_oracle(x, o, "left"),
        sizes=lambda x, o: {"desired_shape": (len(o) - 1, longest(o), *x.shape[1:])},
    ),
    Copy(
        "head",
        with_counts,
        lambda x, o, n, kernel, **sizes: parts(JaggedTensor(x, o).head(n, kernel=kernel, **sizes)),
        lambda x, o, n: stacked(x, cut(x, o, n, head)),
        sizes=kept,
    ),
    Copy(
        "tail",
        one,
        lambda x, o, kernel, **sizes: parts(JaggedTensor(x, o).tail(3, kernel=kernel, **sizes)),
        lambda x, o: stacked(x, [tail(row, 3) for row in rows(x, o)]),
        sizes=lambda x, o: kept(x, o, torch.tensor(3)),
    ),
    Copy(
        "select",
        picks,
        lambda x, o, i, kernel, **sizes: parts(
            JaggedTensor(x, o).select(i, kernel=kernel, **sizes)
        ),
        select_oracle,
        sizes=lambda x, o, i: {"total": int(o.diff()[i].sum())},
    ),
    Copy(
        "from_lengths",
        lambda b: (b.values(), b.integers(b.lengths)),
        lambda x, n, kernel, **sizes: parts(
            JaggedTensor.from_lengths(x, n, kernel=kernel, **sizes)
        ),
        lambda x, n: stacked(x, x.split(n.tolist()) if len(n) else []),
        sizes=lambda x, n: {"check": False},
    ),
    Copy(
        "cat",
        two,
        lambda x, ox, y, oy, kernel: parts(jagged.cat([JaggedTensor(x, ox), JaggedTensor(y, oy)])),
        lambda x, ox, y, oy: stacked(x, rows(x, ox) + rows(y, oy)),
        kernels=EVERY_KERNEL[-1:],
    ),
]
