import torch

from harness import Case
from jagged.ops import sampled_softmax_loss


def oracle(queries, table, positives, negatives, temperature, normalize):
    if normalize:
        queries, table = (x / x.norm(dim=1, keepdim=True).clamp(min=1e-6) for x in (queries, table))
    losses = [queries[:0].sum(1) + table[:0].sum(1)]
    for query, positive, drawn in zip(queries, positives.tolist(), negatives.tolist(), strict=True):
        items = [positive, *(item for item in drawn if item != positive)]
        losses.append(-(table[items] @ query / temperature).log_softmax(0)[:1])
    return torch.cat(losses)


def sampled_case(items, samples, temperature, normalize, positions=lambda b: b.size):
    def inputs(b):
        count = positions(b)
        shapes = ((count,), (count, samples))
        ids = [b.integers(torch.randint(items, shape, generator=b.generator)) for shape in shapes]
        # A unit vector of width 1 is constant, so its gradient would be rounding noise alone.
        width = 4 if normalize and b.width == 1 else b.width
        return b.tensor(count, width), b.tensor(items, width), *ids

    def call(queries, *others, kernel):
        settings = {"temperature": temperature, "normalize": normalize, "kernel": kernel}
        return sampled_softmax_loss(queries, *others, **settings).to(queries.dtype)

    return Case("sampled_softmax_loss", inputs, call, lambda *x: oracle(*x, temperature, normalize))


# One position a row keeps the interpreter quick.
CASES = [sampled_case(200, 5, 0.5, True)]
