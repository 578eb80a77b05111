"""Reads what was exported."""

import csv

import numpy as np
from PySide6.QtGui import QImage


def colours(path, min_pixels=1000):
    """Those that cover more of a picture than a legend's swatches do."""
    image = QImage(str(path)).convertToFormat(QImage.Format.Format_RGB32)
    pixels, counts = np.unique(np.frombuffer(image.constBits(), np.uint32), return_counts=True)
    return {f"#{pixel & 0xFFFFFF:06x}" for pixel in pixels[counts > min_pixels].tolist()}


def csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
