"""What a server said of each request, beside what we measured."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.requests.latency import (
    ended_well,
    inter_token_latencies,
    is_counted,
    latencies,
    output_lengths,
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
    )


def response_latencies(session: Session) -> dict[str, Times]:
    """None for a local run."""
    columns = responses(session)._asdict() if session.info.server else {}
    return {name: values for name, values in columns.items() if name.endswith("_ms")}


@cached
def reasoning_lengths(session: Session) -> list[int]:
    """The bytes at the start of each output that are reasoning."""
    return list(np.nan_to_num(response_column(session, "reasoning_length")).astype(int).tolist())


@cached
def summarise_server(session: Session) -> ServerSummary | None:
    if not session.info.server:
        return None
    told, prompts = responses(session), session.requests["prompt_length"]
    has_hits = ~np.isnan(told.cached_tokens) & (prompts > 0)
    cached_tokens = int(told.cached_tokens[has_hits].sum()) if has_hits.any() else None
    whole = ended_well(session) & is_counted(session) & ~np.isnan(told.chunks)
    metrics = session.tables["server_metrics"]
    return ServerSummary(
        spread(inter_token_latencies(session)[1]).p99_ms,
        spread(told.server_prefill_ms).p50_ms,
        spread(told.server_tpot_ms).p50_ms,
        None if cached_tokens is None else cached_tokens / int(prompts[has_hits].sum()),
        cached_tokens,
        int(told.chunks[whole].sum()),
        int(output_lengths(session)[whole].sum()),
        *(spread(metrics[name]).max_ms for name in ("waiting", "running", "kv_usage")),
    )
