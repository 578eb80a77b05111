"""A session or a result as one PNG page, made of the window's own views."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QApplication, QHBoxLayout, QVBoxLayout, QWidget

from decodescope.analysis.costs import describe_costs
from decodescope.analysis.findings import findings, notes
from decodescope.analysis.requests import request_reports
from decodescope.analysis.setup import describe_setup, model_name
from decodescope.analysis.speculation_text import describe_speculation
from decodescope.analysis.workload_text import describe_workload
from decodescope.comparison import Comparison
from decodescope.experiments.results import Contrast
from decodescope.saved import Saved
from decodescope.session.memory import Session
from decodescope.text import excerpt, visible
from decodescope.verification.results import Verification
from decodescope.verification.text import describe_verification, sampler_name
from decodescope_app.gui.pictures import save_png
from decodescope_app.gui.playhead import Frame
from decodescope_app.gui.theme import LIGHT, palette, style_sheet
from decodescope_app.gui.timeline import Timeline
from decodescope_app.gui.views.contrast import ContrastView
from decodescope_app.gui.views.engines import EnginesView
from decodescope_app.gui.views.heat_map import HeatMap
from decodescope_app.gui.views.histograms import LatencyHistogram, ProbabilityHistogram
from decodescope_app.gui.views.plot import PlotCard
from decodescope_app.gui.views.request_plots import request_plots
from decodescope_app.gui.views.speculation import speculation_plots
from decodescope_app.gui.views.step_plots import step_plots
from decodescope_app.gui.views.summary import SummaryStrip
from decodescope_app.gui.views.verification_plots import Shown, verification_plots
from decodescope_app.gui.widgets import fact_grid, label, shrinkable

_WIDTH = 1100
_SCALE = 1.5
_EXCERPT_LENGTH = 400


def export_png(saved: Saved, path: Path, overwrite: bool = False) -> None:
    page: Page
    if isinstance(saved, Session):
        page = RunPage(saved)
    elif isinstance(saved, Verification):
        page = VerificationPage(saved)
    else:
        page = ContrastPage(saved) if isinstance(saved, Contrast) else EnginesPage(saved)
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
    def __init__(self, verification: Verification) -> None:
        versions = ", ".join(f"{name} {it}" for name, it in verification.versions.items())
        facts = describe_verification(verification) | ({"Versions": versions} if versions else {})
        super().__init__(
            sampler_name(verification), verification.started, verification.verdict, facts
        )
        if verification.worst_row is None:
            return
        frequencies, rows, progress = plots = verification_plots(LIGHT)
        pair = QHBoxLayout()
        self.body.addWidget(frequencies)
        self.body.addLayout(pair)
        pair.addWidget(rows)
        pair.addWidget(progress)
        for plot in plots:
            plot.setFixedHeight(260)
            plot.show_frame(Shown(verification, verification.rows[verification.worst_row]))


class ContrastPage(Page):
    def __init__(self, contrast: Contrast) -> None:
        title = f"{', '.join(it.name for it in contrast.variants)} against {contrast.base.name}"
        super().__init__(title, contrast.started, "comparison", contrast.base.setup)
        self.body.addWidget(view := ContrastView(LIGHT))
        view.controls.hide()
        view.show_result(contrast)
        view.table.fit_height()
        view.setFixedHeight(view.table.height() + 440)


class EnginesPage(Page):
    def __init__(self, comparison: Comparison) -> None:
        super().__init__("Grammar engines", comparison.started, "comparison", {})
        self.body.addWidget(view := EnginesView(LIGHT))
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
