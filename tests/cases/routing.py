import torch

from harness import Case, joined
from jagged import ops, route

TOP_K, BLOCK, EXPERTS = 2, 4, 3


def layout(b):
    """MegaBlocks' arguments for `total` tokens and an expert for each row, and one more."""
    counts = torch.tensor([*b.lengths, 0]) * TOP_K
    padded = (counts + BLOCK - 1) // BLOCK * BLOCK
    indices = torch.randperm(b.total * TOP_K, generator=b.generator)
    parts = (indices, torch.repeat_interleave(counts), counts.cumsum(0), padded.cumsum(0))
    return tuple(map(b.integers, parts))


def lines(indices, bin_ids, bins, padded_bins):
    """Each assignment's line in the padded tensor."""
    starts, padded_starts = [0, *bins.tolist()], [0, *padded_bins.tolist()]
    found = [0] * len(indices)
    for s, (a, e) in enumerate(zip(indices.tolist(), bin_ids.tolist(), strict=True)):
        found[a] = padded_starts[e] + s - starts[e]
    return torch.tensor(found, dtype=torch.int64)


def gather_oracle(x, *plan):
    out = x.new_zeros(int(plan[-1][-1]), *x.shape[1:])
    return out.index_put((lines(*plan),), x.repeat_interleave(TOP_K, 0))


def scatter_inputs(b):
    plan = layout(b)
    room = plan[-1].diff(prepend=plan[-1].new_zeros(1)).tolist()
    return b.values(lengths=room), b.tensor(b.total * TOP_K), *plan


def weighted(terms, weights):
    terms = terms * weights.reshape(-1, *[1] * (terms.ndim - 1))
    return sum(terms[choice::TOP_K] for choice in range(TOP_K))


def route_inputs(b):
    experts = torch.randint(EXPERTS, (b.total, TOP_K), generator=b.generator)
    return b.values(), b.integers(experts), b.tensor(b.total, TOP_K)


def round_trip(x, experts, weights, kernel):
    routed, plan = route(x, experts, EXPERTS, block=BLOCK, kernel=kernel)
    return routed.values, routed.offsets, plan.combine(routed, weights, kernel=kernel)


def route_oracle(x, experts, weights):
    parts, offsets = [], [0]
    for expert in range(EXPERTS):
        tokens = x[(experts == expert).nonzero()[:, 0]]
        end = offsets[-1] + -(-len(tokens) // BLOCK) * BLOCK
        if expert == EXPERTS - 1:
            end = (experts.numel() + EXPERTS * (BLOCK - 1)) // BLOCK * BLOCK
        parts += [tokens, x.new_zeros(end - offsets[-1] - len(tokens), *x.shape[1:])]
        offsets.append(end)
    return joined(parts, x), torch.tensor(offsets), weighted(x.repeat_interleave(TOP_K, 0), weights)


CASES = [
    Case(
        "padded_gather",
        lambda b: (b.values(), *layout(b)),
        lambda x, *plan, kernel, **sizes: ops.padded_gather(x, *plan, TOP_K, kernel, **sizes),
        gather_oracle,
        sizes=lambda *tensors: {"total": int(tensors[-1][-1])},
    ),
    Case(
        "padded_scatter",
        scatter_inputs,
        lambda x, w, i, ids, *bins, kernel: ops.padded_scatter(x, i, ids, w, *bins, TOP_K, kernel),
        lambda x, weights, *plan: weighted(x[lines(*plan)], weights),
    ),
    Case("route", route_inputs, round_trip, route_oracle),
]
