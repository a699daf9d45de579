import torch

from harness import Case
from jagged.ops import hc_split_sinkhorn


def oracle(mixes, scale, base, n, iters, eps):
    sizes = [n, n, n * n]
    parts = zip(mixes.split(sizes, -1), scale, base.split(sizes), strict=True)
    pre, post, comb = (x * factor + shift for x, factor, shift in parts)
    comb = comb.unflatten(-1, (n, n)).softmax(-1) + eps
    comb = comb / (comb.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return torch.sigmoid(pre) + eps, 2 * torch.sigmoid(post), comb


def sinkhorn_case(n, iters, eps=1e-6):
    return Case(
        "hc_split_sinkhorn",
        lambda b: (b.values(n * (n + 2)), b.tensor(3), b.tensor(n * (n + 2))),
        lambda *tensors, kernel: hc_split_sinkhorn(*tensors, n, iters, eps, kernel),
        lambda *tensors: oracle(*tensors, n, iters, eps),
    )


# Few rounds keep the interpreter quick. test_sinkhorn.py has the other settings.
CASES = [sinkhorn_case(4, 3)]
