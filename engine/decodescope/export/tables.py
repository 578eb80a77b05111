"""A session's tables as CSV."""

import csv
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from decodescope.analysis.requests import request_reports
from decodescope.analysis.stages import STAGE_LABELS, stage_times
from decodescope.files import whole_file
from decodescope.records import Table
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
        "probability": np.exp(tokens["logprob"].astype(float)),
        "logprob": tokens["logprob"],
        "final_probability": tokens["final_probability"],
        "rank": tokens["rank"],
        "entropy_bits": tokens["entropy"],
        "allowed_count": tokens["allowed_count"],
        "allowed_probability": np.exp(tokens["allowed_logprob"].astype(float)),
        "kept_count": tokens["kept_count"],
        **_times(steps),
    }


def _steps(session: Session) -> Columns:
    steps = session.steps
    return {
        "step": range(len(steps)),
        "prefill": steps["prefill"],
        "tokens": np.bincount(session.tokens["step"], minlength=len(steps)),
        "start_ms": steps["start_ms"],
        **_times(steps),
    }


def _requests(session: Session) -> Columns:
    requests = request_reports(session)
    as_they_are = ("finish_reason", "compile_ms", "ttft_ms", "tpot_ms", "total_ms", "valid", "text")
    return {
        "request": range(len(requests)),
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
