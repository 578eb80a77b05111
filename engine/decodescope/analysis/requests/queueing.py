"""Whether the server, and our own client, kept up with the arrivals.

A run is overloaded if its backlog keeps rising through the last three quarters of the arrivals, the
server is never idle in the last half, and the delay outgrows a request's own time.
"""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    inter_token_latencies,
    latencies,
    output_lengths,
)
from decodescope.analysis.requests.responses import response_column
from decodescope.analysis.statistics import Times, spread
from decodescope.session.session import Session, cached

_MIN_REQUESTS = 8
# By the end, requests must wait for this share of the time in which they arrived.
_BACKLOG_SHARE = 0.1
_LATE_MS, _LATE_SHARE = 10, 0.05


class Lifetimes(NamedTuple):
    """One value a request. NaN for one that has not arrived, or has not ended."""

    arrival_ms: Times
    ended_ms: Times
    # The last moment of which the session knows.
    until_ms: float


class Overload(NamedTuple):
    offered_rate: float
    served_rate: float | None
    # Under way or waiting, when the last request arrived.
    backlog: int


@cached
def lifetimes(session: Session) -> Lifetimes:
    times, spec = latencies(session), session.info.spec
    arrivals, ends = times.arrival_ms.copy(), times.arrival_ms + times.total_ms
    moments = (session.tokens["time_ms"], session.tables["client_lags"]["time_ms"])
    until_ms = max(float(own.max(initial=0)) for own in moments)
    sends = session.tables["sends"]
    arrivals[sends["request"]] = sends["arrival_ms"]
    ends = np.where(np.isnan(ends), response_column(session, "ended_ms"), ends)
    if spec.is_open_loop and session.info.observed.engine_steps:
        # One that still waits for a slot has no row yet.
        due = session.requests["due_ms"]
        arrivals = np.where(np.isnan(arrivals) & (due <= until_ms), due, arrivals)
    # One that could not start ends as it arrives.
    ends = np.where(np.isnan(ends) & (finish_reasons(session) != ""), arrivals, ends)
    return Lifetimes(arrivals, ends, until_ms)


def last_opening_ms(session: Session) -> float:
    """The latest arrival of a request that follows no other."""
    firsts = lifetimes(session).arrival_ms[session.requests["follows"] == 0]
    return float(np.fmax.reduce(firsts, initial=0))


@cached
def overload(session: Session) -> Overload | None:
    """None unless the backlog was still growing when the arrivals stopped."""
    arrivals, ends, until_ms = lifetimes(session)
    # After the last conversation has begun, the load ebbs.
    is_under_load = arrivals <= last_opening_ms(session)
    counted = np.flatnonzero(is_under_load & (finish_reasons(session) != "error"))
    if (
        not session.info.spec.is_open_loop
        # An application sends in bursts, and offers no steady rate.
        or session.info.recorded_at
        or len(counted) < _MIN_REQUESTS
        or not len(session.tokens)
    ):
        return None
    counted = counted[arrivals[counted].argsort()]
    arrivals, ends = arrivals[counted], np.nan_to_num(ends[counted], nan=until_ms + 1)
    backlogs = np.arange(1, len(counted) + 1) - np.sort(ends).searchsorted(arrivals)
    _, second, third, last = (float(quarter.mean()) for quarter in np.array_split(backlogs, 4))
    # A backlog also grows while an idle server fills up, but then no request waits.
    alone = _time_alone(session)[counted]
    # In a run that was cut off, the last requests had no time to show their wait.
    delay = max(quarter.mean() for quarter in np.array_split(ends - arrivals - alone, 4))
    duration_ms = float(arrivals[-1] - arrivals[0])
    # A server that was idle late in the run has only met a burst.
    was_idle = (backlogs[len(backlogs) // 2 :] == 1).any()
    is_growing = second < third < last and last >= second + 2 and not was_idle
    if not (is_growing and duration_ms and delay > max(_BACKLOG_SHARE * duration_ms, alone.mean())):
        return None
    offered = 1000 * (len(counted) - 1) / duration_ms
    return Overload(offered, _served_rate(session, float(alone.mean())), int(backlogs[-1]))


def _time_alone(session: Session) -> Times:
    """About what each request would have taken on an idle server."""
    times, gaps = latencies(session), inter_token_latencies(session)[1]
    paces = [*times.tpot_ms[~np.isnan(times.tpot_ms)], *([gaps[:4].mean()] if len(gaps) else [])]
    later = (output_lengths(session) - 1).clip(0)
    return np.asarray(
        np.fmin.reduce(np.fmin(times.ttft_ms, times.total_ms)) + later * min(paces, default=0)
    )


def _served_rate(session: Session, alone_ms: float) -> float | None:
    """Of a server that was never idle."""
    ends = np.sort(lifetimes(session).ended_ms[ended_well(session)])
    if len(ends) < 2 or ends[0] == ends[-1]:
        return None
    # Slots end their requests in waves, which a line through all the ends evens out. Where all the
    # requests share one batch they end in a rush, and only the whole time is a guide.
    by_slope = np.polyfit(ends, np.arange(len(ends)), 1)[0]
    return float(1000 * min(by_slope, len(ends) / max(ends[-1] - alone_ms / 2, 1e-9)))


def client_lag_ms(session: Session) -> float | None:
    """How late our own client often was, if that is enough to spoil the figures."""
    sends = session.tables["sends"]
    arrivals, parents = lifetimes(session).arrival_ms, session.requests["parent"]
    turns_due = response_column(session, "ended_ms")[parents] + 1000 * session.info.spec.think_time
    lags = (
        sends["sent_ms"] - sends["arrival_ms"],
        session.tables["client_lags"]["lag_ms"],
        (arrivals - turns_due)[session.requests["follows"] == 1],
    )
    lag_ms = max(spread(own).p90_ms or 0 for own in lags)
    ttft_ms = spread(latencies(session).ttft_ms).p50_ms or 0
    return lag_ms if lag_ms > max(_LATE_MS, _LATE_SHARE * ttft_ms) else None
