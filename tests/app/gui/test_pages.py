"""What the PNG pages hold."""

from dataclasses import replace

import pytest
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QAbstractButton

from decodescope.presentation.blocks import FactList, Grid, Passage
from decodescope.presentation.summary import METRICS
from decodescope.results.kinds import KINDS, SESSION, kind_of, read_result
from decodescope.spec.groups.grammar import Grammar
from decodescope_app.gui.pages.kinds import PAGES, report_page
from decodescope_app.gui.pages.page import Page
from decodescope_app.gui.pages.text import TextCard
from decodescope_app.gui.panels.studies.decision import SideBars
from decodescope_app.gui.widgets.plot import PlotCard
from own_files import unpacked
from paper import EOS, paper_session, paper_set, paper_speculation

pytestmark = pytest.mark.usefixtures("qapp")
RESULTS = {
    "no grammar": lambda: paper_session([b"a", b"b", EOS], forward_ms=1),
    "a set": lambda: paper_set([[10, 20], [15, 30, 40]]),
    "drafts that were not timed against plain steps": paper_speculation,
}
FILES = [f"format-1{kind}.h5" for kind in ("", "-experiment", "-grammar_bench", "-sampler_check")]


def text_of(page):
    return "\n".join(card.document.toPlainText() for card in page.findChildren(TextCard))


def test_every_kind_has_a_page():
    assert set(PAGES) == {kind.name for kind in KINDS}


@pytest.mark.parametrize("name", [*RESULTS, *FILES])
def test_a_page_has_the_reports_tables_and_no_controls_or_empty_plots(tmp_path, name):
    result = RESULTS[name]() if name in RESULTS else read_result(unpacked(name, tmp_path))
    page = report_page(result)
    page.save(tmp_path / "a.png", overwrite=False)
    plots = page.findChildren(PlotCard)
    assert plots or page.findChildren(SideBars)
    assert not any(plot.hint.text() for plot in plots)
    assert not any(button.isVisibleTo(page) for button in page.findChildren(QAbstractButton))
    blocks = list(kind_of(result).blocks(result))
    names = {name for block in blocks if isinstance(block, FactList) for name in block.facts}
    at_the_top = {"Status", *(metric.label for metric in METRICS.values())}
    assert names - at_the_top <= set(text_of(page).split("\n"))
    tables = [block for block in blocks if isinstance(block, Grid) and not block.quotes_outputs]
    cells = {" ".join(cell.split()) for table in tables for row in table.rows for cell in row}
    assert cells and cells <= set(text_of(page).split("\n"))
    for card in page.findChildren(TextCard):
        assert card.height() >= card.document.size().height()
        assert card.width() >= card.document.size().width() - card.document.documentMargin()


def test_an_output_keeps_its_lines_and_is_never_markup():
    text = text_of(report_page(paper_session([b"<s>one", b"\n", b"  `two` &amp;\x1b", EOS])))
    assert "<s>one\n  `two` &amp;\\x1b" in text and "<b>Hi</b>" in text


def test_a_page_quotes_little_of_a_run():
    text = text_of(report_page(paper_session([b"@" * 5000, EOS])))
    assert text.count("@") == 400 and "/private/place" not in text


def test_a_report_that_is_too_long_for_a_picture_says_so(tmp_path):
    page = Page("Long", SESSION.headline(paper_session([EOS])))
    page.add_blocks([Grid(["Row"], [["a"]] * 100), *[Passage(["line"] * 50)] * 100])
    assert "40 more rows" in text_of(page) and text_of(page).endswith("has the rest.")
    page.save(tmp_path / "a.png", overwrite=False)
    assert 10_000 < QImage(str(tmp_path / "a.png")).height() < 32_767


def test_a_page_quotes_no_output_but_the_first():
    session = paper_set([[(b"public", 1), (EOS, 2)], [(b"private", 3), (EOS, 4)]])
    session.steps["grammar_mask_ms"] = session.tokens["mask_ms"] = 0.01
    grammar = Grammar(format="regex", text="[a-z]+", strategy="mask-first")
    spec = session.info.spec.model_copy(update={"grammar": grammar})
    info = session.info.model_copy(update={"spec": spec, "grammar_engine": "llguidance"})
    session = replace(session, info=info)
    tables = [block.rows for block in SESSION.blocks(session) if isinstance(block, Grid)]
    text = text_of(report_page(session))
    assert "private" in str(tables)
    assert "Grammar cost" in text and "private" not in text
