import argparse
import csv
import gzip
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import logs

MOVIELENS = Path(__file__).resolve().parents[2] / "shared/data/ml-latest-small/ratings.csv"
T = 1_700_000_000
HEADER = "userId,movieId,rating,timestamp\n"
# Users interleave, times are out of order, and user 7 has a tie.
EVENTS = [
    (7, 30, 4.5, T + 50),
    (3, 10, 2.0, T + 20),
    (7, 20, 1.0, T + 10),
    (3, 30, 5.0, T),
    (7, 10, 3.0, T + 50),
]


def rows(template="{u},{i},{r},{t}"):
    return "".join(
        template.format(u=u, i=i, r=r, t=t, d=datetime.fromtimestamp(t, UTC)) + "\n"
        for u, i, r, t in EVENTS
    )


CLEAN = HEADER + rows()


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", **options):
        path = tmp_path / name
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return logs.read_log(path, **options)

    return read


def assert_events(log):
    assert log.users.tolist() == [0, 0, 0, 1, 1]
    assert log.items.tolist() == [2, 0, 1, 0, 1]
    assert log.times.tolist() == [T + 10, T + 50, T + 50, T, T + 20]
    assert log.ratings.tolist() == [1.0, 4.5, 3.0, 5.0, 2.0]
    assert log.lengths.tolist() == [3, 2]
    assert log.users.dtype == log.items.dtype == log.times.dtype == np.int64
    assert log.ratings.dtype == np.float32


SAME = {
    "clean": CLEAN,
    "u.data": rows("{u}\t{i}\t{r}\t{t}"),
    "ratings.dat": rows("{u}::{i}::{r}::{t}"),
    "u.data with a mark and string ids": "\ufeff" + rows("u{u}\tm{i}\t{r}\t{t}"),
    "ratings.dat with a title": "My ratings\n\n" + rows("{u}::{i}::{r}::{d:%Y-%m-%d %H:%M:%S}"),
    "positions as header": "0\t1\t2\t3\n" + rows("{u}\t{i}\t{r}\t{t}"),
    "string ids": HEADER + rows("u{u},film {i},{r},{t}"),
    "padded ids": HEADER + rows("{u:03},{i:05},{r},{t}"),
    "long ids": HEADER + rows("9999999999999999999999{u},{i},{r},{t}"),
    "iso": HEADER + rows("{u},{i},{r},{d:%Y-%m-%dT%H:%M:%S}"),
    "iso with zone": HEADER + rows("{u},{i},{r},{d}"),
    "near iso": HEADER + rows("{u},{i},{r},{d:%Y/%m/%d %H:%M:%S} UTC"),
    "compact dates": HEADER + rows("{u},{i},{r},{d:%Y%m%d%H%M%S}"),
    "milliseconds": HEADER + rows("{u},{i},{r},{t}000"),
    "nanoseconds": HEADER + rows("{u},{i},{r},{t}000000000"),
    "floats": HEADER + rows("{u}.0,{i}.0,{r},{t}.0"),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1": (HEADER + rows("é{u},{i},{r},{t}")).encode("latin-1"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": HEADER + rows('"{u}","a, {i}","{r}","{t}"'),
    "header case": "USER_ID,Movie Id,Rating,TimeStamp\n" + rows(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "title": "Ratings, by user, movie, time\nExported,2024-01-31,,\n\n" + CLEAN,
    "title with a number": "2024,ratings\n" + CLEAN,
    "title with a quote": 'The "best ratings\n' + CLEAN,
    "trailing delimiter": HEADER + rows("{u},{i},{r},{t},"),
    "more columns": "ts,note,item,user,score\n" + rows('{t},"two\nlines",{i},{u},{r}'),
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_give_the_same_log(read, name):
    assert_events(read(SAME[name]))


def test_gzip(read):
    assert_events(read(gzip.compress(CLEAN.encode()), "log.csv.gz"))


def test_original_ids(read):
    log = read(SAME["padded ids"])
    assert log.user_ids.tolist() == ["007", "003"]
    assert log.item_ids.tolist() == ["00030", "00010", "00020"]


def test_columns_by_name_and_position(read):
    named = "A title\nwho,what,liked,when\n" + rows()
    assert_events(read(named, user="WHO", item="what", rating="liked", time="when"))
    assert_events(read(named, user=0, item=1, rating=2, time=3))
    assert_events(read(rows("{t},{i},{u},{r}"), user="2", item="1", rating="3", time="0"))


@pytest.mark.parametrize("times", ["int", "float", "text", "naive", "zoned"])
@pytest.mark.parametrize("ids", ["int64", "float64", "string", "category"])
def test_parquet(tmp_path, ids, times):
    frame = pd.DataFrame(EVENTS, columns=["user_id", "item_id", "rating", "timestamp"])
    dates = pd.to_datetime(frame.timestamp, unit="s")
    frame["timestamp"] = {
        "int": frame.timestamp,
        "float": frame.timestamp.astype(float),
        "text": dates.astype(str),
        "naive": dates,
        "zoned": dates.dt.tz_localize("UTC").dt.tz_convert("Etc/GMT-9"),
    }[times]
    frame.astype({"user_id": ids, "item_id": ids}).to_parquet(tmp_path / "log", row_group_size=2)
    log = logs.read_log(tmp_path / "log")
    assert_events(log)
    assert log.user_ids.tolist() == ["7", "3"]


@pytest.mark.parametrize(
    ("later", "earlier", "second"),
    [
        (f"{T}002", f"{T}001", T),
        (f"{T}000000002", f"{T}000000001", T),
        (f"{T}.000000002", f"{T}.000000001", T),
        ("-0.25", "-0.5", -1),
        ("2023-11-14T22:13:20.000000002", "2023-11-14T22:13:20.000000001", T),
        ("2023-11-14T22:13:20.5Z", "2023-11-15T00:13:20+02:00", T),
    ],
)
def test_order_uses_full_precision(read, later, earlier, second):
    log = read(f"user,item,time\n1,a,{later}\n1,b,{earlier}\n")
    assert log.item_ids[log.items].tolist() == ["b", "a"]
    assert log.times.tolist() == [second, second]
    assert log.ratings is None


DATED = HEADER + "1,1,1,2024-01-31T10:00:00Z\n"
BROKEN = [
    ("", {}, "empty"),
    (HEADER, {}, "no events"),
    (b"PK\x03\x04\0", {}, "zip archive"),
    (b"PAR1 cut short", {}, "cannot be read"),
    ("user,item\n1,2\n", {}, "at least three columns"),
    (rows(), {}, "no header.*--user-column"),
    (rows("{u}\t{i}\t{t}\t{r}"), {}, "no header"),
    ("7::30\n" + SAME["ratings.dat"], {}, "column '2', line 1: the row ends early"),
    ("u7::m30::4\n" + SAME["ratings.dat"], {}, "column '3', line 1: the row ends early"),
    (SAME["u.data"] + "1\t1\tn/a\t1\n", {"need_ratings": True}, "'2', line 6: 'n/a' is not"),
    (rows() + CLEAN, {}, "line 1: an event above the header"),
    ("2024,ratings\n" + CLEAN + CLEAN, {}, "line 8: 'timestamp' is not"),
    ("who,item,rating,time\n" + rows(), {}, "no user column among 'who'.*--user-column"),
    ("user,item,date,time\n" + rows(), {}, "could be 'date'.* or 'time'.*--time-column"),
    ("user,item,time\n1,2,3\n", {"need_ratings": True}, "no rating column"),
    (CLEAN, {"item": "film"}, "no column 'film'.*'movieId'"),
    (CLEAN, {"time": 4}, "no column 4.*from 0"),
    (CLEAN, {"item": "userId"}, "'userId' cannot be both"),
    ("Title\n\n" + CLEAN + "\n,,,\n,1,1,1\n", {}, "'userId', line 11: the value is missing"),
    (CLEAN + "1,NULL,1,1\n", {}, "'movieId', line 7: 'NULL' marks a missing"),
    (CLEAN + "007,1,1,1\n", {}, "'userId', line 7: '007' may or may not be.*'7'"),
    (CLEAN + "1.2E+17,1,1,1\n", {}, "'userId', line 7: .*rounded"),
    (CLEAN + "1,1,1\n", {}, "'timestamp', line 7: the row ends early"),
    (CLEAN + "1,1,4,5,1\n", {}, "line 7: the row has 5 fields"),
    (CLEAN + HEADER, {}, "'timestamp', line 7: 'timestamp' is not"),
    (CLEAN + f"1,1,1,{T}000\n", {}, "'timestamp', line 7: .*milliseconds"),
    (CLEAN + "1,1,1,1.7E+09\n", {}, "'timestamp', line 7: .*rounded"),
    (CLEAN + "1,1,good,1\n", {"need_ratings": True}, "'rating', line 7: 'good' is not a number"),
    (CLEAN + "1,1,inf,1\n", {"rating": "rating"}, "'rating', line 7: .*finite"),
    (CLEAN + '1,1,"1,234",1\n', {"need_ratings": True}, "'rating', line 7: .*ambiguous"),
    (HEADER + "1,1,1,01/02/2024\n", {}, "'timestamp', line 2: .*day or month"),
    (HEADER + "1,1,1,45322.5\n", {}, "'timestamp', line 2: .*count of days"),
    (DATED + "1,1,1,2024-02-30\n", {}, "'timestamp', line 3: .*not a valid ISO date"),
    (DATED + "1,1,1,2024-02-01\n", {}, "'timestamp', line 3: .*no time zone"),
    ('user,item,time,note\n1,1,1,"a\n2,2,2,b\n', {}, "line 2: a quote is not closed"),
    ({"user": ["a", None], "item": [1, 2], "time": [1, 2]}, {}, "'user', row 2: .*missing"),
    ({"user": [1], "item": [[1, 2]], "time": [1]}, {}, "'item', row 1: .*not ids"),
    ({"user": [1e17], "item": [1], "time": [1]}, {}, "'user', row 1: .*too large"),
    ({"user": [1], "item": [1], "time": np.float32([T])}, {}, "'time', row 1: .*too large"),
]


@pytest.mark.parametrize(("content", "options", "message"), BROKEN, ids=[b[2] for b in BROKEN])
def test_problems_are_named(read, content, options, message):
    with pytest.raises(logs.LogError, match=rf"log\.csv: .*{message}"):
        read(content, **options)


def test_broken_ratings_that_nobody_needs(read):
    with pytest.warns(UserWarning, match="'rating', line 7.*without ratings"):
        log = read(CLEAN + f"1,1,,{T}\n")
    assert log.ratings is None
    assert log.lengths.tolist() == [3, 2, 1]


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


def test_synthetic_log_survives_a_file(read):
    log = logs.synthetic_log(3)
    users, items = log.user_ids[log.users], log.item_ids[log.items]
    again = read({"user": users, "item": items, "time": log.times, "rating": log.ratings})
    for field, expected in vars(log).items():
        np.testing.assert_array_equal(getattr(again, field), expected, strict=True)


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
    path.write_text(CLEAN.replace("userId", "who"))
    assert_events(load("--data", str(path), "--user-column", "who"))


@pytest.mark.skipif(not MOVIELENS.exists(), reason="ml-latest-small is not downloaded")
def test_movielens():
    log = logs.read_log(MOVIELENS, need_ratings=True)
    assert (len(log.users), len(log.user_ids), len(log.item_ids)) == (100_836, 610, 9_724)
    with MOVIELENS.open(newline="") as file:
        expected = [(u, i, float(r), int(t)) for u, i, r, t in list(csv.reader(file))[1:]]
    expected.sort(key=lambda event: (int(event[0]), event[3]))
    columns = (log.user_ids[log.users], log.item_ids[log.items], log.ratings, log.times)
    assert list(zip(*(column.tolist() for column in columns), strict=True)) == expected
