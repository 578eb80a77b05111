"""Saves a picture."""

import errno
from pathlib import Path

from PySide6.QtGui import QImage

from decodescope.files import whole_file


def save_png(image: QImage, path: Path, overwrite: bool) -> None:
    with whole_file(path, overwrite) as scratch:
        if not image.save(str(scratch), "PNG"):  # type: ignore[call-overload]
            raise OSError(errno.EIO, "the picture could not be saved")
