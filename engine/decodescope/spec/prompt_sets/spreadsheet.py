"""The rows of a table as a spreadsheet saves it: any separator, and a title above the header."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook

from decodescope.errors import DecodescopeError, UnclearColumnError, first_line
from decodescope.files import MAX_FILE_LENGTH, MAX_TEXT_LENGTH, over_the_limit
from decodescope.formatting import listed
from decodescope.spec.groups.prompts import MAX_PROMPTS
from decodescope.spec.prompt_sets.columns import shows_a_prompt
from decodescope.spec.prompt_sets.row import RowError, plain_name
from decodescope.spec.prompt_sets.shapes import KNOWN

_SEPARATORS = ",;\t|"
# More than a workbook can have, since many may be empty.
_MAX_ROWS = 1_100_000
_MAX_TITLE_ROWS = 30
_FAILED_CELL = re.compile(
    rb'<c r="(\w+)"(?:[^>]* t="e"|(?![^>]* t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>|</c>))'
)


class _Header(NamedTuple):
    separator: str
    row: int
    cells: list[str]


def spreadsheet_rows(text: str, path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    if not text.strip():
        return iter(())
    header = _find_header(text, path, column)
    padded = all(cell.startswith(" ") for cell in header.cells[1:] or [""])
    rows: list[list[str]] = []
    try:
        rows.extend(
            islice(_reader(text, header.separator, strict=True, skipinitialspace=padded), _MAX_ROWS)
        )
    except csv.Error as error:
        # Most programs that write tabs quote nothing, so there a quote is text.
        plain = [line.split("\t") for line in text.split("\n")]
        widths = {len(cells) for cells in plain[header.row :] if "".join(cells).strip()}
        if header.separator != "\t" or widths != {len(header.cells)}:
            raise DecodescopeError(
                f"Row {len(rows) + 1} of {path} is not CSV: {error}. Check its double quotes."
            ) from error
        rows = plain
    return _below(header, rows, path, column)


def workbook_rows(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    """Of the one sheet that has a header of prompts."""
    tables, unclear = {}, []
    for name, rows in _sheets(path).items():
        top = [_Header("", number, cells) for number, cells in enumerate(rows[:_MAX_TITLE_ROWS], 1)]
        try:
            tables[name] = _likeliest(top, path, column), rows
        except UnclearColumnError as error:
            unclear.append(error)
    if len(tables) > 1:
        raise DecodescopeError(
            f"{path} has prompts on the sheets {listed(list(tables))}. Save one of them as a "
            "file of its own."
        )
    if unclear and not tables:
        raise unclear[0]
    for header, rows in tables.values():
        yield from _below(header, rows, path, column)


def begins_with_a_header(text: str) -> bool:
    """Of a text file, which otherwise has a prompt on each line."""
    line = text.lstrip()[:1000].partition("\n")[0]
    for separator in _SEPARATORS:
        names = [plain_name(cell).strip('"') for cell in line.split(separator)]
        # A sentence can have such a word between two commas.
        are_names = separator == "\t" or (" " not in line and all(map(str.isidentifier, names)))
        if are_names and shows_a_prompt(dict.fromkeys(names, ""), None):
            return True
    return False


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    """Those that are not empty, with each cell as text."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_LENGTH:
                raise over_the_limit(path, MAX_FILE_LENGTH, "bytes")
            _refuse_failed_formulas(archive, path)
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False, nrows=_MAX_ROWS
            )
            for name in book.sheet_names
        }
    except (OSError, zipfile.BadZipFile, CalamineError) as error:
        raise DecodescopeError(f"Cannot read {path} as a workbook: {first_line(error)}") from error
    return {
        name: [list(map(_as_text, row)) for row in rows] for name, rows in sheets.items() if rows
    }


def _refuse_failed_formulas(archive: zipfile.ZipFile, path: Path) -> None:
    """The library reads such a cell as an empty one."""
    sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/sheet"))
    for name in sheets:
        if failed := _FAILED_CELL.search(archive.read(name)):
            raise DecodescopeError(
                f"In {path}, the cell {failed[1].decode()} holds an error, or a formula that was "
                "never calculated. Fix it in a spreadsheet, and save the file again."
            )


def _as_text(cell: object) -> str:
    # A workbook holds every number as a float.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _below(
    header: _Header, rows: list[list[str]], path: Path, column: str | None
) -> Iterator[tuple[str, Any]]:
    names = [cell.strip() for cell in header.cells]
    plain = [plain_name(name) for name in names]
    if twice := [name for name in plain if name in _wanted(column) and plain.count(name) > 1]:
        raise DecodescopeError(f"{path} has two columns named {twice[0]}. Rename one.")
    if len(rows) >= _MAX_ROWS:
        raise over_the_limit(path, MAX_PROMPTS, "prompts")
    names = [
        name if name and plain.index(plain[at]) == at else f"column {at + 1}"
        for at, name in enumerate(names)
    ]
    for number, cells in enumerate(rows[header.row :], header.row + 1):
        if "".join(cells[len(names) :]).strip():
            problem = "has more cells than the header. Put its text in double quotes."
            yield f"row {number}", RowError(problem)
        elif "".join(cells).strip():
            yield f"row {number}", dict(zip_longest(names, cells[: len(names)], fillvalue=""))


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
    return best._replace(separator="\t") if ".tsv" in path.name.lower() else best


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
