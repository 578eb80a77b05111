"""What the plots share: a card, axes whose ticks carry their unit, a legend and an empty state."""

import html
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pyqtgraph as pg
from numpy.typing import NDArray
from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QStackedLayout

from decodescope.formatting import visible
from decodescope_app.gui.widgets.basic import Card, DropDown, label, shrinkable
from decodescope_app.gui.widgets.theme import Theme, small_font, tint

D = TypeVar("D")
TickFormat = Callable[[float], str]
NO_STAGE_TIMES = "This back end does not time the stages of a step."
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
        self._gap = 20 if side == "left" else gap

    def tickSpacing(self, low: float, high: float, pixels: float) -> list[tuple[float, float]]:
        least = max(abs(high - low) * self._gap / max(pixels, 1), self.finest, 1e-9)
        power = 10.0 ** math.floor(math.log10(least))
        return [(next(power * step for step in (1, 2, 5, 10) if power * step >= least), 0)]

    def boundingRect(self) -> Any:
        # pyqtgraph drops a label that overhangs its axis, as the one at zero does.
        return super().boundingRect().adjusted(-24, -6, 12, 6)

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
        self.plot.setMinimumHeight(44)
        # The grid goes behind the bars.
        y.setZValue(-1000)
        self.plot.hideButtons()
        self.plot.plotItem.setContentsMargins(0, 3, 12, 0)
        self.view = self.plot.getViewBox()
        self.view.disableAutoRange()
        y.setGrid(150)
        y.setWidth(50)
        x.setHeight(17)
        self.legend = shrinkable(label(look="muted"))
        self.legend.setTextFormat(Qt.TextFormat.RichText)
        self.hint = label(look="muted", wrap=True)
        self.hint.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._pages = QStackedLayout()
        self._pages.addWidget(self.hint)
        self._pages.addWidget(self.plot)
        self.body.addLayout(self._pages, 1)

    def applies_to(self, frame: D | None, /) -> bool:
        """If it does not, it gives its room to the others."""
        return True

    def show_frame(self, frame: D | None) -> None:
        self.frame = frame
        self.redraw()

    def redraw(self) -> None:
        hint = self.draw(self.frame) if self.frame else self.empty_hint
        self.hint.setText(hint or "")
        self._pages.setCurrentWidget(self.hint if hint else self.plot)
        if hint:
            self.legend.clear()
        # Left for the paint itself, this would ask for a second one.
        self.plot.scene().prepareForPaint()

    def draw(self, frame: D, /) -> str | None:
        """Fill the plot, or return what to say in its place."""
        raise NotImplementedError

    def add_subjects(self, subjects: dict[str, str]) -> DropDown:
        """A list in the heading, of what the plot can show."""
        choice = DropDown(subjects)
        choice.changed.connect(self.redraw)
        self.end_heading_with(choice)
        return choice

    def allow_selecting(self) -> None:
        self._selection = pg.LinearRegionItem(
            brush=tint(self.theme.accent, 0.18), pen=pg.mkPen(self.theme.accent), movable=False
        )
        self._selection.setZValue(5)
        self.plot.addItem(self._selection)
        self.show_selection(None)
        self.view.selecting.connect(lambda *ends: self.show_selection(ends))

    def show_selection(self, ends: tuple[float, ...] | None) -> None:
        self._selection.setVisible(bool(ends))
        if ends:
            self._selection.setRegion(ends)

    def add_bars(self, colour: Any) -> pg.BarGraphItem:
        bars = pg.BarGraphItem(x0=[], x1=[], y0=[], y1=[], brush=colour, pen=pg.mkPen(None))
        self.plot.addItem(bars)
        return bars

    def set_legend(self, entries: Sequence[tuple[str | None, str]]) -> None:
        """Each entry is a colour, if it has one, and its text."""
        parts = (
            (f'<span style="color: {colour}">■</span>&nbsp;' if colour else "")
            + html.escape(visible(text))
            for colour, text in entries
        )
        self.legend.setText("&nbsp; ".join(parts))
