"""One run's figures in its steady state, and what all the runs together say.

A percentile's interval comes from order statistics, and goodput's is Clopper and Pearson's. Both
assume independent requests, so they are too narrow near the capacity.
"""

import math
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    is_counted,
    latencies_without,
    output_lengths,
)
from decodescope.analysis.requests.queueing import (
    client_lag_ms,
    last_opening_ms,
    lifetimes,
    overload,
)
from decodescope.analysis.requests.responses import response_column
from decodescope.analysis.requests.slo import (
    is_past_the_limit,
    is_surely_past_the_limit,
    limited_times,
)
from decodescope.analysis.statistics import Times, share_interval, spread
from decodescope.session.session import Session
from decodescope.spec.groups.prompts import NOT_SENT
from decodescope.studies.load_sweep.result import ENOUGH_REQUESTS, PLATEAU, Interval, LoadPoint

# The share of an open loop's time that is its warm-up, and the most that is its drain.
_EDGE_SHARE = 0.15
_DOUBT = 0.025
_MOSTLY_REFUSED = 0.4
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _Steady(NamedTuple):
    measured: NDArray[np.bool_]
    requests_per_second: float | None
    is_steady: bool


def measure_point(session: Session) -> LoadPoint:
    spec, (arrivals, ends, until_ms) = session.info.spec, lifetimes(session)
    well, failed = ended_well(session), finish_reasons(session) == "error"
    measured, rate, is_steady = _closed_loop(session) if spec.concurrency else _open_loop(session)
    times, total_ms = limited_times(session), latencies_without(session, "probe").total_ms
    # One that was still waiting has waited so long at least, and to leave it out would flatter.
    is_waiting = np.isnan(times["ttft_ms"]) & np.isnan(ends)
    values = times | {"ttft_ms": np.where(is_waiting, until_ms - arrivals, times["ttft_ms"])}
    over = {name: failed | (values[name] > limit) for name, limit in spec.limits.given.items()}
    count, is_overloaded = int(measured.sum()), overload(session) is not None
    most_over = max((int(one[measured].sum()) for one in over.values()), default=0)
    # A request that time ran out on, before it showed a figure, may yet have gone over.
    is_open = np.isnan(ends) & np.any([np.isnan(times[name]) for name in over], axis=0)
    can_pass = (
        bool(well.any())
        and not is_past_the_limit(most_over, count)
        and all(np.isfinite(values[name][measured]).any() for name in over)
        and not is_past_the_limit(int(is_open[measured].sum()), count)
    )
    # One slow request among a few is no proof that a hundredth of all would be.
    has_missed = is_overloaded or is_surely_past_the_limit(most_over, count)
    verdict = False if has_missed else can_pass or None
    # The rate is of those that ended well, so the failures are already out of it.
    in_time = ~np.any([failed, *over.values()], axis=0)[measured & ~failed]
    figures, intervals = {}, {}
    for name, own in values.items():
        own = own[measured & ~failed]
        statistics, name = spread(own), name.removesuffix("_ms")
        for figure, share in (("mean", None), ("p50", 0.5), ("p99", 0.99)):
            figures[f"{name}_{figure}_ms"] = getattr(statistics, f"{figure}_ms")
            if share and (interval := _percentile_interval(own, share)):
                intervals[f"{name}_{figure}_ms"] = interval
    if rate and len(in_time):
        low, high = share_interval(int(in_time.sum()), len(in_time))
        intervals["goodput"] = rate * low, rate * high
    prompts = session.requests["prompt_length"]
    outputs = _mean(output_lengths(session)[well & is_counted(session)])
    results = session.tables["results"]
    problems = results["problem"][results["finish_reason"] == b"error"]
    # A turn that was given up with its conversation is no error of the server's.
    problems = problems[~np.char.startswith(problems, NOT_SENT.encode())]
    # Conversations offer their full rate only once as many end as begin.
    is_as_named = spec.rate and (is_steady or not session.requests["follows"].any())
    return LoadPoint(
        started=session.info.started,
        offered_rate=None if spec.concurrency else spec.rate if is_as_named else _rate_of(arrivals),
        concurrency=spec.concurrency,
        requests=count,
        errors=len(problems),
        unfinished=int((~np.isnan(arrivals) & np.isnan(ends)).sum()),
        first_error=problems[0].decode(errors="ignore") if len(problems) else None,
        refused=int(np.isin(response_column(session, "status"), _BUSY).sum()),
        succeeded=int((measured & ~failed).sum()),
        requests_per_second=rate,
        output_tokens_per_second=rate and outputs and rate * outputs,
        goodput=None if rate is None else rate * (_mean(in_time) or 0),
        mean_prompt_tokens=_mean(prompts[well & (prompts >= 0)]),
        mean_output_tokens=outputs,
        **figures,
        total_p50_ms=spread(total_ms[measured & well]).p50_ms,
        intervals=intervals,
        within_limits=verdict if over else None,
        overloaded=is_overloaded,
        client_behind=client_lag_ms(session) is not None,
        is_steady=is_steady,
    )


def _closed_loop(session: Session) -> _Steady:
    """The warm-up is the first wave of requests, and the drain begins as the last one opens."""
    (arrivals, ends, until_ms), well = lifetimes(session), ended_well(session)
    has_arrived, concurrency = ~np.isnan(arrivals), session.info.spec.concurrency or 1
    if not well.any():
        return _nothing_served(session, has_arrived)
    first_wave = np.flatnonzero(session.requests["follows"] == 0)[:concurrency]
    is_later = has_arrived & ~np.isin(np.arange(len(arrivals)), first_wave)
    start_ms = ends[first_wave].max()
    has_all_begun = has_arrived[session.requests["follows"] == 0].all()
    last_ms = last_opening_ms(session) if has_all_begun else np.nanmax(arrivals)
    # In a run that was cut off, it ends where the first unfinished request began.
    end_ms = min(last_ms, arrivals[has_arrived & np.isnan(ends)].min(initial=np.inf))
    end_ms = np.nanmax(ends) if concurrency == 1 else end_ms
    typical_ms = np.median((ends - arrivals)[well])
    if not end_ms - start_ms > typical_ms / 2:
        # Users who were still thinking at the end have taken that time too.
        whole_ms = until_ms if session.info.spec.think_time else np.nanmax(ends)
        return _Steady(has_arrived, float(1000 * well.sum() / whole_ms), False)
    # A request counts for the part of its life that lies in the window, so waves do not matter.
    inside = (ends.clip(start_ms, end_ms) - arrivals.clip(start_ms, end_ms))[well]
    served = (inside / (ends - arrivals)[well]).sum()
    measured = is_later & (arrivals <= max(end_ms - typical_ms, start_ms))
    return _Steady(
        measured if measured.any() else is_later, float(1000 * served / (end_ms - start_ms)), True
    )


def _open_loop(session: Session) -> _Steady:
    (arrivals, ends, _), well = lifetimes(session), ended_well(session)
    has_arrived = ~np.isnan(arrivals)
    if not well.any():
        return _nothing_served(session, has_arrived)
    last_ms, typical_ms = last_opening_ms(session), np.median((ends - arrivals)[well])
    edge_ms, later = _EDGE_SHARE * last_ms, np.count_nonzero(session.requests["follows"])
    # From a conversation's first turn to its last.
    span_ms = later / (len(arrivals) - later) * (typical_ms + 1000 * session.info.spec.think_time)
    warm_up_ms = max(edge_ms, span_ms)
    measured = (arrivals >= warm_up_ms) & (arrivals <= last_ms - min(typical_ms, edge_ms))
    if overloaded := overload(session):
        rate = overloaded.served_rate
    else:
        # It cannot have served them faster than they came.
        served = well & measured if later and measured.any() else well
        rates = (_rate_of(ends[served]), _rate_of(arrivals[served]))
        rate = min(filter(None, rates), default=None)
    if not measured.any():
        return _Steady(has_arrived, rate, False)
    return _Steady(measured, rate, bool(overloaded or typical_ms <= 2 * edge_ms))


def _nothing_served(session: Session, has_arrived: NDArray[np.bool_]) -> _Steady:
    """The rate is 0 if requests failed, and unknown if none had the time to end."""
    has_failures = (finish_reasons(session) == "error").any()
    return _Steady(has_arrived, 0 if has_failures else None, False)


def _rate_of(moments_ms: Times) -> float | None:
    known = moments_ms[~np.isnan(moments_ms)]
    return float(1000 * (len(known) - 1) / np.ptp(known)) if len(known) and np.ptp(known) else None


def _mean(values: NDArray[Any]) -> float | None:
    return float(np.mean(values)) if len(values) else None


def _percentile_interval(times: Times, share: float) -> Interval | None:
    """Between two of the values, by their ranks. It takes the requests to be independent."""
    ordered = np.sort(times[~np.isnan(times)])
    at_most = bdtr(np.arange(len(ordered)), len(ordered), share)
    low, high = at_most.searchsorted(_DOUBT, "right") - 1, at_most.searchsorted(1 - _DOUBT)
    return (ordered[low], ordered[high]) if low >= 0 and high < len(ordered) else None


def highest_throughput(points: Sequence[LoadPoint]) -> float | None:
    """Of the runs that kept the server busy. At a rate that it keeps up with, it also idles."""
    busy = [point for point in points if point.concurrency or point.overloaded]
    solid = [point for point in busy if point.sample_size >= ENOUGH_REQUESTS]
    best = max((point.requests_per_second or 0 for point in solid), default=0)
    # A few requests may happen to be short ones. They count only where more load explains the gain.
    heaviest = max((point.concurrency or math.inf for point in solid), default=0)
    rough = (
        one.requests_per_second or 0 for one in busy if (one.concurrency or math.inf) > heaviest
    )
    best = max([best, *(rate for rate in rough if rate > PLATEAU * best)])
    # A rate limiter lets a burst through, and then refuses most of a far lower rate.
    limited = [
        one.requests_per_second or 0
        for one in points
        if one.offered_rate and one.offered_rate < best and is_mostly_refused(one)
    ]
    return max(limited, default=0) or best or None


def is_mostly_refused(point: LoadPoint) -> bool:
    """Below its capacity, even a server with one slot and no queue refuses under half."""
    served, offered = point.requests_per_second or 0, point.offered_rate or 0
    return point.refused >= ENOUGH_REQUESTS and served < _MOSTLY_REFUSED * offered


def has_reached_capacity(points: Sequence[LoadPoint]) -> bool:
    """Errors show a full server only if it said so. One that is broken serves less too."""
    usable = [one for one in points if not one.has_many_errors or 2 * one.refused > one.errors]
    if any(point.overloaded or is_mostly_refused(point) for point in usable):
        return True
    rates = {one.concurrency: one.requests_per_second or 0 for one in usable if one.concurrency}
    top = max((one.concurrency or 0 for one in usable if one.is_steady or one.refused), default=0)
    # Against one with clearly less load, which a busier server would have beaten.
    earlier = [rate for concurrency, rate in rates.items() if 1.5 * concurrency <= top]
    return bool(earlier) and rates[top] < PLATEAU * max(earlier)


def around_the_limits(
    points: Sequence[LoadPoint], is_search: bool
) -> tuple[float | None, float | None]:
    """The highest rate that met the limits, below the lowest that surely did not; and that one.

    A search trusts only rates, whose bursts are real.
    """
    loads = sorted(
        (point for point in points if point.offered_rate or not is_search),
        key=lambda point: point.offered_rate or point.concurrency or 0,
    )
    best = None
    for point in loads:
        if point.within_limits is False:
            return best, point.offered_rate
        if point.within_limits:
            best = max(best or 0, point.offered_rate or point.requests_per_second or 0)
    return best, None


def knee_of(points: Sequence[LoadPoint]) -> int | None:
    """Kleinrock's: past it, latency rises by a larger factor than throughput does."""
    powers = {
        index: point.requests_per_second / point.total_p50_ms
        for index, point in enumerate(points)
        if point.requests_per_second and point.total_p50_ms
    }
    if len(powers) < 2:
        return None
    knee = max(powers, key=lambda index: powers[index])
    # The highest load is no knee, since nothing shows a bend after it.
    latencies = {index: points[index].total_p50_ms or 0 for index in powers}
    in_flight = {index: powers[index] * latencies[index] ** 2 for index in powers}
    is_passed = any(
        latencies[index] > PLATEAU * latencies[knee] and in_flight[index] > in_flight[knee]
        for index in powers
    )
    return knee if is_passed else None
