"""A run, as a kind of result."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from decodescope.analysis.report import session_report
from decodescope.analysis.requests.latency import output_total
from decodescope.export.columns import SESSION_TABLES, Columns
from decodescope.export.trace import export_trace
from decodescope.formatting import counted
from decodescope.presentation.blocks import Block
from decodescope.presentation.notes import notes
from decodescope.presentation.session_report import session_blocks
from decodescope.presentation.setup import describe_grammar, describe_sampling, session_title
from decodescope.results.kind import Headline, ResultKind
from decodescope.session.layout import FORMAT_NAME
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.session.writer import SessionWriter
from decodescope.spec.groups.slo import SLO


def session_json(session: Session, limits: SLO | None = None) -> dict[str, Any]:
    return session_report(session, limits) | {"notes": notes(session)}


class SessionKind(ResultKind[Session]):
    name = "session"
    format_name = FORMAT_NAME
    result_type = Session

    def read(self, path: Path) -> Session:
        return read_session(path)

    def write(self, result: Session, path: Path, overwrite: bool) -> None:
        SessionWriter(path, result, overwrite).close(result.outcome)

    def headline(self, result: Session) -> Headline:
        count, status = len(result.requests), result.outcome.status
        # A run that is killed keeps the entry that it was given at its start.
        facts = ["unfinished"]
        if status != "running":
            facts = [counted(count, "request")] * (count > 1 and not result.info.recorded_at)
            facts += [] if (total := output_total(result)) is None else [counted(total, "token")]
            facts += [status] * (status != "finished")
        facts += [describe_grammar(result)] * bool(result.info.spec.grammar)
        details = [", ".join(facts)]
        details += [] if result.info.recorded_at else [describe_sampling(result.info)]
        return Headline(result.info.started, session_title(result), details)

    def blocks(self, result: Session) -> Iterator[Block]:
        return session_blocks(result)

    def as_json(self, result: Session) -> dict[str, Any]:
        return session_json(result)

    def tables(self) -> Mapping[str, Callable[[Session], Columns]]:
        return SESSION_TABLES

    def trace_writer(self) -> Callable[[Session, Path, bool], None]:
        return export_trace
