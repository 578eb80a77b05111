"""The strip of headline figures."""

from PySide6.QtWidgets import QFrame, QGridLayout

from decodescope.formatting import ABSENT
from decodescope.presentation.summary import METRICS, SERVER_METRICS, headline_figures
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import label, with_tooltip


class SummaryStrip(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.figures = {name: label(ABSENT, "figure") for name in METRICS}
        self._titles = {name: label(metric.label, "muted") for name, metric in METRICS.items()}
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(12, 5, 8, 5)
        self._grid.setVerticalSpacing(0)
        self._grid.setHorizontalSpacing(10)
        self._names: list[str] = []
        for column, (name, metric) in enumerate(METRICS.items()):
            for row, widget in enumerate([self._titles[name], self.figures[name]]):
                self._grid.addWidget(with_tooltip(widget, metric.formula), row, column)
        self.show_frame(None)

    def show_frame(self, frame: Frame | None) -> None:
        texts = {name: ABSENT for name in METRICS if name not in SERVER_METRICS}
        texts = headline_figures(frame.part) if frame else texts
        for name, widget in self.figures.items():
            widget.setText(texts.get(name, ABSENT))
        if list(texts) != self._names:
            self._names = list(texts)
            for column, (name, widget) in enumerate(self.figures.items()):
                widget.setVisible(name in texts)
                self._titles[name].setVisible(name in texts)
                self._grid.setColumnStretch(column, name in texts)
