"""The strip of headline figures."""

from PySide6.QtWidgets import QFrame, QGridLayout

from decodescope.analysis.summary import summarise
from decodescope.formatting import ABSENT
from decodescope.presentation.summary import METRICS, format_summary
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import label, shrinkable, with_tooltip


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
                grid.addWidget(with_tooltip(shrinkable(widget), metric.formula), row, column)
            grid.setColumnStretch(column, 1)

    def show_frame(self, frame: Frame | None) -> None:
        spelled = format_summary(summarise(frame.part)) if frame else {}
        for name, widget in self.figures.items():
            widget.setText(spelled.get(name, ABSENT))
