"""The latency and probability histograms."""

import math

import numpy as np
import pyqtgraph as pg
from numpy.typing import ArrayLike, NDArray
from PySide6.QtCore import Qt, Signal

from decodescope.analysis.statistics import Times, spread
from decodescope.analysis.timing.stages import decode_steps, stage_times
from decodescope.formatting import format_duration, format_percent
from decodescope.session.records import HISTOGRAM_BINS, HISTOGRAM_FLOOR
from decodescope.session.session import Session, cached
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.plot import (
    NO_STAGE_TIMES,
    Axis,
    PlotCard,
    format_count,
    format_power,
    format_time_tick,
)
from decodescope_app.gui.widgets.theme import GRAMMAR_COLOUR, STAGE_COLOURS, Theme

_BINS = 40
_MODEL_COLOUR = STAGE_COLOURS["unaccounted"]


class HistogramPlot(PlotCard[Frame]):
    """Counts are on a log axis, so that one slow step or likely token shows beside thousands."""

    # The tokens, which they are, and the stage whose time tells most of them.
    tokens_selected = Signal(object, str, str)

    def __init__(
        self, title: str, explanation: str, theme: Theme, x: Axis, subjects: dict[str, str]
    ) -> None:
        y = Axis("left", theme, lambda power: format_count(10**power), finest=1)
        super().__init__(
            title,
            f"{explanation} Counts are on a log scale. Drag to list what a stretch holds.",
            theme,
            x,
            y,
        )
        y.setWidth(44)
        self.subject = self.add_subjects(subjects)
        self.body.insertWidget(1, self.legend)
        self.allow_selecting()
        self.view.selected.connect(self._select_in_frame)
        self.view.clicked.connect(lambda: self.show_selection(None))
        self.subject.changed.connect(lambda: self.show_selection(None))

    def _select_in_frame(self, low: float, high: float) -> None:
        if self.frame:
            self.select(self.frame, low, high)

    def select(self, frame: Frame, low: float, high: float) -> None:
        """The user has dragged over these values."""
        raise NotImplementedError

    def set_bars(
        self, bars: pg.BarGraphItem, edges: NDArray[np.float64], counts: ArrayLike
    ) -> None:
        counts = np.asarray(counts)
        filled = counts > 0
        bars.setVisible(bool(filled.any()))
        if filled.any():
            # From below zero, or a count of one would have no height.
            heights = np.log10(counts[filled])
            bars.setOpts(x0=edges[:-1][filled], x1=edges[1:][filled], y0=-0.35, y1=heights)

    def set_range(self, low: float, high: float, counts: ArrayLike) -> None:
        top = max(math.log10(np.max(counts)), 1) * 1.1
        self.view.setRange(xRange=(low, high), yRange=(-0.35, top), padding=0)

    def add_marker(self, text: str, height: float = 0.9) -> pg.InfiniteLine:
        pen = pg.mkPen(self.theme.text, style=Qt.PenStyle.DashLine)
        options = {"color": self.theme.text, "position": height}
        line = pg.InfiniteLine(pen=pen, label=text, labelOpts=options)
        line.label.setFont(self.x_axis.style["tickFont"])
        self.plot.addItem(line)
        return line


class TimeHistogram(HistogramPlot):
    def __init__(
        self, title: str, explanation: str, theme: Theme, subjects: dict[str, str]
    ) -> None:
        super().__init__(
            title, explanation, theme, Axis("bottom", theme, format_time_tick), subjects
        )
        self.bars = self.add_bars(theme.accent)
        self.markers = [
            self.add_marker(*marker) for marker in (("p50", 0.9), ("p90", 0.65), ("p99", 0.4))
        ]

    def show_times(self, times: Times, colour: str, listed: tuple[str, ...]) -> None:
        counts, edges = np.histogram(times, _BINS, (times.min() * 0.98, times.max() * 1.02 + 1e-6))
        self.bars.setOpts(brush=colour)
        self.set_bars(self.bars, edges, counts)
        margin = (edges[-1] - edges[0]) * 0.06
        self.set_range(max(0, edges[0] - margin), edges[-1] + margin, counts)
        statistics = spread(times)
        percentiles = {"p50": statistics.p50_ms, "p90": statistics.p90_ms, "p99": statistics.p99_ms}
        for marker, value in zip(self.markers, percentiles.values(), strict=True):
            marker.setValue(value)
        self.set_legend([(None, f"{name} {format_duration(percentiles[name])}") for name in listed])


class LatencyHistogram(TimeHistogram):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Latency",
            "How many decode steps took each time.",
            theme,
            {"sampling": "Sampling", "grammar": "Grammar", "forward": "Forward", "total": "Step"},
        )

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
            self.show_selection(None)
            super().show_frame(frame)

    def draw(self, frame: Frame) -> str | None:
        stage = self.subject.value
        times = stage_times(decode_steps(frame.part), stage)
        if stage == "grammar" and not frame.session.info.spec.grammar:
            return "This run had no grammar."
        if stage != "total" and not frame.session.info.observed.stage_times:
            return NO_STAGE_TIMES
        if not len(times):
            return "No decode steps so far."
        colours = STAGE_COLOURS | {"grammar": GRAMMAR_COLOUR, "total": self.theme.muted}
        self.show_times(times, colours[stage], listed=("p50", "p90", "p99"))
        return None


class ProbabilityHistogram(HistogramPlot):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Probability",
            "Vocabulary: how many tokens the model gave each probability at the selected position; "
            "the first bar also holds all below it. Output: the model's probability of each token "
            "that was put out.",
            theme,
            Axis("bottom", theme, format_power, finest=1),
            {"vocabulary": "Vocabulary", "chosen": "Output"},
        )
        self.bars = self.add_bars(_MODEL_COLOUR)
        self.allowed_bars = self.add_bars(GRAMMAR_COLOUR)
        self.marker = self.add_marker("chosen")

    def select(self, frame: Frame, low: float, high: float) -> None:
        powers = (frame.part.probes["logprob"] / math.log(10)).clip(HISTOGRAM_FLOOR, 0)
        tokens = np.flatnonzero((powers >= low) & (powers <= high)) + frame.part_tokens.start
        which = (
            f"put out with a probability from {format_percent(10**low)} to "
            f"{format_percent(min(1, 10**high))}"
        )
        self.tokens_selected.emit(tokens, which, "total")

    def draw(self, frame: Frame) -> str | None:
        session = frame.session
        if not len(frame.part.tokens):
            return "No tokens so far."
        if not len(session.probes):
            return (
                "This run has no probabilities."
                if session.info.server
                else "This run recorded timing only."
            )
        if self.subject.value == "vocabulary" and not session.info.observed.whole_distributions:
            return "A server lists only its likeliest tokens. The Token panel shows them."
        if np.isnan(frame.part.probes["logprob"]).all():
            return "These tokens have no probabilities."
        index = len(session.probes) - 1 if frame.selected is None else frame.selected
        allowed = np.zeros(1)
        if self.subject.value == "chosen":
            counts, edges = _chosen_histogram(frame.part)
            legend = [(_MODEL_COLOUR, "Output tokens, by the model's probability")]
        else:
            row = session.distribution(index)
            counts, edges = row["histogram"], np.linspace(HISTOGRAM_FLOOR, 0, HISTOGRAM_BINS + 1)
            legend = [(_MODEL_COLOUR, "All, at the selected token")]
            if session.info.spec.grammar and session.probes["allowed_count"][index] >= 0:
                allowed = row["allowed_histogram"]
                legend.append((GRAMMAR_COLOUR, "Allowed"))
        self.set_bars(self.bars, edges, counts)
        self.set_bars(self.allowed_bars, edges, allowed)
        self.set_range(edges[0], -edges[0] * 0.02, counts)
        self.set_legend(legend)
        power = float(session.probes["logprob"][index]) / math.log(10)
        self.marker.setVisible(frame.selected is not None and not math.isnan(power))
        self.marker.setValue(max(edges[0], power))
        return None


@cached
def _chosen_histogram(session: Session) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    powers = session.probes["logprob"].astype(float) / math.log(10)
    powers = powers[~np.isnan(powers)]
    low = min(-2, math.floor(max(powers.min(), HISTOGRAM_FLOOR)))
    return np.histogram(powers.clip(low, 0), _BINS, (low, 0))


def choose_subjects(
    latency: LatencyHistogram, probability: ProbabilityHistogram, session: Session
) -> None:
    """Those that a server's run has."""
    if not session.info.observed.stage_times:
        latency.subject.choose("total")
    if not session.info.observed.whole_distributions:
        probability.subject.choose("chosen")
