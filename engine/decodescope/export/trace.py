"""A session as a trace for Perfetto."""

import json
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
    if (compile_ms := session.info.compile_ms) is not None:
        yield _span("grammar_compile", 0, compile_ms)
    for index, step in enumerate(session.steps):
        start = step["start_ms"]
        name = "prefill" if step["prefill"] else "step"
        yield _span(name, start, step["total_ms"]) | {
            "args": {"step": index, "batch": int(step["batch"])}
        }
        # A stage's length is recorded and its start is not, so they are laid end to end.
        for stage in (*TIMED_STAGES, "stalled"):
            if (length := step[f"{stage}_ms"]) > 0:
                yield _span(stage, start, length)
                start += length
    for token in session.tokens:
        moment = {"ts": _microseconds(token["time_ms"]), "pid": 1, "tid": 2}
        name = spell_token(session.piece(token["id"]))
        yield {"ph": "i", "name": name, "args": {"request": int(token["request"])}} | moment
    for sample in session.tables["memory"]:
        moment = {"ts": _microseconds(session.steps["start_ms"][sample["step"]]), "pid": 1}
        for name in ("used_bytes", "cache_bytes"):
            yield {"ph": "C", "name": name, "args": {"bytes": int(sample[name])}} | moment
    yield {"ph": "M", "name": "thread_name", "args": {"name": "tokens"}, "pid": 1, "tid": 2}


def _span(name: str, start_ms: float, length_ms: float) -> dict[str, Any]:
    start, end = _microseconds(start_ms), _microseconds(start_ms + length_ms)
    return {"ph": "X", "name": name, "ts": start, "dur": end - start} | _TRACK


def _microseconds(milliseconds: float) -> int:
    """Whole, so that rounding cannot make neighbouring spans overlap."""
    return round(milliseconds * 1000)
