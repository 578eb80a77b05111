"""Tables as CSV files that are safe to open in a spreadsheet."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from decodescope.export.columns import Columns
from decodescope.files import whole_file
from decodescope.formatting import visible


def write_columns(columns: Columns, path: Path, overwrite: bool) -> None:
    write_csv(columns, zip(*columns.values(), strict=True), path, overwrite)


def write_csv(
    header: Iterable[str], rows: Iterable[Iterable[Any]], path: Path, overwrite: bool
) -> None:
    with (
        whole_file(path, overwrite) as scratch,
        scratch.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        text = visible(value, keep="\n\t")
        # A spreadsheet would run it as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return None if isinstance(value, float | np.floating) and math.isnan(value) else value
