"""Long training on batches of ever-changing shape."""

import pytest
import torch

from jagged import JaggedTensor
from jagged.modules import NextItemModel

pytestmark = pytest.mark.gpu
ITEMS, WARM_UP, STEPS = 5000, 2, 2000


def batch():
    lengths = torch.randint(0, 201, (int(torch.randint(2, 129, ())),)).index_fill(
        0, torch.tensor(0), 5
    )
    items = torch.randint(ITEMS, (int(lengths.sum()),))
    history = JaggedTensor.from_lengths(items, lengths).to("cuda")
    times = history.with_values(torch.randint(10**6, items.shape, device="cuda").cumsum(0))
    asked = torch.full(lengths.shape, 10**11, device="cuda")
    return history, times, asked, torch.randint(ITEMS, lengths.shape, device="cuda")


def test_memory_stays_flat_and_nothing_compiles(monkeypatch):
    import triton

    model = NextItemModel(ITEMS).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compiled, held = [], []
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            hook = lambda **event: compiled.append(event["repr"])  # noqa: E731
            monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
        model.loss(*batch()).backward()
        optimizer.step()
        optimizer.zero_grad()
        held.append(torch.cuda.memory_allocated())
    assert not compiled
    assert max(held[WARM_UP:]) <= held[WARM_UP - 1]
    assert all(parameter.isfinite().all() for parameter in model.parameters())
