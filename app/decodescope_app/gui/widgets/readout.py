"""Says what is under the pointer, at once."""

import html
from collections.abc import Callable

from PySide6.QtCore import QEvent, QObject, QPoint
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QToolTip, QWidget

_SHOWN_MS = 60_000


class Readout(QObject):
    def __init__(self, widget: QWidget, lines_at: Callable[[QPoint], list[str]]) -> None:
        """The first of the lines is a heading. With none, nothing is shown."""
        super().__init__(widget)
        self._lines_at = lines_at
        widget.setMouseTracking(True)
        widget.installEventFilter(self)

    def eventFilter(self, widget: QObject, event: QEvent) -> bool:
        if isinstance(event, QMouseEvent) and event.type() == QEvent.Type.MouseMove:
            assert isinstance(widget, QWidget)
            lines = [] if event.buttons() else self._lines_at(event.position().toPoint())
            pointer = event.globalPosition().toPoint()
            QToolTip.showText(pointer, _as_html(lines), widget, msecShowTime=_SHOWN_MS)
        # Qt's own tooltip, which is empty, would take this one's place.
        return event.type() == QEvent.Type.ToolTip


def _as_html(lines: list[str]) -> str:
    if not lines:
        return ""
    heading, *rest = map(html.escape, lines)
    return f'<p style="white-space: pre">{"<br>".join([f"<b>{heading}</b>", *rest])}</p>'
