"""Stage times, one stacked bar a step."""

import math

import numpy as np
import pyqtgraph as pg

from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.machine import marks
from decodescope.analysis.timing.stages import server_times, stage_names, stage_times
from decodescope.session.session import Session, cached
from decodescope.session.stages import GRAMMAR_STAGES, STEP_PARTS
from decodescope_app.gui.panels.timeline_plot import TimelinePlot
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.widgets.plot import Axis, format_time_tick, tallest
from decodescope_app.gui.widgets.theme import HIDDEN_COLOUR, STAGE_COLOURS, Theme

# Beside the title there is room for one word each.
_LABELS = {name: stage.short_label or stage.label for name, stage in STEP_PARTS.items()}
_LABELS |= {"grammar_hidden": "Hidden", "total": "Since the request's last chunk"}
_COLOURS = STAGE_COLOURS | {"grammar_hidden": HIDDEN_COLOUR, "total": STAGE_COLOURS["forward"]}
_SERVER_COLOUR = STAGE_COLOURS["mask_apply"]
_STAGES = {
    "total": (*STEP_PARTS, "total"),
    "sampling": ("sampling",),
    "grammar": (*GRAMMAR_STAGES, "grammar_hidden"),
}
# With more than this in the legend, it names only the stages that can be seen.
_LEGEND_LENGTH = 8


@cached
def _heights(session: Session) -> dict[str, Times]:
    """Each plot's whole bars, so that a zoom needs only to pick among them."""
    steps = session.steps
    # The prefill is no decode step, and would flatten them all.
    heights = {"total": np.where(steps["prefill"], 0, steps["total_ms"])}
    heights["sampling"] = steps["sampling_ms"].copy()
    if session.info.spec.grammar:
        heights["grammar"] = stage_times(steps, "grammar") + np.fmax(steps["grammar_hidden_ms"], 0)
    return heights


class StepPlot(TimelinePlot):
    def __init__(
        self, title: str, explanation: str, theme: Theme, subject: str, timeline: Timeline
    ) -> None:
        explanation += " Where steps share a bar, it is the slowest one's."
        super().__init__(title, explanation, theme, Axis("left", theme, format_time_tick), timeline)
        self._subject = subject
        self._drawn: object = None
        self._top = 1.0
        # The step that each bar shows, and where each bar ends.
        self._shown, self._ends = np.empty(0, np.int64), np.empty(0)
        self.bars = {stage: self.add_bars(_COLOURS[stage]) for stage in _STAGES[subject]}
        self.marks = pg.ScatterPlotItem(symbol="t", size=6, pen=None, brush=_COLOURS["stalled"])
        self.by_the_server = pg.ScatterPlotItem(size=4, pen=None, brush=_SERVER_COLOUR)
        for item in (self.marks, self.by_the_server):
            self.plot.addItem(item)

    def applies_to(self, frame: Frame | None) -> bool:
        return not frame or self._subject == "total" or frame.whole.info.observed.stage_times

    def step_at(self, x: float) -> int | None:
        bar = self._ends.searchsorted(x)
        return int(self._shown[bar]) if bar < len(self._shown) else None

    def draw(self, frame: Frame) -> str | None:
        session = frame.session
        if self._subject == "grammar" and not session.info.spec.grammar:
            return "This run had no grammar."
        # Selecting a token moves only the cursor.
        wanted = (session, frame.whole, self.timeline.axis, self.timeline.zoom, self.view.width())
        if wanted != self._drawn:
            self._drawn, self._top = wanted, self._draw_bars(frame)
        self.show_range(frame, 0, self._top * 1.05)
        return None

    def _draw_bars(self, frame: Frame) -> float:
        """Returns their height."""
        session = frame.session
        span = self.timeline.steps_between(frame.whole, *self.timeline.in_sight(frame.whole))
        first, last = span or (0, -1)
        group = max(1, math.ceil((last + 1 - first) / max(self.view.width() / 2, 1)))
        # Groups keep their steps while the view is panned, so that the bars do not shimmer.
        first, end = first // group * group, min(last + 1, len(session.steps))
        self._shown = first + tallest(_heights(frame.whole)[self._subject][first:end], group)
        steps, edges = session.steps[self._shown], self.timeline.edges(frame.whole)
        starts = np.arange(first, end, group)
        left, right = edges.left[starts], edges.right[np.minimum(starts + group, end) - 1]
        self._ends = right

        present = stage_names(session) or ["total"]
        if (steps["grammar_hidden_ms"] > 0).any():
            present.append("grammar_hidden")
        stages = [stage for stage in self.bars if stage in present]
        times = np.array([stage_times(steps, stage) for stage in stages])
        if self._subject == "total":
            times[:, steps["prefill"] == 1] = 0
        tops = times.cumsum(0)
        top = float(tops.max(initial=0)) or 1.0
        has_room_for_gaps = (last + 1 - first) * 6 < self.view.width()
        gap = (right - left) * 0.1 if has_room_for_gaps else 0
        for stage, bars in self.bars.items():
            row = stages.index(stage) if stage in stages else None
            # Painting bars that are thinner than a pixel would only take time.
            bars.setVisible(row is not None and bool(times[row].max(initial=0) > top / 1000))
            if row is not None and len(left):
                bars.setOpts(x0=left + gap, x1=right - gap, y0=tops[row] - times[row], y1=tops[row])
        largest = np.argsort(-times.max(1, initial=0), kind="stable")[:_LEGEND_LENGTH]
        legend = [(_COLOURS[stages[index]], _LABELS[stages[index]]) for index in sorted(largest)]
        told = server_times(frame.whole)[self._shown] if session.info.server else left * np.nan
        is_told = ~np.isnan(told)
        self.by_the_server.setData(x=(left + right)[is_told] / 2, y=told[is_told])
        self.set_legend(legend + [(_SERVER_COLOUR, "By the server's clock")] * bool(is_told.any()))
        if self._subject == "total":
            marked = np.any(list(marks(steps).values()), axis=0)
            self.marks.setData(x=(left + right)[marked] / 2, y=np.full(marked.sum(), top * 1.07))
            top *= 1.08
        return top


def step_plots(theme: Theme, timeline: Timeline) -> list[StepPlot]:
    plots = {
        "total": (
            "Step time",
            "Each decode step, stacked by stage. A prefill has no bar; a triangle marks a stall.",
        ),
        "sampling": (
            "Sampling latency",
            "From logits to a token id: penalty, temperature, top-k, top-p, min-p and the draw.",
        ),
        "grammar": (
            "Grammar overhead",
            "Computing the mask, applying it to the logits, and moving the grammar. "
            "Hidden is mask time that ran beside a GPU's forward pass, and slowed nothing.",
        ),
    }
    return [StepPlot(*texts, theme, subject, timeline) for subject, texts in plots.items()]
