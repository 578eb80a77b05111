"""A session that grows as its rows arrive."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from decodescope.errors import DecodescopeError
from decodescope.session.disk_rows import DiskRows
from decodescope.session.info import Outcome, RunInfo
from decodescope.session.layout import MAX_SESSION_TOKENS
from decodescope.session.records import DTYPES, WIDE_TABLES, Rows
from decodescope.session.session import Session


class Recording:
    """Grows a session as rows arrive, without copying it each time."""

    def __init__(self, info: RunInfo, folder: Path | None = None) -> None:
        """The wide tables go to nameless files in `folder`."""
        self._buffers = {
            table: np.empty(0, dtype) for table, dtype in DTYPES.items() if table not in WIDE_TABLES
        }
        self._wide = {table: DiskRows.empty(table, folder) for table in WIDE_TABLES}
        self.session = Session(
            info, dict(self._buffers), dict(self._wide), Outcome(status="running")
        )

    def append(self, rows: Rows) -> None:
        tables = dict(self.session.tables)
        if any(
            len(tables[table]) + len(rows.get(table, ())) > MAX_SESSION_TOKENS
            for table in ("tokens", "steps")
        ):
            raise DecodescopeError(
                f"The run reached a session's limit of {MAX_SESSION_TOKENS:,} tokens."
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
