"""A session's tables as named columns."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from decodescope.analysis.requests.latency import Latencies
from decodescope.analysis.requests.outputs import request_reports
from decodescope.analysis.requests.responses import Responses
from decodescope.analysis.speculation.acceptance import by_request, known_rounds
from decodescope.analysis.timing.machine import Memory, marks
from decodescope.analysis.timing.stages import server_times, stage_times
from decodescope.analysis.tokens.distortion import PlaceStats, by_place, distortion
from decodescope.analysis.tokens.places import token_places
from decodescope.session.records import STEP_TIMES, TABLES, GrammarCheck, Origin, Table
from decodescope.session.session import Session
from decodescope.session.stages import STAGE_LABELS

Columns: TypeAlias = dict[str, Iterable[Any]]


def as_arrays(columns: Columns) -> dict[str, Table]:
    return {name: _array(values) for name, values in columns.items()}


def _array(values: Iterable[Any]) -> Table:
    if isinstance(values, np.ndarray):
        return values.astype(object) if values.dtype.kind == "U" else values.copy()
    values = list(values)
    if any(isinstance(value, str | bool) for value in values):
        return np.array(values, object)
    return np.array([np.nan if value is None else value for value in values])


def _tokens(session: Session) -> Columns:
    tokens = session.tokens
    steps = session.steps[tokens["step"]]
    pieces = [session.piece(token) for token in tokens["id"]]
    return {
        "index": range(len(tokens)),
        "request": tokens["request"],
        "step": tokens["step"],
        "prefill": steps["prefill"],
        "token_id": tokens["id"] if session.info.observed.token_ids else [None] * len(tokens),
        "text": map(_text, pieces),
        "bytes_hex": [_hex(piece) for piece in pieces],
        "time_ms": tokens["time_ms"],
        "origin": [Origin(origin).name.lower() for origin in tokens["origin"]],
        **_probes(session),
        **_grammar(session),
        **_times(steps),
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
    return {
        name: values if len(probes) else [None] * len(session.tokens)
        for name, values in columns.items()
    }


def _grammar(session: Session) -> Columns:
    effect, tokens = distortion(session), session.tokens
    columns: Columns = {
        "place": token_places(session),
        "mask_ms": tokens["mask_ms"],
        "check": [GrammarCheck(check).name.lower() if check else None for check in tokens["check"]],
        "grammar_bits": effect.bits,
        "grammar_least_bits": effect.least_bits,
        "wanted_id": _known(effect.wanted)
        if session.info.observed.token_ids
        else [None] * len(tokens),
        "wanted_text": [
            _text(session.piece(token)) if token >= 0 else None for token in effect.wanted
        ],
        "odd_by": effect.odd_by.tolist(),
    }
    return (
        columns if session.info.spec.grammar else {name: [None] * len(tokens) for name in columns}
    )


def _places(session: Session) -> Columns:
    places = by_place(session) if session.info.spec.grammar else []
    return {name: [getattr(place, name) for place in places] for name in PlaceStats._fields}


def _known(counts: Table) -> list[int | None]:
    return [None if count < 0 else count for count in counts.tolist()]


def _text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _steps(session: Session) -> Columns:
    steps = session.steps
    marked = marks(steps)
    memory = {int(sample["step"]): sample for sample in session.tables["memory"]}
    return {
        "step": range(len(steps)),
        "prefill": steps["prefill"],
        "tokens": np.bincount(session.tokens["step"], minlength=len(steps)),
        "batch": steps["batch"],
        "cached_tokens": _known(steps["cached_tokens"]),
        "start_ms": steps["start_ms"],
        "server_ms": server_times(session),
        **_times(steps),
        **{name: steps[name] for name in STEP_TIMES},
        "marks": [
            " ".join(cause for cause in marked if marked[cause][step]) for step in range(len(steps))
        ],
        **{
            name: [memory[step][name] if step in memory else None for step in range(len(steps))]
            for name in Memory._fields
        },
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
        "request": range(len(requests)),
        "seed": [request.seed for request in requests],
        "prompt_tokens": [request.prompt_tokens for request in requests],
        "output_tokens": [request.output_tokens for request in requests],
        "flags": [" ".join(request.flags) for request in requests],
        **{name: [getattr(request, name) for request in requests] for name in as_they_are},
        **by_request(session),
        "prompt": map(session.prompt_text, range(len(requests))),
    }


def _rounds(session: Session) -> Columns:
    rounds = known_rounds(session)
    drafts = np.split(session.tables["drafts"]["id"], rounds["drafted"].cumsum())[:-1]
    return {
        **{name: rounds[name] for name in TABLES["rounds"]},
        "draft_ids": [str(ids.tolist()) if session.info.draft else None for ids in drafts],
        "draft_text": [_text(b"".join(map(session.piece, ids))) for ids in drafts],
        **_times(session.steps[rounds["step"]]),
    }


def _times(steps: Table) -> Columns:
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
