"""Writes a session as the run goes, so that a killed process leaves a readable file."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
from pydantic import BaseModel

from decodescope.errors import DecodescopeError
from decodescope.files import whole_file
from decodescope.session.hdf5 import create_file
from decodescope.session.info import Outcome
from decodescope.session.layout import (
    CHECKED_TABLES,
    COMMIT,
    FORMAT_NAME,
    STORED_TABLES,
    Digest,
    process_mark,
    with_checksums,
)
from decodescope.session.records import TABLES, WIDE_TABLES, Rows, Table
from decodescope.session.session import Session
from decodescope.session.target import check_room, check_session_target

_CHUNK_BYTES = 32_768
_WIDE_CHUNK_BYTES = 131_072
_OUTCOME_CHUNK_BYTES = 2048
# For what HDF5 itself adds: a new file's headers, and the index of a table that grows.
HEADER_BYTES = 65_536
_INDEX_BYTES, _INDEX_BYTES_A_CHUNK = 4096, 16


class SessionWriter:
    def __init__(self, path: Path, session: Session, overwrite: bool = False) -> None:
        """The file gets its name only once it can be opened, whenever the process is killed."""
        check_session_target(path, overwrite)
        self._path, self._committed = path, np.zeros(1, COMMIT)
        self._digest = Digest(STORED_TABLES)
        # The rows of each table that are saved, and that the session no longer holds.
        self._info, self._forgotten = session.info, self._committed.copy()
        rows = {"info": _json_rows(session.info)} | self._new_rows(session)
        check_room(path, 0, HEADER_BYTES + self._growth(rows))
        with (
            whole_file(path, overwrite) as scratch,
            create_file(scratch, FORMAT_NAME) as file,
        ):
            file.attrs["writer"] = process_mark(os.getpid())
            file["committed"] = self._committed
            for table in STORED_TABLES:
                _create(file, table)
            self._use(file)
            self._append(rows)
        # Single-writer mode orders HDF5's own writes so that the file is whole at every moment.
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_libver_bounds(h5py.h5f.LIBVER_V110, h5py.h5f.LIBVER_V110)
        mode = h5py.h5f.ACC_RDWR | h5py.h5f.ACC_SWMR_WRITE
        self._use(h5py.File(h5py.h5f.open(os.fsencode(path), mode, access)))

    def commit(self, session: Session) -> None:
        """Make the rows that the session has gained safe on disk."""
        if rows := self._new_rows(session):
            check_room(self._path, self._file.id.get_filesize(), self._growth(rows))
            self._append(rows)
            self._info = session.info

    def forget_rows(self) -> None:
        """From now on, a session has only the rows that came after the last commit."""
        self._forgotten = self._committed.copy()

    def close(self, outcome: Outcome) -> None:
        # Another program may have taken the room for it. The file then opens as interrupted.
        with suppress(DecodescopeError):
            rows = {"outcome": _json_rows(outcome)}
            check_room(self._path, self._file.id.get_filesize(), self._growth(rows), reserve=0)
            self._append(rows)
        self._file.close()

    def _growth(self, rows: Rows) -> int:
        """At most how many bytes these rows add to the file, with room left for the outcome."""
        growth = 0
        for table, count in (
            {"outcome": 1} | {table: len(new) for table, new in rows.items()}
        ).items():
            chunk, held = _chunk_rows(table), int(self._committed[table][0])
            before, after = math.ceil(held / chunk), math.ceil((held + count) / chunk)
            if after > before:
                growth += (after - before) * chunk * STORED_TABLES[table].itemsize
                growth += _INDEX_BYTES + after * _INDEX_BYTES_A_CHUNK
        return growth

    def _use(self, file: h5py.File) -> None:
        self._file, self._commit_record = file, file["committed"]
        self._tables = {table: file[table] for table in STORED_TABLES}

    def _new_rows(self, session: Session) -> Rows:
        new = {
            table: rows[int(self._committed[table][0] - self._forgotten[table][0]) :]
            for tables in (session.tables, session.wide)
            for table, rows in tables.items()
        }
        if session.info is not self._info:
            new["later_info"] = np.append(_json_rows(session.info), np.uint8(ord("\n")))
        return {table: rows for table, rows in new.items() if len(rows)}

    def _append(self, rows: Rows) -> None:
        for table, new in rows.items():
            new = with_checksums(table, new) if table in CHECKED_TABLES else new
            start = int(self._committed[table][0])
            self._tables[table].id.set_extent((start + len(new),))
            _write_at(self._tables[table], start, new)
            self._committed[table] += len(new)
        self._file.flush()
        self._digest.add(rows)
        self._committed["sha256"] = np.frombuffer(self._digest.value(), np.uint8)
        _write_at(self._commit_record, 0, self._committed)
        self._file.flush()


def _chunk_rows(table: str) -> int:
    if table == "outcome":
        return _OUTCOME_CHUNK_BYTES
    size = _WIDE_CHUNK_BYTES if table in WIDE_TABLES else _CHUNK_BYTES
    return size // STORED_TABLES[table].itemsize


def _create(file: h5py.File, table: str) -> None:
    dtype, chunk = STORED_TABLES[table], _chunk_rows(table)
    dataset = file.create_dataset(table, (0,), dtype, maxshape=(None,), chunks=(chunk,))
    units = {name: column.unit for name, column in TABLES.get(table, {}).items() if column.unit}
    dataset.attrs["units"] = np.bytes_(json.dumps(units))


def _write_at(dataset: h5py.Dataset, start: int, rows: Table) -> None:
    """h5py's slicing works out the record's type anew each time, on a core that the model needs."""
    target = dataset.id.get_space()
    target.select_hyperslab((start,), rows.shape)
    source = h5py.h5s.create_simple(rows.shape)
    dataset.id.write(source, target, np.ascontiguousarray(rows), mtype=dataset.id.get_type())


def _json_rows(facts: BaseModel) -> Table:
    return np.frombuffer(facts.model_dump_json().encode(), np.uint8)
