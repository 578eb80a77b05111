"""The latency and probability histograms."""

import math

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QPainter, QPen

from decodescope.analysis.statistics import Times, spread
from decodescope.analysis.timing.stages import decode_steps, stage_times
from decodescope.formatting import counted, format_duration, format_narrow_percent, format_percent
from decodescope.session.records import HISTOGRAM_BINS, HISTOGRAM_FLOOR
from decodescope.session.session import Session, cached
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.canvas import CanvasPlot, Ends
from decodescope_app.gui.widgets.plot import (
    FEWEST_TO_PLOT,
    Axis,
    format_count,
    format_power,
    format_time_tick,
)
from decodescope_app.gui.widgets.theme import GRAMMAR_COLOUR, STAGE_COLOURS, Theme, small_font

_BINS = 40
# Bars rise from below zero on the log axis, or a count of one would have no height.
_FLOOR = -0.35
_MODEL_COLOUR = STAGE_COLOURS["unaccounted"]
Counts = NDArray[np.int64]


class HistogramPlot(CanvasPlot[Frame]):
    """Counts are on a log axis, so that one slow step or likely token shows beside thousands."""

    # The tokens, which they are, and the stage whose time tells most of them.
    tokens_selected = Signal(object, str, str)

    def __init__(
        self, title: str, explanation: str, theme: Theme, x: Axis, subjects: dict[str, str]
    ) -> None:
        y = Axis("left", theme, lambda power: format_count(10**power), finest=1)
        super().__init__(
            title,
            f"{explanation} Counts are on a log scale. Drag over bars to list what is in them.",
            theme,
            x,
            y,
        )
        self.subject = self.add_subjects(subjects)
        self._edges: Times = np.zeros(1)
        # The counts in each colour. Later ones are parts of the first, and are drawn over it.
        self.counts: dict[str, Counts] = {}
        # Where each named line is.
        self.markers: dict[str, float] = {}
        self.view.selected.connect(self._select_in_frame)
        self.view.clicked.connect(lambda: self.canvas.select(None))
        self.subject.changed.connect(lambda: self.canvas.select(None))

    def bin_at(self, x: float) -> int | None:
        """The nearest that has a bar, if that is within a few pixels."""
        filled = np.flatnonzero(next(iter(self.counts.values())))
        nearest_ends = np.clip(x, self._edges[filled], self._edges[filled + 1])
        index = self.point_near(nearest_ends, 0, x, 0)
        return None if index is None else int(filled[index])

    def _select_in_frame(self, low: float, high: float) -> None:
        if self.frame:
            self.select(self.frame, low, high)

    def select(self, frame: Frame, low: float, high: float) -> None:
        """The user has dragged over these values."""
        raise NotImplementedError

    def show_counts(self, edges: Times, counts: dict[str, Counts], x_range: Ends) -> None:
        self._edges, self.counts = edges, counts
        most = max(int(own.max()) for own in counts.values())
        # In leaps, since a new axis costs more than all the bars.
        top = max(math.ceil(2 * math.log10(max(most, 1))) / 2, 1) * 1.1
        self.set_axes(x_range, (_FLOOR, top))
        self.canvas.update()

    def paint(self, painter: QPainter, _: Ends) -> None:
        (across, left), (down, top) = self.canvas.x_scale(), self.canvas.y_scale()
        edges, height = np.round(self._edges * across + left).tolist(), self.canvas.height()
        painter.setPen(Qt.PenStyle.NoPen)
        for colour, counts in self.counts.items():
            bars = [
                QRectF(start, math.log10(count) * down + top, max(end - start, 1), height)
                for start, end, count in zip(edges, edges[1:], counts.tolist(), strict=False)
                if count
            ]
            if bars:
                painter.setBrush(QColor(colour))
                painter.drawRects(bars)
        painter.setFont(small_font())
        painter.setPen(QPen(QColor(self.theme.text), 1, Qt.PenStyle.DashLine))
        for row, (name, value) in enumerate(self.markers.items(), 1):
            x, width = round(value * across + left), painter.fontMetrics().horizontalAdvance(name)
            # From its own name down, so that it crosses none of the earlier ones.
            painter.drawLine(QLineF(x, 13 * row - 13, x, height))
            has_room = x + 3 + width <= self.canvas.width()
            painter.drawText(QPointF(x + 3 if has_room else x - 3 - width, 13 * row - 2), name)


class TimeHistogram(HistogramPlot):
    # What it counts.
    noun = "step"

    def __init__(
        self, title: str, explanation: str, theme: Theme, subjects: dict[str, str]
    ) -> None:
        super().__init__(
            title, explanation, theme, Axis("bottom", theme, format_time_tick, gap=46), subjects
        )

    def show_times(self, times: Times, colour: str, listed: tuple[str, ...]) -> None:
        counts, edges = np.histogram(times, _BINS, (times.min() * 0.98, times.max() * 1.02 + 1e-6))
        margin = (edges[-1] - edges[0]) * 0.06
        self.show_counts(edges, {colour: counts}, (max(0, edges[0] - margin), edges[-1] + margin))
        statistics = spread(times)
        percentiles = {"p50": statistics.p50_ms, "p90": statistics.p90_ms, "p99": statistics.p99_ms}
        self.markers = {name: time for name, time in percentiles.items() if time is not None}
        self.set_legend([(None, f"{name} {format_duration(percentiles[name])}") for name in listed])

    def read_out(self, _: Frame, x: float, __: float) -> list[str]:
        if (index := self.bin_at(x)) is None:
            return []
        (counts,) = self.counts.values()
        count, share = int(counts[index]), counts[index] / counts.sum()
        return [
            " to ".join(map(format_duration, self._edges[index : index + 2])),
            f"{counted(count, self.noun)} ({format_narrow_percent(share)})",
        ]


class LatencyHistogram(TimeHistogram):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Latency",
            "A histogram of the time that this stage took in each decode step.",
            theme,
            {
                "sampling": "Sampling",
                "grammar": "Grammar",
                "forward": "Forward",
                "total": "Whole step",
            },
        )

    def applies_to(self, frame: Frame | None) -> bool:
        if not frame or frame.whole.outcome.status == "running":
            return bool(frame)
        return len(decode_steps(frame.whole)) >= FEWEST_TO_PLOT

    def select(self, frame: Frame, low: float, high: float) -> None:
        part, stage = frame.part, self.subject.value
        times = stage_times(part.steps, stage)
        inside = (times >= low) & (times <= high) & (part.steps["prefill"] == 0)
        tokens = np.flatnonzero(inside[part.tokens["step"]]) + frame.part_tokens.start
        self.tokens_selected.emit(
            tokens,
            f"that took from {format_duration(max(0, low))} to {format_duration(high)}",
            stage,
        )

    def show_frame(self, frame: Frame | None) -> None:
        # Selecting a token changes nothing here.
        if not (frame and self.frame and frame.part is self.frame.part):
            self.canvas.select(None)
            super().show_frame(frame)

    def draw(self, frame: Frame) -> str | None:
        stage = self.subject.value
        times = stage_times(decode_steps(frame.part), stage)
        if not len(times := times[~np.isnan(times)]):
            return "No decode steps so far."
        colours = STAGE_COLOURS | {"grammar": GRAMMAR_COLOUR, "total": _MODEL_COLOUR}
        self.show_times(times, colours[stage], listed=("p50", "p90", "p99"))
        return None


class ProbabilityHistogram(HistogramPlot):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Probability",
            "Vocabulary: a histogram of the probabilities that the model gave every token at the "
            "selected position. The first bar also holds all smaller ones.\nOutput: a histogram of "
            "the model's probability of each generated token.",
            theme,
            Axis("bottom", theme, format_power, finest=1, gap=36),
            {"vocabulary": "Vocabulary", "chosen": "Output"},
        )

    def applies_to(self, frame: Frame | None) -> bool:
        if not frame:
            return False
        info = frame.whole.info
        will_come = info.observed.whole_distributions and info.spec.detail == "full"
        return will_come or bool(len(frame.whole.probes))

    def select(self, frame: Frame, low: float, high: float) -> None:
        powers = (frame.part.probes["logprob"] / math.log(10)).clip(HISTOGRAM_FLOOR, 0)
        tokens = np.flatnonzero((powers >= low) & (powers <= high)) + frame.part_tokens.start
        which = (
            f"generated with a probability from {format_percent(10**low)} to "
            f"{format_percent(min(1, 10**high))}"
        )
        self.tokens_selected.emit(tokens, which, "total")

    def draw(self, frame: Frame) -> str | None:
        session = frame.session
        if not len(frame.part.probes):
            return "No tokens so far."
        if np.isnan(frame.part.probes["logprob"]).all():
            return "These tokens have no probabilities."
        index = len(session.probes) - 1 if frame.selected is None else frame.selected
        allowed: dict[str, Counts] = {}
        if self.subject.value == "chosen":
            counts, edges = _chosen_histogram(frame.part)
            legend = [(_MODEL_COLOUR, "Generated tokens")]
        else:
            row = session.distribution(index)
            counts, edges = row["histogram"], np.linspace(HISTOGRAM_FLOOR, 0, HISTOGRAM_BINS + 1)
            legend = [(_MODEL_COLOUR, "All tokens")]
            if session.spec_at(index).grammar and session.probes["allowed_count"][index] >= 0:
                allowed = {GRAMMAR_COLOUR: row["allowed_histogram"]}
                legend.append((GRAMMAR_COLOUR, "Allowed"))
        self.show_counts(edges, {_MODEL_COLOUR: counts} | allowed, (edges[0], -edges[0] * 0.02))
        self.set_legend(legend)
        power = float(session.probes["logprob"][index]) / math.log(10)
        is_known = frame.selected is not None and not math.isnan(power)
        self.markers = {"selected": max(edges[0], power)} if is_known else {}
        return None

    def read_out(self, _: Frame, x: float, __: float) -> list[str]:
        if (index := self.bin_at(x)) is None:
            return []
        low, high = (format_percent(10**power) for power in self._edges[index : index + 2])
        lines = [
            f"Probability {low} to {high}" if index else f"Probability up to {high}",
            counted(int(self.counts[_MODEL_COLOUR][index]), "token"),
        ]
        if GRAMMAR_COLOUR in self.counts:
            lines.append(f"{self.counts[GRAMMAR_COLOUR][index]:,} allowed by the grammar")
        return lines


@cached
def _chosen_histogram(session: Session) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    powers = session.probes["logprob"].astype(float) / math.log(10)
    powers = powers[~np.isnan(powers)]
    low = min(-2, math.floor(max(powers.min(), HISTOGRAM_FLOOR)))
    return np.histogram(powers.clip(low, 0), _BINS, (low, 0))


def choose_subjects(
    latency: LatencyHistogram, probability: ProbabilityHistogram, session: Session
) -> None:
    """Of those that the session has."""
    observed = session.info.observed
    has_grammar = session.info.spec.grammar or session.info.is_inside_a_server
    stages = ["sampling", "forward", *["grammar"] * bool(has_grammar)] * observed.stage_times
    latency.subject.offer([*stages, "total"])
    probability.subject.offer(["vocabulary"] * observed.whole_distributions + ["chosen"])
