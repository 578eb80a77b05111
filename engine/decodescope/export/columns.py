"""A session's tables as named columns."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from decodescope.analysis.requests.latency import Latencies
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.requests.responses import Responses
from decodescope.analysis.speculation.acceptance import by_request, known_rounds
from decodescope.analysis.timing.machine import Memory, marks
from decodescope.analysis.timing.stages import Steps, server_times, stage_times
from decodescope.analysis.tokens.distortion import PlaceStats, by_place, distortion
from decodescope.analysis.tokens.places import token_places
from decodescope.session.records import STEP_TIMES, TABLES, GrammarCheck, Origin, Table
from decodescope.session.session import Session
from decodescope.session.stages import STAGE_LABELS, TIMED_STAGES

# A number that is absent is NaN, None or masked.
Columns: TypeAlias = dict[str, Sequence[Any] | Table]


def as_arrays(columns: Columns) -> dict[str, Table]:
    return {name: _array(values) for name, values in columns.items()}


def _array(values: Sequence[Any] | Table) -> Table:
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(values.mask, np.nan, values.data) if values.mask.any() else values.data
    if isinstance(values, np.ndarray):
        return values.astype(object) if values.dtype.kind == "U" else values.copy()
    if any(isinstance(value, str | bool) for value in values):
        return np.array(values, object)
    return np.array([np.nan if value is None else value for value in values])


def _tokens(session: Session) -> Columns:
    tokens, steps = session.tokens, _step_columns(session)
    own_steps, has_ids = np.ascontiguousarray(tokens["step"]), session.info.observed.token_ids
    return {
        "index": np.arange(len(tokens)),
        "request": tokens["request"],
        "step": own_steps,
        "prefill": steps["prefill"][own_steps],
        "token_id": tokens["id"] if has_ids else _absent(len(tokens)),
        "text": _labels(tokens["id"], lambda token: _text(session.piece(token))),
        "bytes_hex": _labels(tokens["id"], lambda token: _hex(session.piece(token))),
        "time_ms": tokens["time_ms"],
        "origin": _labels(tokens["origin"], lambda origin: Origin(origin).name.lower()),
        **_probes(session),
        **_grammar(session),
        **{name: times[own_steps] for name, times in _times(steps).items()},
    }


def _probes(session: Session) -> Columns:
    probes = session.probes
    columns = {
        "probability": np.exp(probes["logprob"].astype(float)),
        "logprob": probes["logprob"],
        "final_probability": probes["final_probability"].astype(float),
        "rank": probes["rank"]
        if session.info.observed.whole_distributions
        else _known(probes["rank"]),
        "entropy_bits": probes["entropy"],
        "allowed_count": _known(probes["allowed_count"]),
        "allowed_probability": np.exp(probes["allowed_logprob"].astype(float)),
        "kept_count": _known(probes["kept_count"]),
        "shift": probes["shift"].astype(float),
    }
    return dict(columns) if len(probes) else dict.fromkeys(columns, _absent(len(session.tokens)))


def _grammar(session: Session) -> Columns:
    effect, tokens, grammar = distortion(session), session.tokens, session.info.spec.grammar
    has_ids = session.info.observed.token_ids
    columns: Columns = {
        "place": token_places(session) if grammar else [],
        "mask_ms": tokens["mask_ms"],
        "check": _labels(
            tokens["check"], lambda check: GrammarCheck(check).name.lower() if check else None
        ),
        "grammar_bits": effect.bits,
        "grammar_least_bits": effect.least_bits,
        "wanted_id": _known(effect.wanted) if has_ids else _absent(len(tokens)),
        "wanted_text": _labels(
            effect.wanted, lambda token: _text(session.piece(token)) if token >= 0 else None
        ),
        "odd_by": effect.odd_by.tolist(),
    }
    return columns if grammar else dict.fromkeys(columns, _absent(len(tokens)))


def _places(session: Session) -> Columns:
    places = by_place(session) if session.info.spec.grammar else []
    return {name: [getattr(place, name) for place in places] for name in PlaceStats._fields}


def _absent(count: int) -> Table:
    return np.full(count, np.nan)


def _known(counts: Table) -> Table:
    """A negative one was not recorded."""
    return np.ma.masked_array(counts.astype(int), counts < 0)


def _labels(numbers: Table, label_of: Callable[[int], str | None]) -> list[str | None]:
    listed = numbers.tolist()
    labels = {number: label_of(number) for number in set(listed)}
    return list(map(labels.__getitem__, listed))


def _text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _step_columns(session: Session) -> Steps:
    steps = Steps(session.steps, np.ones(len(session.steps), bool))
    steps.gather(["prefill", *(f"{stage}_ms" for stage in ("total", "stalled", *TIMED_STAGES))])
    return steps


def _steps(session: Session) -> Columns:
    steps, samples = session.steps, session.tables["memory"]
    marked = marks(steps)
    mark_bits = sum(touched.astype(int) << bit for bit, touched in enumerate(marked.values()))
    memory = {name: np.full(len(steps), -1) for name in Memory._fields}
    for name, values in memory.items():
        values[samples["step"]] = samples[name]
    return {
        "step": np.arange(len(steps)),
        "prefill": steps["prefill"],
        "tokens": np.bincount(session.tokens["step"], minlength=len(steps)),
        "batch": steps["batch"],
        "cached_tokens": _known(steps["cached_tokens"]),
        "start_ms": steps["start_ms"],
        "server_ms": server_times(session),
        **_times(_step_columns(session)),
        **{name: steps[name] for name in STEP_TIMES},
        "marks": _labels(
            np.asarray(mark_bits),
            lambda bits: " ".join(cause for bit, cause in enumerate(marked) if bits >> bit & 1),
        ),
        **{name: _known(values) for name, values in memory.items()},
        **_schedules(session),
    }


def _schedules(session: Session) -> Columns:
    """What only a recording inside a server has."""
    if not len(rows := session.tables["schedules"]):
        return {}
    prefills, count = session.tables["prefills"], len(session.steps)
    return {
        **{name: rows[name] for name in ("engine", "waiting", "kv_usage")},
        "prefill_tokens": np.bincount(prefills["step"], prefills["tokens"], count).astype(int),
        "resumed": np.bincount(session.tables["preemptions"]["step"], minlength=count),
    }


def _requests(session: Session) -> Columns:
    requests = request_reports(session)
    as_they_are = (
        "name",
        "reference_length",
        "finish_reason",
        *Latencies._fields,
        "longest_gap_ms",
        "valid",
        "problem",
        "text",
        "reasoning",
        *Responses._fields,
    )
    return {
        "request": np.arange(len(requests)),
        "seed": [request.seed for request in requests],
        "prompt_tokens": [request.prompt_tokens for request in requests],
        "output_tokens": [request.output_tokens for request in requests],
        "flags": [" ".join(request.flags) for request in requests],
        **{name: [getattr(request, name) for request in requests] for name in as_they_are},
        **by_request(session),
        "server_finish_reason": [request.server_finish_reason for request in requests],
        "prompt": list(map(session.prompt_text, range(len(requests)))),
        "protocol": [request.protocol for request in requests],
        "parent": [request.parent for request in requests],
        "since_parent_ms": [request.since_parent_ms for request in requests],
        "tool_calls": [" ".join(request.tool_calls) for request in requests],
    }


def _rounds(session: Session) -> Columns:
    rounds = known_rounds(session)
    ids = session.tables["drafts"]["id"].tolist()
    drafts = [ids[start:end] for start, end in pairwise([0, *rounds["drafted"].cumsum().tolist()])]
    return {
        **{name: rounds[name] for name in TABLES["rounds"]},
        "draft_ids": [str(own) if session.info.draft else None for own in drafts],
        "draft_text": [_text(b"".join(map(session.piece, own))) for own in drafts],
        **_times(session.steps[rounds["step"]]),
    }


def _times(steps: Table | Steps) -> dict[str, Table]:
    return {f"{stage}_ms": stage_times(steps, stage) for stage in ["total", *STAGE_LABELS]}


def _hex(piece: bytes) -> str:
    """With 0x, since a spreadsheet would read 0020 or 2e22 as a number."""
    return f"0x{piece.hex()}"


SESSION_TABLES: dict[str, Callable[[Session], Columns]] = {
    "tokens": _tokens,
    "steps": _steps,
    "requests": _requests,
    "places": _places,
    "rounds": _rounds,
}


def columns_of_records(records: list[dict[str, Any]]) -> Columns:
    """Without the fields that hold more than one value."""
    nested = {
        name
        for record in records
        for name, value in record.items()
        if isinstance(value, list | tuple | dict)
    }
    return {
        name: [record[name] for record in records]
        for name in (records or [{}])[0]
        if name not in nested
    }
