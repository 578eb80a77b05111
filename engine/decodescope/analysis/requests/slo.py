"""Judges a set of requests by its latency limits, and audits its outputs, as MLPerf does."""

from bisect import bisect_left
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    latencies_without,
    longest_itl_without,
    output_lengths,
    throughput,
)
from decodescope.analysis.requests.outputs import is_as_long_as_asked
from decodescope.analysis.requests.queueing import lifetimes
from decodescope.analysis.statistics import Times, spread
from decodescope.session.session import Session, cached
from decodescope.spec.groups.slo import SLO

SLOVerdict = Literal["pass", "fail", "too few requests"]
# The limits are for the 99th percentile, and by MLPerf's rule a pass must be 99% sure.
_SHARE_OVER = _DOUBT = 0.01
# If none of so many is over the limit, it is 95% sure that the true 99th percentile is not.
REQUESTS_FOR_A_P99 = 300


class LimitCheck(NamedTuple):
    limit_ms: float
    p99_ms: float | None
    # Requests that have the figure or failed; those of them that were too slow or failed.
    judged: int
    over: int
    # The fewest that would make a pass 99% sure, with that many over.
    needed: int
    verdict: SLOVerdict
    # How sure it is that the true 99th percentile is on the same side of the limit.
    confidence: float
    # With 95% confidence, the share of such requests that are over is no larger.
    most_share_over: float


class SLOResult(NamedTuple):
    verdict: SLOVerdict
    checks: dict[str, LimitCheck]
    # Requests a second that ended well and met every limit.
    goodput: float | None


def limited_times(session: Session) -> dict[str, Times]:
    """What each limit is held against: one value a request, less the profiler's own time."""
    times = latencies_without(session, "probe")
    pauses = longest_itl_without(session, "probe")
    return {"ttft_ms": times.ttft_ms, "tpot_ms": times.tpot_ms, "itl_ms": pauses}


def check_slo(session: Session, limits: SLO) -> SLOResult | None:
    if not (given := limits.given):
        return None
    times, reasons = limited_times(session), finish_reasons(session)
    failed, whole = reasons == "error", bool((reasons != "").all())
    if limits.ttft_ms:
        # One that its client gave up on had waited at least so long.
        arrivals, ends, _ = lifetimes(session)
        gave_up = (reasons == "cancelled") & np.isnan(times["ttft_ms"])
        gave_up &= ends - arrivals > limits.ttft_ms
        times["ttft_ms"] = np.where(gave_up, ends - arrivals, times["ttft_ms"])
    checks = {
        name: _check(times[name], failed, limit, whole, limits.mlperf_rule)
        for name, limit in given.items()
    }
    verdicts = {check.verdict for check in checks.values()}
    if any(audits(session).values()):
        verdicts.add("fail")
    slow = np.any([times[name] > limit for name, limit in given.items()], axis=0)
    good = np.count_nonzero(ended_well(session) & ~slow)
    duration_ms = throughput(session).duration_ms
    worst: tuple[SLOVerdict, ...] = ("fail", "too few requests", "pass")
    return SLOResult(
        verdict=next(verdict for verdict in worst if verdict in verdicts),
        checks=checks,
        goodput=float(1000 * good / duration_ms) if duration_ms else None,
    )


def _check(
    times: Times, failed: NDArray[np.bool_], limit_ms: float, whole: bool, must_be_sure: bool
) -> LimitCheck:
    """A run that was cut short cannot pass: the requests that it left may be the slowest."""
    # Slow to import, and only a run with limits needs it.
    from scipy.special import bdtr, betaincinv

    judged = int(np.count_nonzero(failed | ~np.isnan(times)))
    over = int(np.count_nonzero(failed | (times > limit_ms)))
    needed = requests_needed(over)
    has_enough = judged >= (needed if must_be_sure else 1)
    verdict: SLOVerdict = "pass" if whole and has_enough else "too few requests"
    confidence = 1 - bdtr(over, judged, _SHARE_OVER)
    if is_past_the_limit(over, judged):
        verdict, confidence = "fail", bdtr(over - 1, judged, _SHARE_OVER)
    most = betaincinv(over + 1, judged - over, 0.95) if over < judged else 1
    p99_ms = spread(times[~failed]).p99_ms
    return LimitCheck(
        limit_ms, p99_ms, judged, over, needed, verdict, float(confidence), float(most)
    )


def is_past_the_limit(over: int, count: int) -> bool:
    """Whether the 99th percentile is among so many that are over."""
    return bool(over) and count - over <= count * 99 // 100


def is_surely_past_the_limit(over: int, count: int) -> bool:
    """Whether so many would hardly be over by chance, were the true 99th percentile within it."""
    from scipy.special import bdtrc

    return over > 1 and bool(bdtrc(over - 1, count, _SHARE_OVER) < _DOUBT)


def requests_needed(over: int) -> int:
    """So many that, were 1% of all requests too slow, as few as `over` would be a 1% chance."""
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
    # A server that is told to ignore EOS goes on writing it.
    ignores_eos = is_as_long_as_asked(session)[ended] & bool(session.info.server)
    failing = {
        "first_token": np.where(counts > 0, ids[stops - counts], -1) != results["first_id"],
        # [EOS, EOS] alone is how an empty output is given a TPOT.
        "eos": (counts > 2) & ~ignores_eos & is_eos[stops - 1] & is_eos[np.maximum(stops - 2, 0)],
        "token_count": counts != results["token_count"],
    }
    return {name: sorted(ended[fails].tolist()) for name, fails in failing.items()}
