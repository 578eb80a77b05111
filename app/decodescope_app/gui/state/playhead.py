"""Which moment of which session the views show. Live is a playhead that follows the end."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QObject, QTimer, Signal

from decodescope.analysis.timing.outliers import outliers
from decodescope.session.session import Session, rows_before
from decodescope_app.gui.state.timeline import StepRange, Timeline, time_edges

_TICK_MS = 33


class Frame(NamedTuple):
    """What every view draws."""

    # The session up to the playhead; all of it, so that axes hold still during a replay; and the
    # part that statistics are of, which is the selected range if there is one.
    session: Session
    whole: Session
    part: Session
    span: StepRange | None = None
    # The request whose text is showing, and one of its rows in the table of tokens.
    request: int = 0
    selected: int | None = None

    @classmethod
    def of(cls, session: Session) -> "Frame":
        return cls(session, session, session)

    @property
    def output(self) -> NDArray[np.intp]:
        """The rows of the request's tokens, up to the playhead."""
        return _output(self.session, self.whole, self.request)

    @property
    def part_tokens(self) -> slice:
        first = self.part.first_token or 0
        return slice(first, first + len(self.part.tokens))


class Playhead(QObject):
    changed = Signal()
    # In place of that, when a run or a replay has only gone further. It comes many times a second.
    advanced = Signal()
    # For what need not keep up with that. The view that draws the run sends it.
    progressed = Signal()

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.session: Session | None = None
        self.timeline = Timeline(self)
        self.span: StepRange | None = None
        self.speed = 1.0
        # Each is None until the user chooses, and then follows the latest.
        self._position: int | None = None
        self._request: int | None = None
        self._selected: int | None = None
        self._parts: tuple[object, Session, Session] | None = None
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
        if self.session is None or not len(self.session.requests):
            return None
        # The same objects again, since each keeps what has been worked out of it.
        wanted = (self.session, self.position, self.span)
        if not self._parts or self._parts[0] != wanted:
            session = self.session.until(self.position)
            self._parts = wanted, session, session.between(*self.span) if self.span else session
        _, session, part = self._parts
        request = _oldest_unfinished(session) if self._request is None else self._request
        selected = self._selected
        if selected is None and len(own := _output(session, self.session, request)):
            selected = int(own[-1])
        return Frame(session, self.session, part, self.span, request, selected)

    def load(self, session: Session | None) -> None:
        self.session, self._request, self.span, self.timeline.zoom = session, None, None, None
        self.seek(self.length)

    def grow(self, session: Session) -> None:
        """The same run, later. The user's place is kept, and a zoom on its end follows it."""
        earlier, self.session = self.session, session
        is_at_the_end = earlier and len(earlier.steps) and self._position is None
        if earlier and is_at_the_end and self.timeline.shows(earlier, len(earlier.steps) - 1):
            self.timeline.reveal(session, self.length - 1)
        only_goes_on = earlier and len(earlier.requests) and earlier.info is session.info
        is_running = session.outcome.status == "running"
        (self.advanced if is_running and only_goes_on else self.changed).emit()

    def seek(self, position: int) -> None:
        self._timer.stop()
        self._move(position)
        self.changed.emit()

    def step(self, count: int) -> None:
        """Move among the request's tokens if the user has picked one, or else move the position."""
        if (frame := self.frame()) and self._selected is not None:
            own = frame.output
            if (position := max(0, int(own.searchsorted(self._selected)) + count)) < len(own):
                self.select(int(own[position]))
                return
        self.seek(self.position + count)

    def select(self, index: int) -> None:
        """A token that lies past the playhead, or outside the zoom, is brought into sight."""
        assert self.session
        token = self.session.tokens[index]
        if token["step"] >= self.position:
            self._timer.stop()
            self._position = None
        self._selected, self._request = index, int(token["request"])
        self.timeline.reveal(self.session, int(token["step"]))
        self.changed.emit()

    def select_step(self, step: int) -> None:
        """Its token for the request that is showing, or else its first."""
        frame = self.frame()
        assert frame
        tokens = frame.session.tokens
        first, end = rows_before(tokens, step), rows_before(tokens, step + 1)
        if first < end:
            self.select(first + int(np.argmax(tokens["request"][first:end] == frame.request)))

    def select_next_outlier(self) -> bool:
        """After the selected token, and then from the start. False if there is none."""
        if not (frame := self.frame()) or not len(steps := outliers(frame.session)):
            return False
        current = -1 if self._selected is None else frame.session.tokens["step"][self._selected]
        self.select_step(int(steps[steps.searchsorted(current, "right") % len(steps)]))
        return True

    def select_request(self, request: int) -> None:
        self._selected, self._request = None, request
        self.changed.emit()

    def select_span(self, span: StepRange | None) -> None:
        self.span = span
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
        self.changed.emit()

    def advance(self, wall_ms: float) -> None:
        """Show the steps that the run took in this much time, at the replay's speed."""
        assert self.session
        self._time_ms += wall_ms * self.speed
        position = int(time_edges(self.session).right.searchsorted(self._time_ms, "right"))
        if position == self.length:
            self.seek(position)
        elif position > self.position:
            self._move(position)
            self.advanced.emit()

    def _tick(self) -> None:
        earlier, self._last_tick = self._last_tick, time.monotonic()
        self.advance((self._last_tick - earlier) * 1000)

    def _move(self, position: int) -> None:
        self._position = None if position >= self.length else max(0, position)
        self._selected = None
        if self.session and self.length:
            self.timeline.reveal(self.session, max(self.position - 1, 0))


def _output(session: Session, whole: Session, request: int) -> NDArray[np.intp]:
    # The whole session has sorted its tokens already, and each moment of a replay would again.
    rows = whole.tokens_by_request[request]
    return rows if session is whole else rows[: rows.searchsorted(len(session.tokens))]


def _oldest_unfinished(session: Session) -> int:
    """It changes only when a request ends, so the text that streams does not jump about."""
    ended = np.zeros(len(session.requests), bool)
    ended[session.tables["results"]["request"]] = True
    return len(ended) - 1 if session.info.recorded_at and ended.all() else int(ended.argmin())
