"""Norms of items on Triton. The PyTorch back end says what each computes."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.backend import interpreting
from .._core.dropout import Dropout
from .._core.tensors import contiguous
from .._norms import LAYER_NORM, Form
from .._pytorch.norms import Pair
from .launch import KNOWN_TRITON, Constants, Launcher, cdiv, power_of_two, processors
from .norms_kernels import (
    add_sums_kernel,
    gate_backward_kernel,
    gate_kernel,
    normalize_backward_kernel,
    normalize_kernel,
)
from .tiles import suits_tma

# For each kernel, the elements of a tile and of a thread.
_SHARES = {
    normalize_kernel: (1024, 16),
    gate_kernel: (1024, 16),
    normalize_backward_kernel: (1024, 16),
    gate_backward_kernel: (512, 8),
}
_PROGRAMS_PER_PROCESSOR = 24  # In a backward, where each program leaves one partial sum.
_REGISTERS = 128  # With more, those programs would not run in whole waves.
_SUMMED_COLUMNS = 8
_WIDEST_GATED = 768  # Beyond it, a matmul that gates its own operand loses more than it saves.


@functools.cache
def _sum_constants(count: int) -> Constants:
    return Constants(COUNT=count, LINES=1024, COLUMNS=_SUMMED_COLUMNS, num_warps=8)


@functools.cache
def _constants(kernel: Launcher, whole: int, groups: int, form: Form, **layout: int) -> Constants:
    width = whole // groups
    wide, (tile, thread) = power_of_two(width), _SHARES[kernel]
    lines = min(max(tile // wide, 1), 64)
    warps = min(max(lines * wide // (32 * thread), 1), 16)
    norm = dict(GROUPS=groups * (form.norm == "group"), CENTER=form.norm != "rms", EPS=form.eps)
    return Constants(LINES=lines, WIDTH=width, WIDE=wide, **norm, **layout, num_warps=warps)


def _plan(
    kernel: Launcher, x: Tensor, weight: Tensor | None, form: Form, **layout: int
) -> tuple[int, Constants]:
    """The number of tiles, and the kernel's constants."""
    groups = form.groups(weight)
    tiling = _constants(kernel, int(x.shape[1]), int(groups), form, **layout)
    return cdiv(x.shape[0] * groups, tiling["LINES"]), tiling


def _run_backward(
    kernel: Launcher,
    tensors: tuple[Tensor | None, ...],
    x: Tensor,
    affine: Pair,
    form: Form,
    *scalars: float,
    **layout: int,
) -> Pair:
    """Run the backward of a norm of x, and add up its programs' sums in a fixed order."""
    tiles, tiling = _plan(kernel, x, affine[0], form, **layout)
    groups = tiling["GROUPS"] or 1
    # With a multiple of the groups, each line of a program's tiles stays in one group.
    programs = cdiv(min(tiles, _PROGRAMS_PER_PROCESSOR * processors(x)), groups) * groups
    sums, width = None, x.shape[1]
    if affine[0] is not None or affine[1] is not None:
        lines = tiling["LINES"] * programs // groups
        shape = (2, lines, groups) if tiling["GROUPS"] else (2, programs, width)
        sums = x.new_empty(shape, dtype=torch.float32)
    kernel.launch(programs, (*tensors, sums, x.shape[0], *scalars), tiling)
    if sums is None:
        return None, None
    _, shares, count = sums.shape
    d_weight, d_bias = (None if part is None else part.new_empty(count) for part in affine)
    arguments = (sums, d_weight, d_bias, shares)
    add_sums_kernel.launch(2 * cdiv(count, _SUMMED_COLUMNS), arguments, _sum_constants(count))
    return d_weight, d_bias


def normalize(
    normed: Tensor,
    out: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form = LAYER_NORM,
) -> None:
    tiles, tiling = _plan(normalize_kernel, x, weight, form)
    arguments = (normed, out, x, *contiguous(weight, bias, shift), x.shape[0])
    normalize_kernel.launch(tiles, arguments, tiling)


def normalize_backward(
    dx: Tensor,
    normed: Tensor,
    grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    form: Form = LAYER_NORM,
    learned: bool = True,
) -> Pair:
    tensors = (dx, normed, grad, x, *contiguous(weight, bias))
    return _run_backward(
        normalize_backward_kernel,
        tensors,
        x,
        (weight, bias) if learned else (None, None),
        form,
        NORMED_STRIDE=int(normed.stride(0)),
    )


def gate(
    gated: Tensor,
    uvqk: Tensor,
    a: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout: Dropout,
    form: Form = LAYER_NORM,
) -> None:
    stride, concat = int(uvqk.stride(0)), bool(gated.shape[1] > a.shape[1])
    tiles, tiling = _plan(gate_kernel, a, weight, form, GATE_STRIDE=stride, CONCAT=concat)
    tensors = (gated, uvqk, a, *contiguous(weight, bias), dropout.seed)
    gate_kernel.launch(tiles, (*tensors, a.shape[0], dropout.threshold, dropout.gain), tiling)


def gated_matmul_for(x: Tensor, matrix: Tensor, projected: int) -> Callable[..., None] | None:
    """`gated_matmul`, if it takes a production layer with this x, output matrix and projection."""
    hidden, dim = matrix.shape[0] // 3, matrix.shape[1]
    if hidden % 64 or dim % 256 or projected % 8 or max(hidden, dim) > _WIDEST_GATED:
        return None
    if x.element_size() != 2 or not KNOWN_TRITON or interpreting() or not suits_tma(x, matrix):
        return None
    return importlib.import_module(f"{__package__}.gated_matmul").gated_matmul


def gate_backward(
    buffer: Tensor,
    da: Tensor,
    gated_width: int,
    uvqk: Tensor,
    a: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout: Dropout,
    form: Form = LAYER_NORM,
    grad: Tensor | None = None,
) -> Pair:
    layout = dict(D_GATE_STRIDE=int(buffer.shape[1]), GATE_STRIDE=int(uvqk.stride(0)))
    layout["CONCAT"] = bool(gated_width > a.shape[1])
    if layout["CONCAT"] and grad is None:
        layout["maxnreg"] = _REGISTERS
    tensors = (buffer, da, grad, uvqk, a, *contiguous(weight, bias), dropout.seed)
    scalars = (dropout.threshold, dropout.gain)
    return _run_backward(gate_backward_kernel, tensors, a, (weight, bias), form, *scalars, **layout)
