"""What is wrong with a run: a card for each finding, the most serious first."""

from collections.abc import Callable

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFrame, QHBoxLayout, QVBoxLayout, QWidget

from decodescope.analysis.findings import Finding
from decodescope.formatting import counted, format_duration
from decodescope_app.gui.widgets.basic import (
    Card,
    label,
    link_button,
    row_of,
    scrolled,
    with_tooltip,
)
from decodescope_app.gui.widgets.labels import Paragraph, sentence_as_html


class FindingCard(QFrame):
    def __init__(self, finding: Finding, buttons: list[QWidget]) -> None:
        super().__init__()
        self.setObjectName("finding")
        self.title = Paragraph(finding.title, "title")
        self.cost = label(format_duration(finding.cost_ms) if finding.cost_ms else "", "cost")
        with_tooltip(self.cost, "The time that it cost, summed over the requests.")
        self.message = Paragraph(sentence_as_html(finding.message))
        self.message.setTextFormat(Qt.TextFormat.RichText)
        heading = QHBoxLayout()
        heading.addWidget(self.title, 1)
        heading.addWidget(self.cost, alignment=Qt.AlignmentFlag.AlignTop)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(6, 4, 5, 5)
        layout.setSpacing(3)
        layout.addLayout(heading)
        layout.addWidget(self.message)
        if buttons:
            layout.addWidget(row_of(*buttons, None))


class FindingsView(Card):
    shown = Signal(object)
    tried = Signal(object)
    fixed = Signal()
    optimised = Signal()

    def __init__(self) -> None:
        super().__init__("Findings", "What is wrong with this run, the most serious first.")
        self.findings: list[Finding] = []
        self._list = QVBoxLayout(page := QWidget())
        self._list.setContentsMargins(0, 0, 3, 0)
        self._list.setSpacing(5)
        self._area = scrolled(page)
        self._area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.body.addWidget(self._area, 1)

    def height_for_all(self) -> int:
        """Once the cards have been laid out at its present width."""
        self._list.activate()
        return self.height() - self._area.height() + self._list.minimumSize().height() + 2

    def show_findings(self, findings: list[Finding]) -> None:
        self.findings = findings
        self.title.setText(counted(len(findings), "finding"))
        while item := self._list.takeAt(0):
            if widget := item.widget():
                widget.setParent(None)
        for finding in findings:
            self._list.addWidget(card := FindingCard(finding, self._buttons(finding)))
            card.show()
        self._list.addStretch(1)

    def _buttons(self, finding: Finding) -> list[QWidget]:
        buttons: list[QWidget] = []

        def add(text: str, explanation: str, act: Callable[[], None]) -> None:
            buttons.append(button := with_tooltip(link_button(text), explanation))
            button.setObjectName("action")
            button.clicked.connect(act)

        if finding.tokens or finding.requests:
            which = "tokens" if finding.tokens else "requests"
            add("Show", f"Go to the {which} that this is about.", lambda: self.shown.emit(finding))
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
