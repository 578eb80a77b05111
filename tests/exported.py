"""Reads what was exported."""

import csv

import numpy as np
import pytest
from PySide6.QtGui import QImage


def colours(path, min_pixels=1000):
    """Those that cover more of a picture than a legend's swatches do."""
    image = QImage(str(path)).convertToFormat(QImage.Format.Format_RGB32)
    pixels, counts = np.unique(np.frombuffer(image.constBits(), np.uint32), return_counts=True)
    return {f"#{pixel & 0xFFFFFF:06x}" for pixel in pixels[counts > min_pixels].tolist()}


def csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def assert_same_cells(rows, released):
    """Text is the same, and numbers are but for their rounding. There may be more columns."""
    assert len(rows) == len(released)
    for row, earlier in zip(rows, released, strict=True):
        for name, cell in earlier.items():
            if row[name] != cell:
                half_a_nanosecond = 5.1e-7 if name.endswith("_ms") else 0
                expected = pytest.approx(float(cell), rel=5.1e-6, abs=half_a_nanosecond)
                assert float(row[name]) == expected, name
