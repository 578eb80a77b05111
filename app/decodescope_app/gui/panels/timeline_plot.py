"""What the plots along a run share: zooming, panning, selecting a range, and the cursor."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QCursor

from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.widgets.canvas import CanvasPlot
from decodescope_app.gui.widgets.plot import Axis, format_count, format_time_tick
from decodescope_app.gui.widgets.theme import Theme

_HOW = (
    "\nClick to select what is there, drag to select a range, scroll to zoom, and Shift+drag to "
    "pan. Double-click to show the whole run again."
)
# The same for all, so that a token is at the same place in each.
_Y_AXIS_WIDTH = 48


class TimelinePlot(CanvasPlot[Frame]):
    step_clicked = Signal(int)
    # A Span, or None for no range.
    span_selected = Signal(object)

    def __init__(
        self, title: str, explanation: str, theme: Theme, y: Axis, timeline: Timeline
    ) -> None:
        super().__init__(title, explanation + _HOW, theme, Axis("bottom", theme, self._format_x), y)
        self.timeline = timeline
        y.setWidth(_Y_AXIS_WIDTH)
        self.view.selected.connect(self._select)
        self.view.zoomed.connect(self._zoom)
        self.view.panned.connect(self._pan)
        self.view.clicked.connect(self._click)
        self.view.double_clicked.connect(self._show_everything)

    def place_legend(self) -> None:
        self.legend.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self.heading.addWidget(self.legend, 1)

    def fit_y_axis(self) -> None:
        """It keeps the width that it shares with the others."""

    def step_at(self, x: float) -> int | None:
        assert self.frame
        span = self.timeline.steps_between(self.frame.whole, x, x)
        return span and span[0]

    def pointer_x(self) -> float:
        point = self.plot.mapToScene(self.plot.mapFromGlobal(QCursor.pos()))
        return float(self.view.mapSceneToView(point).x())

    def cursor_x(self) -> float | None:
        (low, high), x = self.canvas.x_range, self.canvas.cursor_x
        return x if x is not None and low <= x <= high else None

    def show_range(self, frame: Frame, low: float, high: float) -> None:
        """Of the y axis. This also places the cursor and the selected range."""
        left, right = self.timeline.edges(frame.whole)
        in_time = self.timeline.axis == "time"
        self.x_axis.finest = 0 if in_time else 1
        self.set_axes(self.timeline.in_sight(frame.whole), (low, high))
        cursor: float | None = frame.selected
        if in_time and frame.selected is not None:
            step = frame.session.tokens["step"][frame.selected]
            cursor = float(left[step] + right[step]) / 2
        self.canvas.move_cursor(cursor)
        self.canvas.select(frame.span and (left[frame.span[0]], right[frame.span[1]]))

    def _format_x(self, x: float) -> str:
        if self.timeline.axis == "tokens":
            return "token 0" if x == 0 else format_count(x)
        # Zoomed in late in a run, neighbouring ticks differ only in their last digits.
        return format_time_tick(x) if x < 1000 else f"{x / 1000:.9g} s"

    def _zoom(self, factor: float, around: float) -> None:
        if self.frame:
            self.timeline.scale(self.frame.whole, factor, around)

    def _pan(self, share: float) -> None:
        if self.frame:
            self.timeline.shift(self.frame.whole, share)

    def _select(self, low: float, high: float) -> None:
        if self.frame:
            self.span_selected.emit(self.timeline.steps_between(self.frame.whole, low, high))

    def _click(self, x: float, _: float) -> None:
        if self.frame and (step := self.step_at(x)) is not None:
            self.step_clicked.emit(step)

    def _show_everything(self) -> None:
        self.timeline.zoom = None
        self.span_selected.emit(None)
