"""Groups of form fields, each made from a setting's declaration."""

import json
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeAlias

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtGui import QFontMetrics
from PySide6.QtWidgets import QCheckBox, QComboBox, QGridLayout, QLabel, QLineEdit, QWidget

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import LOCAL_BACKEND, Changes, FormSection
from decodescope.spec.own_settings import AUTO_KEYS
from decodescope.spec.run_spec import MAX_TOKENS, RunSpec
from decodescope.spec.settings import GROUPS, SETTINGS, Declared, value_of
from decodescope_app.gui.widgets.basic import label, with_tooltip
from decodescope_app.gui.widgets.theme import small_font

Input: TypeAlias = QLineEdit | QComboBox | QCheckBox
_COLUMNS = 4
# With the gap after it, in the side bar at its usual width.
_COLUMN_PIXELS = 79
_GAP_PIXELS = 6
# A tick box, or a drop-down list's arrow and margins.
_BOX_PIXELS = 30
_FIELD_FONT_PIXELS = 12
_AUTO, _NO_LIMIT = "auto", "no limit"


def declared_in(*sections: FormSection) -> list[Declared]:
    return [
        declared
        for section in sections
        for declared in SETTINGS.values()
        if declared.setting.section == section
    ]


class Fields(QWidget):
    """Numbers are typed as text: a spin box would silently round or clamp what the user meant."""

    edited = Signal()
    rearranged = Signal()

    def __init__(self, settings: list[Declared]) -> None:
        super().__init__()
        self._declared = {declared.key: declared for declared in settings}
        self.inputs = {declared.key: _make_input(declared) for declared in settings}
        self._titles = {
            declared.key: _make_title(declared, self.inputs[declared.key])
            for declared in settings
            if declared.value_type is not bool
        }
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setVerticalSpacing(1)
        self._grid.setHorizontalSpacing(_GAP_PIXELS)
        for column in range(_COLUMNS):
            self._grid.setColumnStretch(column, 1)
        self._backend = LOCAL_BACKEND
        self._irrelevant: Collection[str] = ()
        self._shown: list[str] | None = None
        for key, declared in self._declared.items():
            self._write(key, None if key in GROUPS else declared.default)
            self.on_change(key, self.edited.emit)
        self._default_texts = self.texts()
        self._arrange()

    def show_for(self, backend: str, irrelevant: Collection[str] = ()) -> None:
        """Hides the settings that the back end does not honour, whose values are then not used.

        An irrelevant setting is hidden only while it has its default, so none acts unseen.
        """
        self._backend, self._irrelevant = backend, irrelevant
        self._arrange()

    def set_hint(self, key: str, hint: str) -> None:
        """What the field shows while it is empty."""
        field = self.inputs[key]
        assert isinstance(field, QLineEdit)
        field.setPlaceholderText(hint)

    def show_auto_values(self, values: dict[str, Any]) -> None:
        for key, widget in self.inputs.items():
            value = values.get(key)
            shown = f"{value:g}" if isinstance(value, float) else value
            hint = _AUTO if value in (None, _AUTO) else f"{_AUTO}: {shown}"
            if isinstance(widget, QLineEdit) and _hint_of(self._declared[key]) == _AUTO:
                widget.setPlaceholderText(hint)
            elif isinstance(widget, QComboBox) and not widget.isEditable():
                with QSignalBlocker(widget):
                    widget.setItemText(widget.findData(_AUTO), hint)

    def changed_labels(self) -> list[str]:
        """Of the settings that are used, and are not at their defaults."""
        return [
            self._declared[key].setting.label for key in self._honoured() if self.is_changed(key)
        ]

    def text(self, key: str) -> str:
        widget = self.inputs[key]
        if isinstance(widget, QCheckBox):
            return str(widget.isChecked())
        if isinstance(widget, QLineEdit):
            return widget.text().strip()
        return str(widget.currentText().strip() if widget.isEditable() else widget.currentData())

    def texts(self) -> dict[str, str]:
        return {key: self.text(key) for key in self.inputs}

    def values(self) -> Changes:
        """Of those that the back end honours, and that are filled in and not greyed out."""
        return {
            key: _parsed(self._declared[key], self.text(key))
            for key in self._honoured()
            if self.inputs[key].isEnabled() and (self.text(key) or self._is_emptied_list(key))
        }

    def set_value(self, key: str, value: object) -> None:
        self._write(key, value)
        self._arrange()

    def fill(self, spec: RunSpec) -> None:
        for key in self.inputs:
            self._write(key, None if key in spec.left_to_stack else value_of(spec, key))
        self._arrange()

    def on_change(self, key: str, react: Callable[[], None]) -> None:
        widget = self.inputs[key]
        if isinstance(widget, QComboBox):
            widget.currentTextChanged.connect(lambda: react())
        elif isinstance(widget, QLineEdit):
            widget.textChanged.connect(lambda: react())
        else:
            widget.toggled.connect(lambda: react())

    def _write(self, key: str, value: object) -> None:
        widget = self.inputs[key]
        if self._declared[key].setting.keeps_whitespace:
            value = _quoted(str(value or ""))
        if key == "max_tokens" and value == MAX_TOKENS:
            value = _NO_LIMIT
        if isinstance(widget, QCheckBox):
            widget.setChecked(bool(value))
        elif isinstance(widget, QComboBox):
            widget.setCurrentIndex(max(widget.findData(_as_text(value)), 0))
            widget.setCurrentText(_as_text(value))
        else:
            widget.setText(_as_text(value))
            widget.setCursorPosition(0)

    def _honoured(self) -> list[str]:
        return [
            key
            for key, declared in self._declared.items()
            if declared.is_honoured_by(self._backend)
        ]

    def _is_emptied_list(self, key: str) -> bool:
        """A list that is not empty by default has been emptied on purpose."""
        return self._declared[key].is_list and bool(self._default_texts[key]) and not self.text(key)

    def is_changed(self, key: str) -> bool:
        is_given = self.text(key) not in ("", self._default_texts[key])
        return is_given or self._is_emptied_list(key)

    def _arrange(self) -> None:
        shown = [
            key for key in self._honoured() if key not in self._irrelevant or self.is_changed(key)
        ]
        if shown == self._shown:
            return
        self._shown = shown
        row = column = 0
        for key, declared in self._declared.items():
            widgets = [self._titles.get(key), self.inputs[key]]
            width = _columns_of(declared)
            if column == 1 and width == _COLUMNS and _needed_columns(declared) < _COLUMNS:
                # A field that only likes a whole row shares one with a single narrow field.
                width -= 1
            if key in shown and column + width > _COLUMNS:
                row, column = row + 2, 0
            for line, widget in enumerate(widgets):
                if widget:
                    position = (row + line, column) if key in shown else (0, 0)
                    self._grid.addWidget(widget, *position, 1, width)
                    widget.setVisible(key in shown)
            if key in shown:
                column += width
        self.rearranged.emit()


def _title_of(declared: Declared) -> str:
    setting = declared.setting
    return f"{setting.label} ({setting.unit})" if setting.unit else setting.label


def _hint_of(declared: Declared) -> str:
    if example := declared.setting.example:
        return f"such as {example}"
    return declared.setting.unset or (_AUTO if declared.key in AUTO_KEYS else "")


def _columns_of(declared: Declared) -> int:
    return min(max(declared.setting.width, _needed_columns(declared)), _COLUMNS)


def _needed_columns(declared: Declared) -> int:
    """For its label, and for any of its choices, to be read whole."""
    (font := small_font()).setPixelSize(_FIELD_FONT_PIXELS)
    small, usual = QFontMetrics(small_font()), QFontMetrics(font)
    if declared.value_type is bool:
        boxed = [declared.setting.label]
    else:
        boxed = [*declared.choices, *declared.setting.suggestions]
        boxed += [f"{_AUTO}: {one}" for one in declared.choices if _AUTO in declared.choices]
    pixels = max(
        small.horizontalAdvance(_title_of(declared)),
        usual.horizontalAdvance(_hint_of(declared)) + _GAP_PIXELS,
        *(usual.horizontalAdvance(text) + _BOX_PIXELS for text in boxed),
    )
    return math.ceil((pixels + _GAP_PIXELS) / _COLUMN_PIXELS)


def _make_title(declared: Declared, field: Input) -> QLabel:
    title = with_tooltip(label(_title_of(declared), "muted"), declared.explanation)
    title.setBuddy(field)
    return title


def _make_input(declared: Declared) -> Input:
    setting = declared.setting
    widget: Input
    if declared.value_type is bool:
        widget = QCheckBox(setting.label)
    elif offered := declared.choices or setting.suggestions:
        widget = QComboBox(editable=not declared.choices and declared.key not in GROUPS)
        if declared.default not in offered:
            widget.addItem("" if widget.isEditable() else setting.unset or "none", "")
        for choice in offered:
            widget.addItem(choice, choice)
        if editor := widget.lineEdit():
            editor.setPlaceholderText(setting.unset)
    else:
        widget = QLineEdit(placeholderText=_hint_of(declared))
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
    if declared.setting.keeps_whitespace:
        return _unquoted(text)
    if declared.key == "max_tokens" and text == _NO_LIMIT:
        return MAX_TOKENS
    if not declared.is_list:
        return text
    try:
        return json.loads(f"[{text}]")
    except ValueError as error:
        raise DecodescopeError(
            f"{declared.setting.label} should be a comma-separated list, with any text in double "
            "quotes."
        ) from error
