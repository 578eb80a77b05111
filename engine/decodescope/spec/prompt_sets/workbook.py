"""The rows of an Excel workbook. They are streamed, so a stray cell far away costs nothing."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError, StoppedError, UnclearColumnError, first_line
from decodescope.files import MAX_FILE_LENGTH, OnShareRead, over_the_limit
from decodescope.formatting import listed
from decodescope.spec.prompt_sets.headers import (
    MAX_TITLE_ROWS,
    Header,
    likeliest_header,
    rows_below,
)

_ROWS_A_REPORT = 200
_FAILED_CELL = re.compile(
    rb'<c r="(\w+)"(?:[^>]* t="e"|(?![^>]* t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>|</c>))'
)
# How a workbook spells a control character, such as a carriage return.
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")


def workbook_rows(path: Path, column: str | None, report: OnShareRead) -> Iterator[tuple[str, Any]]:
    """Of the one sheet that has a header of prompts."""
    # Slow to import, and only this format needs it.
    import openpyxl  # type: ignore[import-untyped]

    try:
        _check_archive(path)
        # It warns of each feature that it would lose in saving the file.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            row_counts = {sheet.title: sheet.max_row or 0 for sheet in book.worksheets}
            with closing(book):
                for header, sheet in _sheet_of_prompts(book.worksheets, path, column):
                    rows = rows_below(header, _text_rows(sheet), path, column)
                    for done, row in enumerate(rows):
                        if not done % _ROWS_A_REPORT:
                            report(done / max(row_counts[sheet.title], done + 1))
                        yield row
    except (DecodescopeError, StoppedError):
        raise
    except Exception as error:
        # The library has no exception of its own for a damaged file.
        raise _unreadable(path, first_line(error).rstrip(".")) from error


def _unreadable(path: Path, cause: str) -> DecodescopeError:
    return DecodescopeError(
        f"Cannot read {path} as a workbook: {cause}. Save it again as an Excel Workbook, or as CSV."
    )


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_LENGTH:
            raise over_the_limit(path, MAX_FILE_LENGTH, "bytes")
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/sheet"))
        for name in sheets:
            # The library reads such a cell as an empty one, or as text.
            if failed := _FAILED_CELL.search(archive.read(name)):
                raise DecodescopeError(
                    f"In {path}, the cell {failed[1].decode()} holds an error, or a formula that "
                    "was never calculated. Fix it in a spreadsheet, and save the file again."
                )


def _sheet_of_prompts(
    sheets: list[Any], path: Path, column: str | None
) -> list[tuple[Header, Any]]:
    """With its header. The list is empty if all the sheets are."""
    if not sheets:
        raise _unreadable(path, "no sheet of it can be read")
    tables, unclear = [], []
    for sheet in sheets:
        top = enumerate(islice(_text_rows(sheet), MAX_TITLE_ROWS), 1)
        headers = [Header("", number, cells) for number, cells in top]
        try:
            tables.append((likeliest_header(headers, path, column), sheet))
        except UnclearColumnError as error:
            unclear += [error] if error.columns else []
    if len(tables) > 1:
        titles = listed([sheet.title for _, sheet in tables])
        raise DecodescopeError(
            f"{path} has prompts on the sheets {titles}. Save one of them as a file of its own."
        )
    if unclear and not tables:
        raise unclear[0]
    return tables


def _text_rows(sheet: Any) -> Iterator[list[str]]:
    # Otherwise each row is padded or cut to the size that the file claims, which may be wrong.
    sheet.reset_dimensions()
    return (list(map(_as_text, row)) for row in sheet.iter_rows(values_only=True))


def _as_text(cell: object) -> str:
    if isinstance(cell, str):
        return _ESCAPED.sub(lambda escape: chr(int(escape[1], 16)), cell)
    # A workbook may hold a whole number as a float.
    return "" if cell is None else str(cell).removesuffix(".0")
