"""The strip of headline figures."""

from PySide6.QtWidgets import QFrame, QGridLayout

from decodescope.formatting import ABSENT
from decodescope.presentation.summary import METRICS, SERVER_METRICS, headline_figures
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import label, shrinkable, with_tooltip


class SummaryStrip(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.figures = {name: label(ABSENT, "figure") for name in METRICS}
        self._titles = {name: label(metric.label, "muted") for name, metric in METRICS.items()}
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(12, 5, 8, 5)
        self._grid.setVerticalSpacing(0)
        for column, (name, metric) in enumerate(METRICS.items()):
            for row, widget in enumerate([self._titles[name], self.figures[name]]):
                self._grid.addWidget(with_tooltip(shrinkable(widget), metric.formula), row, column)
        self.show_frame(None)

    def show_frame(self, frame: Frame | None) -> None:
        spelled = {name: ABSENT for name in METRICS if name not in SERVER_METRICS}
        spelled = headline_figures(frame.part) if frame else spelled
        for column, (name, widget) in enumerate(self.figures.items()):
            widget.setText(spelled.get(name, ABSENT))
            widget.setVisible(name in spelled)
            self._titles[name].setVisible(name in spelled)
            self._grid.setColumnStretch(column, name in spelled)
