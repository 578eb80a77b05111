"""The views, laid out. Only those in sight are drawn."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QStackedWidget, QTabBar, QVBoxLayout, QWidget

from decodescope_app.gui.playhead import Playhead
from decodescope_app.gui.theme import Theme
from decodescope_app.gui.views.engines import EnginesView
from decodescope_app.gui.views.grammar import GrammarView
from decodescope_app.gui.views.histograms import LatencyHistogram, ProbabilityHistogram
from decodescope_app.gui.views.inspector import Inspector
from decodescope_app.gui.views.output import OutputView
from decodescope_app.gui.views.step_plots import step_plots
from decodescope_app.gui.views.summary import SummaryStrip
from decodescope_app.gui.views.verification import VerificationView
from decodescope_app.gui.widgets import split

_ACROSS, _DOWN = Qt.Orientation.Horizontal, Qt.Orientation.Vertical
TABS = ("Timing", "Grammar", "Engines", "Sampler")


class Dashboard(QWidget):
    def __init__(self, theme: Theme, playhead: Playhead) -> None:
        super().__init__()
        self._playhead = playhead
        self.summary = SummaryStrip()
        self.plots = step_plots(theme)
        self.latency = LatencyHistogram(theme)
        self.probability = ProbabilityHistogram(theme)
        self.grammar = GrammarView()
        self.output = OutputView(theme)
        self.inspector = Inspector(theme)
        self.engines = EnginesView(theme)
        self.verification = VerificationView(theme)
        self.tabs = QTabBar(drawBase=False, expanding=False)
        for title in TABS:
            self.tabs.addTab(title)
        self._lay_out()
        for plot in self.plots:
            plot.step_clicked.connect(playhead.select_step)
        self.grammar.token_clicked.connect(playhead.select)
        self.output.area.token_clicked.connect(playhead.select)
        self.output.request.valueChanged.connect(playhead.select_request)

    def show_tab(self, title: str) -> None:
        self.tabs.setCurrentIndex(TABS.index(title))

    @property
    def tab(self) -> str:
        return TABS[self.tabs.currentIndex()]

    def draw(self) -> None:
        tab = self.tab
        self._pages.setCurrentIndex({"Engines": 1, "Sampler": 2}.get(tab, 0))
        if self._pages.currentIndex():
            return
        self._middle.setCurrentIndex(tab == "Grammar")
        frame = self._playhead.frame()
        self.summary.show_frame(frame)
        if tab == "Grammar":
            self.grammar.show_frame(frame)
        else:
            for plot in (*self.plots, self.latency, self.probability):
                plot.show_frame(frame)
        self.output.show_frame(frame)
        self.inspector.show_frame(frame)

    def _lay_out(self) -> None:
        histograms = split(_ACROSS, {self.latency: 1000, self.probability: 1000})
        heights: dict[QWidget, int] = dict(zip(self.plots, (1500, 1100, 1300), strict=True))
        self._middle = _stack(split(_DOWN, {**heights, histograms: 1800}), self.grammar)
        columns = split(
            _ACROSS,
            {split(_DOWN, {self._middle: 5700, self.output: 1400}): 2000, self.inspector: 1},
        )
        columns.setStretchFactor(0, 1)
        self._pages = _stack(
            _column(QWidget(), self.summary, columns), self.engines, self.verification
        )
        _column(self, self.tabs, self._pages)


def _stack(*pages: QWidget) -> QStackedWidget:
    stack = QStackedWidget()
    for page in pages:
        stack.addWidget(page)
    return stack


def _column(parent: QWidget, top: QWidget, rest: QWidget) -> QWidget:
    layout = QVBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(5)
    layout.addWidget(top)
    layout.addWidget(rest, 1)
    return parent
