"""Reads a session from its file."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from decodescope.errors import DecodescopeError
from decodescope.formatting import format_bytes
from decodescope.session.checks import check_session
from decodescope.session.disk_rows import DiskRows, SharedFile
from decodescope.session.hdf5 import format_name, open_file, plain_dataset
from decodescope.session.info import Outcome, RunInfo
from decodescope.session.layout import (
    CHECKED_TABLES,
    COMMIT,
    FORMAT_NAME,
    MAX_SESSION_BYTES,
    MAX_SESSION_TOKENS,
    STORED_TABLES,
    Digest,
    process_mark,
)
from decodescope.session.records import DTYPES, WIDE_TABLES, Table
from decodescope.session.session import Session

_CHECKED_AT_ONCE = 50_000
_BLOCK_BYTES = 2**20


def read_session(path: Path) -> Session:
    with open_file(path) as file:
        if (name := format_name(file)) != FORMAT_NAME:
            raise DecodescopeError(f"{path} holds a {name:.60}, not a run.")
        committed = _committed(file)
        _check_size(committed, path)
        raw, digest = SharedFile(path.open("rb")), Digest()
        stored = {
            table: _locate(file, raw, table, int(committed[table])) for table in STORED_TABLES
        }
        with ThreadPoolExecutor(2) as pool:
            loaded = pool.map(lambda table: _load(table, stored[table], digest), stored)
            tables = {
                table: rows for table, rows in zip(stored, loaded, strict=True) if rows is not None
            }
        if digest.value() != committed["sha256"].tobytes():
            raise ValueError("its contents do not match their digest")
        wide = {table: stored[table] for table in WIDE_TABLES}
        info = RunInfo.model_validate_json(tables.pop("info").tobytes())
        outcome = Outcome(status="running" if _writer_lives(file) else "interrupted")
        if ending := tables.pop("outcome").tobytes():
            outcome = Outcome.model_validate_json(ending)
        check_session(session := Session(info, tables, wide, outcome))
        return session


def is_being_written(path: Path) -> bool:
    try:
        with open_file(path) as file:
            return _writer_lives(file) and not _committed(file)["outcome"]
    except DecodescopeError:
        return False


def _writer_lives(file: h5py.File) -> bool:
    pid, started = map(int, file.attrs["writer"])
    return process_mark(pid) == (pid, started)


def _committed(file: h5py.File) -> np.void:
    record: np.void = plain_dataset(file, "committed", COMMIT, chunked=False)[0]
    return record


def _check_size(committed: np.void, path: Path) -> None:
    sizes = {
        table: max(0, int(committed[table])) * it.itemsize for table, it in STORED_TABLES.items()
    }
    if sum(sizes.values()) > path.stat().st_size:
        raise ValueError("it cannot hold the rows that it declares")
    held = sum(count for table, count in sizes.items() if table not in WIDE_TABLES)
    if committed["tokens"] > MAX_SESSION_TOKENS or held > MAX_SESSION_BYTES:
        raise DecodescopeError(
            f"{path} is over a session's limit of {MAX_SESSION_TOKENS:,} tokens, "
            f"or {format_bytes(MAX_SESSION_BYTES)} in memory."
        )


def _locate(file: h5py.File, raw: SharedFile, table: str, count: int) -> DiskRows:
    dataset = plain_dataset(file, table, STORED_TABLES[table], chunked=True)
    if not 0 <= count <= len(dataset):
        raise ValueError(f"it cannot hold the {count} rows that it declares for {table}")
    (chunk_rows,), found = dataset.chunks, {}
    dataset.id.chunk_iter(lambda chunk: found.update({chunk.chunk_offset[0]: chunk.byte_offset}))
    offsets = [found[start] for start in range(0, count, chunk_rows)]
    dtype = DTYPES.get(table, STORED_TABLES[table])
    return DiskRows(raw, dtype, count, chunk_rows, offsets, checked=table in CHECKED_TABLES)


def _load(table: str, stored: DiskRows, digest: Digest) -> Table | None:
    """A wide table is only checked. A long one with checksums is left until its rows are read."""
    if stored.checked and len(stored) > _CHECKED_AT_ONCE:
        return None
    rows = None if table in WIDE_TABLES else np.empty(len(stored), stored.dtype)
    step = _BLOCK_BYTES // stored.dtype.itemsize
    for start in range(0, len(stored), step):
        digest.add({table: (block := stored[start : start + step])})
        if rows is not None:
            # As bytes, since numpy copies records a column at a time.
            rows[start : start + step].view(np.uint8)[:] = block.view(np.uint8)
    return rows
