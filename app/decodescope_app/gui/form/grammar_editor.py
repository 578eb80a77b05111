"""The grammar, typed in or read from a file."""

from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import (
    QComboBox,
    QFileDialog,
    QInputDialog,
    QPlainTextEdit,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError
from decodescope.grammar.formats import GRAMMAR_FORMATS
from decodescope.grammar.reading import (
    GRAMMAR_SUFFIXES,
    read_grammar,
    schemas_to_choose,
    without_blank_end,
)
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
        self._prompts_have_grammars = False
        self.format = QComboBox()
        self.format.addItem("No grammar", None)
        for name, title in GRAMMAR_FORMATS.items():
            self.format.addItem(title, name)
        self.fields = Fields(declared_in("grammar"), columns=4)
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
            return self.fields.values()
        text = without_blank_end(grammar_format, self.text.value())
        return {"grammar.format": grammar_format, "grammar.text": text} | self.fields.values()

    def fill(self, spec: RunSpec) -> None:
        self.fields.fill(spec)
        if spec.grammar and not spec.grammar.per_prompt:
            self._show(spec.grammar.format, spec.grammar.text)
        else:
            self.format.setCurrentIndex(0)

    def allow_for_prompts(self, have_grammars: bool) -> None:
        """Prompts that bring their own grammars need an engine and a strategy too."""
        self._prompts_have_grammars = have_grammars
        self._enable()

    def load(self, path: Path) -> None:
        if path.suffix.lower() == ".py":
            question = "This file will run as code. Which of its classes is the schema?"
            name, agreed = QInputDialog.getText(self, path.name, question)
            if not agreed:
                return
            path = Path(f"{path}:{name.strip()}")
        try:
            grammar = read_grammar(path)
        except DecodescopeError as error:
            self.failed.emit(str(error))
            return
        if names := schemas_to_choose(grammar["text"]):
            question = "Which of its schemas?"
            name, agreed = QInputDialog.getItem(self, path.name, question, names, 0, False)
            if agreed:
                self.load(Path(f"{path}:{name}"))
        else:
            self._show(grammar["format"], grammar["text"])

    def _show(self, grammar_format: str, text: str) -> None:
        self.format.setCurrentIndex(self.format.findData(grammar_format))
        self.text.set_value(text)

    def _browse(self) -> None:
        patterns = " ".join(f"*{suffix}" for suffix in GRAMMAR_SUFFIXES)
        name, _ = QFileDialog.getOpenFileName(self, "Open a grammar", "", f"Grammars ({patterns})")
        if name:
            self.load(Path(name))

    def _enable(self) -> None:
        has_grammar = self.format.currentData() is not None
        self.text.setEnabled(has_grammar)
        self.fields.setEnabled(has_grammar or self._prompts_have_grammars)

    def _show_cursor(self) -> None:
        cursor = self.text.textCursor()
        self._cursor.setText(f"{cursor.blockNumber() + 1}:{cursor.columnNumber() + 1}")
