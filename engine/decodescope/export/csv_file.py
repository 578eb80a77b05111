"""Tables as CSV files that are safe to open in a spreadsheet."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from decodescope.export.columns import Columns
from decodescope.files import whole_file
from decodescope.formatting import visible
from decodescope.session.records import Table

_DIGITS = 6
# A time is rounded to the nanosecond, and a long one to nine digits or to the microsecond.
_TIME_DIGITS, _TIME_DECIMALS = 9, (3, 6)
# Larger powers of ten are not exact as floats.
_MAX_DECIMALS = 22
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_DECIMALS + 1)])
_BLOCK_ROWS, _THREADS = 16_384, 4
_NEEDS_QUOTES = re.compile('[,"\n]')
# Where a spreadsheet would begin a formula. Many split a file on semicolons or tabs. To those, a
# cell's quotes count only in the first column, so a line break in it begins a new cell too.
_FORMULA_START = re.compile(r"""\A(?=\s*[=+@-])|(?<=[;\t\n])(?=(?:[^\S\t\n]|")*[=+@-])""")
_TEXT = pa.large_string()


def write_columns(columns: Columns, path: Path, overwrite: bool) -> None:
    _write(list(columns), list(map(_prepared, columns.values())), path, overwrite)


def write_csv(
    header: Sequence[str], rows: Iterable[Sequence[str]], path: Path, overwrite: bool
) -> None:
    """For a table as it is shown, whose headings may repeat."""
    _write(header, list(map(_texts, zip(*rows, strict=True))), path, overwrite)


def _write(header: Sequence[str], columns: list[Any], path: Path, overwrite: bool) -> None:
    row_count = len(columns[0]) if columns else 0
    if any(len(column) != row_count for column in columns):
        raise ValueError("The columns differ in length.")
    with (
        whole_file(path, overwrite) as scratch,
        scratch.open("wb") as file,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        file.write((",".join(map(_text, header)) + "\r\n").encode())
        starts = range(0, row_count, _BLOCK_ROWS)
        file.writelines(pool.map(partial(_lines, header, columns), starts))


def _prepared(values: Sequence[Any] | Table) -> Any:
    """Numbers as a numpy array, and all else as finished cells."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind in "iuf":
            return values
        values = values.tolist()
    kinds = set(map(type, values)) - {type(None)}
    has_floats = any(issubclass(kind, float | np.floating) for kind in kinds)
    return np.array(values, float) if has_floats else _texts(values)


def _texts(values: Sequence[Any]) -> Any:
    """Each different value is spelled only once."""
    cells = {value: _text(value) for value in set(values)}
    return pa.array(list(map(cells.__getitem__, values)), _TEXT)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = _FORMULA_START.sub("'", visible(value, keep="\n\t"))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _lines(header: Sequence[str], columns: list[Any], start: int) -> Any:
    """The bytes of one block of rows. Arrow spells numbers many times as fast as Python."""
    cells = []
    for name, column in zip(header, columns, strict=True):
        block = column[start : start + _BLOCK_ROWS]
        cells.append(_format_numbers(name, block) if isinstance(block, np.ndarray) else block)
    comma, line_end, nothing = (pa.scalar(text, _TEXT) for text in (",", "\r\n", ""))
    join = partial(pc.binary_join_element_wise, null_handling="replace")
    lines = join(*cells[:-1], join(cells[-1], nothing, line_end), comma)
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def _format_numbers(name: str, numbers: Table) -> Any:
    is_absent, numbers = np.ma.getmaskarray(numbers), np.ascontiguousarray(numbers)
    if numbers.dtype.kind == "f":
        is_absent = np.isnan(numbers)
    if is_absent.all():
        return pa.nulls(len(numbers), _TEXT)
    numbers = _rounded(name, numbers) if numbers.dtype.kind == "f" else numbers
    return pa.array(numbers, mask=is_absent).cast(_TEXT)


def _rounded(name: str, values: Table) -> Table:
    """Without the digits that come only from binary arithmetic."""
    is_time, is_single = name.endswith("_ms"), values.dtype == np.float32
    values = values.astype(float)
    sizes = np.where(np.isfinite(values) & (values != 0), np.abs(values), 1)
    digits = _TIME_DIGITS if is_time and not is_single else _DIGITS
    decimals = digits - 1 - np.floor(np.log10(sizes)).astype(int)
    decimals = decimals.clip(*(_TIME_DECIMALS if is_time else (0, None)))
    scale = _POWERS_OF_TEN[decimals.clip(max=_MAX_DECIMALS)]
    rounded = np.rint(values * scale) / scale
    for tiny in np.flatnonzero(decimals > _MAX_DECIMALS):
        rounded[tiny] = float(f"{values[tiny]:.{_DIGITS}g}")
    # Adding zero turns -0 into 0.
    return np.asarray(rounded + 0.0)
