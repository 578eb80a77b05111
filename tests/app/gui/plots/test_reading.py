"""Reading a run: hovering, the tokens on zoomed bars, and maximising a panel."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyqtgraph as pg
import pytest
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import QMouseEvent, QTextDocumentFragment
from PySide6.QtWidgets import QApplication, QToolTip

from clipping import settle
from decodescope.analysis.findings import Finding
from decodescope.analysis.tokens import rule_costs
from decodescope.session.info import Outcome
from decodescope.session.records import make_rows
from decodescope.spec.groups.grammar import Grammar
from decodescope_app.gui.panels.findings import FindingsView
from decodescope_app.gui.widgets.basic import Card
from decodescope_app.gui.widgets.labels import Paragraph
from decodescope_app.gui.widgets.plot import PlotCard
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR
from paper import EOS, paper_session, save
from shown_results import load_sweep, walk_the_tabs


def hover(widget, point):
    """The lines that are read out there."""
    buttons = Qt.MouseButton.NoButton
    place = QPointF(point), QPointF(widget.mapToGlobal(point))
    event = QMouseEvent(QEvent.Type.MouseMove, *place, buttons, buttons, Qt.NoModifier)
    QApplication.sendEvent(widget, event)
    return QTextDocumentFragment.fromHtml(QToolTip.text()).toPlainText().splitlines()


def hover_over(plot, x, y):
    point = plot.plot.mapFromScene(plot.view.mapViewToScene(QPointF(x, y)))
    return hover(plot.plot.viewport(), point)


@pytest.fixture
def opened(window, tmp_path):
    times = np.ones(3000)
    times[2001] = 4
    pieces = [b"a"] * 2000 + [b" <b>", b"\n"] + [b"a"] * 997 + [EOS]
    session = paper_session(pieces, forward_ms=5, sampling_ms=times)
    session.probes["logprob"] = np.log(0.25)
    window.open(save(session, tmp_path / "a.h5"))
    settle()
    return window


def test_hovering_reads_out_a_bar_and_a_word(opened):
    dashboard = opened.dashboard
    steps, sampling, _ = dashboard.timing.plots
    spike = next(bar for bar in sampling.bars.bars if bar.step == 2001)
    assert hover_over(sampling, (spike.left + spike.right) / 2, 1) == [
        "Step 2,001: \\n",
        f"The slowest of the {sampling.bars.group} steps that this bar covers",
        "Sampling: 4.00 ms",
        "Whole step: 10.0 ms",
    ]
    opened.playhead.timeline.fit(opened.playhead.session, (1990, 2010))
    assert hover_over(steps, 2000, 1) == [
        "Step 2,000: ·<b>",
        "Forward: 5.00 ms",
        "Sampling: 1.00 ms",
        "Unaccounted: 4.00 ms",
        "Whole step: 10.0 ms",
    ]
    assert hover_over(dashboard.timing.latency, 4.04, 0)[1] == "1 step (<0.1%)"
    opened.playhead.select(2000)
    assert hover(dashboard.output.area.viewport(), QPoint(9, 5)) == [
        "Token 2,000: ·<b>",
        "Probability: 25.0%",
        "Decode step: 10.0 ms",
    ]


def test_only_zoomed_bars_have_their_tokens_written_on_them(opened, monkeypatch):
    plot, written = opened.dashboard.timing.plots[0], []
    text_of = plot.text_of
    monkeypatch.setattr(plot, "text_of", lambda bar: written.append(text_of(bar)) or written[-1])
    plot.canvas.grab()
    assert not written
    opened.playhead.timeline.fit(opened.playhead.session, (1990, 2010))
    plot.canvas.grab()
    assert written[9:13] == ["a", "·<b>", "\\n", "a"]


def test_every_plot_reads_something_out(window, tmp_path):
    read_out = set()
    for _ in walk_the_tabs(window, tmp_path):
        settle()
        for plot in window.findChildren(PlotCard):
            if plot.plot.isVisible():
                (left, right), (low, high) = plot.view.viewRange()
                lines = [
                    plot.read_out(plot.frame, x, y)
                    for x in np.linspace(left, right, 41)
                    for y in np.linspace(low, high, 9)
                ]
                assert any(lines), plot.title.text()
                read_out.add(type(plot))
    missed = {type(plot) for plot in window.findChildren(PlotCard)} - read_out
    # It needs two real models, and is tested with them.
    assert [kind.__name__ for kind in missed] == ["AgreementView"]


def test_any_panel_can_be_maximised_and_put_back(window, tmp_path):
    dashboard, tried = window.dashboard, set()
    for _ in walk_the_tabs(window, tmp_path):
        settle()
        cards = [card for card in dashboard.findChildren(Card) if card.isVisible()]
        before = [card.geometry() for card in cards]
        for card in set(cards) - tried:
            card.maximise.click()
            settle()
            assert [other for other in cards if other.isVisible()] == [card]
            assert card.width() == dashboard.width() and card.height() > dashboard.height() - 50
            card.maximise.click()
            settle()
            assert [other.geometry() for other in cards if other.isVisible()] == before
        tried |= set(cards)
    assert len(tried) > 25


def test_a_maximised_plot_goes_on_working_until_the_tab_changes(opened):
    dashboard, plot = opened.dashboard, opened.dashboard.timing.plots[0]
    plot.maximise.click()
    opened.playhead.seek(10)
    assert plot.bars.end == 10 and plot.x_axis.style["showValues"]
    dashboard.show_tab("Load")
    assert dashboard.tools["Load"].isVisible() and not plot.isVisible()
    dashboard.show_tab("Timing")
    assert plot.isVisible() and dashboard.output.isVisible()


def test_a_long_runs_rules_are_followed_once_and_only_for_the_grammar_tab(
    window, tmp_path, monkeypatch
):
    session = paper_session([b"a"] * 2500, grammar=True, grammar_mask_ms=1)
    session.tokens["mask_ms"] = 1
    session.tables["rewrites"] = make_rows(
        "rewrites", kind="inlining", rule="root", line=1, saved_share=0.5
    )
    grammar = Grammar(format="gbnf", text='root ::= "a"*', strategy="mask-first")
    spec = session.info.spec.model_copy(update={"grammar": grammar})
    session = replace(session, info=session.info.model_copy(update={"spec": spec}))
    follow = Mock(wraps=rule_costs._active_rules)
    monkeypatch.setattr(rule_costs, "_active_rules", follow)
    window.open(save(session, tmp_path / "a.h5"))
    assert not follow.called
    window.dashboard.show_tab("Grammar")
    assert window.dashboard.grammar.rules.cells()[1][0][:4] == ["root", "1", "50.0%", "2,500"]
    assert window.form.grammar.text.extraSelections() and follow.call_count == 1


def test_a_load_over_its_limit_is_drawn_over_it(window):
    window.draw()
    window.dashboard.show_result(load_sweep())
    settle()
    plot = window.dashboard.tools["Load"].plots[0]

    def items(kind):
        return [item for item in plot.plot.plotItem.items if isinstance(item, kind)]

    assert [10 ** line.value() for line in items(pg.InfiniteLine)] == pytest.approx([1000])
    assert [10**mark.y for mark in plot.marks[False]] == pytest.approx([400, 800, 1600])
    colours = [point.brush().color().name() for point in items(pg.ScatterPlotItem)[0].points()]
    assert colours == [ACCEPTED_COLOUR, ACCEPTED_COLOUR, plot.theme.error]
    assert "TTFT p99: 1.60 s" in hover_over(plot, 4, np.log10(1600))
    plot.subject.choose("p50")
    assert not items(pg.InfiniteLine) and "Limit" not in plot.legend.text()


def test_a_live_heat_map_leaves_the_future_empty(window):
    session = replace(paper_session([b"a"] * 20), outcome=Outcome(status="running"))
    timing = window.dashboard.timing
    window.playhead.load(session)
    timing.shows_heat.setChecked(True)
    window.dashboard.axis.choose("time")
    settle()
    window.draw()
    end_ms = session.tokens["time_ms"][-1]
    assert timing.heat_map.canvas.x_range[1] > 2 * end_ms >= 2 * timing.heat_map.chosen[-1][0]


def test_a_finding_sets_its_code_apart_and_its_quotes_stay_text(qapp):
    view = FindingsView()
    view.show_findings([Finding("empty", "It wrote `<b>  x`.", "Try <i>more</i>.")])
    title, message = view.findChildren(Paragraph)
    shown = QTextDocumentFragment.fromHtml(message.text()).toPlainText()
    assert (title.text(), shown) == ("Nothing was generated", "It wrote <b>  x. Try <i>more</i>.")
