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

from decodescope.formatting import visible
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import (
    RATIO_COLUMNS,
    RATIO_LABELS,
    describe_method,
    describe_quickest,
    describe_variant,
    format_ratio,
)
from decodescope_app.gui.panels.experiment_plots import Chosen, experiment_plots
from decodescope_app.gui.widgets.basic import Card, FactsCard, row_of, split, with_tooltip
from decodescope_app.gui.widgets.text_table import TextTable
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR, Theme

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


class ExperimentTab(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._result: ExperimentResult | None = None
        self._colours = {"slower": theme.error, "faster": ACCEPTED_COLOUR}
        self.choose = QPushButton("Compare with a session…")
        self.again = with_tooltip(QPushButton("Run both again"), "In turns, for narrow intervals.")
        self.variants = with_tooltip(
            QComboBox(editable=True),
            "Options of `decodescope run` and their values, with spaces between.",
        )
        self.variants.addItems(_SWEEPS)
        self.variants.setMinimumWidth(260)
        self.sweep = QPushButton("Sweep")
        self.repeats = with_tooltip(
            QSpinBox(maximum=1000, suffix=" repeats"),
            "For every experiment, also Try it. More repeats give narrower intervals.",
        )
        self.repeats.setSpecialValueText("A minute of repeats")
        self.controls = row_of(
            self.choose, self.again, None, self.repeats, self.variants, self.sweep
        )
        self.facts = FactsCard()
        self.table = TextTable({"Set-up": "The variant."} | RATIO_COLUMNS, wide=1, selectable=True)
        self.plots = experiment_plots(theme)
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

    def show_result(self, result: ExperimentResult | None) -> None:
        self._result = result
        self.table.clear()
        self.table.setHeaderHidden(not result)
        if not result:
            self.facts.show_facts({}, _HINT)
            for plot in self.plots:
                plot.show_frame(None)
            return
        rows: list[tuple[bool, int, QTreeWidgetItem]] = []
        # A stage's variants stand together, with the whole step first.
        for stage in RATIO_LABELS:
            for index, variant in enumerate(result.variants):
                if found := variant.stages.get(stage):
                    cells = [f"   {cell}" for cell in format_ratio(found)]
                    row = self.table.add(
                        [f"{visible(variant.name)}  ", RATIO_LABELS[stage], *cells]
                    )
                    row.setData(0, _ROW, (index, stage))
                    if colour := self._colours.get(found.verdict or ""):
                        row.setForeground(len(cells) + 1, QColor(colour))
                    rows.append((not colour, len(rows), row))
        self.table.setCurrentItem(first_claim := min(rows)[2])
        self._show_row(first_claim)

    def _show_row(self, row: QTreeWidgetItem) -> None:
        assert self._result
        index, stage = row.data(0, _ROW)
        facts = describe_variant(self._result, self._result.variants[index])
        self.facts.show_facts(
            describe_quickest(self._result) | facts | {"Method": describe_method(self._result)}
        )
        for plot in self.plots:
            plot.show_frame(Chosen(self._result, stage))
