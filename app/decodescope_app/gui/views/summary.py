"""The strip of headline figures."""

from PySide6.QtWidgets import QFrame, QGridLayout

from decodescope.analysis.summary import METRICS, spell_summary, summarise
from decodescope.text import ABSENT
from decodescope_app.gui.playhead import Frame
from decodescope_app.gui.widgets import explained, label, shrinkable


class SummaryStrip(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.figures = {name: label(ABSENT, "figure") for name in METRICS}
        grid = QGridLayout(self)
        grid.setContentsMargins(12, 5, 8, 5)
        grid.setVerticalSpacing(0)
        for column, (name, metric) in enumerate(METRICS.items()):
            for row, widget in enumerate([label(metric.label, "muted"), self.figures[name]]):
                grid.addWidget(explained(shrinkable(widget), metric.formula), row, column)
            grid.setColumnStretch(column, 1)

    def show_frame(self, frame: Frame | None) -> None:
        spelled = spell_summary(summarise(frame.part)) if frame else {}
        for name, widget in self.figures.items():
            widget.setText(spelled.get(name, ABSENT))
