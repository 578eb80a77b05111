"""Stage times, one stacked bar a step."""

import math
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt, Signal

from decodescope.analysis.machine import marks
from decodescope.analysis.stages import STAGE_LABELS, stage_names, stage_times
from decodescope.records import GRAMMAR_STAGES
from decodescope_app.gui.playhead import Frame
from decodescope_app.gui.theme import HIDDEN_COLOUR, STAGE_COLOURS, Theme, tint
from decodescope_app.gui.views.plot import Axis, PlotCard, spell_count, spell_time, tallest

_HOW = (
    " Click to select a token, scroll to zoom, drag to pan, double-click to fit. "
    "Where steps share a bar, it is the slowest one's."
)
# Beside the title there is room for one word each.
_LABELS = STAGE_LABELS | {
    "grammar_mask": "Mask",
    "mask_apply": "Apply",
    "grammar_rollback": "Undo",
    "grammar_advance": "Advance",
    "grammar_hidden": "Hidden",
    "unaccounted": "Other",
}
_COLOURS = STAGE_COLOURS | {"grammar_hidden": HIDDEN_COLOUR}
_FEWEST_STEPS = 16


class StepPlot(PlotCard[Frame]):
    step_clicked = Signal(int)

    def __init__(self, title: str, explanation: str, theme: Theme, stages: tuple[str, ...]) -> None:
        x, y = Axis("bottom", theme, _spell_step, finest=1), Axis("left", theme, spell_time)
        super().__init__(title, explanation + _HOW, theme, x, y)
        self.linked = [self]
        self._stages = stages
        # The first and last step of a range that the user chose; None fits the session.
        self._zoom: tuple[float, float] | None = None
        self._shown = np.empty(0, np.int64)
        self._first, self._group = 0, 1
        self.bars = {stage: self.add_bars(_COLOURS[stage]) for stage in stages}
        self.marks = pg.ScatterPlotItem(symbol="t", size=6, pen=None, brush=_COLOURS["stalled"])
        self.plot.addItem(self.marks)
        self._cursor = pg.InfiniteLine(pen=pg.mkPen(tint(theme.text, 0.8)))
        self.plot.addItem(self._cursor)
        self.legend.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self.heading.addWidget(self.legend, 1)
        self.view.setMouseEnabled(True, False)
        self.view.sigRangeChangedManually.connect(self._follow_zoom)
        self.view.sigResized.connect(self.redraw)
        self.plot.scene().sigMouseClicked.connect(self._click)

    def fit(self) -> None:
        self._set_zoom(None)

    def draw(self, frame: Frame) -> str | None:
        session = frame.session
        present = stage_names(session)
        if (session.steps["grammar_hidden_ms"] > 0).any():
            present.append("grammar_hidden")
        stages = [stage for stage in self._stages if stage in present]
        if not stages:
            return "This run had no grammar."
        self.set_legend([(_COLOURS[it], _LABELS[it]) for it in stages])
        end = max(frame.length, _FEWEST_STEPS) - 0.5
        low, high = self._zoom or (-0.5, end)
        self.view.setLimits(xMin=-0.5, xMax=end, minXRange=4)
        self._group = math.ceil((high - low) / max(self.view.width() / 2, 1))
        self._first = max(0, math.floor(low)) // self._group * self._group

        steps = session.steps[self._first : math.ceil(high) + 1]
        times = np.array([stage_times(steps, stage) for stage in stages])
        if "forward" in stages:
            # The prefill is no decode step, and would flatten them all.
            times[:, steps["prefill"] == 1] = 0
        self._shown = tallest(times.sum(0), self._group)
        tops = times[:, self._shown].cumsum(0)
        bottoms = tops - times[:, self._shown]
        left = self._first + np.arange(len(self._shown)) * self._group - 0.5
        gap = 0.1 if (high - low) * 6 < self.view.width() else 0
        right = np.minimum(left + self._group, len(session.steps) - 0.5)
        for stage, bars in self.bars.items():
            bars.setVisible(stage in stages and len(left) > 0)
            if bars.isVisible():
                row = stages.index(stage)
                bars.setOpts(x0=left + gap, x1=right - gap, y0=bottoms[row], y1=tops[row])
        self._cursor.setVisible(frame.selected is not None)
        if frame.selected is not None:
            self._cursor.setValue(int(session.tokens["step"][frame.selected]))
        top = float(tops.max(initial=0)) or 1.0
        if "stalled" in stages:
            marked = np.any(list(marks(steps[self._shown]).values()), axis=0)
            self.marks.setData(x=(left + right)[marked] / 2, y=np.full(marked.sum(), top * 1.07))
            top *= 1.08
        self.view.setRange(xRange=(low, high), yRange=(0, top * 1.05), padding=0)
        return None

    def _follow_zoom(self) -> None:
        low, high = self.view.viewRange()[0]
        whole = self.frame and high - low >= max(self.frame.length, _FEWEST_STEPS) - 1e-6
        self._set_zoom(None if whole else (low, high))

    def _set_zoom(self, zoom: tuple[float, float] | None) -> None:
        for plot in self.linked:
            plot._zoom = zoom
            plot.redraw()

    def _click(self, event: Any) -> None:
        if event.double():
            self.fit()
            return
        step = round(self.view.mapSceneToView(event.scenePos()).x())
        if 0 <= (bar := (step - self._first) // self._group) < len(self._shown):
            self.step_clicked.emit(self._first + int(self._shown[bar]))


def step_plots(theme: Theme) -> list[StepPlot]:
    """The three plots, which zoom together."""
    plots = [
        StepPlot(
            "Step time",
            "Each decode step, stacked by stage. A prefill has no bar; a triangle marks a stall.",
            theme,
            tuple(STAGE_LABELS),
        ),
        StepPlot(
            "Sampling latency",
            "From logits to a token id: penalty, temperature, top-k, top-p, min-p and the draw.",
            theme,
            ("sampling",),
        ),
        StepPlot(
            "Grammar overhead",
            "Computing the mask, applying it to the logits, and advancing the grammar. "
            "Hidden is mask time that ran beside a GPU's forward pass, and slowed nothing.",
            theme,
            (*GRAMMAR_STAGES, "grammar_hidden"),
        ),
    ]
    for plot in plots:
        plot.linked = plots
    return plots


def _spell_step(index: float) -> str:
    return "step 0" if index == 0 else spell_count(index)
