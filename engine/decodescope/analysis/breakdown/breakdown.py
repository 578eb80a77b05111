"""Splits each request's time into parts that add up to it."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.breakdown.causes import CAUSES, Breakdown, Pauses, Waits
from decodescope.analysis.breakdown.from_outside import (
    parts_from_outside,
    pauses_from_outside,
    waits_from_outside,
)
from decodescope.analysis.breakdown.from_steps import (
    parts_from_steps,
    pauses_from_steps,
    waits_from_steps,
)
from decodescope.analysis.requests.latency import latencies
from decodescope.session.session import Session, cached


class Total(NamedTuple):
    ms: float
    share: float
    is_estimate: bool


@cached
def breakdown(session: Session) -> Breakdown:
    parts, estimated = (
        parts_from_steps(session)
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


def waits(session: Session) -> Waits:
    is_seen = session.info.observed.engine_steps
    return waits_from_steps(session) if is_seen else waits_from_outside(session)


def pauses(session: Session) -> Pauses:
    is_seen = session.info.observed.engine_steps
    return pauses_from_steps(session) if is_seen else pauses_from_outside(session)
