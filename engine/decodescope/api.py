"""The Python API; see docs/python.md."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from decodescope.backends.local.engine import Engine
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.export.columns import as_arrays
from decodescope.results.kinds import kind_of, read_result
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.experiment.ratios import compare_sessions
from decodescope.studies.experiment.result import ExperimentResult

__all__ = [
    "DecodescopeError",
    "Engine",
    "ExperimentResult",
    "RunSpec",
    "Server",
    "Session",
    "compare",
    "load",
    "report",
    "run",
    "table",
]

StrPath: TypeAlias = str | os.PathLike[str]


def run(
    spec: RunSpec | Mapping[str, Any],
    path: StrPath,
    *,
    overwrite: bool = False,
    engine: Engine | Server | None = None,
) -> Session:
    """Profile a generation, and save it to `path`.

    An Engine keeps the model between runs, and a Server gets the requests instead.
    Raises DecodescopeError unless the run finished.
    """
    if isinstance(spec, RunSpec):
        spec = {name: getattr(spec, name) for name in spec.model_fields_set}
    with Engine() as own:
        session = (engine or own).run(make_spec(spec), Path(path), overwrite=overwrite)
    assert session
    if session.outcome.status != "finished":
        raise DecodescopeError(f"{session.outcome.message} What was recorded is in {path}.")
    return session


def load(path: StrPath) -> Session:
    """Open a saved session."""
    return read_session(Path(path))


def report(session: Session | ExperimentResult | StrPath) -> dict[str, Any]:
    """What `decodescope report --json` prints of a session, a comparison or any saved file."""
    result = _opened(session)
    return kind_of(result).as_json(result)


def table(session: Session | ExperimentResult | StrPath, name: str) -> dict[str, NDArray[Any]]:
    """One array for each column of a CSV table, as `pandas.DataFrame` takes them.

    A session has tokens, steps, requests, places and rounds. An absent number is NaN.
    """
    result = _opened(session)
    return as_arrays(kind_of(result).columns(result, name))


def compare(a: Session | StrPath, b: Session | StrPath) -> ExperimentResult:
    """Compare two sessions as they were recorded. Each ratio is b over a."""
    first, second = (side if isinstance(side, Session) else load(side) for side in (a, b))
    return compare_sessions(first, second)


def _opened(source: object) -> Any:
    return read_result(Path(source)) if isinstance(source, str | os.PathLike) else source
