"""What a server said of each request, beside what we measured."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from decodescope.analysis.requests.latency import (
    ended_well,
    is_counted,
    latencies,
    latency_columns,
    output_lengths,
    streamed_lengths,
    without_failures,
)
from decodescope.analysis.statistics import Times, spread
from decodescope.session.records import SERVER_TIMES
from decodescope.session.session import Session, cached


class Responses(NamedTuple):
    """One value a request. NaN where the server did not tell, or until the request has ended."""

    # From its arrival to the first token after any reasoning.
    first_answer_ms: Times
    server_queue_ms: Times
    server_load_ms: Times
    server_prefill_ms: Times
    server_tpot_ms: Times
    cached_tokens: Times
    chunks: Times
    hidden_tokens: Times


class ServerSummary(NamedTuple):
    itl_p99_ms: float | None
    # Medians of the requests.
    server_prefill_ms: float | None
    server_tpot_ms: float | None
    # Of the prompt tokens of the requests for which it was told.
    cached_share: float | None
    cached_tokens: int | None
    # Of the requests that ended well, and whose tokens the server counted.
    chunks: int
    tokens_in_chunks: int
    # The highest in its /metrics.
    most_waiting: float | None
    most_running: float | None
    most_kv_usage: float | None
    # Those of the figures above that are from its /metrics, where a time is a mean.
    from_metrics: tuple[str, ...]


def response_column(session: Session, name: str) -> Times:
    """One of the table's, by request."""
    rows, values = session.tables["responses"], np.full(len(session.requests), np.nan)
    values[rows["request"]] = np.where(rows[name] >= 0, rows[name], np.nan)
    return values


@cached
def responses(session: Session) -> Responses:
    times = {name: response_column(session, f"server_{name}_ms") for name in SERVER_TIMES}
    later = np.where(is_counted(session), output_lengths(session) - 1, 0)
    return Responses(
        first_answer_ms=response_column(session, "first_answer_ms") - latencies(session).arrival_ms,
        server_queue_ms=times["queue"],
        server_load_ms=times["load"],
        server_prefill_ms=times["prefill"],
        server_tpot_ms=times["decode"] / np.where(later > 0, later, np.nan),
        cached_tokens=response_column(session, "cached_tokens"),
        chunks=response_column(session, "chunks"),
        hidden_tokens=response_column(session, "hidden_tokens"),
    )


def has_responses(session: Session) -> bool:
    """Whether it has any, or is of streams, each of which brings one as it ends."""
    return len(session.tables["responses"]) > 0 or not session.info.observed.engine_steps


def response_latencies(session: Session) -> dict[str, Times]:
    columns = responses(session)._asdict() if has_responses(session) else {}
    return {
        name: without_failures(session, values)
        for name, values in columns.items()
        if name.endswith("_ms")
    }


@cached
def finish_words(session: Session) -> dict[int, str]:
    rows = session.tables["responses"][["request", "finish_word"]].tolist()
    return {request: word.decode(errors="ignore") for request, word in rows}


@cached
def reasoning_lengths(session: Session) -> list[int]:
    """The bytes at the start of each output that are reasoning."""
    return list(np.nan_to_num(response_column(session, "reasoning_length")).astype(int).tolist())


@cached
def summarise_server(session: Session) -> ServerSummary | None:
    if not has_responses(session):
        return None
    told, prompts = responses(session), session.requests["prompt_length"]
    has_hits = ~np.isnan(told.cached_tokens) & (prompts > 0)
    cached_tokens = int(told.cached_tokens[has_hits].sum()) if has_hits.any() else None
    whole = ended_well(session) & is_counted(session) & ~np.isnan(told.chunks)
    times, metrics = response_latencies(session), session.tables["server_metrics"]
    figures: dict[str, Any] = {
        "server_prefill_ms": spread(times["server_prefill_ms"]).p50_ms,
        "server_tpot_ms": spread(times["server_tpot_ms"]).p50_ms,
        "cached_share": cached_tokens and cached_tokens / int(prompts[has_hits].sum()),
        "cached_tokens": cached_tokens,
    }
    lacking = {name: one for name, one in _from_metrics(session).items() if figures[name] is None}
    return ServerSummary(
        itl_p99_ms=spread(latency_columns(session)["gap_ms"]).p99_ms,
        **figures | lacking,
        chunks=int(told.chunks[whole].sum()),
        tokens_in_chunks=int(streamed_lengths(session)[whole].sum()),
        most_waiting=spread(metrics["waiting"]).max_ms,
        most_running=spread(metrics["running"]).max_ms,
        most_kv_usage=spread(metrics["kv_usage"]).max_ms,
        from_metrics=tuple(lacking),
    )


def counter_rise(session: Session, name: str) -> Any:
    """Of one of the server's counters, over the whole run. NaN where that is not known."""
    counter = session.tables["server_metrics"][name]
    if not len(counter) or session.first_token is not None:
        return np.full(counter.shape[1:], np.nan)
    return counter[-1] - counter[0]


def _from_metrics(session: Session) -> dict[str, Any]:
    """Only if the server counted as many requests as we did, and so served no other client."""
    rise, ended = partial(counter_rise, session), np.count_nonzero(ended_well(session))
    if not ended or not rise("ended") == rise("first_tokens") == ended:
        return {}
    figures = {"server_prefill_ms": 1000 * rise("prefill_seconds") / ended}
    if (later := rise("output_tokens") - ended) > 0:
        figures["server_tpot_ms"] = 1000 * rise("decode_seconds") / later
    if rise("prompt_tokens") > 0 and rise("cached_tokens") >= 0:
        figures["cached_share"] = rise("cached_tokens") / rise("prompt_tokens")
    known = {name: float(figure) for name, figure in figures.items() if figure >= 0}
    return known | (
        {"cached_tokens": int(rise("cached_tokens"))} if "cached_share" in known else {}
    )
