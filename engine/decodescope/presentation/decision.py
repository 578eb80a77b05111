"""How every comparison opens: its answer, the sides next to each other, and what to keep."""

from collections.abc import Iterator
from typing import NamedTuple

from decodescope.errors import LAST_OUTPUT
from decodescope.presentation.blocks import Block, Grid, Passage


class Figure(NamedTuple):
    """One row of the table, with an entry for each side."""

    label: str
    cells: list[str]
    # For the plot, each with its label. Empty for a row that is not plotted.
    bars: list[tuple[float, str] | None]


class Decision(NamedTuple):
    sentence: str
    names: list[str]
    figures: list[Figure]
    # What was gained, whether the answers changed, and the like.
    remarks: list[str]
    # By their titles: the command to keep, and the last output of a server that failed.
    texts: dict[str, str]
    # Whether each side has a row, since there are too many for a column each.
    is_tall: bool = False

    @property
    def table(self) -> Grid:
        if self.is_tall:
            rows = zip(self.names, *(figure.cells for figure in self.figures), strict=True)
            return Grid(["", *(figure.label for figure in self.figures)], list(rows))
        return Grid(["", *self.names], [[figure.label, *figure.cells] for figure in self.figures])

    def blocks(self) -> Iterator[Block]:
        yield Passage([self.sentence], is_lead=True)
        if self.figures:
            yield self.table
        if self.remarks:
            yield Passage(self.remarks)
        for title, text in self.texts.items():
            yield Passage([text], title, is_verbatim=True)


def failure_texts(name: str, failure: str) -> dict[str, str]:
    problem, _, output = failure.partition(LAST_OUTPUT)
    return {f"{name}: {problem}": output or "It wrote nothing."}


def in_words(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def command_title(name: str, command: str) -> str:
    return f"The command for {name}" + ", with your port for {port}" * ("{port}" in command)
