"""Tables as CSV files that are safe to open in a spreadsheet."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from decodescope.export.columns import SESSION_TABLES, Columns, TableName
from decodescope.files import whole_file
from decodescope.formatting import visible
from decodescope.results.kinds import Saved
from decodescope.session.session import Session
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.grammar_bench.result import GrammarBenchResult
from decodescope.studies.sampler_check.result import SamplerCheckResult


def export_csv(saved: Saved, table: TableName, path: Path, overwrite: bool = False) -> None:
    """Only a session has several tables."""
    if isinstance(saved, Session):
        columns = SESSION_TABLES[table](saved)
    elif isinstance(saved, SamplerCheckResult):
        columns = _of_records(
            [row.model_dump() | {"failures": " ".join(row.failures)} for row in saved.rows]
        )
    else:
        columns = (
            _of_engines(saved) if isinstance(saved, GrammarBenchResult) else _of_contrast(saved)
        )
    write_csv(columns, zip(*columns.values(), strict=True), path, overwrite)


def write_csv(
    header: Iterable[str], rows: Iterable[Iterable[Any]], path: Path, overwrite: bool
) -> None:
    with (
        whole_file(path, overwrite) as scratch,
        scratch.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        text = visible(value, keep="\n\t")
        # A spreadsheet would run it as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return None if isinstance(value, float | np.floating) and math.isnan(value) else value


def _of_records(records: list[dict[str, Any]]) -> Columns:
    """Without the fields that hold more than one value."""
    nested = {
        name
        for it in records
        for name, value in it.items()
        if isinstance(value, list | tuple | dict)
    }
    return {
        name: [it[name] for it in records] for name in (records or [{}])[0] if name not in nested
    }


def _of_engines(comparison: GrammarBenchResult) -> Columns:
    return _of_records(
        [
            {"engine": name, "texts_accepted": sum(map(bool, result.accepted))}
            | result.model_dump(exclude={"blame", "scaling"})
            for name, result in comparison.engines.items()
        ]
    )


def _of_contrast(contrast: ExperimentResult) -> Columns:
    return _of_records(
        [
            {"base": contrast.base.name, "variant": variant.name, "stage": stage}
            | found.model_dump(exclude={"interval"})
            | dict(zip(("low", "high"), found.interval or (None, None), strict=True))
            | {"repeats": contrast.repeats, "forced": contrast.forced}
            for variant in contrast.variants
            for stage, found in variant.stages.items()
        ]
    )
