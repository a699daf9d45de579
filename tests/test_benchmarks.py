"""The benchmark's harness, on made-up rows. Run as a script, this file is a worker for them."""

import json
import os
import sys

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import report, runner, worker, workloads
from benchmarks.rows import ALL
from benchmarks.workloads import Bench, Peer, Row


def doubling(factor=2):
    x = torch.arange(8.0, device=workloads.DEVICE)
    peers = {
        "absent": lambda: __import__("no_such_library"),
        "crashing": lambda: os._exit(1),
        "right": lambda: lambda: 2 * x,
        "wrong": lambda: lambda: 3 * x,
        "reversed": lambda: Peer(lambda: 2 * x.flip(0), lambda: (2 * x.flip(0)).flip(0)),
        "reversed and wrong": lambda: Peer(x.neg, x.neg, lambda: x),
        "slow to tune": lambda: os._exit(1),
    }
    return Bench(lambda: factor * x, lambda: x + x, 64, peers=peers if factor == 2 else {})


ROWS = [Row("double", doubling, suite="cpu"), Row("triple", lambda: doubling(3), suite="cpu")]


def test_only_checked_results_are_timed_and_a_crash_spoils_nothing_else(monkeypatch):
    monkeypatch.setattr(runner, "COMMAND", [sys.executable, __file__])
    monkeypatch.setenv("PYTHONPATH", str(runner.ROOT), prepend=os.pathsep)
    monkeypatch.setenv("BENCHMARK_DEVICE", "cpu")
    double, triple = results = [report.blank(row) for row in ROWS]
    with runner.workers(1, None, "double: slow") as workers:
        for result, (_, events) in zip(
            results, runner.time_rows(workers, ROWS, False), strict=True
        ):
            report.add(result, events)
    assert set(double["times"]) == {"ours", "right", "reversed", "floor"}
    assert double["missing"] == {"absent": "absent"}
    assert set(double["errors"]) == {"crashing", "wrong", "reversed and wrong"}
    assert double["errors"]["crashing"] == "crashed"
    assert "wrong result" in double["errors"]["wrong"]
    assert "ours" not in triple["times"] and "wrong result" in triple["errors"]["ours"]


def result_of(name, times, target=None, times_of=None):
    return report.blank(Row(name, doubling, target, times_of=times_of)) | {"times": times}


SAVED = [
    result_of("win", {"ours": 100, "floor": 50, "slow": 900, "quick": 200}, 110),
    result_of("loss", {"ours": 100, "quick": 80}),
    result_of("alone", {"ours": 30}, 0.25, "win"),
    result_of("beside a peer", {"ours": 100, "quick": 100}, 1.3, "quick"),
    result_of("beside nothing", {"ours": 100}, 1.3, "not run"),
]


def test_the_chart_has_every_row_with_a_peer_against_the_fastest():
    expected = [("win", 2, "quick"), ("loss", 0.8, "quick"), ("beside a peer", 1, "quick")]
    assert report.speedups(SAVED) == expected


def test_saved_results_give_the_table_with_each_target(tmp_path, monkeypatch, capsys):
    files = [tmp_path / "old.json", tmp_path / "new.json"]
    files[0].write_text(json.dumps([result_of("win", {"ours": 999}, 110)]))
    files[1].write_text(json.dumps(SAVED))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--load", *map(str, files)])
    command.main()
    cells = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [line[1] for line in cells] == ["100", "100", "30.0", "100", "100"]
    assert [line[2] for line in cells] == ["110", "", "25 (missed)", "130", ""]


@pytest.mark.parametrize("name", ["unusual", "cliffs"])
def test_the_unusual_shapes_keep_their_earlier_name(name, tmp_path, monkeypatch, capsys):
    results = [result_of(suite, {"ours": 1}) | {"suite": suite} for suite in ("table", "cliffs")]
    (path := tmp_path / "saved.json").write_text(json.dumps(results))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--load", str(path), "--suite", name])
    command.main()
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[2:]] == ["cliffs"]


def test_rows_have_names_of_their_own():
    assert len({(row.suite == "cpu", row.name) for row in ALL}) == len(ALL)


@pytest.mark.parametrize(
    ("workload", "total"),
    [("uniform", 531_598), ("skewed", 132_147), ("equal", 131_072), ("short", 586_471)],
)
def test_workloads_keep_their_lengths(workload, total):
    assert workloads.lengths(workload).sum() == total


if __name__ == "__main__":
    ALL[:] = ROWS
    worker.main()
