"""The ranked list of what is wrong with a run."""

import html
from collections.abc import Callable

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QVBoxLayout, QWidget

from decodescope.analysis.findings import Finding
from decodescope.formatting import counted
from decodescope.presentation.breakdown import heading_of
from decodescope_app.gui.widgets.basic import Card, link_button, row_of, scrolled, with_tooltip
from decodescope_app.gui.widgets.labels import Paragraph, sentence_as_html

_BUTTONS_HEIGHT = 22


class FindingsView(Card):
    shown = Signal(object)
    tried = Signal(object)
    fixed = Signal()
    optimised = Signal()

    def __init__(self) -> None:
        super().__init__("Findings", "What is wrong with this run, the most serious first.")
        self.setObjectName("findings")
        self.findings: list[Finding] = []
        self._list = QVBoxLayout(page := QWidget())
        self._list.setContentsMargins(0, 0, 3, 0)
        self._list.setSpacing(1)
        self._area = scrolled(page)
        self._area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.body.addWidget(self._area, 1)

    def height_for_all(self) -> int:
        """At its present width, and as if it had a scroll bar."""
        page = self._area.widget()
        assert page
        width = self._area.width() - self._area.verticalScrollBar().sizeHint().width() - 3
        sentences = sum(text.heightForWidth(width) for text in page.findChildren(Paragraph))
        return (
            self.height() - self._area.height() + sentences + _BUTTONS_HEIGHT * len(self.findings)
        )

    def show_findings(self, findings: list[Finding]) -> None:
        self.findings = findings
        self.title.setText(counted(len(findings), "finding"))
        while item := self._list.takeAt(0):
            if widget := item.widget():
                widget.setParent(None)
        for rank, finding in enumerate(findings, 1):
            number = f"{rank}. " if len(findings) > 1 else ""
            heading = f"<b>{html.escape(number + heading_of(finding))}</b><br>"
            self._list.addWidget(message := Paragraph(heading + sentence_as_html(finding.message)))
            message.setTextFormat(Qt.TextFormat.RichText)
            self._list.addWidget(row_of(*self._buttons(finding), None))
        self._list.addStretch(1)

    def _buttons(self, finding: Finding) -> list[QWidget]:
        buttons: list[QWidget] = []

        def add(text: str, explanation: str, act: Callable[[], None]) -> None:
            buttons.append(button := with_tooltip(link_button(text), explanation))
            button.clicked.connect(act)

        if finding.tokens or finding.requests:
            which = "tokens" if finding.tokens else "requests"
            add("Show", f"List the {which} that this is about.", lambda: self.shown.emit(finding))
        if finding.fixes_the_grammar:
            hint = "Apply every patch, and run it again until the outputs are valid."
            add("Fix the grammar", hint, lambda: self.fixed.emit())
        if finding.can_be_tried:
            cure = " and with ".join(finding.variants or ["the cure"])
            hint = f"Run it again with {cure}, and compare."
            add("Try it", hint, lambda: self.tried.emit(finding))
        if finding.can_optimise:
            hint = "Rewrite the grammar to be faster, without changing the texts that it accepts."
            add("Optimise", hint, lambda: self.optimised.emit())
        return buttons
