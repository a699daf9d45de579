"""Small layers and inputs that the tests of the HSTU modules share."""

import torch

from harness import DEVICE, assert_matches
from jagged import JaggedTensor, Kernel
from jagged.modules import HSTULayer

DIM = 10
FORMS = ("production", "paper")
KERNELS = (Kernel.TRITON, Kernel.PYTORCH)


def make_layer(form="production", **options):
    """A layer whose parameters are all far enough from their initial values to matter."""
    layer = HSTULayer(DIM, 2, 4, 6, scale=0.25, form=form, max_distance=5, **options)
    for name, parameter in layer.named_parameters():
        torch.nn.init.normal_(parameter, 1 if "norm_weight" in name or "bias" in name else 0, 0.3)
    return layer.to(DEVICE)


def batch(lengths, dtype=torch.float32, dim=DIM):
    values = torch.randn(sum(lengths), dim, dtype=dtype, device=DEVICE, requires_grad=True)
    return JaggedTensor.from_lengths(values, lengths)


def times_of(x):
    """Timestamps and query times for the items of x."""
    return tuple(1_500_000_000 + torch.randint(300, (2, len(x.values)), device=DEVICE) ** 2)


def step(module, x, *args, forward=None):
    """The output, then the gradients of x and of every parameter."""
    out = (forward or module)(x, *args).values
    grad = torch.linspace(-1, 1, out.numel(), device=DEVICE).view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, (x.values, *module.parameters()), grad)


def assert_all_match(found, expected, dtype=torch.float32):
    for index, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_matches(actual, wanted, dtype, f"result {index}")
