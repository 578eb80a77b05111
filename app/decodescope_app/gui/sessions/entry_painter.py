"""Draws an entry of the list of sessions."""

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QSize, Qt
from PySide6.QtGui import QFont, QFontMetrics, QPainter
from PySide6.QtWidgets import QStyle, QStyledItemDelegate, QStyleOptionViewItem

from decodescope_app.gui.widgets.theme import small_font, tint

_MARGIN = 5
_LINE = 15


class EntryPainter(QStyledItemDelegate):
    """The first line of an item's text is its title. The others are smaller."""

    def sizeHint(
        self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> QSize:
        return QSize(0, _LINE * len(index.data().split("\n")) + 2 * _MARGIN)

    def paint(
        self,
        painter: QPainter,
        option: QStyleOptionViewItem,
        index: QModelIndex | QPersistentModelIndex,
    ) -> None:
        palette, box = option.palette, option.rect
        painter.save()
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(box, tint(palette.accent().color().name(), 0.16))
            painter.fillRect(box.x(), box.y(), 3, box.height(), palette.accent())
        painter.setPen(tint(palette.placeholderText().color().name(), 0.25))
        painter.drawLine(box.bottomLeft(), box.bottomRight())
        title_font = QFont(option.font)
        title_font.setWeight(QFont.Weight.DemiBold)
        line_box = box.adjusted(2 * _MARGIN, _MARGIN, -_MARGIN, 0)
        line_box.setHeight(_LINE)
        for number, line in enumerate(index.data().split("\n")):
            font = small_font() if number else title_font
            painter.setFont(font)
            painter.setPen((palette.placeholderText() if number else palette.text()).color())
            text = QFontMetrics(font).elidedText(
                line, Qt.TextElideMode.ElideRight, line_box.width()
            )
            painter.drawText(line_box, Qt.AlignmentFlag.AlignVCenter, text)
            line_box.translate(0, _LINE)
        painter.restore()
