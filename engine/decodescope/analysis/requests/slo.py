"""Judges a set of requests by its latency limits, and audits its outputs, as MLPerf does."""

from bisect import bisect_left
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.requests.latency import (
    finish_reasons,
    latencies,
    output_lengths,
    throughput,
)
from decodescope.analysis.statistics import Times, spread
from decodescope.session.session import Session, cached
from decodescope.spec.slo import SLO

SLOVerdict = Literal["pass", "fail", "too few requests"]
# The limits are for the 99th percentile, and a pass must be 99% sure.
_SHARE_OVER = _DOUBT = 0.01


class LimitCheck(NamedTuple):
    limit_ms: float
    p99_ms: float | None
    # Requests that have the figure or failed; those of them that were too slow or failed.
    judged: int
    over: int
    # The fewest that would pass with that many over.
    needed: int
    verdict: SLOVerdict


class SLOResult(NamedTuple):
    verdict: SLOVerdict
    checks: dict[str, LimitCheck]
    # Requests a second that ended well and met every limit.
    goodput: float | None


def check_slo(session: Session, limits: SLO) -> SLOResult | None:
    if not (given := limits.model_dump(exclude_none=True)):
        return None
    times, reasons = latencies(session)._asdict(), finish_reasons(session)
    failed, whole = reasons == "error", bool((reasons != "").all())
    checks = {name: _check(times[name], failed, limit, whole) for name, limit in given.items()}
    verdicts = {check.verdict for check in checks.values()}
    if any(audits(session).values()):
        verdicts.add("fail")
    slow = np.any([times[name] > limit for name, limit in given.items()], axis=0)
    good = np.count_nonzero((reasons != "") & ~failed & ~slow)
    duration_ms = throughput(session).duration_ms
    worst: tuple[SLOVerdict, ...] = ("fail", "too few requests", "pass")
    return SLOResult(
        verdict=next(verdict for verdict in worst if verdict in verdicts),
        checks=checks,
        goodput=float(1000 * good / duration_ms) if duration_ms else None,
    )


def _check(times: Times, failed: NDArray[np.bool_], limit_ms: float, whole: bool) -> LimitCheck:
    """A run that was cut short cannot pass: the requests that it left may be the slowest."""
    judged = int(np.count_nonzero(failed | ~np.isnan(times)))
    over = int(np.count_nonzero(failed | (times > limit_ms)))
    needed = requests_needed(over)
    verdict: SLOVerdict = "pass" if whole and judged >= needed else "too few requests"
    if over and judged - over <= judged * 99 // 100:
        verdict = "fail"
    return LimitCheck(limit_ms, spread(times).p99_ms, judged, over, needed, verdict)


def requests_needed(over: int) -> int:
    """So many that, were 1% of all requests too slow, as few as `over` would be a 1% chance."""
    # Slow to import, and only a run with limits needs it.
    from scipy.special import bdtr

    counts = range(over + 1, 1000 * (over + 1))
    return counts[
        bisect_left(counts, True, key=lambda n: bool(bdtr(over, n, _SHARE_OVER) <= _DOUBT))
    ]


@cached
def audits(session: Session) -> dict[str, list[int]]:
    """For each audit, the requests that fail it. They need the tokens' ids."""
    if not session.info.observed.token_ids:
        return {}
    results, lengths = session.tables["results"], output_lengths(session)
    ended = results["request"]
    ids = np.append(session.tokens["id"][session.tokens_by_request.order], -1)
    stops, counts = session.tokens_by_request.ends[ended], lengths[ended]
    is_eos = np.isin(ids, session.info.model.eos_ids)
    failing = {
        "first_token": np.where(counts > 0, ids[stops - counts], -1) != results["first_id"],
        # [EOS, EOS] alone is how an empty output is given a TPOT.
        "eos": (counts > 2) & is_eos[stops - 1] & is_eos[np.maximum(stops - 2, 0)],
        "token_count": counts != results["token_count"],
    }
    return {name: sorted(ended[fails].tolist()) for name, fails in failing.items()}
