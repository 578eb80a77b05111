"""Stage times, one stacked bar a step."""

import math
from itertools import accumulate

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QFontMetrics, QPainter

from decodescope.analysis.timing.machine import marks
from decodescope.analysis.timing.stages import is_lone_prefill
from decodescope.formatting import excerpt, format_duration, format_token
from decodescope.presentation.costs import MARK_LABELS
from decodescope.session.info import RunInfo
from decodescope.session.session import rows_before
from decodescope.session.stages import STAGE_LABELS, STEP_PARTS
from decodescope_app.gui.panels.step_bars import Bar, StepBars, stages_of, steps_per_bar
from decodescope_app.gui.panels.timeline_plot import TimelinePlot
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.widgets.canvas import Ends
from decodescope_app.gui.widgets.plot import Axis, format_time_tick
from decodescope_app.gui.widgets.theme import HIDDEN_COLOUR, STAGE_COLOURS, Theme, fixed_font, tint

_LABELS = STAGE_LABELS | {"grammar_hidden": "Overlapped", "total": "Time since the last chunk"}
_SHORT_LABELS = _LABELS | {
    name: stage.short_label for name, stage in STEP_PARTS.items() if stage.short_label
}
_COLOURS = STAGE_COLOURS | {"grammar_hidden": HIDDEN_COLOUR, "total": STAGE_COLOURS["forward"]}
_BRUSHES = {stage: QColor(colour) for stage, colour in _COLOURS.items()}
_SERVER_COLOUR = STAGE_COLOURS["mask_apply"]
_SERVER_LABEL = "By the server's clock"
# With more than this in the legend, it names only the stages that can be seen.
_LEGEND_LENGTH = 8
# A bar this wide has a gap beside it, and one this wide has its token written on it.
_GAP_PIXELS, _TEXT_PIXELS = 4, 12
_TEXT_HEIGHT, _FAR_OFF = 120, 4


class StepPlot(TimelinePlot):
    def __init__(
        self, title: str, explanation: str, theme: Theme, subject: str, timeline: Timeline
    ) -> None:
        explanation += " Zoomed out, a bar shows the slowest of the steps that it covers."
        super().__init__(title, explanation, theme, Axis("left", theme, format_time_tick), timeline)
        self._subject = subject
        self.bars = StepBars(subject, [], 0, 1)
        self._info: RunInfo | None = None
        self._bars_are_for: object = None
        self._request = 0
        self._font = fixed_font(11)
        self._metrics = QFontMetrics(self._font)

    def applies_to(self, frame: Frame | None) -> bool:
        if not frame or self._subject == "total":
            return True
        info = frame.whole.info
        return info.observed.stage_times and bool(self._subject == "sampling" or info.spec.grammar)

    def step_at(self, x: float) -> int | None:
        return bar.step if (bar := self._bar_at(x)) else None

    def draw(self, frame: Frame) -> str | None:
        whole, timeline = frame.whole, self.timeline
        in_sight = timeline.in_sight(whole)
        first, last = timeline.steps_between(whole, *in_sight) or (0, -1)
        end = min(last + 1, len(frame.session.steps))
        group = steps_per_bar(last + 1 - first, self.canvas.width())
        wanted = (whole.outcome.status, timeline.axis, in_sight, first, group, end > 0)
        if whole.info is not self._info or wanted != self._bars_are_for or end < self.bars.end:
            self._info, self._bars_are_for = whole.info, wanted
            self.bars = StepBars(self._subject, stages_of(whole, self._subject), first, group)
            self.canvas.update()
        if new := self.bars.extend(whole, timeline.edges(whole), end):
            self.canvas.update_between(new[0].left, new[-1].right)
        if frame.request != self._request:
            self._request = frame.request
            self.canvas.update()
        self._show_legend(frame)
        top = self.bars.top or 1.0
        if frame.session.outcome.status == "running":
            # In leaps, since a new axis means that everything is painted again.
            top = 1.5 ** math.ceil(math.log(top, 1.5))
        self.show_range(frame, 0, top * (1.14 if self._subject == "total" else 1.05))
        return None

    def paint(self, painter: QPainter, between: Ends) -> None:
        (across, x_offset), (down, y_offset) = self.canvas.x_scale(), self.canvas.y_scale()
        boxes: list[list[QRectF]] = [[] for _ in self.bars.stages]
        columns = []
        for bar in self.bars.between(*between):
            left, right = round(bar.left * across + x_offset), round(bar.right * across + x_offset)
            pixels = (bar.right - bar.left) * across
            width = max(right - left - (pixels >= _GAP_PIXELS), 1)
            columns.append((bar, left, width))
            edges = [round(time * down + y_offset) for time in accumulate(bar.times, initial=0.0)]
            for own, bottom, top in zip(boxes, edges, edges[1:], strict=False):
                if top < bottom:
                    own.append(QRectF(left, top, width, bottom - top))
        painter.setPen(Qt.PenStyle.NoPen)
        for stage, own in zip(self.bars.stages, boxes, strict=True):
            if own:
                painter.setBrush(_BRUSHES[stage])
                painter.drawRects(own)
        # Below the first plot, the same tokens again would only cover small bars.
        writes_tokens = self.canvas.height() >= _TEXT_HEIGHT / (
            2 if self._subject == "total" else 1
        )
        for bar, left, width in columns:
            middle = left + width / 2
            if bar.is_stalled:
                painter.setBrush(_BRUSHES["stalled"])
                corners = (middle - 3, 0), (middle + 3, 0), (middle, 5)
                painter.drawPolygon([QPointF(*corner) for corner in corners])
            if not math.isnan(bar.server_ms):
                y = bar.server_ms * down + y_offset
                painter.fillRect(QRectF(middle - 1.5, y - 1.5, 3, 3), _SERVER_COLOUR)
            if (took := sum(bar.times)) * down + y_offset < 0:
                self._write_height(painter, took, left)
            elif writes_tokens and (bar.right - bar.left) * across >= _TEXT_PIXELS:
                self._write_token(painter, bar, middle, width)

    def read_out(self, frame: Frame, x: float, _: float) -> list[str]:
        if not (bar := self._bar_at(x)):
            return []
        step = frame.whole.steps[bar.step : bar.step + 1]
        kind = "Prefill" if step["prefill"][0] else "Step"
        lines = [f"{kind} {bar.step:,}: {self.text_of(bar)}"]
        if self.bars.group > 1:
            lines.append(f"The slowest of the {self.bars.group:,} steps that this bar covers")
        if self._subject != "total" or not is_lone_prefill(step)[0]:
            lines += [
                f"{_LABELS[stage]}: {format_duration(time)}"
                for stage, time in zip(self.bars.stages, bar.times, strict=True)
                if time and stage != "total"
            ]
        whole = "Whole step"
        if not frame.whole.info.observed.engine_steps:
            whole = "Time since the request was sent" if step["prefill"][0] else _LABELS["total"]
        lines.append(f"{whole}: {format_duration(step['total_ms'][0])}")
        if not math.isnan(bar.server_ms):
            lines.append(f"{_SERVER_LABEL}: {format_duration(bar.server_ms)}")
        return lines + [f"▾ {MARK_LABELS[cause]}" for cause, own in marks(step).items() if own[0]]

    def text_of(self, bar: Bar) -> str:
        """What the step generated for the request that is showing, or else for its first."""
        assert self.frame
        session = self.frame.whole
        first, end = (rows_before(session.tokens, step) for step in (bar.step, bar.step + 1))
        tokens = session.tokens[first:end]
        request = self._request if self._request in tokens["request"] else tokens["request"][:1]
        ids = tokens["id"][tokens["request"] == request].tolist()
        return excerpt(format_token(b"".join(map(session.piece, ids))), 60)

    def _bar_at(self, x: float) -> Bar | None:
        """A bar that is narrower than a pixel is drawn one wide."""
        pixel = 1 / self.canvas.x_scale()[0]
        return next(iter(self.bars.between(x, x) or self.bars.between(x - pixel, x)), None)

    def _write_height(self, painter: QPainter, time_ms: float, left: float) -> None:
        """Beside a bar that runs far off the top."""
        if time_ms > _FAR_OFF * self.bars.top:
            text = f"{format_duration(time_ms)} ↑"
            box = QRectF(
                max(0, left - (width := self._metrics.horizontalAdvance(text))), 0, width, 13
            )
            painter.fillRect(box, tint(self.theme.surface, 0.85))
            painter.setFont(self._font)
            painter.setPen(self.theme.text)
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
            painter.setPen(Qt.PenStyle.NoPen)

    def _write_token(self, painter: QPainter, bar: Bar, middle: float, width: float) -> None:
        """At the top, clear of short bars. It lies across the bar if it fits, and else along it."""
        text, line, height = self.text_of(bar), self._metrics.ascent() + 1, self.canvas.height()
        painter.save()
        painter.translate(middle, 6)
        if (length := self._metrics.horizontalAdvance(text)) + 2 <= width:
            box = QRectF(-length / 2 - 1, 0, length + 2, line + 1)
        else:
            text = self._metrics.elidedText(text, Qt.TextElideMode.ElideRight, height - 9)
            painter.rotate(-90)
            length = self._metrics.horizontalAdvance(text) + 2
            box = QRectF(-length, -line / 2, length, line)
        painter.fillRect(box, tint(self.theme.surface, 0.6))
        painter.setFont(self._font)
        painter.setPen(self.theme.text)
        painter.drawText(box, Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextDontClip, text)
        painter.restore()

    def _show_legend(self, frame: Frame) -> None:
        longest = dict(zip(self.bars.stages, self.bars.longest, strict=True))
        stages = [stage for stage in longest if stage != "grammar_hidden" or longest[stage]]
        if len(stages) > _LEGEND_LENGTH:
            seen = sorted(stages, key=longest.__getitem__, reverse=True)[:_LEGEND_LENGTH]
            stages = [stage for stage in stages if stage in seen]
        legend = [(_COLOURS[stage], _SHORT_LABELS[stage]) for stage in stages]
        if len(frame.whole.tables["server_steps"]):
            legend.append((_SERVER_COLOUR, _SERVER_LABEL))
        self.set_legend(legend)


def step_plots(theme: Theme, timeline: Timeline) -> list[StepPlot]:
    plots = {
        "total": (
            "Step time",
            "The time of each decode step, stacked by stage. A prefill has no bar, unless others "
            "shared its step, and may then run off the top. A triangle "
            "marks a step that the machine stalled.",
        ),
        "sampling": (
            "Sampling latency",
            "The time from logits to a token: penalties, temperature, top-k, top-p, min-p and "
            "the random choice.",
        ),
        "grammar": (
            "Grammar overhead",
            "The time to compute the mask, apply it to the logits, and advance the grammar by the "
            "chosen token. Overlapped time ran during a GPU's forward pass, and slowed nothing.",
        ),
    }
    return [StepPlot(*texts, theme, subject, timeline) for subject, texts in plots.items()]
