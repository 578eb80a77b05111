"""Which moment of which session the views show. Live is a playhead that follows the end."""

import time
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QObject, QTimer, Signal

from decodescope.analysis.requests import token_indices
from decodescope.session.memory import Session

_TICK_MS = 33


class Frame(NamedTuple):
    """What every view draws."""

    # The session up to the playhead.
    session: Session
    # Steps in the whole session, so that axes hold still during a replay.
    length: int
    # The request whose text is showing, and one of its rows in the table of tokens.
    request: int = 0
    selected: int | None = None


class Playhead(QObject):
    changed = Signal()

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.session: Session | None = None
        self.speed = 1.0
        # Each is None until the user chooses, and then follows the latest.
        self._position: int | None = None
        self._request: int | None = None
        self._selected: int | None = None
        self._time_ms = self._last_tick = 0.0
        self._timer = QTimer(self, interval=_TICK_MS)
        self._timer.timeout.connect(self._tick)

    @property
    def length(self) -> int:
        return len(self.session.steps) if self.session else 0

    @property
    def position(self) -> int:
        """How many steps are showing."""
        return self.length if self._position is None else self._position

    @property
    def playing(self) -> bool:
        return self._timer.isActive()

    def frame(self) -> Frame | None:
        if self.session is None:
            return None
        session = self.session.until(self.position)
        request = _oldest_unfinished(session) if self._request is None else self._request
        selected = self._selected
        if selected is None and len(own := token_indices(session, request)):
            selected = int(own[-1])
        return Frame(session, self.length, request, selected)

    def load(self, session: Session | None) -> None:
        self.session, self._request = session, None
        self.seek(self.length)

    def grow(self, session: Session) -> None:
        """The same run, later. The user's place in it is kept."""
        self.session = session
        self.changed.emit()

    def seek(self, position: int) -> None:
        self._timer.stop()
        self._move(position)

    def step(self, count: int) -> None:
        """Move among the request's tokens if the user has picked one, or else move the position."""
        if (frame := self.frame()) and self._selected is not None:
            own = token_indices(frame.session, frame.request)
            if (place := max(0, int(own.searchsorted(self._selected)) + count)) < len(own):
                self.select(int(own[place]))
                return
        self.seek(self.position + count)

    def select(self, index: int) -> None:
        assert self.session
        self._selected, self._request = index, int(self.session.tokens["request"][index])
        self.changed.emit()

    def select_step(self, step: int) -> None:
        """Its token for the request that is showing, or else its first."""
        frame = self.frame()
        assert frame
        tokens = frame.session.tokens
        if len(indices := np.flatnonzero(tokens["step"] == step)):
            self.select(int(indices[np.argmax(tokens["request"][indices] == frame.request)]))

    def select_request(self, request: int) -> None:
        self._selected, self._request = None, request
        self.changed.emit()

    def toggle(self) -> None:
        if self.playing or not self.session:
            self._timer.stop()
            self.changed.emit()
            return
        position = self.position if self.position < self.length else 0
        self._time_ms = self.session.steps["start_ms"][position] if position else 0.0
        self._last_tick = time.monotonic()
        self._timer.start()
        self._move(position)

    def advance(self, wall_ms: float) -> None:
        """Show the steps that the run took in this much time, at the replay's speed."""
        assert self.session
        self._time_ms += wall_ms * self.speed
        ends = self.session.steps["start_ms"] + self.session.steps["total_ms"]
        position = int(ends.searchsorted(self._time_ms, "right"))
        if position == self.length:
            self.seek(position)
        elif position > self.position:
            self._move(position)

    def _tick(self) -> None:
        earlier, self._last_tick = self._last_tick, time.monotonic()
        self.advance((self._last_tick - earlier) * 1000)

    def _move(self, position: int) -> None:
        self._position = None if position >= self.length else max(0, position)
        self._selected = None
        self.changed.emit()


def _oldest_unfinished(session: Session) -> int:
    """It changes only when a request ends, so the text that streams does not jump about."""
    ended = np.zeros(len(session.requests), bool)
    ended[session.tables["results"]["request"]] = True
    return int(ended.argmin())
