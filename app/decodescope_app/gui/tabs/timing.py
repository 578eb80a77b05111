"""Where the time of each step went: plots along the run, and histograms beside them."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QHBoxLayout, QSplitter, QWidget

from decodescope_app.gui.panels.heat_map import HeatMap
from decodescope_app.gui.panels.histograms import (
    HistogramPlot,
    LatencyHistogram,
    ProbabilityHistogram,
)
from decodescope_app.gui.panels.lanes import Lanes
from decodescope_app.gui.panels.server_load import server_load_plots
from decodescope_app.gui.panels.step_plots import step_plots
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline
from decodescope_app.gui.widgets.basic import split, with_tooltip
from decodescope_app.gui.widgets.plot import show_those_that_apply
from decodescope_app.gui.widgets.theme import Theme

_ACROSS, _DOWN = Qt.Orientation.Horizontal, Qt.Orientation.Vertical


class Histograms(QSplitter):
    def __init__(self, *plots: HistogramPlot) -> None:
        super().__init__(_DOWN, handleWidth=5)
        self._plots = plots
        for plot in plots:
            self.addWidget(plot)

    def show_frame(self, frame: Frame | None) -> None:
        show_those_that_apply(self._plots, frame, self)


class TimingTab(QWidget):
    def __init__(self, theme: Theme, timeline: Timeline) -> None:
        super().__init__()
        self.lanes = Lanes(theme, timeline)
        self.plots = step_plots(theme, timeline)
        self.server_plots = server_load_plots(theme, timeline)
        self.heat_map = HeatMap(theme, timeline)
        self.along_the_run = (self.lanes, *self.plots, *self.server_plots, self.heat_map)
        self.latency = LatencyHistogram(theme)
        self.probability = ProbabilityHistogram(theme)
        # It stands in the row of tabs.
        self.shows_heat = with_tooltip(
            QCheckBox("Heat map"), "Also plot the model's distribution at each token."
        )
        heights: dict[QWidget, int] = dict(zip(self.plots, (1200, 1000, 1000), strict=True))
        heights |= dict.fromkeys(self.server_plots, 1000)
        self._stacked = split(_DOWN, {self.lanes: 2600, **heights, self.heat_map: 1400})
        self.histograms = Histograms(self.latency, self.probability)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(split(_ACROSS, {self._stacked: 7800, self.histograms: 2200}))

    def show_frame(self, frame: Frame | None) -> None:
        """In the plots along the run. The histograms are drawn at a pace of their own."""
        shown = [plot for plot in self.along_the_run if plot.applies_to(frame)]
        # There is no room for both the heat map and the lanes.
        has_heat = self.heat_map in shown and self.shows_heat.isChecked()
        shown = [plot for plot in shown if plot is not (self.lanes if has_heat else self.heat_map)]
        for plot in self.along_the_run:
            plot.setVisible(plot in shown)
            if plot in shown:
                # They share one axis, which only the lowest labels.
                is_maximised = plot.parent() is not self._stacked
                plot.show_x_axis(plot is shown[-1] or is_maximised)
                plot.show_frame(frame)
            else:
                plot.frame = None

    def show_new_steps(self, frame: Frame) -> None:
        old_range = self.plots[0].canvas.x_range
        for plot in self.plots:
            if plot.frame:
                plot.show_frame(frame)
        if self.plots[0].canvas.x_range != old_range:
            # The heat map and a server's plots must keep in line with the steps.
            self.show_frame(frame)

    def zoom_centre(self) -> float | None:
        """Where the pointer is, if it is over a plot, or else the selected token."""
        plots = [plot for plot in self.along_the_run if plot.isVisible()]
        return next(
            (plot.pointer_x() for plot in plots if plot.plot.underMouse()), self.plots[0].cursor_x()
        )
