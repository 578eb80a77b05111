"""Lays tokens out as wrapped lines of text, and keeps that layout as more arrive."""

import codecs
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from decodescope.formatting import visible
from decodescope.session.records import Table
from decodescope.session.session import Session


class TextRun(NamedTuple):
    """The part of one token that lies on one line."""

    token: int
    text: str
    left: float
    width: float
    # Drafts that were rejected at the token's place, and are no part of the output.
    rejected: bool


@lru_cache(2**16)
def _lines(text: str) -> list[str]:
    return visible(text.replace("\t", "    "), keep="\n").split("\n")


class TokenText:
    def __init__(self, width: float, measure: Callable[[str], float]) -> None:
        self.width = width
        self.lines: list[list[TextRun]] = [[]]
        # The line on which each token ends.
        self.line_of: list[int] = []
        self._measure = measure
        self._left = 0.0
        # A character may be split between tokens; it goes to the one that completes it.
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def extend(self, session: Session, token_ids: Table, rejected: dict[int, Table]) -> None:
        """`rejected` are the drafts to show before some tokens, by their places in the output."""
        for token_id in token_ids[len(self.line_of) :].tolist():
            if (drafts := rejected.get(len(self.line_of))) is not None:
                text = b"".join(map(session.piece, drafts)).decode(errors="replace")
                self._place(visible(text.replace("\n", "↵"))[:40], rejected=True)
            text = self._decoder.decode(session.piece(token_id))
            *ended, rest = _lines(text)
            for part in ended:
                self._place(f"{part}↵")
                self._break()
            if rest or not ended:
                self._place(rest)
            self.line_of.append(len(self.lines) - (1 if self.lines[-1] else 2))

    def token_at(self, line: int, x: float) -> int | None:
        runs = self.lines[line] if 0 <= line < len(self.lines) else []
        return next((run.token for run in runs if run.left <= x < run.left + run.width), None)

    def _place(self, text: str, rejected: bool = False) -> None:
        # A token with no text of its own still needs a place to be clicked.
        width = max(self._measure(text), 3)
        if self._left + width > self.width and self._left:
            self._break()
        self.lines[-1].append(TextRun(len(self.line_of), text, self._left, width, rejected))
        self._left += width

    def _break(self) -> None:
        self.lines.append([])
        self._left = 0.0
