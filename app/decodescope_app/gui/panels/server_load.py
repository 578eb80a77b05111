"""A server's queue and its use of the KV cache, along the run."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtGui import QPainter

from decodescope.formatting import format_duration
from decodescope.session.records import DTYPES
from decodescope_app.gui.panels.timeline_plot import TimelinePlot
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline, time_edges
from decodescope_app.gui.widgets.canvas import Ends
from decodescope_app.gui.widgets.plot import Axis, format_count
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme

_LINES = {
    "running": ("Running", STAGE_COLOURS["forward"]),
    "waiting": ("Waiting", STAGE_COLOURS["mask_apply"]),
    "kv_usage": ("KV cache in use", STAGE_COLOURS["sampling"]),
}
_TELLING = {"waiting": 0, "kv_usage": 0.5}


class ServerLoadPlot(TimelinePlot):
    def __init__(
        self, title: str, columns: tuple[str, ...], y: Axis, theme: Theme, timeline: Timeline
    ) -> None:
        explanation = "As the server counts them, so its other clients count too."
        super().__init__(title, explanation, theme, y, timeline)
        self._columns = columns
        # The readings up to the playhead, and where each is on the axis.
        self._readings, self._x = np.empty(0, DTYPES["server_metrics"]), np.empty(0)

    def applies_to(self, frame: Frame | None) -> bool:
        """Only if a request waited, or the KV cache was filling up."""
        name = self._columns[-1]
        # Inside a server, the lanes show each wait.
        if not frame or (name == "waiting" and frame.whole.info.is_inside_a_server):
            return False
        return bool((frame.whole.tables["server_metrics"][name] > _TELLING[name]).any())

    def draw(self, frame: Frame) -> str | None:
        if not len(frame.session.steps):
            return "No tokens so far."
        metrics, ends = frame.whole.tables["server_metrics"], time_edges(frame.whole).right
        top = max(
            1, *(float(np.nan_to_num(metrics[name]).max(initial=0)) for name in self._columns)
        )
        metrics = metrics[metrics["time_ms"] <= ends[len(frame.session.steps) - 1]]
        x = metrics["time_ms"]
        if self.timeline.axis == "tokens":
            x = np.interp(x, ends, self.timeline.edges(frame.whole).right, left=-0.5)
        self._readings, self._x = metrics, x
        self.canvas.update()
        self.set_legend([_LINES[name][::-1] for name in self._columns])
        self.show_range(frame, -0.04 * top, 1.08 * top)
        return None

    def paint(self, painter: QPainter, between: Ends) -> None:
        (across, left), (down, top) = self.canvas.x_scale(), self.canvas.y_scale()
        first, end = self._x.searchsorted(between)
        own = slice(max(first - 1, 0), end + 1)
        for name in self._columns:
            x, y = self._x[own] * across + left, self._readings[name][own] * down + top
            # A reading holds until the next.
            x, y = x.repeat(2)[1:], y.repeat(2)[:-1]
            # A wider pen takes ten times as long.
            painter.setPen(pg.mkPen(_LINES[name][1], width=2 if len(x) < 500 else 1))
            painter.drawPath(pg.arrayToQPath(x, y, connect="finite"))

    def read_out(self, _: Frame, x: float, __: float) -> list[str]:
        if not len(self._x):
            return []
        reading = self._readings[np.abs(self._x - x).argmin()]
        return [f"After {format_duration(reading['time_ms'])}"] + [
            f"{_LINES[name][0]}: {self.y_axis.format_value(reading[name])}"
            for name in self._columns
            if np.isfinite(reading[name])
        ]


def server_load_plots(theme: Theme, timeline: Timeline) -> list[ServerLoadPlot]:
    counts = Axis("left", theme, format_count, finest=1)
    shares = Axis("left", theme, lambda share: f"{share:.0%}")
    return [
        ServerLoadPlot("Requests in the server", ("running", "waiting"), counts, theme, timeline),
        ServerLoadPlot("KV cache", ("kv_usage",), shares, theme, timeline),
    ]
