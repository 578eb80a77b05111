"""A box that finds text in the outputs, and then in a server's requests."""

from contextlib import suppress
from functools import partial

from PySide6.QtCore import QEvent, Qt, QTimer, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QHBoxLayout, QLineEdit, QWidget

from decodescope.analysis.tokens.search import search
from decodescope.errors import StoppedError
from decodescope.presentation.request import find_in_requests
from decodescope.session.session import Session
from decodescope_app.gui.widgets.basic import label
from decodescope_app.gui.widgets.waiting import wait_for

_PAUSE_MS, _QUICK_BYTES = 400, 5_000_000


class SearchBox(QWidget):
    token_found = Signal(int)
    # With the title of the page that shows it.
    request_found = Signal(int, str)

    def __init__(self) -> None:
        super().__init__()
        self.session: Session | None = None
        self.text = _Field(placeholderText="Find (Enter: next)")
        self.text.setFixedWidth(130)
        self.count = label(look="muted")
        self._match = 0
        # Reading every request takes a while, so that waits for a pause in the typing.
        self._pause = QTimer(self, singleShot=True, interval=_PAUSE_MS)
        self._pause.timeout.connect(lambda: self._go(0))
        self._in_requests: tuple[object, list[tuple[int, str]]] = None, []
        row = QHBoxLayout(self)
        row.setContentsMargins(0, 0, 0, 0)
        row.addWidget(self.text)
        row.addWidget(self.count)
        self.text.textEdited.connect(self._edited)
        self.text.returnPressed.connect(self._next)
        self.text.escaped.connect(self._leave)
        self.hide()

    def use(self, session: Session | None) -> None:
        if not (session and self.session and session.info.started == self.session.info.started):
            self.count.clear()
        self.session = session

    def begin(self) -> None:
        self.show()
        self.text.setFocus()
        self.text.selectAll()

    def _edited(self) -> None:
        session = self.session
        if session and session.text_sizes[session.tables["sends"]["body"]].sum() > _QUICK_BYTES:
            self._pause.start()
        else:
            self._go(0)

    def _next(self) -> None:
        self._go(0 if self._pause.isActive() else self._match + 1)

    def _go(self, match: int) -> None:
        self._pause.stop()
        tokens = search(self.session, self.text.text()) if self.session else []
        requests = self._requests()
        count = len(tokens) + len(requests)
        self._match = match % max(1, count)
        self.count.setText(f"{self._match + 1:,} of {count:,}" if count else "no match")
        if self._match < len(tokens):
            self.token_found.emit(tokens[self._match])
        elif requests:
            self.request_found.emit(*requests[self._match - len(tokens)])

    def _requests(self) -> list[tuple[int, str]]:
        session, text = self.session, self.text.text()
        if not session or not session.tables["sends"]["body"].any():
            return []
        if (wanted := (session.info.started, len(session.requests), text)) != self._in_requests[0]:
            found: list[tuple[int, str]] = []
            with suppress(StoppedError):
                found = wait_for(self, "Searching", partial(find_in_requests, session, text))
            self._in_requests = wanted, found
        return self._in_requests[1]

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
