"""Results that the first release saved, against what that release printed and exported of them."""

import json

import pytest
from markdown_it import MarkdownIt
from PySide6.QtWidgets import QApplication

import decodescope
from decodescope.presentation.blocks import Grid
from decodescope.results.kinds import kind_of, read_result, write_result
from decodescope_app.cli.export import export_result
from exported import assert_same_cells, csv_rows
from own_files import FIXTURES, unpacked

RELEASED = ["experiment", "grammar_bench", "sampler_check"]


def holds(data, released):
    """Whether it has all that the release gave. It may have more keys."""
    if isinstance(released, dict):
        return all(key in data and holds(data[key], value) for key, value in released.items())
    if isinstance(released, list):
        return len(data) == len(released) and all(map(holds, data, released))
    return data == released


@pytest.mark.parametrize("name", RELEASED)
def test_a_result_of_format_1_opens_whole(cli, tmp_path, name):
    path = unpacked(f"format-1-{name}.h5", tmp_path)
    released = json.loads(unpacked(f"format-1-{name}.json", tmp_path).read_text())
    assert holds(json.loads(cli("report", path, "--json").stdout), released)
    assert holds(decodescope.report(path), released)
    export_result(read_result(path), tmp_path / "a.csv")
    assert_same_cells(csv_rows(tmp_path / "a.csv"), csv_rows(FIXTURES / f"format-1-{name}.csv"))


@pytest.mark.parametrize("name", [*RELEASED, "session"])
def test_every_kind_is_saved_listed_and_shown(window, tmp_path, name):
    file = "format-1.h5" if name == "session" else f"format-1-{name}.h5"
    result = read_result(unpacked(file, tmp_path))
    kind = kind_of(result)
    write_result(result, again := tmp_path / "again.h5")
    assert kind.name == name and kind.as_json(read_result(again)) == kind.as_json(result)
    assert any(isinstance(block, Grid) and block.rows for block in kind.blocks(result))
    window.open(again)
    assert kind.as_json(window.dashboard.exportable) == kind.as_json(result)
    assert kind.headline(result).title.lower() in window.sessions.list.item(0).text().lower()
    (menu := window.toolbar.export_menu).aboutToShow.emit()
    next(action for action in menu.actions() if "as Markdown" in action.text()).trigger()
    assert QApplication.clipboard().text() == decodescope.markdown(again)
    assert "<table>" in MarkdownIt().enable("table").render(decodescope.markdown(again))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("report {} --ttft-limit 5", "not a run"),
        ("export {} -o a.csv --table steps", "no table steps"),
        ("export {} -o a.png --table ratios", "only to a .csv"),
        ("export {} -o a.json", "Only a run has a trace"),
    ],
)
def test_an_option_that_a_kind_cannot_honour_is_refused(cli, tmp_path, words, message):
    ran = cli(*words.format(unpacked("format-1-experiment.h5", tmp_path).name).split())
    assert ran.returncode == 2 and message in ran.stderr
