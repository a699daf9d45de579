"""examples/serve.py, on a graph like the one that train_hstu.py saves."""

import re

import pytest
import torch

import jagged
import serve
from harness import DEVICE
from jagged.modules import NextItemModel


def test_it_scores_as_the_model_does_and_prints_latency(tmp_path, capsys):
    model = NextItemModel(30, 8, num_layers=1, head_dim=8).eval()
    torch.save(jagged.trace(model), tmp_path / "model.pt")
    serve.main([str(tmp_path / "model.pt"), "--requests", "3"])
    output = capsys.readouterr().out
    assert len(re.findall(r"p50 [\d.]+ ms, p99 [\d.]+ ms", output)) == 1 + (DEVICE == "cuda")
    torch.manual_seed(0)
    *request, candidates = serve.random_request(30)
    best = model(*request)[0, candidates[0]].max().item()
    assert float(re.search(r"best: item \d+ \((\S+?)\)", output)[1]) == pytest.approx(
        best, abs=1e-3
    )


def test_a_file_of_another_kind_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot load .*missing"):
        serve.main([str(tmp_path / "missing")])
    torch.save({}, tmp_path / "weights.pt")
    with pytest.raises(SystemExit, match=r"must hold a graph from train_hstu\.py, got a dict"):
        serve.main([str(tmp_path / "weights.pt")])
