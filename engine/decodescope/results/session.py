"""A run, as a kind of result."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from decodescope.analysis.report import session_report
from decodescope.analysis.requests.latency import output_total
from decodescope.export.columns import SESSION_TABLES, Columns
from decodescope.export.trace import export_trace
from decodescope.presentation.blocks import Block
from decodescope.presentation.notes import notes
from decodescope.presentation.session_report import session_blocks
from decodescope.presentation.setup import describe_grammar, model_name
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
        info, status = result.info, result.outcome.status
        tokens = "" if (total := output_total(result)) is None else f"{total:,} tokens, "
        return Headline(
            info.started,
            # A run that is killed keeps the entry that it was given at its start.
            "unfinished" if status == "running" else f"{tokens}{status}",
            [
                f"{model_name(info).rpartition('/')[2]} · {describe_grammar(result)}",
                " ".join(result.first_prompt[:120].split()),
            ],
        )

    def blocks(self, result: Session) -> Iterator[Block]:
        return session_blocks(result)

    def as_json(self, result: Session) -> dict[str, Any]:
        return session_json(result)

    def tables(self) -> Mapping[str, Callable[[Session], Columns]]:
        return SESSION_TABLES

    def trace_writer(self) -> Callable[[Session, Path, bool], None]:
        return export_trace
