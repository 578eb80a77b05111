"""The plots of a set of requests."""

import math

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Signal

from decodescope.analysis.requests.latency import (
    ended_well,
    first_chunk_ms,
    inter_token_latencies,
    is_counted,
    last_token_ms,
    latencies,
    latency_columns,
    output_lengths,
    total_compile_ms,
)
from decodescope.analysis.requests.queueing import lifetimes
from decodescope.formatting import counted, format_duration
from decodescope.presentation.workload import LATENCIES
from decodescope_app.gui.panels.histograms import TimeHistogram
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.widgets.plot import Axis, PlotCard, format_count, format_time_tick, tallest
from decodescope_app.gui.widgets.theme import GRAMMAR_COLOUR, STAGE_COLOURS, Theme, tint

_PHASES = {
    "Queue": STAGE_COLOURS["unaccounted"],
    "Compile": GRAMMAR_COLOUR,
    "Prefill": STAGE_COLOURS["mask_apply"],
    "Decode": STAGE_COLOURS["forward"],
}
_THINNEST_PIXELS = 2


class Waterfall(PlotCard[Frame]):
    request_clicked = Signal(int)

    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Waterfall",
            "One row per request, from its arrival to its last token. With more requests than "
            "pixels, a row shows the slowest that it covers. Click a row to see its output.",
            theme,
            Axis("bottom", theme, format_time_tick),
            Axis("left", theme, format_count, finest=1),
        )
        self.bars = {phase: self.add_bars(colour) for phase, colour in _PHASES.items()}
        self._cursor = pg.InfiniteLine(angle=0, pen=pg.mkPen(tint(theme.text, 0.8)))
        self.plot.addItem(self._cursor)
        self._shown, self._group = np.empty(0, np.int64), 1
        self._edges = np.empty((len(_PHASES) + 1, 0))
        self._names: dict[str, str] = {}
        self.view.invertY()
        self.view.sigResized.connect(self.redraw)
        self.view.clicked.connect(self._click)

    def draw(self, frame: Frame) -> str | None:
        if not len(frame.session.tokens):
            return "No tokens so far."
        times, count = latencies(frame.session), len(frame.session.requests)
        first = first_chunk_ms(frame.session)
        decoding = last_token_ms(frame.session) - first
        prefill = first - np.nansum([times.queue_ms, times.compile_ms], axis=0)
        parts = [
            lifetimes(frame.session).arrival_ms,
            times.queue_ms,
            times.compile_ms,
            prefill,
            decoding,
        ]
        edges = np.nan_to_num(parts).cumsum(0)
        self._group = math.ceil(count / max(self.view.height(), 1))
        self._shown = tallest(edges[-1] - edges[0], self._group)
        top = np.arange(len(self._shown)) * self._group - 0.5
        gap = 0.1 if count * 5 < self.view.height() else 0
        self._edges = edges = edges[:, self._shown]
        # A request that is brief beside the whole run would be thinner than a pixel, and vanish.
        thinnest = _THINNEST_PIXELS * edges.max() / max(self.view.width(), 1)
        drawn = np.vstack([edges[:-1], np.maximum(edges[-1], edges[0] + thinnest)])
        for start, end, bars in zip(drawn, drawn[1:], self.bars.values(), strict=False):
            bars.setOpts(x0=start, x1=end, y0=top + gap, y1=top + self._group - gap)
        self._cursor.setValue(frame.request)
        self._cursor.setVisible(count > 1)
        self.view.setRange(xRange=(0, edges.max() * 1.02), yRange=(-0.5, count - 0.5), padding=0)
        names = {phase: phase for phase in _PHASES}
        if total_compile_ms(frame.session) is None:
            del names["Compile"]
        if not frame.session.info.observed.engine_steps:
            names = {"Prefill": "To the first token", "Decode": "Decode"}
        self._names = names
        self.set_legend([(_PHASES[phase], name) for phase, name in names.items()])
        return None

    def read_out(self, _: Frame, __: float, y: float) -> list[str]:
        if not 0 <= (row := round(y) // self._group) < len(self._shown):
            return []
        times = dict(zip(_PHASES, np.diff(self._edges[:, row]), strict=True))
        return [
            f"Request {self._shown[row]:,}",
            *(
                f"{name}: {format_duration(times[at])}"
                for at, name in self._names.items()
                if times[at]
            ),
        ]

    def _click(self, _: float, y: float) -> None:
        row = round(y) // self._group
        if 0 <= row < len(self._shown):
            self.request_clicked.emit(int(self._shown[row]))


class RequestHistogram(TimeHistogram):
    # The requests, and which they are.
    requests_selected = Signal(object, str)

    def __init__(self, title: str, figures: tuple[str, ...], theme: Theme) -> None:
        subjects = {name: LATENCIES[name][0] for name in figures}
        super().__init__(
            title, "\n".join(": ".join(LATENCIES[name]) for name in figures), theme, subjects
        )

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


def request_plots(theme: Theme) -> tuple[Waterfall, RequestHistogram, RequestHistogram, LengthPlot]:
    return (
        Waterfall(theme),
        RequestHistogram(
            "First token", ("ttft_ms", "queue_ms", "prefill_ms", "first_sample_ms"), theme
        ),
        RequestHistogram("Later tokens", ("tpot_ms", "gap_ms", "total_ms"), theme),
        LengthPlot(theme),
    )
