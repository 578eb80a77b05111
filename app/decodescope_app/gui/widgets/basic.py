"""Small widgets that several views share."""

import errno
import html
from pathlib import Path
from typing import TypeVar

from PySide6.QtCore import QEvent, QObject, Qt, Signal
from PySide6.QtGui import QImage
from PySide6.QtWidgets import (
    QAbstractSpinBox,
    QCheckBox,
    QComboBox,
    QFileDialog,
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QMenu,
    QMessageBox,
    QScrollArea,
    QSizePolicy,
    QSpinBox,
    QSplitter,
    QTabBar,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from decodescope.files import whole_file
from decodescope.formatting import visible

W = TypeVar("W", bound=QWidget)


def label(text: str = "", look: str = "", wrap: bool = False) -> QLabel:
    """A label whose text is never read as HTML. `look` is a name in the theme's style sheet."""
    widget = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    widget.setObjectName(look)
    if wrap:
        widget.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    return widget


def shrinkable(widget: QLabel) -> QLabel:
    """Long text is cut off, and does not widen the window."""
    widget.setSizePolicy(QSizePolicy.Policy.Ignored, widget.sizePolicy().verticalPolicy())
    return widget


def tooltip(text: str) -> str:
    """Tooltips are HTML, in which a token such as <s> would vanish."""
    return f"<qt>{html.escape(text).replace(chr(10), '<br>')}</qt>"


def with_tooltip(widget: W, explanation: str) -> W:
    widget.setToolTip(tooltip(explanation))
    return widget


def link_button(text: str, menu: QMenu | None = None) -> QToolButton:
    """A button small enough for a heading."""
    button = QToolButton(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
    button.setObjectName("choice")
    button.setText(text)
    if menu:
        button.setMenu(menu)
    return button


def show_tab(bar: QTabBar, index: int, is_shown: bool) -> None:
    # A call that changes nothing makes Qt forget that the one before needs a new layout.
    if bar.isTabVisible(index) != is_shown:
        bar.setTabVisible(index, is_shown)


def plain_question(title: str, text: str, parent: QWidget) -> QMessageBox:
    buttons = QMessageBox.StandardButton.Yes | QMessageBox.StandardButton.No
    question = QMessageBox(QMessageBox.Icon.Question, title, visible(text), buttons, parent)
    question.setTextFormat(Qt.TextFormat.PlainText)
    question.setDefaultButton(QMessageBox.StandardButton.No)
    return question


def ask_where_to_save(parent: QWidget, title: str, kind: str, name: str) -> Path | None:
    """`name` is the one offered, and gives the suffix. None if the user cancels."""
    suffix = name.rpartition(".")[2]
    dialog = QFileDialog(parent, title, "", f"{kind} (*.{suffix})")
    # This mode asks before a file is replaced.
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(suffix)
    dialog.selectFile(name)
    path = Path(dialog.selectedFiles()[0]) if dialog.exec() else None
    dialog.deleteLater()
    return path


def heading(title: str, *controls: QWidget) -> QHBoxLayout:
    row = QHBoxLayout()
    row.addWidget(label(title, "title"), 1)
    for control in controls:
        row.addWidget(control)
    return row


def split(orientation: Qt.Orientation, sizes: dict[QWidget, int]) -> QSplitter:
    splitter = QSplitter(orientation, handleWidth=5)
    for widget in sizes:
        splitter.addWidget(widget)
    splitter.setSizes(list(sizes.values()))
    return splitter


def scrolled(widget: QWidget) -> QScrollArea:
    """It scrolls where it would otherwise be squeezed."""
    area = QScrollArea(widgetResizable=True)
    area.setFrameShape(QScrollArea.Shape.NoFrame)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    area.setWidget(widget)
    widget.setAutoFillBackground(False)
    area.viewport().setAutoFillBackground(False)
    return area


def column(parent: QWidget, top: QWidget, rest: QWidget, *below: QWidget) -> QWidget:
    """Lays the parent out, with `rest` taking the room that the others leave."""
    layout = QVBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(5)
    layout.addWidget(top)
    layout.addWidget(rest, 1)
    for widget in below:
        layout.addWidget(widget)
    return parent


def row_of(*widgets: QWidget | None) -> QWidget:
    """None stands for the room that is left."""
    row = QHBoxLayout(parent := QWidget())
    row.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        if widget:
            row.addWidget(widget)
        else:
            row.addStretch()
    return parent


def fact_grid(facts: dict[str, str]) -> QGridLayout:
    grid = QGridLayout()
    grid.setVerticalSpacing(3)
    grid.setHorizontalSpacing(16)
    grid.setColumnStretch(1, 1)
    for row, (name, value) in enumerate(facts.items()):
        grid.addWidget(label(name, "title"), row, 0, Qt.AlignmentFlag.AlignTop)
        grid.addWidget(shrinkable(label(visible(value), wrap=True)), row, 1)
    grid.setRowStretch(len(facts), 1)
    return grid


class WheelGuard(QObject):
    """The wheel scrolls the page, and leaves alone a list or a number that passes under it."""

    def __init__(self, page: QWidget) -> None:
        super().__init__(page)
        for field in (*page.findChildren(QComboBox), *page.findChildren(QAbstractSpinBox)):
            field.installEventFilter(self)

    def eventFilter(self, field: QObject, event: QEvent) -> bool:
        if is_wheel := event.type() == QEvent.Type.Wheel:
            event.ignore()
        return is_wheel


def copy_inputs(source: QWidget, target: QWidget) -> None:
    """Between two widgets that were built alike."""
    for kind, name in (
        (QComboBox, "currentIndex"),
        (QSpinBox, "value"),
        (QLineEdit, "text"),
        (QCheckBox, "checked"),
    ):
        for old, new in zip(source.findChildren(kind), target.findChildren(kind), strict=True):
            new.setProperty(name, old.property(name))


class DropDown(QToolButton):
    """A drop-down list small enough for a card's heading."""

    changed = Signal()

    def __init__(self, options: dict[str, str]) -> None:
        super().__init__(popupMode=QToolButton.ToolButtonPopupMode.InstantPopup)
        self.setObjectName("choice")
        self._options = options
        menu = QMenu(self)
        self._actions = {value: menu.addAction(text) for value, text in options.items()}
        for value, action in self._actions.items():
            action.triggered.connect(lambda _=False, key=value: self.choose(key))
        self.setMenu(menu)
        self.choose(next(iter(options)))

    def offer(self, values: list[str]) -> None:
        """Only these apply. If another was chosen, the first takes its place."""
        for value, action in self._actions.items():
            action.setVisible(value in values)
        if self.value not in values:
            self.choose(values[0])

    def choose(self, value: str) -> None:
        self.value = value
        self.setText(f"{self._options[value]} ▾")
        self.changed.emit()


class Card(QFrame):
    """A titled panel."""

    def __init__(self, title: str, explanation: str, *contents: QWidget) -> None:
        super().__init__()
        self.setObjectName("card")
        self.title = with_tooltip(label(title, "title"), explanation)
        self.heading = QHBoxLayout()
        self.heading.setSpacing(6)
        self.heading.addWidget(self.title)
        # The window's Maximiser shows it and gives it its work.
        self.maximise = link_button("")
        self.maximise.setFixedSize(18, 16)
        top = QHBoxLayout()
        top.setSpacing(4)
        top.addLayout(self.heading, 1)
        top.addWidget(self.maximise, alignment=Qt.AlignmentFlag.AlignTop)
        self.body = QVBoxLayout(self)
        self.body.setContentsMargins(8, 4, 5, 3)
        self.body.setSpacing(2)
        self.body.addLayout(top)
        self.maximise.hide()
        for widget in contents:
            self.body.addWidget(widget)

    def end_heading_with(self, widget: QWidget) -> None:
        self.heading.addStretch()
        self.heading.addWidget(widget)


def save_png(image: QImage, path: Path, overwrite: bool) -> None:
    with whole_file(path, overwrite) as scratch:
        if not image.save(str(scratch), "PNG"):  # type: ignore[call-overload]
            raise OSError(errno.EIO, "the picture could not be saved")
