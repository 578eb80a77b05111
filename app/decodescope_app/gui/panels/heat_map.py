"""The model's distribution along the run."""

import math

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QRectF
from PySide6.QtGui import QImage, QPainter, qRgb

from decodescope.formatting import format_percent, format_token
from decodescope.session.records import HISTOGRAM_BINS, HISTOGRAM_CENTRES, HISTOGRAM_FLOOR
from decodescope_app.gui.panels.timeline_plot import TimelinePlot
from decodescope_app.gui.state.playhead import Frame
from decodescope_app.gui.state.timeline import Timeline, token_edges
from decodescope_app.gui.widgets.canvas import Ends
from decodescope_app.gui.widgets.plot import Axis, format_power
from decodescope_app.gui.widgets.theme import STAGE_COLOURS, Theme

_PIXELS_A_COLUMN = 5
_LOWEST = -6
_CHOSEN_COLOUR = STAGE_COLOURS["mask_apply"]


class HeatMap(TimelinePlot):
    def __init__(self, theme: Theme, timeline: Timeline) -> None:
        super().__init__(
            "Distribution",
            "The model's distribution at each token. A cell is stronger the more probability lay "
            "with tokens of that probability. Zoomed out, a column shows one of the tokens that it "
            "covers.",
            theme,
            Axis("left", theme, format_power, finest=1),
            timeline,
        )
        colours = pg.ColorMap(None, [theme.surface, theme.accent]).getLookupTable(nPts=256)
        self._colours = [qRgb(*colour) for colour in colours.tolist()]
        # Each column's strength in each bin, and its token. Columns past the playhead have none.
        self.strengths = np.zeros((0, HISTOGRAM_BINS), np.uint8)
        self._tokens = np.empty(0, int)
        # Where each generated token is, and the power of ten of its probability.
        self.chosen: list[tuple[float, float]] = []

    def applies_to(self, frame: Frame | None) -> bool:
        info = frame.whole.info if frame else None
        return bool(info and info.observed.whole_distributions and info.spec.detail == "full")

    def draw(self, frame: Frame) -> str | None:
        session = frame.session
        if not len(session.probes):
            return "No tokens so far."
        low, high = self.timeline.in_sight(frame.whole)
        count = max(1, self.canvas.width() // _PIXELS_A_COLUMN)
        x = low + (np.arange(count) + 0.5) * (high - low) / count
        tokens = np.round(x).astype(int)
        if self.timeline.axis == "time":
            steps = self.timeline.edges(frame.whole).right.searchsorted(x)
            firsts = token_edges(frame.whole).left
            # A live axis reaches past the last step, where there is no token yet.
            tokens = np.append((firsts + 0.5).astype(int), len(frame.whole.tokens))[steps]
        shown = tokens < len(session.tokens)
        wanted, column_of = np.unique(tokens[shown], return_inverse=True)
        counts = np.zeros((len(wanted), HISTOGRAM_BINS))
        for row, token in enumerate(wanted.tolist()):
            counts[row] = session.distribution(token)["histogram"]
        mass = np.zeros((count, HISTOGRAM_BINS))
        mass[shown] = counts[column_of] * HISTOGRAM_CENTRES
        self.strengths = np.ceil(255 * mass.clip(0, 1) ** 0.4).astype(np.uint8)
        self._tokens = tokens[shown]
        middles = np.bincount(column_of, x[shown]) / np.bincount(column_of)
        powers = session.probes["logprob"][wanted] / math.log(10)
        self.chosen = list(zip(middles.tolist(), powers.clip(_LOWEST, None).tolist(), strict=True))
        self.set_legend([(self.theme.accent, "Probability mass"), (_CHOSEN_COLOUR, "Generated")])
        self.show_range(frame, _LOWEST - 0.1, 0.2)
        self.canvas.update()
        return None

    def paint(self, painter: QPainter, _: Ends) -> None:
        (across, left), (down, top) = self.canvas.x_scale(), self.canvas.y_scale()
        columns, pixels = len(self.strengths), self.strengths.T[::-1].tobytes()
        image = QImage(pixels, columns, HISTOGRAM_BINS, columns, QImage.Format.Format_Indexed8)
        image.setColorTable(self._colours)
        painter.drawImage(QRectF(0, top, self.canvas.width(), HISTOGRAM_FLOOR * down), image)
        for x, power in self.chosen:
            dot = QRectF(x * across + left - 1.5, power * down + top - 1.5, 3, 3)
            painter.fillRect(dot, _CHOSEN_COLOUR)

    def read_out(self, frame: Frame, x: float, _: float) -> list[str]:
        low, high = self.canvas.x_range
        if (column := int((x - low) / (high - low) * len(self.strengths))) >= len(self._tokens):
            return []
        session, token = frame.session, int(self._tokens[column])
        return [
            f"Token {token:,}: {format_token(session.piece(session.tokens['id'][token]))}",
            f"Probability: {format_percent(math.exp(session.probes['logprob'][token]))}",
        ]
