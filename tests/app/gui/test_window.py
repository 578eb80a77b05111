import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtWidgets import QLabel, QMessageBox

from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.tokens.places import token_places
from decodescope.session.reader import read_session
from decodescope_app.gui.widgets.theme import LIGHT, STAGE_COLOURS
from exported import colours, csv_rows
from own_files import FAULTY_SAMPLERS
from paper import EOS, paper_session, save

LEFT = Qt.MouseButton.LeftButton
PATIENCE_MS = 120_000


def press(qtbot, window, action):
    qtbot.mouseClick(window.toolbar.widgetForAction(action), LEFT)


def figures(window):
    return {name: widget.text() for name, widget in window.dashboard.summary.figures.items()}


def heights(plot, stage):
    return [bar.times[plot.bars.stages.index(stage)] for bar in plot.bars.bars]


def open_paper(window, tmp_path, *arguments, **options):
    window.open(save(paper_session(*arguments, **options), tmp_path / "paper.h5"))


def test_plots_fill_during_a_run_and_the_saved_file_shows_the_same(qtbot, live_window, new_window):
    window, (steps, sampling, grammar) = live_window, live_window.dashboard.timing.plots
    press(qtbot, window, window.toolbar.run)
    qtbot.waitUntil(lambda: window.playhead.length > 1, timeout=PATIENCE_MS)
    first = window.playhead.length
    qtbot.waitUntil(lambda: window.playhead.length > first, timeout=PATIENCE_MS)
    assert window.live.busy and window.playhead.session.outcome.status == "running"
    for plot, stage in ((steps, "forward"), (sampling, "sampling"), (grammar, "grammar_mask")):
        assert plot.isVisible() and max(heights(plot, stage)) > 0
    for histogram in (window.dashboard.timing.latency, window.dashboard.timing.probability):
        qtbot.waitUntil(histogram.plot.isVisible, timeout=PATIENCE_MS)
    assert window.live.busy
    press(qtbot, window, window.toolbar.stop)
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    assert window.toolbar.run.isEnabled()

    later = new_window()
    later.side_bar.show_page("Sessions")
    later.sessions.list.itemClicked.emit(later.sessions.list.item(0))
    assert (
        later.workbench.path == window.workbench.path
        and later.playhead.session.outcome.status == "stopped"
    )
    assert figures(later) == figures(window)
    assert later.playhead.session.steps.tobytes() == window.playhead.session.steps.tobytes()
    assert later.form.spec() == window.form.spec()


def test_bad_input_is_explained_and_the_window_goes_on(qtbot, live_window):
    window, no_run = live_window, live_window.dashboard.no_run
    window.form.decoding.set_value("sampling.top_p", 7)
    press(qtbot, window, window.toolbar.run)
    assert no_run.isVisible() and "top_p" in no_run.text.text()
    window.form.decoding.set_value("sampling.top_p", 0.9)
    window.form.grammar.text.setPlainText("")
    press(qtbot, window, window.toolbar.run)
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    assert no_run.isVisible() and "grammar is empty" in no_run.text.text()
    window.form.grammar.text.setPlainText("a")
    press(qtbot, window, window.toolbar.run)
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    assert not no_run.isVisible() and not window.banner.isVisible()
    assert figures(window)["tokens"] == "2"


def test_closing_during_a_run_saves_it(qtbot, live_window, engine):
    press(qtbot, live_window, live_window.toolbar.run)
    qtbot.waitUntil(lambda: live_window.playhead.length > 0, timeout=PATIENCE_MS)
    live_window.close()
    assert read_session(live_window.workbench.path).outcome.status == "stopped"
    assert engine.pid is None


def test_replay(qtbot, window, tmp_path):
    open_paper(window, tmp_path, [b"a", b"b", b"c", EOS], [1e6, 2e6, 4e6, 8e6])
    toolbar, playhead = window.toolbar, window.playhead
    toolbar.speed.setCurrentText("2×")
    press(qtbot, window, toolbar.play)
    assert playhead.playing and figures(window)["tokens"] == "0"
    playhead.advance(1e6)
    assert (figures(window)["tokens"], figures(window)["tpot_ms"]) == ("2", "1,000 s")
    press(qtbot, window, toolbar.play)
    assert not playhead.playing
    press(qtbot, window, toolbar.forward)
    assert window.dashboard.inspector.piece.text() == "c"
    toolbar.slider.setValue(1)
    assert len(heights(window.dashboard.timing.plots[1], "sampling")) == 1
    press(qtbot, window, toolbar.play)
    playhead.advance(1e7)
    assert (playhead.position, playhead.playing) == (4, False)


def test_a_spike_survives_merging_and_a_click_selects_it(qtbot, window, tmp_path):
    times = np.ones(5000)
    times[3217] = 9
    open_paper(window, tmp_path, [b"a"] * 5000, sampling_ms=times)
    plot = window.dashboard.timing.plots[1]
    assert len(heights(plot, "sampling")) < 1000 and max(heights(plot, "sampling")) == 9
    bar = plot.bars.bars[np.argmax(heights(plot, "sampling"))]
    middle = (bar.left + bar.right) / 2
    place = plot.plot.mapFromScene(plot.view.mapViewToScene(QPointF(middle, 4)))
    qtbot.mouseClick(plot.plot.viewport(), LEFT, pos=place)
    assert window.dashboard.inspector.title.text() == "Token 3,217"


def test_tokens_stay_text_and_a_click_selects_one(qtbot, window, tmp_path):
    open_paper(window, tmp_path, [b"<b>", b"\xe2\x82", b"\xac", b"\x1b\n", b"z"])
    area = window.dashboard.output.area
    lines = ["".join(run.text for run in line) for line in area.text.lines]
    assert lines == ["<b>€\\x1b↵", "z"]
    qtbot.mouseClick(area.viewport(), LEFT, pos=QPoint(5, 5))
    assert window.dashboard.inspector.piece.text() == "<b>"
    assert Qt.TextFormat.AutoText not in {
        label.textFormat() for label in window.findChildren(QLabel) if label.text()
    }


def test_a_session_fills_the_form_but_never_opts_in_to_code(window, tmp_path):
    open_paper(window, tmp_path, [b"a", EOS])
    spec = window.form.spec()
    assert (spec.prompt, spec.trust_remote_code) == ("<b>Hi</b>", False)


def test_the_form_gives_back_exactly_what_it_was_given(window, tiny_spec):
    spec = tiny_spec(
        prompt="a\r\nb\xa0c ",
        system="x\ny",
        stop=["\n\n", '"'],
        sampling={"temperature": 1e-4, "seed": 2**64 - 1},
    )
    window.form.fill(spec)
    assert window.form.spec() == spec


@pytest.mark.parametrize("pieces", [[], [EOS], [b"a", EOS]])
def test_short_sessions_show_in_both_themes_and_export(window, export_from_menu, tmp_path, pieces):
    open_paper(window, tmp_path, pieces, forward_ms=1, sampling_ms=1)
    before = window.grab().toImage().pixelColor(2, 2).lightness()
    window.toolbar.switch_theme.trigger()
    assert abs(window.grab().toImage().pixelColor(2, 2).lightness() - before) > 100
    assert figures(window)["tokens"] == str(len(pieces))
    assert len(csv_rows(export_from_menu(window, "Tokens", tmp_path / "a.csv"))) == len(pieces)
    # The page is light, whichever theme the window has.
    assert LIGHT.window in colours(export_from_menu(window, "Report page", tmp_path / "a.png"))


def test_a_bad_file_is_explained(window, tmp_path):
    (tmp_path / "a.h5").write_text("no")
    window.open(tmp_path / "a.h5")
    assert "not a decodescope session" in window.banner.text()


REPLAY = """
import sys
from pathlib import Path
from decodescope_app.qt import application
app = application(headless=True)
from decodescope_app.gui.window import Window
window = Window()
window.open(Path(sys.argv[1]))
from decodescope_app.cli.export import export_result
export_result(window.playhead.session, Path(sys.argv[2]))
print(window.playhead.length, {"torch", "transformers"} & set(sys.modules))
"""


def test_replay_and_export_never_import_torch(tmp_path):
    path = save(paper_session([b"a", EOS]), tmp_path / "a.h5")
    output = subprocess.check_output([sys.executable, "-c", REPLAY, path, tmp_path / "a.png"])
    assert output.strip() == b"2 set()"


def test_a_batch_shows_one_request_at_a_time(window, run, tmp_path):
    session = run(
        prompts=["a", "bb", "ccc"], batch_size=2, grammar={"format": "regex", "text": "[d-j]{6}"}
    )
    window.open(tmp_path / "0.h5")
    assert window.form.spec() == session.spec_to_repeat()
    output = window.dashboard.output
    for index, request in reversed(list(enumerate(request_reports(session)))):
        output.request.setValue(index)
        assert "".join(run.text for run in output.area.text.lines[0]) == f"{request.text}</s>"
    window.dashboard.timing.plots[0].step_clicked.emit(len(session.steps) - 2)
    assert (output.request.value(), window.dashboard.inspector.title.text()) == (2, "Token 5")


def test_a_timing_only_session_shows_and_exports(window, run, export_from_menu, tmp_path):
    session = run(detail="timing")
    window.open(tmp_path / "0.h5")
    assert not window.dashboard.timing.probability.isVisible()
    rows = csv_rows(export_from_menu(window, "Tokens", tmp_path / "a.csv"))
    assert [int(row["token_id"]) for row in rows] == session.tokens["id"].tolist()
    assert [float(row["sampling_ms"]) for row in rows] == pytest.approx(
        session.steps["sampling_ms"], abs=1e-6
    )
    assert {row["probability"] for row in rows} == {""}
    trace = json.loads(export_from_menu(window, "Perfetto", tmp_path / "a.json").read_text())
    assert sum(event["name"] == "step" for event in trace["traceEvents"]) == len(rows) - 1
    page = colours(export_from_menu(window, "Report page", tmp_path / "a.png"))
    assert STAGE_COLOURS["forward"] in page and STAGE_COLOURS["grammar_mask"] not in page


def test_a_stall_is_marked_and_hidden_grammar_time_is_not_stacked(window, tmp_path):
    times = {"forward_ms": 4, "grammar_mask_ms": 1, "grammar_hidden_ms": 3}
    stall = {"stalled_ms": [0, 0, 5], "gc_ms": [0, 0, 5]}
    open_paper(window, tmp_path, [b"a"] * 3, grammar=True, **times, **stall)
    steps, _, grammar = window.dashboard.timing.plots
    assert [bar.step for bar in steps.bars.bars if bar.is_stalled] == [2]
    assert (heights(steps, "grammar_mask")[1], heights(grammar, "grammar_hidden")[1]) == (1, 3)
    assert steps.bars.top == 10


def test_the_grammar_tab_links_each_place_to_its_tokens(window, run, tmp_path):
    session = run(grammar={"format": "json", "text": '{"const": {"a": [1]}}'}, max_tokens=200)
    window.open(tmp_path / "0.h5")
    window.dashboard.show_tab("Grammar")
    view = window.dashboard.grammar
    assert "Distortion" in view.facts.text() and view.overrides.topLevelItemCount()
    (row,) = view.places.findItems("/a/*", Qt.MatchFlag.MatchExactly)
    view.places.itemClicked.emit(row, 2)
    assert token_places(session)[window.playhead.frame().selected] == "/a/*"


def test_engines_are_compared_from_the_window(qtbot, live_window, tiny_spec):
    window, view = live_window, live_window.dashboard.tools["Engines"]
    window.form.fill(tiny_spec(grammar={"format": "regex", "text": "[a-z]{40}"}))
    window.dashboard.show_tab("Engines")
    qtbot.mouseClick(view.start, LEFT)
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    status = view.figures.topLevelItem(0)
    assert [status.text(column).strip() for column in (1, 2, 4)] == ["ok", "ok", "refused"]
    assert len(view.plots[0].lines["xgrammar"].getData()[0]) > 30
    assert "llama.cpp takes only" in view.remarks.toPlainText()


def test_a_sampler_is_verified_saved_and_exported(
    qtbot, live_window, new_window, export_from_menu, tmp_path
):
    window, view = live_window, live_window.dashboard.tools["Sampler"]
    window.form.runtime.set_value("sampling.sampler", f"{FAULTY_SAMPLERS}:no_min_p")
    view.draws.setText("5000")
    qtbot.mouseClick(view.start, LEFT)
    qtbot.waitUntil(lambda: not window.live.busy, timeout=PATIENCE_MS)
    assert "FAIL" in view.facts.text() and "min-p is ignored" in view.facts.text()
    assert view.checks.cells()[1][0][:2] == ["Usual settings", "fail"]

    later = new_window()
    later.side_bar.show_page("Sessions")
    later.sessions.list.itemClicked.emit(later.sessions.list.item(0))
    assert later.workbench.results == window.workbench.results and later.dashboard.tab == "Sampler"
    assert len(later.dashboard.tools["Sampler"].plots[1].points.getData()[0]) == 74
    assert later.form.spec().sampling.sampler == "decodescope"
    rows = csv_rows(export_from_menu(later, "Rows", tmp_path / "v.csv"))
    assert len(rows) == 74 and {float(row["min_p"]) > 0 for row in rows if row["failures"]} == {
        True
    }
    failed = STAGE_COLOURS["grammar_mask"]
    assert failed in colours(export_from_menu(later, "Report page", tmp_path / "v.png"), 300)


def test_moving_a_setting_changes_the_funnel(window, run, tmp_path):
    run(sampling={"top_k": 9}, grammar={"format": "regex", "text": "[A-Z]{9}"})
    window.open(tmp_path / "0.h5")
    view = window.dashboard.inspector.funnel
    window.dashboard.inspector.tabs.setCurrentWidget(window.dashboard.inspector.funnel_page)
    window.playhead.select(4)
    assert "Exact" in view.note.text() and view.stages.topLevelItem(2).text(1) == "9"
    view.sliders["top_k"].setValue(3)
    assert view.stages.topLevelItem(2).text(1) == "3"
    window.playhead.select(5)
    assert "Approximate" in view.note.text()


def test_a_session_never_puts_a_sampler_file_in_the_form(window, run, tmp_path):
    run(sampling={"sampler": f"{FAULTY_SAMPLERS}:right"})
    window.open(tmp_path / "0.h5")
    assert (
        window.form.spec().sampling.sampler == "decodescope"
        and "Python file" in window.banner.text()
    )


def test_a_missing_llama_cpp_is_offered_and_built_with_progress(
    qtbot, window, tmp_path, monkeypatch
):
    """In a Python that lacks it, and whose pip only prints what a build does."""
    (site := tmp_path / "site/pip").mkdir(parents=True)
    (site / "__init__.py").touch()
    (site / "__main__.py").write_text(
        f"import sys, time; print('  [43/86] c++', flush=True); time.sleep(1)\n"
        f"open({str(tmp_path / 'asked')!r}, 'w').write(' '.join(sys.argv))"
    )
    (site.parent / "sitecustomize.py").write_text("import sys; sys.modules['llama_cpp'] = None")
    monkeypatch.setenv("PYTHONPATH", str(site.parent), prepend=os.pathsep)
    (blob := tmp_path / "sha256-0a").write_bytes(b"GGUF")
    window.take_files([blob])
    window.run()
    qtbot.waitUntil(lambda: window.findChild(QMessageBox) is not None, timeout=60_000)
    assert (
        "pip install" in window.dashboard.no_run.text.text() and not (tmp_path / "asked").exists()
    )
    window.findChild(QMessageBox).button(QMessageBox.StandardButton.Yes).click()
    qtbot.waitUntil(lambda: "file 43 of 86" in window.runner.progress.text.text(), timeout=60_000)
    qtbot.waitUntil(lambda: "is built" in window.status.text.text(), timeout=60_000)
    assert "llama-cpp-python" in (tmp_path / "asked").read_text()
