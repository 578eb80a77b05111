"""A sortable table of any length. Only the cells in sight are formatted."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QHeaderView, QTableView

from decodescope_app.gui.widgets.basic import tooltip
from decodescope_app.gui.widgets.tables.text_table import LONG_TEXT_PIXELS, RIGHT, Header

_Index = QModelIndex | QPersistentModelIndex
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
_Role = Qt.ItemDataRole


class TableColumn(NamedTuple):
    title: str
    explanation: str
    # One for each item, in the items' own order. Rows sort by them.
    values: NDArray[Any]
    format_value: Callable[[Any], str] = str
    is_text: bool = False


class _Model(QAbstractTableModel):
    def __init__(self) -> None:
        super().__init__()
        self.columns: list[TableColumn] = []
        # The item in each row.
        self.items = np.empty(0, np.intp)

    def rowCount(self, parent: _Index | None = None) -> int:
        return len(self.items)

    def columnCount(self, parent: _Index | None = None) -> int:
        return len(self.columns)

    def data(self, index: _Index, role: int = _Role.DisplayRole) -> Any:
        column = self.columns[index.column()]
        if role == _Role.TextAlignmentRole and not column.is_text:
            return RIGHT
        if role == _Role.DisplayRole or (role == _Role.ToolTipRole and column.is_text):
            text = column.format_value(column.values[self.items[index.row()]].item())
            return text if role == _Role.DisplayRole else tooltip(text)
        return None

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> Any:
        if orientation == Qt.Orientation.Vertical:
            return None
        column = self.columns[section]
        by_role: dict[int, Any] = {
            _Role.DisplayRole: column.title,
            _Role.ToolTipRole: tooltip(column.explanation),
            _Role.TextAlignmentRole: _LEFT if column.is_text else RIGHT,
        }
        return by_role.get(role)

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        if not 0 <= column < len(self.columns):
            return
        self.beginResetModel()
        items = np.sort(self.items)
        values = self.columns[column].values[items]
        if order == Qt.SortOrder.AscendingOrder:
            self.items = items[values.argsort(kind="stable")]
        elif values.dtype.kind == "f":
            # NaN stays last.
            self.items = items[(-values).argsort(kind="stable")]
        else:
            self.items = items[values.argsort(kind="stable")[::-1]]
        self.endResetModel()


class LongTable(QTableView):
    item_clicked = Signal(int)

    def __init__(self) -> None:
        super().__init__(showGrid=False, wordWrap=False)
        self.rows = _Model()
        self.setHorizontalHeader(Header(self))
        self.setModel(self.rows)
        self.setFrameShape(QTableView.Shape.NoFrame)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.verticalHeader().hide()
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.verticalHeader().setMinimumSectionSize(18)
        self.verticalHeader().setDefaultSectionSize(18)
        self.horizontalHeader().setSectionsClickable(True)
        self.horizontalHeader().sortIndicatorChanged.connect(self._fit_columns)
        self.setHorizontalScrollMode(QTableView.ScrollMode.ScrollPerPixel)
        self.horizontalHeader().setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self.setSortingEnabled(True)
        self.clicked.connect(
            lambda index: self.item_clicked.emit(int(self.rows.items[index.row()]))
        )

    def show_items(
        self, columns: list[TableColumn], items: NDArray[np.intp], current: int | None
    ) -> None:
        header, scrolled = self.horizontalHeader(), self.verticalScrollBar().value()
        self.rows.beginResetModel()
        self.rows.columns, self.rows.items = columns, items
        self.rows.endResetModel()
        self.rows.sort(header.sortIndicatorSection(), header.sortIndicatorOrder())
        self._fit_columns()
        for row in np.flatnonzero(self.rows.items == current):
            self.selectRow(int(row))
        self.verticalScrollBar().setValue(scrolled)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_last_column()

    def _fit_columns(self) -> None:
        header = self.horizontalHeader()
        for index, column in enumerate(self.rows.columns[:-1]):
            self.setColumnWidth(index, max(self._width_of(column), header.sectionSizeHint(index)))
        self._fit_last_column()

    def _fit_last_column(self) -> None:
        """It holds text of any length, and takes the room that is left."""
        if (last := len(self.rows.columns) - 1) >= 0:
            left = self.viewport().width() - self.horizontalHeader().sectionPosition(last)
            self.setColumnWidth(last, max(left, LONG_TEXT_PIXELS))

    def _width_of(self, column: TableColumn) -> int:
        """Without formatting every cell."""
        values = column.values
        if column.is_text:
            texts = [column.format_value(value) for value in np.unique(values)[-200:].tolist()]
        elif values.dtype.kind == "f":
            texts = ["00.0 ms", column.format_value(float(np.fmax.reduce(values, initial=0)))]
        else:
            texts = [column.format_value(int(values.max(initial=0)))]
        return 12 + max(map(self.fontMetrics().horizontalAdvance, texts), default=0)

    def cells(self) -> tuple[list[str], Iterator[list[str]]]:
        """The headings and the rows, as they are shown."""
        columns = self.rows.columns
        rows = (
            [column.format_value(column.values[item].item()) for column in columns]
            for item in self.rows.items
        )
        return [column.title for column in columns], rows
