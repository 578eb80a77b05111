"""From every row's counts to one verdict."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from decodescope.formatting import format_number
from decodescope.studies.sampler_check.cases import Case
from decodescope.studies.sampler_check.causes import Counted, likely_cause
from decodescope.studies.sampler_check.judge import Judge
from decodescope.studies.sampler_check.result import RowResult
from decodescope.studies.sampler_check.spec import SamplerCheckSpec

# A run that could have missed an error of this size proves too little.
CONCLUSIVE_TVD = 0.05
_DETAILED_ROWS = 64
_DIAGNOSED_ROWS = 16


class Tally(NamedTuple):
    case: Case
    counts: NDArray[Any]
    # The counts of the first rows, at a few earlier moments.
    earlier: list[NDArray[Any]]


def conclude(
    spec: SamplerCheckSpec,
    tallies: list[Tally],
    why_short: str,
    conclusive_tvd: float = CONCLUSIVE_TVD,
) -> dict[str, Any]:
    """The fields of a Verification that follow from the counts."""
    cells = [(tally, row) for tally in tallies for row in range(len(tally.counts))]

    def counted(index: int) -> Counted:
        tally, row = cells[index]
        return Counted(tally.case.logits[row], tally.case.params[row], tally.counts[row])

    def judge(index: int) -> Judge:
        return Judge(*counted(index)[:2], spec.rule, len(cells))

    rows = [
        judge(index).row(tally.case.names[row], tally.counts[row], spec.max_tvd)
        for index, (tally, row) in enumerate(cells)
    ]
    by_gravity = sorted(
        range(len(rows)),
        key=lambda index: (not rows[index].failures, -rows[index].tvd / rows[index].tvd_limit),
    )
    for index in by_gravity[:_DETAILED_ROWS]:
        (tally, row), own = cells[index], judge(index)
        moments = [counts[row] for counts in [*tally.earlier, tally.counts] if row < len(counts)]
        plots = {
            "histogram": own.histogram(tally.counts[row]),
            "progress": list(map(own.tvd, moments)),
        }
        rows[index] = rows[index].model_copy(update=plots)

    failed, detectable = (
        sum(bool(row.failures) for row in rows),
        max(row.detectable_tvd for row in rows),
    )
    cause, advice = None, ""
    if not failed and detectable > conclusive_tvd:
        advice = f" A pass needs {conclusive_tvd}: give it more draws or more time."
    if any(set(row.failures) - {"max_tvd"} for row in rows):
        cause = likely_cause(
            [counted(index) for index in by_gravity[:_DIAGNOSED_ROWS]], spec.rule, len(rows)
        )
    return {
        "verdict": "fail" if failed else "pass" if detectable <= conclusive_tvd else "inconclusive",
        "message": _explain(rows, failed, detectable, spec, why_short) + advice,
        "cause": cause,
        "max_tvd": max(row.tvd for row in rows),
        "worst_row": by_gravity[0],
        "detectable_tvd": detectable,
        "rows": rows,
    }


def _explain(
    rows: list[RowResult], failed: int, detectable: float, spec: SamplerCheckSpec, why_short: str
) -> str:
    draws = min(row.draws for row in rows)
    made = f"{draws:,} draws a row"
    if draws < spec.draws:
        made = f"only {draws:,} of {spec.draws:,} draws a row, as {why_short}"
    if failed:
        return f"{failed:,} of {len(rows):,} rows failed, at {made}."
    return (
        f"No row failed, at {made}. An error of TVD {format_number(detectable)} would have been "
        "caught."
    )
