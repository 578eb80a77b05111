"""Consoles on which users' and models' text stays text."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from decodescope.errors import LAST_OUTPUT
from decodescope.formatting import visible
from decodescope.presentation.blocks import Block, FactList, Grid, Passage, SideBySide, Span
from decodescope.results.kinds import kind_of

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")]


def say(message: str) -> None:
    """One unbroken line on stderr. Only a server's last output may follow it."""
    first, mark, output = message.partition(LAST_OUTPUT)
    err.print(visible(first) + mark + visible(output, keep="\n"), soft_wrap=True)


def print_result(result: object, as_json: bool) -> None:
    kind = kind_of(result)
    if as_json:
        print_json(kind.as_json(result))
    else:
        print_blocks(kind.blocks(result))


def print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, allow_nan=False))


def print_blocks(blocks: Iterable[Block]) -> None:
    needs_gap = False
    for block in blocks:
        if needs_gap:
            out.print()
        # A heading stays with the block below it.
        needs_gap = not isinstance(block, Passage) or bool(block.lines) or block.is_warning
        match block:
            case FactList(facts):
                _print_facts(facts)
            case Grid(headings, rows):
                _print_table(headings, rows)
            case Passage():
                _print_passage(block)
            case SideBySide():
                _print_side_by_side(block)


def _print_passage(passage: Passage) -> None:
    if passage.title:
        out.print(visible(passage.title), style="bold")
    for line in passage.lines:
        text = visible(line, keep="\n\t" if passage.is_verbatim else "")
        style = "yellow" if passage.is_warning else "bold" if passage.is_lead else None
        out.print(text, style=style, soft_wrap=True)


def _print_side_by_side(block: SideBySide) -> None:
    out.print(visible(block.title), style="bold")
    table = Table(box=box.MINIMAL, show_edge=False, pad_edge=False, expand=True)
    for heading in block.headings:
        table.add_column(visible(heading), ratio=1, overflow="fold")
    before, after = block.texts
    table.add_row(_marked(before, "red underline"), _marked(after, "green underline"))
    out.print(table)


def _marked(spans: list[Span], style: str) -> Text:
    """Where there are no styles, as in a file, the marks are « and »."""
    whole = Text()
    for span in spans:
        text = visible(span.text, keep="\n")
        if not span.is_marked:
            whole.append(text)
        else:
            whole.append(text if out.color_system else f"«{text}»", style)
    return whole


def _print_facts(facts: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(visible(name), visible(value))
    out.print(table)


def _print_table(headings: list[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading in enumerate(headings):
        table.add_column(visible(heading), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(visible, row))
    out.print(table)
