"""What the plots share: a card, axes whose ticks carry their unit, a legend and an empty state."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pyqtgraph as pg
from numpy.typing import ArrayLike, NDArray
from PySide6.QtCore import QPoint, QRectF, Qt, Signal
from PySide6.QtGui import QFontMetrics
from PySide6.QtWidgets import QStackedLayout, QWidget

from decodescope_app.gui.widgets.basic import Card, DropDown
from decodescope_app.gui.widgets.labels import Legend, Paragraph
from decodescope_app.gui.widgets.readout import Readout
from decodescope_app.gui.widgets.theme import Theme, small_font

D = TypeVar("D")
TickFormat = Callable[[float], str]
# Fewer values are read better from a table.
FEWEST_TO_PLOT = 8
# Of the area in which a plot draws.
_LEAST_HEIGHT = 52
_X_AXIS_HEIGHT, _TOP_MARGIN = 17, 6
_REACH_PIXELS = 14
_FEWEST_TICKS, _MOST_TICKS = 2.6, 16
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def format_time_tick(milliseconds: float) -> str:
    """For a tick, which is a round number and needs no trailing zeros."""
    if milliseconds == 0:
        return "0"
    scale, unit = (1e-3, "s") if milliseconds >= 1000 else (1, "ms")
    if milliseconds < 1:
        scale, unit = 1e3, "µs"
    return f"{milliseconds * scale:.4g} {unit}"


def format_power(power: float) -> str:
    return f"{10**power:g}" if power > -3 else f"10{str(round(power)).translate(_SUPERSCRIPTS)}"


def format_count(count: float) -> str:
    return f"{count:,.0f}"


def tallest(heights: NDArray[np.float64], group: int) -> NDArray[np.int64]:
    """The index of the highest value in each group, so that a spike never vanishes."""
    whole = len(heights) // group * group
    peaks = heights[:whole].reshape(-1, group).argmax(1) + np.arange(0, whole, group)
    return np.append(peaks, whole + heights[whole:].argmax()) if whole < len(heights) else peaks


class Axis(pg.AxisItem):  # type: ignore[misc]
    """Ticks at 1, 2 or 5 times a power of ten, and no finer than `finest`."""

    def __init__(
        self, side: str, theme: Theme, format_value: TickFormat, finest: float = 0, gap: int = 56
    ) -> None:
        super().__init__(side, pen=theme.border, textPen=theme.muted, tickPen=theme.border)
        self.setStyle(tickFont=small_font(), tickLength=0, hideOverlappingLabels=False)
        self.format_value = format_value
        self.finest = finest
        self._own_labels: list[str] = []
        self._gap = 18 if side == "left" else gap

    def tickSpacing(self, low: float, high: float, pixels: float) -> list[tuple[float, float]]:
        # With fewer, a low track might show only its zero.
        ticks = min(max(pixels / self._gap, _FEWEST_TICKS), _MOST_TICKS)
        least = max(abs(high - low) / ticks, self.finest, 1e-9)
        power = 10.0 ** math.floor(math.log10(least))
        return [(next(power * step for step in (1, 2, 5, 10) if power * step >= least), 0)]

    def boundingRect(self) -> Any:
        # pyqtgraph drops a label that overhangs its axis, as the one at zero does.
        return super().boundingRect().adjusted(-48, -8, 48, 8)

    def generateDrawSpecs(self, painter: Any) -> Any:
        """A label at either end moves into the widget, and one that would touch another goes."""
        if not (specs := super().generateDrawSpecs(painter)):
            return None
        line, ticks, labels = specs
        room = self.mapRectFromScene(QRectF(self.getViewWidget().viewport().rect()))
        placed: list[tuple[QRectF, Any, str]] = []
        for box, alignment, text in labels:
            if self.orientation == "bottom":
                box.moveLeft(min(max(box.left(), room.left()), room.right() - box.width()))
            spaced = box.adjusted(-2, 2, 2, -2)
            if not any(spaced.intersects(other) for other, _, _ in placed):
                placed.append((box, alignment, text))
        return line, ticks, placed

    def setTicks(self, ticks: Any) -> None:
        self._own_labels = [text for _, text in ticks[0]]
        super().setTicks(ticks)

    def tick_positions(self) -> list[float]:
        """Only a left axis has these."""
        # The view has its new height before the axis does.
        levels = self.tickValues(*self.range, self.linkedView().height())
        return [tick for _, ticks in levels for tick in ticks]

    def fit_width(self) -> None:
        """Fits a left axis to its longest label."""
        labels = self._own_labels or self.tickStrings(self.tick_positions())
        width = 9 + max(map(QFontMetrics(small_font()).horizontalAdvance, labels), default=0)
        if width != self.fixedWidth:
            self.setWidth(width)

    def tickStrings(self, values: list[float], *_: Any) -> list[str]:
        return [self.format_value(value) for value in values]


class MouseView(pg.ViewBox):  # type: ignore[misc]
    """Only tells what the mouse did, in the plot's own units. Its card sets the range."""

    clicked = Signal(float, float)
    double_clicked = Signal()
    selecting = Signal(float, float)
    selected = Signal(float, float)
    # A factor, and the x that stays where it is.
    zoomed = Signal(float, float)
    # A share of the width.
    panned = Signal(float)

    def mouseClickEvent(self, event: Any) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            event.accept()
            point = self.mapToView(event.pos())
            if event.double():
                self.double_clicked.emit()
            else:
                self.clicked.emit(point.x(), point.y())

    def mouseDragEvent(self, event: Any, axis: int | None = None) -> None:
        event.accept()
        if (
            event.button() != Qt.MouseButton.LeftButton
            or event.modifiers() & Qt.KeyboardModifier.ShiftModifier
        ):
            self.panned.emit((event.lastPos().x() - event.pos().x()) / self.width())
            return
        ends = sorted(self.mapToView(end).x() for end in (event.buttonDownPos(), event.pos()))
        (self.selected if event.isFinish() else self.selecting).emit(*ends)

    def wheelEvent(self, event: Any, axis: int | None = None) -> None:
        event.accept()
        if event.orientation() == Qt.Orientation.Horizontal:
            self.panned.emit(-event.delta() / 1200)
        else:
            self.zoomed.emit(
                0.8 ** (event.delta() / 120), self.mapSceneToView(event.scenePos()).x()
            )


class PlotCard(Card, Generic[D]):
    empty_hint = "Press Run, or open a session."

    def __init__(self, title: str, explanation: str, theme: Theme, x: Axis, y: Axis) -> None:
        super().__init__(title, explanation)
        self.theme = theme
        self.frame: D | None = None
        self.x_axis, self.y_axis = x, y
        self.plot = pg.PlotWidget(
            background=theme.surface,
            viewBox=MouseView(enableMenu=False),
            axisItems={"bottom": x, "left": y},
            enableMenu=False,
        )
        # The grid goes behind the bars.
        y.setZValue(-1000)
        self.plot.hideButtons()
        self.plot.plotItem.setContentsMargins(0, _TOP_MARGIN, 6, 0)
        self.view = self.plot.getViewBox()
        self.view.disableAutoRange()
        y.setGrid(150)
        self.show_x_axis(True)
        self.legend = Legend()
        self.hint = Paragraph(look="muted")
        self.hint.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._shown_hint: str | None = None
        self._pages = QStackedLayout()
        self._pages.addWidget(self.hint)
        self._pages.addWidget(self.plot)
        self.place_legend()
        self.body.addLayout(self._pages, 1)
        Readout(self.plot.viewport(), self._read_out_at)
        # A new width would be lost on the layout that is under way.
        self.view.sigResized.connect(self.fit_y_axis, Qt.ConnectionType.QueuedConnection)

    def place_legend(self) -> None:
        self.body.addWidget(self.legend)

    def fit_y_axis(self) -> None:
        self.y_axis.fit_width()

    def show_x_axis(self, is_labelled: bool) -> None:
        # Without labels, there is still room for half of the other axis's lowest.
        height = _X_AXIS_HEIGHT if is_labelled else _TOP_MARGIN
        if height != self.x_axis.fixedHeight:
            self.x_axis.setStyle(showValues=is_labelled)
            self.x_axis.setHeight(height)
            self.plot.setMinimumSize(130, _LEAST_HEIGHT + _TOP_MARGIN + height + 1)

    def applies_to(self, frame: D | None, /) -> bool:
        """If it does not, it gives its room to the others."""
        return True

    def show_frame(self, frame: D | None) -> None:
        self.frame = frame
        self.redraw()

    def redraw(self) -> None:
        hint = self.draw(self.frame) if self.frame else self.empty_hint
        if (hint := hint or "") != self._shown_hint:
            self._shown_hint = hint
            self.hint.setText(hint)
            self._pages.setCurrentWidget(self.hint if hint else self.plot)
        if hint:
            self.set_legend([])
        self.prepare_to_paint()

    def prepare_to_paint(self) -> None:
        self.fit_y_axis()
        # Left for the paint itself, this would ask for a second one.
        self.plot.scene().prepareForPaint()

    def draw(self, frame: D, /) -> str | None:
        """Fill the plot, or return what to say in its place."""
        raise NotImplementedError

    def read_out(self, frame: D, x: float, y: float, /) -> list[str]:
        """A heading and some lines about what is drawn at this point, if anything is."""
        raise NotImplementedError

    def _read_out_at(self, pixel: QPoint) -> list[str]:
        point = self.view.mapSceneToView(self.plot.mapToScene(pixel))
        if not self.frame or not self.view.viewRect().contains(point):
            return []
        return self.read_out(self.frame, point.x(), point.y())

    def point_near(self, xs: ArrayLike, ys: ArrayLike, x: float, y: float) -> int | None:
        """The index of the nearest of these points, if it is within a few pixels."""
        across, down = self.view.viewPixelSize()
        pixels = np.hypot(np.subtract(xs, x) / across, np.subtract(ys, y) / down)
        return int(pixels.argmin()) if pixels.min(initial=np.inf) <= _REACH_PIXELS else None

    def add_subjects(self, subjects: dict[str, str]) -> DropDown:
        """A list in the heading, of what the plot can show."""
        choice = DropDown(subjects)
        choice.changed.connect(self.redraw)
        self.end_heading_with(choice)
        return choice

    def add_bars(self, colour: Any) -> pg.BarGraphItem:
        bars = pg.BarGraphItem(x0=[], x1=[], y0=[], y1=[], brush=colour, pen=pg.mkPen(None))
        self.plot.addItem(bars)
        return bars

    def set_legend(self, entries: Sequence[tuple[str | None, str]]) -> None:
        self.legend.show_entries(entries)


def show_those_that_apply(plots: Sequence[PlotCard[D]], frame: D | None, holder: QWidget) -> None:
    """If none does, their holder gives up its room too."""
    applies = [plot.applies_to(frame) for plot in plots]
    holder.setVisible(any(applies))
    for plot, is_shown in zip(plots, applies, strict=True):
        plot.setVisible(is_shown)
        plot.show_frame(frame if is_shown else None)
