"""The plots of a set of requests."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Signal

from decodescope.analysis.requests.latency import (
    ended_well,
    inter_token_latencies,
    is_counted,
    latency_columns,
    output_lengths,
)
from decodescope.formatting import counted, format_duration
from decodescope.presentation.workload import LATENCIES
from decodescope_app.gui.panels.histograms import TimeHistogram
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.plot import FEWEST_TO_PLOT, Axis, PlotCard, format_count
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme, tint


def _has_many_requests(frame: Frame | None) -> bool:
    return bool(frame and len(frame.whole.requests) >= FEWEST_TO_PLOT)


class RequestHistogram(TimeHistogram):
    # The requests, and which they are.
    requests_selected = Signal(object, str)

    def __init__(self, title: str, figures: tuple[str, ...], theme: Theme) -> None:
        subjects = {name: LATENCIES[name][0] for name in figures}
        super().__init__(
            title, "\n".join(": ".join(LATENCIES[name]) for name in figures), theme, subjects
        )

    def applies_to(self, frame: Frame | None) -> bool:
        return _has_many_requests(frame)

    def select(self, frame: Frame, low: float, high: float) -> None:
        name = self.subject.value
        times = latency_columns(frame.part)[name]
        owners = inter_token_latencies(frame.part)[0] if name == "gap_ms" else np.arange(len(times))
        which = f"{LATENCIES[name][0]} from {format_duration(low)} to {format_duration(high)}"
        self.requests_selected.emit(np.unique(owners[(times >= low) & (times <= high)]), which)

    def draw(self, frame: Frame) -> str | None:
        times = latency_columns(frame.part)[self.subject.value]
        if not len(times := times[~np.isnan(times)]):
            return "This was not measured for any request."
        self.noun = "interval" if self.subject.value == "gap_ms" else "request"
        self.show_times(times, STAGE_COLOURS["forward"], listed=("p50", "p99"))
        return None


class LengthPlot(PlotCard[Frame]):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Output tokens",
            "Each finished output's tokens (up), against the tokens of its reference output "
            "(across). On the line they are equal. Without references, it is against the prompt's.",
            theme,
            Axis("bottom", theme, format_count, finest=1),
            Axis("left", theme, format_count, finest=1),
        )
        self.points = pg.ScatterPlotItem(size=5, pen=None, brush=tint(theme.accent, 0.6))
        self._other = ""
        self._equal = pg.InfiniteLine(angle=45, pen=pg.mkPen(theme.muted))
        for item in (self._equal, self.points):
            self.plot.addItem(item)

    def applies_to(self, frame: Frame | None) -> bool:
        return _has_many_requests(frame)

    def draw(self, frame: Frame) -> str | None:
        requests, outputs = frame.session.requests, output_lengths(frame.part)
        has_references = bool((requests["reference_length"] >= 0).any())
        against = requests["reference_length" if has_references else "prompt_length"]
        shown = ended_well(frame.part) & is_counted(frame.part) & (against >= 0)
        if not shown.any():
            return "No request has finished yet."
        x, y = np.unique([against[shown], outputs[shown]], axis=1)
        self.points.setData(x=x, y=y)
        self._equal.setVisible(has_references)
        self.view.setRange(
            xRange=(0, x.max() * 1.05 + 1), yRange=(0, y.max() * 1.08 + 1), padding=0
        )
        self._other = "Reference" if has_references else "Prompt"
        means = {"↑ Output": outputs[shown].mean(), f"→ {self._other}": against[shown].mean()}
        self.set_legend([(None, f"{name}: mean {mean:,.0f}") for name, mean in means.items()])
        return None

    def read_out(self, _: Frame, x: float, y: float) -> list[str]:
        others, outputs = self.points.getData()
        if (point := self.point_near(others, outputs, x, y)) is None:
            return []
        return [
            f"Output: {counted(int(outputs[point]), 'token')}",
            f"{self._other}: {counted(int(others[point]), 'token')}",
        ]


def request_plots(theme: Theme) -> tuple[RequestHistogram, RequestHistogram, LengthPlot]:
    return (
        RequestHistogram(
            "First token", ("ttft_ms", "queue_ms", "prefill_ms", "first_sample_ms"), theme
        ),
        RequestHistogram("Later tokens", ("tpot_ms", "gap_ms", "total_ms"), theme),
        LengthPlot(theme),
    )
