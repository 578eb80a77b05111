"""A session as a trace for Perfetto."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from decodescope.files import whole_file
from decodescope.records import TIMED_STAGES
from decodescope.session.memory import Session
from decodescope.text import spell_token

_TRACK = {"pid": 1, "tid": 1}


def export_trace(session: Session, path: Path, overwrite: bool = False) -> None:
    with whole_file(path, overwrite) as scratch:
        scratch.write_text(json.dumps({"traceEvents": list(_events(session))}))


def _events(session: Session) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": "decodescope"}} | _TRACK
    yield {"ph": "M", "name": "thread_name", "args": {"name": "decode loop"}} | _TRACK
    for request in session.requests:
        if not math.isnan(request["compile_ms"]):
            yield _span("grammar_compile", request["arrival_ms"], request["compile_ms"])
    for index, step in enumerate(session.steps):
        start = step["start_ms"]
        name = "prefill" if step["prefill"] else "step"
        yield _span(name, start, step["total_ms"]) | {"args": {"step": index}}
        # A stage's length is recorded and its start is not, so they are laid end to end.
        for stage in TIMED_STAGES:
            if not math.isnan(length := step[f"{stage}_ms"]):
                yield _span(stage, start, length)
                start += length
    for token in session.tokens:
        moment = {"ts": _microseconds(token["time_ms"]), "pid": 1, "tid": 2}
        yield {"ph": "i", "name": spell_token(session.piece(token["id"]))} | moment
        yield {"ph": "C", "name": "entropy", "args": {"bits": float(token["entropy"])}} | moment
    yield {"ph": "M", "name": "thread_name", "args": {"name": "tokens"}, "pid": 1, "tid": 2}


def _span(name: str, start_ms: float, length_ms: float) -> dict[str, Any]:
    start, end = _microseconds(start_ms), _microseconds(start_ms + length_ms)
    return {"ph": "X", "name": name, "ts": start, "dur": end - start} | _TRACK


def _microseconds(milliseconds: float) -> int:
    """Whole, so that rounding cannot make neighbouring spans overlap."""
    return round(milliseconds * 1000)
