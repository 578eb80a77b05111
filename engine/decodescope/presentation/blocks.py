"""What a report is made of, before it is laid out for a terminal or a page."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias


class FactList(NamedTuple):
    # Each fact's name and its sentence.
    facts: dict[str, str]


class Grid(NamedTuple):
    """The first column names each row, and the rest hold figures."""

    headings: list[str]
    rows: Sequence[Sequence[str]]
    # Whether its cells hold pieces of the model's outputs.
    quotes_outputs: bool = False


class Passage(NamedTuple):
    lines: Sequence[str] = ()
    title: str = ""
    is_warning: bool = False
    # Whether the lines are a model's text, whose own line breaks and tabs are shown as they are.
    is_verbatim: bool = False
    # Whether it is the answer with which its report opens.
    is_lead: bool = False


class Span(NamedTuple):
    text: str
    is_marked: bool


class SideBySide(NamedTuple):
    """Two texts of a model's, each with the parts marked that the other lacks."""

    title: str
    headings: tuple[str, str]
    texts: tuple[list[Span], list[Span]]


Block: TypeAlias = FactList | Grid | Passage | SideBySide
