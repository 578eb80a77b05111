"""The grammar, typed in or read from a file."""

from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import (
    QComboBox,
    QFileDialog,
    QPlainTextEdit,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError
from decodescope.grammar.formats import GRAMMAR_FORMATS, read_grammar
from decodescope.spec.declaration import Changes
from decodescope.spec.run_spec import RunSpec
from decodescope_app.gui.form.fields import Fields, declared_in
from decodescope_app.gui.widgets.basic import heading, label, link_button, with_tooltip
from decodescope_app.gui.widgets.text_editor import TextEditor
from decodescope_app.gui.widgets.theme import fixed_font


class GrammarEditor(QWidget):
    failed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.format = QComboBox()
        self.format.addItem("No grammar", None)
        for name, title in GRAMMAR_FORMATS.items():
            self.format.addItem(title, name)
        self.fields = Fields(declared_in("grammar"), columns=3)
        self.fields.fill(RunSpec())
        self.text = TextEditor("Type a grammar, or open a file.")
        self.text.setFont(fixed_font())
        self.text.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self._cursor = with_tooltip(label(look="muted"), "The cursor's line and column.")
        browse = link_button("Open…")

        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        layout.addLayout(heading("Grammar", self._cursor, self.format, browse))
        layout.addWidget(self.fields)
        layout.addWidget(self.text)

        browse.clicked.connect(self._browse)
        self.format.currentIndexChanged.connect(self._enable)
        self.text.cursorPositionChanged.connect(self._show_cursor)
        self._enable()

    def values(self) -> Changes:
        if (grammar_format := self.format.currentData()) is None:
            return {}
        text = self.text.value()
        if grammar_format == "regex":
            text = text.removesuffix("\n")
        return {"grammar.format": grammar_format, "grammar.text": text} | self.fields.values()

    def fill(self, spec: RunSpec) -> None:
        self.fields.fill(spec)
        if spec.grammar:
            self._show(spec.grammar.format, spec.grammar.text)
        else:
            self.format.setCurrentIndex(0)

    def load(self, path: Path) -> None:
        try:
            grammar = read_grammar(path)
        except DecodescopeError as error:
            self.failed.emit(str(error))
        else:
            self._show(grammar["format"], grammar["text"])

    def _show(self, grammar_format: str, text: str) -> None:
        self.format.setCurrentIndex(self.format.findData(grammar_format))
        self.text.set_value(text)

    def _browse(self) -> None:
        patterns = " ".join(f"*.{name}" for name in GRAMMAR_FORMATS)
        name, _ = QFileDialog.getOpenFileName(self, "Open a grammar", "", f"Grammars ({patterns})")
        if name:
            self.load(Path(name))

    def _enable(self) -> None:
        for widget in (self.text, self.fields):
            widget.setEnabled(self.format.currentData() is not None)

    def _show_cursor(self) -> None:
        cursor = self.text.textCursor()
        self._cursor.setText(f"{cursor.blockNumber() + 1}:{cursor.columnNumber() + 1}")
