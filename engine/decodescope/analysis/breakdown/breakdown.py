"""Splits each request's time into parts that add up to it."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.breakdown.causes import CAUSES, Breakdown
from decodescope.analysis.breakdown.from_outside import parts_from_outside
from decodescope.analysis.requests.latency import latencies
from decodescope.analysis.statistics import Times
from decodescope.session.session import Session, cached
from decodescope.session.stages import GRAMMAR_STAGES, SPECULATION_STAGES

_STAGES_OF_CAUSE = {
    "decode": ("forward",),
    "grammar": GRAMMAR_STAGES,
    "sampling": ("sampling",),
    "speculation": tuple(stage for stage in SPECULATION_STAGES if stage not in GRAMMAR_STAGES),
    "profiler": ("probe",),
    "stalled": ("stalled",),
}


class Total(NamedTuple):
    ms: float
    share: float
    is_estimate: bool


@cached
def breakdown(session: Session) -> Breakdown:
    parts, estimated = (
        _from_the_steps(session)
        if session.info.observed.engine_steps
        else parts_from_outside(session)
    )
    total = latencies(session).total_ms
    left, whole = np.nan_to_num(total).clip(0), {}
    # Two clocks can disagree a little, so no part takes more than the earlier ones have left.
    for cause in filter(parts.__contains__, CAUSES):
        whole[cause] = np.minimum(np.nan_to_num(parts[cause]).clip(0), left)
        left = left - whole[cause]
    whole = {cause: times for cause, times in whole.items() if times.any()} | {"unexplained": left}
    ended = {cause: np.where(np.isnan(total), np.nan, times) for cause, times in whole.items()}
    return Breakdown(ended, estimated)


def totals(session: Session) -> dict[str, Total]:
    """Over the requests that have ended, the largest first."""
    parts, estimated = breakdown(session)
    sums = {cause: float(np.nansum(times)) for cause, times in parts.items()}
    if not (whole := sum(sums.values())):
        return {}
    return {
        cause: Total(sums[cause], sums[cause] / whole, cause in estimated)
        for cause in sorted(sums, key=sums.__getitem__, reverse=True)
    }


def _from_the_steps(session: Session) -> Breakdown:
    times, steps, tokens = latencies(session), session.steps, session.tokens
    first = np.full(len(session.requests), len(steps))
    last = np.full(len(session.requests), -1)
    owners, token_steps = (np.ascontiguousarray(tokens[name]) for name in ("request", "step"))
    np.minimum.at(first, owners, token_steps)
    np.maximum.at(last, owners, token_steps)

    def after_the_first_token(by_step: Times) -> Times:
        so_far = np.concatenate([[0], np.nan_to_num(by_step).cumsum(), [0]])
        return np.where(last >= 0, so_far[last + 1] - so_far[first + 1], 0)

    is_prefill = steps["prefill"] != 0
    parts = {
        "queue": times.queue_ms,
        "compile": times.compile_ms,
        "prefill": times.prefill_ms + np.nan_to_num(times.first_sample_ms),
        "blocked": after_the_first_token(np.where(is_prefill, steps["total_ms"], 0)),
    }
    for cause, stages in _STAGES_OF_CAUSE.items():
        by_step = np.nansum([steps[f"{stage}_ms"] for stage in stages], axis=0)
        parts[cause] = after_the_first_token(np.where(is_prefill, 0, by_step))
    return Breakdown(parts)
