"""What each request put out, and how long it waited."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.stages import Times
from decodescope.records import Table
from decodescope.session.memory import Session


class Latencies(NamedTuple):
    """One value a request; NaN where it has too few tokens."""

    ttft_ms: Times
    tpot_ms: Times
    # To the latest token, which is the last one once the request has ended.
    total_ms: Times


@dataclass(frozen=True)
class RequestReport:
    seed: int
    prompt_ids: list[int]
    token_ids: list[int]
    text: str
    # None for a request that is under way, or whose run ended first.
    finish_reason: str | None
    compile_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float | None
    # The verdict on a constrained output, and the reason for a bad one or an error.
    valid: bool | None
    problem: str | None
    flags: list[str]


def latencies(session: Session) -> Latencies:
    requests, tokens = session.requests, session.tokens
    first, last = np.full((2, len(requests)), np.nan)
    np.fmin.at(first, tokens["request"], tokens["time_ms"])
    np.fmax.at(last, tokens["request"], tokens["time_ms"])
    gaps = np.bincount(tokens["request"], minlength=len(requests)) - 1
    tpot = (last - first) / np.where(gaps > 0, gaps, np.nan)
    return Latencies(first - requests["arrival_ms"], tpot, last - requests["arrival_ms"])


def token_indices(session: Session, request: int) -> NDArray[np.intp]:
    """Where a request's tokens are in the session's table."""
    return np.flatnonzero(session.tokens["request"] == request)


def request_reports(session: Session) -> list[RequestReport]:
    owners = session.tokens["request"]
    ends = np.bincount(owners, minlength=len(session.requests)).cumsum()
    ids = np.split(session.tokens["id"][np.argsort(owners, kind="stable")], ends[:-1])
    results = {int(result["request"]): result for result in session.tables["results"]}
    times = np.column_stack(latencies(session)).tolist()
    return [
        _report(session, index, ids[index].tolist(), results.get(index), times[index])
        for index in range(len(session.requests))
    ]


def _report(
    session: Session, index: int, token_ids: list[int], result: Table | None, times: list[float]
) -> RequestReport:
    row = session.requests[index]
    eos_ids = session.info.model.eos_ids
    text = b"".join(session.piece(token) for token in token_ids if token not in eos_ids)
    finish_reason = valid = problem = None
    if result is not None:
        finish_reason = bytes(result["finish_reason"]).decode()
        text = text[: int(result["text_length"])]
        valid = None if result["valid"] < 0 else bool(result["valid"])
        problem = bytes(result["problem"]).decode(errors="ignore") or None
    flags = {
        "error": finish_reason == "error",
        "invalid": valid is False,
        "empty": finish_reason not in (None, "error") and not text,
        "cut_off": finish_reason in ("length", "context"),
    }
    compile_ms, ttft_ms, tpot_ms, total_ms = (
        None if math.isnan(time) else time for time in [float(row["compile_ms"]), *times]
    )
    return RequestReport(
        seed=int(row["seed"]),
        prompt_ids=session.prompt_ids(index).tolist(),
        token_ids=token_ids,
        text=text.decode(errors="replace"),
        finish_reason=finish_reason,
        compile_ms=compile_ms,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        total_ms=total_ms if finish_reason else None,
        valid=valid,
        problem=problem,
        flags=[flag for flag, raised in flags.items() if raised],
    )
