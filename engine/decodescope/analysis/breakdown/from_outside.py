"""A request's parts, from its stream, what its server told, and the requests around it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.breakdown.causes import Breakdown
from decodescope.analysis.breakdown.prefixes import cache_losses
from decodescope.analysis.requests.latency import (
    finish_reasons,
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

# A wait for a token is a pause if it is this many times the usual one, and this much longer.
_PAUSE, _PAUSE_MS = 4, 100
# A stream is buffered if so many of its chunks come at once, on average. At once is sooner than
# any model makes a token.
_BURST, _AT_ONCE_MS = 12, 0.3
_HELD_MS = 300


class Waits(NamedTuple):
    """What came before each request's first token."""

    queue: Times
    load: Times
    prefill: Times
    # The server was already decoding.
    held: Times


class Pauses(NamedTuple):
    """One value a pause."""

    request: NDArray[np.int32]
    start_ms: Times
    end_ms: Times
    # Beyond the usual wait for a token.
    lost_ms: Times
    # The request whose prefill ran meanwhile, or -1, and how much of the loss that covers.
    culprit: NDArray[np.intp]
    blocked_ms: Times


def parts_from_outside(session: Session) -> Breakdown:
    before, paused, count = waits(session), pauses(session), len(session.requests)
    blocked = np.bincount(paused.request, paused.blocked_ms, count)
    # Tokens that had no chunk of their own, such as a tool call's, were made in those pauses.
    unsent = (streamed_lengths(session) - row_counts(session)).clip(0) * _usual_gap_ms(session)
    hidden = np.nan_to_num(responses(session).hidden_tokens) > 0
    unowned = np.bincount(paused.request, paused.lost_ms - paused.blocked_ms, count) - unsent
    buffered = is_buffered(session)
    decoding = last_token_ms(session) - _first_ms(session) - blocked
    decoding = decoding - np.where(buffered | hidden, 0, unowned.clip(0))
    decoding = decoding + np.where(buffered, 0, before.held)
    reasoning = decoding * _reasoning_shares(session)
    lost = np.zeros(count)
    for loss in cache_losses(session):
        lost[loss.request] = before.prefill[loss.request] * loss.share_of_prefill
    parts = {
        "queue": before.queue,
        "load": before.load,
        "cache_miss": lost,
        "prefill": before.prefill - lost,
        "delivery": np.where(buffered, before.held, 0),
        "reasoning": reasoning,
        "decode": decoding - reasoning,
        "blocked": blocked,
    }
    told = responses(session)
    is_inferred = {
        "queue": (np.isnan(told.server_queue_ms) & (before.queue > 0)).any(),
        "prefill": (np.isnan(told.server_prefill_ms) & (before.prefill > 0)).any(),
    }
    inferred = (cause for cause, is_so in is_inferred.items() if is_so)
    return Breakdown(parts, frozenset({"cache_miss", "delivery", "blocked", *inferred}))


def _first_ms(session: Session) -> Times:
    """From each request's arrival to its first chunk, which may be its whole reply."""
    return np.fmin(latencies(session).ttft_ms, last_token_ms(session))


@cached
def waits(session: Session) -> Waits:
    told, first = responses(session), np.nan_to_num(_first_ms(session))
    load = np.minimum(np.nan_to_num(told.server_load_ms), first)
    streamed = np.nan_to_num(last_token_ms(session)) - first
    held = (response_column(session, "server_decode_ms") - streamed).clip(0)
    # With no figure of the server's, the first burst is taken to be as slow as the rest.
    bursts, _ = _bursts(session)
    guess = np.where(bursts > 1, streamed / (bursts - 1).clip(1), 0) * is_buffered(session)
    held = np.minimum(np.where(np.isnan(held), guess, held), first - load)
    left, shared = first - load - held, _time_in_company(session)
    queued = np.nan_to_num(told.server_queue_ms)
    prefill = np.minimum(
        np.where(
            np.isnan(told.server_prefill_ms),
            _guessed_prefill(session, (left - queued).clip(0), shared),
            told.server_prefill_ms,
        ),
        left,
    )
    queue = np.where(np.isnan(told.server_queue_ms), np.minimum(left - prefill, shared), queued)
    return Waits(queue, load, prefill, held)


def _time_in_company(session: Session) -> Times:
    """How much of a request's wait for its first token an earlier request was under way for."""
    arrivals, ends, until_ms = lifetimes(session)
    order = np.argsort(arrivals, kind="stable")
    latest_end = np.maximum.accumulate(np.nan_to_num(ends, nan=until_ms)[order])
    shared = np.zeros(len(arrivals))
    shared[order[1:]] = latest_end[:-1] - arrivals[order[1:]]
    # One that was sent a moment later may have been served first.
    firsts = arrivals + _first_ms(session)
    later_first = np.fmin.accumulate(firsts[order][::-1])[::-1]
    was_overtaken = np.zeros(len(arrivals), bool)
    was_overtaken[order[:-1]] = later_first[1:] < firsts[order[:-1]]
    waited = np.nan_to_num(_first_ms(session))
    return np.where(was_overtaken, waited, np.minimum(np.nan_to_num(shared).clip(0), waited))


def _guessed_prefill(session: Session, left: Times, shared: Times) -> Times:
    """Alone, a request waits only for its prefill. In company it is held to the pace of those."""
    lengths = session.requests["prompt_length"]
    work = lengths - np.nan_to_num(responses(session).cached_tokens)
    if (lengths[left > 0] < 0).any():
        work = session.text_sizes[session.requests["prompt"]].astype(float)
    work = work.clip(1)
    # Nothing says how much of a whole reply's time came before its first token.
    is_seen = ~is_whole(session) & (finish_reasons(session) != "error") & (left > 0)
    if not (is_alone := is_seen & (shared == 0)).any():
        return np.zeros(len(left))
    paced = work * float(np.median(left[is_alone] / work[is_alone]))
    return np.where(is_seen, np.clip(paced, left - np.minimum(shared, left), left), 0)


@cached
def _usual_gap_ms(session: Session) -> float:
    """Tokens that came at once say nothing of the pace."""
    gaps = inter_token_latencies(session)[1]
    return float(np.median(gaps)) if len(gaps := gaps[gaps > _AT_ONCE_MS]) else 0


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
    streamed = np.nan_to_num(last_token_ms(session) - _first_ms(session))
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
def pauses(session: Session) -> Pauses:
    order = session.tokens_by_request.order
    owners, times = (session.tokens[name][order] for name in ("request", "time_ms"))
    usual, gaps = _usual_gap_ms(session), np.diff(times)
    is_pause = (np.diff(owners) == 0) & (gaps > max(_PAUSE * usual, usual + _PAUSE_MS))
    is_pause &= ~is_buffered(session)[owners[1:]]
    paused, starts, ends = owners[1:][is_pause], times[:-1][is_pause], times[1:][is_pause]
    lost = ends - starts - usual
    before, arrivals = waits(session), latencies(session).arrival_ms
    prefill_ends = arrivals + _first_ms(session) - before.held
    seen = np.flatnonzero(before.prefill > 0)
    seen = seen[prefill_ends[seen].argsort()]
    culprits, most, covered = np.full(len(paused), -1), *np.zeros((2, len(paused)))
    # Those that ended during the pause, or next after it. A few suffice to name the largest.
    nearest = prefill_ends[seen].searchsorted(starts)
    for offset in range(min(8, len(seen))):
        other = seen[(nearest + offset).clip(max=len(seen) - 1)]
        began = prefill_ends[other] - before.prefill[other]
        overlap = np.minimum(ends, prefill_ends[other]) - np.maximum(starts, began)
        overlap = np.where((other != paused) & (nearest + offset < len(seen)), overlap.clip(0), 0)
        culprits = np.where(overlap > most, other, culprits)
        most, covered = np.maximum(most, overlap), covered + overlap
    return Pauses(paused, starts, ends, lost, culprits, np.minimum(covered, lost))


def _reasoning_shares(session: Session) -> Times:
    """Of each request's decoding: by the clock, or for a whole reply by the length of its text."""
    thought, results = np.array(reasoning_lengths(session), float), session.tables["results"]
    lengths = np.ones(len(thought))
    lengths[results["request"]] = results["text_length"].clip(1)
    first, last = _first_ms(session), last_token_ms(session)
    answered = np.fmin(responses(session).first_answer_ms, last)
    by_clock = (answered - first) / np.where(last > first, last - first, np.nan)
    return np.where(thought > 0, np.where(np.isnan(by_clock), thought / lengths, by_clock), 0).clip(
        0, 1
    )
