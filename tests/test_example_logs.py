"""The examples' synthetic log, and their flags for reading another."""

import argparse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import logs


def test_synthetic_log():
    log = logs.synthetic_log(0)
    assert np.array_equal(log.items, logs.synthetic_log(0).items)
    assert not np.array_equal(log.lengths, logs.synthetic_log(1).lengths)
    assert (len(log.lengths), log.lengths.min(), log.lengths.max()) == (300, 5, 80)
    assert np.median(log.lengths) < log.lengths.mean()
    assert set(log.ratings.tolist()) == {1, 2, 3, 4, 5}

    # Counts from the first 200 users predict the next items of the rest.
    steps = np.flatnonzero(np.diff(log.users) == 0)
    train, test = steps[log.users[steps] < 200], steps[log.users[steps] >= 200]
    counts = np.zeros((len(log.item_ids),) * 2)
    np.add.at(counts, (log.items[train], log.items[train + 1]), 1)
    assert np.mean(counts.argmax(1)[log.items[test]] == log.items[test + 1]) > 0.35
    assert np.mean(counts.sum(0).argmax() == log.items[test + 1]) < 0.05

    item_means = np.bincount(log.items, log.ratings) / np.bincount(log.items)
    assert np.var(log.ratings - item_means[log.items]) < 0.7 * np.var(log.ratings)


def test_synthetic_log_survives_a_file(tmp_path):
    log = logs.synthetic_log(3)
    users, items = log.user_ids[log.users], log.item_ids[log.items]
    table = pa.table({"user": users, "item": items, "time": log.times, "rating": log.ratings})
    pq.write_table(table, tmp_path / "log")
    again = logs.read_log(tmp_path / "log")
    for field in ("users", "items", "times", "ratings", "user_ids", "item_ids"):
        np.testing.assert_array_equal(getattr(again, field), getattr(log, field), strict=True)


def load(*argv):
    parser = argparse.ArgumentParser()
    logs.add_arguments(parser)
    return logs.load(parser.parse_args(argv), seed=0)


def test_command_line(tmp_path, capsys):
    assert len(load().user_ids) == 300
    assert "synthetic" in capsys.readouterr().out
    path = tmp_path / "log.csv"
    with pytest.raises(SystemExit, match=r"log\.csv: there is no such file"):
        load("--data", str(path))
    with pytest.raises(SystemExit, match="--user-column needs --data"):
        load("--user-column", "who")
    path.write_text("who,item,time\nb,1,9\na,2,5\nb,3,2\n")
    log = load("--data", str(path), "--user-column", "who")
    assert (log.user_ids[log.users].tolist(), log.times.tolist()) == (["b", "b", "a"], [2, 9, 5])
