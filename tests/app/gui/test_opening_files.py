"""Grammars and prompts that are opened from files, and the wait for a large one."""

import threading

import pytest
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication, QInputDialog

from decodescope.errors import DecodescopeError, StoppedError
from decodescope_app.gui.form.remembering import keep_setup, restore_setup
from decodescope_app.gui.start.start_view import Choice
from decodescope_app.gui.state.preferences import Preferences
from decodescope_app.gui.widgets.messages import ProgressStrip
from decodescope_app.gui.widgets.waiting import wait_for
from stand_in import paced

CLASS = "from pydantic import BaseModel\nclass Ticket(BaseModel):\n    {}: str\n"


def test_an_edited_class_is_pointed_out_and_read_only_when_asked(
    window, qtbot, tmp_path, monkeypatch
):
    monkeypatch.setattr(QInputDialog, "getItem", lambda *_: ("Ticket", True))
    (path := tmp_path / "models.py").write_text(CLASS.format("before"))
    window.take_files([path])
    editor = window.form.grammar
    assert editor.source.text() == "From models.py:Ticket"
    path.write_text(CLASS.format("latest"))
    qtbot.waitUntil(lambda: "models.py has changed" in editor.source.text())
    assert '"before"' in editor.text.value()
    editor.reload.click()
    assert '"latest"' in editor.text.value() and editor.source.text() == "From models.py:Ticket"
    editor.use("regex", "a")
    assert editor.reload.isHidden()


def test_a_files_error_goes_once_another_is_read_but_no_other_message(window, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_text("{")
    (good := tmp_path / "good.jsonl").write_text('"a"')
    window.take_files([bad])
    assert not window.banner.isHidden()
    window.take_files([good])
    assert window.banner.isHidden()
    window.banner.show_error("Something else.")
    window.take_files([good])
    assert not window.banner.isHidden()


def once_it_shows(act):
    QTimer.singleShot(0, lambda: act(QApplication.activeModalWidget().findChild(ProgressStrip)))


def test_the_window_answers_while_it_waits_and_gets_the_works_error(window):
    answered, texts = threading.Event(), []

    def work(report):
        assert answered.wait(30)
        raise DecodescopeError("Unreadable.")

    once_it_shows(lambda strip: (texts.append(strip.text.text()), answered.set()))
    with pytest.raises(DecodescopeError, match="Unreadable"):
        wait_for(window, "Reading a.json", work)
    assert texts == ["Reading a.json…"]


def test_stop_ends_the_wait_and_the_work(window):
    ended = threading.Event()

    def work(report):
        try:
            while not ended.wait(0.01):
                report(0.5)
        finally:
            ended.set()

    once_it_shows(lambda strip: strip.stop.click())
    with pytest.raises(StoppedError):
        wait_for(window, "Reading a.json", work)
    assert ended.wait(30)


def test_a_set_too_large_to_remember_is_asked_for_again(window, tmp_path):
    (path := tmp_path / "many.txt").write_text("a\n" * 1001)
    window.take_files([path])
    window.form.picker.use_model("any")
    keep_setup(preferences := Preferences(), window.form.spec(), window.form)
    assert restore_setup(preferences, window.form)
    with pytest.raises(DecodescopeError, match="No file of prompts is chosen"):
        window.form.spec()


def test_a_sweep_cannot_be_started_while_work_is_under_way(window, qtbot):
    tab = window.dashboard.tools["Load"]
    window.workbench.launch(lambda _: lambda stop, on_update: stop.wait(30) and None)
    assert not tab.start.isEnabled() and "Press" not in tab.plots[0].hint.text()
    window.live.stop()
    qtbot.waitUntil(tab.start.isEnabled)
    assert tab.plots[0].hint.text() == "Press Start the sweep."


def test_a_synthetic_sweep_needs_no_file_of_prompts(window, qtbot, stand_in):
    window.start.chosen.emit(Choice("server", stand_in(paced(0.01, 0.002)).url, True))
    window.form.decoding.set_value("max_tokens", 4)
    tab = window.dashboard.tools["Load"]
    tab.seconds.setText("1")
    tab.start.click()
    assert "No file of prompts is chosen" in window.banner.text()
    tab.source.setCurrentText("Synthetic")
    with qtbot.waitSignal(window.live.ended, timeout=60_000):
        tab.start.click()
    assert window.workbench.results["Load"].points


def test_a_system_message_is_an_edit_before_any_file_is_chosen(window):
    window.form.prompt.kind.choose("set")
    window.form.mark_unedited()
    window.form.prompt.system.set_value("Be brief.")
    assert window.form.is_edited
