"""How long each request waited, and what the set of them achieved."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.statistics import Times
from decodescope.session.records import UNFINISHED
from decodescope.session.session import Session, cached
from decodescope.session.stages import GRAMMAR_STAGES

_FIRST_SAMPLE = (*GRAMMAR_STAGES, "sampling", "probe")
_ROUNDING_MS = 0.01
# A wait that is so many times the usual one has hidden tokens in it.
_SILENCE = 3


class Latencies(NamedTuple):
    """One value a request; NaN where it has too few tokens."""

    arrival_ms: Times
    # These four add up to TTFT.
    queue_ms: Times
    compile_ms: Times
    prefill_ms: Times
    first_sample_ms: Times
    ttft_ms: Times
    tpot_ms: Times
    # NaN until the request has ended.
    total_ms: Times


class Throughput(NamedTuple):
    duration_ms: float | None = None
    requests_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    output_tokens_per_second: float | None = None


@cached
def output_lengths(session: Session) -> NDArray[np.intp]:
    """By a server's own count, once it has given one. Until then each chunk counts as a token."""
    lengths, results = row_counts(session).copy(), session.tables["results"]
    if not session.info.observed.token_ids:
        counted = results[results["token_count"] >= 0]
        lengths[counted["request"]] = counted["token_count"]
    return lengths


@cached
def streamed_lengths(session: Session) -> NDArray[np.intp]:
    """Without any reasoning that a server counted and did not stream."""
    lengths, told = output_lengths(session).copy(), session.tables["responses"]
    lengths[told["request"]] -= told["hidden_tokens"].clip(0)
    return lengths


@cached
def row_counts(session: Session) -> NDArray[np.intp]:
    """Each request's rows in the table of tokens."""
    return np.bincount(session.tokens["request"], minlength=len(session.requests))


@cached
def is_counted(session: Session) -> NDArray[np.bool_]:
    """Whether an output's length is known in tokens, and not only in chunks."""
    counted = (row_counts(session) == 0) | session.info.observed.token_counts
    results = session.tables["results"]
    counted[results["request"]] |= results["token_count"] >= 0
    return np.asarray(counted)


def output_total(session: Session) -> int | None:
    """None if a server does not count. A request that has not ended well adds its chunks."""
    counted, has_rows = is_counted(session), row_counts(session) > 0
    if (ended_well(session) & ~counted).any() or (has_rows.any() and not counted[has_rows].any()):
        return None
    return int(output_lengths(session).sum())


@cached
def finish_reasons(session: Session) -> NDArray[np.str_]:
    """Empty for a request that has not ended."""
    reasons, results = np.zeros(len(session.requests), "U12"), session.tables["results"]
    reasons[results["request"]] = results["finish_reason"]
    return reasons


@cached
def is_whole(session: Session) -> NDArray[np.bool_]:
    """Whether a reply was not streamed, so that nobody saw when its first token was ready."""
    whole, responses = np.zeros(len(session.requests), bool), session.tables["responses"]
    whole[responses["request"]] = responses["is_whole"]
    return whole


def ended_well(session: Session) -> NDArray[np.bool_]:
    return ~np.isin(finish_reasons(session), ("", *UNFINISHED))


@cached
def latencies(session: Session) -> Latencies:
    tokens, starts = session.tokens, session.tables["starts"]
    arrival, began, sample, first, last = np.full((5, len(session.requests)), np.nan)
    started = starts["request"]
    arrival[started] = starts["arrival_ms"]
    # A stream does not show when the work on its request began.
    if session.info.observed.engine_steps:
        began[started] = session.steps["start_ms"][starts["step"]]
    owners, times = np.ascontiguousarray(tokens["request"]), np.ascontiguousarray(tokens["time_ms"])
    np.fmin.at(first, owners, times)
    np.fmax.at(last, owners, times)
    if session.info.observed.stage_times:
        # A long prompt may be read over several steps, of which only the last samples for it.
        first_steps = np.full(len(session.requests), len(session.steps))
        np.minimum.at(first_steps, owners, np.ascontiguousarray(tokens["step"]))
        sampled = started[~np.isnan(first[started])]
        steps = session.steps[first_steps[sampled]]
        sample[sampled] = np.nansum([steps[f"{stage}_ms"] for stage in _FIRST_SAMPLE], axis=0)
    # A range can begin with a round that gave several tokens.
    decoding = _after_hidden_reasoning(session, arrival, first)
    later = np.bincount(owners, times > decoding[owners], len(session.requests))
    unplaced = streamed_lengths(session) - row_counts(session)
    later = np.where((later > 0) & is_counted(session), later + unplaced, 0)
    has_ended = ~np.isin(finish_reasons(session), ("", "cancelled", "unread"))

    compile_ms, grammar = session.info.compile_ms, session.info.spec.grammar
    compiling = np.maximum((np.nan if compile_ms is None else compile_ms) - arrival, 0)
    if grammar and session.info.grammar_engine and (compile_ms is not None or grammar.per_prompt):
        compiling[started] = np.nansum([compiling[started], starts["compile_ms"]], axis=0)
    return Latencies(
        arrival_ms=arrival,
        queue_ms=began - arrival - np.nan_to_num(compiling),
        compile_ms=compiling,
        prefill_ms=first - began - np.nan_to_num(sample),
        first_sample_ms=sample,
        ttft_ms=np.where(is_whole(session), np.nan, first - arrival),
        tpot_ms=(last - decoding) / np.where(later > 0, later, np.nan),
        total_ms=np.where(has_ended, last - arrival, np.nan),
    )


def _after_hidden_reasoning(session: Session, arrival: Times, first: Times) -> Times:
    """From when on every token was streamed: the longest wait's end, or the answer's start."""
    told, starts = session.tables["responses"], first.copy()
    for request, answer_ms in told[told["hidden_tokens"] > 0][["request", "first_answer_ms"]]:
        if len(times := session.tokens["time_ms"][session.tokens_by_request[request]]):
            waits = np.diff(times, prepend=arrival[request])
            answered = times[min(times.searchsorted(answer_ms - _ROUNDING_MS), len(times) - 1)]
            silence = waits.argmax() if waits.max() > _SILENCE * np.median(waits) else 0
            starts[request] = max(times[silence], answered)
    return starts


@cached
def latencies_of_successes(session: Session) -> Latencies:
    """For statistics. A request that fails is often quick, and would flatter them."""
    return Latencies(*(without_failures(session, times) for times in latencies(session)))


def without_failures(session: Session, values: Times) -> Times:
    """`values` has one a request."""
    return np.where(finish_reasons(session) == "error", np.nan, values)


@cached
def inter_token_latencies(session: Session) -> tuple[NDArray[np.int32], Times]:
    """Each wait between two steps that gave a request tokens, with that request."""
    order = session.tokens_by_request.order
    owners, steps, times = (session.tokens[name][order] for name in ("request", "step", "time_ms"))
    is_gap = (np.diff(owners) == 0) & (np.diff(steps) > 0)
    return owners[1:][is_gap], np.diff(times)[is_gap]


@cached
def longest_itl(session: Session) -> Times:
    longest = np.full(len(session.requests), np.nan)
    np.fmax.at(longest, *inter_token_latencies(session))
    return longest


def longest_itl_without(session: Session, *parts: str) -> Times:
    """Less what these parts of the steps took in each wait."""
    if not (lost := _lost_to(session, parts)).any():
        return longest_itl(session)
    order, longest = session.tokens_by_request.order, np.full(len(session.requests), np.nan)
    owners, steps, times = (session.tokens[name][order] for name in ("request", "step", "time_ms"))
    is_gap = (np.diff(owners) == 0) & (np.diff(steps) > 0)
    np.fmax.at(longest, owners[1:][is_gap], np.diff(times - lost.cumsum()[steps])[is_gap].clip(0))
    return longest


def _lost_to(session: Session, parts: tuple[str, ...]) -> Times:
    return np.asarray(np.sum([np.fmax(session.steps[f"{part}_ms"], 0) for part in parts], axis=0))


def latencies_without(session: Session, *parts: str) -> Latencies:
    """TTFT, TPOT and the total, less what these parts of the steps took meanwhile."""
    times, steps = latencies(session), session.steps
    if not (lost := _lost_to(session, parts)).any():
        return times
    edges = np.column_stack([steps["start_ms"], steps["start_ms"] + steps["total_ms"]]).ravel()
    so_far = np.column_stack([lost.cumsum() - lost, lost.cumsum()]).ravel()
    first, last = times.arrival_ms + times.ttft_ms, times.arrival_ms + last_token_ms(session)
    by_arrival, by_first, by_last = (
        np.interp(moment, edges, so_far) for moment in (times.arrival_ms, first, last)
    )
    decoding = np.where(last > first, last - first, np.nan)
    return times._replace(
        ttft_ms=times.ttft_ms - (by_first - by_arrival),
        tpot_ms=times.tpot_ms * (1 - (by_last - by_first) / decoding),
        total_ms=times.total_ms - (by_last - by_arrival),
    )


@cached
def last_token_ms(session: Session) -> Times:
    """From each request's arrival to its latest token."""
    last = np.full(len(session.requests), np.nan)
    np.fmax.at(last, session.tokens["request"], session.tokens["time_ms"])
    return np.asarray(last - latencies(session).arrival_ms)


def first_chunk_ms(session: Session) -> Times:
    """From each request's arrival to its first chunk, which may be its whole reply."""
    return np.fmin(latencies(session).ttft_ms, last_token_ms(session))


def throughput(session: Session) -> Throughput:
    """From the first arrival, or the start of a range, to the latest token."""
    if not len(session.tokens):
        return Throughput()
    start_ms = session.steps["start_ms"][0] if session.first_token else 0
    duration_ms = float(session.tokens["time_ms"][-1] - start_ms)
    # A range can hold only chunks that were read at one moment.
    if duration_ms <= 0:
        return Throughput()
    started, ended = session.tables["starts"]["request"], ended_well(session)
    prompts = session.requests["prompt_length"][started]
    # A server tells a prompt's length as its request ends, if at all.
    is_told = (prompts >= 0).any() and not (ended[started] & (prompts < 0)).any()
    counts = (
        np.count_nonzero(ended),
        prompts.clip(0).sum(dtype=int) if is_told or not len(prompts) else None,
        output_total(session),
    )
    rates = (None if count is None else float(1000 * count / duration_ms) for count in counts)
    return Throughput(duration_ms, *rates)


def latency_columns(session: Session) -> dict[str, Times]:
    """Each latency's values, without failures: one a request, or for the ITL one a wait."""
    columns = latencies_of_successes(session)._asdict()
    del columns["arrival_ms"]
    owners, gaps = inter_token_latencies(session)
    return columns | {"gap_ms": gaps[(finish_reasons(session) != "error")[owners]]}


def total_compile_ms(session: Session) -> float | None:
    """Of the run's grammar and of its prompts' own together. None if none was compiled."""
    own = session.tables["starts"]["compile_ms"]
    if session.info.compile_ms is None and np.isnan(own).all():
        return None
    return (session.info.compile_ms or 0) + float(np.nansum(own))
