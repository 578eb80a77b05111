"""Starts and stops runs, and hands the window their state at a pace that it can afford."""

import time
from pathlib import Path

from PySide6.QtCore import QObject, QTimer, Signal

from decodescope.backends.local.engine import Engine
from decodescope.backends.server.server import Server
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope_app.gui.state.run_thread import RunThread, Work

_QUICKEST_MS = 100
_SLOWEST_MS = 1500
# The share of one core that drawing gets, where it has one to itself.
_DRAWING_SHARE = 0.3


class LiveRun(QObject):
    progressed = Signal(Progress)
    began = Signal(Session, Path)
    # What work other than a run gave, and where to save it.
    produced = Signal(object, Path)
    # As much of that as there is so far.
    advanced = Signal(object)
    grew = Signal(Session)
    # With the reason, if the run failed before it had a session to hold one.
    ended = Signal(str)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.engine = Engine()
        # That of the work under way, if it has one.
        self.server: Server | None = None
        self._thread: RunThread | None = None
        self._shown: Session | None = None
        self._early_result: object = None
        self._cpu_seconds = 0.0
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._pull)

    @property
    def busy(self) -> bool:
        return self._thread is not None

    def start(self, work: Work, path: Path) -> None:
        """`path` is where its session, if it has one, is saved."""
        self._path = path
        self._thread = RunThread(work)
        self._thread.finished.connect(self._finish)
        self._shown = self._early_result = None
        self._thread.start()
        self._cpu_seconds = time.thread_time()
        self._timer.start(_QUICKEST_MS)

    def stop(self) -> None:
        if self._thread:
            self._thread.stop.set()

    def close(self) -> None:
        """Save a run under way, and leave no thread or process behind."""
        self.stop()
        if self._thread:
            self._thread.wait()
        self.engine.close()
        if self.server:
            self.server.close()

    def _pull(self) -> None:
        assert self._thread
        shown, self._shown = self._shown, self._thread.session
        earlier, self._cpu_seconds = self._cpu_seconds, time.thread_time()
        affordable_ms = round((self._cpu_seconds - earlier) * 1000 / _DRAWING_SHARE)
        crowded = self._shown and not self.engine.location.ssh and _uses_every_core(self._shown)
        self._timer.setInterval(
            _SLOWEST_MS if crowded else min(max(_QUICKEST_MS, affordable_ms), _SLOWEST_MS)
        )
        if shown is None and self._shown:
            self.began.emit(self._shown, self._path)
        elif self._shown is not shown:
            self.grew.emit(self._shown)
        if (early := self._thread.early_result) is not self._early_result:
            self._early_result = early
            self.advanced.emit(early)
        if progress := self._thread.progress:
            self.progressed.emit(progress)

    def _finish(self) -> None:
        assert self._thread
        self._thread.wait()
        self._pull()
        self._timer.stop()
        thread, self._thread = self._thread, None
        if thread.result and not isinstance(thread.result, Session):
            self.produced.emit(thread.result, self._path)
        self.ended.emit(thread.error or "")


def _uses_every_core(session: Session) -> bool:
    if not (hardware := session.info.hardware):
        return False
    return (hardware.cpu_threads if session.info.model.device == "cpu" else 1) >= hardware.cpu_cores
