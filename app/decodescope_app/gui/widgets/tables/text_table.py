"""A plain table of text."""

from collections.abc import Iterable
from typing import Any

from PySide6.QtCore import QSize, Qt
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem, QWidget

from decodescope_app.gui.widgets.basic import tooltip

RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
# A longer text than this may end in an ellipsis, and is whole in its tooltip.
LONG_TEXT_PIXELS = 160
# A table that needs more than this scrolls, and does not push other panels out.
_WIDEST = 820
_SORT_KEY = Qt.ItemDataRole.UserRole


class Header(QHeaderView):
    """Its arrow stands in the text. Qt's own takes room in every column, and lies over the text."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(Qt.Orientation.Horizontal, parent)
        self.setMinimumSectionSize(20)
        self.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)

    def initStyleOptionForIndex(self, option: Any, column: int) -> None:
        super().initStyleOptionForIndex(option, column)
        option.text, option.sortIndicator = self._text(column), option.SortIndicator.None_

    def sectionSizeFromContents(self, column: int) -> QSize:
        metrics = self.fontMetrics()
        return QSize(metrics.horizontalAdvance(self._text(column)) + 14, metrics.height() + 6)

    def _text(self, column: int) -> str:
        title = self.model().headerData(column, Qt.Orientation.Horizontal) or ""
        if not self.isSortIndicatorShown() or column != self.sortIndicatorSection():
            return title
        return f"{'▴' if self.sortIndicatorOrder() == Qt.SortOrder.AscendingOrder else '▾'} {title}"


class SortedRow(QTreeWidgetItem):
    def __lt__(self, other: QTreeWidgetItem) -> bool:
        table = self.treeWidget()
        column = table.sortColumn() if table else 0
        return bool(self.data(column, _SORT_KEY) < other.data(column, _SORT_KEY))


class TextTable(QTreeWidget):
    """The column `wide` takes the room that the others leave. Those after it hold figures."""

    def __init__(self, columns: dict[str, str], wide: int = 0, selectable: bool = False) -> None:
        self._wide, self._least_width = wide, 0
        self.long_text_pixels = LONG_TEXT_PIXELS
        super().__init__()
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setFrameShape(QTreeWidget.Shape.NoFrame)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        if not selectable:
            self.setSelectionMode(QTreeWidget.SelectionMode.NoSelection)
        self.setHeader(Header(self))
        self.set_columns(columns)

    def set_columns(self, columns: dict[str, str]) -> None:
        """Each heading with its explanation."""
        self.setColumnCount(len(columns))
        self.setHeaderLabels(list(columns))
        mode = QHeaderView.ResizeMode
        for column, explanation in enumerate(columns.values()):
            fit = mode.Fixed if column == self._wide else mode.ResizeToContents
            self.header().setSectionResizeMode(column, fit)
            self.headerItem().setToolTip(column, explanation and tooltip(explanation))
            if column > self._wide:
                self.headerItem().setTextAlignment(column, RIGHT)

    def updateGeometries(self) -> None:
        """Qt's own stretching would squeeze the wide column to nothing, and not scroll."""
        others, least = self._widths()
        self.header().resizeSection(self._wide, max(least, self.viewport().width() - others))
        if others + least != self._least_width:
            self._least_width = others + least
            self.updateGeometry()
        super().updateGeometries()

    def minimumSizeHint(self) -> QSize:
        bar = self.verticalScrollBar()
        has_bar = self.verticalScrollBarPolicy() != Qt.ScrollBarPolicy.ScrollBarAlwaysOff
        bar_width = bar.sizeHint().width() if has_bar else 0
        return QSize(min(self._least_width, _WIDEST) + bar_width, 62)

    def _widths(self) -> tuple[int, int]:
        """The width of the other columns, and the least that the wide one needs."""
        header = self.header()
        heading = 0 if self.isHeaderHidden() else header.sectionSizeHint(self._wide)
        least = max(heading, min(self.sizeHintForColumn(self._wide), self.long_text_pixels))
        return header.length() - header.sectionSize(self._wide), least

    def add(self, cells: list[str], keys: Iterable[Any] = ()) -> QTreeWidgetItem:
        """`keys` are what the cells sort by."""
        row = SortedRow(cells)
        for column in range(self._wide + 1, len(cells)):
            row.setTextAlignment(column, RIGHT)
        for column, key in enumerate(keys):
            row.setData(column, _SORT_KEY, -1 if key is None else key)
        row.setToolTip(self._wide, tooltip(cells[self._wide]))
        self.addTopLevelItem(row)
        return row

    def add_figures(self, names: list[str], figures: Iterable[str]) -> QTreeWidgetItem:
        """With room between the figures."""
        return self.add([*names, *(f"   {figure}" for figure in figures)])

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """The headings and the rows, as they are shown."""
        model, columns = self.model(), range(self.columnCount())
        rows = [
            [str(model.index(row, column).data() or "").strip() for column in columns]
            for row in range(model.rowCount())
        ]
        return [self.headerItem().text(column) for column in columns], rows

    def fit_height(self) -> None:
        header = 0 if self.isHeaderHidden() else self.header().sizeHint().height()
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFixedHeight(header + max(0, self.sizeHintForRow(0)) * self.topLevelItemCount() + 6)
