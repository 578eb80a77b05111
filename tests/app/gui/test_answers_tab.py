import json

import decodescope
import tiny
from clipping import clipped
from decodescope.analysis.findings.finding import Finding

PATIENCE_MS = 120_000


def marked(view):
    runs = view.document().firstBlock().textFormats()
    text = view.toPlainText()
    return [
        text[run.start :][: run.length]
        for run in runs
        if run.format.background().color().alpha() < 255
    ]


def test_a_tried_patch_shows_both_outputs_and_can_be_saved(qtbot, live_window, run, tmp_path):
    before, after = (json.dumps({"const": f"<b>{word}"}) for word in ("cat", "dog"))
    run(grammar={"format": "json", "text": before})
    live_window.open(tmp_path / "0.h5")
    finding = Finding("", "", variants={"a dog": {"grammar.text": after}}, changes_text=True)
    live_window.dashboard.findings.tried.emit(finding)
    qtbot.waitUntil(lambda: not live_window.live.busy, timeout=PATIENCE_MS)
    tab = live_window.dashboard.tools["Compare"]
    assert tab.answers.isVisible() and not tab.table.isVisible()
    assert [view.toPlainText() for view in tab.answers.texts] == ['"<b>cat"', '"<b>dog"']
    assert list(map(marked, tab.answers.texts)) == [["cat"], ["dog"]]
    change = tab.grammar_change
    assert change.save.isVisible() and "can allow other outputs" in change.caption.text()
    assert '+  "const": "<b>dog"' in change.diff.toPlainText().splitlines()
    change.write(saved := tmp_path / "mended.json")
    assert json.loads(saved.read_text()) == json.loads(after)
    tab.show_page("Speed")
    assert tab.table.isVisible() and not tab.answers.isVisible()


def test_the_worst_token_is_a_click_away(qtbot, window, run, engine, tmp_path):
    session = run(prompts=["a", "b"], batch_size=2)
    other = tiny.save(tmp_path / "other", tiny.make_model(initializer_range=0.28))
    result = decodescope.sweep(session, {"other": {"model": other}}, repeats=1, engine=engine)
    window.open(tmp_path / "0.h5")
    window.dashboard.show_result(result)
    (tab := window.dashboard.tools["Compare"]).show_page("Tokens")
    ranked = sorted(result.variants[0].agreement.per_token, key=lambda token: -token.kl)
    view = tab.agreement
    qtbot.waitUntil(view.isVisible)
    for button, token in ((view.worst, ranked[0]), (view.next_worst, ranked[1])):
        button.click()
        assert view.readout.text().startswith(f"Token {token.position} of request {token.request}")
        row = session.tokens_by_request[token.request][token.position]
        assert window.workbench.playhead.frame().selected == row
    assert view.read_out(view.frame, 3.2, 0)[0].startswith("Request 0, token 3")
    assert not clipped(window.dashboard)
    view.view.clicked.emit(3.2, 0)
    assert view.isVisible() and view.readout.text().startswith("Token 3 of request 0")
