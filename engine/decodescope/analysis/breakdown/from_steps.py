"""A request's parts, measured from the steps of the engine that served it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.breakdown.causes import Breakdown, Pauses, Waits, is_pause
from decodescope.analysis.breakdown.prefixes import lost_to_the_cache
from decodescope.analysis.requests.engines import engines_of_steps
from decodescope.analysis.requests.latency import latencies
from decodescope.analysis.statistics import Times
from decodescope.session.session import Session, cached
from decodescope.session.stages import GRAMMAR_STAGES, SPECULATION_STAGES

_STAGES_OF_CAUSE = {
    "decode": ("forward",),
    "grammar": GRAMMAR_STAGES,
    "sampling": ("sampling",),
    "speculation": tuple(stage for stage in SPECULATION_STAGES if stage not in GRAMMAR_STAGES),
    "schedule": ("schedule",),
    "profiler": ("probe",),
    "stalled": ("stalled",),
}


class Gaps(NamedTuple):
    """Waits between two tokens of one request, each as the rows of those tokens."""

    before: NDArray[np.intp]
    after: NDArray[np.intp]


def parts_from_steps(session: Session) -> Breakdown:
    times, steps, tokens = latencies(session), session.steps, session.tokens
    count, by_request = len(session.requests), session.tokens_by_request
    lengths = np.diff(by_request.ends, prepend=0)
    ends = by_request.ends[lengths > 0]
    outputs = Gaps(by_request.order[ends - lengths[lengths > 0]], by_request.order[ends - 1])
    aside = _preempted_gaps(session)

    def by_owner(gaps: Gaps, values: Times) -> Times:
        return np.bincount(tokens["request"][gaps.after], values, count).astype(float)

    def while_decoding(by_step: Times) -> Times:
        whole, idle = (by_owner(gaps, _within(session, gaps, by_step)) for gaps in (outputs, aside))
        return whole - idle

    prefill, blocked = waits_from_steps(session).prefill, _blocked_by_step(session)
    lost = lost_to_the_cache(session, prefill)
    parts = {
        "queue": times.queue_ms,
        "compile": times.compile_ms,
        "cache_miss": lost,
        "prefill": prefill - lost,
        "blocked": while_decoding(blocked),
        "preempted": by_owner(aside, _lengths(session, aside)),
    }
    is_mixed = session.info.is_inside_a_server
    for cause, stages in _STAGES_OF_CAUSE.items():
        by_step = np.nansum([steps[f"{stage}_ms"] for stage in stages], axis=0)
        if not is_mixed:
            by_step = np.where(steps["prefill"], 0, by_step)
        elif cause == "decode":
            by_step = (by_step - blocked).clip(0)
        parts[cause] = while_decoding(by_step)
    return Breakdown(parts, frozenset({"cache_miss"}))


def waits_from_steps(session: Session) -> Waits:
    times, zero = latencies(session), np.zeros(len(session.requests))
    prefill = np.nan_to_num(times.prefill_ms) + np.nan_to_num(times.first_sample_ms)
    return Waits(np.nan_to_num(times.queue_ms), zero, prefill, zero)


@cached
def pauses_from_steps(session: Session) -> Pauses:
    steps, tokens, order = session.steps, session.tokens, session.tokens_by_request.order
    is_gap = np.diff(tokens["request"][order]) == 0
    gaps = Gaps(order[:-1][is_gap], order[1:][is_gap])
    usual = _usual(session, steps["total_ms"])[tokens["step"][gaps.after]]
    is_long = is_pause(lengths := _lengths(session, gaps), usual)
    gaps, lost = Gaps(gaps.before[is_long], gaps.after[is_long]), (lengths - usual)[is_long]
    is_preempted = np.isin(gaps.after, _preempted_gaps(session).after)
    blocked = _within(session, gaps, _blocked_by_step(session)) * ~is_preempted
    culprits = np.where(blocked > 0, _latest_reader(session)[tokens["step"][gaps.after]], -1)
    starts, ends = (tokens["time_ms"][rows] for rows in gaps)
    owners = tokens["request"][gaps.after]
    return Pauses(owners, starts, ends, lost, culprits, np.minimum(blocked, lost), is_preempted)


def _lengths(session: Session, gaps: Gaps) -> Times:
    times = session.tokens["time_ms"]
    return np.asarray(times[gaps.after] - times[gaps.before])


@cached
def _engine_by_engine(session: Session) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The steps in that order, and each one's place in it."""
    order = np.argsort(engines_of_steps(session), kind="stable")
    return order, np.argsort(order, kind="stable")


def _within(session: Session, gaps: Gaps, by_step: Times) -> Times:
    """Summed over the steps that a request's own engine ran in each gap."""
    (order, places), steps = _engine_by_engine(session), session.tokens["step"]
    so_far = np.nan_to_num(by_step)[order].cumsum()
    return np.asarray(so_far[places[steps[gaps.after]]] - so_far[places[steps[gaps.before]]])


@cached
def _preempted_gaps(session: Session) -> Gaps:
    found = set()
    for request, step in session.tables["preemptions"][["request", "step"]].tolist():
        rows = session.tokens_by_request[request]
        if 0 < (at := session.tokens["step"][rows].searchsorted(step)) < len(rows):
            found.add((rows[at - 1], rows[at]))
    return Gaps(*np.array(sorted(found), np.intp).reshape(-1, 2).T)


@cached
def _blocked_by_step(session: Session) -> Times:
    """What reading prompts added. Our own loop reads them in steps that decode nothing."""
    steps = session.steps
    added = steps["total_ms"]
    if session.info.is_inside_a_server:
        added = np.nan_to_num(steps["forward_ms"] - _usual(session, steps["forward_ms"])).clip(0)
    return np.where(steps["prefill"], added, 0)


def _usual(session: Session, by_step: Times) -> Times:
    """For each step, the median of the decode steps with as large a batch."""
    batches = session.steps["batch"]
    known = np.flatnonzero((session.steps["prefill"] == 0) & ~np.isnan(by_step))
    if not len(known):
        return np.zeros(len(batches))
    known = known[np.lexsort((by_step[known], batches[known]))]
    sizes, firsts, counts = np.unique(batches[known], return_index=True, return_counts=True)
    return np.asarray(np.interp(batches, sizes, by_step[known[firsts + counts // 2]]))


def _latest_reader(session: Session) -> NDArray[np.intp]:
    """For each step, the request of whose prompt it read most, or else the last step that read."""
    readers, rows = np.full(len(session.steps), -1), session.tables["prefills"]
    rows = rows[rows["tokens"].argsort(kind="stable")] if len(rows) else session.tables["starts"]
    readers[rows["step"]] = rows["request"]
    engines = engines_of_steps(session)
    for engine in np.unique(engines):
        own = readers[engines == engine]
        latest = np.maximum.accumulate(np.where(own >= 0, np.arange(len(own)), 0))
        readers[engines == engine] = own[latest]
    return readers
