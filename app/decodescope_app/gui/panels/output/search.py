"""A box that finds text in the outputs."""

from PySide6.QtCore import QEvent, Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QHBoxLayout, QLineEdit, QWidget

from decodescope.analysis.tokens.search import search
from decodescope.session.session import Session
from decodescope_app.gui.widgets.basic import label


class SearchBox(QWidget):
    token_found = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self.session: Session | None = None
        self.text = _Field(placeholderText="Find (Enter: next)")
        self.text.setFixedWidth(130)
        self.count = label(look="muted")
        self._match = 0
        row = QHBoxLayout(self)
        row.setContentsMargins(0, 0, 0, 0)
        row.addWidget(self.text)
        row.addWidget(self.count)
        self.text.textEdited.connect(lambda: self._go(0))
        self.text.returnPressed.connect(lambda: self._go(self._match + 1))
        self.text.escaped.connect(self._leave)
        self.hide()

    def begin(self) -> None:
        self.show()
        self.text.setFocus()
        self.text.selectAll()

    def _go(self, match: int) -> None:
        tokens = search(self.session, self.text.text()) if self.session else []
        self._match = match % max(1, len(tokens))
        self.count.setText(f"{self._match + 1:,} of {len(tokens):,}" if tokens else "no match")
        if tokens:
            self.token_found.emit(tokens[self._match])

    def _leave(self) -> None:
        self.window().setFocus()
        self.hide()


class _Field(QLineEdit):
    escaped = Signal()

    def event(self, event: QEvent) -> bool:
        # Escape would otherwise stop the run.
        if isinstance(event, QKeyEvent) and event.key() == Qt.Key.Key_Escape:
            event.accept()
            if event.type() == QEvent.Type.KeyPress:
                self.escaped.emit()
            return True
        return super().event(event)
