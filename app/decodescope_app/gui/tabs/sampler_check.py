"""The verification of a sampler."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QLineEdit, QPushButton, QVBoxLayout, QWidget

from decodescope.formatting import visible
from decodescope.studies.sampler_check.result import SamplerCheckResult
from decodescope.studies.sampler_check.spec import SamplerCheckSpec
from decodescope.studies.sampler_check.wording import ROW_COLUMNS, describe_verification, format_row
from decodescope_app.gui.panels.sampler_check_plots import Shown, sampler_check_plots
from decodescope_app.gui.widgets.basic import (
    Card,
    label,
    link_button,
    row_of,
    shrinkable,
    split,
    with_tooltip,
)
from decodescope_app.gui.widgets.text_table import TextTable
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme

_SOURCES = {
    "built-in": "Built-in rows and settings",
    "built-in rows": "Built-in rows, Set-up's settings",
    "session": "The session's logits",
    "logits": "A .npy file of logits…",
    "probabilities": "A .npy file of probabilities…",
}
_HINT = (
    "Verify draws from the sampler in Set-up many times, and checks each row against a float64 "
    "reference. A session or a file is tried with the settings in Set-up."
)
_MAX_ROWS = 1000
_INDEX = Qt.ItemDataRole.UserRole + 1


class SamplerCheckTab(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._verification: SamplerCheckResult | None = None
        self.start = QPushButton("Verify")
        self.choose = link_button("Choose the sampler…")
        self.source = QComboBox()
        for source, title in _SOURCES.items():
            self.source.addItem(title, source)
        self.draws = with_tooltip(
            QLineEdit(str(SamplerCheckSpec().draws)), "For each row, within a minute."
        )
        self.draws.setFixedWidth(90)
        self.facts = shrinkable(label(_HINT, "card", wrap=True))
        self.facts.setMargin(7)
        self.verdict = label(look="figure")
        self._colours = {"pass": STAGE_COLOURS["sampling"], "fail": theme.error}
        self.rows = TextTable(ROW_COLUMNS, selectable=True)
        self.plots = sampler_check_plots(theme)
        rows = Card("Rows", "Failed rows come first. Click one to plot it.")
        rows.body.addWidget(self.rows)
        self.rows.itemClicked.connect(lambda row: self._plot(row.data(0, _INDEX)))

        controls = row_of(
            self.start, self.source, self.draws, label("draws"), self.choose, None, self.verdict
        )
        across = Qt.Orientation.Horizontal
        top = split(across, {self.plots[0]: 2000, self.plots[2]: 1000})
        bottom = split(across, {rows: 2000, self.plots[1]: 1000})
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(controls)
        layout.addWidget(self.facts)
        layout.addWidget(split(Qt.Orientation.Vertical, {top: 1000, bottom: 1000}), 1)

    def show_result(self, verification: SamplerCheckResult | None) -> None:
        self._verification = verification
        self.rows.clear()
        self.rows.setHeaderHidden(not (verification and verification.rows))
        if verification:
            self.verdict.setText(verification.verdict.capitalize())
            colour = self._colours.get(verification.verdict, STAGE_COLOURS["mask_apply"])
            self.verdict.setStyleSheet(f"color: {colour}; padding-right: 8px")
            facts = describe_verification(verification).items()
            self.facts.setText("\n".join(visible(f"{name}: {value}") for name, value in facts))
            listed = sorted(enumerate(verification.rows), key=lambda each: not each[1].failures)
            for index, result in listed[:_MAX_ROWS]:
                row = self.rows.add(format_row(result))
                row.setData(0, _INDEX, index)
                row.setSelected(index == verification.worst_row)
        self._plot(verification.worst_row if verification else None)

    def _plot(self, index: int | None) -> None:
        found = self._verification
        for plot in self.plots:
            plot.show_frame(
                Shown(found, found.rows[index]) if found and index is not None else None
            )
