"""Groups of form fields, each made from a setting's declaration."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QGridLayout,
    QLineEdit,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import LOCAL_BACKEND, Changes, FormSection
from decodescope.spec.own_settings import SAMPLER_KEYS
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import GROUPS, SETTINGS, Declared, value_of
from decodescope_app.gui.widgets.basic import label, with_tooltip

Input: TypeAlias = QLineEdit | QComboBox | QCheckBox


def declared_in(*sections: FormSection) -> list[Declared]:
    return [
        declared
        for section in sections
        for declared in SETTINGS.values()
        if declared.setting.section == section
    ]


class Fields(QWidget):
    """Numbers are typed as text: a spin box would silently round or clamp what the user meant."""

    def __init__(self, settings: list[Declared], columns: int = 4) -> None:
        super().__init__()
        self._declared = {declared.key: declared for declared in settings}
        self.inputs = {declared.key: _make_input(declared) for declared in settings}
        self._titles = {
            key: label(", ".join(filter(None, [setting.label, setting.unit])), "muted")
            for key, setting, _ in settings
            if not isinstance(self.inputs[key], QCheckBox)
        }
        self._columns, self._grid = columns, QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setVerticalSpacing(1)
        for column in range(columns):
            self._grid.setColumnStretch(column, 1)
        self.shown: list[str] = []
        self.show_for(LOCAL_BACKEND)

    def show_for(self, backend: str) -> None:
        """Only the settings that it honours. The others keep their values, which are not used."""
        self.shown = [
            key for key, declared in self._declared.items() if declared.is_honoured_by(backend)
        ]
        row = column = 0
        for key, setting, _ in self._declared.values():
            width = min(setting.width, self._columns)
            if key in self.shown and column + width > self._columns:
                row, column = row + 2, 0
            for line, widget in enumerate([self._titles.get(key), self.inputs[key]]):
                if widget:
                    place = (row + line, column) if key in self.shown else (0, 0)
                    self._grid.addWidget(widget, *place, 1, width)
                    widget.setVisible(key in self.shown)
            column += width * (key in self.shown)

    def text(self, key: str) -> str:
        widget = self.inputs[key]
        if isinstance(widget, QCheckBox):
            return str(widget.isChecked())
        return (widget.currentText() if isinstance(widget, QComboBox) else widget.text()).strip()

    def texts(self) -> dict[str, str]:
        return {key: self.text(key) for key in self.inputs}

    def values(self) -> Changes:
        """Of those that are shown and filled in, and not greyed out."""
        return {
            key: _parsed(self._declared[key], text)
            for key, text in self.texts().items()
            # A list that is not empty by default has been emptied on purpose.
            if text or (self._declared[key].is_list and self._declared[key].default)
            if key in self.shown and self.inputs[key].isEnabled()
        }

    def set_value(self, key: str, value: object) -> None:
        widget = self.inputs[key]
        if self._declared[key].setting.keeps_blanks:
            value = _quoted(str(value or ""))
        if isinstance(widget, QCheckBox):
            widget.setChecked(bool(value))
        elif isinstance(widget, QComboBox):
            widget.setCurrentIndex(0)
            widget.setCurrentText(_as_text(value))
        else:
            widget.setText(_as_text(value))
            widget.setCursorPosition(0)

    def fill(self, spec: RunSpec) -> None:
        for key in self.inputs:
            self.set_value(key, None if key in spec.left_to_stack else value_of(spec, key))

    def on_change(self, key: str, react: Callable[[], None]) -> None:
        widget = self.inputs[key]
        if isinstance(widget, QComboBox):
            widget.currentTextChanged.connect(lambda: react())
        elif isinstance(widget, QLineEdit):
            widget.textChanged.connect(lambda: react())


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


def _make_input(declared: Declared) -> Input:
    setting = declared.setting
    widget: Input
    if declared.value_type is bool:
        widget = QCheckBox(setting.label)
    elif offered := declared.choices or setting.suggestions:
        widget = QComboBox(editable=not declared.choices and declared.key not in GROUPS)
        widget.addItems(offered if declared.default in offered else ("", *offered))
        if editor := widget.lineEdit():
            editor.setPlaceholderText(setting.unset)
    else:
        widget = QLineEdit(
            placeholderText=f"such as {setting.example}"
            if setting.example
            else setting.unset or ("auto" if declared.key in SAMPLER_KEYS else "")
        )
    widget.setAccessibleName(setting.label)
    widget.setMinimumWidth(50)
    return with_tooltip(widget, declared.explanation)


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return json.dumps(value, ensure_ascii=False)[1:-1]
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _quoted(text: str) -> str:
    """In JSON's quotes, if a line of the form would lose some of it."""
    is_plain = text.isprintable() and _unquoted(text.strip()) == text
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _unquoted(text: str) -> str:
    with suppress(ValueError):
        if text.startswith('"'):
            return str(json.loads(text))
    return text


def _parsed(declared: Declared, text: str) -> Any:
    if declared.value_type is bool:
        return text == "True"
    if declared.setting.keeps_blanks:
        return _unquoted(text)
    if not declared.is_list:
        return text
    try:
        return json.loads(f"[{text}]")
    except ValueError as error:
        raise DecodescopeError(
            f"{declared.setting.label} should be a list with commas between, and any text in "
            "double quotes."
        ) from error
