"""A changed grammar: how it differs from the user's, and a way to keep it."""

from pathlib import Path

from PySide6.QtGui import QSyntaxHighlighter, QTextCharFormat
from PySide6.QtWidgets import QFileDialog, QPlainTextEdit, QPushButton

from decodescope.errors import DecodescopeError
from decodescope.files import write_text
from decodescope.formatting import visible
from decodescope.grammar.diffs import grammar_diff
from decodescope_app.gui.widgets.basic import Card, label, shrinkable
from decodescope_app.gui.widgets.theme import fixed_font, tint

_COLOURS = {"+": "#2ea043", "-": "#f85149"}


class _DiffColours(QSyntaxHighlighter):
    def highlightBlock(self, text: str) -> None:
        if colour := _COLOURS.get(text[:1]):
            look = QTextCharFormat()
            look.setBackground(tint(colour, 0.22))
            self.setFormat(0, self.currentBlock().length(), look)


class GrammarChange(Card):
    def __init__(self) -> None:
        super().__init__("The changed grammar", "Red lines were taken out, and green ones put in.")
        self._text = self._suffix = ""
        self.save = QPushButton("Save the grammar…")
        self.caption = shrinkable(label(wrap=True))
        self.diff = QPlainTextEdit(readOnly=True)
        self.diff.setFont(fixed_font())
        self.diff.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self._colours = _DiffColours(self.diff.document())
        self.end_heading_with(self.save)
        self.body.addWidget(self.caption)
        self.body.addWidget(self.diff, 1)
        self.save.clicked.connect(self._ask)

    def show_change(self, before: str, after: str, suffix: str, caption: str) -> None:
        """`suffix` is that of the file to save, such as .gbnf."""
        self._text, self._suffix = after, suffix.removeprefix(".")
        self.title.setText("The changed grammar")
        self.save.setEnabled(before != after)
        self.caption.setText("\n".join(map(visible, caption.split("\n"))))
        self.diff.setPlainText("\n".join(map(visible, grammar_diff(before, after))))

    def write(self, path: Path) -> None:
        try:
            write_text(self._text, path, overwrite=True)
            self.title.setText(f"The changed grammar, saved as {visible(path.name)}")
        except DecodescopeError as error:
            self.title.setText(visible(str(error)))

    def _ask(self) -> None:
        dialog = QFileDialog(self, "Save the grammar", "", f"Grammars (*.{self._suffix})")
        # This mode asks before a file is replaced.
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setDefaultSuffix(self._suffix)
        dialog.selectFile(f"mended.{self._suffix}")
        if dialog.exec():
            self.write(Path(dialog.selectedFiles()[0]))
        dialog.deleteLater()
