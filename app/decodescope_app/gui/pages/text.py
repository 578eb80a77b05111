"""A report's sentences and tables as cards, in which users' and models' text stays text."""

import html
import math
from collections.abc import Sequence

from PySide6.QtGui import QFont, QPainter, QPaintEvent, QTextDocument, QTextOption
from PySide6.QtWidgets import QFrame

from decodescope.formatting import visible
from decodescope.presentation.blocks import Block, FactList, Grid, Passage, SideBySide, Span
from decodescope_app.gui.widgets.labels import sentence_as_html
from decodescope_app.gui.widgets.theme import LIGHT, fixed_font

_PADDING = 10
_MAX_ROWS = 60
_REMOVED, _ADDED = "#fbd9d6", "#cdeedd"


class TextCard(QFrame):
    """Unlike a label, it also wraps a line that has no spaces."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.setObjectName("note" if isinstance(block, Passage) and block.is_warning else "card")
        self.document = QTextDocument(self, documentMargin=_PADDING)
        font = QFont()
        font.setPixelSize(12)
        self.document.setDefaultFont(font)
        options = QTextOption()
        options.setWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.document.setDefaultTextOption(options)
        self.document.setDefaultStyleSheet(_style_sheet())
        self.document.setHtml(f"<body>{_as_html(block)}</body>")
        # The width at which nothing wraps.
        self.natural_width = math.ceil(self.document.idealWidth())

    def set_width(self, width: int) -> None:
        self.document.setTextWidth(width)
        self.setFixedWidth(width)
        self.setMinimumHeight(math.ceil(self.document.size().height()))

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        with QPainter(self) as painter:
            self.document.drawContents(painter)


def _style_sheet() -> str:
    fixed = f"font-family: '{fixed_font().family()}'; white-space: pre-wrap"
    return f"""
    body {{ color: {LIGHT.text}; }}
    p {{ margin: 3px 0; }}
    table {{ border-collapse: collapse; }}
    td, th {{ padding: 2px 6px; }}
    th {{ font-weight: 600; border-bottom: 1px solid {LIGHT.border}; }}
    code {{ background: {LIGHT.border}; }}
    .verbatim {{ {fixed}; font-size: 11px; }}
    .lead {{ font-size: 17px; font-weight: 600; }}
    .name {{ font-weight: 600; white-space: nowrap; padding-left: 0; }}
    """


def _as_html(block: Block) -> str:
    match block:
        case FactList(facts):
            rows = (
                f"<tr><td class=name>{_plain(name)}</td><td>{sentence_as_html(text)}</td></tr>"
                for name, text in facts.items()
            )
            return f"<table>{''.join(rows)}</table>"
        case Grid():
            return _table(block.headings, block.rows)
        case Passage() if block.is_verbatim:
            return _title(block.title) + _verbatim([Span("\n".join(block.lines), False)])
        case Passage() if block.is_lead:
            return f"<p class=lead>{sentence_as_html(' '.join(block.lines))}</p>"
        case Passage():
            lines = (f"<p>{sentence_as_html(line)}</p>" for line in block.lines)
            return _title(block.title) + "".join(lines)
        case SideBySide(title, headings, (before, after)):
            names = "".join(f"<th align=left width=50%>{_plain(name)}</th>" for name in headings)
            texts = f"<td>{_verbatim(before, _REMOVED)}</td><td>{_verbatim(after, _ADDED)}</td>"
            return f"{_title(title)}<table width=100%><tr>{names}</tr><tr>{texts}</tr></table>"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(
            f"<{tag} align={'right' if column else 'left'}>{_plain(text)}</{tag}>"
            for column, text in enumerate(texts)
        )

    body = "".join(
        f"<tr bgcolor={LIGHT.window if index % 2 else LIGHT.surface}>{cells('td', row)}</tr>"
        for index, row in enumerate(rows[:_MAX_ROWS])
    )
    more = len(rows) - _MAX_ROWS
    rest = f"<p>The Markdown report has {more:,} more rows.</p>" if more > 0 else ""
    return f"<table width=100%><tr>{cells('th', headings)}</tr>{body}</table>{rest}"


def _title(title: str) -> str:
    return f"<p><b>{_plain(title)}</b></p>" if title else ""


def _verbatim(spans: Sequence[Span], mark_colour: str = "") -> str:
    parts = []
    for span in spans:
        text = html.escape(visible(span.text, keep="\n\t").expandtabs(4)).replace("\n", "<br>")
        marked = f'<span style="background: {mark_colour}">{text}</span>'
        parts.append(marked if span.is_marked else text)
    return f"<div class=verbatim>{''.join(parts)}</div>"


def _plain(text: str) -> str:
    return html.escape(visible(text))
