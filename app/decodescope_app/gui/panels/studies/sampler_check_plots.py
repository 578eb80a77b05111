"""A verification's counts against what chance allows."""

from typing import NamedTuple

import numpy as np
import pyqtgraph as pg

from decodescope.formatting import format_number, format_percent
from decodescope.studies.sampler_check.contract import RowResult, SamplerCheckResult
from decodescope_app.gui.widgets.plot import Axis, PlotCard, format_count, format_power
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme, tint

_GOOD, _BAD = STAGE_COLOURS["sampling"], STAGE_COLOURS["grammar_mask"]
_EXPECTED = STAGE_COLOURS["forward"]
_TVD = "The total variation distance between the samples and the exact distribution."
_NO_DETAIL = "This is saved only for the 64 worst rows."


class Shown(NamedTuple):
    verification: SamplerCheckResult
    row: RowResult


class SamplerCheckPlot(PlotCard[Shown]):
    empty_hint = "Press Verify."

    def add_points(self) -> pg.ScatterPlotItem:
        self.plot.addItem(points := pg.ScatterPlotItem(pen=None, size=6))
        return points


class FrequencyPlot(SamplerCheckPlot):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Expected and observed",
            "The row's most likely tokens by rank, and then any that were sampled but should not "
            "be. A correct sampler stays inside the noise band.",
            theme,
            Axis("bottom", theme, lambda rank: f"#{rank:,.0f}" if rank else "", finest=1),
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

    def read_out(self, shown: Shown, x: float, _: float) -> list[str]:
        counts, index = shown.row.histogram, round(x) - 1
        if not counts or not 0 <= index < len(counts.expected):
            return []
        low, high = format_percent(counts.low[index]), format_percent(counts.high[index])
        return [
            f"Token #{index + 1}",
            f"Expected: {format_percent(counts.expected[index])}",
            f"Observed: {format_percent(counts.observed[index])}",
            f"Noise band: {low} to {high}",
        ]


class RowsPlot(SamplerCheckPlot):
    def __init__(self, theme: Theme) -> None:
        x = Axis(
            "bottom",
            theme,
            lambda row: f"row {row:,.0f}" if row == 0 else format_count(row),
            finest=1,
        )
        y = Axis("left", theme, lambda distance: f"{distance:.3g}")
        super().__init__("TVD by row", f"{_TVD} A row fails above its limit.", theme, x, y)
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

    def read_out(self, shown: Shown, x: float, _: float) -> list[str]:
        if not 0 <= round(x) < len(shown.verification.rows):
            return []
        row = shown.verification.rows[round(x)]
        verdict = "failed" if row.failures else "passed"
        return [f"Row {round(x):,}: {verdict}", _against_limit(row.tvd, row.tvd_limit)]


class ProgressPlot(SamplerCheckPlot):
    def __init__(self, theme: Theme) -> None:
        x = Axis("bottom", theme, lambda power: format_count(10**power), finest=1)
        explanation = (
            f"{_TVD} It keeps falling for a correct sampler, and levels off for a wrong one."
        )
        super().__init__(
            "TVD by samples", explanation, theme, x, Axis("left", theme, format_power, finest=1)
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

    def read_out(self, shown: Shown, x: float, _: float) -> list[str]:
        point = min(shown.row.progress, key=lambda point: abs(np.log10(point.draws) - x))
        return [f"After {point.draws:,} samples", _against_limit(point.tvd, point.tvd_limit)]


def _against_limit(distance: float, limit: float) -> str:
    return f"TVD: {format_number(distance)}, against a limit of {format_number(limit)}"


def sampler_check_plots(theme: Theme) -> list[SamplerCheckPlot]:
    return [FrequencyPlot(theme), RowsPlot(theme), ProgressPlot(theme)]
