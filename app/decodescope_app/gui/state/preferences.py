"""What the window remembers from one start to the next."""

import os

from PySide6.QtCore import QByteArray, QSettings, Qt
from PySide6.QtWidgets import QApplication, QMainWindow, QSplitter

from decodescope.backends.local.location import Location
from decodescope_app.gui.widgets.theme import DARK, LIGHT, Theme
from decodescope_app.storage import data_folder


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
        window.restoreGeometry(self.bytes_of("geometry"))
        splitter.restoreState(self.bytes_of("columns"))

    def keep_location(self, location: Location) -> None:
        for name, value in location._asdict().items():
            self.setValue(name, value or "")

    def location(self) -> Location:
        values = (
            os.environ.get(f"DECODESCOPE_{name.upper()}") or self.value(name)
            for name in Location._fields
        )
        return Location(*(str(value) if value else None for value in values))

    def bytes_of(self, name: str) -> QByteArray:
        value = self.value(name)
        return value if isinstance(value, QByteArray) else QByteArray()
