"""A lane for each conversation, with its requests coloured by what their time went on."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QLineF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QPainter

from decodescope.analysis.breakdown.breakdown import breakdown, pauses, totals
from decodescope.analysis.breakdown.causes import BEFORE_THE_FIRST_TOKEN, CAUSES
from decodescope.analysis.requests.engines import engines_of_requests
from decodescope.analysis.requests.latency import first_chunk_ms
from decodescope.analysis.requests.queueing import lifetimes
from decodescope.analysis.requests.turns import times_since_parents, tools_before
from decodescope.analysis.statistics import Times
from decodescope.formatting import format_duration, visible
from decodescope.presentation.setup import prompt_gist
from decodescope.session.session import Session, cached
from decodescope_app.gui.panels.timeline_plot import TimelinePlot
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.widgets.canvas import Ends
from decodescope_app.gui.widgets.plot import Axis, format_count
from decodescope_app.gui.widgets.theme import Theme, small_font, tint

# Of more requests in sight, the longest are drawn.
_MOST_DRAWN, _MOST_TICKS = 600, 3000
_NAME_PIXELS, _NAME_GAP, _NAME_WIDTH = 11, 6, 240
_LEGEND_LENGTH, _LEGEND_SHARE = 4, 0.02
_SHORT_LABELS = {
    "cache_miss": "Cache miss",
    "blocked": "Paused",
    "queue": "Queue",
    "preempted": "Preempted",
}
# What lies between these edges, one after the other.
_ORDER = (*BEFORE_THE_FIRST_TOKEN, "unexplained", "reasoning", "decode")


class Spans(NamedTuple):
    """One value a request."""

    lane: NDArray[np.intp]
    engine: NDArray[np.intp]
    # Where each cause of `_ORDER` begins, and last where the request ends.
    edges: Times


@cached
def _spans(session: Session) -> Spans:
    roots = np.where((parents := session.requests["parent"]) < 0, np.arange(len(parents)), parents)
    while (roots != roots[roots]).any():
        roots = roots[roots]
    (arrivals, ends, until_ms), parts = lifetimes(session), breakdown(session).parts
    ends = np.nan_to_num(ends, nan=until_ms)
    waited = first_chunk_ms(session)
    first = np.fmin(arrivals + waited, ends)
    zero = np.zeros(len(roots))
    before = np.nan_to_num([parts.get(cause, zero) for cause in BEFORE_THE_FIRST_TOKEN]).cumsum(0)
    # A whole reply was decoded before its only chunk.
    streamed = np.nan_to_num(parts.get("decode", zero) + parts.get("reasoning", zero))
    first = np.clip(ends - streamed, np.fmin(arrivals + before[-1], first), first)
    answered = first + np.nan_to_num(parts.get("reasoning", zero))
    edges = np.vstack([arrivals, np.fmin(arrivals + before, first), first, answered, ends])
    engines = engines_of_requests(session)
    # Each data-parallel engine has its lanes together.
    lanes = np.unique(engines * len(roots) + roots, return_inverse=True)[1]
    return Spans(lanes, engines, edges)


class Lanes(TimelinePlot):
    request_clicked = Signal(int)

    def __init__(self, theme: Theme, timeline: Timeline) -> None:
        super().__init__(
            "Timeline",
            "A lane for each conversation, or for each request that is in none. A colour is a "
            "cause, a tick is a chunk, and a thin line is the application's time between turns. "
            "A line leads from a pause to the prompt that caused it.",
            theme,
            Axis("left", theme, lambda y: format_count(abs(y)), finest=1),
            timeline,
        )
        self._session: Session | None = None
        self._shown = np.empty(0, np.intp)

    def applies_to(self, frame: Frame | None) -> bool:
        return bool(frame and len(frame.whole.requests) > 1 and self.timeline.axis == "time")

    def draw(self, frame: Frame) -> str | None:
        self._session = session = frame.session
        (lanes, _, edges), (low, high) = _spans(session), self.timeline.in_sight(frame.whole)
        shown = np.flatnonzero((edges[-1] >= low) & (edges[0] <= high))
        if not len(shown) and not self.timeline.zoom:
            return "No request has begun yet."
        top, bottom = (lanes[shown].min(), lanes[shown].max()) if len(shown) else (0, 0)
        if len(shown) > _MOST_DRAWN:
            groups = shown[: len(shown) // (size := len(shown) // _MOST_DRAWN) * size].reshape(
                -1, size
            )
            shown = groups[np.arange(len(groups)), (edges[-1] - edges[0])[groups].argmax(1)]
        self._shown = shown
        self.show_range(frame, -bottom - 0.5, -top + 0.5)
        self.canvas.update()
        large = [cause for cause, total in totals(session).items() if total.share >= _LEGEND_SHARE]
        painted = (*_ORDER, "blocked", "preempted")
        drawn = [cause for cause in large if cause in painted][:_LEGEND_LENGTH]
        self.set_legend(
            [(CAUSES[one].colour, _SHORT_LABELS.get(one, CAUSES[one].label)) for one in drawn]
        )
        return None

    def paint(self, painter: QPainter, between: Ends) -> None:
        if not (session := self._session) or not self.frame:
            return
        (lanes, _, edges), shown = _spans(session), self._shown
        lane_pixels = -self.canvas.y_scale()[0]
        height = float(np.clip(0.7 * lane_pixels, 1, 26))
        turns = shown[(parents := session.requests["parent"])[shown] >= 0]
        muted = QColor(self.theme.muted)
        self._fill(painter, muted, edges[-1, parents[turns]], edges[0, turns], lanes[turns], 1)
        for cause, starts, ends in zip(_ORDER, edges[:, shown], edges[1:, shown], strict=False):
            self._fill(painter, QColor(CAUSES[cause].colour), starts, ends, lanes[shown], height)
        self._paint_pauses(painter, session, height)
        first, end = (bisect_left(session.tokens["time_ms"], x) * (height > 6) for x in between)
        if end - first <= min(_MOST_TICKS, self.canvas.width() / 3 * len(set(lanes[shown]))):
            tokens, colour = session.tokens[first:end], tint(self.theme.surface, 0.55)
            moments = tokens["time_ms"]
            self._fill(
                painter, colour, moments, moments + 1e-6, lanes[tokens["request"]], height / 2
            )
        if lane_pixels >= _NAME_PIXELS:
            self._paint_names(painter, session)
        if (request := self.frame.request) in shown and height > 3:
            painter.setPen(QColor(self.theme.text))
            painter.setBrush(Qt.BrushStyle.NoBrush)
            own = slice(request, request + 1)
            painter.drawRects(self._boxes(edges[0, own], edges[-1, own], lanes[own], height + 2))

    def _paint_names(self, painter: QPainter, session: Session) -> None:
        """Each lane's first prompt, on whichever side of its requests has more room."""
        (lanes, engines, edges), shown = _spans(session), self._shown
        (across, left), (down, top) = self.canvas.x_scale(), self.canvas.y_scale()
        painter.setFont(small_font())
        painter.setPen(QColor(self.theme.muted))
        for lane in np.unique(lanes[shown]):
            own = shown[lanes[shown] == lane]
            first = int(own[0])
            if (key := ("lane name", first)) not in session.lasting:
                session.lasting[key] = session.name(first) or prompt_gist(session, first)
            name = session.lasting[key]
            name = f"engine {engines[first]} · {name}" if engines.any() else name
            before = edges[0, own].min() * across + left - _NAME_GAP
            after = edges[-1, own].max() * across + left + _NAME_GAP
            is_before = before > self.canvas.width() - after
            room = min(before if is_before else self.canvas.width() - after, _NAME_WIDTH)
            box = QRectF(before - room if is_before else after, -lane * down + top - 8, room, 16)
            side = Qt.AlignmentFlag.AlignRight if is_before else Qt.AlignmentFlag.AlignLeft
            cut = Qt.TextElideMode.ElideRight
            text = painter.fontMetrics().elidedText(visible(name[:80]), cut, int(room))
            painter.drawText(box, side | Qt.AlignmentFlag.AlignVCenter, text)

    def _paint_pauses(self, painter: QPainter, session: Session, height: float) -> None:
        paused, lanes = pauses(session), _spans(session).lane
        (across, left), (down, top) = self.canvas.x_scale(), self.canvas.y_scale()
        seen = np.flatnonzero(np.isin(paused.request, self._shown))
        seen = seen[np.argsort(-paused.lost_ms[seen])[:_MOST_DRAWN]]
        blocked = seen[paused.blocked_ms[seen] >= paused.lost_ms[seen] / 2]
        preempted = seen[paused.is_preempted[seen]]
        for cause, own in (("unexplained", seen), ("preempted", preempted), ("blocked", blocked)):
            spans = paused.start_ms[own], paused.end_ms[own], lanes[paused.request[own]]
            self._fill(painter, QColor(CAUSES[cause].colour), *spans, height)
        painter.setPen(QColor(CAUSES["blocked"].colour))
        for pause in blocked[:20]:
            x = (paused.start_ms[pause] + paused.end_ms[pause]) / 2 * across + left
            ends = -lanes[[paused.request[pause], paused.culprit[pause]]] * down + top
            painter.drawLine(QLineF(x, ends[0], x, ends[1]))

    def _fill(
        self,
        painter: QPainter,
        colour: QColor,
        starts: Times,
        ends: Times,
        lanes: NDArray[np.intp],
        height: float,
    ) -> None:
        if boxes := self._boxes(starts, ends, lanes, height):
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(colour)
            painter.drawRects(boxes)

    def _boxes(
        self, starts: Times, ends: Times, lanes: NDArray[np.intp], height: float
    ) -> list[QRectF]:
        (across, left), (down, top) = self.canvas.x_scale(), self.canvas.y_scale()
        lasts = ends > starts
        lefts, rights = np.clip(
            [starts[lasts] * across + left, ends[lasts] * across + left], -9, 1e5
        )
        rows = np.column_stack([lefts, -lanes[lasts] * down + top, (rights - lefts).clip(1)])
        return [QRectF(x, y - height / 2, width, height) for x, y, width in rows.tolist()]

    def _request_at(self, x: float, y: float) -> int | None:
        """Or the next turn, between two."""
        if not self._session:
            return None
        (lanes, _, edges), shown = _spans(self._session), self._shown
        reach = max(0.5, -2 / self.canvas.y_scale()[0])
        near = shown[(abs(lanes[shown] + y) <= reach) & (edges[-1, shown] >= x)]
        return int(near[edges[0, near].argmin()]) if len(near) else None

    def read_out(self, frame: Frame, x: float, y: float) -> list[str]:
        if (request := self._request_at(x, y)) is None or not (session := self._session):
            return []
        parts, estimated = breakdown(session)
        engines = _spans(session).engine
        where = f", on engine {engines[request]}" if engines.any() else ""
        lines = [f"Request {session.label(request)}{where}"]
        if (pause_ms := times_since_parents(session)[request]) >= 0:
            tools = tools_before(session, request)
            lines.append(f"Before it, {tools or 'the application'}: {format_duration(pause_ms)}")
        for cause, times in parts.items():
            if times[request] > 0:
                about = "about " if cause in estimated else ""
                lines.append(f"{CAUSES[cause].label}: {about}{format_duration(times[request])}")
        return lines

    def _click(self, x: float, y: float) -> None:
        if (request := self._request_at(x, y)) is not None:
            self.request_clicked.emit(request)
