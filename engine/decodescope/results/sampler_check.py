"""A check of a sampler, as a kind of result."""

from collections.abc import Callable, Iterator, Mapping

from decodescope.export.columns import Columns, columns_of_records
from decodescope.presentation.blocks import Block, FactList, Grid, Passage
from decodescope.results.kind import Headline, JsonKind
from decodescope.studies.sampler_check.contract import SamplerCheckResult
from decodescope.studies.sampler_check.wording import (
    CHECK_COLUMNS,
    ROW_COLUMNS,
    WORKLOAD_COLUMNS,
    describe_verification,
    format_check,
    format_row,
    format_workload,
    sampler_name,
)

_SHOWN_ROWS = 20


class SamplerCheckKind(JsonKind[SamplerCheckResult]):
    name = "sampler_check"
    format_name = "decodescope verification"
    result_type = SamplerCheckResult

    def headline(self, result: SamplerCheckResult) -> Headline:
        return Headline(
            result.started,
            f"Verification of {sampler_name(result)}: {result.verdict}",
            [result.source],
        )

    def blocks(self, result: SamplerCheckResult) -> Iterator[Block]:
        yield FactList(describe_verification(result))
        if result.solution:
            yield Grid(WORKLOAD_COLUMNS, list(map(format_workload, result.solution.workloads)))
        if result.checks:
            yield Grid(list(CHECK_COLUMNS), list(map(format_check, result.checks)))
        if rows := sorted(result.rows, key=lambda row: not row.failures):
            yield Grid(list(ROW_COLUMNS), list(map(format_row, rows[:_SHOWN_ROWS])))
        if len(rows) > _SHOWN_ROWS:
            yield Passage([f"{len(rows) - _SHOWN_ROWS:,} more rows are in --json."])

    def tables(self) -> Mapping[str, Callable[[SamplerCheckResult], Columns]]:
        return {"rows": _rows}


def _rows(result: SamplerCheckResult) -> Columns:
    return columns_of_records(
        [row.model_dump() | {"failures": " ".join(row.failures)} for row in result.rows]
    )
