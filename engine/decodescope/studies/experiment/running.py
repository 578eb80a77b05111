"""Runs a plan's set-ups in turn, again and again."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from threading import Event

from decodescope.backends.backend import Backend
from decodescope.errors import DecodescopeError
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.experiment.plans import Plan
from decodescope.studies.experiment.ratios import Measured, judge_sides
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.sides import token_times

# Unless the repeats are given. The end depends on the time alone, and never on the results.
MIN_REPEATS, MAX_REPEATS, SECONDS = 5, 200, 60


def run_experiment(
    backend: Backend,
    plan: Plan,
    repeats: int | None = None,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> ExperimentResult | None:
    """After a stop it gives the repeats that were whole, or None if there was none."""
    names, notes = list(plan.specs), list(plan.notes)
    sides: dict[str, Measured] = {}
    started, done = time.monotonic(), 0.0
    for repeat in range(repeats or MAX_REPEATS):
        if done >= 1:
            break
        # Each order and its reverse, so that a steady drift cancels.
        for name in names[::-1] if repeat % 2 else names.copy():
            on_update(Progress(text=f"Repeat {repeat + 1}: {name}", fraction=done))
            try:
                session = _trial(backend, plan.specs[name], 0 if plan.forced else repeat, stop)
                if not session:
                    return (
                        judge_sides(_in_order(sides, names), plan.forced, notes) if repeat else None
                    )
                means = {
                    stage: float(times.mean())
                    for stage, times in token_times(session, name).items()
                }
            except DecodescopeError as error:
                if name == names[0] or len(names) == 2:
                    raise DecodescopeError(f"With {name}: {error}") from error
                names.remove(name)
                notes.append(f"{name} was left out. {error}")
                continue
            sides.setdefault(name, Measured(name, session, [])).means.append(means)
            # Loading is no part of the time allowed.
            started = time.monotonic() if len(sides) == 1 else started
        by_time = min((time.monotonic() - started) / SECONDS, (repeat + 1) / MIN_REPEATS)
        done = (repeat + 1) / repeats if repeats else max(by_time, (repeat + 1) / MAX_REPEATS)
    return judge_sides(_in_order(sides, names), plan.forced, notes)


def _in_order(sides: dict[str, Measured], names: list[str]) -> list[Measured]:
    return [sides[name] for name in names]


def _trial(backend: Backend, spec: RunSpec, repeat: int, stop: Event | None) -> Session | None:
    """Free runs draw other texts in each repeat, so that the interval covers those too."""
    seed = spec.sampling.seed_of(repeat * len(spec.all_prompts))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        session = backend.run(
            changed(spec, {"sampling.seed": seed}), Path(folder, "trial.h5"), stop=stop
        )
    if not session or session.outcome.status == "stopped":
        return None
    results = session.tables["results"]
    problems = results["problem"][results["finish_reason"] == b"error"]
    if session.outcome.status == "failed" or (len(problems) and spec.all_prompts[0].forced):
        raise DecodescopeError(session.outcome.message or problems[0].decode(errors="ignore"))
    return session
