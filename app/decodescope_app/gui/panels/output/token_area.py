"""A page of a request's text, each token tinted. Only the lines in sight are painted."""

import math
from functools import cache

import numpy as np
from PySide6.QtCore import QLineF, QPoint, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QFontMetricsF, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QAbstractScrollArea

from decodescope.analysis.speculation.acceptance import rejected_drafts
from decodescope.formatting import format_duration, format_percent, format_token
from decodescope.presentation.costs import name_of_step
from decodescope.session.records import Origin, Table
from decodescope_app.gui.panels.output.tints import Tints, name_of_change, tints
from decodescope_app.gui.panels.output.token_text import TextRun, TokenText
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.readout import Readout
from decodescope_app.gui.widgets.theme import (
    Theme,
    fixed_font,
    tint,
)

# Laying out more at once would make a click wait.
PAGE_TOKENS = 1000


class TokenArea(QAbstractScrollArea):
    token_clicked = Signal(int)

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.setFrameShape(QAbstractScrollArea.Shape.NoFrame)
        self.setMinimumHeight(56)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.frame: Frame | None = None
        self._theme = theme
        self._font = fixed_font()
        self._metrics = QFontMetricsF(self._font)
        self._measure = cache(self._metrics.horizontalAdvance)
        self.line_height = round(self._metrics.height()) + 2
        self.text = TokenText(0, self._measure)
        self._indices = np.empty(0, np.intp)
        self.tints = Tints(np.empty(0), [], [])
        self.page = 0
        self._kind = "surprise"
        # Its place among those tokens.
        self._selected: int | None = None
        # It paints its own background, so a new token repaints nothing behind it.
        self.viewport().setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        Readout(self.viewport(), self._read_out)

    def show_tokens(self, frame: Frame | None, kind: str) -> None:
        old, self.frame = self.frame, frame
        old_strengths, old_selected = self.tints.strengths, self._selected
        old_page, self._indices, self._selected = self.page, self._indices[:0], None
        if frame:
            own = frame.output
            self.page = int(own.searchsorted(frame.selected or 0)) // PAGE_TOKENS
            self._indices = own[self.page * PAGE_TOKENS :][:PAGE_TOKENS]
            self.tints = tints(frame.session, self._indices, kind)
            if frame.selected is not None:
                self._selected = int(self._indices.searchsorted(frame.selected))
        old_kind, self._kind = self._kind, kind
        same_text = bool(
            old
            and frame
            and old.session.info is frame.session.info
            and old_page == self.page
            and old.request == frame.request
            and (old_kind == "drafts") == (kind == "drafts")
        )
        moved = not (old and frame and same_text and old.selected == frame.selected)
        self._lay_out(anew=not same_text, reveal=moved)
        known = len(old_strengths)
        if (
            same_text
            and old_kind == kind
            and np.array_equal(self.tints.strengths[:known], old_strengths)
        ):
            self._update_tokens(known, len(self._indices))
            for token in (old_selected, self._selected):
                if token is not None:
                    self._update_tokens(token, token + 1)
        else:
            self.viewport().update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._lay_out(anew=self._text_width() != self.text.width, reveal=True)

    def scrollContentsBy(self, _: int, lines: int) -> None:
        self.viewport().scroll(0, lines * self.line_height)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if (token := self._token_at(event.position().toPoint())) is not None:
            self.token_clicked.emit(token)

    def paintEvent(self, event: QPaintEvent) -> None:
        stale, scrolled = (
            QRectF(event.rect()).adjusted(-2, 0, 2, 0),
            self.verticalScrollBar().value(),
        )
        first, last = (
            scrolled + int(y // self.line_height) for y in (stale.top(), stale.bottom() - 1)
        )
        with QPainter(self.viewport()) as painter:
            painter.fillRect(event.rect(), QColor(self._theme.surface))
            painter.setFont(self._font)
            painter.setPen(self._theme.text)
            for line, runs in enumerate(self.text.lines[first : last + 1], first):
                for run in runs:
                    if run.token >= len(self._indices):
                        return
                    if run.left + run.width >= stale.left() and run.left <= stale.right():
                        self._paint_run(painter, self._box(run, line - scrolled), run)

    def _box(self, run: TextRun, row: int) -> QRectF:
        return QRectF(run.left + 1, row * self.line_height + 1, run.width, self.line_height - 2)

    def _paint_run(self, painter: QPainter, box: QRectF, run: TextRun) -> None:
        if run.rejected:
            self._strike_out(painter, box, run.text)
            return
        strength = 0.06 + 0.5 * float(self.tints.strengths[run.token])
        painter.fillRect(box.adjusted(0, 0, -1, 0), tint(self.tints.colours[run.token], strength))
        painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, run.text)
        if run.token == self._selected:
            painter.drawRect(box.adjusted(-1, -1, -1, 0))

    def _update_tokens(self, first: int, end: int) -> None:
        if first >= end:
            return
        line_of, scrolled = self.text.line_of, self.verticalScrollBar().value()
        start = max(line_of[first - 1] if first else 0, scrolled)
        for line in range(start, min(line_of[end - 1], scrolled + self._lines_in_sight()) + 1):
            if runs := [run for run in self.text.lines[line] if first <= run.token < end]:
                box = self._box(runs[0], line - scrolled).united(
                    self._box(runs[-1], line - scrolled)
                )
                self.viewport().update(box.adjusted(-2, -1, 2, 1).toAlignedRect())

    def _token_at(self, point: QPoint) -> int | None:
        """Its row in the table of tokens."""
        line = self.verticalScrollBar().value() + point.y() // self.line_height
        token = self.text.token_at(line, point.x() - 1)
        return (
            int(self._indices[token]) if token is not None and token < len(self._indices) else None
        )

    def _read_out(self, point: QPoint) -> list[str]:
        if not self.frame or (index := self._token_at(point)) is None:
            return []
        session, position = self.frame.session, self.frame.output.searchsorted(index)
        token = session.tokens[index]
        lines = [f"Token {position:,}: {format_token(session.piece(token['id']))}"]
        if len(session.probes) and not math.isnan(logprob := session.probes["logprob"][index]):
            lines.append(f"Probability: {format_percent(math.exp(logprob))}")
        if changes := self.tints.changes:
            cause = changes[int(self._indices.searchsorted(index))]
            lines += [f"Changed by {name_of_change(cause)}"] * bool(cause)
        took = format_duration(session.steps["total_ms"][token["step"]])
        return [*lines, f"{name_of_step(session, token['step'])}: {took}"]

    def _strike_out(self, painter: QPainter, box: QRectF, text: str) -> None:
        painter.setPen(tint(self._theme.muted, 0.8))
        painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, text)
        painter.drawLine(QLineF(box.left(), box.center().y(), box.right(), box.center().y()))
        painter.setPen(self._theme.text)

    def _rejected(self, frame: Frame) -> dict[int, Table]:
        """Before each token that is not laid out yet."""
        first = len(self.text.line_of)
        if not len(tokens := frame.session.tokens[self._indices[first:]]):
            return {}
        by_step = rejected_drafts(frame.session, frame.request, tokens["step"])
        corrected = np.flatnonzero(tokens["origin"] >= Origin.CORRECTED).tolist()
        return {
            first + position: by_step[tokens["step"][position]]
            for position in corrected
            if len(by_step[tokens["step"][position]])
        }

    def _text_width(self) -> int:
        # Room is always left for the scroll bar, so that its coming does not rewrap the text.
        return self.width() - self.verticalScrollBar().sizeHint().width() - 2

    def _lines_in_sight(self) -> int:
        return max(1, self.viewport().height() // self.line_height)

    def _lay_out(self, anew: bool, reveal: bool) -> None:
        if anew:
            self.text = TokenText(self._text_width(), self._measure)
        if self.frame:
            session = self.frame.session
            rejected = self._rejected(self.frame) if self._kind == "drafts" else {}
            self.text.extend(session, session.tokens["id"][self._indices], rejected)
        count, in_sight = len(self._indices), self._lines_in_sight()
        bar = self.verticalScrollBar()
        bar.setRange(0, max(0, self.text.line_of[count - 1] + 1 - in_sight) if count else 0)
        bar.setPageStep(in_sight)
        if reveal and self._selected is not None:
            line = self.text.line_of[self._selected]
            bar.setValue(min(max(bar.value(), line + 1 - in_sight), line))
