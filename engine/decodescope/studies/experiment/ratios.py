"""Sets each variant against the base, stage by stage."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import decode_steps
from decodescope.session.session import Session
from decodescope.studies.experiment.intervals import from_repeats, from_single_runs
from decodescope.studies.experiment.result import ExperimentResult, StageRatio, Variant
from decodescope.studies.experiment.sides import (
    describe_side,
    describe_unfinished,
    differences,
    first_divergence,
    length_shift,
    token_times,
)

# A change in anything else can change the forward pass.
_APART_FROM_THE_FORWARD_PASS = {
    *("sampling", "grammar", "max_tokens", "min_tokens", "stop", "like"),
    *("detail", "keep_logits", "limits", "trust_remote_code"),
}


class Measured(NamedTuple):
    name: str
    # Its first run, and each stage's mean in every run.
    session: Session
    means: list[dict[str, float]]


def compare_sessions(
    base: Session, other: Session, names: tuple[str, str] = ("A", "B")
) -> ExperimentResult:
    sides = [
        Measured(name, session, []) for name, session in zip(names, (base, other), strict=True)
    ]
    return judge_sides(sides, forced=False, notes=[])


def judge_sides(sides: list[Measured], forced: bool, notes: list[str]) -> ExperimentResult:
    base, *others = sides
    repeats = max(1, min(len(side.means) for side in sides))
    notes = notes + [
        note for side in sides for note in describe_unfinished(side.name, side.session)
    ]
    if repeats == 1:
        notes.append("Each ran once, so the intervals allow for the drift between runs.")
    return ExperimentResult(
        started=datetime.now(UTC),
        repeats=repeats,
        forced=forced,
        base=describe_side(base.name, base.session),
        variants=[_variant(base, other, repeats, len(others)) for other in others],
        notes=notes,
    )


def _variant(base: Measured, other: Measured, repeats: int, variant_count: int) -> Variant:
    changed = differences(base.session, other.session)
    judge: Callable[..., StageRatio] = from_repeats
    if repeats > 1:
        first, second = (
            {
                stage: np.array([means[stage] for means in side.means[:repeats]])
                for stage in side.means[0]
            }
            for side in (base, other)
        )
    else:
        first, second = (token_times(side.session, side.name) for side in (base, other))
        judge = partial(from_single_runs, drift=_drift(base.session, other.session, changed))

    def has_a_ratio(stage: str) -> bool:
        # A stage that a strategy never needed took no time at all.
        least = np.min if repeats > 1 else np.max
        return all(stage in side and least(side[stage]) > 0 for side in (first, second))

    claims = variant_count * sum(map(has_a_ratio, first))
    stages = {
        stage: judge(first[stage], second[stage], claims=claims)
        if has_a_ratio(stage)
        else StageRatio(base_ms=_mean(first.get(stage)), ms=_mean(second.get(stage)))
        for stage in first | second
    }
    return Variant(
        **dict(describe_side(other.name, other.session)),
        stages=stages,
        differences=changed,
        parting=first_divergence(base.session, other.session),
        lengths=length_shift(base.session, other.session),
    )


def _drift(base: Session, other: Session, changed: dict[str, tuple[str, str]]) -> float:
    """From work that was the same in both: a fixed sum, and the forward pass unless it changed."""
    groups = {name.partition(".")[0] for name in changed}
    same_work = []
    if "hardware" not in groups:
        same_work.append([session.tables["memory"]["pace_ms"] for session in (base, other)])
    if groups <= _APART_FROM_THE_FORWARD_PASS and base.info.observed.stage_times:
        same_work.append([decode_steps(session)["forward_ms"] for session in (base, other)])
    ratios = [
        second.mean() / first.mean()
        for first, second in same_work
        if (first > 0).any() and (second > 0).any()
    ]
    # Taken as two deviations, so that the interval is wider than the drift that was seen.
    return max((abs(math.log(ratio)) / 2 for ratio in ratios), default=0)


def _mean(times: Times | None) -> float | None:
    return None if times is None else float(times.mean())
