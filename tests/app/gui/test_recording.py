"""Recording an application in the window."""

import pytest
from PySide6.QtWidgets import QApplication

import decodescope
from applications import post, user
from stand_in import says

CHAT = "/v1/chat/completions"


@pytest.fixture
def server(stand_in):
    return stand_in(lambda body: says("About ", body["messages"][-1]["content"]))


def begin(window, qtbot, server):
    window.toolbar.record.trigger()
    window.start.recording.server.setText(server.url)
    with qtbot.waitSignal(window.live.began, timeout=30_000):
        window.start.recording.record.click()
    window.runner.recording.copy.click()
    name, _, url = QApplication.clipboard().text().partition("=")
    assert name == "OPENAI_BASE_URL"
    return url.removesuffix("/v1")


def end(window, qtbot):
    with qtbot.waitSignal(window.live.ended, timeout=30_000):
        window.toolbar.stop.trigger()


def test_requests_are_read_while_they_pass(window, qtbot, server, export_from_menu, tmp_path, home):
    url, dashboard = begin(window, qtbot, server), window.dashboard
    assert dashboard.no_run.isVisible() and "Waiting" in dashboard.no_run.title.text()
    assert "are saved" in window.runner.recording.notice.text()
    later = user("fur", temperature=0.25)
    later["messages"][:0] = [
        *user("cats")["messages"],
        {"role": "assistant", "content": "About cats"},
    ]
    post(url, CHAT, user("cats"))
    post(url, CHAT, later)
    pages = dashboard.output.pages
    qtbot.waitUntil(lambda: dashboard.summary.figures["tokens"].text() == "4", timeout=20_000)
    assert window.live.busy and dashboard.output.isVisible()
    pages.choose("Changes")
    assert "goes on from request 0" in pages.toPlainText()
    pages.curl.click()
    assert QApplication.clipboard().text().startswith(f"curl --no-buffer --url {server.url}")
    dashboard.output.search.begin()
    qtbot.keyClicks(dashboard.output.search.text, '"stream"')
    assert (pages.title, pages.textCursor().selectedText()) == ("Raw", '"stream"')
    dashboard.show_tab("Requests")
    assert "Pause" in dashboard.requests.table.cells()[0]
    end(window, qtbot)
    assert not window.runner.recording.isVisible()

    copy = export_from_menu(window, "A copy of the session", tmp_path / "bare.h5")
    assert b"cats" not in copy.read_bytes() and len(decodescope.load(copy).requests) == 2
    window.playhead.select_request(1)
    pages.profile.click()
    spec = window.form.spec()
    assert spec.sampling.temperature == 0.25 and spec.prompts[0].messages[-1].content == "fur"
    window.open(copy)
    assert window.banner.objectName() != "error" and not pages.controls.isVisible()


def test_a_recording_with_no_request_says_so(window, qtbot, server):
    begin(window, qtbot, server)
    end(window, qtbot)
    assert window.dashboard.no_run.title.text() == "Nothing was recorded"
    window.open(window.workbench.path)
    assert window.dashboard.no_run.isVisible()
