"""The views of a session, laid out."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSplitter, QVBoxLayout, QWidget

from decodescope_app.gui.playhead import Frame, Playhead
from decodescope_app.gui.theme import Theme
from decodescope_app.gui.views.histograms import LatencyHistogram, ProbabilityHistogram
from decodescope_app.gui.views.inspector import Inspector
from decodescope_app.gui.views.output import OutputView
from decodescope_app.gui.views.step_plots import step_plots
from decodescope_app.gui.views.summary import SummaryStrip


class Dashboard(QWidget):
    def __init__(self, theme: Theme, playhead: Playhead) -> None:
        super().__init__()
        self.summary = SummaryStrip()
        self.plots = step_plots(theme)
        self.latency = LatencyHistogram(theme)
        self.probability = ProbabilityHistogram(theme)
        self.output = OutputView(theme)
        self.inspector = Inspector(theme)
        for plot in self.plots:
            plot.step_clicked.connect(playhead.select_step)
        self.output.area.token_clicked.connect(playhead.select)
        self.output.request.valueChanged.connect(playhead.select_request)

        across, down = Qt.Orientation.Horizontal, Qt.Orientation.Vertical
        histograms = _split(across, {self.latency: 1000, self.probability: 1000})
        heights: dict[QWidget, int] = dict(zip(self.plots, (1500, 1100, 1300), strict=True))
        middle = _split(down, {**heights, histograms: 1800, self.output: 1500})
        columns = _split(across, {middle: 2000, self.inspector: 1})
        columns.setStretchFactor(0, 1)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(5)
        layout.addWidget(self.summary)
        layout.addWidget(columns, 1)

    def show_frame(self, frame: Frame | None) -> None:
        self.summary.show_frame(frame)
        for plot in (*self.plots, self.latency, self.probability):
            plot.show_frame(frame)
        self.output.show_frame(frame)
        self.inspector.show_frame(frame)


def _split(orientation: Qt.Orientation, sizes: dict[QWidget, int]) -> QSplitter:
    splitter = QSplitter(orientation, handleWidth=5)
    for widget in sizes:
        splitter.addWidget(widget)
    splitter.setSizes(list(sizes.values()))
    return splitter
