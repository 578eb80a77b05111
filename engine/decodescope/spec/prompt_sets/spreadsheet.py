"""The rows of a CSV file as a spreadsheet saves it: any separator, and a title above the header."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError, UnclearColumnError
from decodescope.files import MAX_TEXT_LENGTH
from decodescope.spec.prompt_sets.columns import KNOWN, RowError, plain_name, shows_a_prompt

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 30


class _Header(NamedTuple):
    separator: str
    row: int
    cells: list[str]


def spreadsheet_rows(text: str, path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    if not text.strip():
        return
    header = _find_header(text, path, column)
    names = [cell.strip() for cell in header.cells]
    plain = [plain_name(name) for name in names]
    if twice := [name for name in plain if name in _wanted(column) and plain.count(name) > 1]:
        raise DecodescopeError(f"{path} has two columns named {twice[0]}. Rename one.")
    padded = all(cell.startswith(" ") for cell in header.cells[1:] or [""])
    number = 0
    try:
        rows = _reader(text, header.separator, strict=True, skipinitialspace=padded)
        for number, cells in enumerate(rows, 1):
            filled = [index for index, cell in enumerate(cells) if cell.strip()]
            if number <= header.row or not filled:
                continue
            if filled[-1] >= len(names):
                problem = "has more cells than the header. Put its text in double quotes."
                yield f"row {number}", RowError(problem)
            else:
                cells += [""] * (len(names) - len(cells))
                yield f"row {number}", {name: cells[at] for at, name in enumerate(names) if name}
    except csv.Error as error:
        raise DecodescopeError(
            f"Row {number + 1} of {path} is not CSV: {error}. Check its double quotes."
        ) from error


def _find_header(text: str, path: Path, column: str | None) -> _Header:
    rows = []
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            for number, cells in enumerate(islice(_reader(text, separator), _MAX_TITLE_ROWS), 1):
                rows.append(_Header(separator, number, cells))
    best = _likeliest(rows, path, column)
    if len(best.cells) > 1:
        return best
    # One column shows no separator, and a spreadsheet leaves the others unquoted in its text.
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            if all(len(cells) < 2 for cells in _reader(text, separator, strict=True)):
                return best._replace(separator=separator)
    return best


def _likeliest(rows: list[_Header], path: Path, column: str | None) -> _Header:
    """The first row that names a prompt column, under the separator that shows the most names."""

    def named(header: _Header) -> float:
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


def _reader(text: str, separator: str, **options: Any) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, **options)
