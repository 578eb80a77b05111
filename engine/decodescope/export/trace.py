"""A session as a trace for Perfetto."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from decodescope.analysis.requests.engines import engines_of_steps
from decodescope.analysis.requests.latency import latencies
from decodescope.files import whole_file
from decodescope.formatting import format_token
from decodescope.session.records import Table
from decodescope.session.session import Session
from decodescope.session.stages import DEVICE_STAGES, TIMED_STAGES

# Spans on one track must nest, so work that overlaps goes on separate ones.
_HOST, _DEVICE, _TOKENS, _FIRST_REQUEST = 1, 2, 3, 10
# A further data-parallel engine has its tracks past those of the requests.
_ENGINE_TRACKS = 10_000_000
_BLOCK_ROWS = 20_000


def export_trace(session: Session, path: Path, overwrite: bool = False) -> None:
    with whole_file(path, overwrite) as scratch, scratch.open("w") as file:
        file.write('{"traceEvents": [\n' + _name("process_name", "decodescope", _HOST))
        for events in filter(None, _events(session)):
            file.write(",\n" + ",\n".join(events))
        file.write("\n]}")


def _events(session: Session) -> Iterator[list[str]]:
    """Many of one kind at a time, as JSON. A dictionary for each would take ten times as long."""
    tracks = {"host": _HOST, f"device ({session.info.model.device})": _DEVICE, "tokens": _TOKENS}
    has_engine_steps = session.info.observed.engine_steps
    if not has_engine_steps:
        tracks = {"tokens": _TOKENS}
    yield [_name("thread_name", name, track) for name, track in tracks.items()]
    if (compile_ms := session.info.compile_ms) is not None:
        yield _spans("grammar_compile", _HOST, np.zeros(1), np.array([compile_ms]))
    starts = session.tables["starts"][~np.isnan(session.tables["starts"]["compile_ms"])]
    prefills_ms = session.steps["start_ms"][starts["step"]]
    yield _spans("grammar_compile", _HOST, prefills_ms - starts["compile_ms"], prefills_ms)
    yield from _engine_steps(session) if has_engine_steps else _deliveries(session)
    for metric in ("waiting", "running", "kv_usage"):
        samples = session.tables["server_metrics"]
        samples = samples[~np.isnan(samples[metric])]
        yield _counter(metric, metric, np.maximum(0, samples["time_ms"]), samples[metric])
    yield from _tokens(session)
    yield from _requests(session)
    samples = session.tables["memory"]
    for name in ("used_bytes", "cache_bytes"):
        yield _counter(name, "bytes", session.steps["start_ms"][samples["step"]], samples[name])


def _engine_steps(session: Session) -> Iterator[list[str]]:
    for engine in np.unique(engines_of_steps(session)).tolist():
        yield from _steps_of(session, engine)


def _steps_of(session: Session, engine: int) -> Iterator[list[str]]:
    """A stage's length is recorded and its start is not, so they are laid end to end."""
    on_cuda = str(session.info.model.device).startswith("cuda")
    own = np.flatnonzero(engines_of_steps(session) == engine)
    host_track, device_track = (track + _ENGINE_TRACKS * engine for track in (_HOST, _DEVICE))
    if engine:
        yield [
            _name("thread_name", f"engine {engine}: {name}", track)
            for name, track in (("host", host_track), ("device", device_track))
        ]
    for first in range(0, len(own), _BLOCK_ROWS):
        steps = session.steps[indices := own[first : first + _BLOCK_ROWS]]
        host = device = steps["start_ms"]
        end = host + steps["total_ms"]
        rows = _rows(indices, steps["prefill"], *_extents(host, end), steps["batch"])
        yield [
            f'{{"ph":"X","name":"{"prefill" if is_prefill else "step"}","ts":{start},'
            f'"dur":{length},"pid":1,"tid":{host_track},"args":{{"step":{index},"batch":{batch}}}}}'
            for index, is_prefill, start, length, batch in rows
        ]
        for stage in (*TIMED_STAGES, "stalled"):
            spent = added = np.nan_to_num(steps[f"{stage}_ms"])
            if on_cuda and stage != "stalled":
                # The host only launches the device's work, and runs ahead.
                spent = np.nan_to_num(steps[f"{stage}_wall_ms"])
            shown = (spent > 0) & (host < end)
            yield _spans(stage, host_track, host[shown], np.minimum(host + spent, end)[shown])
            if stage in DEVICE_STAGES:
                yield _spans(stage, device_track, device[added > 0], (device + added)[added > 0])
            host, device = host + spent, device + added


def _deliveries(session: Session) -> Iterator[list[str]]:
    """Each request has a track, since their steps overlap."""
    owners = np.zeros(len(session.steps), int)
    owners[session.tokens["step"]] = session.tokens["request"]
    yield [
        _name("thread_name", f"request {session.label(request)}", _FIRST_REQUEST + request)
        for request in np.unique(owners).tolist()
    ]
    for first in range(0, len(session.steps), _BLOCK_ROWS):
        steps, requests = (rows[first : first + _BLOCK_ROWS] for rows in (session.steps, owners))
        extents = _extents(steps["start_ms"], steps["start_ms"] + steps["total_ms"])
        yield [
            f'{{"ph":"X","name":"{"first token" if is_first else "step"}","ts":{start},'
            f'"dur":{length},"pid":1,"tid":{_FIRST_REQUEST + request}}}'
            for is_first, start, length, request in _rows(steps["prefill"], *extents, requests)
        ]


def _tokens(session: Session) -> Iterator[list[str]]:
    ids = np.unique(session.tokens["id"]).tolist()
    names = {token: json.dumps(format_token(session.piece(token))) for token in ids}
    for first in range(0, len(session.tokens), _BLOCK_ROWS):
        tokens = session.tokens[first : first + _BLOCK_ROWS]
        rows = _rows(tokens["id"], _microseconds(tokens["time_ms"]), tokens["request"])
        yield [
            f'{{"ph":"i","name":{names[token]},"ts":{moment},"pid":1,"tid":{_TOKENS},'
            f'"args":{{"request":{request}}}}}'
            for token, moment, request in rows
        ]


def _requests(session: Session) -> Iterator[list[str]]:
    times = latencies(session)
    ended = np.flatnonzero(~np.isnan(times.total_ms))
    for phase, moments in (("b", times.arrival_ms), ("e", times.arrival_ms + times.total_ms)):
        yield [
            f'{{"ph":"{phase}","name":"request","cat":"request","id":{request},"ts":{moment},'
            f'"pid":1,"tid":{_TOKENS},"args":{{"request":{request}}}}}'
            for request, moment in _rows(ended, _microseconds(moments[ended]))
        ]


def _name(kind: str, name: str, track: int) -> str:
    return json.dumps({"ph": "M", "name": kind, "args": {"name": name}, "pid": 1, "tid": track})


def _spans(name: str, track: int, starts_ms: Table, ends_ms: Table) -> list[str]:
    opening = f'{{"ph":"X","name":"{name}","pid":1,"tid":{track},"ts":'
    rows = _rows(*_extents(starts_ms, ends_ms))
    return [f'{opening}{start},"dur":{length}}}' for start, length in rows]


def _counter(name: str, unit: str, moments_ms: Table, values: Table) -> list[str]:
    return [
        json.dumps({"ph": "C", "name": name, "ts": moment, "pid": 1, "args": {unit: value}})
        for moment, value in _rows(_microseconds(moments_ms), values)
    ]


def _rows(*columns: Table) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)


def _extents(starts_ms: Table, ends_ms: Table) -> tuple[Table, Table]:
    """Each span's start and its length."""
    starts = _microseconds(starts_ms)
    return starts, _microseconds(ends_ms) - starts


def _microseconds(milliseconds: Table) -> Table:
    """Whole, so that rounding cannot make neighbouring spans overlap."""
    return np.asarray(np.rint(milliseconds * 1000), np.int64)
