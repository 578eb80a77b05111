"""A trace's times are read right, or not at all."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from decodescope.errors import DecodescopeError
from decodescope.spec.prompt_sets.reading import read_prompts
from decodescope.spec.resolving import changed, make_spec
from decodescope.spec.timestamps import read_timestamps

UNIX = 1_800_000_000


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("arrival_time", [7, 9, 1207]),
        ("arrival_time", [UNIX * 1000, (UNIX + 2) * 1000, (UNIX + 1200) * 1000]),
        ("arrived_at", [f"{UNIX + seconds}000000" for seconds in (0, 2, 1200)]),
        ("timestamp", [(UNIX + seconds) * 10**9 for seconds in (0, 2, 1200)]),
        ("timestamp", ["0", "2000", "1200000"]),
        ("timestamp_ms", ["0", "2,000", "1,200,000"]),
        ("timestamp_ms", ["0", "2.000", "1.200.000"]),
        ("timestamp_ms", ["0", "2\u202f000", "1'200'000"]),
        ("timestamp_s", ["0,25", "2,250", "1.200,25"]),
        ("timestamp_s", ["0.25", "2.250", "1,200.25"]),
        ("timestamp_s", ["1.125", "3.125", "1201.125"]),
    ],
)
def test_times_that_can_be_read_in_only_one_way(name, cells):
    times, problem = read_timestamps(name, cells, None)
    assert (times, problem) == (pytest.approx([0, 2000, 1_200_000], abs=0.01), "")


def test_seconds_with_three_decimals_are_not_thousands():
    times, _ = read_timestamps("timestamp_s", ["0", "1.250", "2.875"], None)
    assert times == [0, 1250, 2875]


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("arrival_ms", ["10", "800", "2,400"], "2,400 could have a decimal sign.* plain numbers"),
        ("arrival_ms", ["1.100", "2.400"], "1.100 could have a decimal sign"),
        ("timestamp_s", ["10", "800", "2.400"], "2.400 could have a decimal sign"),
        ("timestamp", [5, 35, 95], "5 to 95 could be seconds or milliseconds. Name the column"),
        ("timestamp_s", [UNIX * 1000] * 2, "too large for the unit"),
        ("arrival_time", [0, UNIX], "not Unix times of one unit"),
        ("timestamp", [5 * 10**13, 6 * 10**13], "not Unix times of one unit"),
        ("timestamp", ["1.8E+12", "1.8E+12"], "lost its last digits"),
        ("timestamp", [45000.5, 45000.6], "a spreadsheet's dates"),
        ("timestamp_ms", ["0", "soon"], "has soon"),
        ("timestamp_ms", ["0", None], "has an empty cell"),
    ],
)
def test_times_that_are_unclear_are_not_read(name, cells, message):
    times, problem = read_timestamps(name, cells, None)
    assert times[-1] is None and name in problem and re.search(message, problem)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_length": 4, "hash_ids": [1]}, [0, 3]),
        ({"text_input": "Hi"}, [0, 3]),
        ({"text": "Hi"}, [0, 3]),
        ({"Request tokens": 4}, [0, 3000]),
        ({"prompt": "Hi"}, [None, None]),
    ],
)
def test_a_known_format_gives_small_whole_numbers_their_unit(tmp_path, row, expected):
    lines = (json.dumps(row | {"timestamp": time}) for time in (2, 5))
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert [prompt.timestamp_ms for prompt in read_prompts(path)] == expected


def test_unclear_times_do_not_matter_unless_they_are_replayed(tmp_path):
    (path := tmp_path / "a.csv").write_text("timestamp,text\n4,b\n2,a\n")
    spec = make_spec({}, {"prompts": path})
    assert [(one.text, one.timestamp_ms) for one in spec.prompts] == [("b", None), ("a", None)]
    with pytest.raises(DecodescopeError, match="seconds or milliseconds"):
        make_spec({}, {"prompts": path, "replay": True})


def test_a_short_run_takes_the_first_rows_of_a_trace(tmp_path):
    (path := tmp_path / "a.csv").write_text("timestamp_s,text\n4,b\n2,a\n1,c\n")
    spec = make_spec({}, {"prompts": path, "replay": True, "requests": "2"})
    assert [one.text for one in spec.prompts] == ["a", "b"]


def test_a_replay_has_no_second_lap(tmp_path):
    (path := tmp_path / "a.csv").write_text("timestamp_s,text\n1,a\n2,b\n")
    spec = make_spec({}, {"prompts": path, "replay": True, "requests": 2})
    with pytest.raises(DecodescopeError, match="3 is more than the 2"):
        make_spec({}, {"prompts": path, "replay": True, "requests": 3})
    with pytest.raises(DecodescopeError, match="3 is more than the 2"):
        changed(spec, {"requests": 3})
    assert len(changed(spec, {"requests": 3, "concurrency": 1}).prompts) == 3
    assert len(changed(spec, {"requests": 3, "prompt": "a"}).prompts) == 3


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_parquet_times_in_nanoseconds_are_read(tmp_path, zone):
    stamps = [(UNIX + seconds) * 10**9 + 123_456_789 for seconds in (0, 2)]
    times = pyarrow.array(stamps, pyarrow.timestamp("ns", zone))
    table = pyarrow.table({"prompt": ["a", "b"], "timestamp": times})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert [one.timestamp_ms for one in read_prompts(path)] == pytest.approx([0, 2000])
