"""The horizontal axis that the plots along a run share: its unit, and its zoom."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from PySide6.QtCore import QObject, Signal

from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import busy_spans
from decodescope.session.session import Session, cached

# The first and the last step of a range.
StepRange: TypeAlias = tuple[int, int]
_FEWEST_TOKENS = 16
# While a run grows, its axis starts this long and doubles, so that old bars stay where they are.
_FIRST_LENGTH = {"tokens": 128, "time": 4000}
_NARROWEST = {"tokens": 4, "time": 0.05}


class Edges(NamedTuple):
    """Where each step begins and ends on an axis."""

    left: Times
    right: Times


@cached
def time_edges(session: Session) -> Edges:
    return Edges(*busy_spans(session.steps))


@cached
def token_edges(session: Session) -> Edges:
    counts = np.bincount(session.tokens["step"], minlength=len(session.steps))
    right = counts.cumsum() - 0.5
    return Edges(right - counts, right)


class Timeline(QObject):
    changed = Signal()

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.axis = "tokens"
        # None fits the session, also as it grows.
        self.zoom: tuple[float, float] | None = None

    def edges(self, session: Session) -> Edges:
        return time_edges(session) if self.axis == "time" else token_edges(session)

    def in_sight(self, session: Session) -> tuple[float, float]:
        return self.zoom or self._extent(session)

    def steps_between(self, session: Session, low: float, high: float) -> StepRange | None:
        left, right = self.edges(session)
        first, end = int(right.searchsorted(low, "right")), int(left.searchsorted(high, "right"))
        return (first, end - 1) if first < end else None

    def set_axis(self, session: Session | None, axis: str) -> None:
        """The same steps stay in sight."""
        span = self.steps_between(session, *self.zoom) if session and self.zoom else None
        self.axis = axis
        self.fit(session, span)

    def fit(self, session: Session | None, span: StepRange | None = None) -> None:
        self.zoom = None
        if session and span:
            left, right = self.edges(session)
            self._set(session, left[span[0]], right[span[1]])
        self.changed.emit()

    def scale(self, session: Session, factor: float, around: float | None = None) -> None:
        low, high = self.in_sight(session)
        around = (low + high) / 2 if around is None else around
        factor = max(factor, _NARROWEST[self.axis] / (high - low))
        self._set(session, around + (low - around) * factor, around + (high - around) * factor)
        self.changed.emit()

    def shift(self, session: Session, share: float) -> None:
        low, high = self.in_sight(session)
        self._set(session, low + share * (high - low), high + share * (high - low))
        self.changed.emit()

    def reveal(self, session: Session, step: int) -> None:
        """Without a signal, since the move that needs it redraws the plots."""
        if self.zoom and not self.shows(session, step):
            middle, half = self.edges(session).left[step], (self.zoom[1] - self.zoom[0]) / 2
            self._set(session, middle - half, middle + half)

    def shows(self, session: Session, step: int) -> bool:
        (low, high), (left, right) = self.in_sight(session), self.edges(session)
        return bool(right[step] > low and left[step] < high)

    def _extent(self, session: Session) -> tuple[float, float]:
        is_growing = session.outcome.status == "running"
        if self.axis == "time":
            right = time_edges(session).right
            end = float(right[-1]) if len(right) else 1
            return 0, self._doubled_to_hold(end) if is_growing else end
        count: float = len(session.tokens)
        if is_growing:
            limit = session.info.spec.max_tokens * len(session.tables["requests"])
            count = min(self._doubled_to_hold(count), limit if count <= limit else math.inf)
        return -0.5, max(count, _FEWEST_TOKENS) - 0.5

    def _doubled_to_hold(self, length: float) -> float:
        first = _FIRST_LENGTH[self.axis]
        return first * 2.0 ** math.ceil(math.log2(max(length / first, 1)))

    def _set(self, session: Session, low: float, high: float) -> None:
        (start, end), width = self._extent(session), max(high - low, _NARROWEST[self.axis])
        low = min(max(low, start), end - width)
        self.zoom = None if width >= end - start else (float(low), float(low + width))
