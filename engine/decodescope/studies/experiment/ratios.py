"""Sets each variant against the base, stage by stage."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from decodescope.analysis.findings import server_faults
from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.stages import decode_steps
from decodescope.session.session import Session
from decodescope.studies.answers.agreement import recorded_agreement
from decodescope.studies.answers.outputs import compare_answers, grammar_change
from decodescope.studies.experiment.basis import (
    Conditions,
    conditions_of,
    count_errors,
    reasons_for_no_verdict,
)
from decodescope.studies.experiment.intervals import (
    block_means,
    from_repeats,
    from_single_runs,
    variance_within,
)
from decodescope.studies.experiment.metrics import (
    METRICS,
    PAUSE_NOISE,
    as_metric,
    is_timed_as_a_client,
    metric_means,
    ttft_variance,
)
from decodescope.studies.experiment.result import ExperimentResult, Side, StageRatio, Variant
from decodescope.studies.experiment.sides import (
    check_has_decode_steps,
    describe_side,
    describe_unfinished,
    differences,
    first_divergence,
    length_shift,
    same_prompts,
    same_vocabulary,
    token_times,
)
from decodescope.studies.experiment.traffic import TrafficLog

# A change in anything else can change the forward pass.
_APART_FROM_THE_FORWARD_PASS = {
    *("sampling", "grammar", "max_tokens", "min_tokens", "stop", "like"),
    *("detail", "keep_logits", "limits", "trust_remote_code"),
}
# The least that is allowed for drift between two runs, as the standard deviation of a log ratio.
_MIN_DRIFT, _MIN_SERVER_DRIFT = 0.15, 0.05


class Measured(NamedTuple):
    name: str
    # Its first run.
    session: Session
    # Whether any side of the comparison is a server.
    as_a_client: bool
    # Of every run: each stage's and metric's mean, and how it went.
    means: list[dict[str, float]]
    conditions: list[Conditions]
    # Where all sides get the same traffic, and each run starts cold.
    traffic: TrafficLog | None = None

    def add(self, run: Session) -> None:
        times = token_times(run, self.as_a_client)
        stages = {stage: float(values.mean()) for stage, values in times.items()}
        self.means.append(stages | metric_means(run, self.as_a_client))
        self.conditions.append(conditions_of(run))
        if self.traffic:
            self.means[-1]["request"] = self.traffic.add(run)
            self.conditions[-1] = self.conditions[-1]._replace(cache_doubt=None)

    def described(self, repeats: int) -> Side:
        side = describe_side(self.name, self.session, self.as_a_client)
        return side.model_copy(update={"traffic": self.traffic and self.traffic.mean(repeats)})


def compare_sessions(
    base: Session, other: Session, names: tuple[str, str] = ("A", "B")
) -> ExperimentResult:
    as_a_client, sides = is_timed_as_a_client(base, other), []
    for name, session in zip(names, (base, other), strict=True):
        check_has_decode_steps(session, name)
        sides.append(Measured(name, session, as_a_client, [], []))
        sides[-1].add(session)
    faults = [
        f"{side.name}: {fault.title}. {fault.message}"
        for side in sides
        for fault in server_faults(side.session)
    ]
    result = judge_sides(sides, forced=False, notes=faults)
    if not (same_prompts(base, other) and same_vocabulary(base, other)):
        return result
    variant = result.variants[0].model_copy(update={"agreement": recorded_agreement(base, other)})
    return result.model_copy(update={"variants": [variant]})


def judge_sides(
    sides: list[Measured],
    forced: bool,
    notes: list[str],
    control: Measured | None = None,
    tries_a_patch: bool = False,
    failed: Sequence[Variant] = (),
) -> ExperimentResult:
    """`control` is the last side over again, where the outputs were cut to equal lengths."""
    base, *others = sides
    repeats = max(1, min(len(side.means) for side in (*sides, *filter(None, [control]))))
    notes = notes + [
        note for side in sides for note in describe_unfinished(side.name, side.session)
    ]
    if repeats == 1 and others:
        notes.append(
            "Each session ran only once, so the intervals are widened to allow for the machine's "
            "speed drifting between runs."
        )
    variants = []
    for other in others:
        pair = base.session, other.session
        has_answers = not forced and not control
        outputs = {
            "answers": compare_answers(*pair, same_prompts(*pair)) if has_answers else None,
            "grammar_change": grammar_change(*pair, tries_a_patch),
        }
        variant = _variant(base, other, repeats, len(others), at_equal_lengths=bool(control))
        variants.append(variant.model_copy(update=outputs))
    against_itself = control and _variant(sides[-1], control, repeats, 1, False).stages.get("total")
    if against_itself and against_itself.verdict in ("slower", "faster"):
        notes.append(
            "Two runs with identical settings differed, so the server was too noisy for a verdict."
        )
        variants = list(map(_without_verdicts, variants))
    return ExperimentResult(
        started=datetime.now(UTC),
        repeats=repeats,
        forced=forced,
        base=base.described(repeats),
        variants=[*variants, *failed],
        notes=notes,
        control=against_itself,
    )


def failed_variant(name: str, failure: str) -> Variant:
    nothing: dict[str, Any] = dict.fromkeys(("acceptance_length", "parting", "lengths"))
    empty: dict[str, Any] = {key: {} for key in ("setup", "series", "quantiles", "stages")}
    return Variant(name=name, tokens=0, differences={}, failure=failure, **nothing, **empty)


def _variant(
    base: Measured, other: Measured, repeats: int, variant_count: int, at_equal_lengths: bool
) -> Variant:
    changed = differences(base.session, other.session)
    first, second = (_columns(side, repeats) for side in (base, other))
    # A stage that a strategy never needed took no time at all.
    shared = [
        name
        for name in first
        if all(name in session and session[name].min() > 0 for session in (first, second))
    ]
    runs = [(side.name, side.conditions[:repeats]) for side in (base, other)]
    withheld = reasons_for_no_verdict(runs, list(first | second), at_equal_lengths)
    variances = _variances(base, other, changed, shared) if repeats == 1 else {}

    def judge(name: str) -> StageRatio:
        if name not in shared or name in withheld:
            base_ms, ms = _mean(first.get(name)), _mean(second.get(name))
            return StageRatio(base_ms=base_ms, ms=ms, withheld=withheld.get(name))
        # The metrics have half of the false alarms, and the stages the other half.
        claims = 2 * variant_count * sum((one in METRICS) == (name in METRICS) for one in shared)
        if repeats > 1:
            return from_repeats(first[name], second[name], claims)
        return from_single_runs(first[name][0], second[name][0], variances[name], claims)

    ratios = {name: judge(name) for name in first | second}
    return Variant(
        **dict(other.described(repeats)),
        errors=count_errors(base.conditions[:repeats], other.conditions[:repeats]),
        metrics={
            name: as_metric(name, ratios[name], repeats, base.session.info.spec.limits.itl_ms)
            for name in METRICS
            if name in ratios
        },
        stages={name: ratio for name, ratio in ratios.items() if name not in METRICS},
        differences=changed,
        parting=first_divergence(base.session, other.session),
        lengths=length_shift(base.session, other.session),
    )


def _columns(side: Measured, repeats: int) -> dict[str, Times]:
    """Each figure's mean in every repeat."""
    runs = side.means[:repeats]
    return {name: np.array([means.get(name, 0) for means in runs]) for name in runs[0]}


def _variances(
    base: Measured, other: Measured, changed: dict[str, tuple[str, str]], names: list[str]
) -> dict[str, float]:
    """For two single runs, whose own steps cannot show how far two runs drift apart."""
    sides = [token_times(side.session, side.as_a_client) for side in (base, other)]
    within = {
        stage: sum(variance_within(times[stage]) for times in sides)
        for stage in names
        if stage not in METRICS
    }
    if "ttft" in names:
        are_paired = same_prompts(base.session, other.session)
        within["ttft"] = ttft_variance(base.session, other.session, are_paired)
    within["tpot"] = within.get("total", 1)
    # It has some of each.
    within["throughput"] = within["request"] = max(within["tpot"], within.get("ttft", 0) / 4)
    if not any(side.session.info.observed.stage_times for side in (base, other)) and all(sides):
        # Nothing of its machine is seen, but one that drifts does so within a run too.
        wavering = (np.log(block_means(times["total"]).clip(1e-9)).std() for times in sides)
        drift = max(_MIN_SERVER_DRIFT, math.hypot(*wavering))
    else:
        drift = max(_MIN_DRIFT, _drift(base.session, other.session, changed))
    variances = {name: variance + drift**2 for name, variance in within.items()}
    # A pause is itself a wavering, and must not be taken for the machine's.
    return variances | {"pause": PAUSE_NOISE**2 + _MIN_DRIFT**2}


def _without_verdicts(variant: Variant) -> Variant:
    groups = {
        group: {
            name: ratio.model_copy(update={"verdict": ratio.verdict and "inconclusive"})
            for name, ratio in getattr(variant, group).items()
        }
        for group in ("metrics", "stages")
    }
    return variant.model_copy(update=groups)


def _drift(base: Session, other: Session, changed: dict[str, tuple[str, str]]) -> float:
    """From work that was the same in both: a fixed sum, and the forward pass unless it changed."""
    groups = {name.partition(".")[0] for name in changed}
    same_work = []
    if "hardware" not in groups:
        same_work.append([session.tables["memory"]["pace_ms"] for session in (base, other)])
    if groups <= _APART_FROM_THE_FORWARD_PASS:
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
