"""The format grows by a table, by columns and by a stage, and files open on both sides of that."""

import csv
import json

import h5py
import numpy as np
import pytest

import decodescope
from decodescope.errors import DecodescopeError
from decodescope.session.reader import read_session
from decodescope_app.gui.widgets.theme import STAGE_COLOURS
from exported import colours
from later_build import LaterBuild
from own_files import unpacked
from paper import EOS, paper_session, save

COLOUR = "#12ab34"
LOOK = """
import sys, decodescope
session = decodescope.load(sys.argv[1])
print(len(session.tables["parcels"]), set(session.tokens["parcel"].tolist()), end=" ")
print(session.distribution(0)["tail"])
"""


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    build = LaterBuild(tmp_path_factory.mktemp("build"))
    records = "session/records.py"
    build.insert(records, '    "prompts": {', '    "parcels": {"size": Column("<i4")},\n')
    build.insert(records, '        "mask_ms": Column(', '        "parcel": Column("<i4"),\n')
    build.insert(records, '        "histogram": Column', '        "tail": Column("<f4"),\n')
    build.insert(
        "worker/measure/recorder.py",
        '                "time_ms": end_ms,',
        '                "parcel": 7,\n',
    )
    build.insert(
        "worker/measure/probe.py",
        '    return {"probes": probes',
        '    distributions["tail"] = 0.5\n',
    )
    build.insert(
        "worker/measure/recorder.py",
        "        self._send(rows)",
        '        rows["parcels"] = make_rows("parcels", size=1)\n',
    )
    # A timed stage takes these two files.
    build.insert(
        "session/stages.py", '    "probe": ', f'    "nap": TimedStage("Nap", "{COLOUR}"),\n'
    )
    nap = '        with clock.host("nap"):\n            stop.wait(0.01)\n'
    build.insert("worker/decode/loop.py", "        times = clock.end_step()", nap)
    return build


def test_a_released_session_opens_in_a_build_with_more_tables_and_columns(later, tmp_path):
    path = unpacked("format-1.h5", tmp_path)
    assert json.loads(later.cli("report", path, "--json")) == json.loads(
        json.dumps(decodescope.report(path))
    )
    assert later.python("-c", LOOK, path).strip() == "0 {-1} nan"
    later.cli("export", path, "-o", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert {row["nap_ms"] for row in csv.DictReader(file)} == {""}
    later.cli("export", path, "-o", tmp_path / "a.png")
    assert STAGE_COLOURS["forward"] in colours(tmp_path / "a.png")


def test_that_builds_session_has_them_and_opens_here(later, tiny_model, run, tmp_path):
    words = ["--model", tiny_model, "--device", "cpu", "--prompt", "Hello", "--max-tokens", 24]
    theirs = json.loads(later.cli("run", "-o", path := tmp_path / "later.h5", *words, "--json"))
    assert theirs["stages"]["nap"]["mean_ms"] > 0
    assert later.python("-c", LOOK, path).strip() == "24 {7} 0.5"
    later.cli("export", path, "-o", tmp_path / "a.png")
    assert COLOUR in colours(tmp_path / "a.png")

    session, own = read_session(path), run()
    assert decodescope.report(session)["requests"][0]["tpot_ms"] == theirs["requests"][0]["tpot_ms"]
    assert session.tokens["id"].tolist() == own.tokens["id"].tolist()
    assert (
        session.distribution(3)["histogram"].tolist() == own.distribution(3)["histogram"].tolist()
    )
    with h5py.File(path, "r+") as file:
        file["parcels"][0, "size"] = 2
    with pytest.raises(DecodescopeError, match="do not match their digest"):
        read_session(path)


@pytest.mark.parametrize("dtype", ["<f8", "S4", "(2,)<i4", h5py.string_dtype()])
def test_a_column_of_another_type_is_not_misread(tmp_path, dtype):
    with h5py.File(path := save(paper_session([EOS]), tmp_path / "a.h5"), "r+") as file:
        del file["drafts"]
        file.create_dataset(
            "drafts", (0,), np.dtype([("id", dtype)]), maxshape=(None,), chunks=(8,)
        )
    with pytest.raises(DecodescopeError, match="drafts is not stored as"):
        read_session(path)
