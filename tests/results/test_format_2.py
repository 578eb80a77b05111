"""Files that the release of format 2 saved, against what it printed and exported of them.

`local` and `server` ran one set: two conversations, of which one has tools, a prompt with its own
settings, and one with its own schema. The server also refused a fifth request. `pasted` is one
request's body, sent to a server.
"""

import json

import h5py
import numpy as np
import pytest

import decodescope
from decodescope.results.kinds import kind_of, read_result, write_result
from decodescope_app.cli.export import export_result
from exported import csv_rows
from own_files import unpacked

SESSIONS = ["local", "server", "pasted"]
TABLES = {
    **dict.fromkeys(SESSIONS, ("tokens", "steps", "requests", "places")),
    "load_sweep": ("points",),
    "experiment": ("ratios", "metrics", "outputs"),
    "grammar_bench": ("engines",),
    "sampler_check": ("rows",),
}
_REFUSED = (
    "Request 4 (refused) of 5: The server answered 500 Internal Server Error: The engine is out of "
    "memory."
)
CHANGED_ON_PURPOSE = {
    # Its only finding was that outputs reached the limits that their prompts had asked for.
    "local": {"/findings": []},
    # A finding gives a request's name.
    "server": {"/findings/0/evidence": _REFUSED, "/findings/0/message": _REFUSED},
}


def changes(data, released, path=""):
    """Today's value at each path where the release had another. A new key is no change."""
    if isinstance(released, dict) and isinstance(data, dict):
        parts = [(key, data.get(key, "(missing)"), value) for key, value in released.items()]
    elif isinstance(released, list) and isinstance(data, list) and len(data) == len(released):
        parts = zip(range(len(data)), data, released, strict=True)
    else:
        return {} if data == released else {path: data}
    found = {}
    for key, value, earlier in parts:
        found |= changes(value, earlier, f"{path}/{key}")
    return found


def as_json(result):
    return json.loads(json.dumps(decodescope.report(result)))


@pytest.mark.parametrize("name", SESSIONS)
def test_a_session_opens_with_every_row_and_fact(tmp_path, name):
    session = read_result(path := unpacked(f"format-2-{name}.h5", tmp_path))
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 2
        stored = json.loads(file["info"][:].tobytes())
        for table in set(file) - {"info", "outcome", "committed"}:
            rows = (session.tables | session.wide)[table][:]
            for column in set(file[table].dtype.names) - {"crc32"}:
                np.testing.assert_array_equal(rows[column], file[table][column])
    assert changes(decodescope.report(session)["run"], stored) == {}
    observed = session.info.observed
    assert observed.engine_steps == observed.decisions == (name == "local")


@pytest.mark.parametrize("name", TABLES)
def test_its_report_is_the_releases_also_once_it_is_saved_again(tmp_path, name):
    path = unpacked(f"format-2-{name}.h5", tmp_path)
    released = json.loads(unpacked(f"format-2-{name}.json", tmp_path).read_text(encoding="utf-8"))
    assert changes(as_json(path), released) == CHANGED_ON_PURPOSE.get(name, {})
    write_result(read_result(path), again := tmp_path / "again.h5")
    assert as_json(again) == as_json(path)


@pytest.mark.parametrize("name", TABLES)
def test_its_tables_are_the_releases(tmp_path, name):
    result = read_result(unpacked(f"format-2-{name}.h5", tmp_path))
    for table in TABLES[name]:
        export_result(result, path := tmp_path / f"{table}.csv", table=table)
        released = csv_rows(unpacked(f"format-2-{name}-{table}.csv", tmp_path))
        assert released and changes(csv_rows(path), released, table) == {}


def test_the_window_opens_each(window, tmp_path):
    for name in TABLES:
        window.open(path := unpacked(f"format-2-{name}.h5", tmp_path))
        shown = window.dashboard.exportable
        assert kind_of(shown).name == ("session" if name in SESSIONS else name)
        assert as_json(shown) == as_json(path)
