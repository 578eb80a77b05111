"""Gives one panel all of the room, and puts it back."""

from functools import partial

import qtawesome
from PySide6.QtCore import QObject, QSize, Signal
from PySide6.QtGui import QCursor
from PySide6.QtWidgets import QSplitter, QStackedWidget, QWidget

from decodescope_app.gui.widgets.basic import Card, with_tooltip
from decodescope_app.gui.widgets.theme import Theme


class Maximiser(QObject):
    """The panel becomes a page of its own, and a placeholder keeps its place."""

    changed = Signal()

    def __init__(self, pages: QStackedWidget, theme: Theme) -> None:
        super().__init__(pages)
        self.card: Card | None = None
        self._pages = pages
        self._placeholder = QWidget()
        self._cards = pages.findChildren(Card)
        self._icons = {
            False: qtawesome.icon("mdi6.arrow-expand", color=theme.muted),
            True: qtawesome.icon("mdi6.arrow-collapse", color=theme.accent),
        }
        for card in self._cards:
            card.maximise.clicked.connect(partial(self.toggle, card))
            card.maximise.setIconSize(QSize(13, 13))
            card.maximise.show()
            self._label_button(card)

    def toggle(self, card: Card | None) -> None:
        if self.card:
            self.restore()
        elif card:
            self.card = card
            _replace(card, self._placeholder)
            self._pages.addWidget(card)
            self._label_button(card)
        self.changed.emit()

    def toggle_under_pointer(self) -> None:
        pointer = QCursor.pos()
        pointed_at = (
            card
            for card in self._cards
            if card.isVisible() and card.rect().contains(card.mapFromGlobal(pointer))
        )
        self.toggle(next(pointed_at, None))

    def restore(self) -> None:
        if card := self.card:
            self.card = None
            self._pages.removeWidget(card)
            _replace(self._placeholder, card)
            self._label_button(card)

    def _label_button(self, card: Card) -> None:
        is_maximised = card is self.card
        card.maximise.setIcon(self._icons[is_maximised])
        action = "Bring the other panels back" if is_maximised else "Maximise this panel"
        with_tooltip(card.maximise, f"{action} (M)").setAccessibleName(action)


def _replace(old: QWidget, new: QWidget) -> None:
    parent = old.parentWidget()
    if isinstance(parent, QSplitter):
        parent.replaceWidget(parent.indexOf(old), new)
    else:
        layout = parent.layout() if parent else None
        assert layout
        layout.replaceWidget(old, new)
        old.setParent(None)
    new.show()
