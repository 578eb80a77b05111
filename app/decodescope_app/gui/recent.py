"""The list of recent sessions."""

import json
from pathlib import Path

from PySide6.QtCore import QSettings, Qt, QUrl, Signal
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import (
    QApplication,
    QListWidget,
    QListWidgetItem,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from decodescope.formatting import visible
from decodescope.results.kinds import kind_of
from decodescope_app.gui.widgets.basic import label, tooltip, with_tooltip
from decodescope_app.storage import sessions_folder

_MOST = 200
_PATH = Qt.ItemDataRole.UserRole


class RecentSessions(QWidget):
    chosen = Signal(Path)
    compared = Signal(Path)

    def __init__(self, settings: QSettings) -> None:
        super().__init__()
        self._settings = settings
        self.list = QListWidget()
        self.list.setSpacing(3)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        folder = with_tooltip(QPushButton("Show the folder"), str(sessions_folder()))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(8, 6, 4, 4)
        layout.addWidget(
            label("Click a run to replay it, or Ctrl+click to compare with it.", "muted", wrap=True)
        )
        layout.addWidget(self.list)
        layout.addWidget(folder)
        self.list.itemClicked.connect(self._choose)
        self.list.itemActivated.connect(self._choose)
        folder.clicked.connect(self._show_folder)
        self._show(self._read())

    def add(self, path: Path, result: object) -> None:
        started, state, details = kind_of(result).headline(result)
        lines = [f"{started.astimezone():%Y-%m-%d %H:%M:%S} · {state}", *details]
        entries = self._read() | {str(path.absolute()): "\n".join(map(visible, lines))}
        entries = dict(list(entries.items())[-_MOST:])
        self._settings.setValue("recent", json.dumps(entries))
        self._settings.sync()
        self._show(entries, current=str(path.absolute()))

    def _read(self) -> dict[str, str]:
        """Each session's path with its description. Another window may have added some."""
        self._settings.sync()
        return dict(json.loads(str(self._settings.value("recent", "{}"))))

    def _show(self, entries: dict[str, str], current: str = "") -> None:
        self.list.clear()
        # Descriptions begin with their date.
        for path, text in sorted(entries.items(), key=lambda entry: entry[1], reverse=True):
            if Path(path).is_file():
                item = QListWidgetItem(text, self.list)
                item.setData(_PATH, path)
                item.setToolTip(tooltip(path))
                item.setSelected(path == current)

    def _choose(self, item: QListWidgetItem) -> None:
        comparing = QApplication.keyboardModifiers() & Qt.KeyboardModifier.ControlModifier
        (self.compared if comparing else self.chosen).emit(Path(item.data(_PATH)))

    def _show_folder(self) -> None:
        QDesktopServices.openUrl(QUrl.fromLocalFile(sessions_folder()))
