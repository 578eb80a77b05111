"""The rows of a table as a spreadsheet saves it in text: any separator, and a title above it."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_TEXT_LENGTH, OnShareRead, text_lines
from decodescope.formatting import excerpt, plain_name
from decodescope.spec.prompt_sets.columns import shows_a_prompt
from decodescope.spec.prompt_sets.headers import (
    MAX_TITLE_ROWS,
    Header,
    likeliest_header,
    rows_below,
)
from decodescope.spec.prompt_sets.row import RowError

_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"\s*-?\d[\d.,]*\s*")
_NAME = re.compile(r"\s*[\w./:#-]+\s*")


def spreadsheet_rows(
    path: Path, column: str | None, report: OnShareRead
) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    header = _find_header(path, column)
    if _quotes_nothing(path, header):
        rows = _split_on_tabs(text_lines(path, report))
    else:
        rows = _quoted_rows(path, header, report)
    for place, cells in rows_below(header, rows, path, column):
        if len(cells) > len(header.cells):
            yield place, RowError("has more cells than the header. Put its text in double quotes.")
        else:
            yield place, cells


def is_header(line: str) -> bool:
    """Of a text file, which otherwise has a prompt on each line."""
    line = line.strip()[:1000]
    for separator in _SEPARATORS:
        names = [plain_name(cell).strip('"') for cell in line.split(separator)]
        # A sentence can have such a word between two commas.
        are_names = separator == "\t" or (" " not in line and all(map(str.isidentifier, names)))
        if are_names and shows_a_prompt(dict.fromkeys(names, ""), None):
            return True
    return False


def _quoted_rows(path: Path, header: Header, report: OnShareRead) -> Iterator[list[str]]:
    number = 0
    try:
        for number, cells in enumerate(_strict_reader(text_lines(path, report), header), 1):
            if number > header.row and (cell := _swallowing_cell(cells, header)):
                opening, line_count = excerpt(cell.partition("\n")[0], 40), cell.count("\n") + 1
                raise DecodescopeError(
                    f'In row {number} of {path}, the double quote that begins "{opening} joins '
                    f"{line_count:,} lines that each look like a row. If it is part of the text, "
                    "double it and put the cell in double quotes. If those lines are one cell, "
                    "save the file as .xlsx or .jsonl."
                )
            yield cells
    except csv.Error as error:
        raise DecodescopeError(
            f"Row {number + 1} of {path} is not CSV: {error}. Check its double quotes."
        ) from error


def _quotes_nothing(path: Path, header: Header) -> bool:
    """Most programs that write tabs quote nothing, so there a quote that makes no sense is text."""
    if header.separator != "\t":
        return False
    with suppress(csv.Error):
        for _ in _strict_reader(text_lines(path), header):
            pass
        return False
    rows = islice(_split_on_tabs(text_lines(path)), header.row, None)
    return all(len(cells) == len(header.cells) for cells in rows if "".join(cells).strip())


def _split_on_tabs(lines: Iterator[str]) -> Iterator[list[str]]:
    return (line.removesuffix("\n").split("\t") for line in lines)


def _strict_reader(lines: Iterator[str], header: Header) -> Iterator[list[str]]:
    return csv.reader(
        lines, delimiter=header.separator, strict=True, skipinitialspace=header.is_padded
    )


def _find_header(path: Path, column: str | None) -> Header:
    rows = []
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            top = islice(csv.reader(text_lines(path), delimiter=separator), MAX_TITLE_ROWS)
            for number, cells in enumerate(top, 1):
                rows.append(Header(separator, number, cells))
    best = likeliest_header(rows, path, column)
    if len(best.cells) > 1:
        return best
    # One column shows no separator, and a spreadsheet leaves the others unquoted in its text.
    for separator in _SEPARATORS:
        header = best._replace(separator=separator)
        with suppress(csv.Error):
            if all(len(cells) < 2 for cells in _strict_reader(text_lines(path), header)):
                return header
    return best._replace(separator="\t") if ".tsv" in path.name.lower() else best


def _swallowing_cell(cells: list[str], header: Header) -> str | None:
    """The cell whose lines would each be a row, if its quotes were stray. Both are valid CSV."""
    # With one column, any line would be a row, so its look tells nothing.
    if len(header.cells) < 2:
        return None
    for at, cell in enumerate(cells):
        if "\n" not in cell:
            continue
        rows = [line.split(header.separator) for line in cell.split("\n")]
        rows[0] = cells[:at] + rows[0]
        rows[-1] += cells[at + 1 :]
        rows = [row for row in rows if "".join(row).strip()]
        if len(rows) > 1 and all(_is_like(row, rows[0], at, header) for row in rows):
            return cell
    return None


def _is_like(row: list[str], first: list[str], quoted_column: int, header: Header) -> bool:
    if len(row) != len(header.cells):
        return False
    # In a sentence, a space follows the comma.
    is_prose = any(cell.startswith(" ") for cell in row[1:]) and not header.is_padded
    if is_prose and header.separator != "\t":
        return False
    # A line of code has commas or tabs too, but no id before them.
    if quoted_column and _NAME.fullmatch(first[0]) and not _NAME.fullmatch(row[0]):
        return False
    return all(
        bool(_NUMBER.fullmatch(cell)) == bool(_NUMBER.fullmatch(other))
        for at, (cell, other) in enumerate(zip(row, first, strict=True))
        if at != quoted_column and cell.strip() and other.strip()
    )
