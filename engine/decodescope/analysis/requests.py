"""What each request put out, and how long it waited."""

import math
from dataclasses import dataclass

from decodescope.session.memory import Session


@dataclass(frozen=True)
class RequestReport:
    prompt_ids: list[int]
    token_ids: list[int]
    text: str
    # None for a request that is under way, or whose run ended first.
    finish_reason: str | None
    compile_ms: float | None
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float | None
    # The verdict on a constrained output, and the reason for a bad one.
    valid: bool | None
    problem: str | None
    flags: list[str]


def request_reports(session: Session) -> list[RequestReport]:
    return [_report(session, request) for request in range(len(session.requests))]


def _report(session: Session, request: int) -> RequestReport:
    row = session.requests[request]
    prompt = session.tables["prompts"]["id"][row["prompt_start"] :][: row["prompt_length"]]
    tokens = session.tokens[session.tokens["request"] == request]
    token_ids: list[int] = tokens["id"].tolist()
    waits = tokens["time_ms"] - row["arrival_ms"]
    eos_ids = session.info.model.eos_ids
    text = b"".join(session.piece(token) for token in token_ids if token not in eos_ids)

    finish_reason = valid = problem = None
    results = session.tables["results"]
    for result in results[results["request"] == request]:
        finish_reason = result["finish_reason"].decode()
        text = text[: result["text_length"]]
        valid = None if result["valid"] < 0 else bool(result["valid"])
        problem = result["problem"].decode(errors="ignore") or None
    flags = {
        "empty": finish_reason is not None and not text,
        "cut_off": finish_reason in ("length", "context"),
        "invalid": valid is False,
    }
    return RequestReport(
        prompt_ids=prompt.tolist(),
        token_ids=token_ids,
        text=text.decode(errors="replace"),
        finish_reason=finish_reason,
        compile_ms=None if math.isnan(row["compile_ms"]) else float(row["compile_ms"]),
        ttft_ms=float(waits[0]) if len(waits) else None,
        tpot_ms=float(waits[-1] - waits[0]) / (len(waits) - 1) if len(waits) > 1 else None,
        total_ms=float(waits[-1]) if finish_reason and len(waits) else None,
        valid=valid,
        problem=problem,
        flags=[flag for flag, raised in flags.items() if raised],
    )
