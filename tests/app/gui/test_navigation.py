"""Moving about a run in the window, and what the window does with findings and files."""

import shlex

import numpy as np
import pytest
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QApplication, QDialog, QSplitter, QToolButton

from clipping import settle
from decodescope.backends.local.location import Location
from decodescope.session.reader import read_session
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_file import read_run_file
from decodescope_app.gui.importing.dropping import use_of
from decodescope_app.gui.widgets.splitters import splitters
from decodescope_app.setup_files import as_command, save_run_file
from paper import EOS, paper_session, save

LEFT = Qt.MouseButton.LeftButton
PATIENCE_MS = 120_000


@pytest.fixture
def opened(qtbot, window, tmp_path):
    """4,000 tokens, 10 ms apart. Sampling takes 1 ms, or 2 ms near the end, with a spike."""
    times = np.where(np.arange(4000) < 3500, 1.0, 2.0)
    times[3217] = 9
    pieces = [b"a"] * 1700 + [b"nee", b"dle"] + [b"a"] * 2297 + [EOS]
    window.open(save(paper_session(pieces, sampling_ms=times), tmp_path / "a.h5"))
    with qtbot.waitActive(window):
        window.activateWindow()
    settle()
    return window


def place(plot, x):
    return plot.plot.mapFromScene(
        plot.view.mapViewToScene(QPointF(x, np.mean(plot.view.viewRange()[1])))
    )


def drag(qtbot, plot, start, end):
    viewport = plot.plot.viewport()
    qtbot.mousePress(viewport, LEFT, pos=place(plot, start))
    for share in (0.3, 0.6, 1):
        qtbot.wait(20)
        qtbot.mouseMove(viewport, place(plot, start + share * (end - start)))
    qtbot.mouseRelease(viewport, LEFT, pos=place(plot, end))


def in_sight(window):
    (low, high), *others = (plot.view.viewRange()[0] for plot in window.dashboard.timing.plots[:2])
    assert others == [[low, high]]
    return low, high


def test_the_keys_and_the_wheel(qtbot, opened):
    plot = opened.dashboard.timing.plots[1]
    at = QPointF(place(plot, 1000))
    wheel = QWheelEvent(
        at,
        plot.plot.viewport().mapToGlobal(at),
        QPoint(),
        QPoint(0, 120),
        Qt.NoButton,
        Qt.NoModifier,
        Qt.NoScrollPhase,
        False,
    )
    QApplication.sendEvent(plot.plot.viewport(), wheel)
    assert in_sight(opened) == pytest.approx((200, 3400), abs=5)
    qtbot.keyClick(opened, "d")
    assert in_sight(opened) == pytest.approx((680, 3880), abs=5)
    for key in "wwwwaaaaaaaaaaaaaaaaaaaaaaaaan":
        qtbot.keyClick(opened, key)
    low, high = in_sight(opened)
    assert opened.playhead.frame().selected == 3217 and low < 3217 < high < low + 900
    qtbot.keyClick(opened, "t")
    assert in_sight(opened) == pytest.approx((100 + 10 * low, 100 + 10 * high), abs=20)
    qtbot.keyClick(opened, "f")
    assert in_sight(opened) == (0, 40_090)
    opened.toolbar.keys.trigger()
    assert opened.findChild(QDialog).isVisible()


def test_a_drag_selects_a_range_and_the_statistics_follow(qtbot, opened):
    dashboard = opened.dashboard
    drag(qtbot, dashboard.timing.plots[0], 500, 1500)
    assert opened.playhead.span == pytest.approx((500, 1500), abs=10)
    assert dashboard.summary.figures["sampling_p99_ms"].text() == "1.00 ms"
    assert dashboard.timing.latency.markers["p99"] == 1
    qtbot.keyClick(opened, "f")
    assert in_sight(opened) == pytest.approx((500, 1500), abs=10)
    dashboard.span.click()
    assert dashboard.summary.figures["sampling_p99_ms"].text() == "2.00 ms"


def test_a_drag_over_a_histogram_lists_those_tokens(qtbot, opened, tmp_path):
    drag(qtbot, opened.dashboard.timing.latency, 5, 9.5)
    listed = opened.dashboard.inspector.list
    assert listed.isVisible() and listed.tokens.tolist() == [3217]
    listed.table.item_clicked.emit(0)
    assert opened.playhead.frame().selected == 3217
    menu = opened.exports.panel_menu(listed.table.mapTo(opened, QPoint(9, 9)))
    assert "Save this table (CSV)…" in [action.text() for action in menu.actions()]
    assert [row[:2] for row in listed.table.cells()[1]] == [["3217", "9.00 ms"]]
    menu.actions()[0].trigger()
    assert QApplication.clipboard().image().size() == opened.dashboard.inspector.size()


def test_search_finds_text_across_tokens_and_turns_the_page(qtbot, opened):
    qtbot.keyClick(opened, "f", Qt.KeyboardModifier.ControlModifier)
    qtbot.keyClicks(opened.focusWidget(), "Needle")
    output = opened.dashboard.output
    assert (opened.playhead.frame().selected, output.search.count.text()) == (1700, "1 of 1")
    assert "nee" in [run.text for line in output.area.text.lines for run in line]
    output.later.click()
    assert opened.playhead.frame().selected == 2000


def test_the_heat_map_shows_each_tokens_distribution(window, run, tmp_path):
    session = run(max_tokens=16, grammar={"format": "regex", "text": "[a-z]{99}"})
    window.open(tmp_path / "0.h5")
    window.dashboard.timing.shows_heat.setChecked(True)
    heat = window.dashboard.timing.heat_map
    for token, column in ((0, 0), (15, -1)):
        assert (
            (heat.strengths[column] > 0) == (session.distribution(token)["histogram"] > 0)
        ).all()
    assert [power for _, power in heat.chosen] == pytest.approx(
        (session.probes["logprob"] / np.log(10)).clip(-6)
    )


def test_try_it_runs_the_variant_and_opens_the_comparison(qtbot, live_window, run, tmp_path):
    window = live_window
    run(max_tokens=6, grammar={"format": "regex", "text": "[a-z]{4000}"})
    window.open(tmp_path / "0.h5")
    window.dashboard.findings.show_findings(
        [finding for finding in window.dashboard.findings.findings if finding.kind == "cut_off"]
    )
    buttons = {
        button.text(): button for button in window.dashboard.findings.findChildren(QToolButton)
    }
    buttons["Show"].click()
    assert window.dashboard.inspector.list.tokens.tolist() == [5]
    buttons["Try it"].click()
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    assert (
        window.dashboard.tab == "Compare"
        and "6.0 → 12.0 tokens" in window.dashboard.tools["Compare"].facts.text()
    )
    assert "Comparison" in window.sessions.list.item(0).text()


def test_dropped_files(window, tmp_path):
    files = {"a.json": '{"type": "null"}', "b.json": '["Hi"]', "c.json": '{"max_tokens": 7}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    window.take_files([tmp_path / name for name in files])
    spec = window.form.spec()
    assert (spec.grammar.text, spec.prompts[0].text, spec.max_tokens) == (files["a.json"], "Hi", 7)
    assert use_of(tmp_path) == "model"
    pair = [
        save(paper_session([text, EOS], forward_ms=1), tmp_path / f"{text.decode()}.h5")
        for text in (b"x", b"y")
    ]
    window.take_files(pair)
    assert (
        "`x` in the baseline, `y` in the variant" in window.dashboard.tools["Compare"].facts.text()
        and window.dashboard.tools["Compare"].again.isEnabled()
    )


def test_the_layout_and_the_settings_are_remembered_but_not_trust(new_window, tiny_spec):
    first = new_window()
    first.form.fill(spec := tiny_spec(trust_remote_code=True, prompt="Kept"))
    first.dashboard.axis.choose("time")
    first.draw()
    first.dashboard.timing.latency.parent().setSizes([100, 900])
    first.close()
    later = new_window()
    later.draw()
    QApplication.processEvents()
    assert later.form.spec() == spec.model_copy(update={"trust_remote_code": False})
    assert later.playhead.timeline.axis == "time"
    assert (
        later.dashboard.timing.latency.parent().saveState()
        == first.dashboard.timing.latency.parent().saveState()
    )


@pytest.mark.parametrize("prompt", ["-x 'a' $(b) `c`", "a\r\n\x1b[2J\x85 \n b\n"])
def test_a_set_up_comes_back_from_its_run_file_and_its_command(cli, tiny_spec, tmp_path, prompt):
    grammar = {"format": "gbnf", "text": 'root ::= "a"\n  | "b"\n', "strategy": "sample-first"}
    spec = tiny_spec(
        prompt=prompt, grammar=grammar, stop=["no"], sampling={"min_p": 1e-7}, raw=True
    ).model_copy(update={"concurrency": 2})
    save_run_file(spec, tmp_path / "a.yaml")
    assert make_spec(read_run_file(tmp_path / "a.yaml")) == spec
    assert (command := as_command(spec, Location())).isprintable()
    assert cli(*shlex.split(command)[1:]).returncode == 0
    assert read_session(tmp_path / "run.h5").spec_to_repeat() == spec


def test_no_two_splitters_are_remembered_under_one_name(window):
    assert len(splitters(window.dashboard)) == len(window.dashboard.findChildren(QSplitter))
