"""A request's parts, from its stream, what its server told, and the requests around it."""

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.breakdown.causes import Breakdown, Pauses, Waits, is_pause
from decodescope.analysis.breakdown.prefixes import lost_to_the_cache
from decodescope.analysis.requests.latency import (
    finish_reasons,
    first_chunk_ms,
    inter_token_latencies,
    is_whole,
    last_token_ms,
    latencies,
    row_counts,
    streamed_lengths,
)
from decodescope.analysis.requests.queueing import lifetimes
from decodescope.analysis.requests.responses import reasoning_lengths, response_column, responses
from decodescope.analysis.statistics import Times
from decodescope.session.session import Session, cached

# A stream is buffered if so many of its chunks come at once, on average. At once is sooner than
# any model makes a token.
_BURST, _AT_ONCE_MS = 12, 0.3
_HELD_MS, _TOGETHER_MS = 300, 5
_FEWEST_GAPS = 4


def parts_from_outside(session: Session) -> Breakdown:
    before, paused, count = (
        waits_from_outside(session),
        pauses_from_outside(session),
        len(session.requests),
    )
    blocked = np.bincount(paused.request, paused.blocked_ms, count)
    # Tokens that had no chunk of their own, such as a tool call's, were made in those pauses.
    unsent = (streamed_lengths(session) - row_counts(session)).clip(0) * _usual_gaps(session)
    hidden = _hides_reasoning(session)
    unowned = np.bincount(paused.request, paused.lost_ms - paused.blocked_ms, count) - unsent
    preempted = (paused.lost_ms - paused.blocked_ms) * paused.is_preempted
    buffered = is_buffered(session)
    decoding = last_token_ms(session) - first_chunk_ms(session) - blocked
    decoding = decoding - np.where(buffered | hidden, 0, unowned.clip(0))
    decoding = decoding + np.where(buffered, 0, before.held)
    reasoning = decoding * _reasoning_shares(session)
    # Reasoning that is not streamed lies in the wait for the first token, with the prefill.
    unowned_wait = first_chunk_ms(session) - np.sum(before, axis=0)
    lost = lost_to_the_cache(session, before.prefill)
    parts = {
        "queue": before.queue,
        "load": before.load,
        "cache_miss": lost,
        "prefill": before.prefill - lost,
        "delivery": np.where(buffered, before.held, 0),
        "reasoning": reasoning + np.where(hidden, unowned_wait, 0),
        "decode": decoding - reasoning,
        "blocked": blocked,
        "preempted": np.minimum(np.bincount(paused.request, preempted, count), unowned),
    }
    told = responses(session)
    is_inferred = {
        "reasoning": hidden.any(),
        "queue": (np.isnan(told.server_queue_ms) & (before.queue > 0)).any(),
        "prefill": (np.isnan(told.server_prefill_ms) & (before.prefill > 0)).any(),
    }
    inferred = (cause for cause, is_so in is_inferred.items() if is_so)
    return Breakdown(
        parts, frozenset({"cache_miss", "delivery", "blocked", "preempted", *inferred})
    )


def _hides_reasoning(session: Session) -> NDArray[np.bool_]:
    return np.asarray(responses(session).hidden_tokens > 0)


@cached
def waits_from_outside(session: Session) -> Waits:
    told, first = responses(session), np.nan_to_num(first_chunk_ms(session))
    load = np.minimum(np.nan_to_num(told.server_load_ms), first)
    streamed = np.nan_to_num(last_token_ms(session)) - first
    held = (response_column(session, "server_decode_ms") - streamed).clip(0)
    # With no figure of the server's, the first burst is taken to be as slow as the rest.
    bursts, _ = _bursts(session)
    guess = np.where(bursts > 1, streamed / (bursts - 1).clip(1), 0) * is_buffered(session)
    held = np.minimum(np.where(np.isnan(held), guess, held), first - load)
    left, shared = first - load - held, _time_in_company(session)
    queued, is_untold = np.nan_to_num(told.server_queue_ms), np.isnan(told.server_prefill_ms)
    # Nothing shows that it waited if it had a slot, or if its first token was not seen.
    is_opaque = is_whole(session) | _hides_reasoning(session)
    shared = np.where(is_untold & (is_opaque | found_a_slot(session)), 0, shared)
    prefill = np.minimum(
        np.where(
            is_untold,
            _guessed_prefill(session, np.where(is_opaque, 0, left - queued).clip(0), shared),
            told.server_prefill_ms,
        ),
        left,
    )
    queue = np.where(np.isnan(told.server_queue_ms), np.minimum(left - prefill, shared), queued)
    return Waits(queue, load, prefill, held)


def found_a_slot(session: Session) -> NDArray[np.bool_]:
    """Whether a request is known to have come while one was free."""
    arrivals, ends, until_ms = lifetimes(session)
    if not (slots := session.info.server and session.info.server.slots):
        return np.zeros(len(arrivals), bool)
    ends = np.sort(np.nan_to_num(ends, nan=until_ms)[~np.isnan(arrivals)])
    # Requests that are sent together may reach the server in any order.
    arrived = np.sort(arrivals).searchsorted(arrivals + _TOGETHER_MS)
    return np.asarray(arrived - ends.searchsorted(arrivals, "right") <= slots)


def _time_in_company(session: Session) -> Times:
    """How much of a request's wait for its first token an earlier request was under way for."""
    arrivals, ends, until_ms = lifetimes(session)
    order = np.argsort(arrivals, kind="stable")
    latest_end = np.maximum.accumulate(np.nan_to_num(ends, nan=until_ms)[order])
    shared = np.zeros(len(arrivals))
    shared[order[1:]] = latest_end[:-1] - arrivals[order[1:]]
    # One that was sent a moment later may have been served first.
    firsts = arrivals + first_chunk_ms(session)
    later_first = np.fmin.accumulate(firsts[order][::-1])[::-1]
    was_overtaken = np.zeros(len(arrivals), bool)
    was_overtaken[order[:-1]] = later_first[1:] < firsts[order[:-1]]
    waited = np.nan_to_num(first_chunk_ms(session))
    return np.where(was_overtaken, waited, np.minimum(np.nan_to_num(shared).clip(0), waited))


def _guessed_prefill(session: Session, left: Times, shared: Times) -> Times:
    """Alone, a request waits only for its prefill. In company it is held to the pace of those."""
    lengths = session.requests["prompt_length"]
    work = lengths - np.nan_to_num(responses(session).cached_tokens)
    if (lengths[left > 0] < 0).any():
        work = session.text_sizes[session.requests["prompt"]].astype(float)
    work = work.clip(1)
    is_seen = (finish_reasons(session) != "error") & (left > 0)
    if not (is_alone := is_seen & (shared == 0)).any():
        return np.zeros(len(left))
    paced = work * float(np.median(left[is_alone] / work[is_alone]))
    return np.where(is_seen, np.clip(paced, left - np.minimum(shared, left), left), 0)


@cached
def _usual_gaps(session: Session) -> Times:
    """Each request's wait for a token: the session's median, unless its own model is slower."""
    owners, gaps = inter_token_latencies(session)
    # Tokens that came at once say nothing of the pace.
    owners, gaps = owners[gaps > _AT_ONCE_MS], gaps[gaps > _AT_ONCE_MS]
    usual = np.full(len(session.requests), np.median(gaps) if len(gaps) else 0.0)
    is_slow = gaps > 2 * usual[owners]
    counts = np.bincount(owners, minlength=len(usual))
    is_slower = np.bincount(owners[is_slow], minlength=len(usual)) > 0.9 * counts
    for request in np.flatnonzero(is_slower & (counts >= _FEWEST_GAPS)):
        usual[request] = np.median(gaps[slice(*owners.searchsorted([request, request + 1]))])
    return usual


@cached
def _bursts(session: Session) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each request's bursts, and its chunks."""
    owners, gaps = inter_token_latencies(session)
    count = len(session.requests)
    return (
        1 + np.bincount(owners[gaps > _AT_ONCE_MS], minlength=count),
        1 + np.bincount(owners, minlength=count),
    )


@cached
def is_buffered(session: Session) -> NDArray[np.bool_]:
    """Whether something held a stream's chunks back, and passed them on in blocks."""
    (bursts, chunks), server = _bursts(session), session.info.server
    streamed = np.nan_to_num(last_token_ms(session) - first_chunk_ms(session))
    decode_ms = response_column(session, "server_decode_ms")
    # A single burst could be a very fast server's, unless the server's own clock says otherwise.
    burst_ms = np.where(np.isnan(decode_ms), streamed / (bursts - 1).clip(1), decode_ms / bursts)
    own_lag_ms = float(session.tables["client_lags"]["lag_ms"].max(initial=0))
    # A round of drafts comes at once, and so may a tool's call, which is parsed first.
    is_excused = (response_column(session, "drafted") > 0) | (response_column(session, "calls") > 0)
    is_excused |= bool(server and server.speculates)
    is_slow = burst_ms > max(_HELD_MS, 2 * own_lag_ms)
    return np.asarray((chunks >= _BURST * bursts) & is_slow & ~is_excused)


@cached
def pauses_from_outside(session: Session) -> Pauses:
    order = session.tokens_by_request.order
    owners, times = (session.tokens[name][order] for name in ("request", "time_ms"))
    usual, gaps = _usual_gaps(session), np.diff(times)
    is_long = (np.diff(owners) == 0) & is_pause(gaps, usual[owners[1:]])
    is_long &= ~is_buffered(session)[owners[1:]]
    paused, starts, ends = owners[1:][is_long], times[:-1][is_long], times[1:][is_long]
    lost = ends - starts - usual[paused]
    before, arrivals = waits_from_outside(session), latencies(session).arrival_ms
    prefill_ends = arrivals + first_chunk_ms(session) - before.held
    seen = np.flatnonzero(before.prefill > 0)
    seen = seen[prefill_ends[seen].argsort()]
    culprits, most = np.full(len(paused), -1), np.zeros(len(paused))
    # Those that ended during the pause, or next after it. A few suffice to name the largest.
    nearest = prefill_ends[seen].searchsorted(starts)
    for offset in range(min(8, len(seen))):
        other = seen[(nearest + offset).clip(max=len(seen) - 1)]
        began = prefill_ends[other] - before.prefill[other]
        overlap = np.minimum(ends, prefill_ends[other]) - np.maximum(starts, began)
        overlap = np.where((other != paused) & (nearest + offset < len(seen)), overlap.clip(0), 0)
        culprits = np.where(overlap > most, other, culprits)
        most = np.maximum(most, overlap)
    covered = _covered(prefill_ends[seen] - before.prefill[seen], prefill_ends[seen], starts, ends)
    blocked = np.minimum(covered, lost) * (culprits >= 0)
    return Pauses(
        paused, starts, ends, lost, culprits, blocked, _is_preempted(session, starts, ends)
    )


def _is_preempted(session: Session, starts: Times, ends: Times) -> NDArray[np.bool_]:
    """For each pause, whether the server's count of preemptions rose in it, or as it ended."""
    rows = session.tables["server_metrics"]
    if not len(rows := rows[rows["preemptions"] >= 0]):
        return np.zeros(len(starts), bool)
    before = (rows["time_ms"].searchsorted(starts) - 1).clip(0)
    # vLLM counts a preemption only with that request's next token.
    after = (rows["time_ms"].searchsorted(ends) + 1).clip(max=len(rows) - 1)
    return np.asarray(rows["preemptions"][after] > rows["preemptions"][before])


def _covered(begins: Times, finishes: Times, starts: Times, ends: Times) -> Times:
    """How much of each later span lies in the first ones, which are sorted by their ends."""
    if not len(begins):
        return np.zeros(len(starts))
    earliest = np.minimum.accumulate(begins[::-1])[::-1]
    begins = np.maximum(earliest, np.append(earliest[0], finishes[:-1]))
    so_far = (lengths := finishes - begins).cumsum()
    edges = np.column_stack([begins, finishes]).ravel()
    totals = np.column_stack([so_far - lengths, so_far]).ravel()
    return np.asarray(np.interp(ends, edges, totals) - np.interp(starts, edges, totals))


def _reasoning_shares(session: Session) -> Times:
    """Of each request's decoding: by the clock, or for a whole reply by the length of its text."""
    thought, results = np.array(reasoning_lengths(session), float), session.tables["results"]
    lengths = np.ones(len(thought))
    lengths[results["request"]] = results["text_length"].clip(1)
    first, last = first_chunk_ms(session), last_token_ms(session)
    answered = np.fmin(responses(session).first_answer_ms, last)
    by_clock = (answered - first) / np.where(last > first, last - first, np.nan)
    return np.where(thought > 0, np.where(np.isnan(by_clock), thought / lengths, by_clock), 0).clip(
        0, 1
    )
