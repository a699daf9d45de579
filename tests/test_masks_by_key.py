"""The masks that Hopper's kernel works out by key. Unlike that kernel, these run anywhere."""

import itertools

import pytest
import torch

from cases.attention import visible
from harness import DEVICE

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from jagged.ops._triton.attention.mask import in_line_spans, spans_seeing  # noqa: E402
from jagged.ops._triton.attention.operands import Rows  # noqa: E402


@triton.jit
def who_sees(seen, lines, length, first, CAUSAL: tl.constexpr, LINES: tl.constexpr):
    """Each line is a key, its row's history, a window and a context. Columns are 64 queries."""
    line, columns = tl.arange(0, LINES)[:, None], tl.arange(0, 64)[None, :]
    own = lines + 4 * line
    rows = Rows(None, None, None, None, 0, 0, 0, tl.load(own + 2), tl.load(own + 3))
    spans = spans_seeing(rows, tl.load(own), length, tl.load(own + 1), CAUSAL)
    tl.store(seen + 64 * line + columns, in_line_spans(spans, first, columns))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("length", "counts"), [(6, range(8)), (140, (0, 63, 66))], ids=["every mask", "three tiles"]
)
def test_against_the_pairs_of_the_manual(causal, length, counts):
    masks = [mask for mask in itertools.product(counts, repeat=3) if mask[0] <= length]
    expected = torch.cat([visible(length, causal, *mask).T for mask in masks])
    lines = torch.tensor(
        [(key, length - targets, *rest) for targets, *rest in masks for key in range(length)],
        dtype=torch.int32,
    )
    tiles = []
    for first in range(0, length, 64):
        parts = []
        for some in lines.split(256):
            padded = torch.nn.functional.pad(some, (0, 0, 0, 256 - len(some))).to(DEVICE)
            seen = torch.empty(256, 64, dtype=torch.bool, device=DEVICE)
            who_sees[(1,)](seen, padded, length, first, causal, 256)
            parts.append(seen[: len(some)].cpu())
        tiles.append(torch.cat(parts))
    assert torch.equal(torch.cat(tiles, 1)[:, :length], expected)
