from dataclasses import replace

import pytest
from PySide6.QtWidgets import QToolButton

from decodescope.analysis.findings import Finding
from decodescope.analysis.tokens.rule_costs import by_rule
from decodescope.session.info import Outcome, Progress
from decodescope.session.records import make_rows
from decodescope_app.gui.tabs.tools.grammar_bench import GrammarBenchTab
from paper import paper_session, save

GBNF = '# Words\nroot ::= word "." number\nword ::=\n  [a-z]{12}\nnumber ::= [0-9]\n'


def test_a_proved_rule_is_tinted_and_all_are_linked_to_their_tokens(window, run, tmp_path):
    session = run(grammar={"format": "gbnf", "text": GBNF})
    session.tables["rewrites"] = make_rows(
        "rewrites", kind="inlining", rule="word", line=3, saved_share=0.5
    )
    window.open(save(session, tmp_path / "proved.h5"))
    dashboard, editor = window.dashboard, window.form.grammar.text
    rules = {rule.name: rule for rule in by_rule(session)}
    word = rules["word"]
    assert word.mask_ms == pytest.approx(session.tokens["mask_ms"][word.tokens].sum())
    assert word.bits > 0 and rules["number"].tokens == [len(session.tokens) - 2]
    assert {selection.cursor.blockNumber() for selection in editor.extraSelections()} == {2, 3}
    assert list(rules) == ["word", "root", "number"]

    dashboard.show_tab("Grammar")
    table = dashboard.grammar.rules
    table.itemClicked.emit(table.topLevelItem(list(rules).index("number")), 0)
    assert (editor.textCursor().blockNumber(), window.playhead.frame().selected) == (
        4,
        len(session.tokens) - 2,
    )
    editor.insertPlainText(" ")
    assert not editor.extraSelections()


def test_the_findings_show_while_the_further_passes_run(window, tmp_path):
    whole = paper_session([b"a"] * 5, finish="length")
    window.live.began.emit(whole.until(2), tmp_path / "live.h5")
    window.live.progressed.emit(Progress(text="Reading the prompt"))
    assert not window.dashboard.findings.findings
    window.live.grew.emit(replace(whole, outcome=Outcome(status="running")))
    window.live.progressed.emit(Progress(text="A further pass"))
    view = window.dashboard.findings
    assert view.isVisible() and [finding.kind for finding in view.findings] == ["cut_off"]


def test_a_finding_leads_to_a_saved_grammar_and_its_proof(live_window, run, qtbot, tmp_path):
    text = 'root ::= "ab" | "ac"\n'
    run(grammar={"format": "gbnf", "text": text})
    live_window.open(tmp_path / "0.h5")
    findings, tab = live_window.dashboard.findings, live_window.dashboard.tool(GrammarBenchTab)
    findings.show_findings([Finding("slow_grammar", "It is slow.", can_optimise=True)])
    (button,) = (button for button in findings.findChildren(QToolButton) if button.text())
    button.click()
    qtbot.waitUntil(lambda: tab.change.isVisible() and not live_window.live.busy, timeout=90_000)
    bench = live_window.dashboard.exportable
    assert (
        bench.texts[0].name == "output 0 of the session" and "xgrammar" in tab.change.caption.text()
    )
    tab.change.write(tmp_path / "out.gbnf")
    assert (tmp_path / "out.gbnf").read_text() == bench.optimised.after
