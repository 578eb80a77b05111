"""The plots of a load sweep, and of another that is laid over it."""

import math
from typing import NamedTuple

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt, Signal

from decodescope.formatting import format_duration
from decodescope.studies.load_sweep.result import LoadPoint, LoadResult
from decodescope.studies.load_sweep.wording import POINT_COLUMNS, format_point, in_order
from decodescope_app.gui.widgets.plot import Axis, PlotCard, format_time_tick
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR, SIDE_COLOURS, Theme, tint

_HOW = " A bar is a 95% interval, if there were enough requests. Click a point to open its session."


class _Mark(NamedTuple):
    point: int
    x: float
    y: float
    interval: tuple[float, float] | None


class _LoadPlot(PlotCard[LoadResult]):
    empty_hint = "Press Start the sweep."
    # Whether it is of the sweep that is laid over, and its place among that one's points.
    point_clicked = Signal(bool, int)

    def __init__(self, title: str, explanation: str, theme: Theme, y: Axis) -> None:
        x = Axis("bottom", theme, lambda rate: f"{rate:g}/s" if rate else "0")
        super().__init__(title, explanation + _HOW, theme, x, y)
        self.marks: dict[bool, list[_Mark]] = {}
        self.view.clicked.connect(self._click)

    def mark_of(self, index: int, point: LoadPoint) -> _Mark | None:
        raise NotImplementedError

    def draw_points(self, result: LoadResult, line: str = "") -> list[_Mark]:
        """`line` is the legend's entry for the plot's own line."""
        self.plot.clear()
        self.marks, legend = {}, list[tuple[str | None, str]]()
        verdicts: dict[str | None, str] = {}
        sweeps = filter(None, (result, result.other))
        for sweep, colour in zip(sweeps, SIDE_COLOURS[1:], strict=False):
            marks = [
                mark
                for index in in_order(sweep)
                if (mark := self.mark_of(index, sweep.points[index]))
            ]
            self.marks[sweep is not result] = marks
            for is_rate, symbol, style in (
                (True, "o", Qt.PenStyle.SolidLine),
                (False, "s", Qt.PenStyle.DotLine),
            ):
                joined = [
                    mark for mark in marks if is_rate != bool(sweep.points[mark.point].concurrency)
                ]
                judged = [self._verdict(sweep, sweep.points[mark.point]) for mark in joined]
                fills = [verdict[0] if verdict else colour for verdict in judged]
                self._draw_line(joined, colour, symbol, pg.mkPen(colour, style=style), fills)
                verdicts |= dict(filter(None, judged))
            for knee in (mark for mark in marks if mark.point == sweep.knee):
                ring = pg.mkPen(self.theme.text, width=1.5)
                self.plot.addItem(
                    pg.ScatterPlotItem([knee.x], [knee.y], size=18, pen=ring, brush=None)
                )
            if result.other:
                legend.append((colour, sweep.name.partition(": ")[0]))
        shapes = ("● Fixed rate", "■ Fixed concurrency", "◯ Knee", line)
        self.set_legend([*legend, *verdicts.items(), *((None, text) for text in shapes if text)])
        return [mark for marks in self.marks.values() for mark in marks]

    def read_out(self, result: LoadResult, x: float, y: float) -> list[str]:
        if not (near := self._near(x, y)):
            return []
        name, *cells = format_point(result.other if near[0] and result.other else result, near[1])
        titles = list(POINT_COLUMNS)[1:-1]
        figures = (f"{title}: {cell}" for title, cell in zip(titles, cells[:-1], strict=True))
        return [name, *figures, *filter(None, cells[-1:])]

    def _verdict(self, sweep: LoadResult, point: LoadPoint) -> tuple[str, str] | None:
        """Its colour, and what that means."""
        if point.overloaded:
            return self.theme.warning, "Overloaded"
        if not sweep.limits.given or point.within_limits is None:
            return None
        return (
            (ACCEPTED_COLOUR, "Within limits")
            if point.within_limits
            else (self.theme.error, "Over a limit")
        )

    def _draw_line(
        self, marks: list[_Mark], colour: str, symbol: str, pen: object, fills: list[str]
    ) -> None:
        for mark in marks:
            if mark.interval:
                self.plot.plot(
                    [mark.x] * 2, mark.interval, pen=pg.mkPen(tint(colour, 0.5), width=3)
                )
        x, y = [mark.x for mark in marks], [mark.y for mark in marks]
        self.plot.plot(x, y, pen=pen)
        brushes = [pg.mkBrush(fill) for fill in fills]
        self.plot.addItem(pg.ScatterPlotItem(x, y, symbol=symbol, size=9, pen=None, brush=brushes))

    def _near(self, x: float, y: float) -> tuple[bool, int] | None:
        marks = [(is_other, mark) for is_other, side in self.marks.items() for mark in side]
        index = self.point_near([mark.x for _, mark in marks], [mark.y for _, mark in marks], x, y)
        return None if index is None else (marks[index][0], marks[index][1].point)

    def _click(self, x: float, y: float) -> None:
        if near := self._near(x, y):
            self.point_clicked.emit(*near)


class LatencyPlot(_LoadPlot):
    def __init__(self, figure: str, theme: Theme) -> None:
        y = Axis("left", theme, lambda power: format_time_tick(10**power))
        title = f"{figure.upper()} by requests/s served"
        super().__init__(
            title, "The latency at each load, on a log scale. A limit applies to the p99.", theme, y
        )
        self._figure = figure
        self.subject = self.add_subjects({"p99": "p99", "p50": "p50"})

    def mark_of(self, index: int, point: LoadPoint) -> _Mark | None:
        name = f"{self._figure}_{self.subject.value}_ms"
        if not point.requests_per_second or not (time_ms := getattr(point, name)):
            return None
        interval = point.intervals.get(name)
        logs = (_log(interval[0]), _log(interval[1])) if interval else None
        return _Mark(index, point.requests_per_second, _log(time_ms), logs)

    def draw(self, result: LoadResult) -> str | None:
        # Beside a p50, the limit would make a load that is over it look under it.
        limit = (
            result.limits.given.get(f"{self._figure}_ms") if self.subject.value == "p99" else None
        )
        if not (
            marks := self.draw_points(result, f"╌ Limit {format_duration(limit)}" if limit else "")
        ):
            return "This has not been measured for any request yet."
        heights = [height for mark in marks for height in (mark.y, *(mark.interval or ()))]
        if limit:
            pen = pg.mkPen(self.theme.error, style=Qt.PenStyle.DashLine)
            self.plot.addItem(pg.InfiniteLine(_log(limit), angle=0, pen=pen))
            heights.append(_log(limit))
        low, high = min(heights) - 0.2, max(heights) + 0.2
        steps = (1, 2, 5) if high - low < 3 else (1,)
        ticks = [
            step * 10.0**power
            for power in range(math.floor(low), math.ceil(high) + 1)
            for step in steps
        ]
        self.y_axis.setTicks(
            [[(_log(tick), format_time_tick(tick)) for tick in ticks if low <= _log(tick) <= high]]
        )
        self.view.setRange(
            xRange=(0, 1.08 * max(mark.x for mark in marks)), yRange=(low, high), padding=0
        )
        return None


class GoodputPlot(_LoadPlot):
    def __init__(self, theme: Theme) -> None:
        y = Axis("left", theme, lambda rate: f"{rate:g}/s" if rate else "0")
        explanation = (
            "Requests per second that succeeded within the latency limits. On the grey line, all "
            "did. At a fixed concurrency, the offered rate counts the requests that were sent."
        )
        super().__init__("Goodput by requests/s offered", explanation, theme, y)

    def mark_of(self, index: int, point: LoadPoint) -> _Mark | None:
        attempts = max(1, point.requests / max(1, point.sample_size))
        offered = point.offered_rate or (point.requests_per_second or 0) * attempts
        if not offered or point.goodput is None:
            return None
        return _Mark(index, offered, point.goodput, point.intervals.get("goodput"))

    def draw(self, result: LoadResult) -> str | None:
        if not (marks := self.draw_points(result)):
            return "No request has finished yet."
        self.plot.addItem(pg.InfiniteLine(angle=45, pen=pg.mkPen(self.theme.muted)))
        most = float(np.max([mark.x for mark in marks]))
        self.view.setRange(xRange=(0, 1.08 * most), yRange=(-0.03 * most, 1.08 * most), padding=0)
        return None


def _log(time_ms: float) -> float:
    return math.log10(max(time_ms, 1e-3))


def load_plots(theme: Theme) -> tuple[LatencyPlot, LatencyPlot, GoodputPlot]:
    return LatencyPlot("ttft", theme), LatencyPlot("tpot", theme), GoodputPlot(theme)
