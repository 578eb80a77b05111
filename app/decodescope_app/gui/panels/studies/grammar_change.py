"""A changed grammar: how it differs from the user's, and a way to keep it."""

from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QSyntaxHighlighter, QTextCharFormat
from PySide6.QtWidgets import QPlainTextEdit, QPushButton

from decodescope.errors import DecodescopeError
from decodescope.files import write_text
from decodescope.formatting import visible
from decodescope.grammar.diffs import grammar_diff
from decodescope_app.gui.widgets.basic import Card, ask_where_to_save, row_of, with_tooltip
from decodescope_app.gui.widgets.labels import Paragraph, sentence_as_html
from decodescope_app.gui.widgets.theme import fixed_font, tint

_COLOURS = {"+": "#2ea043", "-": "#f85149"}


class _DiffColours(QSyntaxHighlighter):
    def highlightBlock(self, text: str) -> None:
        if colour := _COLOURS.get(text[:1]):
            look = QTextCharFormat()
            look.setBackground(tint(colour, 0.22))
            self.setFormat(0, self.currentBlock().length(), look)


class GrammarChange(Card):
    # With the suffix of its format, and its text.
    used = Signal(str, str)

    def __init__(self) -> None:
        super().__init__("The changed grammar", "Red lines were removed, and green lines added.")
        self._text = self._suffix = ""
        self.save = QPushButton("Save the grammar…")
        self.caption = Paragraph()
        self.class_edits = Paragraph()
        self.class_edits.setTextFormat(Qt.TextFormat.RichText)
        self.class_edits.hide()
        self.diff = QPlainTextEdit(readOnly=True)
        self.diff.setFont(fixed_font())
        self.diff.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self._colours = _DiffColours(self.diff.document())
        self.use = with_tooltip(
            QPushButton("Use this grammar"), "Put it in Settings, ready to run."
        )
        self.outcome = Paragraph(look="muted")
        self.outcome.hide()
        self.body.addWidget(self.class_edits)
        self.body.addWidget(self.caption)
        self.body.addWidget(self.diff, 1)
        self.body.addWidget(row_of(self.use, self.save, None))
        self.body.addWidget(self.outcome)
        self.body.addStretch()
        self.use.clicked.connect(self._use)
        self.save.clicked.connect(self._ask)

    def show_change(self, before: str, after: str, suffix: str, caption: str) -> None:
        """`suffix` is that of the file to save, such as .gbnf."""
        self._text, self._suffix = after, suffix.removeprefix(".")
        self.outcome.hide()
        self.title.setText("The changed grammar" if before != after else "No change")
        for widget in (self.diff, self.use, self.save):
            widget.setVisible(before != after)
        self.caption.setText("\n".join(map(visible, caption.split("\n"))))
        self.diff.setPlainText("\n".join(map(visible, grammar_diff(before, after))))

    def show_class_edits(self, edits: list[str]) -> None:
        items = "".join(f"<li>{sentence_as_html(edit)}</li>" for edit in edits)
        style = "margin-top: 0; margin-left: 14px; -qt-list-indent: 0"
        self.class_edits.setText(
            f'<b>What to edit in the pydantic classes</b><ul style="{style}">{items}</ul>'
        )
        self.class_edits.setVisible(bool(edits))

    def write(self, path: Path) -> None:
        try:
            write_text(self._text, path, overwrite=True)
            self._tell(f"Saved as {path.name}.")
        except DecodescopeError as error:
            self._tell(str(error))

    def _use(self) -> None:
        self.used.emit(self._suffix, self._text)
        self._tell("It is now the grammar under Settings. Press Run to try it.")

    def _tell(self, outcome: str) -> None:
        self.outcome.setText(visible(outcome))
        self.outcome.show()

    def _ask(self) -> None:
        if path := ask_where_to_save(self, "Save the grammar", "Grammars", f"fixed.{self._suffix}"):
            self.write(path)
