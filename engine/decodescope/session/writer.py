"""Writes a session as the run goes, so that a killed process leaves a readable file."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
from pydantic import BaseModel

from decodescope.errors import DecodescopeError, first_line
from decodescope.files import check_target
from decodescope.records import TABLES, WIDE_TABLES, Rows, Table
from decodescope.session.layout import (
    COMMIT,
    FORMAT_NAME,
    FORMAT_VERSION,
    STORED_TABLES,
    Digest,
    process_mark,
)
from decodescope.session.memory import Session
from decodescope.session.reader import is_being_written

# HDF5 crashes the process when a write meets a full disk, so stop while there is still room.
RESERVE_BYTES = 32_000_000
_CHUNK_BYTES = 32_768
_WIDE_CHUNK_BYTES = 131_072


def check_session_target(path: Path, overwrite: bool) -> None:
    check_target(path, overwrite)
    if is_being_written(path):
        raise DecodescopeError(f"Another run is writing {path}. Choose another name.")
    check_room(path)


def check_room(path: Path) -> None:
    if shutil.disk_usage(path.parent).free < RESERVE_BYTES:
        raise DecodescopeError(f"The disk that holds {path} is full. Free some space.")


class SessionWriter:
    def __init__(self, path: Path, session: Session, overwrite: bool = False) -> None:
        check_session_target(path, overwrite)
        try:
            if overwrite:
                path.unlink(missing_ok=True)
            # Mode "x" cannot wipe a file that another run has only just made.
            self._file = h5py.File(path, "x", libver=("v110", "v110"))
        except OSError as error:
            raise DecodescopeError(f"Cannot create {path}: {first_line(error)}") from error
        self._file.attrs["format"] = np.bytes_(FORMAT_NAME)
        self._file.attrs["format_version"] = FORMAT_VERSION
        self._file.attrs["writer"] = process_mark(os.getpid())
        self._tables = {table: self._create(table) for table in STORED_TABLES}
        self._committed = np.zeros(1, COMMIT)
        self._commit_record = self._file.create_dataset("committed", data=self._committed)
        self._digest = Digest()
        # Single-writer mode orders HDF5's own writes so that the file is whole at every moment.
        self._file.swmr_mode = True
        self._append({"info": _json_rows(session.info)} | self._new_rows(session))

    def commit(self, session: Session) -> None:
        """Make the rows that the session has gained safe on disk."""
        if rows := self._new_rows(session):
            self._append(rows)

    def close(self, session: Session) -> None:
        self._append(self._new_rows(session) | {"outcome": _json_rows(session.outcome)})
        self._file.close()

    def _create(self, table: str) -> h5py.Dataset:
        dtype = STORED_TABLES[table]
        chunk = (_WIDE_CHUNK_BYTES if table in WIDE_TABLES else _CHUNK_BYTES) // dtype.itemsize
        dataset = self._file.create_dataset(table, (0,), dtype, maxshape=(None,), chunks=(chunk,))
        units = {name: column.unit for name, column in TABLES.get(table, {}).items() if column.unit}
        dataset.attrs["units"] = np.bytes_(json.dumps(units))
        return dataset

    def _new_rows(self, session: Session) -> Rows:
        new = {
            table: rows[int(self._committed[table][0]) :]
            for tables in (session.tables, session.wide)
            for table, rows in tables.items()
        }
        return {table: rows for table, rows in new.items() if len(rows)}

    def _append(self, rows: Rows) -> None:
        for table, new in rows.items():
            start = int(self._committed[table][0])
            self._tables[table].id.set_extent((start + len(new),))
            _write_at(self._tables[table], start, new)
            self._committed[table] += len(new)
        self._file.flush()
        self._digest.add(rows)
        self._committed["sha256"] = np.frombuffer(self._digest.value(), np.uint8)
        _write_at(self._commit_record, 0, self._committed)
        self._file.flush()


def _write_at(dataset: h5py.Dataset, start: int, rows: Table) -> None:
    """h5py's slicing works out the record's type anew each time, on a core that the model needs."""
    target = dataset.id.get_space()
    target.select_hyperslab((start,), rows.shape)
    source = h5py.h5s.create_simple(rows.shape)
    dataset.id.write(source, target, np.ascontiguousarray(rows), mtype=dataset.id.get_type())


def _json_rows(facts: BaseModel) -> Table:
    return np.frombuffer(facts.model_dump_json().encode(), np.uint8)
