"""Starts and stops runs, and hands the window their state at a pace that it can afford."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple
from urllib.parse import urlsplit

from PySide6.QtCore import QObject, QTimer, Signal

from decodescope.backends.local.engine import Engine
from decodescope.backends.server.server import Server
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope_app.gui.state.run_thread import RunThread, Work

_QUICKEST_MS = 100
_SLOWEST_MS = 1500
_PAINTING_MS = 50
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class Shares(NamedTuple):
    """Of one core, what drawing may take."""

    # New bars and new text, which are drawn in every frame.
    frames: float
    # The figures and the histograms, which are worked out of the whole run.
    statistics: float


WITH_A_FREE_CORE = Shares(0.25, 0.15)
# The model's threads wait for each other, so what the window takes is added to its steps.
_WITH_NO_FREE_CORE = Shares(0.015, 0.005)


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
        self.shares = WITH_A_FREE_CORE
        self._cpu_seconds = 0.0
        self._frame_seconds: deque[float] = deque(maxlen=15)
        self._has_painted = Event()
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._pull)

    @property
    def busy(self) -> bool:
        return self._thread is not None

    def start(self, work: Work, path: Path) -> None:
        """`path` is where its session, if it has one, is saved."""
        self._path = path
        self._has_painted = Event()
        self._frame_seconds.extend([0.0] * 15)
        self._thread = RunThread(partial(_after_painting, work, self._has_painted))
        self._thread.finished.connect(self._finish)
        self._thread.further_passes_began.connect(self._pull)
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
        self._frame_seconds.append(self._cpu_seconds - earlier)
        # The median leaves out the frames that drew statistics, or answered the user.
        affordable_ms = statistics.median(self._frame_seconds) * 1000 / self.shares.frames
        interval = round(min(max(_QUICKEST_MS, affordable_ms), _SLOWEST_MS))
        if interval != self._timer.interval():
            self._timer.setInterval(interval)
        if shown is None and self._shown:
            if not self.engine.location.ssh and _leaves_no_core(self._shown):
                self.shares = _WITH_NO_FREE_CORE
            self.began.emit(self._shown, self._path)
            QTimer.singleShot(_PAINTING_MS, self._has_painted.set)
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
        self.shares = WITH_A_FREE_CORE
        thread, self._thread = self._thread, None
        if thread.result and not isinstance(thread.result, Session):
            self.produced.emit(thread.result, self._path)
        self.ended.emit(thread.error or "")


def _after_painting(
    work: Work, has_painted: Event, stop: Event, on_update: Callable[[object], None]
) -> object:
    """Holds a run's clock back until the window has painted its views, which takes a while."""

    def update(state: object) -> None:
        on_update(state)
        if isinstance(state, Session) and not has_painted.is_set():
            has_painted.wait(timeout=1)
            has_painted.set()

    return work(stop=stop, on_update=update)


def _leaves_no_core(session: Session) -> bool:
    info = session.info
    if info.server:
        # It does not tell how many it uses.
        is_on_a_gpu = info.is_inside_a_server and info.model.device != "cpu"
        return urlsplit(info.server.url).hostname in _THIS_MACHINE and not is_on_a_gpu
    if not (hardware := info.hardware):
        return False
    return (hardware.cpu_threads if info.model.device == "cpu" else 1) >= hardware.cpu_cores
