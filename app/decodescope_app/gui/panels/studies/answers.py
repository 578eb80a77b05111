"""Two sides' outputs beside each other, and the shares of a set that are valid or cut off."""

from collections.abc import Iterable

from PySide6.QtGui import QColor, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QComboBox, QGridLayout, QPlainTextEdit

from decodescope.formatting import visible
from decodescope.studies.answers.result import Answers, ShareChange
from decodescope.studies.answers.wording import (
    SHARE_COLUMNS,
    SHARE_LABELS,
    describe_output,
    format_share_change,
    mark_differences,
)
from decodescope_app.gui.widgets.basic import Card
from decodescope_app.gui.widgets.labels import Paragraph
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import ACCEPTED_COLOUR, Theme, fixed_font, tint


class TintedText(QPlainTextEdit):
    """A model's text, with a colour behind some of its stretches."""

    def __init__(self) -> None:
        super().__init__(readOnly=True, undoRedoEnabled=False)
        self.setFont(fixed_font())
        self.setMinimumHeight(70)
        # Where each stretch ends, as the document counts.
        self.ends: list[int] = []

    def show_stretches(self, stretches: Iterable[tuple[str, QColor | None]]) -> None:
        self.clear()
        self.ends, cursor = [], QTextCursor(self.document())
        cursor.beginEditBlock()
        for text, colour in stretches:
            look = QTextCharFormat()
            if colour is not None:
                look.setBackground(colour)
                # A line break would otherwise show no colour.
                text = text.replace("\n", "↵\n")
            cursor.insertText(visible(text, keep="\n"), look)
            self.ends.append(cursor.position())
        cursor.endEditBlock()
        self.moveCursor(QTextCursor.MoveOperation.Start)


class SharesView(Card):
    def __init__(self) -> None:
        super().__init__("All requests", "Each share has its 95% interval.")
        self.table = TextTable(SHARE_COLUMNS)
        self.body.addWidget(self.table)

    def show_shares(self, shares: dict[str, ShareChange]) -> None:
        self.table.clear()
        for name, change in shares.items():
            self.table.add_figures([SHARE_LABELS[name]], format_share_change(change))
        self.table.fit_height()
        self.setVisible(bool(shares))


class AnswersView(Card):
    def __init__(self, theme: Theme) -> None:
        super().__init__(
            "Outputs", "Words that are in only one of the two outputs are highlighted."
        )
        self._answers: Answers | None = None
        self._names = "", ""
        self._colours = tint(theme.error, 0.25), tint(ACCEPTED_COLOUR, 0.3)
        self.request = QComboBox(sizeAdjustPolicy=QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.headings = [Paragraph(look="muted") for _ in range(2)]
        self.texts = [TintedText(), TintedText()]
        self.end_heading_with(self.request)
        self.body.addLayout(grid := QGridLayout(), 1)
        for side, (heading, text) in enumerate(zip(self.headings, self.texts, strict=True)):
            text.setPlaceholderText("The output is empty.")
            grid.addWidget(heading, 0, side)
            grid.addWidget(text, 1, side)
            grid.setColumnStretch(side, 1)
        grid.setRowStretch(1, 1)
        self.request.activated.connect(self.show_pair)

    def show_answers(self, answers: Answers, names: tuple[str, str]) -> None:
        self._answers, self._names = answers, names
        self.request.clear()
        for pair in answers.outputs:
            self.request.addItem(f"Request {pair.request}: {'same' if pair.is_same else 'differs'}")
        self.request.setVisible(answers.requests > 1)
        self.show_pair(0)

    def show_pair(self, index: int) -> None:
        assert self._answers
        pair = self._answers.outputs[index]
        marked = mark_differences(pair.base.text, pair.variant.text)
        for side, output in enumerate((pair.base, pair.variant)):
            self.headings[side].setText(f"{visible(self._names[side])}: {describe_output(output)}")
            self.texts[side].show_stretches(
                (span.text, self._colours[side] if span.is_marked else None)
                for span in marked[side]
            )
