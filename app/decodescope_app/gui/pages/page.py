"""Lays a report's cards and plots out, one below another, and saves them as a picture."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeGuard

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QAbstractButton, QApplication, QHBoxLayout, QVBoxLayout, QWidget

from decodescope.formatting import excerpt, visible
from decodescope.presentation.blocks import Block, Grid, Passage
from decodescope.results.kind import Headline
from decodescope_app.gui.pages.text import TextCard
from decodescope_app.gui.widgets.basic import DropDown, label, save_png
from decodescope_app.gui.widgets.plot import PlotCard
from decodescope_app.gui.widgets.theme import LIGHT, palette, style_sheet

_WIDTH, _MARGIN, _GAP = 1100, 20, 8
_INSIDE = _WIDTH - 2 * _MARGIN
_HALF = (_INSIDE - _GAP) // 2
_SCALE = 1.5
# Qt paints no more than 32,767 pixels.
_MAX_TEXT_HEIGHT = 12_000


class Page(QWidget):
    def __init__(self, title: str, headline: Headline) -> None:
        super().__init__(autoFillBackground=True)
        self.setPalette(palette(LIGHT))
        self.setStyleSheet(style_sheet(LIGHT) + f"QLabel {{ color: {LIGHT.text}; }}")
        self.body = QVBoxLayout(self)
        self.body.setContentsMargins(_MARGIN, 16, _MARGIN, 16)
        self.body.setSpacing(_GAP)
        self.body.setSizeConstraint(QVBoxLayout.SizeConstraint.SetNoConstraint)
        self.body.addWidget(label(visible(excerpt(title, 200)), "headline", wrap=True))
        subtitle = f" · {headline.details[0]}" if title == headline.title else ""
        started = f"{headline.started:%Y-%m-%d %H:%M %Z}"
        self.body.addWidget(
            label(visible(f"decodescope report · {started}{subtitle}"), "muted", wrap=True)
        )
        self._text_height, self._is_full = 0, False

    def add_blocks(self, blocks: Iterable[Block]) -> None:
        waiting = list(blocks)
        while waiting and self._text_height < _MAX_TEXT_HEIGHT:
            block = waiting.pop(0)
            if is_heading(block):
                self.body.addWidget(label(visible(block.title), "figure", wrap=True))
                continue
            cards = [TextCard(block)]
            # Two narrow tables stand side by side.
            if isinstance(block, Grid) and waiting and isinstance(waiting[0], Grid):
                pair = [*cards, TextCard(waiting[0])]
                if all(card.natural_width <= _HALF for card in pair):
                    cards, waiting = pair, waiting[1:]
            self._add_cards(cards)
        if waiting and not self._is_full:
            self._is_full = True
            self._add_cards(
                [TextCard(Passage(["The page is full. The Markdown report has the rest."]))]
            )

    def _add_cards(self, cards: list[TextCard]) -> None:
        self.body.addLayout(row := QHBoxLayout())
        for card in cards:
            card.set_width(_INSIDE if len(cards) == 1 else _HALF)
            row.addWidget(card)
        self._text_height += max(card.minimumHeight() for card in cards)

    def add_plots(self, plots: Iterable[PlotCard[Any]], shown: object, height: int) -> None:
        """Side by side. One that has nothing to draw is left out."""
        row = QHBoxLayout()
        for plot in plots:
            if not plot.applies_to(shown):
                continue
            plot.show_frame(shown)
            if not plot.hint.text():
                _remove_controls(plot)
                plot.setFixedHeight(height)
                row.addWidget(plot, 1)
        if row.count():
            self.body.addLayout(row)

    def save(self, path: Path, overwrite: bool) -> None:
        """This uses the page up."""
        self.setAttribute(Qt.WidgetAttribute.WA_DontShowOnScreen)
        self.resize(_WIDTH, self.heightForWidth(_WIDTH))
        self.show()
        # The plots take their sizes, and so their number of bars, from queued events.
        QApplication.sendPostedEvents()
        image = QImage(QSize(self.size() * _SCALE), QImage.Format.Format_RGB32)
        image.setDevicePixelRatio(_SCALE)
        self.render(image)
        self.close()
        self.deleteLater()
        save_png(image, path, overwrite)


def is_heading(block: Block) -> TypeGuard[Passage]:
    return isinstance(block, Passage) and not block.lines


def _remove_controls(plot: PlotCard[Any]) -> None:
    """Nothing in a picture can be pressed. What a list had chosen goes into the title."""
    for choice in plot.findChildren(DropDown):
        plot.title.setText(f"{plot.title.text()}: {choice.text().removesuffix(' ▾')}")
    for button in plot.findChildren(QAbstractButton):
        button.hide()
