"""An editor that gives back exactly the text that it was given."""

from PySide6.QtWidgets import QPlainTextEdit


class TextEditor(QPlainTextEdit):
    def __init__(self, hint: str) -> None:
        super().__init__(placeholderText=hint, tabChangesFocus=True)
        self.setMinimumHeight(52)
        # A dropped file is for the window, and not its name for the text.
        self.setAcceptDrops(False)
        self._given = self._given_as_shown = ""

    def value(self) -> str:
        shown = self._shown()
        # Qt rewrites line ends, and other tokens would make another run.
        return self._given if shown == self._given_as_shown else shown

    def set_value(self, text: str) -> None:
        """As an edit, so that Undo brings back what the user had typed."""
        cursor = self.textCursor()
        cursor.select(cursor.SelectionType.Document)
        cursor.insertText(text)
        self.moveCursor(cursor.MoveOperation.Start)
        self._given, self._given_as_shown = text, self._shown()

    def _shown(self) -> str:
        # `toPlainText` would turn no-break spaces into spaces.
        return self.document().toRawText().replace("\u2029", "\n").replace("\u2028", "\n")
