"""Saved sessions in the window: opening, naming, searching and deleting them."""

import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QMessageBox

import paper
from decodescope.formatting import format_bytes
from decodescope_app.storage import private_folder
from paper import EOS, paper_session, save
from stand_in import paced

PATIENCE_MS = 120_000


@pytest.fixture
def saved():
    """Three sessions in the window's own folder."""
    folder = private_folder("sessions")
    return [save(paper_session([b"a"] * n + [EOS]), folder / f"{n}.h5") for n in (1, 2, 3)]


def panel_of(window):
    window.side_bar.show_page("Sessions")
    return window.sessions


def listed(panel):
    return [panel.list.item(row) for row in range(panel.list.count())]


def select(panel, *paths):
    panel.list.clearSelection()
    for item in listed(panel):
        if item.data(Qt.ItemDataRole.UserRole) in map(str, paths):
            item.setSelected(True)


def delete(panel, answer):
    panel.delete.click()
    question = panel.findChildren(QMessageBox)[-1]
    next(button for button in question.buttons() if answer in button.text()).click()
    return question.text()


def test_a_name_and_a_note_last_and_leave_the_file_as_it_was(qtbot, new_window, saved):
    before, window = (saved[0].read_bytes(), saved[0].stat().st_mtime_ns), new_window()
    window.open(saved[0])
    panel = panel_of(window)
    qtbot.keyClicks(panel.name, "<b>Before")
    qtbot.keyClicks(panel.note, "On the old build")
    assert window.windowTitle().startswith("<b>Before")
    select(panel, saved[1])
    assert (panel.name.text(), panel.note.value()) == ("", "")
    assert (saved[0].read_bytes(), saved[0].stat().st_mtime_ns) == before

    panel = panel_of(new_window())
    panel.search.setText("BUILD before")
    (item,) = listed(panel)
    assert item.text().startswith("<b>Before\n") and "On the old build" in item.text()
    assert panel.space.text() == f"1 of 3 sessions, {format_bytes(len(before[0]))}"


def test_two_windows_keep_each_others_names(qtbot, new_window, saved):
    panels = panel_of(new_window()), panel_of(new_window())
    for panel, path, name in zip(panels, saved, "xy", strict=False):
        select(panel, path)
        qtbot.keyClicks(panel.name, name)
    assert [panels[0].catalog.annotation_of(path).name for path in saved] == ["x", "y", ""]


def test_a_run_that_ends_does_not_take_over_a_name_that_is_being_typed(qtbot, window, saved):
    select(panel := panel_of(window), saved[0])
    window.activateWindow()
    panel.name.setFocus()
    qtbot.waitUntil(panel.name.hasFocus)
    qtbot.keyClicks(panel.name, "a")
    panel.add(saved[1], paper_session([EOS]))
    qtbot.keyClicks(panel.name, "b")
    assert [panel.catalog.annotation_of(path).name for path in saved] == ["ab", "", ""]


def test_damaged_notes_are_not_overwritten(qtbot, window, saved):
    (notes := saved[0].with_name("notes.json")).write_text('{"half')
    select(panel := panel_of(window), saved[0])
    qtbot.keyClicks(panel.name, "x")
    assert "cannot be read" in window.banner.text() and notes.read_text() == '{"half'


def test_only_what_is_selected_and_confirmed_is_deleted(window, saved):
    window.open(saved[0])
    select(panel := panel_of(window), saved[0], saved[2])
    size = format_bytes(saved[0].stat().st_size + saved[2].stat().st_size)
    assert f"2 sessions, and free {size}" in delete(panel, "Cancel")
    assert all(path.exists() for path in saved)
    delete(panel, "Delete")
    assert [path.exists() for path in saved] == [False, True, False]
    assert window.playhead.session is None and len(listed(panel)) == 1


def test_what_the_search_hides_is_not_deleted(window, saved):
    select(panel := panel_of(window), *saved)
    panel.search.setText("2.h5")
    delete(panel, "Delete")
    assert [path.exists() for path in saved] == [True, False, True]


def test_a_sweeps_loads_count_and_go_with_it_but_no_other_file(window, saved):
    (folder := saved[0].with_suffix(".points")).mkdir()
    (folder / "point-1.h5").write_bytes(bytes(5_000_000))
    (folder / "mine.txt").touch()
    select(panel := panel_of(window), saved[0])
    size = format_bytes(saved[0].stat().st_size + 5_000_000)
    assert size in delete(panel, "Delete")
    assert [path.name for path in folder.iterdir()] == ["mine.txt"]


WRITE = """
import pathlib, sys
from decodescope.session.writer import SessionWriter
from paper import paper_session
writer = SessionWriter(pathlib.Path(sys.argv[1]), paper_session([b"a"]))
print(flush=True)
sys.stdin.read()
"""


def test_a_session_that_another_program_is_writing_is_not_deleted(window):
    path, pipe = private_folder("sessions") / "a.h5", subprocess.PIPE
    command, folder = [sys.executable, "-c", WRITE, path], Path(paper.__file__).parent
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        select(panel := panel_of(window), path)
        delete(panel, "Delete")
    assert path.exists() and "still writing" in window.banner.text()


def test_a_file_from_elsewhere_can_leave_the_list_and_stay(window, tmp_path):
    window.open(path := save(paper_session([b"a", EOS]), tmp_path / "mine.h5"))
    panel = panel_of(window)
    assert str(path) in delete(panel, "Cancel")
    panel.forget.click()
    assert path.exists() and not listed(panel)


def test_two_selected_sessions_are_compared(window, saved):
    select(panel := panel_of(window), *saved[:2])
    panel.compare.click()
    assert window.dashboard.tab == "Compare"
    assert sorted(len(side.tokens) for side in window.workbench.compared.values()) == [2, 3]


def test_opening_a_session_keeps_edits_also_after_a_restart(new_window, saved):
    window = new_window()
    window.form.grammar.text.set_value('{"type": "string"}')
    edited = window.form.spec()
    window.open(saved[0])
    assert window.form.spec() == edited and window.side_bar.edits_kept.isVisible()
    window.close()

    (window := new_window()).open(saved[0])
    assert window.form.spec() == edited
    window.side_bar.use_session.click()
    assert window.form.spec().prompt == "<b>Hi</b>" and not window.side_bar.edits_kept.isVisible()
    window.form.decoding.set_value("sampling.top_p", "half typed")
    window.open(saved[1])
    assert window.form.decoding.text("sampling.top_p") == "half typed"


def test_a_run_holds_off_deleting_and_its_settings_are_then_no_edits(
    qtbot, window, stand_in, saved
):
    window.form.model.setText(stand_in(paced(0, 0.001), "vllm").url)
    window.form.decoding.set_value("max_tokens", 2)
    select(panel := panel_of(window), saved[1])
    with qtbot.waitSignal(window.live.ended, timeout=PATIENCE_MS):
        window.run()
        assert not panel.delete.isEnabled()
    assert panel.delete.isEnabled()
    window.open(saved[0])
    assert window.form.spec().prompt == "<b>Hi</b>"


def test_a_failed_run_shows_no_figures_and_leads_back(qtbot, window, saved):
    window.open(saved[0])
    window.form.model.setText("absent.gguf")
    with qtbot.waitSignal(window.live.ended, timeout=PATIENCE_MS):
        window.run()
    view = window.dashboard.no_run
    assert view.isVisible() and "does not exist" in view.text.text()
    assert not window.dashboard.summary.isVisible() and window.dashboard.exportable is None
    assert window.windowTitle() == "decodescope"
    view.back.click()
    assert window.workbench.path == saved[0] and window.form.model.text() == "absent.gguf"


def test_a_tool_that_fails_does_not_keep_its_last_result(qtbot, window, stand_in):
    window.form.model.setText(stand_in(paced(0, 0.001), "vllm").url)
    window.form.decoding.set_value("max_tokens", 2)
    window.dashboard.show_tab("Load")
    tab = window.dashboard.tools["Load"]
    tab.mode.setCurrentIndex(tab.mode.findData("concurrencies"))
    tab.loads.setText("1")
    tab.seconds.setText("2")
    with qtbot.waitSignal(window.live.ended, timeout=PATIENCE_MS):
        tab.start.click()
    assert window.dashboard.exportable
    window.form.server.model.setCurrentText("no such model")
    with qtbot.waitSignal(window.live.ended, timeout=PATIENCE_MS):
        tab.start.click()
    assert "no such model" in window.banner.text() and window.dashboard.exportable is None


def test_naming_in_one_window_keeps_a_note_from_another(qtbot, new_window, saved):
    first, second = panel_of(new_window()), panel_of(new_window())
    for panel in (first, second):
        select(panel, saved[0])
    qtbot.keyClicks(first.note, "kept")
    qtbot.keyClicks(second.name, "n")
    assert first.catalog.annotation_of(saved[0]).model_dump() == {"name": "n", "note": "kept"}


def test_a_file_that_was_written_over_is_not_listed_as_the_old_run(qtbot, window, tmp_path):
    window.open(path := save(old := paper_session([b"a", EOS]), tmp_path / "run.h5"))
    panel = panel_of(window)
    qtbot.keyClicks(panel.name, "junk")
    info = old.info.model_copy(update={"started": old.info.started + timedelta(hours=1)})
    save(new := replace(old, info=info), tmp_path / "new.h5").replace(path)
    panel.refresh()
    assert listed(panel)[0].text().startswith("Changed since it was opened")
    panel.add(path, new)
    panel.refresh()
    assert not any(word in listed(panel)[0].text() for word in ("junk", "Changed"))
