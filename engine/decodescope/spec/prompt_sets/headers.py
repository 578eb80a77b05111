"""Finds a table's header, which may stand below a title, and names the cells of the rows below."""

from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError, UnclearColumnError
from decodescope.formatting import plain_name
from decodescope.spec.prompt_sets.columns import shows_a_prompt
from decodescope.spec.prompt_sets.shapes import KNOWN

MAX_TITLE_ROWS = 30


class Header(NamedTuple):
    separator: str
    row: int
    cells: list[str]

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each separator."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def rows_below(
    header: Header, rows: Iterable[list[str]], path: Path, column: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those that are not blank, each with its place. A column with no name goes by its number."""
    names = [cell.strip() for cell in header.cells]
    plain = [plain_name(name) for name in names]
    if twice := [name for name in plain if name in _wanted(column) and plain.count(name) > 1]:
        raise DecodescopeError(f"{path} has two columns named {twice[0]}. Rename one.")
    names = [
        name if name and plain.index(plain[at]) == at else f"column {at + 1}"
        for at, name in enumerate(names)
    ]
    for number, cells in islice(enumerate(rows, 1), header.row, None):
        if "".join(cells).strip():
            named = dict(zip_longest(names, cells[: len(names)], fillvalue=""))
            beyond = enumerate(cells[len(names) :], len(names) + 1)
            yield (
                f"row {number}",
                named | {f"column {at}": cell for at, cell in beyond if cell.strip()},
            )


def likeliest_header(rows: list[Header], path: Path, column: str | None) -> Header:
    """The first row that names a prompt column, under the separator that shows the most names."""

    def named(header: Header) -> float:
        names = _wanted(column).intersection(map(plain_name, header.cells))
        # Alone, that word may as well be a title.
        return 0.5 if names == {"prompts"} else len(names)

    showing = [row for row in rows if shows_a_prompt(dict.fromkeys(row.cells, ""), column)]
    best = max(showing or rows, key=lambda row: (named(row), -row.row), default=None)
    if not best or not named(best):
        widest = max((row.cells for row in rows), key=len, default=[])
        raise UnclearColumnError(str(path), widest, column)
    first = min(showing, key=lambda row: (row.row, -named(row)), default=best)
    if first.row == best.row or named(first) > 1:
        return first
    between = (
        row for row in rows if row.separator == best.separator and first.row < row.row < best.row
    )
    if named(first) < 1 and not any("".join(row.cells).strip() for row in between):
        return best
    raise DecodescopeError(
        f"Rows {first.row} and {best.row} of {path} could each be its header. Delete the rows "
        "above the header; or, if there are none, add a column named id."
    )


def _wanted(column: str | None) -> set[str]:
    return KNOWN | {plain_name(column or "prompt")}
