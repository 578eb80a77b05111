"""A server's queue and its use of the KV cache, along the run."""

import numpy as np
import pyqtgraph as pg

from decodescope_app.gui.panels.timeline_plot import TimelinePlot
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline, time_edges
from decodescope_app.gui.widgets.plot import Axis, format_count
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme

_LINES = {
    "running": ("Running", STAGE_COLOURS["forward"]),
    "waiting": ("Waiting", STAGE_COLOURS["mask_apply"]),
    "kv_usage": ("KV cache in use", STAGE_COLOURS["sampling"]),
}


class ServerLoadPlot(TimelinePlot):
    def __init__(
        self, title: str, columns: tuple[str, ...], y: Axis, theme: Theme, timeline: Timeline
    ) -> None:
        explanation = (
            "From the server's /metrics, twice a second. They count its other clients too."
        )
        super().__init__(title, explanation, theme, y, timeline)
        self.lines = {
            name: self.plot.plot(pen=pg.mkPen(_LINES[name][1], width=2), connect="finite")
            for name in columns
        }

    def applies_to(self, frame: Frame | None) -> bool:
        metrics = frame.whole.tables["server_metrics"] if frame else None
        return metrics is not None and any(np.isfinite(metrics[name]).any() for name in self.lines)

    def draw(self, frame: Frame) -> str | None:
        if not len(frame.session.steps):
            return "No tokens so far."
        metrics, ends = frame.whole.tables["server_metrics"], time_edges(frame.whole).right
        top = max(1, *(float(np.nan_to_num(metrics[name]).max(initial=0)) for name in self.lines))
        metrics = metrics[metrics["time_ms"] <= ends[len(frame.session.steps) - 1]]
        x = metrics["time_ms"]
        if self.timeline.axis == "tokens":
            x = np.interp(x, ends, self.timeline.edges(frame.whole).right, left=-0.5)
        for name, line in self.lines.items():
            line.setData(x.copy(), metrics[name].astype(float))
        self.set_legend([_LINES[name][::-1] for name in self.lines])
        self.show_range(frame, -0.04 * top, 1.08 * top)
        return None


def server_load_plots(theme: Theme, timeline: Timeline) -> list[ServerLoadPlot]:
    counts = Axis("left", theme, format_count, finest=1)
    shares = Axis("left", theme, lambda share: f"{share:.0%}")
    return [
        ServerLoadPlot("Requests in the server", ("running", "waiting"), counts, theme, timeline),
        ServerLoadPlot("KV cache", ("kv_usage",), shares, theme, timeline),
    ]
