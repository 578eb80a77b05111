"""The grammar, typed in or read from a file."""

import ast
from contextlib import suppress
from pathlib import Path

from PySide6.QtCore import QFileSystemWatcher, Signal
from PySide6.QtWidgets import (
    QComboBox,
    QFileDialog,
    QHBoxLayout,
    QInputDialog,
    QPlainTextEdit,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, read_text
from decodescope.formatting import excerpt, visible
from decodescope.grammar.formats import GRAMMAR_FORMATS, JSON_FORMATS
from decodescope.grammar.sources.reading import (
    GRAMMAR_SUFFIXES,
    read_grammar,
    schemas_to_choose,
    without_blank_end,
)
from decodescope.spec.declaration import LOCAL_BACKEND, Changes
from decodescope.spec.run_spec import RunSpec
from decodescope_app.gui.form.fields import Fields, declared_in
from decodescope_app.gui.form.section import Section
from decodescope_app.gui.widgets.basic import heading, label, link_button, shrinkable, with_tooltip
from decodescope_app.gui.widgets.text_editor import TextEditor
from decodescope_app.gui.widgets.theme import fixed_font

_KINDS = "a JSON Schema, a Python file with a pydantic class, or a GBNF, Lark or regex file"


class GrammarEditor(QWidget):
    failed = Signal(str)
    # With the last failure, once a file has been read after all.
    mended = Signal(str)
    # Whether its editor is showing, and so wants room.
    editor_shown = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self._prompts_have_grammars = False
        self._backend = LOCAL_BACKEND
        self._failure = ""
        # The file that the text was read from, and the class or the schema in it.
        self._source: tuple[Path, str] | None = None
        self._watcher = QFileSystemWatcher(self)
        self.source = shrinkable(label(look="muted"))
        self.reload = with_tooltip(
            link_button("Reload"), "Read the file again. A Python file runs again."
        )
        self.format = with_tooltip(
            QComboBox(), "The format of the grammar that constrains the output."
        )
        self.format.addItem("No grammar", None)
        for name, title in GRAMMAR_FORMATS.items():
            self.format.addItem(title, name)
        self.fields = Fields(declared_in("grammar"))
        self._options = Section("Grammar engine and strategy", self.fields)
        self.text = TextEditor("Type or paste a grammar, or open a file.")
        self.text.setFont(fixed_font())
        self.text.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self.text.setMinimumHeight(110)
        self._cursor = with_tooltip(label(look="muted"), "The cursor's line and column.")
        self._hint = label(f"To constrain the output, open {_KINDS}.", "muted", wrap=True)
        self.open = with_tooltip(link_button("Open…"), f"Open {_KINDS}.")

        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        layout.addLayout(heading("Grammar", self._cursor, self.format, self.open))
        layout.addWidget(self._hint)
        layout.addLayout(source_row := QHBoxLayout())
        source_row.addWidget(self.source, 1)
        source_row.addWidget(self.reload)
        layout.addWidget(self.text, 1)
        layout.addWidget(self._options)

        self.open.clicked.connect(self._browse)
        self.reload.clicked.connect(lambda: self._source and self._read(*self._source))
        self._watcher.fileChanged.connect(lambda: self._show_source(has_changed=True))
        self.format.currentIndexChanged.connect(self._show_what_applies)
        self.text.cursorPositionChanged.connect(self._show_cursor)
        self._show_what_applies()

    def values(self) -> Changes:
        if (grammar_format := self.format.currentData()) is None:
            return self.fields.values()
        text = without_blank_end(grammar_format, self.text.value())
        return {"grammar.format": grammar_format, "grammar.text": text} | self.fields.values()

    def fill(self, spec: RunSpec) -> None:
        self.fields.fill(spec)
        if spec.grammar and not spec.grammar.per_prompt:
            self.use(spec.grammar.format, spec.grammar.text)
        else:
            self.format.setCurrentIndex(0)

    def allow_for_prompts(self, have_grammars: bool) -> None:
        """Prompts that bring their own grammars need an engine and a strategy too."""
        self._prompts_have_grammars = have_grammars
        self._show_what_applies()

    def show_for(self, backend: str) -> None:
        self._backend = backend
        self._show_what_applies()

    def load(self, path: Path) -> None:
        if path.suffix.lower() == ".py":
            question = "Which class is the schema? This file will run as Python code."
            # The class that holds the others is usually the last.
            names = _class_names(path)[::-1]
            name, agreed = QInputDialog.getItem(self, path.name, question, names, 0, True)
            if agreed:
                self._read(path, name.strip())
        else:
            self._read(path, "")

    def use(self, grammar_format: str, text: str, source: tuple[Path, str] | None = None) -> None:
        self.format.setCurrentIndex(self.format.findData(grammar_format))
        self.text.set_value(text)
        self._source = source
        if watched := self._watcher.files():
            self._watcher.removePaths(watched)
        if source:
            self._watcher.addPath(str(source[0]))
        self._show_source(has_changed=False)

    def _read(self, path: Path, name: str) -> None:
        try:
            grammar = read_grammar(Path(f"{path}:{name}") if name else path)
        except DecodescopeError as error:
            self._failure = str(error)
            self.failed.emit(self._failure)
            return
        if names := schemas_to_choose(grammar["text"]):
            question = "This file has several schemas. Which one do you want?"
            name, agreed = QInputDialog.getItem(self, path.name, question, names, 0, False)
            if agreed:
                self._read(path, name)
        else:
            self.use(grammar["format"], grammar["text"], (path, name))
            self.mended.emit(self._failure)

    def _show_source(self, has_changed: bool) -> None:
        """A file that has changed is not read unasked, since that could run code or undo edits."""
        if self._source:
            file, name = excerpt(self._source[0].name, 24), self._source[1]
            text = f"From {file}:{name}" if name else f"From {file}"
            self.source.setText(visible(f"⚠ {file} has changed" if has_changed else text))
            self.source.setStyleSheet("font-weight: bold" if has_changed else "")
        self._show_what_applies()

    def _browse(self) -> None:
        patterns = " ".join(f"*{suffix}" for suffix in GRAMMAR_SUFFIXES)
        name, _ = QFileDialog.getOpenFileName(self, "Open a grammar", "", f"Grammars ({patterns})")
        if name:
            self.load(Path(name))

    def _show_what_applies(self) -> None:
        grammar_format = self.format.currentData()
        has_grammar = grammar_format is not None
        self.text.setVisible(has_grammar)
        self._cursor.setVisible(has_grammar)
        for widget in (self.source, self.reload):
            widget.setVisible(has_grammar and bool(self._source))
        self._hint.setVisible(not has_grammar)
        needs_engine = has_grammar or self._prompts_have_grammars
        self.fields.setEnabled(needs_engine)
        self._options.setVisible(needs_engine and self._backend == LOCAL_BACKEND)
        may_be_json = grammar_format in JSON_FORMATS or self._prompts_have_grammars
        self.fields.show_for(self._backend, () if may_be_json else ["grammar.max_blanks"])
        self.editor_shown.emit(has_grammar)

    def _show_cursor(self) -> None:
        cursor = self.text.textCursor()
        self._cursor.setText(f"{cursor.blockNumber() + 1}:{cursor.columnNumber() + 1}")


def _class_names(path: Path) -> list[str]:
    """Found without running the file. Running it explains any that cannot be parsed."""
    with suppress(DecodescopeError, SyntaxError, ValueError, RecursionError):
        module = ast.parse(read_text(path, MAX_TEXT_LENGTH))
        return [node.name for node in module.body if isinstance(node, ast.ClassDef)]
    return []
