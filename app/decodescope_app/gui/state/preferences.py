"""What the window remembers from one start to the next."""

import os
from contextlib import suppress

from PySide6.QtCore import QByteArray, QSettings, Qt
from PySide6.QtWidgets import QApplication, QMainWindow, QSplitter

from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.files import whole_file
from decodescope.spec.run_spec import RunSpec
from decodescope_app.gui.widgets.theme import DARK, LIGHT, Theme
from decodescope_app.storage import data_folder, private_folder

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

    def keep_server(self, url: str, model: str, is_confirmed: bool) -> None:
        """An empty URL stands for a run here."""
        for name, value in {"url": url, "model": model, "confirmed": is_confirmed}.items():
            self.setValue(f"server/{name}", value)

    def server(self) -> tuple[str, str, bool]:
        url, model = (str(self.value(f"server/{name}", "")) for name in ("url", "model"))
        return url, model, bool(self.value("server/confirmed", False, bool))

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

    def bytes_of(self, name: str) -> QByteArray:
        value = self.value(name)
        return value if isinstance(value, QByteArray) else QByteArray()
