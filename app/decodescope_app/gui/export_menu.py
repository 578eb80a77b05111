"""The Export menu and its file dialog."""

from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QFileDialog, QMenu, QWidget

from decodescope.export.tables import CSV_TABLES

_EXPORTS = {
    "Report page (PNG)": (".png", "tokens"),
    **{f"{table.title()} (CSV)": (f"-{table}.csv", table) for table in CSV_TABLES},
    "Perfetto trace (JSON)": (".json", "tokens"),
    "Rows (CSV)": ("-rows.csv", "tokens"),
}


class ExportMenu(QMenu):
    # The path, whose replacement the user has agreed to, and the table.
    chosen = Signal(Path, str)

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.stem = "session"
        for title in _EXPORTS:
            self.addAction(f"{title}…").triggered.connect(lambda _=False, it=title: self._ask(it))

    def offer(self, verification: bool) -> None:
        _, *of_a_run, rows = self.actions()
        for action in of_a_run:
            action.setVisible(not verification)
        rows.setVisible(verification)

    def _ask(self, title: str) -> None:
        ending, table = _EXPORTS[title]
        suffix = ending.rpartition(".")[2]
        dialog = QFileDialog(
            self.parentWidget(), f"Export: {title}", "", f"{suffix.upper()} (*.{suffix})"
        )
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setDefaultSuffix(suffix)
        dialog.selectFile(self.stem + ending)
        if dialog.exec():
            self.chosen.emit(Path(dialog.selectedFiles()[0]), table)
        dialog.deleteLater()
