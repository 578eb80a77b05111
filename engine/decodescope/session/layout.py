"""What the writer and the reader of session files agree on; see docs/session-format.md."""

import hashlib
import zlib
from typing import Any

import numpy as np
import psutil

from decodescope.session.records import DTYPES, TABLES, Rows, Table, partial_rows

FORMAT_NAME = "decodescope session"
# A new table or column needs no new version, since the reader takes those that a file has.
FORMAT_VERSION = 3
MAX_SESSION_TOKENS = 20_000_000
# Of the tables that are held in memory.
MAX_SESSION_BYTES = 8_000_000_000

# The run's facts and its outcome are JSON, kept as bytes so that they can be appended safely.
STORED_TABLES: dict[str, np.dtype[Any]] = {
    "info": np.dtype("u1"),
    "outcome": np.dtype("u1"),
    # A line for each time that more became known. The last takes the place of `info`.
    "later_info": np.dtype("u1"),
} | DTYPES
# Most of a long session's bytes. Each row has a checksum of its own in place of the digest, so
# that opening the session need not read them.
CHECKED_TABLES = ("distributions", "revised_distributions")
STORED_TABLES |= {
    table: np.dtype([*DTYPES[table].descr, ("crc32", "<u4")]) for table in CHECKED_TABLES
}

# One small record, rewritten after each flush: the rows that are whole, and their digest.
COMMIT = np.dtype([*((table, "<i8") for table in STORED_TABLES), ("sha256", "u1", (32,))])


class Digest:
    """SHA-256 over the SHA-256 of each table, so that it can be kept up as rows are appended."""

    def __init__(self, tables: dict[str, np.dtype[Any]]) -> None:
        """`tables` are those of the file, in the order of its commit record."""
        self._tables = {
            table: hashlib.sha256() for table, dtype in tables.items() if not has_checksums(dtype)
        }

    def add(self, rows: Rows) -> None:
        for table, values in rows.items():
            if table in self._tables:
                self._tables[table].update(values.view(np.uint8).data)

    def value(self) -> bytes:
        return hashlib.sha256(b"".join(table.digest() for table in self._tables.values())).digest()


def with_todays_columns(table: str, stored: Table) -> Table:
    """A column that the file lacks is absent, and one that is not known is left out."""
    if table not in DTYPES or stored.dtype == DTYPES[table]:
        return stored
    columns = {name: stored[name] for name in stored.dtype.names or () if name in TABLES[table]}
    return partial_rows(table, len(stored), **columns)


def has_checksums(stored: np.dtype[Any]) -> bool:
    return "crc32" in (stored.names or ())


def with_checksums(table: str, rows: Table) -> Table:
    stored = np.empty(len(rows), STORED_TABLES[table])
    data = np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), -1)
    stored.view(np.uint8).reshape(len(rows), -1)[:, : data.shape[1]] = data
    stored["crc32"] = [zlib.crc32(row.data) for row in data]
    return stored


def process_mark(pid: int) -> tuple[int, int] | None:
    """What tells a living process from a later one with its id; None for a dead one."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return pid, round(process.create_time() * 1000)
    except (psutil.Error, ValueError, OverflowError):
        return None
