"""The Export menu, and each panel's own menu."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QPoint
from PySide6.QtWidgets import QApplication, QMenu, QWidget

from decodescope.errors import DecodescopeError
from decodescope.results.kinds import kind_of, write_result
from decodescope.session.session import Session
from decodescope.session.without_text import without_text
from decodescope_app.gui.widgets.basic import ask_where_to_save, save_png
from decodescope_app.gui.widgets.tables.long_table import LongTable
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.workbench import Workbench
from decodescope_app.setup_files import as_command, save_run_file


class Exports:
    def __init__(self, window: QWidget, workbench: Workbench) -> None:
        self._window, self._workbench = window, workbench

    def fill_menu(self, menu: QMenu, result: object | None, view: QWidget) -> None:
        """For the session or result that is showing, and the view that shows it."""
        menu.clear()
        if result:
            kind = kind_of(result)
            self._add(menu, "Report page (PNG)", ".png", partial(_save_page, result))
            self._add(
                menu,
                "Report (Markdown)",
                ".md",
                lambda path: kind.write_markdown(result, path, True),
            )
            copy = menu.addAction("Copy the report as Markdown")
            copy.triggered.connect(lambda: self._copy_report(result))
            for table in kind.tables():
                self._add(
                    menu,
                    f"{table.title()} (CSV)",
                    f"-{table}.csv",
                    partial(_save_columns, result, table),
                )
            if write_trace := kind.trace_writer():
                self._add(
                    menu,
                    "Perfetto trace (JSON)",
                    ".json",
                    lambda path: write_trace(result, path, True),
                )
            if isinstance(result, Session) and not result.info.observed.token_ids:
                self._add(
                    menu,
                    "A copy of the session without its text",
                    "-no-text.h5",
                    lambda path: self._save_without_text(result, path),
                )
            menu.addSeparator()
        self._add_picture(menu, "this view", view)
        menu.addSeparator()
        form = self._workbench.form
        self._add(
            menu,
            "Save the settings as a run file",
            ".yaml",
            lambda path: save_run_file(form.spec(), path),
        )
        menu.addAction("Copy the settings as a command").triggered.connect(self._copy_command)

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
        under = [
            table for table in visible if table.rect().contains(table.mapFrom(self._window, point))
        ]
        if candidates := under or visible:
            self._add(
                menu,
                "Save this table (CSV)",
                "-table.csv",
                lambda path: _save_table(candidates[0], path),
            )
        return menu

    def _save_without_text(self, session: Session, path: Path) -> None:
        if self._workbench.path and path.resolve() == self._workbench.path.resolve():
            raise DecodescopeError("That is the session's own file. Choose another name.")
        write_result(without_text(session), path, overwrite=True)

    def _copy_report(self, result: object) -> None:
        with self._workbench.banner.catching():
            QApplication.clipboard().setText(kind_of(result).markdown(result))
            self._workbench.status.show_text("Copied the report.")

    def _copy_command(self) -> None:
        with self._workbench.banner.catching():
            form, words = self._workbench.form, []
            if form.server.is_in_use:
                words = [f"--server={form.server.url}"]
                if form.server.key.text():
                    words.append("--api-key-env=API_KEY")
            QApplication.clipboard().setText(as_command(form.spec(), form.location(), words))
            self._workbench.status.show_text("Copied the command.")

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
        kind, opened = ending.rpartition(".")[2].upper(), self._workbench.path
        name = (opened.stem if opened else "decodescope") + ending
        if path := ask_where_to_save(self._window, title, kind, name):
            self._write(write, path)

    def _write(self, write: Callable[[Path], None], path: Path) -> None:
        with self._workbench.banner.catching():
            write(path)
            self._workbench.status.show_text(f"Wrote {path}")


def _save_page(result: object, path: Path) -> None:
    # The plots' library is slow to import, and the first paint does not need it.
    from decodescope_app.gui.pages.kinds import report_page

    report_page(result).save(path, overwrite=True)


def _save_columns(result: object, table: str, path: Path) -> None:
    # Arrow is slow to import, and the first paint does not need it.
    from decodescope.export.csv_file import write_columns

    write_columns(kind_of(result).columns(result, table), path, overwrite=True)


def _save_table(table: TextTable | LongTable, path: Path) -> None:
    from decodescope.export.csv_file import write_csv

    headings, rows = table.cells()
    write_csv(headings, rows, path, overwrite=True)
