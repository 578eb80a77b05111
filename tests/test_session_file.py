import json
import random
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

from decodescope.errors import DecodescopeError
from decodescope.session.reader import read_session
from decodescope.session.writer import SessionWriter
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
        assert file.attrs["format_version"] == 1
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
from decodescope.client import Engine
from decodescope.spec import RunSpec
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
