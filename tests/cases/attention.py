import torch

from harness import Case, joined, rows
from jagged import Kernel, ops

ALPHA, SCALE = 0.4, 0.25


def visible(length, causal=True, targets=0, max_attn_len=0, contextual_len=0):
    """The mask of one row, pair by pair, as the manual defines it."""

    def rank(position):
        return max(position - contextual_len + 1, 0) if contextual_len else position

    last = rank(length - targets)
    ranks = [last if p >= length - targets else rank(p) for p in range(length)]

    def sees(i, j):
        apart = ranks[i] - ranks[j] if causal else abs(ranks[i] - ranks[j])
        near = 0 < apart <= (max_attn_len or length)
        return i == j or near or (i < contextual_len and ranks[j] < last)

    pairs = [sees(i, j) for i in range(length) for j in range(length)]
    return torch.tensor(pairs, dtype=torch.bool).view(length, length)


def attention_oracle(
    q,
    k,
    v,
    offsets,
    *,
    alpha,
    scale,
    num_targets=None,
    position_bias=None,
    time_bias=None,
    timestamps=None,
    query_times=None,
    query_offsets=None,
    **mask,
):
    ends = offsets if query_offsets is None else query_offsets
    results = []
    for b, (query, key, value) in enumerate(
        zip(rows(q, ends), rows(k, offsets), rows(v, offsets), strict=True)
    ):
        j = torch.arange(len(key))
        i = j[len(key) - len(query) :]
        logits = alpha * query.transpose(0, 1) @ key.permute(1, 2, 0)
        if position_bias is not None:
            reach = len(position_bias) // 2
            logits = logits + position_bias[(j - i[:, None]).clamp(-reach, reach) + reach]
        if time_bias is not None:
            gaps = (
                query_times[ends[b] : ends[b + 1], None] - timestamps[offsets[b] : offsets[b + 1]]
            )
            buckets = (gaps.abs().clamp(min=1).double().log() / 0.301).floor().clamp(0, 128)
            logits = logits + time_bias[buckets.long()]
        seen = visible(len(key), targets=0 if num_targets is None else int(num_targets[b]), **mask)
        weights = torch.where(seen[i], logits * logits.sigmoid(), 0)
        results.append(scale * (weights @ value.transpose(0, 1)).transpose(0, 1))
    return joined(results, v)


def within(b, most):
    return [min(count, length) for count, length in zip(b.counts(most), b.lengths, strict=True)]


def times(b, count):
    return 1_500_000_000 + torch.randint(40, (count,), generator=b.generator).cumsum(0) ** 2 % 10**7


def attention_case(name, extras=(), heads=2, dv=None, **options):
    """A case whose inputs are q, k, v, offsets and then the optional tensors named in `extras`."""

    def inputs(b):
        size = b.width if b.width <= 256 else b.width % 256
        asked = within(b, 40) if "query_offsets" in extras else b.lengths
        make = {
            "num_targets": lambda: b.integers(within(b, 40)),
            "query_offsets": lambda: b.offsets(asked),
            "position_bias": lambda: b.tensor(2 * 37 + 1),
            "time_bias": lambda: b.tensor(129),
            "timestamps": lambda: times(b, b.total),
            "query_times": lambda: times(b, sum(asked)),
        }
        qkv = (
            b.values(heads, size, lengths=asked),
            b.values(heads, size),
            b.values(heads, dv or size),
        )
        return *qkv, b.offsets(), *(make[extra]() for extra in extras)

    def keywords(tensors):
        return {
            "alpha": ALPHA,
            "scale": SCALE,
            **options,
            **dict(zip(extras, tensors, strict=True)),
        }

    return Case(
        name,
        inputs,
        lambda *x, kernel: ops.hstu_attention(*x[:4], kernel=kernel, **keywords(x[4:])),
        lambda *x: attention_oracle(*x[:4], **keywords(x[4:])),
        quadratic=True,
        syncing=(Kernel.PYTORCH,),
    )


BIAS = ("position_bias", "time_bias", "timestamps", "query_times")
CASES = [
    attention_case("hstu_attention"),
    attention_case(
        "hstu_attention_everything",
        ("num_targets", "query_offsets", *BIAS),
        dv=8,
        max_attn_len=9,
        contextual_len=3,
    ),
]
