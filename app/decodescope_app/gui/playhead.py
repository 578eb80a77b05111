"""Which moment of which session the views show. Live is a playhead that follows the end."""

import time
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QObject, QTimer, Signal

from decodescope.session.memory import Session

_TICK_MS = 33


class Frame(NamedTuple):
    """What every view draws."""

    # The session up to the playhead.
    session: Session
    selected: int | None
    # Tokens in the whole session, so that axes hold still during a replay.
    length: int


class Playhead(QObject):
    changed = Signal()

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.session: Session | None = None
        self.speed = 1.0
        # None follows the end; a selection of None follows the position.
        self._position: int | None = None
        self._selected: int | None = None
        self._time_ms = self._last_tick = 0.0
        self._timer = QTimer(self, interval=_TICK_MS)
        self._timer.timeout.connect(self._tick)

    @property
    def length(self) -> int:
        return len(self.session.tokens) if self.session else 0

    @property
    def position(self) -> int:
        """How many tokens are showing."""
        return self.length if self._position is None else self._position

    @property
    def selected(self) -> int | None:
        if self._selected is not None:
            return self._selected
        return self.position - 1 if self.position else None

    @property
    def playing(self) -> bool:
        return self._timer.isActive()

    def frame(self) -> Frame | None:
        if self.session is None:
            return None
        return Frame(self.session.until(self.position), self.selected, self.length)

    def load(self, session: Session | None) -> None:
        self.session = session
        self.seek(self.length)

    def grow(self, session: Session) -> None:
        """The same run, later. The user's place in it is kept."""
        self.session = session
        self.changed.emit()

    def seek(self, position: int) -> None:
        self._timer.stop()
        self._move(position)

    def step(self, tokens: int) -> None:
        """Move the selection. Unless the user has picked a token, the position moves with it."""
        if self._selected is None or self._selected + tokens >= self.position:
            self.seek(self.position + tokens)
        else:
            self.select(max(0, self._selected + tokens))

    def select(self, index: int) -> None:
        if 0 <= index < self.position:
            self._selected = index
            self.changed.emit()

    def toggle(self) -> None:
        if self.playing or not self.session:
            self._timer.stop()
            self.changed.emit()
            return
        position = self.position if self.position < self.length else 0
        self._time_ms = self.session.tokens["time_ms"][position - 1] if position else 0.0
        self._last_tick = time.monotonic()
        self._timer.start()
        self._move(position)

    def advance(self, wall_ms: float) -> None:
        """Show the tokens that the run put out in this much time, at the replay's speed."""
        assert self.session
        self._time_ms += wall_ms * self.speed
        position = int(np.searchsorted(self.session.tokens["time_ms"], self._time_ms, "right"))
        if position == self.length:
            self.seek(position)
        elif position != self.position:
            self._move(position)

    def _tick(self) -> None:
        earlier, self._last_tick = self._last_tick, time.monotonic()
        self.advance((self._last_tick - earlier) * 1000)

    def _move(self, position: int) -> None:
        self._position = None if position >= self.length else max(0, position)
        self._selected = None
        self.changed.emit()
