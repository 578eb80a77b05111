"""Groups of form fields, each tied to a setting by its dotted name."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QGridLayout, QLineEdit, QToolButton, QVBoxLayout, QWidget

from decodescope.spec.run_spec import RunSpec
from decodescope_app.gui.widgets.basic import label, with_tooltip

_COLUMNS = 4


class Field(NamedTuple):
    """Numbers are typed as text: a spin box would silently round or clamp what the user meant."""

    title: str
    explanation: str
    # What it means when it is left blank.
    blank: str = ""
    choices: tuple[str, ...] = ()
    editable: bool = False
    span: int = 1


class Fields(QWidget):
    def __init__(self, fields: dict[str, Field], columns: int = _COLUMNS) -> None:
        super().__init__()
        self.inputs = {name: _make_input(field) for name, field in fields.items()}
        self.grid = QGridLayout(self)
        self.grid.setContentsMargins(0, 0, 0, 0)
        self.grid.setVerticalSpacing(1)
        cell = 0
        for name, field in fields.items():
            row, column = divmod(cell, columns)
            self.grid.addWidget(label(field.title, "muted"), 2 * row, column, 1, field.span)
            self.grid.addWidget(self.inputs[name], 2 * row + 1, column, 1, field.span)
            cell += field.span
        for column in range(columns):
            self.grid.setColumnStretch(column, 1)

    def text(self, name: str) -> str:
        widget = self.inputs[name]
        return (widget.currentText() if isinstance(widget, QComboBox) else widget.text()).strip()

    def set_text(self, name: str, value: object) -> None:
        widget = self.inputs[name]
        text = "" if value is None else str(value)
        if isinstance(value, bool):
            text = "yes" if value else "no"
        if isinstance(widget, QComboBox):
            widget.setCurrentIndex(0)
            widget.setCurrentText(text)
        else:
            widget.setText(text.removesuffix(".0") if isinstance(value, float) else text)
            widget.setCursorPosition(0)

    def texts(self) -> dict[str, Any]:
        """Those that are filled in."""
        return {name: text for name in self.inputs if (text := self.text(name))}

    def fill(self, spec: RunSpec, changes: dict[str, Any] | None = None) -> None:
        """`changes` are shown in place of the spec's own values."""
        for name in self.inputs:
            own: object = spec
            for part in name.split("."):
                own = getattr(own, part, None)
            self.set_text(name, (changes or {}).get(name, own))


class Section(QWidget):
    """Folded away until it is wanted, or until it holds something that the user should see."""

    def __init__(self, title: str, fields: Fields) -> None:
        super().__init__()
        self._title, self.fields = title, fields
        self.button = QToolButton()
        self.button.setCheckable(True)
        self.button.setObjectName("section")
        self.button.toggled.connect(self._show)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(1)
        layout.addWidget(self.button, alignment=Qt.AlignmentFlag.AlignLeft)
        layout.addWidget(fields)
        self._defaults: dict[str, Any] | None = None
        self._show(False)

    def reveal_changes(self) -> None:
        """The values at the first call are taken as the defaults."""
        if self._defaults is None:
            self._defaults = self.fields.texts()
        if self.fields.texts() != self._defaults:
            self.button.setChecked(True)

    def _show(self, shown: bool) -> None:
        self.button.setText(f"{'▾' if shown else '▸'} {self._title}")
        self.fields.setVisible(shown)


def nested(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Settings, from their dotted names."""
    settings: dict[str, Any] = {}
    for name, value in values:
        *groups, last = name.split(".")
        reduce(lambda it, group: it.setdefault(group, {}), groups, settings)[last] = value
    return settings


def _make_input(field: Field) -> QLineEdit | QComboBox:
    widget: QLineEdit | QComboBox = QLineEdit(placeholderText=field.blank)
    if field.choices:
        widget = QComboBox(editable=field.editable)
        widget.addItems(field.choices)
        if editor := widget.lineEdit():
            editor.setPlaceholderText(field.blank)
    widget.setAccessibleName(field.title)
    widget.setMinimumWidth(50)
    return with_tooltip(widget, field.explanation)
