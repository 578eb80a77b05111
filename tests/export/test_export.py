import csv
import json
from dataclasses import replace

import pytest

from decodescope.errors import DecodescopeError
from decodescope.export.trace import export_trace
from decodescope.files import whole_file
from decodescope_app.cli.export import export_result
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
    expected = ["'=1+1", "'+", "' -2", "'@x", "'\t=1", 'a,"\n', r"\x1b[2J\r", r"\xe2\x82"]
    assert [row["text"] for row in tokens] == expected
    assert rows(session, "requests", tmp_path)[0]["text"].startswith("'=")


def test_trace_spans_lie_inside_their_steps(tmp_path):
    export_trace(paper_session([b"a", EOS], forward_ms=[90, 7], sampling_ms=1), tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    spans = {(it["name"], it["ts"], it["dur"]) for it in events if it["ph"] == "X"}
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
    tracks = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    spans = {(tracks[it["tid"]], it["ts"], it["dur"]) for it in events if it["name"] == "sampling"}
    assert {("host", 101_000, 2000), ("device (cuda:0)", 108_000, 1000)} <= spans
