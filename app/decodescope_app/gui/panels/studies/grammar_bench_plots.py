"""Engines' costs on log axes, one line an engine."""

import math

import numpy as np
import pyqtgraph as pg
from numpy.typing import ArrayLike

from decodescope.formatting import format_duration
from decodescope.studies.grammar_bench.contract import GrammarBenchResult
from decodescope_app.gui.widgets.plot import (
    Axis,
    PlotCard,
    TickFormat,
    format_count,
    format_time_tick,
)
from decodescope_app.gui.widgets.theme import ENGINE_COLOURS, Theme


class EnginePlot(PlotCard[GrammarBenchResult]):
    x_name: str
    empty_hint = "Press Compare engines."

    def __init__(self, title: str, explanation: str, theme: Theme, format_x: TickFormat) -> None:
        y = Axis("left", theme, lambda power: format_time_tick(10**power / 1000), finest=1)
        super().__init__(title, explanation, theme, Axis("bottom", theme, format_x, finest=1), y)
        self._shown: list[str] = []
        self.lines = {
            name: self.plot.plot(pen=pg.mkPen(colour), symbolPen=None, symbolBrush=colour)
            for name, colour in ENGINE_COLOURS.items()
        }

    def read_out(self, _: GrammarBenchResult, x: float, __: float) -> list[str]:
        lines = {name: self.lines[name].getOriginalDataset() for name in self._shown}
        positions = np.concatenate([xs for xs, _ in lines.values()])
        nearest = positions[np.abs(positions - x).argmin()]
        return [f"{self.x_name} {self.x_axis.format_value(nearest)}"] + [
            f"{name}: {format_duration(10 ** ys[xs == nearest][0] / 1000)}"
            for name, (xs, ys) in lines.items()
            if nearest in xs
        ]

    def set_lines(self, lines: dict[str, tuple[ArrayLike, ArrayLike]], symbol: str | None) -> None:
        """Each engine's x values, and its times in microseconds."""
        self._shown = list(lines)
        for name, line in self.lines.items():
            x, times = lines.get(name, ([], []))
            line.setData(x, np.log10(np.maximum(times, 0.01)), symbol=symbol, symbolSize=6)
        xs, ys = (
            np.concatenate([self.lines[name].getOriginalDataset()[axis] for name in lines])
            for axis in (0, 1)
        )
        margin = max(np.ptp(xs) * 0.03, 0.1)
        y_range = (math.floor(ys.min()), math.floor(ys.max()) + 1)
        self.view.setRange(
            xRange=(xs.min() - margin, xs.max() + margin), yRange=y_range, padding=0.02
        )
        self.set_legend([(ENGINE_COLOURS[name], name) for name in lines])


class MaskTimePlot(EnginePlot):
    x_name = "Token"

    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Mask time by token",
            "Each grammar engine's time to compute the mask at each token, on a log scale.",
            theme,
            format_count,
        )

    def draw(self, bench: GrammarBenchResult) -> str | None:
        starts = np.cumsum([0, *(len(text.tokens) + 1 for text in bench.texts)])
        lines: dict[str, tuple[ArrayLike, ArrayLike]] = {}
        for name, result in bench.engines.items():
            if result.mask_us:
                positions = [
                    start + np.arange(len(times))
                    for start, times in zip(starts, result.mask_us, strict=False)
                ]
                lines[name] = np.concatenate(positions), np.concatenate(result.mask_us)
        if not lines:
            return "No grammar engine computed a mask."
        self.set_lines(lines, "o" if starts[-1] < 20 else None)
        return None


class ScalingPlot(EnginePlot):
    x_name = "Size"

    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Scaling",
            "How the time grows with the vocabulary, or with a grammar that is a choice among this "
            "many words. Both axes are logarithmic, so a quadratic cost is twice as steep as a "
            "linear one.",
            theme,
            lambda power: format_count(10**power),
        )
        costs = {"mask_us": "Mask time", "fork_us": "Copy time"}
        self.subject = self.add_subjects(
            {
                f"{cost} {axis}": f"{title} by {axis} size"
                for axis in ("vocabulary", "grammar")
                for cost, title in costs.items()
            }
        )

    def draw(self, bench: GrammarBenchResult) -> str | None:
        cost, axis = self.subject.value.split()
        lines: dict[str, tuple[ArrayLike, ArrayLike]] = {}
        for name, result in bench.engines.items():
            points = result.scaling[axis].points if result.scaling else []
            if known := [point for point in points if getattr(point, cost) is not None]:
                lines[name] = (
                    np.log10([point.size for point in known]),
                    [getattr(point, cost) for point in known],
                )
        if not lines:
            return "Tick Scaling, and compare again."
        # Sizes span less than two powers of ten, so the ticks are the sizes themselves.
        sizes = sorted({float(x) for xs, _ in lines.values() for x in np.ravel(xs)})
        self.x_axis.setTicks([[(x, format_count(10**x)) for x in sizes]])
        self.set_lines(lines, "o")
        return None
