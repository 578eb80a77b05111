"""Findings about the parts of a server's time that are large, and need not have been spent."""

from collections.abc import Iterator

import numpy as np

from decodescope.analysis.breakdown.breakdown import breakdown, pauses, waits
from decodescope.analysis.breakdown.from_outside import found_a_slot, is_buffered
from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.findings.reloads import reload_findings
from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    is_whole,
    last_token_ms,
    latencies,
    row_counts,
)
from decodescope.analysis.requests.queueing import lifetimes, overload
from decodescope.analysis.requests.responses import response_column, responses
from decodescope.analysis.statistics import Times
from decodescope.formatting import counted, format_duration, format_percent
from decodescope.session.session import Session
from decodescope.stacks.flags import flag_value, start_with

# A part is large in a request if it takes this long, and this share of it.
_LARGE_MS, _LARGE_SHARE = 500, 0.25
_LONG_PAUSE_MS, _BEARABLE_PAUSE_MS = 500, 200
# Fewer tokens at a time make the prefill itself far slower.
_SMALLEST_PIECE = 128
_NOTICED_MS = 100


def waiting_findings(session: Session) -> Iterator[Finding]:
    if not session.info.server or not len(session.requests):
        return
    for find in (
        _blocked,
        _buffered,
        _queued,
        reload_findings,
        _preempted,
        _abandoned,
        _unexplained,
    ):
        yield from find(session)


def _where_large(session: Session, times: Times | None) -> list[int]:
    """The requests, the worst first."""
    if times is None:
        return []
    least = np.maximum(_LARGE_MS, _LARGE_SHARE * latencies(session).total_ms)
    large = np.flatnonzero(ended_well(session) & (times >= least))
    return list(large[np.argsort(-times[large], kind="stable")].tolist())


def _blocked(session: Session) -> Iterator[Finding]:
    paused = pauses(session)
    read = session.requests["prompt_length"] - np.nan_to_num(responses(session).cached_tokens)
    # The share of its culprit's prompt that was read during each pause.
    shares = paused.blocked_ms / waits(session).prefill[paused.culprit].clip(1)
    pieces = shares * read[paused.culprit]
    # A server that reads a prompt in small pieces is already doing what it can.
    is_avoidable = (shares >= _LARGE_SHARE) | (pieces >= 2 * _SMALLEST_PIECE)
    is_long = paused.blocked_ms >= np.maximum(_LONG_PAUSE_MS, paused.lost_ms / 2)
    # An unknown length is negative.
    is_short = (read[paused.culprit] >= 0) & (read[paused.culprit] < _SMALLEST_PIECE)
    long = np.flatnonzero(is_long & is_avoidable & ~is_short)
    if not len(long):
        return
    long = long[np.argsort(-paused.blocked_ms[long], kind="stable")]
    victim, culprit = int(paused.request[long[0]]), int(paused.culprit[long[0]])
    pause_ms = float(paused.end_ms[long[0]] - paused.start_ms[long[0]])
    tokens = int(read[culprit])
    size = f" of {counted(tokens, 'token')}" if tokens > 0 else ""
    evidence = (
        f"Request {session.label(victim)} got no token for {format_duration(pause_ms)}, while the "
        f"server read request {session.label(culprit)}'s prompt{size}."
    )
    if len(long) > 1:
        evidence += f" There were {len(long):,} such pauses."
    advice = ""
    # A request that was cancelled while it was read has no time of its own.
    fitting = tokens * _BEARABLE_PAUSE_MS / max(waits(session).prefill[culprit], pause_ms)
    piece = 2 ** int(np.log2(max(fitting, _SMALLEST_PIECE)))
    stack, flags = session.info.stack, None
    if pieces[long[0]] >= 2 * piece and (flags := flag_value("prompt_piece", stack, piece)):
        advice = (
            f"{start_with(stack, flags)}, so that it decodes between the pieces of a long prompt. "
            "That prompt then takes longer."
        )
    requests = list(dict.fromkeys([*paused.request[long].tolist(), culprit]))
    cost_ms = float(paused.blocked_ms[long].sum())
    yield Finding("blocked_by_prefill", evidence, advice, requests, cost_ms=cost_ms, flags=flags)


def _buffered(session: Session) -> Iterator[Finding]:
    if session.info.observed.engine_steps:
        return
    if not (requests := np.flatnonzero(is_buffered(session)).tolist()):
        return
    held_ms = waits(session).held
    worst = requests[held_ms[requests].argmax()]
    evidence = (
        f"Something between the server and its client buffers the stream. The "
        f"{row_counts(session)[worst]:,} chunks of request {session.label(worst)} came in blocks, "
        f"and the first was held back for about {format_duration(held_ms[worst])}."
    )
    if not np.isnan(tpot_ms := responses(session).server_tpot_ms[worst]):
        evidence += f" The server itself made a token every {format_duration(tpot_ms)}."
    advice = "Turn off buffering in the gateway or proxy, or go to the server directly."
    yield Finding(
        "stream_buffered", evidence, advice, requests, cost_ms=float(held_ms[requests].sum())
    )


def _queued(session: Session) -> Iterator[Finding]:
    """Only where the server says so, or could not have served them all at once."""
    queue_ms, server = breakdown(session).parts.get("queue"), session.info.server
    if queue_ms is None:
        return
    if not (is_measured := session.info.is_inside_a_server):
        queue_ms = np.where(found_a_slot(session), 0, queue_ms)
    if not (requests := _where_large(session, queue_ms)) or overload(session):
        return
    times = latencies(session)
    ends = times.arrival_ms + last_token_ms(session)
    wanted = _most_at_once(times.arrival_ms, ends)
    before = waits(session)
    # A slot passes from one request to the next, so the edges are left out.
    working = times.arrival_ms + before.queue + before.load + before.prefill
    slots = (server and server.slots) or _most_at_once(working, ends - 1)
    is_told = is_measured or not np.isnan(responses(session).server_queue_ms[requests[0]])
    if not is_told and (slots >= wanted or not (slots == 1 or (server and server.slots))):
        return
    requests = list(dict.fromkeys([*requests, *np.flatnonzero(queue_ms > _NOTICED_MS).tolist()]))
    cost_ms, advice = float(queue_ms[requests].sum()), ""
    evidence = (
        f"{counted(len(requests), 'request')} waited {format_duration(cost_ms)} in all before the "
        f"server began on them. Up to {wanted:,} were under way, and it decoded "
        f"{min(slots, int(session.steps['batch'].max())) if is_measured else slots:,} at a time."
    )
    # The last to end before the longest wait did.
    freed_ms = np.where(ends <= working[requests[0]], ends, -np.inf)
    freed_ms[requests[0]] = -np.inf
    if freed_ms.max() > times.arrival_ms[requests[0]]:
        ahead = session.label(int(freed_ms.argmax()))
        evidence += f" Request {session.label(requests[0])} waited longest, behind request {ahead}."
    # vLLM also holds requests back for its KV cache, and only the plug-in sees its slots.
    stack, flags = session.info.stack, None
    has_slots = stack != "vllm" or session.info.is_inside_a_server
    if has_slots and slots < wanted and (flags := flag_value("slots", stack, wanted)):
        advice = (
            f"{start_with(stack, flags)}. They then start at once, and each decodes more slowly."
        )
    yield Finding("queued", evidence, advice, requests, cost_ms=cost_ms, flags=flags)


def _most_at_once(starts: Times, ends: Times) -> int:
    known = ends > starts
    starts, ends = np.sort(starts[known]), np.sort(ends[known])
    return int((np.arange(1, len(starts) + 1) - ends.searchsorted(starts, "right")).max(initial=1))


def _preempted(session: Session) -> Iterator[Finding]:
    times = breakdown(session).parts.get("preempted")
    if times is not None and (requests := _where_large(session, times)):
        evidence = (
            "The server's KV cache was full, so it set some requests aside. Request "
            f"{session.label(requests[0])} lost {format_duration(times[requests[0]])} to that."
        )
        advice = "Give it a larger KV cache, or send fewer requests at once."
        yield Finding("preempted", evidence, advice, requests, cost_ms=float(times[requests].sum()))


def _abandoned(session: Session) -> Iterator[Finding]:
    """A user may stop an answer. Only a program gives up and asks the same again."""
    sends, (arrivals, ends, _) = session.tables["sends"], lifetimes(session)
    _, of_body, counts = np.unique(sends["body"], return_inverse=True, return_counts=True)
    is_retried = np.zeros(len(arrivals), bool)
    is_retried[sends["request"]] = (counts[of_body] > 1) & (sends["body"] != 0)
    requests = np.flatnonzero(is_retried & (finish_reasons(session) == "cancelled")).tolist()
    # Its last request may have been under way only because the recording ended.
    if (ends[requests] <= arrivals[-1] + _NOTICED_MS).any():
        waited = (ends - arrivals)[requests]
        evidence = (
            f"The application hung up on {counted(len(requests), 'request')} after about "
            f"{format_duration(float(np.median(waited)))}, and retried. The server's work on "
            "those answers was lost."
        )
        advice = "Raise the client's timeout."
        yield Finding("client_gave_up", evidence, advice, requests, cost_ms=float(waited.sum()))


def _unexplained(session: Session) -> Iterator[Finding]:
    times = breakdown(session).parts["unexplained"]
    # A whole reply with no figures of the server's shows nothing, which is no fault.
    is_opaque = is_whole(session) & np.isnan(response_column(session, "server_decode_ms"))
    if not (requests := _where_large(session, np.where(is_opaque, 0, times))):
        return
    worst, paused = requests[0], pauses(session)
    in_pauses = (paused.lost_ms - paused.blocked_ms)[paused.request == worst].sum()
    where = "before its first token"
    if session.info.observed.engine_steps:
        where = "within its steps, but outside the stages that were timed"
    elif is_whole(session)[worst]:
        where = "outside the server's work on it"
    elif in_pauses > times[worst] / 2:
        where = "in pauses between its tokens"
    share = format_percent(times[worst] / latencies(session).total_ms[worst])
    evidence = (
        f"Request {session.label(worst)} spent {format_duration(times[worst])}, or {share} of its "
        f"time, {where}. Neither the server's own figures nor this session's other requests "
        "account for that."
    )
    yield Finding("unexplained", evidence, requests=requests, cost_ms=float(times[requests].sum()))
