"""A verification's counts against what chance allows."""

from typing import NamedTuple

import numpy as np
import pyqtgraph as pg

from decodescope.studies.sampler_check.result import RowResult, SamplerCheckResult
from decodescope_app.gui.widgets.plot import Axis, PlotCard, format_count, format_power
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme, tint

_GOOD, _BAD = STAGE_COLOURS["sampling"], STAGE_COLOURS["grammar_mask"]
_EXPECTED = STAGE_COLOURS["forward"]
_NO_DETAIL = "Only the 64 worst rows keep this detail."


class Shown(NamedTuple):
    verification: SamplerCheckResult
    row: RowResult


class SamplerCheckPlot(PlotCard[Shown]):
    empty_hint = "Press Verify."

    def __init__(self, title: str, explanation: str, theme: Theme, x: Axis, y: Axis) -> None:
        super().__init__(title, explanation, theme, x, y)
        self.body.insertWidget(1, self.legend)

    def add_points(self) -> pg.ScatterPlotItem:
        self.plot.addItem(points := pg.ScatterPlotItem(pen=None, size=6))
        return points


class FrequencyPlot(SamplerCheckPlot):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Expected and observed",
            "The row's likeliest tokens by rank, then any that were drawn but are not valid. "
            "A right sampler stays inside the noise band.",
            theme,
            Axis("bottom", theme, lambda rank: f"#{rank:,.0f}", finest=1),
            Axis("left", theme, lambda share: f"{share * 100:.4g}%"),
        )
        self.bars = self.add_bars(tint(_EXPECTED, 0.55))
        self.band = self.add_bars(tint(theme.muted, 0.4))
        self.points = self.add_points()
        self.subject = self.add_subjects({"frequency": "Frequency", "difference": "Difference"})

    def draw(self, shown: Shown) -> str | None:
        if not (histogram := shown.row.histogram):
            return _NO_DETAIL
        columns = (histogram.expected, histogram.observed, histogram.low, histogram.high)
        values = np.array(columns)
        if self.subject.value == "difference":
            values -= values[0]
        expected, observed, low, high = values
        ranks = np.arange(len(expected)) + 1
        self.bars.setOpts(x0=ranks - 0.4, x1=ranks + 0.4, y0=0 * expected, y1=expected)
        self.band.setOpts(x0=ranks - 0.5, x1=ranks + 0.5, y0=low, y1=high)
        inside = (low - 1e-12 <= observed) & (observed <= high + 1e-12)
        self.points.setData(
            x=ranks,
            y=observed,
            brush=[pg.mkBrush(_GOOD if is_inside else _BAD) for is_inside in inside],
        )
        heights = (min(0, values.min()), max(values.max(), 1e-6))
        self.view.setRange(xRange=(0.5, len(ranks) + 0.5), yRange=heights, padding=0.04)
        legend = {
            _EXPECTED: "Expected",
            self.theme.muted: "Noise",
            _GOOD: "Observed",
            _BAD: "Outside the noise",
        }
        self.set_legend(list(legend.items()))
        return None


class RowsPlot(SamplerCheckPlot):
    def __init__(self, theme: Theme) -> None:
        x = Axis(
            "bottom",
            theme,
            lambda row: f"row {row:,.0f}" if row == 0 else format_count(row),
            finest=1,
        )
        y = Axis("left", theme, lambda distance: f"{distance:.3g}")
        super().__init__("TVD by row", "Each row against its own limit.", theme, x, y)
        self.limits = self.add_bars(tint(theme.muted, 0.4))
        self.points = self.add_points()

    def draw(self, shown: Shown) -> str | None:
        rows = shown.verification.rows
        indices = np.arange(len(rows))
        distances, limits = np.array([(row.tvd, row.tvd_limit) for row in rows]).T
        self.limits.setOpts(x0=indices - 0.45, x1=indices + 0.45, y0=0 * limits, y1=limits)
        brushes = pg.mkBrush(_GOOD), pg.mkBrush(_BAD)
        self.points.setData(
            x=indices, y=distances, brush=[brushes[bool(row.failures)] for row in rows]
        )
        top = max(distances.max(), limits.max())
        self.view.setRange(xRange=(-0.5, len(rows) - 0.5), yRange=(0, top), padding=0.04)
        self.set_legend([(self.theme.muted, "Limit"), (_GOOD, "Passed"), (_BAD, "Failed")])
        return None


class ProgressPlot(SamplerCheckPlot):
    def __init__(self, theme: Theme) -> None:
        x = Axis("bottom", theme, lambda power: format_count(10**power), finest=1)
        explanation = "A right sampler's TVD keeps falling. A wrong one's levels off at its error."
        super().__init__(
            "TVD by draws", explanation, theme, x, Axis("left", theme, format_power, finest=1)
        )
        self.limit = self.plot.plot(pen=pg.mkPen(theme.muted))
        self.line = self.plot.plot(
            pen=pg.mkPen(_EXPECTED), symbol="o", symbolSize=5, symbolPen=None, symbolBrush=_EXPECTED
        )

    def draw(self, shown: Shown) -> str | None:
        if not shown.row.progress:
            return _NO_DETAIL
        points = [(point.draws, point.tvd, point.tvd_limit) for point in shown.row.progress]
        if not any(distance for _, distance, _ in points):
            return "The TVD was 0 throughout."
        draws, distances, limits = np.log10(np.maximum(points, 1e-7)).T
        self.limit.setData(draws, limits)
        self.line.setData(draws, distances)
        x_range = (draws[0] - 0.1, draws[-1] + 0.1)
        self.view.setRange(
            xRange=x_range, yRange=(min(distances.min(), limits.min()), 0), padding=0.04
        )
        self.set_legend([(self.theme.muted, "Limit"), (_EXPECTED, "TVD")])
        return None


def sampler_check_plots(theme: Theme) -> list[SamplerCheckPlot]:
    return [FrequencyPlot(theme), RowsPlot(theme), ProgressPlot(theme)]
