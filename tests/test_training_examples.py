"""The two training examples, briefly."""

import re

import numpy as np
import pytest
import torch

import logs
import train_hstu
import train_ranking
from jagged import JaggedTensor
from jagged.modules import NextItemModel


def write_log(path, events):
    path.write_text("user,item,rating,timestamp\n" + "".join(f"{event}\n" for event in events))
    return ["--data", str(path)]


def test_next_item_training_beats_popularity_and_saves_its_graph(tmp_path, capsys):
    train_hstu.main(["--epochs", "10", "--save", str(tmp_path / "model.pt")])
    lines = capsys.readouterr().out.splitlines()
    assert "synthetic" in lines[0]
    hit_rate = float(re.fullmatch(r"HR@10 (0\.\d{4}) NDCG@10 0\.\d{4}", lines[-1])[1])
    assert hit_rate > 1.5 * float(re.search(r"hit rate ([\d.]+)", lines[-2])[1])
    graph = torch.load(tmp_path / "model.pt", weights_only=False)
    items, offsets = torch.tensor([3, 1, 4]), torch.tensor([0, 1, 3])
    assert graph(items, offsets, items, offsets, torch.tensor([9, 9])).shape[0] == 2


def test_a_request_holds_only_the_users_latest_earlier_events():
    log = logs.synthetic_log(0)
    positions = log.lengths.cumsum() - 1
    requests = train_hstu.Requests(log, positions, 6, torch.device("cpu"))
    for user, (items, times, asked, target) in enumerate(
        zip(*requests.batch(*requests.plan(shuffle=False)[0]), strict=True)
    ):
        assert [*items, target] == log.items[log.users == user][-7:].tolist()
        assert [*times, asked] == log.times[log.users == user][-7:].tolist()


def training_requests(device):
    log = logs.synthetic_log(0)
    model = NextItemModel(len(log.item_ids), 8, head_dim=8, max_len=6, num_negatives=4, dropout=0)
    return model.to(device), train_hstu.Requests(log, log.lengths.cumsum() - 1, 6, device)


@pytest.fixture
def fixed_negatives(monkeypatch):
    def first_items(like, high):
        return torch.arange(like.shape[1], device=like.device).expand_as(like)

    monkeypatch.setattr(torch, "randint_like", first_items)


def test_fillers_fix_the_shapes_and_leave_the_loss_alone(fixed_negatives):
    model, requests = training_requests(torch.device("cpu"))
    for plain, (rows, total) in zip(requests.plan(False), requests.plan(False, True), strict=True):
        assert len(rows) == 136 and total % 48 == 0
        padded = model.loss(*requests.batch(rows, total), weights=rows < requests.count)
        torch.testing.assert_close(padded, model.loss(*requests.batch(*plain)))


@pytest.mark.gpu
def test_cuda_graphs_train_as_eager_steps_do(fixed_negatives):
    tables = []
    for epochs, graphs in ((0, False), (5, False), (5, True)):
        torch.manual_seed(0)
        model, requests = training_requests(torch.device("cuda"))
        train_hstu.train(model, requests, epochs, graphs)
        tables.append(model.item_table.detach())
    start, eager, replayed = tables
    assert (replayed - eager).norm() < 0.01 * (eager - start).norm()


@pytest.mark.gpu
def test_training_runs_the_triton_kernels():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        train_hstu.train(*training_requests(torch.device("cuda")), epochs=1, graphs=False)
    ran = {event.name for event in profile.events()}
    assert {"query_kernel", "key_kernel", "_sampled_forward", "_sampled_backward"} <= ran


def test_seen_items_are_never_recommended():
    requests = train_hstu.Requests(logs.synthetic_log(0), np.array([1, 2]), 6, torch.device("cpu"))
    seen = JaggedTensor.from_lengths(torch.tensor([2, 0, 1]), [1, 2])
    best = train_hstu.recommend(lambda *_: torch.arange(3.0).repeat(2, 1), requests, seen)
    assert best.tolist() == [[1, 0, -1], [2, -1, -1]]
    assert train_hstu.metrics(best, torch.tensor([0, 1])) == pytest.approx((0.5, 0.5 / np.log2(3)))


def test_ranking_learns(capsys):
    train_ranking.main(["--epochs", "4"])
    last = capsys.readouterr().out.splitlines()[-1]
    assert float(re.fullmatch(r"AUC (0\.\d{4}) item-mean AUC 0\.\d{4}", last)[1]) > 0.7


def test_auc_counts_ties_as_half():
    liked = np.array([False, True, False, True])
    assert train_ranking.auc(np.array([1, 2, 2, 3]), liked) == 3.5 / 4


def test_a_tiny_log_with_short_histories(tmp_path, capsys):
    events = ["a,x,5,1", "b,x,1,1", "b,y,2,2", "c,x,4,1", "c,y,3,2", "c,z,5,3"]
    train_hstu.main([*write_log(tmp_path / "log.csv", events), "--epochs", "1"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("HR@10 1.0000")


@pytest.mark.parametrize("example", [train_hstu, train_ranking])
def test_bad_input_exits_with_a_message(example, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"some user must have \d events or more, got 2"):
        example.main(write_log(tmp_path / "log.csv", ["a,x,5,1", "a,y,1,2"]))
    for flag, value in (("--epochs", "-1"), *(("--device", x) for x in ("tpu", "cpu:", "cuda:99"))):
        with pytest.raises(SystemExit):
            example.main([flag, value])
        assert re.search(f"argument {flag}: .*got {value}", capsys.readouterr().err)
