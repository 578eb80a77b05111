"""The Python API; see docs/python.md."""

import os
from pathlib import Path
from typing import Any

from decodescope.analysis.report import session_report as report
from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.export.columns import table
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.spec.run_spec import RunSpec, make_spec
from decodescope.studies.experiment.ratios import compare_sessions as compare

__all__ = [
    "DecodescopeError",
    "Engine",
    "RunSpec",
    "Session",
    "compare",
    "load",
    "report",
    "run",
    "table",
]


def run(
    spec: RunSpec | dict[str, Any],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Session:
    """Profile a generation, and save it to `path`. An `engine` keeps the model between runs."""
    settings = spec.model_dump(exclude_unset=True) if isinstance(spec, RunSpec) else spec
    with Engine() as own:
        session = (engine or own).run(make_spec(settings), Path(path), overwrite=overwrite)
    assert session
    if session.outcome.status != "finished":
        raise DecodescopeError(f"{session.outcome.message} What was recorded is in {path}.")
    return session


def load(path: str | os.PathLike[str]) -> Session:
    return read_session(Path(path))
