"""How far the last press of Run has got, until it has a session of its own to show."""

import time
from pathlib import Path
from typing import Literal

from PySide6.QtCore import QObject, Signal

from decodescope.session.info import Progress

# The last two are of a recording that has no request.
Phase = Literal["idle", "loading", "failed", "cancelled", "waiting", "empty"]


class RunStart(QObject):
    changed = Signal()
    run_wanted = Signal()
    start_view_wanted = Signal()
    earlier_wanted = Signal(Path)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.phase: Phase = "idle"
        # The model or the server that is loading, or why the run failed.
        self.detail = ""
        self.progress = Progress(text="Starting")
        # The session that was open when Run was pressed.
        self.earlier: Path | None = None
        # Whether it was begun from the start view's Record, and not from Settings.
        self.is_recording = False
        self._since = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def enter(self, phase: Phase, detail: str = "") -> None:
        self.phase, self.detail, self._since = phase, detail, time.monotonic()
        self.report(Progress(text="Starting"))

    def report(self, progress: Progress) -> None:
        self.progress = progress
        self.changed.emit()
