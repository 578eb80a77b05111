"""The latency and probability histograms."""

import math

import numpy as np
import pyqtgraph as pg
from numpy.typing import ArrayLike, NDArray
from PySide6.QtCore import Qt

from decodescope.analysis.stages import Times, decode_steps, spread, stage_times
from decodescope.records import HISTOGRAM_BINS, HISTOGRAM_FLOOR
from decodescope.text import duration
from decodescope_app.gui.playhead import Frame
from decodescope_app.gui.theme import GRAMMAR_COLOUR, STAGE_COLOURS, Theme
from decodescope_app.gui.views.plot import Axis, PlotCard, spell_count, spell_power, spell_time

_BINS = 40
_MODEL_COLOUR = STAGE_COLOURS["unaccounted"]


class Histogram(PlotCard[Frame]):
    """Counts are on a log axis, so that one slow step or likely token shows beside thousands."""

    def __init__(
        self, title: str, explanation: str, theme: Theme, x: Axis, subjects: dict[str, str]
    ) -> None:
        y = Axis("left", theme, lambda power: spell_count(10**power), finest=1)
        super().__init__(title, f"{explanation} Counts are on a log scale.", theme, x, y)
        y.setWidth(44)
        self.subject = self.add_subjects(subjects)
        self.body.insertWidget(1, self.legend)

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


class TimeHistogram(Histogram):
    def __init__(
        self, title: str, explanation: str, theme: Theme, subjects: dict[str, str]
    ) -> None:
        super().__init__(title, explanation, theme, Axis("bottom", theme, spell_time), subjects)
        self.bars = self.add_bars(theme.accent)
        self.markers = [self.add_marker(*it) for it in (("p50", 0.9), ("p90", 0.65), ("p99", 0.4))]

    def show_times(self, times: Times, colour: str, listed: tuple[str, ...]) -> None:
        counts, edges = np.histogram(times, _BINS, (times.min() * 0.98, times.max() * 1.02 + 1e-6))
        self.bars.setOpts(brush=colour)
        self.set_bars(self.bars, edges, counts)
        margin = (edges[-1] - edges[0]) * 0.06
        self.set_range(max(0, edges[0] - margin), edges[-1] + margin, counts)
        found = spread(times)
        percentiles = {"p50": found.p50_ms, "p90": found.p90_ms, "p99": found.p99_ms}
        for marker, value in zip(self.markers, percentiles.values(), strict=True):
            marker.setValue(value)
        self.set_legend([(None, f"{name} {duration(percentiles[name])}") for name in listed])


class LatencyHistogram(TimeHistogram):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Latency",
            "How many decode steps took each time.",
            theme,
            {"sampling": "Sampling", "grammar": "Grammar", "forward": "Forward", "total": "Step"},
        )

    def draw(self, frame: Frame) -> str | None:
        stage = self.subject.value
        times = stage_times(decode_steps(frame.session), stage)
        if stage == "grammar" and not frame.session.info.spec.grammar:
            return "This run had no grammar."
        if not len(times):
            return "No decode steps so far."
        colours = STAGE_COLOURS | {"grammar": GRAMMAR_COLOUR, "total": self.theme.muted}
        self.show_times(times, colours[stage], listed=("p50", "p90", "p99"))
        return None


class ProbabilityHistogram(Histogram):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Probability",
            "Vocabulary: how many tokens the model gave each probability at the selected position; "
            "the first bar also holds all below it. Output: the model's probability of each token "
            "that was put out.",
            theme,
            Axis("bottom", theme, spell_power, finest=1),
            {"vocabulary": "Vocabulary", "chosen": "Output"},
        )
        self.bars = self.add_bars(_MODEL_COLOUR)
        self.allowed_bars = self.add_bars(GRAMMAR_COLOUR)
        self.marker = self.add_marker("chosen")

    def draw(self, frame: Frame) -> str | None:
        session = frame.session
        if not len(session.tokens):
            return "No tokens so far."
        if not len(session.probes):
            return "This run recorded timing only."
        powers = session.probes["logprob"].astype(float) / math.log(10)
        index = len(powers) - 1 if frame.selected is None else frame.selected
        allowed = np.zeros(1)
        if self.subject.value == "chosen":
            low = min(-2, math.floor(max(powers.min(), HISTOGRAM_FLOOR)))
            counts, edges = np.histogram(powers.clip(low, 0), _BINS, (low, 0))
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
        self.marker.setVisible(frame.selected is not None)
        self.marker.setValue(max(float(powers[index]), edges[0]))
        return None
