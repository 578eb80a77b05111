"""Text that is never cut off: it wraps, or it ends in an ellipsis and has the rest in a tooltip."""

import html
from collections.abc import Sequence

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QResizeEvent, QShowEvent
from PySide6.QtWidgets import QFrame, QHBoxLayout, QLabel, QSizePolicy, QWidget

from decodescope.formatting import CODE_SPAN, visible
from decodescope_app.gui.widgets.basic import tooltip
from decodescope_app.gui.widgets.theme import fixed_font


def sentence_as_html(text: str) -> str:
    """What it has between backticks is set as code, and nothing else in it is markup."""
    style = f"font-family: '{fixed_font().family()}'; white-space: pre-wrap"
    code = f'<code style="{style}">'
    return CODE_SPAN.sub(lambda match: f"{code}{match[1]}</code>", html.escape(visible(text)))


class Paragraph(QLabel):
    """Wraps, and insists on the height that this takes. In a splitter, a plain label does not."""

    def __init__(self, text: str = "", look: str = "") -> None:
        super().__init__(text, textFormat=Qt.TextFormat.PlainText, wordWrap=True)
        self.setObjectName(look)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)

    def hasHeightForWidth(self) -> bool:
        # A scroll area would then give every plot beside it the height that it prefers.
        return False

    def minimumSizeHint(self) -> QSize:
        # Until it is laid out, it has no width to go by.
        height = self.heightForWidth(self.width()) if self.isVisible() else 0
        return QSize(min(super().minimumSizeHint().width(), 160), max(height, 0))

    def sizeHint(self) -> QSize:
        return self.minimumSizeHint()

    def showEvent(self, event: QShowEvent) -> None:
        self.updateGeometry()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if event.size().width() != event.oldSize().width():
            self.updateGeometry()


class Legend(Paragraph):
    """It wraps between entries, and within one only if that is a sentence."""

    def __init__(self) -> None:
        super().__init__(look="muted")
        self.setTextFormat(Qt.TextFormat.RichText)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.NoTextInteraction)
        self._entries: Sequence[tuple[str | None, str]] = ()

    def show_entries(self, entries: Sequence[tuple[str | None, str]]) -> None:
        """Each entry is a colour, if it has one, and its text."""
        if entries == self._entries:
            return
        self._entries, parts = entries, []
        for colour, text in entries:
            swatch = f'<span style="color: {colour}">■</span>&nbsp;' if colour else ""
            words = html.escape(visible(text))
            parts.append(swatch + (words.replace(" ", "&nbsp;") if len(text) < 22 else words))
        self.setText("&nbsp; ".join(parts))


class ElidedLabel(QLabel):
    """One line of the user's or the model's text, which may be of any length."""

    def __init__(self, look: str = "", cut: Qt.TextElideMode = Qt.TextElideMode.ElideRight) -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText)
        self.setObjectName(look)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self._cut, self._whole = cut, ""

    def show_text(self, text: str) -> None:
        if text != self._whole:
            self._whole = text
            self.setToolTip(text and tooltip(text))
            self._elide()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._elide()

    def _elide(self) -> None:
        self.setText(self.fontMetrics().elidedText(self._whole, self._cut, self.width()))


class FactsCard(QFrame):
    """A few named sentences, with a control beside them."""

    def __init__(self, control: QWidget | None = None) -> None:
        super().__init__()
        self.setObjectName("card")
        self._label = Paragraph()
        self._label.setTextFormat(Qt.TextFormat.RichText)
        self._text = ""
        row = QHBoxLayout(self)
        row.setContentsMargins(8, 5, 8, 5)
        row.addWidget(self._label, 1)
        if control:
            row.addWidget(control, alignment=Qt.AlignmentFlag.AlignTop)

    def text(self) -> str:
        return self._text

    def show_facts(self, facts: dict[str, str], otherwise: str = "", lead: str = "") -> None:
        """The fact named `lead` is the answer, and is set large."""
        self._text = "\n".join(f"{name}: {value}" for name, value in facts.items()) or otherwise
        lines = []
        for name, text in facts.items():
            line = f"<b>{html.escape(name)}</b> &nbsp;{sentence_as_html(text)}"
            lines.append(f'<span style="font-size: 17px">{line}</span>' if name == lead else line)
        self._label.setText("<br>".join(lines) or html.escape(visible(otherwise)))
