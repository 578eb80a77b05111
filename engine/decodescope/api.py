"""The Python API; see docs/python.md."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from decodescope.backends.inside.inside import GOES_ON, InsideVllm
from decodescope.backends.launch.command import configurations, split_command
from decodescope.backends.launch.launcher import Launcher
from decodescope.backends.local.engine import Engine
from decodescope.backends.proxy.addresses import LOOPBACK
from decodescope.backends.proxy.proxy import Proxy
from decodescope.backends.server.server import Server
from decodescope.errors import DecodescopeError
from decodescope.export.columns import as_arrays
from decodescope.results.kinds import kind_of, read_result
from decodescope.results.load_sweep import overlaid, sweep_and_save
from decodescope.session.info import Progress
from decodescope.session.reader import read_session
from decodescope.session.session import Session
from decodescope.spec.declaration import validated
from decodescope.spec.groups.slo import SLO
from decodescope.spec.resolving import make_spec
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import flattened
from decodescope.spec.trust import Trust
from decodescope.studies.best_configuration.result import BestConfiguration
from decodescope.studies.best_configuration.search import find_best
from decodescope.studies.experiment import cures, plans
from decodescope.studies.experiment.fixing import fix_grammar
from decodescope.studies.experiment.ratios import compare_sessions
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.trials import run_experiment, run_launched
from decodescope.studies.load_sweep.result import LoadResult
from decodescope.studies.load_sweep.spec import (
    SET_BY_THE_SWEEP,
    LoadSpec,
    for_made_up_prompts,
    make_load_spec,
    names_prompts,
)

__all__ = [
    "BestConfiguration",
    "DecodescopeError",
    "Engine",
    "ExperimentResult",
    "LoadResult",
    "RunSpec",
    "Server",
    "Session",
    "best_configuration",
    "compare",
    "compare_loads",
    "fix",
    "load",
    "markdown",
    "record",
    "record_vllm",
    "report",
    "run",
    "sweep",
    "sweep_launch",
    "sweep_load",
    "table",
    "try_cure",
]

StrPath: TypeAlias = str | os.PathLike[str]
Result: TypeAlias = Session | ExperimentResult | LoadResult | BestConfiguration | StrPath


def run(
    spec: RunSpec | Mapping[str, Any] | Session,
    path: StrPath,
    *,
    overwrite: bool = False,
    engine: Engine | Server | None = None,
) -> Session:
    """Profile a generation, and save it to `path`.

    An Engine keeps the model between runs, and a Server gets the requests instead.
    Raises DecodescopeError unless the run finished.
    """
    with Engine() as own:
        session = (engine or own).run(make_spec(_given(spec)), Path(path), overwrite=overwrite)
    assert session
    if session.outcome.status != "finished":
        raise DecodescopeError(f"{session.outcome.message} What was recorded is in {path}.")
    return session


def sweep_load(
    spec: RunSpec | Mapping[str, Any] | Session,
    path: StrPath | None = None,
    *,
    engine: Engine | Server | None = None,
    rates: Sequence[float] = (),
    concurrencies: Sequence[int] = (),
    input_tokens: int | None = None,
    time_limit: float = 60,
    overwrite: bool = False,
) -> LoadResult:
    """Find how much load a server or a model can take, as `decodescope load` does."""
    given = {"rates": rates, "concurrencies": concurrencies, "input_tokens": input_tokens}
    whole, asked = _for_a_load(spec, given | {"time_limit": time_limit})
    target = None if path is None else Path(path)
    with Engine() as own:
        result = sweep_and_save(engine or own, whole, asked, target, overwrite)
    assert result
    if result.failure:
        saved = f" What was measured is in {target}." if target else ""
        raise DecodescopeError(result.failure + saved)
    return result


def _for_a_load(
    spec: RunSpec | Mapping[str, Any] | Session, given: dict[str, Any]
) -> tuple[RunSpec, LoadSpec]:
    settings = _given(spec)
    idle = [key for key in SET_BY_THE_SWEEP if key in flattened(settings)]
    if idle and not isinstance(spec, Session):
        raise DecodescopeError(f"The sweep sets {idle[0]} itself. Leave it out.")
    asked = make_load_spec(given, names_prompts(settings))
    return make_spec(settings, for_made_up_prompts(settings) if asked.input_tokens else {}), asked


@contextmanager
def record(
    server: str,
    path: StrPath,
    *,
    port: int | None = 0,
    host: str = LOOPBACK,
    text: bool = True,
    overwrite: bool = False,
) -> Iterator[str]:
    """Records the requests that are sent, within the block, to the URL that this gives.

    They pass on to `server`. Raises DecodescopeError at the block's end if the recording failed.
    """
    with Proxy(server, host, port, text) as proxy, _recording(proxy, Path(path), overwrite):
        yield proxy.url


@contextmanager
def record_vllm(
    command: Sequence[str],
    path: StrPath,
    *,
    detail: Literal["timing", "full"] = "timing",
    ssh: str | None = None,
    folder: StrPath | None = None,
    overwrite: bool = False,
) -> Iterator[str]:
    """Starts vLLM with the plug-in, and records inside it until the block ends, which stops it.

    It gives vLLM's URL once that takes requests. With no command, it reads a plug-in's `folder`.
    """
    if (
        isinstance(command, str)
        or bool(command) == bool(folder)
        or detail not in ("timing", "full")
    ):
        raise DecodescopeError(
            "Give either vLLM's command, as a list, or a folder. The detail is timing or full."
        )
    words, logs = list(map(os.fspath, command)), folder and os.fspath(folder)
    with (
        InsideVllm(words, detail=detail, ssh=ssh, folder=logs or None) as inside,
        _recording(inside, Path(path), overwrite) as recording,
    ):
        while command and not inside.is_ready and not recording.done():
            time.sleep(0.05)
        if inside.is_ready or not command:
            yield inside.url
            return
    raise DecodescopeError("The command ended before vLLM took requests.")


@contextmanager
def _recording(
    backend: Proxy | InsideVllm, path: Path, overwrite: bool
) -> Iterator[Future[Session]]:
    """The block begins once the session's file has been made."""
    stop, has_begun, backend.keeps_rows = Event(), Event(), False

    def note(update: Progress | Session) -> None:
        if isinstance(update, Session) or update.text.startswith(GOES_ON):
            has_begun.set()

    with ThreadPoolExecutor(1) as pool:
        recording = pool.submit(
            backend.record, path, overwrite=overwrite, stop=stop, on_update=note
        )
        recording.add_done_callback(lambda _: has_begun.set())
        try:
            has_begun.wait()
            if recording.done():
                recording.result()
            yield recording
        finally:
            stop.set()
        if (outcome := recording.result().outcome).status != "finished":
            raise DecodescopeError(f"{outcome.message} What was recorded is in {path}.")


def markdown(session: Result) -> str:
    """The report of a session or of any result, fit to paste into a pull request."""
    result = _opened(session)
    return kind_of(result).markdown(result)


def load(path: StrPath) -> Session:
    """Open a saved session."""
    return read_session(Path(path))


def report(session: Result) -> dict[str, Any]:
    """What `decodescope report --json` prints of a session, a comparison or any saved file."""
    result = _opened(session)
    return kind_of(result).as_json(result)


def table(session: Result, name: str) -> dict[str, NDArray[Any]]:
    """One array for each column of a CSV table, as `pandas.DataFrame` takes them.

    A session has tokens, steps, requests, places and rounds. An absent number is NaN.
    """
    result = _opened(session)
    return as_arrays(kind_of(result).columns(result, name))


def compare(
    a: Session | StrPath,
    b: Session | StrPath,
    *,
    again: bool = False,
    repeats: int | None = None,
    engine: Engine | Server | None = None,
) -> ExperimentResult:
    """Compare two sessions as they were recorded, or run both again. Each ratio is b over a."""
    first, second = _session(a), _session(b)
    if again or repeats:
        _check_place([first, second], engine)
        return _run_plan(plans.both_again({"A": first, "B": second}), repeats, engine)
    if engine:
        raise DecodescopeError("An engine has no effect without again=True.")
    return compare_sessions(first, second)


def compare_loads(a: LoadResult | StrPath, b: LoadResult | StrPath) -> LoadResult:
    """Join two load sweeps, so that their report says which carries more."""
    sweeps = {"A": _opened(a), "B": _opened(b)}
    if not all(isinstance(one, LoadResult) for one in sweeps.values()):
        raise DecodescopeError("Both must be load sweeps. Give two sessions to compare().")
    return overlaid(sweeps)


def sweep(
    session: Session | StrPath,
    variants: Mapping[str, Mapping[str, Any]],
    *,
    free: bool = False,
    answers: bool = False,
    repeats: int | None = None,
    engine: Engine | Server | None = None,
) -> ExperimentResult:
    """Run a session again under other settings, as `decodescope sweep` does.

    Each variant has a name, and the settings that it changes by their dotted keys.
    """
    if not variants:
        raise DecodescopeError("Give a variant, as in {'greedy': {'sampling.temperature': 0}}.")
    base, changes = _session(session), {name: dict(own) for name, own in variants.items()}
    _check_place([base], engine)
    return _run_plan(plans.vary(base, changes, free, answers=answers), repeats, engine)


def sweep_launch(
    session: Session | StrPath,
    command: str,
    vary: Mapping[str, Sequence[object]],
    *,
    limits: Mapping[str, float] | None = None,
    repeats: int | None = None,
    ssh: str | None = None,
    api_key: str | None = None,
) -> ExperimentResult:
    """Send a session's traffic to each configuration of a server, as `sweep --launch` does."""
    words, slo = split_command(command), _slo(limits)
    plan = cures.launch_each(_session(session), words, _as_options(vary), slo)
    result = run_launched(Launcher(ssh, api_key), plan, repeats)
    assert result
    return result


def try_cure(
    session: Session | StrPath,
    kind: str,
    *,
    command: str | None = None,
    engine: Engine | Server | None = None,
    limits: Mapping[str, float] | None = None,
    repeats: int | None = None,
    ssh: str | None = None,
    api_key: str | None = None,
) -> ExperimentResult:
    """Try the cure of a session's finding, as `sweep --try` does. A flag needs the `command`."""
    finding = cures.finding_named(base := _session(session), kind)
    words = [] if command is None else split_command(command)
    plan = cures.try_cure(base, finding, words, _slo(limits))
    if not words:
        if ssh or api_key:
            raise DecodescopeError("ssh and api_key have no effect without a command.")
        _check_place([base], engine)
        return _run_plan(plan, repeats, engine)
    if engine:
        raise DecodescopeError("An engine has no effect with a command.")
    result = run_launched(Launcher(ssh, api_key), plan, repeats)
    assert result
    return result


def best_configuration(
    spec: RunSpec | Mapping[str, Any] | Session,
    command: str,
    vary: Mapping[str, Sequence[object]],
    *,
    input_tokens: int | None = None,
    time_limit: float | None = None,
    ssh: str | None = None,
    api_key: str | None = None,
) -> BestConfiguration:
    """Find the configuration that carries the most load, as `load --launch --vary` does."""
    whole, asked = _for_a_load(spec, {"input_tokens": input_tokens, "time_limit": time_limit})
    sides = configurations(split_command(command), _as_options(vary))
    names_a_model = not isinstance(spec, Session) and "model" in _given(spec)
    result = find_best(Launcher(ssh, api_key, names_a_model), whole, asked, sides, time_limit)
    assert result
    return result


def _slo(limits: Mapping[str, float] | None) -> SLO:
    return validated(SLO, dict(limits or {}))


def _as_options(vary: Mapping[str, Sequence[object]]) -> list[str]:
    if any(isinstance(own, str) or "," in "".join(map(str, own)) for own in vary.values()):
        raise DecodescopeError("Give each name a list of values, none of which holds a comma.")
    return [f"{name}={','.join(map(str, values))}" for name, values in vary.items()]


def fix(session: Session | StrPath, *, engine: Engine | Server | None = None) -> ExperimentResult:
    """Patch a session's grammar until its outputs are valid, as `decodescope sweep --fix` does."""
    _check_place([base := _session(session)], engine)
    with Engine() as own:
        result = fix_grammar(engine or own, base)
    assert result
    return result


def _check_place(sessions: list[Session], engine: Engine | Server | None) -> None:
    if any(bool(session.info.server) != isinstance(engine, Server) for session in sessions):
        raise DecodescopeError(
            "A server's session needs a Server as its engine, and any other session an Engine."
        )


def _run_plan(
    plan: plans.Plan, repeats: int | None, engine: Engine | Server | None
) -> ExperimentResult:
    with Engine() as own:
        result = run_experiment(engine or own, plan, repeats)
    assert result
    return result


def _session(source: Session | StrPath) -> Session:
    return source if isinstance(source, Session) else load(source)


def _given(spec: RunSpec | Mapping[str, Any] | Session) -> dict[str, Any]:
    if isinstance(spec, Session):
        return dict(Trust().applied_to(spec.spec_to_repeat()))
    if isinstance(spec, RunSpec):
        return {name: getattr(spec, name) for name in spec.model_fields_set}
    return dict(spec)


def _opened(source: object) -> Any:
    return read_result(Path(source)) if isinstance(source, str | os.PathLike) else source
