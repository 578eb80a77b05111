"""The views, laid out. Only those in sight are drawn."""

from typing import Protocol

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSizePolicy, QStackedWidget, QTabBar, QWidget

from decodescope_app.gui.playhead import Frame, Playhead
from decodescope_app.gui.theme import Theme
from decodescope_app.gui.views.engines import EnginesView
from decodescope_app.gui.views.grammar import GrammarView
from decodescope_app.gui.views.histograms import LatencyHistogram, ProbabilityHistogram
from decodescope_app.gui.views.inspector import Inspector
from decodescope_app.gui.views.model import ModelView
from decodescope_app.gui.views.output import OutputView
from decodescope_app.gui.views.requests import RequestsView
from decodescope_app.gui.views.speculation import SpeculationView
from decodescope_app.gui.views.step_plots import step_plots
from decodescope_app.gui.views.summary import SummaryStrip
from decodescope_app.gui.views.verification import VerificationView
from decodescope_app.gui.widgets import column, split

_ACROSS, _DOWN = Qt.Orientation.Horizontal, Qt.Orientation.Vertical
SESSION_TABS = ("Timing", "Grammar", "Requests", "Speculation")
_TOOL_TABS = ("Engines", "Sampler", "Model")
TABS = SESSION_TABS + _TOOL_TABS


class View(Protocol):
    def show_frame(self, frame: Frame | None) -> None: ...


class Dashboard(QWidget):
    def __init__(self, theme: Theme, playhead: Playhead) -> None:
        super().__init__()
        self._playhead = playhead
        self.summary = SummaryStrip()
        self.plots = step_plots(theme)
        self.latency = LatencyHistogram(theme)
        self.probability = ProbabilityHistogram(theme)
        self.grammar = GrammarView()
        self.requests = RequestsView(theme)
        self.speculation = SpeculationView(theme)
        self.model = ModelView()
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
        self.requests.request_clicked.connect(playhead.select_request)
        self.output.area.token_clicked.connect(playhead.select)
        self.output.request.valueChanged.connect(playhead.select_request)

    def show_tab(self, title: str) -> None:
        self.tabs.setCurrentIndex(TABS.index(title))

    @property
    def tab(self) -> str:
        return TABS[self.tabs.currentIndex()]

    @property
    def shows_the_session(self) -> bool:
        return self.tab in SESSION_TABS

    def draw(self) -> None:
        tab = self.tab
        self._pages.setCurrentWidget(self._tools.get(tab, self._session_page))
        if tab in self._tools:
            return
        self._middle.setCurrentIndex(SESSION_TABS.index(tab))
        self.inspector.setVisible(tab != "Requests")
        frame = self._playhead.frame()
        views: dict[str, tuple[View, ...]] = {
            "Timing": (*self.plots, self.latency, self.probability, self.inspector),
            "Grammar": (self.grammar, self.inspector),
            "Requests": (self.requests,),
            "Speculation": (self.speculation, self.inspector),
        }
        for view in (self.summary, *views[tab], self.output):
            view.show_frame(frame)

    def _lay_out(self) -> None:
        histograms = split(_ACROSS, {self.latency: 1000, self.probability: 1000})
        heights: dict[QWidget, int] = dict(zip(self.plots, (1500, 1100, 1300), strict=True))
        timing = split(_DOWN, {**heights, histograms: 1800})
        self._middle = _stack(timing, self.grammar, self.requests, self.speculation)
        columns = split(
            _ACROSS,
            {split(_DOWN, {self._middle: 5700, self.output: 1400}): 2000, self.inspector: 1},
        )
        columns.setStretchFactor(0, 1)
        self._session_page = column(QWidget(), self.summary, columns)
        self._tools = dict(
            zip(_TOOL_TABS, (self.engines, self.verification, self.model), strict=True)
        )
        self._pages = _stack(self._session_page, *self._tools.values())
        column(self, self.tabs, self._pages)


def _stack(*pages: QWidget) -> QStackedWidget:
    stack = QStackedWidget()
    for page in pages:
        # A page that is out of sight must not set the window's least size.
        page.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        stack.addWidget(page)
    return stack
