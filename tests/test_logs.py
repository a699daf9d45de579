import csv
import gzip
import json
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jagged.recommend import LogError, read_log

MOVIELENS = Path(__file__).resolve().parents[2] / "shared/data/ml-latest-small/ratings.csv"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
T = 1_700_000_000
BOTH = ("user", "item")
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
        return read_log(path, **options)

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
    "RecBole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    + rows("{u}\t{i}\t{r}\t{t}"),
    "sessions": "SessionId,video_id,Rating,Time\n" + rows(),
    "a session beside a user": "user,parent_asin,rating,time,session\n" + rows("{u},{i},{r},{t},1"),
    "gzip": gzip.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "json lines": rows('{{"user": {u}, "item": "i{i}", "rating": {r}, "time": {t}}}'),
    "json lines of mixed types": "".join(
        json.dumps({"user": u if r > 3 else str(u), "item": i, "rating": r, "time": t}) + "\n"
        for u, i, r, t in EVENTS
    ),
    "carriage returns": "A title\r\r" + CLEAN.replace("\n", "\r"),
    "quoted numbers": HEADER + rows('"{u}","{i}","{r}","{t}"'),
    "spaces before quotes": HEADER + rows('"{u}", "a, {i}", "{r}", "{t}"'),
    "ratings.dat in utf-16": rows("{u}::{i}::{r}::{t}").encode("utf-16"),
    "title of three cells": "Made,2024-01-31,by me\n" + CLEAN,
    "one quoted id": CLEAN.replace("7,20", '"7",20'),
    "more columns": "ts,note,item,user,score\n" + rows('{t},"two\nlines",{i},{u},{r}'),
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_give_the_same_log(read, name):
    assert_events(read(SAME[name]))


def test_gzip(read):
    assert_events(read(gzip.compress(CLEAN.encode()), "log.csv.gz"))


def test_original_ids(read):
    assert read(SAME["floats"]).user_ids.tolist() == ["7", "3"]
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
    log = read_log(tmp_path / "log")
    assert_events(log)
    assert log.user_ids.tolist() == ["7", "3"]
    assert log.integer_ids == (() if ids == "string" else BOTH)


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
    (rows() + CLEAN, {}, "no header"),
    (rows() + CLEAN, {"user": 0, "item": 1, "time": 3}, "line 6: 'timestamp' is not"),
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
    ('note,user,item,time\n"a\nb,2,2,2\nc",1,1,1\n', {}, "line 2: the row ends early"),
    (CLEAN + "1,1,1,15886", {}, "'timestamp', line 7: '15886' is no Unix time.*cut off"),
    (CLEAN + "1,1,1,170000000", {"time_unit": "s"}, "line 7: '170000000' is no Unix time"),
    (SAME["milliseconds"] + f"1,1,1,{T}00", {}, "line 7: .*no Unix time in milliseconds"),
    (SAME["compact dates"] + "1,1,1,2023111", {}, "line 7: '2023111' is not a valid date"),
    (f"user,item,time\n1,1,{T}\n1,2,0\n1,3,0", {}, "line 3: '0' is no Unix time"),
    (CLEAN + f"1,1,1,{T}7", {}, "line 7: .*too large"),
    ("user_id,video_id,date,time_ms\n1,1,20220408,5\n", {}, "could be 'date'.* or 'time_ms'"),
    (SAME["json lines"] + '{"user": 1, "item"', {}, "line 6: this is no JSON object"),
    (SAME["json lines"] + '\n{"user": 1, "time": 1}', {}, "'item', line 7: the value is missing"),
    ('[{"user": 1, "item": 1, "time": 1}]', {}, "write JSON Lines"),
    (SAME["gzip"][:-20], {}, "cannot be read"),
    (DATED, {"time_format": "%d/%m/%Y"}, "line 2: .*does not fit the time format"),
    (SAME["latin-1"], {"encoding": "utf8"}, "cannot be read"),
    ({"user": ["a", None], "item": [1, 2], "time": [1, 2]}, {}, "'user', row 2: .*missing"),
    ({"user": [1], "item": [[1, 2]], "time": [1]}, {}, "'item', row 1: .*not ids"),
    ({"user": [1e17], "item": [1], "time": [1]}, {}, "'user', row 1: .*too large"),
    ({"user": [1], "item": [1], "time": np.float32([T])}, {}, "'time', row 1: .*too large"),
]


@pytest.mark.parametrize(("content", "options", "message"), BROKEN, ids=[b[2] for b in BROKEN])
def test_problems_are_named(read, content, options, message):
    with pytest.raises(LogError, match=rf"log\.csv: .*{message}"):
        read(content, **options)


def items_of(log):
    return log.item_ids[log.items].tolist()


@pytest.mark.parametrize("delimiter", ["\t", ",", "::"])
@pytest.mark.parametrize("more", ["plain", "quoted delimiter", "two lines"])
@pytest.mark.parametrize("place", range(4))
def test_stray_quotes_swallow_no_event(read, delimiter, more, place):
    last = {"plain": "z", "quoted delimiter": f"y{delimiter}z", "two lines": "y\nz"}[more]
    titles = ["a", '"Weird', "b", 'Mix 12"', '"Al" Live', '"Open', 'Shut"', last]
    lines = [["user", "time", "note"]] + [["u", str(T + n), "x"] for n in range(len(titles))]
    for line, title in zip(lines, ["item", *titles[:-1], f'"{last}"'], strict=True):
        line.insert(place, title)
    assert items_of(read("".join(delimiter.join(line) + "\n" for line in lines))) == titles


@pytest.mark.parametrize("delimiter", [",", "::"])
@pytest.mark.parametrize(
    ("written", "meant"),
    [('"Al" Live', '"Al" Live'), ('"Open', '"Open'), ('"a::b"', "a::b"), ('"12"" mix"', '12" mix')],
)
def test_one_odd_value_among_quoted_ones(read, delimiter, written, meant):
    lines = [["user", "time", "item"], ['"u"', "1", '"a,b"'], ['"u"', "2", written]]
    assert items_of(read("\n".join(map(delimiter.join, lines)))) == ["a,b", meant]


@pytest.mark.parametrize("place", range(3))
def test_data_is_not_taken_for_a_header(read, place):
    lines = [f"u,a,x,{T}", f"u,b,y,{T}"]
    lines.insert(place, f"u,Product,Time,{T}")
    log = read("\n".join(lines), user=0, item=1, time=3)
    assert items_of(log) == [line.split(",")[1] for line in lines]


def test_a_header_without_a_known_name_is_told(read):
    with pytest.warns(UserWarning, match="line 1 was taken for the header"):
        assert items_of(read("u,a,x\nu,b,5\n", user=0, item=1, time=2)) == ["b"]


def test_a_date_with_a_time_of_day_or_a_finer_time(read):
    clocks = "user,item,date,time\nu,c,2024-02-01,8:00\nu,b,2024-01-31,10:00\nu,a,2024-01-31,9:30\n"
    log = read(clocks, time=["date", "time"])
    assert items_of(log) == ["a", "b", "c"]
    assert log.times[0] == datetime(2024, 1, 31, 9, 30, tzinfo=UTC).timestamp()
    finer = f"user_id,video_id,date,time_ms\nu,b,20231114,{T}002\nu,a,20231114,{T}001\n"
    for time in ("time_ms", ["date", "time_ms"]):
        log = read(finer, time=time)
        assert (items_of(log), log.times.tolist()) == (["a", "b"], [T, T])
    counted = "user,item,day,step\nu,c,2024-02-01,1\nu,b,2024-01-31,9\nu,a,2024-01-31,2\n"
    assert items_of(read(counted, time=["day", "step"])) == ["a", "b", "c"]


GUESSED = [
    (SAME["u.data with a mark and string ids"], "guessed.*0 for the user, 1 for the item", 5),
    ("user,item,time\n1,1,30000\n1,2,50000\n", "count of days; give --time-unit", 2),
    ("user,item,time\n1,Some,1\n1,None,2\n", "line 3: 'None' was read as an id", 2),
    ("user,item,date,hourmin\n1,1,20240131,900\n", "order of 'date'; if 'hourmin'", 1),
    (SAME["iso"] + "1,1,1,2023-11-14T22", "line 7: .*cut off", 6),
    (SAME["title"], "line 2 was taken for a title", 5),
    (SAME["latin-1"], "read as Latin-1", 5),
]


@pytest.mark.parametrize(("content", "message", "events"), GUESSED, ids=[g[1] for g in GUESSED])
def test_a_doubtful_guess_is_told(read, content, message, events):
    with pytest.warns(UserWarning, match=message):
        assert len(read(content).items) == events


@pytest.mark.filterwarnings("error")
def test_each_guess_has_an_option(read):
    def times(*texts, **options):
        content = "user,item,time\n" + "".join(f"1,1,{text}\n" for text in texts)
        return read(content, **options).times.tolist()

    assert times(50_000, 30_000, time_unit="s") == [30_000, 50_000]
    assert times(50_000, 30_000, time_unit="ms") == [30, 50]
    assert times(25_570.5, time_unit="days") == [129_600]
    assert times(T, T, 5, time_unit="order") == [5, T, T]
    assert times("02/01/1970", time_format="%d/%m/%Y") == [86_400]
    odd = "user,item,time\n1,7,1\n1,007,2\n1,NULL,3\n"
    assert items_of(read(odd, literal_ids=True)) == ["7", "007", "NULL"]
    assert_events(read(CLEAN.replace(",", "¦"), delimiter="¦"))
    assert_events(read("9,8,7,6\n" + rows(), header_line=1, user="9", item=1, rating=2, time=3))
    assert items_of(read("user,item,time\n1,€,1".encode("cp1252"), encoding="cp1252")) == ["€"]
    assert read(CLEAN).description == (
        "user 'userId', item 'movieId', time 'timestamp' in seconds, 2023-11-14 to 2023-11-14"
    )


def test_frames_and_tables():
    frame = pd.DataFrame(EVENTS, columns=["user_id", "item_id", "weight", "datetime"])
    frame["junk"] = [1, "a", None, 2.5, []]
    table = pa.Table.from_pandas(frame.iloc[:, :4])
    views = table.set_column(1, "item_id", table[1].cast(pa.string()).cast(pa.string_view()))
    coded = views.set_column(1, "item_id", views[1].dictionary_encode())  # As polars has them
    for source in (frame, table, table.to_batches()[0], views, coded):
        log = read_log(source, rating="weight")
        assert_events(log)
        assert log.integer_ids == (("user",) if source is views or source is coded else BOTH)
    with pytest.raises(LogError, match="no events"):
        read_log(frame[:0])
    with pytest.raises(TypeError, match="got list"):
        read_log(EVENTS)


def test_folders_and_arrow_files(tmp_path):
    table = pa.table(list(zip(*EVENTS, strict=True)), ["user", "item", "rating", "time"])
    with pytest.raises(LogError, match="folder without Parquet files"):
        read_log(tmp_path)
    pq.write_to_dataset(table.append_column("part", [[1] * 5]), tmp_path, ["part"])
    assert_events(read_log(tmp_path))
    with pa.ipc.new_file(tmp_path / "log", table.schema) as file:
        file.write(table)
    assert_events(read_log(tmp_path / "log"))


@settings(max_examples=60)
@given(st.data(), st.sampled_from([3, 2**40, 2**62]))
def test_events_are_sorted_by_user_time_and_place(data, high):
    numbers = st.integers(-high, high) | st.integers(0, 2)
    events = data.draw(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=30))
    users, times = zip(*events, strict=True)
    table = pa.table({"user": users, "item": range(len(events)), "time": times})
    with mock.patch("jagged.recommend._log._BLOCK", 4):
        log = read_log(table, time_unit="order")
    order = sorted(range(len(events)), key=lambda n: (users.index(users[n]), times[n]))
    assert items_of(log) == [str(n) for n in order]
    assert log.user_ids[log.users].tolist() == [str(users[n]) for n in order]


def test_broken_ratings_that_nobody_needs(read):
    with pytest.warns(UserWarning, match="'rating', line 7.*without ratings"):
        log = read(CLEAN + f"1,1,,{T}\n")
    assert log.ratings is None
    assert log.lengths.tolist() == [3, 2, 1]


@pytest.mark.skipif(not MOVIELENS.exists(), reason="ml-latest-small is not downloaded")
def test_movielens():
    log = read_log(MOVIELENS, need_ratings=True)
    assert (len(log.users), len(log.user_ids), len(log.item_ids)) == (100_836, 610, 9_724)
    with MOVIELENS.open(newline="") as file:
        expected = [(u, i, float(r), int(t)) for u, i, r, t in list(csv.reader(file))[1:]]
    expected.sort(key=lambda event: (int(event[0]), event[3]))
    columns = (log.user_ids[log.users], log.item_ids[log.items], log.ratings, log.times)
    assert list(zip(*(column.tolist() for column in columns), strict=True)) == expected
