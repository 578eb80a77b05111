"""A plain table of text."""

from collections.abc import Iterable
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem

from decodescope_app.gui.widgets.basic import tooltip

RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_SORT_KEY = Qt.ItemDataRole.UserRole


class SortedRow(QTreeWidgetItem):
    def __lt__(self, other: QTreeWidgetItem) -> bool:
        table = self.treeWidget()
        column = table.sortColumn() if table else 0
        return bool(self.data(column, _SORT_KEY) < other.data(column, _SORT_KEY))


class TextTable(QTreeWidget):
    """The column `wide` takes the room that the others leave. Those after it hold figures."""

    def __init__(self, columns: dict[str, str], wide: int = 0, selectable: bool = False) -> None:
        super().__init__()
        self._wide = wide
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setFrameShape(QTreeWidget.Shape.NoFrame)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        if not selectable:
            self.setSelectionMode(QTreeWidget.SelectionMode.NoSelection)
        self.header().setStretchLastSection(False)
        self.set_columns(columns)

    def set_columns(self, columns: dict[str, str]) -> None:
        """Each heading with its explanation."""
        self.setColumnCount(len(columns))
        self.setHeaderLabels(list(columns))
        mode = QHeaderView.ResizeMode
        for column, explanation in enumerate(columns.values()):
            fit = mode.Stretch if column == self._wide else mode.ResizeToContents
            self.header().setSectionResizeMode(column, fit)
            self.headerItem().setToolTip(column, explanation and tooltip(explanation))
            if column > self._wide:
                self.headerItem().setTextAlignment(column, RIGHT)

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
