"""Plots that are cheap enough to draw while a run is being measured.

pyqtgraph repaints every item of a plot, axes included, for any change. A canvas lies over its view
and paints only the strip that has changed, so pyqtgraph has work only when an axis changes.
"""

from collections.abc import Callable

from PySide6.QtCore import QRect, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from decodescope_app.gui.widgets.plot import Axis, D, PlotCard
from decodescope_app.gui.widgets.theme import Theme, tint

Ends = tuple[float, float]
# For a line's width, and for a mark that is wider than its bar.
MARGIN_PIXELS = 4


class Canvas(QWidget):
    def __init__(
        self, parent: QWidget, theme: Theme, paint: Callable[[QPainter, Ends], None]
    ) -> None:
        """`paint` draws what lies between two values of x."""
        super().__init__(parent)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.x_range: Ends = (0, 1)
        self.y_range: Ends = (0, 1)
        self.cursor_x: float | None = None
        self._selection: Ends | None = None
        self._grid: list[float] = []
        self._paint = paint
        self._background, self._grid_colour = QColor(theme.surface), tint(theme.border, 0.6)
        self._cursor_colour = tint(theme.text, 0.8)
        self._selection_colours = tint(theme.accent, 0.18), QColor(theme.accent)

    def x_scale(self) -> tuple[float, float]:
        """An x is at pixel `x * factor + offset`."""
        low, high = self.x_range
        factor = self.width() / (high - low)
        return factor, -low * factor

    def y_scale(self) -> tuple[float, float]:
        low, high = self.y_range
        factor = -self.height() / (high - low)
        return factor, -high * factor

    def set_axes(self, x_range: Ends, y_range: Ends, grid: list[float]) -> None:
        self.x_range, self.y_range, self._grid = x_range, y_range, grid
        self.update()

    def move_cursor(self, x: float | None) -> None:
        if x != self.cursor_x:
            for position in (self.cursor_x, x):
                if position is not None:
                    self.update_between(position, position)
            self.cursor_x = x

    def select(self, ends: Ends | None) -> None:
        if ends != self._selection:
            self._selection = ends
            self.update()

    def update_between(self, low: float, high: float) -> None:
        left, right = self._pixel_of(low) - MARGIN_PIXELS, self._pixel_of(high) + MARGIN_PIXELS
        self.update(QRect(left, 0, right - left + 1, self.height()))

    def paintEvent(self, event: QPaintEvent) -> None:
        strip, height = event.rect(), self.height()
        (across, left), (down, top) = self.x_scale(), self.y_scale()
        with QPainter(self) as painter:
            painter.fillRect(strip, self._background)
            for y in self._grid:
                painter.fillRect(0, round(y * down + top), self.width(), 1, self._grid_colour)
            first, last = strip.left() - MARGIN_PIXELS, strip.right() + MARGIN_PIXELS
            self._paint(painter, ((first - left) / across, (last - left) / across))
            if self._selection:
                start, end = map(self._pixel_of, self._selection)
                painter.setBrush(self._selection_colours[0])
                painter.setPen(self._selection_colours[1])
                painter.drawRect(QRectF(start, -2, end - start, height + 4))
            if self.cursor_x is not None:
                painter.fillRect(self._pixel_of(self.cursor_x), 0, 1, height, self._cursor_colour)

    def _pixel_of(self, x: float) -> int:
        """Held near the canvas, since a far zoom would overflow Qt's integers."""
        factor, offset = self.x_scale()
        return int(min(max(x * factor + offset, -10), self.width() + 10))


class CanvasPlot(PlotCard[D]):
    def __init__(self, title: str, explanation: str, theme: Theme, x: Axis, y: Axis) -> None:
        super().__init__(title, explanation, theme, x, y)
        self.canvas = Canvas(self.plot.viewport(), theme, self.paint)
        self._axes: object = None
        y.setGrid(False)
        self.view.sigResized.connect(self._cover_the_view)
        self.view.selecting.connect(lambda low, high: self.canvas.select((low, high)))

    def paint(self, painter: QPainter, between: Ends, /) -> None:
        """What lies between two values of x, in the canvas's pixels."""
        raise NotImplementedError

    def set_axes(self, x_range: Ends, y_range: Ends) -> None:
        if (axes := (x_range, y_range, self.canvas.size())) != self._axes:
            self._axes = axes
            self.view.setRange(xRange=x_range, yRange=y_range, padding=0)
            self.canvas.set_axes(x_range, y_range, self.y_axis.tick_positions())
            super().prepare_to_paint()

    def prepare_to_paint(self) -> None:
        """Only new axes need that."""

    def _cover_the_view(self) -> None:
        self.canvas.setGeometry(self.view.mapRectToScene(self.view.rect()).toRect())
        self.redraw()
