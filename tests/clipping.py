"""Finds text that is cut off, and plots that are squeezed, in a window as it is shown."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QImage, QPainter
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QAbstractScrollArea,
    QApplication,
    QComboBox,
    QLabel,
    QLineEdit,
    QScrollArea,
    QStyle,
    QStyleOptionComboBox,
    QTabBar,
    QTableView,
    QTreeView,
    QWidget,
)

from decodescope_app.gui.widgets.labels import ElidedLabel
from decodescope_app.gui.widgets.plot import PlotCard

# A user's long text may be elided in a cell this wide, if its tooltip has the rest.
LONG_CELL = 150
LEAST_PLOT = 100, 50


def settle():
    """One layout's change asks for the next one's."""
    for _ in range(8):
        QApplication.processEvents()


def clipped(window):
    settle()
    return [
        f"{type(widget).__name__}: {problem}"
        for widget in window.findChildren(QWidget)
        if widget.isVisible() and widget.window() is window.window()
        for kind, check in _CHECKS
        if isinstance(widget, kind)
        for problem in check(widget)
    ]


def _overhang(widget):
    parent = widget.parentWidget()
    is_scrolled = isinstance(parent.parentWidget(), QAbstractScrollArea)
    if not is_scrolled and widget.width() and not parent.rect().contains(widget.geometry()):
        yield f"{widget.geometry()} overhangs its {type(parent).__name__}, {parent.size()}"


def _label(label):
    if not label.text() or (isinstance(label, ElidedLabel) and label.toolTip()):
        return
    # For wrapped text, this is its longest word.
    too_narrow = QLabel.minimumSizeHint(label).width() > label.width()
    needed = label.heightForWidth(label.width()) if label.wordWrap() else label.sizeHint().height()
    if too_narrow or needed > label.height():
        yield f"{label.text()[:80]!r} does not fit {label.size()}"


def _button(button):
    if button.text() and button.sizeHint().width() > button.width():
        yield f"{button.text()!r} does not fit"


def _combo_box(box):
    box.initStyleOption(option := QStyleOptionComboBox())
    field = box.style().subControlRect(
        QStyle.ComplexControl.CC_ComboBox, option, QStyle.SubControl.SC_ComboBoxEditField, box
    )
    if not box.isEditable() and _width(box, box.currentText()) > field.width() - 2:
        yield f"{box.currentText()!r} does not fit"


def _line_edit(field):
    """What the user typed scrolls, but a placeholder cannot."""
    if not field.text() and _width(field, field.placeholderText()) > field.width() - 8:
        yield f"{field.placeholderText()!r} does not fit"


def _tab_bar(bar):
    if bar.sizeHint().width() > bar.width():
        yield f"the tabs from {bar.tabText(0)!r} on do not fit"


def _scrolls_sideways(area):
    if hidden := area.horizontalScrollBar().maximum():
        inner = area.widget() if isinstance(area, QScrollArea) else area
        yield f"{hidden} px of a {type(inner).__name__} are off to the side"


def _table(table):
    header = table.header() if isinstance(table, QTreeView) else table.horizontalHeader()
    model = table.model()
    for column in range(header.count()):
        if header.isSectionHidden(column):
            continue
        width = header.sectionSize(column)
        if header.isVisible() and header.sectionSizeHint(column) > width:
            yield f"the heading {model.headerData(column, Qt.Orientation.Horizontal)!r} is elided"
        for row in range(min(model.rowCount(), 40)):
            cell = model.index(row, column)
            is_long_text = width >= LONG_CELL and cell.data(Qt.ItemDataRole.ToolTipRole)
            if QAbstractItemView.sizeHintForIndex(table, cell).width() > width and not is_long_text:
                yield f"the cell {cell.data()!r} is elided"


def _plot(card):
    if not card.plot.isVisible():
        return
    name, size = card.title.text(), (card.view.width(), card.view.height())
    if size[0] < LEAST_PLOT[0] or size[1] < LEAST_PLOT[1]:
        yield f"{name} is only {size}"
    image = QImage(1, 1, QImage.Format.Format_RGB32)
    for axis in (card.x_axis, card.y_axis):
        with QPainter(image) as painter:
            painter.setFont(axis.style["tickFont"])
            labels = axis.generateDrawSpecs(painter)[2]
        for box, _, text in labels:
            # A line of text has a margin above and below.
            inked = axis.mapRectToScene(box).adjusted(1, 2, -1, -2).toRect()
            if text and not card.plot.viewport().rect().contains(inked):
                yield f"{name}'s tick {text!r} is cut off"
        if axis is card.y_axis and len(labels) == 1 and labels[0][2] == "0" and not axis.finest:
            yield f"{name} has no scale"


def _width(widget, text):
    return widget.fontMetrics().horizontalAdvance(text)


_CHECKS = [
    (QWidget, _overhang),
    (QLabel, _label),
    (QAbstractButton, _button),
    (QComboBox, _combo_box),
    (QLineEdit, _line_edit),
    (QTabBar, _tab_bar),
    ((QScrollArea, QTreeView, QTableView), _scrolls_sideways),
    ((QTreeView, QTableView), _table),
    (PlotCard, _plot),
]
