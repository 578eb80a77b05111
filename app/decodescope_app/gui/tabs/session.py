"""A session as a report page. In the window, the dashboard's first tabs show it."""

from decodescope.analysis.findings import findings
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.speculation.acceptance import acceptance
from decodescope.formatting import excerpt, visible
from decodescope.presentation.costs import describe_costs
from decodescope.presentation.notes import notes
from decodescope.presentation.setup import describe_setup, model_name
from decodescope.presentation.speculation import describe_speculation
from decodescope.presentation.workload import describe_workload
from decodescope.session.session import Session
from decodescope_app.gui.panels.heat_map import HeatMap
from decodescope_app.gui.panels.histograms import (
    LatencyHistogram,
    ProbabilityHistogram,
    choose_subjects,
)
from decodescope_app.gui.panels.request_plots import request_plots
from decodescope_app.gui.panels.server_load import server_load_plots
from decodescope_app.gui.panels.speculation_plots import speculation_plots
from decodescope_app.gui.panels.step_plots import step_plots
from decodescope_app.gui.panels.summary import SummaryStrip
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.widgets.basic import label
from decodescope_app.gui.widgets.page import Page
from decodescope_app.gui.widgets.theme import LIGHT

_EXCERPT_LENGTH = 400


def report_page(session: Session) -> Page:
    info, frame = session.info, Frame.of(session)
    page = Page(model_name(info), info.started, session.outcome.status, _facts(session))
    ranked = (f"{rank}. {finding.message}" for rank, finding in enumerate(findings(session), 1))
    for remark in (*ranked, *notes(session)):
        page.body.addWidget(label(visible(remark), "note", wrap=True))
    page.body.addWidget(summary := SummaryStrip())
    summary.show_frame(frame)
    timeline = Timeline(page)
    along_the_run = [
        *step_plots(LIGHT, timeline),
        *server_load_plots(LIGHT, timeline),
        HeatMap(LIGHT, timeline),
    ]
    for plot, height in zip(along_the_run, (200, 140, 140, 140, 140, 160), strict=True):
        if plot.applies_to(frame):
            page.add_plots([plot], frame, height)
    latency, probability = LatencyHistogram(LIGHT), ProbabilityHistogram(LIGHT)
    choose_subjects(latency, probability, session)
    probability.subject.choose("chosen")
    page.add_plots([latency, probability], frame, 220)
    if len(session.requests) > 1:
        page.add_plots(request_plots(LIGHT), frame, 220)
    if acceptance(session):
        page.add_plots(
            [plot for plot in speculation_plots(LIGHT) if plot.applies_to(frame)], frame, 220
        )
    return page


def _facts(session: Session) -> dict[str, str]:
    facts = describe_setup(session.info) | describe_costs(session) | describe_speculation(session)
    if len(session.requests) > 1:
        facts |= describe_workload(session, session.info.spec.limits)
    which = " 0" if len(session.requests) > 1 else ""
    facts[f"Prompt{which}"] = excerpt(session.info.spec.all_prompts[0].excerpt, _EXCERPT_LENGTH)
    facts[f"Output{which}"] = excerpt(request_reports(session, [0])[0].text, _EXCERPT_LENGTH)
    return facts
