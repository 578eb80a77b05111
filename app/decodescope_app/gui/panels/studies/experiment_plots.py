"""The plots of a comparison of configurations."""

import math
from typing import NamedTuple

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt

from decodescope.analysis.statistics import Times
from decodescope.formatting import (
    format_duration,
    format_percent,
    format_speed,
    visible,
)
from decodescope.studies.experiment.result import ExperimentResult, Side
from decodescope.studies.experiment.wording import (
    METRIC_LABELS,
    RATIO_LABELS,
    format_interval,
    shown_ratios,
)
from decodescope_app.gui.widgets.plot import Axis, PlotCard, format_count, format_time_tick
from decodescope_app.gui.widgets.theme import SIDE_COLOURS, Theme, tint

_BINS = 30
_RATIOS = (1, 1.1, 1.25, 2, 4, 10, 20, 100, 1000)
_EMPTY = "Nothing is compared yet."
_NO_STEPS = "No output had a second token."


class Chosen(NamedTuple):
    result: ExperimentResult
    # A metric or a stage.
    figure: str

    @property
    def stage(self) -> str:
        """The one whose times go with it."""
        return "total" if self.figure in METRIC_LABELS else self.figure

    def coloured(self) -> list[tuple[Side, str]]:
        sides = [self.result.base, *self.result.variants]
        return [(side, SIDE_COLOURS[n % len(SIDE_COLOURS)]) for n, side in enumerate(sides)]

    def sides(self) -> list[tuple[Side, str]]:
        """The sides that have the stage, each with its colour."""
        return [(side, colour) for side, colour in self.coloured() if self.stage in side.series]


class _Overlay(PlotCard[Chosen]):
    empty_hint = _EMPTY

    def __init__(self, title: str, explanation: str, theme: Theme, x: Axis, y: Axis) -> None:
        super().__init__(title, explanation, theme, x, y)
        self._name = title

    def begin(self, chosen: Chosen, subject: str | None = None) -> None:
        self.plot.clear()
        self.title.setText(f"{RATIO_LABELS[subject or chosen.stage]}: {self._name}")
        self.set_legend([(colour, side.name) for side, colour in chosen.sides()])


class SeriesOverlay(_Overlay):
    def __init__(self, theme: Theme) -> None:
        explanation = "The time of each decoded token in each side's first run."
        x = Axis("bottom", theme, format_count, finest=1)
        super().__init__(
            "token by token", explanation, theme, x, Axis("left", theme, format_time_tick)
        )

    def draw(self, chosen: Chosen) -> str | None:
        self.begin(chosen)
        if not chosen.sides():
            return _NO_STEPS
        for side, colour in chosen.sides():
            times = side.series[chosen.stage]
            self.plot.plot(np.linspace(0, side.tokens - 1, len(times)), times, pen=pg.mkPen(colour))
        top = max(max(side.series[chosen.stage]) for side, _ in chosen.sides())
        end = max(side.tokens for side, _ in chosen.sides())
        self.view.setRange(xRange=(0, end), yRange=(0, top * 1.05 or 1), padding=0)
        return None

    def read_out(self, chosen: Chosen, x: float, _: float) -> list[str]:
        lines = []
        for side, _colour in chosen.sides():
            if round(x) < side.tokens:
                times = side.series[chosen.stage]
                time = times[round(round(x) * (len(times) - 1) / max(side.tokens - 1, 1))]
                lines.append(f"{visible(side.name)}: {format_duration(time)}")
        return [f"At token {round(x):,}", *lines] if lines else []


class HistogramOverlay(_Overlay):
    def __init__(self, theme: Theme) -> None:
        explanation = "The share of each side's decoded tokens that took each time."
        y = Axis("left", theme, lambda share: f"{share:.0%}")
        super().__init__(
            "histogram", explanation, theme, Axis("bottom", theme, format_time_tick), y
        )

    def draw(self, chosen: Chosen) -> str | None:
        self.begin(chosen)
        if not chosen.sides():
            return _NO_STEPS
        every = np.concatenate([side.quantiles[chosen.stage] for side, _ in chosen.sides()])
        edges, top = np.linspace(every.min() * 0.98, every.max() * 1.02 + 1e-6, _BINS + 1), 0
        self._edges = edges
        self._shares: dict[str, Times] = {}
        for side, colour in chosen.sides():
            times = side.quantiles[chosen.stage]
            shares = np.histogram(times, edges)[0] / len(times)
            self.add_bars(tint(colour, 0.55)).setOpts(x0=edges[:-1], x1=edges[1:], y0=0, y1=shares)
            top, self._shares[side.name] = max(top, shares.max()), shares
        self.view.setRange(xRange=(edges[0], edges[-1]), yRange=(0, top * 1.05), padding=0)
        return None

    def read_out(self, _: Chosen, x: float, __: float) -> list[str]:
        index = min(max(int(self._edges.searchsorted(x)) - 1, 0), _BINS - 1)
        return [
            " to ".join(map(format_duration, self._edges[index : index + 2])),
            *(
                f"{visible(name)}: {format_percent(shares[index])}"
                for name, shares in self._shares.items()
            ),
        ]


class RatioPlot(_Overlay):
    def __init__(self, theme: Theme) -> None:
        explanation = (
            "Each variant against the baseline, with its interval. Left of the line is faster."
        )
        x = Axis("bottom", theme, str)
        super().__init__("ratio", explanation, theme, x, Axis("left", theme, lambda _: ""))
        self.y_axis.setGrid(False)
        self.view.invertY()

    def draw(self, chosen: Chosen) -> str | None:
        self.begin(chosen, chosen.figure)
        self._rows: list[list[str]] = []
        colours, reach, row = {side.name: colour for side, colour in chosen.coloured()}, 0.25, 0
        self.plot.addItem(
            pg.InfiniteLine(0, pen=pg.mkPen(self.theme.text, style=Qt.PenStyle.DashLine))
        )
        for variant in chosen.result.variants:
            if (
                (ratio := shown_ratios(variant).get(chosen.figure))
                and ratio.slowdown
                and ratio.slowdown_interval
            ):
                ends, colour = np.log2(ratio.slowdown_interval), colours[variant.name]
                self.plot.plot(ends, [row, row], pen=pg.mkPen(colour, width=3))
                self.plot.plot(
                    [math.log2(ratio.slowdown)],
                    [row],
                    symbol="o",
                    symbolBrush=colour,
                    symbolPen=None,
                )
                self._rows.append(
                    [
                        visible(variant.name),
                        f"{format_speed(ratio.slowdown)} ({format_interval(ratio)})",
                    ]
                )
                reach, row = max(reach, *np.abs(ends)), row + 1
        if not row:
            return "This figure has no ratio."
        mark = max(ratio for ratio in _RATIOS if ratio <= 2**reach)
        ticks = sorted({1, mark, 1 / mark})
        self.x_axis.setTicks([[(math.log2(tick), _tick(tick)) for tick in ticks]])
        self.view.setRange(xRange=(-reach, reach), yRange=(-0.7, row - 0.3), padding=0.05)
        return None

    def read_out(self, _: Chosen, __: float, y: float) -> list[str]:
        return self._rows[round(y)] if 0 <= round(y) < len(self._rows) else []


def _tick(slowdown: float) -> str:
    factor = float(f"{max(slowdown, 1 / slowdown):.3g}")
    return f"{factor:g}× as {'slow' if slowdown > 1 else 'fast'}" if slowdown != 1 else "same"


def experiment_plots(theme: Theme) -> tuple[RatioPlot, SeriesOverlay, HistogramOverlay]:
    return RatioPlot(theme), SeriesOverlay(theme), HistogramOverlay(theme)
