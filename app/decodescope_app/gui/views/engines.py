"""The comparison of grammar engines."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QPlainTextEdit,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from decodescope.analysis.comparison_text import (
    FIGURES,
    describe_comparison,
    engine_remarks,
    spell_disagreement,
    spell_result,
)
from decodescope.comparison import Comparison
from decodescope.text import visible
from decodescope_app.gui.table import Table
from decodescope_app.gui.theme import Theme
from decodescope_app.gui.views.engine_plots import MaskTimePlot, ScalingPlot
from decodescope_app.gui.widgets import Card, explained, row_of, split, tooltip

_MOST_ROWS = 500
_SOURCES = {
    "session": "The session's output",
    "walk": "A walk of the grammar",
    "files": "Text files…",
}
_HINT = (
    "Compare feeds the same tokens through every engine, with the grammar and the tokenizer in "
    "Set-up. It needs no weights."
)


class EnginesView(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.start = QPushButton("Compare")
        self.source = explained(QComboBox(), "The tokens to feed. With no session, a walk is fed.")
        for source, title in _SOURCES.items():
            self.source.addItem(title, source)
        self.blame = explained(
            QCheckBox("Blame"), "Drop each keyword of a schema, and time it again."
        )
        self.scaling = explained(QCheckBox("Scaling"), "Time other vocabulary and grammar sizes.")
        self.figures = Table({"": ""})
        self.remarks = QPlainTextEdit(readOnly=True, placeholderText=_HINT)
        self.remarks.setFrameShape(QPlainTextEdit.Shape.NoFrame)
        self.plots = MaskTimePlot(theme), ScalingPlot(theme)
        self.disagreements = Table({"Token": "", "After": "", "Allowed by": ""}, wide=2)
        figures = Card("Figures", "Hover over a figure's name for its meaning.")
        remarks = Card("Results", "Refusals, limits, rejected texts and costly keywords.")
        self._disputes = Card("Where the masks disagree", "How many tokens, and the first few.")
        figures.body.addWidget(self.figures)
        remarks.body.addWidget(self.remarks)
        self._disputes.body.addWidget(self.disagreements)

        self.controls = row_of(self.start, self.source, self.blame, self.scaling, None)
        across = Qt.Orientation.Horizontal
        top = split(across, {figures: 1000, remarks: 1000})
        plots = split(across, {self.plots[0]: 1000, self.plots[1]: 1000})
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.controls)
        layout.addWidget(
            split(Qt.Orientation.Vertical, {top: 2600, plots: 2300, self._disputes: 1500}), 1
        )

    def show_result(self, comparison: Comparison | None) -> None:
        for plot in self.plots:
            plot.show_frame(comparison)
        self.figures.clear()
        self.disagreements.clear()
        for table in (self.figures, self.disagreements):
            table.setHeaderHidden(not comparison)
        if not comparison:
            return
        self.figures.set_columns(dict.fromkeys(["", *comparison.engines], ""))
        columns = [spell_result(result) for result in comparison.engines.values()]
        for name, *cells in zip(FIGURES, *columns, strict=True):
            row = self.figures.add([name, *(f"   {cell}" for cell in cells)])
            row.setToolTip(0, tooltip(FIGURES[name]))
        lines = [*engine_remarks(comparison), describe_comparison(comparison)]
        self.remarks.setPlainText("\n".join(f"• {visible(line)}" for line in lines))
        self._disputes.title.setText(
            f"The masks disagree at {len(comparison.disagreements):,} steps"
        )
        for each in comparison.disagreements[:_MOST_ROWS]:
            text = f"{each.text}:" if len(comparison.texts) > 1 else ""
            self.disagreements.add(
                [f"{text}{each.token}", f"{each.after[-24:]}  ", spell_disagreement(each)]
            )
