"""Reads a session from its file, with whichever tables and columns that has."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import ValidationError

from decodescope.errors import DecodescopeError
from decodescope.formatting import format_bytes
from decodescope.session.checks import check_session
from decodescope.session.disk_rows import DiskRows, SharedFile
from decodescope.session.hdf5 import format_name, open_file, plain_dataset
from decodescope.session.info import Outcome, RunInfo
from decodescope.session.layout import (
    FORMAT_NAME,
    MAX_SESSION_BYTES,
    MAX_SESSION_TOKENS,
    STORED_TABLES,
    Digest,
    has_checksums,
    process_mark,
    with_todays_columns,
)
from decodescope.session.records import DTYPES, WIDE_TABLES, Table
from decodescope.session.request_records import with_records
from decodescope.session.session import Session
from decodescope.session.texts import TextWriter

_CHECKED_AT_ONCE = 50_000
_BLOCK_BYTES = 2**20
# Those that are read into memory.
_LOADED = {table: dtype for table, dtype in STORED_TABLES.items() if table not in WIDE_TABLES}


def read_session(path: Path) -> Session:
    with open_file(path) as file:
        if (name := format_name(file)) != FORMAT_NAME:
            raise DecodescopeError(f"{path} holds a {name:.60}, not a run.")
        counts, saved_digest = _committed(file)
        raw = SharedFile(path.open("rb"))
        stored = {table: _locate(file, raw, table, count) for table, count in counts.items()}
        _check_size(stored, path)
        tables = {table: np.empty(counts.get(table, 0), dtype) for table, dtype in _LOADED.items()}
        digest = Digest({table: rows.stored_dtype for table, rows in stored.items()})
        with ThreadPoolExecutor(2) as pool:
            list(
                pool.map(lambda rows: _load(rows, tables.get(rows.table), digest), stored.values())
            )
        if digest.value() != saved_digest:
            raise ValueError("its contents do not match their digest")
        wide: dict[str, DiskRows | Table] = {
            table: stored.get(table, DiskRows(raw, table, DTYPES[table])) for table in WIDE_TABLES
        }
        revisions = [tables.pop("info").tobytes(), *tables.pop("later_info").tobytes().splitlines()]
        info = _read_info(revisions[-1], path)
        if file.attrs["format_version"] < 3:
            # Those formats kept the prompts in the spec.
            info, records = with_records(info, tables["requests"], TextWriter())
            wide["text_bytes"] = records.pop("text_bytes")
            tables |= records
        outcome = Outcome(status="running" if _writer_lives(file) else "interrupted")
        if ending := tables.pop("outcome").tobytes():
            outcome = Outcome.model_validate_json(ending)
        check_session(session := Session(info, tables, wide, outcome))
        return session


def is_being_written(path: Path) -> bool:
    try:
        with open_file(path) as file:
            return _writer_lives(file) and not _committed(file)[0]["outcome"]
    except DecodescopeError:
        return False


def _writer_lives(file: h5py.File) -> bool:
    pid, started = map(int, file.attrs["writer"])
    return process_mark(pid) == (pid, started)


def _committed(file: h5py.File) -> tuple[dict[str, int], bytes]:
    """The file's tables with their whole rows, and the digest of those."""
    record = plain_dataset(file, "committed", chunked=False)[0]
    counts = {table: int(record[table]) for table in record.dtype.names if table != "sha256"}
    return counts, record["sha256"].tobytes()


def _locate(file: h5py.File, raw: SharedFile, table: str, count: int) -> DiskRows:
    dataset = plain_dataset(file, table, chunked=True)
    if not 0 <= count <= len(dataset):
        raise ValueError(f"it cannot hold the {count} rows that it declares for {table}")
    if table in STORED_TABLES and not _can_be_read_as(dataset.dtype, STORED_TABLES[table]):
        raise ValueError(f"{table} is not stored as a session stores it")
    (chunk_rows,), starts = dataset.chunks, {}
    dataset.id.chunk_iter(lambda chunk: starts.update({chunk.chunk_offset[0]: chunk.byte_offset}))
    offsets = [starts[row] for row in range(0, count, chunk_rows)]
    return DiskRows(raw, table, dataset.dtype, count, chunk_rows, offsets)


def _can_be_read_as(stored: np.dtype[Any], known: np.dtype[Any]) -> bool:
    """Each column that both have must fit into today's with nothing lost."""
    if not stored.names or not known.names:
        return stored == known
    return all(
        stored[name].shape == known[name].shape and np.can_cast(stored[name].base, known[name].base)
        for name in set(stored.names) & set(known.names)
    )


def _check_size(stored: dict[str, DiskRows], path: Path) -> None:
    if (
        sum(len(rows) * rows.stored_dtype.itemsize for rows in stored.values())
        > path.stat().st_size
    ):
        raise ValueError("it cannot hold the rows that it declares")
    held = sum(len(stored.get(table, ())) * dtype.itemsize for table, dtype in _LOADED.items())
    if len(stored.get("tokens", ())) > MAX_SESSION_TOKENS or held > MAX_SESSION_BYTES:
        raise DecodescopeError(
            f"{path} is over a session's limit of {MAX_SESSION_TOKENS:,} tokens, "
            f"or {format_bytes(MAX_SESSION_BYTES)} in memory."
        )


def _load(stored: DiskRows, rows: Table | None, digest: Digest) -> None:
    """Checks a table, and fills any `rows` with it."""
    if rows is None and has_checksums(stored.stored_dtype) and len(stored) > _CHECKED_AT_ONCE:
        # Its rows are checked as they are read.
        return
    step = max(1, _BLOCK_BYTES // stored.stored_dtype.itemsize)
    for start in range(0, len(stored), step):
        block = stored.as_stored(slice(start, start + step))
        digest.add({stored.table: block})
        if rows is not None:
            # As bytes, since numpy copies records a column at a time.
            block = with_todays_columns(stored.table, block)
            rows[start : start + step].view(np.uint8)[:] = block.view(np.uint8)


def _read_info(data: bytes, path: Path) -> RunInfo:
    try:
        return RunInfo.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] != "extra_forbidden":
            raise
        # Without it, the session would be shown and repeated as another run than it was.
        raise DecodescopeError(
            f"{path} ran with the setting {problem['loc'][-1]!s:.60}, which this decodescope does "
            "not have. Upgrade decodescope."
        ) from error
