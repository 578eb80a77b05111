import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest

from decodescope.errors import DecodescopeError
from decodescope.export.csv_file import write_columns
from decodescope.export.trace import export_trace
from decodescope.files import whole_file
from decodescope.session.reader import read_session
from decodescope_app.cli.export import export_result
from exported import assert_same_cells, csv_rows
from own_files import unpacked
from paper import EOS, paper_session


def rows(session, table, folder):
    export_result(session, folder / f"{table}.csv", table)
    with (folder / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_three_tables(tmp_path):
    session = paper_session([b"a", b"b", EOS], [100, 110, 130], sampling_ms=[1, 2, 3])
    tokens, steps = rows(session, "tokens", tmp_path), rows(session, "steps", tmp_path)
    assert [(row["text"], float(row["sampling_ms"])) for row in tokens] == [
        ("a", 1), ("b", 2), ("</s>", 3)
    ]  # fmt: skip
    assert [float(row["unaccounted_ms"]) for row in steps] == [99, 8, 17]
    assert {row["grammar_mask_ms"] for row in steps} == {""}
    (request,) = rows(session, "requests", tmp_path)
    assert (request["text"], float(request["tpot_ms"]), request["compile_ms"]) == ("ab", 15, "")


def test_text_is_no_formula_and_keeps_its_bytes(tmp_path):
    pieces = [b"=1+1", b"+", b" -2", b"@x", b"\t=1", b'a,"\n', b"\x1b[2J\r", b"\xe2\x82"]
    session = paper_session(pieces)
    tokens = rows(session, "tokens", tmp_path)
    assert [bytes.fromhex(row["bytes_hex"][2:]) for row in tokens] == pieces
    expected = ["'=1+1", "'+", "' -2", "'@x", "'\t'=1", 'a,"\n', r"\x1b[2J\r", r"\xe2\x82"]
    assert [row["text"] for row in tokens] == expected
    assert rows(session, "requests", tmp_path)[0]["text"].startswith("'=")


@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_is_a_formula_whatever_the_file_is_split_on(tmp_path, separator):
    pieces = [b"a;@b", b";; +2", b"c\t-3", b'd;"=4', b"e\n=5\n", b"f,=6", b"g;h-7"]
    for table in ("tokens", "requests"):
        export_result(paper_session(pieces), path := tmp_path / f"{table}.csv", table)
        with path.open(newline="") as file:
            cells = [cell.strip() for row in csv.reader(file, delimiter=separator) for cell in row]
        texts = [cell for cell in cells if not re.fullmatch(r"[-\d.e]+", cell)]
        assert not [text for text in texts if text.startswith(("=", "+", "-", "@"))]
        assert "g;h-7" in path.read_text()


def test_trace_spans_lie_inside_their_steps(tmp_path):
    export_trace(paper_session([b"a", EOS], forward_ms=[90, 7], sampling_ms=1), tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    spans = {(event["name"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"}
    assert {
        ("step", 100_000, 10_000),
        ("forward", 100_000, 7000),
        ("sampling", 107_000, 1000),
    } <= spans


def test_an_export_is_whole_or_absent(tmp_path):
    (path := tmp_path / "a.csv").write_text("mine")
    with pytest.raises(DecodescopeError, match="already exists"):
        export_result(paper_session([EOS]), path, "tokens")
    with pytest.raises(DecodescopeError, match="No space"), whole_file(path, True) as scratch:
        scratch.write_text("half")
        raise OSError(28, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_on_cuda_the_host_runs_ahead_of_the_device(tmp_path):
    session = paper_session(
        [b"a", EOS], forward_ms=8, forward_wall_ms=1, sampling_ms=1, sampling_wall_ms=2
    )
    model = session.info.model.model_copy(update={"device": "cuda:0"})
    export_trace(
        replace(session, info=session.info.model_copy(update={"model": model})), tmp_path / "t.json"
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {
        event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"
    }
    spans = {
        (tracks[event["tid"]], event["ts"], event["dur"])
        for event in events
        if event["name"] == "sampling"
    }
    assert {("host", 101_000, 2000), ("device (cuda:0)", 108_000, 1000)} <= spans


@pytest.mark.parametrize("table", ["tokens", "steps", "requests", "places", "rounds"])
def test_a_table_has_the_values_that_the_first_release_exported(tmp_path, monkeypatch, table):
    monkeypatch.setattr("decodescope.export.csv_file._BLOCK_ROWS", 4)
    exported = rows(read_session(unpacked("format-1.h5", tmp_path)), table, tmp_path)
    assert_same_cells(exported, csv_rows(unpacked(f"format-1-{table}.csv", tmp_path)))
    figures = [cell for row in exported for cell in row.values() if re.fullmatch(r"[-.\d]+", cell)]
    assert max(len(re.sub(r"\D", "", cell).lstrip("0")) for cell in figures if "." in cell) <= 9


def test_a_trace_has_the_events_that_the_first_release_exported(tmp_path, monkeypatch):
    def events(path):
        listed = json.loads(path.read_text())["traceEvents"]
        return sorted(json.dumps(event, sort_keys=True) for event in listed)

    monkeypatch.setattr("decodescope.export.trace._BLOCK_ROWS", 4)
    export_trace(read_session(unpacked("format-1.h5", tmp_path)), tmp_path / "t.json")
    assert events(tmp_path / "t.json") == events(unpacked("format-1-trace.json", tmp_path))


@pytest.mark.parametrize(
    ("name", "values", "cells"),
    [
        ("share", [0.1 + 0.2, -0.0, None, 2 / 3], ["0.3", "0", "", "0.666667"]),
        ("share", np.array([0.1, np.inf, np.nan], np.float32), ["0.1", "inf", ""]),
        ("probability", [1.23456789e-9, 1.23456789e-300], ["1.23457e-9", "1.23457e-300"]),
        ("count", [123456789.0, 7], ["123456789", "7"]),
        ("seed", [2**64 - 1, None], ["18446744073709551615", ""]),
        ("step_ms", [6.417433000000001, 0.0234561234, 3e-13], ["6.417433", "0.023456", "0"]),
        ("start_ms", [12345.678912345, 98765432.1234567], ["12345.6789", "98765432.123"]),
        ("cpu_ms", np.array([123.456], np.float32), ["123.456"]),
        ("valid", [True, None, False], ["True", "", "False"]),
    ],
)
def test_a_cell_has_no_digits_of_float_noise(tmp_path, name, values, cells):
    write_columns({"row": np.arange(len(cells)), name: values}, tmp_path / "a.csv", False)
    assert [row[name] for row in csv_rows(tmp_path / "a.csv")] == cells
