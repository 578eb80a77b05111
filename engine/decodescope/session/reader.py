"""Opens a session file, which may be someone else's, damaged, or left by a killed run."""

import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from decodescope.errors import DecodescopeError, first_line
from decodescope.info import Outcome, RunInfo
from decodescope.records import DTYPES, WIDE_TABLES, Table
from decodescope.session.checks import check_session
from decodescope.session.disk_rows import DiskRows, SharedFile
from decodescope.session.layout import (
    CHECKED_TABLES,
    COMMIT,
    FORMAT_NAME,
    FORMAT_VERSION,
    MAX_BYTES,
    MAX_TOKENS,
    STORED_TABLES,
    Digest,
    process_mark,
)
from decodescope.session.memory import Session
from decodescope.text import size

# HDF5's superblock: signature, version, the flags that a writer clears on closing, and file size.
_SUPERBLOCK = struct.Struct("<8sB2xB16xQ")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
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


@contextmanager
def open_file(path: Path) -> Iterator[h5py.File]:
    try:
        # Reading a pipe would wait for ever.
        if path.exists() and not path.is_file():
            raise DecodescopeError(f"{path} is not a plain file.")
        with path.open("rb") as raw:
            head = raw.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size)
    except OSError as error:
        raise DecodescopeError(f"Cannot read {path}: {error.strerror}.") from error
    signature, version, unclosed, full_size = _SUPERBLOCK.unpack(head)
    if signature != _SIGNATURE or version != 3:
        raise DecodescopeError(f"{path} is not a decodescope session.")
    try:
        # An unclosed file opens only in SWMR mode, which hangs or reads zeros past a cut.
        if path.stat().st_size < full_size:
            raise ValueError("it is cut short")
        with h5py.File(path, "r", swmr=bool(unclosed), locking=False) as file:
            _check_format(file, path)
            yield file
    except (
        OSError,
        KeyError,
        ValueError,
        TypeError,
        RuntimeError,
        IndexError,
        OverflowError,
    ) as error:
        raise DecodescopeError(
            f"{path} is damaged: {first_line(error)}. Use another copy, or run it again."
        ) from error


def format_name(file: h5py.File) -> str:
    name = file.attrs.get("format")
    return name.decode(errors="replace") if isinstance(name, bytes) else ""


def _check_format(file: h5py.File, path: Path) -> None:
    if not format_name(file).startswith("decodescope "):
        raise DecodescopeError(f"{path} is not a decodescope session.")
    if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
        raise DecodescopeError(
            f"{path} has session format {version}, and this decodescope reads up to "
            f"{FORMAT_VERSION}. Upgrade decodescope."
        )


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
    if committed["tokens"] > MAX_TOKENS or held > MAX_BYTES:
        raise DecodescopeError(
            f"{path} is over a session's limit of {MAX_TOKENS:,} tokens, "
            f"or {size(MAX_BYTES)} in memory."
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


def plain_dataset(
    file: h5py.File, name: str, dtype: np.dtype[np.generic], chunked: bool
) -> h5py.Dataset:
    """A dataset stored plainly in this file. h5py would follow links into other files."""
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"{name} is missing")
    node = file[name]
    if (
        not isinstance(node, h5py.Dataset)
        or node.is_virtual
        or node.external
        or node.id.get_create_plist().get_nfilters()
        or node.dtype != dtype
        or node.ndim != 1
        # HDF5 would allocate a whole chunk, whatever size the file declares for it.
        or bool(node.chunks) != chunked
    ):
        raise ValueError(f"{name} is not stored as a session stores it")
    return node
