"""Consoles on which users' and models' text stays text."""

from collections.abc import Iterable
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Option

from decodescope.formatting import visible

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")]


def say(message: str) -> None:
    """One unbroken line on stderr."""
    err.print(visible(message), soft_wrap=True)


def print_facts(facts: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(visible(name), visible(value))
    out.print(table)


def print_table(headings: list[str], rows: Iterable[Iterable[str]]) -> None:
    """The first column names each row, and the rest hold figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(visible, row))
    out.print(table)
