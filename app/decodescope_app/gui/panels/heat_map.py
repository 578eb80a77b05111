"""The model's distribution along the run."""

import math

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QRectF

from decodescope.session.records import HISTOGRAM_BINS, HISTOGRAM_FLOOR
from decodescope_app.gui.panels.timeline_plot import TimelinePlot
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline, token_edges
from decodescope_app.gui.widgets.plot import Axis, format_power
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme

_PIXELS_A_COLUMN = 5
_LOWEST = -6
_BIN_PROBABILITIES = 10 ** (
    (1 - (np.arange(HISTOGRAM_BINS) + 0.5) / HISTOGRAM_BINS) * HISTOGRAM_FLOOR
)
_CHOSEN_COLOUR = STAGE_COLOURS["mask_apply"]


class HeatMap(TimelinePlot):
    def __init__(self, theme: Theme, timeline: Timeline) -> None:
        super().__init__(
            "Distribution",
            "How much of the model's probability lay with tokens that were each so likely. "
            "Zoomed out, a column is one token from among those that it covers.",
            theme,
            Axis("left", theme, format_power, finest=1),
            timeline,
        )
        self.image = pg.ImageItem(
            lut=pg.ColorMap(None, [theme.surface, theme.accent]).getLookupTable(nPts=256)
        )
        self.chosen = pg.ScatterPlotItem(size=3, pen=None, brush=_CHOSEN_COLOUR)
        for item in (self.image, self.chosen):
            self.plot.addItem(item)

    def applies_to(self, frame: Frame | None) -> bool:
        return not frame or frame.whole.info.observed.whole_distributions

    def draw(self, frame: Frame) -> str | None:
        session = frame.session
        if not len(session.probes):
            return "This run recorded timing only." if len(session.tokens) else "No tokens so far."
        low, high = self.timeline.in_sight(frame.whole)
        count = max(1, int(self.view.width() / _PIXELS_A_COLUMN))
        x = low + (np.arange(count) + 0.5) * (high - low) / count
        tokens = np.round(x).astype(int)
        if self.timeline.axis == "time":
            steps = self.timeline.edges(frame.whole).right.searchsorted(x)
            firsts = token_edges(frame.whole).left
            tokens = (firsts[steps.clip(max=len(firsts) - 1)] + 0.5).astype(int)
        shown = tokens < len(session.tokens)
        wanted, column_of = np.unique(tokens[shown], return_inverse=True)
        counts = np.zeros((len(wanted), HISTOGRAM_BINS))
        for row, token in enumerate(wanted.tolist()):
            counts[row] = session.distribution(token)["histogram"]
        mass = np.zeros((count, HISTOGRAM_BINS))
        mass[shown] = counts[column_of] * _BIN_PROBABILITIES
        self.image.setImage(np.ceil(255 * mass.clip(0, 1) ** 0.4).astype(np.uint8), levels=(0, 255))
        self.image.setRect(QRectF(low, HISTOGRAM_FLOOR, high - low, -HISTOGRAM_FLOOR))
        middles = np.bincount(column_of, x[shown]) / np.bincount(column_of)
        powers = session.probes["logprob"][wanted] / math.log(10)
        self.chosen.setData(x=middles, y=powers.clip(_LOWEST, None))
        self.set_legend([(self.theme.accent, "Probability held"), (_CHOSEN_COLOUR, "Chosen")])
        self.show_range(frame, _LOWEST - 0.1, 0.2)
        return None
