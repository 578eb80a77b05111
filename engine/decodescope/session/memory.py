"""Sessions in memory."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from decodescope.info import Outcome, RunInfo
from decodescope.records import DTYPES, Rows, Table

_BY_TOKEN = ("probes", "distributions", "revised_probes", "revised_distributions")


@dataclass(frozen=True, eq=False)
class Session:
    """A run up to some moment. It never changes, so any thread may read it."""

    info: RunInfo
    tables: Rows
    outcome: Outcome

    @property
    def requests(self) -> Table:
        return self.tables["requests"]

    @property
    def steps(self) -> Table:
        return self.tables["steps"]

    @property
    def tokens(self) -> Table:
        return self.tables["tokens"]

    @cached_property
    def probes(self) -> Table:
        live, revised = self.tables["probes"], self.tables["revised_probes"]
        return np.concatenate([revised, live[len(revised) :]]) if len(revised) else live

    def distribution(self, index: int) -> Table:
        revised = self.tables["revised_distributions"]
        row: Table = (revised if index < len(revised) else self.tables["distributions"])[index]
        return row

    @property
    def vocabulary_size(self) -> int:
        return len(self.tables["vocabulary"])

    def prompt_ids(self, request: int) -> Table:
        row = self.requests[request]
        return self.tables["prompts"]["id"][row["prompt_start"] :][: row["prompt_length"]]

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token stands for, which may be only part of a character."""
        ends = self.tables["vocabulary"]["end"]
        start = ends[token_id - 1] if token_id else 0
        return bytes(self.tables["vocabulary_bytes"]["byte"][start : ends[token_id]])

    def until(self, step_count: int) -> "Session":
        """The session as it stood after this many steps."""
        if step_count >= len(self.steps):
            return self
        counts = {
            table: int(np.searchsorted(self.tables[table]["step"], step_count))
            for table in ("tokens", "results", "memory")
        }
        counts |= {"steps": step_count} | dict.fromkeys(_BY_TOKEN, counts["tokens"])
        earlier = {table: self.tables[table][:count] for table, count in counts.items()}
        return replace(self, tables=self.tables | earlier, outcome=Outcome(status="running"))


class Recording:
    """Grows a session as rows arrive, without copying it each time."""

    def __init__(self, info: RunInfo) -> None:
        self._buffers = {table: np.empty(0, dtype) for table, dtype in DTYPES.items()}
        self.session = Session(info, dict(self._buffers), Outcome(status="running"))

    def append(self, rows: Rows) -> None:
        tables = dict(self.session.tables)
        for table, new in rows.items():
            start, end = len(tables[table]), len(tables[table]) + len(new)
            if end > len(self._buffers[table]):
                self._buffers[table] = np.empty(2 * end, DTYPES[table])
                self._buffers[table][:start] = tables[table]
            self._buffers[table][start:end] = new
            tables[table] = self._buffers[table][:end]
        self.session = replace(self.session, tables=tables)
