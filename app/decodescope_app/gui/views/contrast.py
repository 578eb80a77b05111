"""The comparison of two sessions, or of a session's variants."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import (
    QComboBox,
    QPushButton,
    QSpinBox,
    QTreeWidgetItem,
    QVBoxLayout,
    QWidget,
)

from decodescope.experiments.results import Contrast
from decodescope.experiments.text import (
    COLUMNS,
    LABELS,
    describe_method,
    describe_quickest,
    describe_variant,
    spell_ratio,
)
from decodescope.text import visible
from decodescope_app.gui.table import Table
from decodescope_app.gui.theme import ACCEPTED_COLOUR, Theme
from decodescope_app.gui.views.contrast_plots import Chosen, contrast_plots
from decodescope_app.gui.widgets import Card, FactsCard, explained, row_of, split

_ROW = Qt.ItemDataRole.UserRole + 1
_SWEEPS = (
    "grammar=none",
    "grammar-engine=llguidance,xgrammar",
    "grammar-strategy=sample-first,truncate-first",
    "sampler=transformers",
    "draft=ngram",
    "batch-size=2,4,8",
)
_HINT = (
    "Compare the session that is open with another, or sweep a setting: the session's own tokens "
    "are then forced through each value, with the repeats taking turns."
)


class ContrastView(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._contrast: Contrast | None = None
        self._colours = {"slower": theme.error, "faster": ACCEPTED_COLOUR}
        self.choose = QPushButton("Compare with a session…")
        self.again = explained(QPushButton("Run both again"), "In turns, for narrow intervals.")
        self.variants = explained(
            QComboBox(editable=True),
            "Options of `decodescope run` and their values, with spaces between.",
        )
        self.variants.addItems(_SWEEPS)
        self.variants.setMinimumWidth(260)
        self.sweep = QPushButton("Sweep")
        self.repeats = explained(
            QSpinBox(maximum=1000, suffix=" repeats"),
            "For every experiment, also Try it. More repeats give narrower intervals.",
        )
        self.repeats.setSpecialValueText("A minute of repeats")
        self.controls = row_of(
            self.choose, self.again, None, self.repeats, self.variants, self.sweep
        )
        self.facts = FactsCard()
        self.table = Table({"Set-up": "The variant."} | COLUMNS, wide=1, selectable=True)
        self.plots = contrast_plots(theme)
        ratios = Card("Ratios", "Click a row to plot its stage.")
        ratios.body.addWidget(self.table, 1)
        ratios.body.addStretch()
        top = split(Qt.Orientation.Horizontal, {ratios: 2200, self.plots[0]: 1000})
        plots = split(Qt.Orientation.Horizontal, dict.fromkeys(self.plots[1:], 1000))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(5)
        layout.addWidget(self.controls)
        layout.addWidget(self.facts)
        layout.addWidget(split(Qt.Orientation.Vertical, {top: 1200, plots: 1000}), 1)
        self.table.itemClicked.connect(self._show_row)
        self.show_result(None)

    def show_result(self, contrast: Contrast | None) -> None:
        self._contrast = contrast
        self.table.clear()
        self.table.setHeaderHidden(not contrast)
        if not contrast:
            self.facts.show_facts({}, _HINT)
            for plot in self.plots:
                plot.show_frame(None)
            return
        rows: list[tuple[bool, int, QTreeWidgetItem]] = []
        # A stage's variants stand together, with the whole step first.
        for stage in LABELS:
            for index, variant in enumerate(contrast.variants):
                if found := variant.stages.get(stage):
                    cells = [f"   {cell}" for cell in spell_ratio(found)]
                    row = self.table.add([f"{visible(variant.name)}  ", LABELS[stage], *cells])
                    row.setData(0, _ROW, (index, stage))
                    if colour := self._colours.get(found.verdict or ""):
                        row.setForeground(len(cells) + 1, QColor(colour))
                    rows.append((not colour, len(rows), row))
        self.table.setCurrentItem(first_claim := min(rows)[2])
        self._show_row(first_claim)

    def _show_row(self, row: QTreeWidgetItem) -> None:
        assert self._contrast
        index, stage = row.data(0, _ROW)
        facts = describe_variant(self._contrast, self._contrast.variants[index])
        self.facts.show_facts(
            describe_quickest(self._contrast) | facts | {"Method": describe_method(self._contrast)}
        )
        for plot in self.plots:
            plot.show_frame(Chosen(self._contrast, stage))
