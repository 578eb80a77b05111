"""What the writer and the reader of session files agree on; see docs/session-format.md."""

import hashlib
from typing import Any

import numpy as np
import psutil

from decodescope.records import DTYPES, Rows

FORMAT_NAME = "decodescope session"
FORMAT_VERSION = 1
MAX_TOKENS = 20_000_000
# Of the tables that are held in memory.
MAX_BYTES = 8_000_000_000

# The run's facts and its outcome are JSON, kept as bytes so that they can be appended safely.
STORED_TABLES: dict[str, np.dtype[Any]] = {
    "info": np.dtype("u1"),
    "outcome": np.dtype("u1"),
} | DTYPES

# One small record, rewritten after each flush: the rows that are whole, and their digest.
COMMIT = np.dtype([*((table, "<i8") for table in STORED_TABLES), ("sha256", "u1", (32,))])


class Digest:
    """SHA-256 over the SHA-256 of each table, so that it can be kept up as rows are appended."""

    def __init__(self) -> None:
        self._tables = {table: hashlib.sha256() for table in STORED_TABLES}

    def add(self, rows: Rows) -> None:
        for table, values in rows.items():
            self._tables[table].update(values.data)

    def value(self) -> bytes:
        return hashlib.sha256(b"".join(each.digest() for each in self._tables.values())).digest()


def process_mark(pid: int) -> tuple[int, int] | None:
    """What tells a living process from a later one with its id; None for a dead one."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return pid, round(process.create_time() * 1000)
    except (psutil.Error, ValueError, OverflowError):
        return None
