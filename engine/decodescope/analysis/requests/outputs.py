"""What each request put out."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.requests.latency import (
    ended_well,
    finish_reasons,
    is_counted,
    latencies,
    longest_itl,
    output_lengths,
)
from decodescope.analysis.requests.responses import finish_words, reasoning_lengths, responses
from decodescope.analysis.requests.turns import times_since_parents, tool_calls
from decodescope.session.records import CUT_OFF, RowsByRequest, Table
from decodescope.session.session import Session, cached
from decodescope.spec.own_settings import has_fixed_length


@dataclass(frozen=True)
class RequestReport:
    # The id that the file of prompts gave it.
    name: str | None
    # None for a local run.
    protocol: str | None
    # The turn before it in its conversation.
    parent: int | None
    # From that turn's end to this one's arrival.
    since_parent_ms: float | None
    # The tools that its output calls, from a server.
    tool_calls: list[str]
    # None if a server was sent none.
    seed: int | None
    # None where the back end shows no ids.
    prompt_ids: list[int] | None
    token_ids: list[int] | None
    # None where a server did not count them.
    prompt_tokens: int | None
    output_tokens: int | None
    text: str
    # What came before that text, from a server.
    reasoning: str | None
    reference_length: int | None
    # None for a request that is under way, or whose run ended first.
    finish_reason: str | None
    # In a server's own word.
    server_finish_reason: str | None
    arrival_ms: float | None
    queue_ms: float | None
    compile_ms: float | None
    prefill_ms: float | None
    first_sample_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float | None
    longest_gap_ms: float | None
    first_answer_ms: float | None
    server_queue_ms: float | None
    server_load_ms: float | None
    server_prefill_ms: float | None
    server_tpot_ms: float | None
    cached_tokens: int | None
    hidden_tokens: int | None
    chunks: int | None
    # The verdict on a constrained output, and the reason for a bad one or an error.
    valid: bool | None
    problem: str | None
    flags: list[str]


class Suppressed(NamedTuple):
    """What the minimum length did."""

    tokens: int
    # Those at which EOS was the model's first choice, and their requests.
    likeliest: int
    requests: list[int]
    # The model's probability of EOS, over all of them.
    probability_sum: float
    probability_max: float | None


@cached
def flags(session: Session) -> dict[str, NDArray[np.bool_]]:
    """For each flag, which requests raise it."""
    results, reasons = session.tables["results"], finish_reasons(session)
    invalid, textless = np.zeros((2, len(reasons)), bool)
    invalid[results["request"]] = results["valid"] == 0
    textless[results["request"]] = results["text_length"] == 0
    return {
        "error": reasons == "error",
        "invalid": invalid,
        "empty": textless & ended_well(session),
        "cut_off": np.isin(reasons, CUT_OFF),
        "no_tpot": ~np.isin(reasons, ("", "cancelled", "unread"))
        & (output_lengths(session) < 2)
        & is_counted(session),
    }


@cached
def is_as_long_as_asked(session: Session) -> NDArray[np.bool_]:
    """Whether a request was to reach its token limit, and did."""
    reached, spec = finish_reasons(session) == "length", session.info.spec
    for request in np.flatnonzero(reached).tolist():
        reached[request] = has_fixed_length(spec, session.settings_of(request))
    return np.asarray(reached)


def suppressed(session: Session) -> Suppressed | None:
    if not session.info.observed.decisions or not any(session.values_of("min_tokens")):
        return None
    rows = session.tables["suppressions"]
    overruled = rows["request"][rows["likeliest"] == 1]
    return Suppressed(
        tokens=len(rows),
        likeliest=len(overruled),
        requests=np.unique(overruled).tolist(),
        probability_sum=float(rows["probability"].sum(dtype=float)),
        probability_max=float(rows["probability"].max()) if len(rows) else None,
    )


def output_bytes(session: Session, request: int) -> bytes:
    ids = session.output_ids(request)
    for eos_id in session.info.model.eos_ids:
        ids = ids[ids != eos_id]
    return b"".join(session.pieces(ids))


def request_reports(session: Session, only: Iterable[int] | None = None) -> list[RequestReport]:
    count, results = len(session.requests), session.tables["results"]
    own_results = RowsByRequest(results, count)
    times = latencies(session)._asdict() | {"longest_gap_ms": longest_itl(session)}
    times |= responses(session)._asdict() | {"since_parent_ms": times_since_parents(session)}
    raised = flags(session)
    return [
        _report(
            session,
            index,
            next(iter(results[own_results[index]]), None),
            {name: float(values[index]) for name, values in times.items()},
            [flag for flag, values in raised.items() if values[index]],
        )
        for index in (range(count) if only is None else only)
    ]


def _report(
    session: Session,
    index: int,
    result: Table | None,
    times: dict[str, float],
    raised: list[str],
) -> RequestReport:
    row = session.requests[index]
    has_ids = session.info.observed.token_ids
    token_ids, text = session.output_ids(index), output_bytes(session, index)
    finish_reason = valid = problem = None
    if result is not None:
        finish_reason = bytes(result["finish_reason"]).decode()
        text = text[: int(result["text_length"])]
        valid = None if result["valid"] < 0 else bool(result["valid"])
        problem = bytes(result["problem"]).decode(errors="ignore") or None
    thought = reasoning_lengths(session)[index]
    figures: dict[str, Any] = {
        name: None if math.isnan(value) else value if name.endswith("_ms") else int(value)
        for name, value in times.items()
    }
    return RequestReport(
        name=session.name(index) or None,
        protocol=bytes(row["protocol"]).decode(errors="replace") or None,
        parent=None if row["parent"] < 0 else int(row["parent"]),
        tool_calls=[name for _, name in tool_calls(session, index)],
        seed=None if row["is_unseeded"] else int(row["seed"]),
        prompt_ids=session.prompt_ids(index).tolist() if has_ids else None,
        token_ids=token_ids.tolist() if has_ids else None,
        prompt_tokens=None if row["prompt_length"] < 0 else int(row["prompt_length"]),
        output_tokens=int(output_lengths(session)[index]) if is_counted(session)[index] else None,
        text=text[thought:].decode(errors="replace") if session.info.observed.text else "",
        reasoning=text[:thought].decode(errors="replace") or None,
        reference_length=None if row["reference_length"] < 0 else int(row["reference_length"]),
        finish_reason=finish_reason,
        server_finish_reason=finish_words(session).get(index) or None,
        **figures,
        valid=valid,
        problem=problem,
        flags=raised,
    )
