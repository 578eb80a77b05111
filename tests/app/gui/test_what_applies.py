"""The window shows only what applies, and changes no value by itself."""

import subprocess
import sys

import numpy as np
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QApplication, QLabel

from decodescope.analysis.tokens.changes import changed_by
from decodescope.formatting import ABSENT
from decodescope_app.gui.panels.findings import FindingCard
from decodescope_app.gui.start.start_view import Choice
from paper import paper_inside_a_server, paper_session, paper_set, save


def offered(window):
    tabs = window.dashboard.tabs
    return [tabs.tabText(at) for at in range(tabs.count()) if tabs.isTabVisible(at)]


def test_the_tabs_follow_the_session(window, tmp_path):
    sessions = {
        "plain": (paper_session([b"a"] * 40, grammar=False), ["Timing"]),
        "constrained": (paper_session([b"a"] * 40, grammar=True), ["Timing", "Grammar"]),
        "many": (paper_inside_a_server(), ["Timing", "Requests"]),
    }
    for name, (session, tabs) in sessions.items():
        window.open(save(session, tmp_path / f"{name}.h5"))
        assert offered(window) == tabs and not window.side_bar.isVisible()
        shown = [
            one.text() for one in window.dashboard.summary.findChildren(QLabel) if one.isVisible()
        ]
        assert shown and ABSENT not in shown
    window.dashboard.tool_menu.actions()[0].trigger()
    assert offered(window)[-1] == window.dashboard.tab == "Load" and window.form.isVisible()


def test_the_headline_names_the_largest_cause_that_is_not_plain_work(window, tmp_path):
    window.open(save(paper_inside_a_server(), tmp_path / "a.h5"))
    # Each of 299 requests is paused for 27 of its 124 ms, and the last takes 104 ms.
    assert window.dashboard.summary.sentence.text().startswith(
        "8.07 s of 37.2 s went to pauses for other requests' prompts"
    )


def test_a_finding_is_a_card_with_its_cost(window, tmp_path):
    window.open(save(paper_session([b"a"] * 100, sampling_ms=5, forward_ms=4), tmp_path / "a.h5"))
    cards = {card.title.text(): card for card in window.findChildren(FindingCard)}
    assert cards["The sampler is slow"].cost.text() == "495 ms"


def test_no_bar_reaches_across_an_idle_time(window, tmp_path):
    times = np.arange(1.0, 2002)
    session = paper_set([times.tolist(), (times + 60_000).tolist()])
    session.steps["start_ms"][len(times)], session.steps["total_ms"][len(times)] = 60_000, 1
    window.open(save(session, tmp_path / "a.h5"))
    bars = window.dashboard.timing.plots[1].bars
    assert bars.group > 1 and not bars.between(3000, 59_000)


def test_the_wheel_leaves_a_list_alone(window):
    box, place = window.form.runtime.inputs["kv_cache_type"], QPointF(5, 5)
    keys = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier
    wheel = QWheelEvent(place, place, QPoint(), QPoint(0, -120), *keys, Qt.ScrollPhase(0), False)
    QApplication.sendEvent(box, wheel)
    assert box.currentIndex() == 0


def test_a_new_server_forgets_the_last_model_and_keeps_the_threads(window):
    form = window.form
    form.runtime.set_value("threads", 3)
    form.picker.choose("server", "http://127.0.0.1:1")
    form.server.model.setCurrentText("old")
    form.mark_unedited()
    window.start.chosen.emit(Choice("server", "http://127.0.0.1:1"))
    assert (form.server.model.currentText(), form.runtime.text("threads")) == ("", "3")


def test_each_token_names_what_changed_it(run):
    def causes(**settings):
        session = run(max_tokens=30, **settings)
        return np.array(changed_by(session, np.arange(len(session.tokens)))), session

    def is_the_models_own(session):
        return session.probes["rank"] == 1

    found, session = causes(sampling={"temperature": 0, "logit_bias": ["70=100"]})
    assert (found == np.where(is_the_models_own(session), "", "logit_bias")).all() and any(found)
    found, session = causes(sampling={"temperature": 2})
    assert "draw" in found and not any(found[is_the_models_own(session)])
    found, _ = causes(sampling={"temperature": 0}, grammar={"format": "regex", "text": "[xy]+"})
    assert set(found) - {""} == {"grammar"}


def test_the_first_paint_waits_for_no_slow_library():
    code = "import sys, decodescope_app.gui.window; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "pyqtgraph", "torch", "pyarrow", "numba"} & set(loaded)


def test_another_theme_keeps_what_was_typed_into_a_tool(window):
    window.dashboard.tools["Flags"].command.setText("serve {port}")
    window.toolbar.switch_theme.trigger()
    assert window.dashboard.tools["Flags"].command.text() == "serve {port}"


def test_auto_shows_what_it_stood_for_in_the_last_run(window, run, tmp_path):
    session = run(like="llama.cpp")
    window.open(save(session, tmp_path / "auto.h5"))
    form = window.form
    assert form.decoding.inputs["sampling.top_k"].placeholderText() == "auto: 40"
    assert form.loading.inputs["dtype"].currentText() == f"auto: {session.info.model.dtype}"
    assert form.spec().dtype == "auto" and not form.is_edited
    form.model.setText("another")
    assert form.loading.inputs["dtype"].currentText() == "auto"
