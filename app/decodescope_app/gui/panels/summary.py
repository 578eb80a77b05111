"""Where the time went, in a sentence, and the headline figures that were observed."""

from PySide6.QtWidgets import QFrame, QGridLayout, QVBoxLayout

from decodescope.presentation.breakdown import describe_the_time
from decodescope.presentation.setup import session_title
from decodescope.presentation.summary import METRICS, headline_figures
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.basic import label, with_tooltip
from decodescope_app.gui.widgets.labels import ElidedLabel


class SummaryStrip(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.sentence = ElidedLabel("lead")
        self.figures = {name: label(look="figure") for name in METRICS}
        self._titles = {name: label(metric.label, "muted") for name, metric in METRICS.items()}
        self._grid = QGridLayout()
        self._grid.setVerticalSpacing(0)
        self._grid.setHorizontalSpacing(22)
        self._grid.setColumnStretch(len(METRICS), 1)
        for column, (name, metric) in enumerate(METRICS.items()):
            for row, widget in enumerate([self._titles[name], self.figures[name]]):
                self._grid.addWidget(with_tooltip(widget, metric.formula), row, column)
                widget.hide()
        layout = QVBoxLayout(self)
        layout.setContentsMargins(10, 4, 8, 3)
        layout.setSpacing(1)
        layout.addWidget(self.sentence)
        layout.addLayout(self._grid)

    def show_frame(self, frame: Frame | None) -> None:
        if not frame:
            return
        sentence = describe_the_time(frame.session) or session_title(frame.whole)
        self.sentence.show_text("In the selected range" if frame.span else sentence)
        texts = headline_figures(frame.part)
        for name, widget in self.figures.items():
            widget.setText(texts.get(name, ""))
            if widget.isHidden() == (name in texts):
                widget.setVisible(name in texts)
                self._titles[name].setVisible(name in texts)
