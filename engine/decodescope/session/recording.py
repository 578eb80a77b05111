"""A session that grows as its rows arrive."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from decodescope.errors import DecodescopeError
from decodescope.formatting import format_bytes
from decodescope.session.disk_rows import DiskRows
from decodescope.session.info import Outcome, RunInfo
from decodescope.session.layout import MAX_SESSION_BYTES, MAX_SESSION_TOKENS
from decodescope.session.records import DTYPES, WIDE_TABLES, Rows
from decodescope.session.session import Session


class Recording:
    """Grows a session as rows arrive, without copying it each time."""

    def __init__(self, info: RunInfo, folder: Path | None = None) -> None:
        """The wide tables go to nameless files in `folder`."""
        self._folder, self._counts = folder, Counter[str]()
        self.session = Session(info, {}, {}, Outcome(status="running"))
        self.forget_rows()

    def forget_rows(self) -> None:
        """The session is then fit only to be saved, since its rows refer to earlier ones."""
        self._buffers = {
            table: np.empty(0, dtype) for table, dtype in DTYPES.items() if table not in WIDE_TABLES
        }
        self._wide = {table: DiskRows.empty(table, self._folder) for table in WIDE_TABLES}
        self.session = replace(self.session, tables=dict(self._buffers), wide=dict(self._wide))

    def append(self, rows: Rows) -> None:
        tables = dict(self.session.tables)
        self._counts.update({table: len(new) for table, new in rows.items()})
        held = sum(self._counts[table] * DTYPES[table].itemsize for table in self._buffers)
        if (
            max(self._counts["tokens"], self._counts["steps"]) > MAX_SESSION_TOKENS
            or held > MAX_SESSION_BYTES
        ):
            raise DecodescopeError(
                f"The run reached a session's limit of {MAX_SESSION_TOKENS:,} tokens, or "
                f"{format_bytes(MAX_SESSION_BYTES)} in memory."
            )
        for table, new in rows.items():
            if table in WIDE_TABLES:
                self._wide[table] = self._wide[table].extended(new)
                continue
            start, end = len(tables[table]), len(tables[table]) + len(new)
            if end > len(self._buffers[table]):
                self._buffers[table] = np.empty(2 * end, DTYPES[table])
                self._buffers[table][:start] = tables[table]
            self._buffers[table][start:end] = new
            tables[table] = self._buffers[table][:end]
        self.session = replace(self.session, tables=tables, wide=dict(self._wide))
