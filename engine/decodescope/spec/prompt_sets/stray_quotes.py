"""Tells a cell of several lines from rows that lie between two stray double quotes.

Both are valid CSV, so only the look of the lines can tell.
"""

import re

from decodescope.spec.prompt_sets.headers import Header

_NUMBER = re.compile(r"\s*-?\d[\d.,]*\s*")
_NAME = re.compile(r"\s*[\w./:#-]+\s*")


def swallowing_cell(cells: list[str], header: Header) -> str | None:
    """The cell whose lines would each be a row of the table, if its quotes were text."""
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
