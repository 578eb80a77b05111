"""A session as a trace for Perfetto."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from decodescope.analysis.requests.latency import latencies
from decodescope.files import whole_file
from decodescope.formatting import format_token
from decodescope.session.session import Session
from decodescope.session.stages import DEVICE_STAGES, TIMED_STAGES

TraceEvent = dict[str, Any]
# Spans on one track must nest, so work that overlaps goes on separate ones.
_HOST, _DEVICE, _TOKENS = ({"pid": 1, "tid": tid} for tid in (1, 2, 3))


def export_trace(session: Session, path: Path, overwrite: bool = False) -> None:
    with whole_file(path, overwrite) as scratch, scratch.open("w") as file:
        file.write('{"traceEvents": [\n')
        for index, event in enumerate(_events(session)):
            file.write((",\n" if index else "") + json.dumps(event))
        file.write("\n]}")


def _events(session: Session) -> Iterator[TraceEvent]:
    yield {"ph": "M", "name": "process_name", "args": {"name": "decodescope"}} | _HOST
    tracks = {"host": _HOST, f"device ({session.info.model.device})": _DEVICE, "tokens": _TOKENS}
    if session.info.server:
        tracks = {"tokens": _TOKENS}
    for name, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", "args": {"name": name}} | track
    if (compile_ms := session.info.compile_ms) is not None:
        yield _span("grammar_compile", 0, compile_ms) | _HOST
    for start in (starts := session.tables["starts"])[~np.isnan(starts["compile_ms"])]:
        began_ms = session.steps["start_ms"][start["step"]] - start["compile_ms"]
        yield _span("grammar_compile", began_ms, start["compile_ms"]) | _HOST
    if session.info.server:
        yield from _served_steps(session)
    else:
        on_cuda = str(session.info.model.device).startswith("cuda")
        for index, step in enumerate(session.steps):
            yield from _step(index, step, on_cuda)
    for token in session.tokens:
        name, moment = format_token(session.piece(token["id"])), _microseconds(token["time_ms"])
        yield {
            "ph": "i",
            "name": name,
            "ts": moment,
            "args": {"request": int(token["request"])},
        } | _TOKENS
    times = latencies(session)
    for request in np.flatnonzero(~np.isnan(times.total_ms)).tolist():
        own = {"name": "request", "cat": "request", "id": request, "args": {"request": request}}
        for phase, after in (("b", 0), ("e", times.total_ms[request])):
            yield (
                own
                | {"ph": phase, "ts": _microseconds(times.arrival_ms[request] + after)}
                | _TOKENS
            )
    for sample in session.tables["memory"]:
        moment = _microseconds(session.steps["start_ms"][sample["step"]])
        for name in ("used_bytes", "cache_bytes"):
            yield {
                "ph": "C",
                "name": name,
                "ts": moment,
                "pid": 1,
                "args": {"bytes": int(sample[name])},
            }


def _served_steps(session: Session) -> Iterator[TraceEvent]:
    """Each request has a track, since their steps overlap."""
    owners = np.zeros(len(session.steps), int)
    owners[session.tokens["step"]] = session.tokens["request"]
    for request in np.unique(owners).tolist():
        name = {"name": f"request {request}"}
        yield {"ph": "M", "name": "thread_name", "args": name, "pid": 1, "tid": 10 + request}
    for step, request in zip(session.steps, owners.tolist(), strict=True):
        start, kind = step["start_ms"], "first token" if step["prefill"] else "step"
        yield _span(kind, start, start + step["total_ms"]) | {"pid": 1, "tid": 10 + request}
    for sample in session.tables["server_metrics"]:
        for metric in ("waiting", "running", "kv_usage"):
            if not np.isnan(value := float(sample[metric])):
                moment = _microseconds(max(0, sample["time_ms"]))
                yield {"ph": "C", "name": metric, "ts": moment, "pid": 1, "args": {metric: value}}


def _step(index: int, step: np.void, on_cuda: bool) -> Iterator[TraceEvent]:
    """A stage's length is recorded and its start is not, so they are laid end to end."""
    host = device = float(step["start_ms"])
    end = host + float(step["total_ms"])
    facts = {"args": {"step": index, "batch": int(step["batch"])}}
    yield _span("prefill" if step["prefill"] else "step", host, end) | _HOST | facts
    for stage in (*TIMED_STAGES, "stalled"):
        added = float(np.nan_to_num(step[f"{stage}_ms"]))
        # On CUDA the host only launches the device's work, and runs ahead.
        spent = (
            float(np.nan_to_num(step[f"{stage}_wall_ms"]))
            if on_cuda and stage != "stalled"
            else added
        )
        if spent > 0 and host < end:
            yield _span(stage, host, min(host + spent, end)) | _HOST
        if added > 0 and stage in DEVICE_STAGES:
            yield _span(stage, device, device + added) | _DEVICE
        host, device = host + spent, device + added


def _span(name: str, start_ms: float, end_ms: float) -> TraceEvent:
    start, end = _microseconds(start_ms), _microseconds(end_ms)
    return {"ph": "X", "name": name, "ts": start, "dur": end - start}


def _microseconds(milliseconds: float) -> int:
    """Whole, so that rounding cannot make neighbouring spans overlap."""
    return round(milliseconds * 1000)
