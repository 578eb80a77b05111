"""A comparison's answer: its sentence, the sides next to each other, and what to keep."""

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QFont, QPainter, QPaintEvent
from PySide6.QtWidgets import QApplication, QFrame, QVBoxLayout, QWidget

from decodescope.formatting import visible
from decodescope.presentation.decision import Decision, Figure
from decodescope_app.gui.widgets.basic import label, link_button, row_of
from decodescope_app.gui.widgets.labels import Paragraph, sentence_as_html
from decodescope_app.gui.widgets.tables.text_table import TextTable
from decodescope_app.gui.widgets.theme import SIDE_COLOURS, Theme, fixed_font, small_font

_ROW, _TITLE, _MARGIN, _VALUE, _LONGEST_NAME = 20, 24, 10, 96, 230
# One panel for each figure. A further row of them would no longer be seen at a glance.
_MOST_PANELS = 4
_COLUMN = 130
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter


class SideBars(QFrame):
    """A row for each side under its name, and a panel of bars for each figure."""

    def __init__(self, theme: Theme, decision: Decision) -> None:
        super().__init__()
        self.setObjectName("card")
        self._theme, self._names = theme, list(map(visible, decision.names))
        # Grey is for a baseline, and a ranking begins with its winner.
        self._first_colour = int(decision.is_tall)
        self.figures = [one for one in decision.figures if any(one.bars)][:_MOST_PANELS]
        self.setFixedHeight(2 * _MARGIN + _TITLE + _ROW * len(self._names))

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        with QPainter(self) as painter:
            painter.setFont(small_font())
            painter.setPen(QColor(self._theme.text))
            widest = max(map(painter.fontMetrics().horizontalAdvance, self._names))
            left = 2 * _MARGIN + min(widest, _LONGEST_NAME)
            for row, name in enumerate(self._names):
                self._write(painter, name, QRectF(_MARGIN, _top(row), left - _MARGIN, _ROW))
            width = (self.width() - left) / max(len(self.figures), 1)
            for column, figure in enumerate(self.figures):
                self._paint_figure(painter, figure, left + column * width, width - _MARGIN)

    def _paint_figure(self, painter: QPainter, figure: Figure, left: float, width: float) -> None:
        (bold := small_font()).setWeight(QFont.Weight.DemiBold)
        painter.setFont(bold)
        self._write(painter, figure.label, QRectF(left, _MARGIN, width, _TITLE))
        painter.setFont(small_font())
        largest = max(bar[0] for bar in figure.bars if bar)
        for row, bar in enumerate(figure.bars):
            if bar:
                length = max(1, (width - _VALUE) * bar[0] / largest)
                colour = QColor(SIDE_COLOURS[(row + self._first_colour) % len(SIDE_COLOURS)])
                painter.fillRect(QRectF(left, _top(row) + 3, length, _ROW - 6), colour)
                self._write(painter, bar[1], QRectF(left + length + 4, _top(row), _VALUE, _ROW))

    def _write(self, painter: QPainter, text: str, box: QRectF) -> None:
        cut = Qt.TextElideMode.ElideMiddle
        painter.drawText(box, _LEFT, painter.fontMetrics().elidedText(text, cut, int(box.width())))


def _top(row: int) -> int:
    return _MARGIN + _TITLE + row * _ROW


class DecisionView(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._theme = theme
        self.decision: Decision | None = None
        self._column = QVBoxLayout(self)
        self._column.setContentsMargins(0, 4, 0, 0)
        self._column.setSpacing(8)

    def show_decision(self, decision: Decision | None, facts: dict[str, str]) -> None:
        """The facts come last. They say how it was measured."""
        self.decision = decision
        while item := self._column.takeAt(0):
            if widget := item.widget():
                widget.setParent(None)
        self.setVisible(bool(decision))
        if not decision:
            return
        self._add_sentence(decision.sentence, "figure")
        if decision.figures:
            self._add_table(decision)
        if (bars := SideBars(self._theme, decision)).figures:
            self._column.addWidget(bars)
        for remark in decision.remarks:
            self._add_sentence(remark)
        for title, text in decision.texts.items():
            self._add_text(title, text)
        for name, text in facts.items():
            self._add_sentence(f"{name}: {text}", "muted")
        self._column.addStretch()

    def _add_sentence(self, text: str, look: str = "") -> None:
        self._column.addWidget(sentence := Paragraph(sentence_as_html(text), look))
        sentence.setTextFormat(Qt.TextFormat.RichText)

    def _add_table(self, decision: Decision) -> None:
        headings, rows, _ = decision.table
        table = TextTable(dict.fromkeys(map(visible, headings), ""))
        table.long_text_pixels = 2 * _LONGEST_NAME
        for name, *cells in rows:
            table.add_figures([visible(name)], cells)
        self._column.addWidget(table)
        table.ensurePolished()
        # Across a wide window, the figures would lie far from their names.
        table.setMaximumWidth(2 * _LONGEST_NAME + _COLUMN * len(headings))
        table.fit_height()

    def _add_text(self, title: str, text: str) -> None:
        (copy := link_button("Copy")).clicked.connect(
            lambda: QApplication.clipboard().setText(text)
        )
        self._column.addWidget(row_of(label(visible(title), "title"), copy, None))
        self._column.addWidget(lines := Paragraph(visible(text, keep="\n")))
        lines.setFont(fixed_font())
