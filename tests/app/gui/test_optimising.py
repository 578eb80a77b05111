import pytest
from PySide6.QtWidgets import QToolButton

from decodescope.analysis.findings import Finding
from decodescope.analysis.tokens.rule_costs import by_rule
from decodescope_app.gui.tabs.tools.grammar_bench import GrammarBenchTab

GBNF = '# Words\nroot ::= word "." number\nword ::=\n  [a-z]{12}\nnumber ::= [0-9]\n'


def test_rules_are_tinted_and_linked_to_their_tokens(window, run, tmp_path):
    session = run(grammar={"format": "gbnf", "text": GBNF})
    window.open(tmp_path / "0.h5")
    dashboard, editor = window.dashboard, window.form.grammar.text
    rules = {rule.name: rule for rule in by_rule(session)}
    word = rules["word"]
    assert word.mask_ms == pytest.approx(session.tokens["mask_ms"][word.tokens].sum())
    assert word.bits > 0 and rules["number"].tokens == [len(session.tokens) - 2]
    assert (
        {2, 3}
        <= {selection.cursor.blockNumber() for selection in editor.extraSelections()}
        <= {1, 2, 3, 4}
    )

    dashboard.show_tab("Grammar")
    table = dashboard.grammar.rules
    table.itemClicked.emit(table.topLevelItem(list(rules).index("number")), 0)
    assert (editor.textCursor().blockNumber(), window.playhead.frame().selected) == (
        4,
        len(session.tokens) - 2,
    )
    editor.insertPlainText(" ")
    assert not editor.extraSelections()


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
