"""The plots of speculation."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt

from decodescope.analysis.speculation.acceptance import Acceptance, acceptance
from decodescope.analysis.speculation.payoff import payoff
from decodescope.analysis.timing.stages import decode_steps, stage_names, stage_times
from decodescope.formatting import (
    counted,
    format_duration,
    format_percent,
    format_speed,
)
from decodescope.session.stages import STAGE_LABELS
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.plot import (
    Axis,
    PlotCard,
    TickFormat,
    format_count,
    format_time_tick,
)
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR, STAGE_COLOURS, Theme

_NO_DRAFTER = "This run had no draft tokens."


def _why_none(drafts: Acceptance | None) -> str:
    if not drafts:
        return _NO_DRAFTER
    return (
        "No draft tokens so far."
        if drafts.source == "rounds"
        else "The server reports only totals."
    )


class _CountedPlot(PlotCard[Frame]):
    """One bar for each whole number."""

    def __init__(
        self, title: str, explanation: str, theme: Theme, y: TickFormat, finest: float = 0
    ) -> None:
        x_axis = Axis("bottom", theme, format_count, finest=1, gap=24)
        super().__init__(title, explanation, theme, x_axis, Axis("left", theme, y, finest))
        self.bars = self.add_bars(ACCEPTED_COLOUR)
        self._heights: dict[int, float] = {}

    def describe(self, number: int, height: float, /) -> list[str]:
        raise NotImplementedError

    def read_out(self, _: Frame, x: float, __: float) -> list[str]:
        number = round(x)
        return self.describe(number, self._heights[number]) if number in self._heights else []

    def show_bars(self, heights: list[float] | list[int], first: int, top: float) -> None:
        x, self._heights = np.arange(len(heights)) + first, dict(enumerate(heights, first))
        self.bars.setOpts(x0=x - 0.4, x1=x + 0.4, y0=0, y1=heights)
        self.view.setRange(xRange=(first - 0.6, x[-1] + 0.6), yRange=(0, top * 1.05), padding=0)


class PositionPlot(_CountedPlot):
    def __init__(self, theme: Theme) -> None:
        explanation = "The share of speculation rounds that accepted each draft token."
        super().__init__("Accepted by position", explanation, theme, lambda share: f"{share:.0%}")

    def draw(self, frame: Frame) -> str | None:
        if not (drafts := acceptance(frame.part)) or not drafts.per_position:
            return _why_none(drafts)
        self.show_bars(drafts.per_position, first=1, top=1)
        self.set_legend([(None, "Share of rounds, by position in the draft")])
        return None

    def describe(self, position: int, share: float) -> list[str]:
        return [f"Draft token {position}", f"Accepted in {format_percent(share)} of rounds"]


class AcceptedHistogram(_CountedPlot):
    def __init__(self, theme: Theme) -> None:
        explanation = "A histogram of the draft tokens accepted in each speculation round."
        super().__init__("Accepted lengths", explanation, theme, format_count, finest=1)

    def draw(self, frame: Frame) -> str | None:
        if not (drafts := acceptance(frame.part)) or not any(drafts.histogram):
            return _why_none(drafts)
        self.show_bars(drafts.histogram, first=0, top=max(drafts.histogram))
        self.set_legend([(None, "Rounds, by draft tokens accepted")])
        return None

    def describe(self, length: int, rounds: float) -> list[str]:
        return [f"{counted(length, 'draft token')} accepted", counted(int(rounds), "round")]


class PredictionPlot(_CountedPlot):
    def __init__(self, theme: Theme) -> None:
        explanation = (
            "The speed-up at each draft length, if every draft token adds the same time. "
            "Check draft lengths measures it."
        )
        super().__init__("Predicted speed-up", explanation, theme, lambda factor: f"{factor:g}×")
        self.bars.setOpts(brush=STAGE_COLOURS["unaccounted"])
        self._measured = pg.ScatterPlotItem(size=9, pen=None, brush=theme.accent)
        self.plot.addItem(
            pg.InfiniteLine(1, angle=0, pen=pg.mkPen(theme.text, style=Qt.PenStyle.DashLine))
        )
        self.plot.addItem(self._measured)

    def draw(self, frame: Frame) -> str | None:
        drafts, paid = acceptance(frame.part), payoff(frame.part)
        if not drafts or not paid or not paid.predicted:
            return (
                "This needs draft tokens, and a step timed without them." if drafts else _NO_DRAFTER
            )
        self.show_bars(paid.predicted, first=0, top=max(*paid.predicted, paid.speedup) * 1.05)
        self._measured.setData(x=[drafts.draft_length], y=[paid.speedup])
        self.set_legend([(None, "By draft length"), (self.theme.accent, "Measured")])
        return None

    def describe(self, length: int, speedup: float) -> list[str]:
        lines = [f"Draft length {length}", f"Predicted: {format_speed(1 / speedup)}"]
        (run_length,), (measured,) = self._measured.getData()
        return (
            [*lines, f"Measured: {format_speed(1 / measured)}"] if length == run_length else lines
        )


class RoundPlot(PlotCard[Frame]):
    def __init__(self, theme: Theme) -> None:
        explanation = "The mean time of each stage in a speculation round."
        x, y = Axis("bottom", theme, format_time_tick), Axis("left", theme, str)
        super().__init__("Time per round", explanation, theme, x, y)
        self.bars = self.add_bars(theme.accent)
        self._means: list[tuple[str, float]] = []
        y.setGrid(False)
        self.view.invertY()

    def applies_to(self, frame: Frame | None) -> bool:
        return not frame or frame.whole.info.observed.stage_times

    def draw(self, frame: Frame) -> str | None:
        if not frame.part.info.draft or not len(steps := decode_steps(frame.part)):
            return "No rounds so far." if frame.part.info.draft else _NO_DRAFTER
        # With the stalls and the unaccounted, so that the bars add up to the total.
        stages = stage_names(frame.part)
        # A step is a round for each request in its batch.
        *means, total = (
            np.average(stage_times(steps, stage), weights=steps["batch"])
            for stage in (*stages, "total")
        )
        self._means = list(zip(stages, means, strict=True))
        # Each stage has a label, which needs a line.
        self.plot.setMinimumHeight(12 * len(stages) + 26)
        y = np.arange(len(stages))
        brushes = [STAGE_COLOURS[stage] for stage in stages]
        self.bars.setOpts(x0=0, x1=means, y0=y - 0.4, y1=y + 0.4, brushes=brushes)
        self.y_axis.setTicks([list(enumerate(STAGE_LABELS[stage] for stage in stages))])
        self.view.setRange(xRange=(0, max(means) * 1.05), yRange=(-0.5, len(y) - 0.5), padding=0)
        self.set_legend([(None, f"{format_duration(total)} in total")])
        return None

    def read_out(self, _: Frame, __: float, y: float) -> list[str]:
        if not 0 <= round(y) < len(self._means):
            return []
        stage, mean = self._means[round(y)]
        return [STAGE_LABELS[stage], f"{format_duration(mean)} per round"]


def speculation_plots(
    theme: Theme,
) -> tuple[PositionPlot, AcceptedHistogram, RoundPlot, PredictionPlot]:
    return PositionPlot(theme), AcceptedHistogram(theme), RoundPlot(theme), PredictionPlot(theme)
