"""The Export menu, and each panel's own menu."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QPoint
from PySide6.QtWidgets import QApplication, QFileDialog, QMenu, QWidget

from decodescope.export.columns import SESSION_TABLES, TableName
from decodescope.export.csv_file import write_csv
from decodescope.results.kinds import Saved
from decodescope.session.session import Session
from decodescope.studies.model_info.result import ModelInfo
from decodescope_app.exporting import export_result
from decodescope_app.gui.widgets.long_table import LongTable
from decodescope_app.gui.widgets.pictures import save_png
from decodescope_app.gui.widgets.text_table import TextTable
from decodescope_app.setup_files import as_command, save_run_file

if TYPE_CHECKING:
    from decodescope_app.gui.window import Window


class Exports:
    def __init__(self, window: "Window") -> None:
        self._window = window
        window.toolbar.export_menu.aboutToShow.connect(self._fill_menu)

    def export_result(self, path: Path, table: TableName = "tokens") -> None:
        """The session, or the result of the tab that is showing."""
        shown = self._shown()
        assert shown
        self._write(lambda it: export_result(shown, it, table, overwrite=True), path)

    def panel_menu(self, point: QPoint) -> QMenu | None:
        panel = self._window.childAt(point)
        while panel and panel.objectName() not in ("card", "findings"):
            panel = panel.parentWidget()
        if not panel:
            return None
        menu = QMenu(self._window)
        self._add_picture(menu, "this panel", panel)
        tables: list[TextTable | LongTable] = [
            *panel.findChildren(TextTable),
            *panel.findChildren(LongTable),
        ]
        visible = [table for table in tables if table.isVisible()]
        under = [it for it in visible if it.rect().contains(it.mapFrom(self._window, point))]
        if found := under or visible:
            self._add(
                menu, "Save this table (CSV)", "-table.csv", lambda it: _save_table(found[0], it)
            )
        return menu

    def _fill_menu(self) -> None:
        (menu := self._window.toolbar.export_menu).clear()
        if shown := self._shown():
            self._offer(menu, shown, "Report page (PNG)", ".png")
            if isinstance(shown, Session):
                for table in SESSION_TABLES:
                    self._offer(menu, shown, f"{table.title()} (CSV)", f"-{table}.csv", table)
                self._offer(menu, shown, "Perfetto trace (JSON)", ".json")
            else:
                self._offer(menu, shown, "Table (CSV)", ".csv")
            menu.addSeparator()
        self._add_picture(menu, "this view", self._window.dashboard.page)
        menu.addSeparator()
        form = self._window.form
        self._add(
            menu,
            "Save the set-up as a run file",
            ".yaml",
            lambda path: save_run_file(form.spec(), path),
        )
        menu.addAction("Copy the set-up as a command").triggered.connect(self.copy_command)

    def copy_command(self) -> None:
        with self._window.banner.catching():
            QApplication.clipboard().setText(
                as_command(self._window.form.spec(), self._window.form.location())
            )
            self._window.status.show_text("Copied the command.")

    def _shown(self) -> Saved | None:
        window = self._window
        if window.dashboard.tab not in window.dashboard.tools:
            return window.playhead.session
        result = window.tools.results.get(window.dashboard.tab)
        return None if isinstance(result, ModelInfo) else result

    def _offer(
        self, menu: QMenu, shown: Saved, title: str, ending: str, table: TableName = "tokens"
    ) -> None:
        self._add(
            menu, title, ending, lambda path: export_result(shown, path, table, overwrite=True)
        )

    def _add_picture(self, menu: QMenu, name: str, widget: QWidget) -> None:
        copy = menu.addAction(f"Copy {name} as a picture")
        copy.triggered.connect(lambda: QApplication.clipboard().setPixmap(widget.grab()))
        self._add(
            menu,
            f"Save {name} (PNG)",
            "-view.png",
            lambda path: save_png(widget.grab().toImage(), path, True),
        )

    def _add(self, menu: QMenu, title: str, ending: str, write: Callable[[Path], None]) -> None:
        menu.addAction(f"{title}…").triggered.connect(lambda: self._ask(title, ending, write))

    def _ask(self, title: str, ending: str, write: Callable[[Path], None]) -> None:
        suffix, path = ending.rpartition(".")[2], self._window.path
        dialog = QFileDialog(self._window, title, "", f"{suffix.upper()} (*.{suffix})")
        # This mode asks before a file is replaced.
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setDefaultSuffix(suffix)
        dialog.selectFile((path.stem if path else "decodescope") + ending)
        if dialog.exec():
            self._write(write, Path(dialog.selectedFiles()[0]))
        dialog.deleteLater()

    def _write(self, write: Callable[[Path], None], path: Path) -> None:
        with self._window.banner.catching():
            write(path)
            self._window.status.show_text(f"Wrote {path}")


def _save_table(table: TextTable | LongTable, path: Path) -> None:
    headings, rows = table.cells()
    write_csv(headings, rows, path, overwrite=True)
