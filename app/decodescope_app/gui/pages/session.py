"""A session's page."""

from collections.abc import Iterator

from decodescope.analysis.findings import findings
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.formatting import excerpt
from decodescope.presentation.blocks import Block, FactList, Grid, Passage, SideBySide, Span
from decodescope.presentation.breakdown import breakdown_blocks, heading_of, with_no_findings
from decodescope.presentation.notes import notes
from decodescope.presentation.summary import METRICS
from decodescope.results.kinds import SESSION
from decodescope.session.session import Session
from decodescope_app.gui.pages.page import Page, is_heading
from decodescope_app.gui.panels.heat_map import HeatMap
from decodescope_app.gui.panels.histograms import (
    LatencyHistogram,
    ProbabilityHistogram,
    choose_subjects,
)
from decodescope_app.gui.panels.lanes import Lanes
from decodescope_app.gui.panels.request_plots import request_plots
from decodescope_app.gui.panels.server_load import server_load_plots
from decodescope_app.gui.panels.speculation_plots import speculation_plots
from decodescope_app.gui.panels.step_plots import step_plots
from decodescope_app.gui.panels.summary import SummaryStrip
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.widgets.theme import LIGHT

_EXCERPT_LENGTH, _EXCERPT_LINES = 400, 24


def session_page(session: Session) -> Page:
    headline, frame = SESSION.headline(session), Frame.of(session)
    page = Page(headline.title, headline)
    page.body.addWidget(summary := SummaryStrip())
    summary.show_frame(frame)
    ranked = [
        f"{rank}. {heading_of(finding)}. {finding.message}"
        for rank, finding in enumerate(findings(session), 1)
    ]
    healthy = Passage([with_no_findings(session)])
    page.add_blocks([Passage(ranked, "Findings", True) if ranked else healthy])
    page.add_blocks(account := list(breakdown_blocks(session)))
    if remarks := notes(session):
        page.add_blocks([Passage(remarks, "Notes")])
    _add_plots(page, frame)
    page.add_blocks(block for block in _tables_and_facts(session) if block not in account)
    if len(session.requests):
        page.add_blocks([_first_request(session)])
    return page


def _add_plots(page: Page, frame: Frame) -> None:
    session, timeline = frame.session, Timeline(page)
    if not len(session.tokens):
        return
    if len(session.requests) > 1:
        (in_time := Timeline(page)).axis = "time"
        page.add_plots([Lanes(LIGHT, in_time)], frame, 220)
    whole_steps, *stages = step_plots(LIGHT, timeline)
    page.add_plots([whole_steps], frame, 200)
    for plot in (*stages, *server_load_plots(LIGHT, timeline), HeatMap(LIGHT, timeline)):
        page.add_plots([plot], frame, 150)
    latency, probability = LatencyHistogram(LIGHT), ProbabilityHistogram(LIGHT)
    choose_subjects(latency, probability, session)
    probability.subject.choose("chosen")
    page.add_plots([latency, probability], frame, 220)
    if len(session.requests) > 1:
        page.add_plots(request_plots(LIGHT), frame, 220)
    if acceptance(session):
        page.add_plots(speculation_plots(LIGHT), frame, 220)


def _tables_and_facts(session: Session) -> Iterator[Block]:
    """The report's, under its headings. Its other passages quote whole outputs."""
    headlines, heading = {metric.label for metric in METRICS.values()}, list[Block]()
    for block in SESSION.blocks(session):
        # A page is made to be shared, and gives away no output but the first.
        if isinstance(block, Grid) and block.quotes_outputs and len(session.requests) > 1:
            continue
        if is_heading(block):
            heading = [block]
        elif (isinstance(block, Grid) and block.rows) or (
            isinstance(block, FactList) and block.facts and headlines.isdisjoint(block.facts)
        ):
            yield from (*heading, block)
            heading = []


def _first_request(session: Session) -> SideBySide:
    prompt, output = session.first_prompt, request_reports(session, [0])[0].text
    return SideBySide(
        f"The first of {len(session.requests):,} requests" if len(session.requests) > 1 else "",
        ("Prompt", "Output"),
        ([Span(_cut_short(prompt), False)], [Span(_cut_short(output), False)]),
    )


def _cut_short(text: str) -> str:
    lines, half = excerpt(text, _EXCERPT_LENGTH).split("\n"), _EXCERPT_LINES // 2
    return "\n".join(
        lines if len(lines) <= _EXCERPT_LINES else [*lines[:half], "…", *lines[-half:]]
    )
