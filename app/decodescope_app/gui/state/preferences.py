"""What the window remembers from one start to the next."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from PySide6.QtCore import QByteArray, QSettings, Qt
from PySide6.QtWidgets import QApplication, QMainWindow, QSplitter, QWidget

from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.files import whole_file
from decodescope.spec.run_spec import RunSpec
from decodescope_app.gui.widgets.theme import DARK, LIGHT, Theme
from decodescope_app.storage import data_folder, private_folder

if TYPE_CHECKING:
    from decodescope_app.gui.tabs.dashboard import Dashboard

# A larger set would slow the start, and is in its session anyway.
_MAX_PROMPTS = 1000


class Preferences(QSettings):
    def __init__(self) -> None:
        super().__init__(str(data_folder() / "window.ini"), QSettings.Format.IniFormat)

    def theme(self) -> Theme:
        system_is_dark = QApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark
        return DARK if self.value("dark", system_is_dark, bool) else LIGHT

    def switch_theme(self) -> None:
        self.setValue("dark", self.theme() is LIGHT)

    def keep_window(self, window: QMainWindow, splitter: QSplitter) -> None:
        self.setValue("geometry", window.saveGeometry())
        self.setValue("columns", splitter.saveState())

    def restore_window(self, window: QMainWindow, splitter: QSplitter) -> None:
        window.restoreGeometry(self._bytes("geometry"))
        splitter.restoreState(self._bytes("columns"))

    def keep_dashboard(self, dashboard: "Dashboard") -> None:
        self.setValue("axis", dashboard.axis.value)
        self.setValue("heat map", dashboard.shows_heat.isChecked())
        for name, splitter in splitters(dashboard).items():
            self.setValue(name, splitter.saveState())

    def restore_dashboard(self, dashboard: "Dashboard") -> None:
        dashboard.axis.choose("time" if self.value("axis") == "time" else "tokens")
        dashboard.shows_heat.setChecked(bool(self.value("heat map", False, bool)))
        for name, splitter in splitters(dashboard).items():
            splitter.restoreState(self._bytes(name))

    def keep_location(self, location: Location) -> None:
        for name, value in location._asdict().items():
            self.setValue(name, value or "")

    def location(self) -> Location:
        found = (
            os.environ.get(f"DECODESCOPE_{it.upper()}") or self.value(it) for it in Location._fields
        )
        return Location(*(str(value) if value else None for value in found))

    def keep_setup(self, spec: RunSpec) -> None:
        if len(spec.prompts) > _MAX_PROMPTS:
            spec = spec.model_copy(update={"prompts": ()})
        with whole_file(private_folder("setups") / "last.json", overwrite=True) as scratch:
            scratch.write_text(
                spec.model_dump_json(exclude={"trust_remote_code"}), encoding="utf-8"
            )

    def last_setup(self) -> RunSpec | None:
        with suppress(OSError, ValueError, DecodescopeError):
            return RunSpec.model_validate_json(
                (data_folder() / "setups" / "last.json").read_bytes()
            )
        return None

    def _bytes(self, name: str) -> QByteArray:
        value = self.value(name)
        return value if isinstance(value, QByteArray) else QByteArray()


def splitters(parent: QWidget) -> dict[str, QSplitter]:
    """Each under its view and what it holds, since their order changes as pages are raised."""
    found = {}
    for it in parent.findChildren(QSplitter):
        kinds = "-".join(_kind(it.widget(n)) for n in range(it.count()))
        found[f"splitters/{_view_of(it)}-{it.orientation().name}-{kinds}"] = it
    return found


def _view_of(widget: QWidget | None) -> str:
    while widget and type(widget).__module__.startswith("PySide6"):
        widget = widget.parentWidget()
    return type(widget).__name__


def _kind(widget: QWidget | None) -> str:
    inner = widget.widget(0) if isinstance(widget, QSplitter) else widget
    return type(inner).__name__
