"""A server in the window."""

import pytest
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication, QMessageBox

from decodescope_app.gui.tabs.tab_bar import SESSION_TABS
from stand_in import paced

KEY = "sk-0123456789abcdef"


@pytest.fixture
def server(stand_in):
    metrics = "vllm:num_requests_running 2\nvllm:kv_cache_usage_perc 0.5\n"
    return stand_in(paced(0, 0.001), "vllm", routes={"/metrics": metrics})


def press_run(window, qtbot):
    with qtbot.waitSignal(window.live.ended, timeout=60_000):
        window.toolbar.run.trigger()


def test_pasting_a_url_and_pressing_run(window, qtbot, server, home, export_from_menu, tmp_path):
    form, dashboard = window.form, window.dashboard
    form.loading.set_value("dtype", "float32")
    form.model.setText(f"{server.url}/v1")
    form.server.key.setText(KEY)
    form.decoding.set_value("max_tokens", 6)
    assert not form.loading.inputs["dtype"].isVisible()
    press_run(window, qtbot)
    assert server.received[-1].headers["authorization"] == f"Bearer {KEY}"
    assert dashboard.summary.figures["tokens"].text() == "6"
    assert [plot.isVisible() for plot in dashboard.timing.plots] == [True, False, False]
    assert not dashboard.tabs.is_offered("Requests") and not window.side_bar.isVisible()
    assert dashboard.findings.findings[0].kind == "grammar_ignored"
    assert form.server.model.itemText(0) == "m"
    for entry, name in (("Report page", "a.png"), ("Requests", "a.csv"), ("Perfetto", "a.json")):
        assert export_from_menu(window, entry, tmp_path / name).stat().st_size
    window.playhead.select_span((1, 3))
    window.playhead.seek(3)
    for tab in (*SESSION_TABS, *dashboard.tools):
        dashboard.show_tab(tab)
    window.close()
    assert not any(KEY.encode() in file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_a_key_does_not_follow_the_url_to_another_host(window):
    window.form.model.setText("http://127.0.0.1:1")
    window.form.server.key.setText(KEY)
    window.form.model.setText("http://127.0.0.1:1/v1")
    assert window.form.server.key.text() == KEY
    window.form.model.setText("http://127.0.0.1:2/v1")
    assert not window.form.server.key.text()


def test_a_sessions_server_is_contacted_only_once_the_user_agrees(
    new_window, qtbot, server, run_on, tmp_path
):
    def answer(button):
        QTimer.singleShot(0, lambda: QApplication.activeModalWidget().button(button).click())

    run_on(server.url, max_tokens=2)
    server.received.clear()
    (window := new_window()).open(tmp_path / "served-0.h5")
    window.close()
    # Nor does a restart agree for them.
    window = new_window()
    assert window.form.model.text() == server.url
    answer(QMessageBox.StandardButton.No)
    window.toolbar.run.trigger()
    assert not window.live.busy and not server.received
    answer(QMessageBox.StandardButton.Yes)
    press_run(window, qtbot)
    assert window.playhead.session.outcome.status == "finished" and server.bodies
