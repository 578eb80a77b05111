import json
import os
import random
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

from decodescope.analysis.report import session_report
from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.files import whole_file
from decodescope.session.reader import read_session
from decodescope.session.writer import SessionWriter
from own_files import FIXTURES, unpacked
from paper import EOS, paper_session, save


@pytest.fixture
def path(tmp_path):
    return save(paper_session([b"a", b"b", EOS], grammar=True), tmp_path / "a.h5")


def contents(session):
    tables = {name: rows[:].tobytes() for name, rows in (session.tables | session.wide).items()}
    return session.info, session.outcome, tables


def test_a_run_reads_back_exactly_and_h5py_alone_reads_it(run, tmp_path):
    session = run(grammar={"format": "gbnf", "text": "root ::= [a-z]{9}"})
    assert contents(read_session(tmp_path / "0.h5")) == contents(session)
    with h5py.File(tmp_path / "0.h5") as file:
        assert file.attrs["format_version"] == 3
        assert json.loads(file["steps"].attrs["units"])["sampling_ms"] == "ms"
        assert file["tokens"]["id"].tolist() == session.tokens["id"].tolist()
        assert b"root ::= [a-z]{9}" in file["info"][:].tobytes()


def test_a_file_is_replaced_only_when_asked(engine, tiny_spec, path):
    before = path.read_bytes()
    with pytest.raises(DecodescopeError, match="already exists"):
        engine.run(tiny_spec(), path)
    with pytest.raises(DecodescopeError, match="does not exist"):
        engine.run(tiny_spec(model="./none"), path, overwrite=True)
    assert path.read_bytes() == before
    engine.run(tiny_spec(), path, overwrite=True)
    assert read_session(path).info.spec.prompt == "Hello"


def test_a_changed_number_is_told(path):
    with h5py.File(path, "r+") as file:
        file["steps"][1, "total_ms"] += 0.001
    with pytest.raises(DecodescopeError, match="do not match their digest"):
        read_session(path)


def test_a_long_sessions_candidates_are_checked_as_they_are_read(path, monkeypatch):
    with h5py.File(path, "r+") as file:
        file["distributions"][1, "histogram"] += 1
    with pytest.raises(DecodescopeError, match="checksum"):
        read_session(path)
    monkeypatch.setattr("decodescope.session.reader._CHECKED_AT_ONCE", 0)
    session = read_session(path)
    assert session.distribution(0)["histogram"].max() == 1
    with pytest.raises(DecodescopeError, match="checksum"):
        session.distribution(1)


def test_damage_never_gives_other_numbers(path):
    whole, expected, chance = path.read_bytes(), contents(read_session(path)), random.Random(0)
    filled, refused = np.flatnonzero(np.frombuffer(whole, np.uint8)), 0
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[chance.choice(filled)] ^= 0x10
        path.write_bytes(damaged)
        try:
            assert contents(read_session(path)) == expected
        except DecodescopeError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "not a decodescope session"),
        (lambda data: b"a,b\n1,2\n", "not a decodescope session"),
    ],
)
def test_what_is_not_a_whole_session(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DecodescopeError, match=message):
        read_session(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(DecodescopeError, match="Upgrade"):
        read_session(path)


def test_a_link_into_another_file_is_not_followed(path, tmp_path):
    other = shutil.copy(path, tmp_path / "other.h5")
    with h5py.File(path, "r+") as file:
        del file["tokens"]
        file["tokens"] = h5py.ExternalLink(str(other), "tokens")
    with pytest.raises(DecodescopeError, match="damaged"):
        read_session(path)


def test_a_full_disk_is_refused(tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(DecodescopeError, match="is full"):
        SessionWriter(tmp_path / "a.h5", paper_session([EOS]))


RECORD = """
import sys, pathlib
from decodescope.backends.local.engine import Engine
from decodescope.spec.run_spec import RunSpec
def tell(update):
    if hasattr(update, "tokens"):
        print(len(update.tokens), flush=True)
Engine().run(RunSpec.model_validate_json(sys.argv[1]), pathlib.Path(sys.argv[2]), on_update=tell)
"""


def test_kill_9_keeps_all_but_the_last_second(engine, tiny_spec, tmp_path):
    path = tmp_path / "a.h5"
    spec = tiny_spec(grammar={"format": "regex", "text": "[a-z]{8000}"}, max_tokens=8000)
    command = [sys.executable, "-c", RECORD, spec.model_dump_json(), path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as recorder:
        progress = ((time.monotonic(), int(line)) for line in recorder.stdout)
        seen = [next(progress)]
        with pytest.raises(DecodescopeError, match="Another run is writing"):
            engine.run(spec, path, overwrite=True)
        while seen[-1][0] < seen[0][0] + 1.5:
            seen.append(next(progress))
        recorder.kill()
    session = read_session(path)
    assert session.outcome.status == "interrupted"
    assert len(session.tokens) >= max(count for when, count in seen if when < seen[-1][0] - 1)
    assert len(session.steps) == len(session.tokens)


def test_a_disk_that_fills_stops_the_run_and_leaves_it_readable(
    engine, tiny_spec, tmp_path, monkeypatch
):
    full = shutil.disk_usage(tmp_path)._replace(free=1_000_000)

    def fill(update):
        if hasattr(update, "tokens") and len(update.tokens) > 1000:
            monkeypatch.setattr(shutil, "disk_usage", lambda _: full)

    spec = tiny_spec(grammar={"format": "regex", "text": "[a-z]{8000}"}, max_tokens=8000)
    outcome = engine.run(spec, tmp_path / "a.h5", on_update=fill).outcome
    saved = read_session(tmp_path / "a.h5")
    assert saved.outcome == outcome and "is full" in outcome.message and len(saved.tokens) > 0


def test_of_two_writers_that_race_for_a_name_one_is_refused(tmp_path):
    with (
        pytest.raises(DecodescopeError, match="exists"),
        whole_file(tmp_path / "a.h5", False) as scratch,
    ):
        scratch.write_text("second")
        (tmp_path / "a.h5").write_text("first")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("tokens", "request", 2**31 - 1),
        ("tokens", "id", -1),
        ("steps", "batch", 2**30),
        ("vocabulary", "end", 2**40),
    ],
)
def test_tables_that_do_not_fit_together_are_refused(tmp_path, table, column, value):
    session = paper_session([b"a", EOS])
    session.tables[table][column][0] = value
    with pytest.raises(DecodescopeError, match="damaged"):
        read_session(save(session, tmp_path / "a.h5"))


@pytest.mark.parametrize("trick", ["external", "virtual", "declared size", "large chunk", "pipe"])
def test_a_file_that_asks_for_other_files_or_for_memory_is_refused(path, tmp_path, trick):
    other = str(shutil.copy(path, tmp_path / "other.h5"))
    with h5py.File(path, "r+") as file:
        tokens, committed = file["tokens"][:], file["committed"][:]
        del file["committed" if trick == "large chunk" else "tokens"]
        if trick == "external":
            file.create_dataset("tokens", tokens.shape, tokens.dtype, external=[(other, 0, 9999)])
        elif trick == "virtual":
            layout = h5py.VirtualLayout(tokens.shape, tokens.dtype)
            layout[:] = h5py.VirtualSource(other, "tokens", tokens.shape)
            file.create_virtual_dataset("tokens", layout)
        elif trick == "large chunk":
            file.create_dataset(
                "committed", (1,), committed.dtype, maxshape=(None,), chunks=(10**7,)
            )
        else:
            file.create_dataset("tokens", (10**7,), tokens.dtype, chunks=(100,))
            file["committed"][0, "tokens"] = 10**7
    if trick == "pipe":
        path.unlink()
        os.mkfifo(path)
    with pytest.raises(DecodescopeError, match=r"damaged|not a plain file"):
        read_session(path)


def test_a_session_of_format_1_opens_whole(tmp_path):
    session = read_session(path := unpacked("format-1.h5", tmp_path))
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 1
        stored = json.loads(file["info"][:].tobytes())
        for name in set(file) - {"info", "outcome", "committed"}:
            rows = (session.tables | session.wide)[name][:]
            assert len(rows) > 0
            for column in set(file[name].dtype.names) - {"crc32"}:
                np.testing.assert_array_equal(rows[column], file[name][column])
    assert session.info.spec.grammar.text == stored["spec"]["grammar"]["text"]
    data = session_report(session)
    expected = json.loads((FIXTURES / "format-1.json").read_text())
    assert [
        [request[name] for name in ("text", "finish_reason", "ttft_ms")]
        for request in data["requests"]
    ] == expected["requests"]
    assert data["speculation"]["accepted"] == expected["accepted"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on a file's size")
def test_a_limit_on_the_files_size_stops_the_run_and_keeps_its_tokens(engine, tiny_spec, tmp_path):
    import resource

    spec = tiny_spec(grammar={"format": "regex", "text": "[a-z]{8000}"}, max_tokens=8000)
    # The engine process must start before the limit, which it would inherit.
    engine.run(tiny_spec(), tmp_path / "first.h5")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, before[1]))
    try:
        session = engine.run(spec, tmp_path / "a.h5")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    saved = read_session(tmp_path / "a.h5")
    assert saved.outcome == session.outcome and "File too large" in saved.outcome.message
    assert len(saved.tokens) == len(session.tokens) > 100


def test_a_name_is_taken_from_the_moment_that_a_run_starts(engine, tiny_spec, tmp_path):
    refusals = []

    def race(update):
        if not (tmp_path / "a.h5").exists():
            with pytest.raises(DecodescopeError, match="Another run is writing") as refusal:
                Engine().run(tiny_spec(), tmp_path / "a.h5", overwrite=True)
            refusals.append(refusal)

    engine.run(tiny_spec(), tmp_path / "a.h5", overwrite=True, on_update=race)
    assert refusals and [file.name for file in tmp_path.iterdir()] == ["a.h5"]
