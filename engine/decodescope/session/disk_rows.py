"""Tables too wide to hold in memory. They stay in a file, and are read a few rows at a time."""

import errno
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from decodescope.errors import DecodescopeError
from decodescope.session.layout import has_checksums, with_todays_columns
from decodescope.session.records import DTYPES, Table

# The CRC-32 of any bytes that are followed by their own.
_RESIDUE = 0x2144DF1C


class SharedFile:
    """For several threads. It is closed once no session needs it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(size)
        if len(data) < size:
            raise DecodescopeError("The session's file was cut short while it was open.")
        return data

    def append(self, data: bytes) -> None:
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            if self._file.write(data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@dataclass(frozen=True)
class DiskRows:
    file: SharedFile
    table: str
    # As the file has it, which may be with more or fewer columns than the table has today.
    stored_dtype: np.dtype[Any]
    count: int = 0
    # The rows lie in chunks of this many, which begin at these bytes.
    chunk_rows: int = 2**62
    offsets: Sequence[int] = (0,)

    @classmethod
    def empty(cls, table: str, folder: Path | None) -> "DiskRows":
        """In a nameless file."""
        return cls(
            SharedFile(tempfile.TemporaryFile(buffering=0, dir=folder)), table, DTYPES[table]
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, wanted: slice) -> Table:
        return with_todays_columns(self.table, self.as_stored(wanted))

    def as_stored(self, wanted: slice) -> Table:
        start, stop, _ = wanted.indices(self.count)
        parts, size = [], self.stored_dtype.itemsize
        while start < stop:
            chunk, within = divmod(start, self.chunk_rows)
            count = min(stop - start, self.chunk_rows - within)
            parts.append(self.file.read(self.offsets[chunk] + within * size, count * size))
            start += count
        data = b"".join(parts)
        if has_checksums(self.stored_dtype):
            _check_rows(data, size)
        return np.frombuffer(data, self.stored_dtype)

    def extended(self, rows: Table) -> "DiskRows":
        try:
            self.file.append(rows.tobytes())
        except OSError as error:
            raise DecodescopeError(
                f"Cannot save the run: {error.strerror}. Free some space."
            ) from error
        return replace(self, count=self.count + len(rows))


def _check_rows(data: bytes, size: int) -> None:
    if any(
        zlib.crc32(data[start : start + size]) != _RESIDUE for start in range(0, len(data), size)
    ):
        raise DecodescopeError(
            "The session is damaged: a token's candidates do not match their checksum. "
            "Use another copy, or run it again."
        )
