"""A session or a result as one PNG page, made of the window's own views."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QApplication, QHBoxLayout, QVBoxLayout, QWidget

from decodescope.analysis.findings import findings
from decodescope.analysis.requests.outputs import request_reports
from decodescope.formatting import excerpt, visible
from decodescope.presentation.costs import describe_costs
from decodescope.presentation.notes import notes
from decodescope.presentation.setup import describe_setup, model_name
from decodescope.presentation.speculation import describe_speculation
from decodescope.presentation.workload import describe_workload
from decodescope.results.kinds import Saved
from decodescope.session.session import Session
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.sampler_check.result import SamplerCheckResult
from decodescope.studies.sampler_check.wording import describe_verification, sampler_name
from decodescope_app.gui.panels.heat_map import HeatMap
from decodescope_app.gui.panels.histograms import LatencyHistogram, ProbabilityHistogram
from decodescope_app.gui.panels.request_plots import request_plots
from decodescope_app.gui.panels.sampler_check_plots import Shown, sampler_check_plots
from decodescope_app.gui.panels.speculation_plots import speculation_plots
from decodescope_app.gui.panels.step_plots import step_plots
from decodescope_app.gui.panels.summary import SummaryStrip
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.tabs.experiment import ExperimentTab
from decodescope_app.gui.tabs.grammar_bench import GrammarBenchTab
from decodescope_app.gui.widgets.basic import fact_grid, label, shrinkable
from decodescope_app.gui.widgets.pictures import save_png
from decodescope_app.gui.widgets.plot import PlotCard
from decodescope_app.gui.widgets.theme import LIGHT, palette, style_sheet

_WIDTH = 1100
_SCALE = 1.5
_EXCERPT_LENGTH = 400


def export_png(saved: Saved, path: Path, overwrite: bool = False) -> None:
    page: Page
    if isinstance(saved, Session):
        page = RunPage(saved)
    elif isinstance(saved, SamplerCheckResult):
        page = VerificationPage(saved)
    else:
        page = ContrastPage(saved) if isinstance(saved, ExperimentResult) else EnginesPage(saved)
    page.setAttribute(Qt.WidgetAttribute.WA_DontShowOnScreen)
    # Only a page with wrapped text has a height that depends on its width.
    height = page.heightForWidth(_WIDTH) if page.hasHeightForWidth() else page.sizeHint().height()
    page.resize(_WIDTH, height)
    page.show()
    # The plots take their sizes, and so their number of bars, from queued events.
    QApplication.sendPostedEvents()
    image = QImage(QSize(page.size() * _SCALE), QImage.Format.Format_RGB32)
    image.setDevicePixelRatio(_SCALE)
    page.render(image)
    page.close()
    page.deleteLater()
    save_png(image, path, overwrite)


class Page(QWidget):
    def __init__(self, title: str, started: datetime, state: str, facts: dict[str, str]) -> None:
        super().__init__(autoFillBackground=True)
        self.setPalette(palette(LIGHT))
        self.setStyleSheet(style_sheet(LIGHT) + f"QLabel {{ color: {LIGHT.text}; }}")
        self.body = QVBoxLayout(self)
        self.body.setContentsMargins(20, 16, 20, 16)
        self.body.setSizeConstraint(QVBoxLayout.SizeConstraint.SetNoConstraint)
        self.body.addWidget(shrinkable(label(visible(title), "headline")))
        self.body.addWidget(
            label(f"decodescope report · {started:%Y-%m-%d %H:%M %Z} · {state}", "muted")
        )
        self.body.addLayout(fact_grid(facts))


class VerificationPage(Page):
    def __init__(self, verification: SamplerCheckResult) -> None:
        versions = ", ".join(f"{name} {it}" for name, it in verification.versions.items())
        facts = describe_verification(verification) | ({"Versions": versions} if versions else {})
        super().__init__(
            sampler_name(verification), verification.started, verification.verdict, facts
        )
        if verification.worst_row is None:
            return
        frequencies, rows, progress = plots = sampler_check_plots(LIGHT)
        pair = QHBoxLayout()
        self.body.addWidget(frequencies)
        self.body.addLayout(pair)
        pair.addWidget(rows)
        pair.addWidget(progress)
        for plot in plots:
            plot.setFixedHeight(260)
            plot.show_frame(Shown(verification, verification.rows[verification.worst_row]))


class ContrastPage(Page):
    def __init__(self, contrast: ExperimentResult) -> None:
        title = f"{', '.join(it.name for it in contrast.variants)} against {contrast.base.name}"
        super().__init__(title, contrast.started, "comparison", contrast.base.setup)
        self.body.addWidget(view := ExperimentTab(LIGHT))
        view.controls.hide()
        view.show_result(contrast)
        view.table.fit_height()
        view.setFixedHeight(view.table.height() + 440)


class EnginesPage(Page):
    def __init__(self, comparison: GrammarBenchResult) -> None:
        super().__init__("Grammar engines", comparison.started, "comparison", {})
        self.body.addWidget(view := GrammarBenchTab(LIGHT))
        view.controls.hide()
        view.show_result(comparison)
        view.setFixedHeight(800)


class RunPage(Page):
    def __init__(self, session: Session) -> None:
        info = session.info
        super().__init__(model_name(info), info.started, session.outcome.status, _facts(session))
        layout = self.body
        ranked = (f"{rank}. {it.message}" for rank, it in enumerate(findings(session), 1))
        for remark in (*ranked, *notes(session)):
            layout.addWidget(label(visible(remark), "note", wrap=True))

        frame = Frame.of(session)
        summary, timeline = SummaryStrip(), Timeline(self)
        plots = [*step_plots(LIGHT, timeline), HeatMap(LIGHT, timeline)]
        latency, probability = LatencyHistogram(LIGHT), ProbabilityHistogram(LIGHT)
        probability.subject.choose("chosen")
        layout.addWidget(summary)
        summary.show_frame(frame)
        for plot, height in zip(plots, (200, 140, 140, 160), strict=True):
            layout.addWidget(plot)
            plot.setFixedHeight(height)
            plot.show_frame(frame)
        self._add_row([latency, probability], frame)
        if len(session.requests) > 1:
            self._add_row(request_plots(LIGHT), frame)
        if info.draft:
            self._add_row(speculation_plots(LIGHT), frame)

    def _add_row(self, plots: Iterable[PlotCard[Frame]], frame: Frame) -> None:
        self.body.addLayout(row := QHBoxLayout())
        for plot in plots:
            row.addWidget(plot, 1)
            plot.setFixedHeight(220)
            plot.show_frame(frame)


def _facts(session: Session) -> dict[str, str]:
    facts = describe_setup(session.info) | describe_costs(session) | describe_speculation(session)
    if len(session.requests) > 1:
        facts |= describe_workload(session, session.info.spec.limits)
    which = " 0" if len(session.requests) > 1 else ""
    facts[f"Prompt{which}"] = excerpt(session.info.spec.all_prompts[0].excerpt, _EXCERPT_LENGTH)
    facts[f"Output{which}"] = excerpt(request_reports(session, [0])[0].text, _EXCERPT_LENGTH)
    return facts
