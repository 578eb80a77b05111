"""The grammar, typed in or read from a file."""

from pathlib import Path
from typing import Any, get_args

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import (
    QComboBox,
    QFileDialog,
    QHBoxLayout,
    QPlainTextEdit,
    QVBoxLayout,
    QWidget,
)

from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import GRAMMAR_ENGINES, why_engine_missing
from decodescope.grammar.formats import GRAMMAR_FORMATS, read_grammar
from decodescope.spec.run_spec import Grammar, GrammarEngineName, StrategyName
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
        self.engine = with_tooltip(
            QComboBox(), "The grammar engine. auto is xgrammar for GBNF, llguidance otherwise."
        )
        self.engine.addItems(get_args(GrammarEngineName))
        for engine in GRAMMAR_ENGINES:
            if missing := why_engine_missing(engine):
                self.engine.setItemData(
                    self.engine.findText(engine), missing, Qt.ItemDataRole.ToolTipRole
                )
        self.strategy = with_tooltip(
            QComboBox(),
            "mask-first masks every token. sample-first checks the drawn token, and truncate-first "
            "the survivors of top-k, top-p and min-p; both mask only on a miss.",
        )
        self.strategy.addItems(get_args(StrategyName))
        self._max_blanks = Grammar.model_fields["max_blanks"].default
        self.text = TextEditor("Type a grammar, or open a file.")
        self.text.setFont(fixed_font())
        self.text.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self._place = label(look="muted")
        browse = link_button("Open…")

        row = QHBoxLayout()
        row.setSpacing(3)
        for choice, share in ((self.format, 12), (self.engine, 10), (self.strategy, 11)):
            choice.setMinimumWidth(70)
            row.addWidget(choice, share)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        layout.addLayout(heading("Grammar", self._place, browse))
        layout.addLayout(row)
        layout.addWidget(self.text)

        browse.clicked.connect(self._browse)
        self.format.currentIndexChanged.connect(self._enable)
        self.text.cursorPositionChanged.connect(self._show_place)
        self._enable()

    def settings(self) -> dict[str, Any] | None:
        if (grammar_format := self.format.currentData()) is None:
            return None
        text = self.text.value()
        if grammar_format == "regex":
            text = text.removesuffix("\n")
        return {"format": grammar_format, "text": text} | self._options()

    def _options(self) -> dict[str, Any]:
        engine, strategy = self.engine.currentText(), self.strategy.currentText()
        return {"engine": engine, "strategy": strategy, "max_blanks": self._max_blanks}

    def fill(self, grammar: Grammar | None) -> None:
        self.format.setCurrentIndex(self.format.findData(grammar.format) if grammar else 0)
        if grammar:
            self.engine.setCurrentText(grammar.engine)
            self.strategy.setCurrentText(grammar.strategy)
            self._max_blanks = grammar.max_blanks
            self.text.set_value(grammar.text)

    def load(self, path: Path) -> None:
        try:
            settings = read_grammar(path) | self._options()
        except DecodescopeError as error:
            self.failed.emit(str(error))
        else:
            self.fill(Grammar.model_validate(settings))

    def _browse(self) -> None:
        patterns = " ".join(f"*.{name}" for name in GRAMMAR_FORMATS)
        name, _ = QFileDialog.getOpenFileName(self, "Open a grammar", "", f"Grammars ({patterns})")
        if name:
            self.load(Path(name))

    def _enable(self) -> None:
        for widget in (self.text, self.engine, self.strategy):
            widget.setEnabled(self.format.currentData() is not None)

    def _show_place(self) -> None:
        cursor = self.text.textCursor()
        self._place.setText(f"line {cursor.blockNumber() + 1}, column {cursor.columnNumber() + 1}")
