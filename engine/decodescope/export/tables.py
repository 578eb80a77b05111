"""A session's tables as CSV."""

import csv
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from decodescope.analysis.machine import Memory, marks
from decodescope.analysis.requests import request_reports
from decodescope.analysis.stages import STAGE_LABELS, stage_times
from decodescope.files import whole_file
from decodescope.records import STEP_TIMES, Table
from decodescope.session.memory import Session
from decodescope.text import visible

TableName = Literal["tokens", "steps", "requests"]
Columns: TypeAlias = dict[str, Iterable[Any]]


def export_csv(session: Session, table: TableName, path: Path, overwrite: bool = False) -> None:
    columns = CSV_TABLES[table](session)
    with (
        whole_file(path, overwrite) as scratch,
        scratch.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        text = visible(value, keep="\n\t")
        # A spreadsheet would run it as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return None if isinstance(value, float) and math.isnan(value) else value


def _tokens(session: Session) -> Columns:
    tokens = session.tokens
    steps = session.steps[tokens["step"]]
    pieces = [session.piece(token) for token in tokens["id"]]
    return {
        "index": range(len(tokens)),
        "request": tokens["request"],
        "step": tokens["step"],
        "prefill": steps["prefill"],
        "token_id": tokens["id"],
        "text": [piece.decode(errors="backslashreplace") for piece in pieces],
        "bytes_hex": [_hex(piece) for piece in pieces],
        "time_ms": tokens["time_ms"],
        **_probes(session),
        **_times(steps),
    }


def _probes(session: Session) -> Columns:
    probes = session.probes
    columns = {
        "probability": np.exp(probes["logprob"].astype(float)),
        "logprob": probes["logprob"],
        "final_probability": probes["final_probability"],
        "rank": probes["rank"],
        "entropy_bits": probes["entropy"],
        "allowed_count": probes["allowed_count"],
        "allowed_probability": np.exp(probes["allowed_logprob"].astype(float)),
        "kept_count": probes["kept_count"],
    }
    return {
        name: it if len(probes) else [None] * len(session.tokens) for name, it in columns.items()
    }


def _steps(session: Session) -> Columns:
    steps = session.steps
    marked = marks(steps)
    memory = {int(sample["step"]): sample for sample in session.tables["memory"]}
    return {
        "step": range(len(steps)),
        "prefill": steps["prefill"],
        "tokens": np.bincount(session.tokens["step"], minlength=len(steps)),
        "batch": steps["batch"],
        "cached_tokens": steps["cached_tokens"],
        "start_ms": steps["start_ms"],
        **_times(steps),
        **{name: steps[name] for name in STEP_TIMES},
        "marks": [" ".join(it for it in marked if marked[it][step]) for step in range(len(steps))],
        **{
            name: [memory[step][name] if step in memory else None for step in range(len(steps))]
            for name in Memory._fields
        },
    }


def _requests(session: Session) -> Columns:
    requests = request_reports(session)
    as_they_are = (
        "finish_reason",
        "compile_ms",
        "ttft_ms",
        "tpot_ms",
        "total_ms",
        "valid",
        "problem",
        "text",
    )
    return {
        "request": range(len(requests)),
        "seed": [request.seed for request in requests],
        "prompt_tokens": [len(request.prompt_ids) for request in requests],
        "output_tokens": [len(request.token_ids) for request in requests],
        "flags": [" ".join(request.flags) for request in requests],
        **{name: [getattr(request, name) for request in requests] for name in as_they_are},
    }


def _times(steps: Table) -> Columns:
    return {f"{stage}_ms": stage_times(steps, stage) for stage in ["total", *STAGE_LABELS]}


def _hex(piece: bytes) -> str:
    """With 0x, since a spreadsheet would read 0020 or 2e22 as a number."""
    return f"0x{piece.hex()}"


CSV_TABLES: dict[TableName, Callable[[Session], Columns]] = {
    "tokens": _tokens,
    "steps": _steps,
    "requests": _requests,
}
