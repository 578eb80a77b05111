"""From every row's counts to one verdict."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from numpy.typing import NDArray

from decodescope.formatting import format_number
from decodescope.sampling.samplers import SamplingParams
from decodescope.studies.sampler_check.cases import Case, after_further_stages, settings_of
from decodescope.studies.sampler_check.checks import (
    checks_of_rows,
    describe_failed,
    merged,
    only_where_it_fails,
)
from decodescope.studies.sampler_check.contract import CheckResult, RowResult, SamplerCheckSpec
from decodescope.studies.sampler_check.judging.causes import Diagnosis, Redraw, diagnose
from decodescope.studies.sampler_check.judging.faults import DrawnRow
from decodescope.studies.sampler_check.judging.judge import Judge

# A run that could have missed an error of this size proves too little.
CONCLUSIVE_TVD = 0.05
_DETAILED_ROWS = 64
# Even for a row with one valid token, to see a rare stray.
_MIN_DRAWS = 1000
# A cause is sought in the gravest rows: at least so many, and more while they are narrow.
_DIAGNOSED_ROWS, _MAX_DIAGNOSED_ROWS, _DIAGNOSED_VALUES = 16, 128, 200_000


class Tally(NamedTuple):
    case: Case
    counts: NDArray[Any]
    # The counts of the first rows, at a few earlier moments.
    earlier: list[NDArray[Any]]


def conclusive_draws(spec: SamplerCheckSpec, cases: list[Case]) -> list[int]:
    """For each case, the draws a row after which it can pass."""
    row_count = sum(len(case.logits) for case in cases) * spec.workloads

    def draws_needed(logits: NDArray[Any], params: SamplingParams) -> int:
        return Judge(logits, params, spec.rule, row_count).draws_to_detect(CONCLUSIVE_TVD)

    return [
        case.spot_draws or max(_MIN_DRAWS, *map(draws_needed, case.logits, case.params))
        for case in (after_further_stages(case, spec) for case in cases)
    ]


def conclude(
    spec: SamplerCheckSpec,
    tallies: list[Tally],
    why_short: str,
    conclusive_tvd: float = CONCLUSIVE_TVD,
    *,
    checks: Sequence[CheckResult] = (),
    redraw: Redraw | None = None,
    dependence: Callable[[], list[CheckResult]] | None = None,
) -> dict[str, Any]:
    """The fields of a SamplerCheckResult that follow from the counts and the other `checks`.

    `redraw` and `dependence` draw again, to find the cause of a failure.
    """
    cells = [(tally, row) for tally in tallies for row in range(len(tally.counts))]
    row_count = len(cells) * spec.workloads
    counted = [
        DrawnRow(case.logits[row], case.params[row], counts[row], case.params, spec.rule, row_count)
        for (case, counts, _), row in cells
    ]
    # Spot draws are too few for a fixed limit: noise alone would pass it.
    rows = [
        drawn.judge()
        .row(tally.case.names[row], drawn.counts, None if tally.case.spot_draws else spec.max_tvd)
        .model_copy(update=_labels(tally.case, row))
        for drawn, (tally, row) in zip(counted, cells, strict=True)
    ]
    all_checks = merged([*checks_of_rows(rows), *checks])
    is_full = [not tally.case.spot_draws for tally, _ in cells]
    listed = [index for index, row in enumerate(rows) if is_full[index] or row.failures]
    by_gravity = sorted(
        listed,
        key=lambda index: (not rows[index].failures, -rows[index].tvd / rows[index].tvd_limit),
    )
    for index in by_gravity[:_DETAILED_ROWS]:
        rows[index] = rows[index].model_copy(update=_plots(counted[index].judge(), *cells[index]))
    failures = [check for check in all_checks if check.verdict == "fail"]
    if cells[by_gravity[0]][0].case.chains:
        # A row is drawn again without its further stages, which may be what is wrong.
        redraw = None
    diagnosis = _diagnose(
        [(counted[index], rows[index]) for index in by_gravity], failures, redraw, dependence
    )
    full_rows, shown = list(compress(rows, is_full)), [rows[index] for index in listed]
    detectable = max(row.detectable_tvd for row in full_rows)
    made = _describe_draws(full_rows, spec, why_short, detectable <= conclusive_tvd)
    failed = sum(bool(row.failures) for row in shown)
    if failed:
        message = f"{failed:,} of {len(shown):,} rows failed, with {made}."
    elif failures:
        message = f"No row failed, with {made}."
    else:
        message = f"No row failed, with {made}. {_describe_power(detectable, conclusive_tvd)}"
    unless_failed = "pass" if detectable <= conclusive_tvd else "inconclusive"
    others = [describe_failed(check) for check in failures if check in checks]
    return {
        "verdict": "fail" if failed or failures else unless_failed,
        "message": " ".join([*others, message]),
        "cause": diagnosis.cause,
        "possible_causes": diagnosis.candidates,
        "max_tvd": max(row.tvd for row in shown),
        "worst_row": listed.index(by_gravity[0]),
        "detectable_tvd": detectable,
        "rows": shown,
        "checks": all_checks,
    }


def _labels(case: Case, row: int) -> dict[str, Any]:
    return {"check": case.check or None} | (settings_of(case.chains[row]) if case.chains else {})


def _plots(judge: Judge, tally: Tally, row: int) -> dict[str, Any]:
    moments = [counts[row] for counts in [*tally.earlier, tally.counts] if row < len(counts)]
    return {
        "histogram": judge.histogram(tally.counts[row]),
        "progress": list(map(judge.tvd, moments)),
    }


def _describe_power(detectable: float, conclusive_tvd: float) -> str:
    caught = (
        f"An error of {format_number(detectable)} in total variation distance (TVD) would have "
        "been caught."
    )
    if detectable <= conclusive_tvd:
        return caught
    return (
        f"{caught} A pass must be able to catch {conclusive_tvd}, so allow more samples or more "
        "time."
    )


def _diagnose(
    by_gravity: list[tuple[DrawnRow, RowResult]],
    failures: list[CheckResult],
    redraw: Redraw | None,
    dependence: Callable[[], list[CheckResult]] | None,
) -> Diagnosis:
    failed: list[DrawnRow] = []
    passed: list[DrawnRow] = []
    values = 0
    for index, (counted, row) in enumerate(by_gravity[:_MAX_DIAGNOSED_ROWS]):
        values += len(counted.logits)
        if index < _DIAGNOSED_ROWS or values <= _DIAGNOSED_VALUES:
            (failed if set(row.failures) - {"max_tvd"} else passed).append(counted)
    if failed and dependence:
        failures = [check for check in dependence() if check.verdict == "fail"]
    # Counts of dependent draws stray more than the judge allows, and can look like any fault.
    are_independent = not any(check.name.endswith("_independent") for check in failures)
    of_rows = diagnose(failed, passed, redraw) if failed and are_independent else Diagnosis()
    if are_independent and of_rows == Diagnosis():
        of_rows = Diagnosis(only_where_it_fails([row for _, row in by_gravity]))
    causes = dict.fromkeys(filter(None, [*(check.cause for check in failures), of_rows.cause]))
    return Diagnosis("; ".join(causes)) if causes else of_rows


def _describe_draws(
    rows: list[RowResult], spec: SamplerCheckSpec, why_short: str, are_enough: bool
) -> str:
    fewest, most = min(row.draws for row in rows), max(row.draws for row in rows)
    if fewest == spec.max_draws:
        return f"{fewest:,} samples per row"
    if spec.draws is None and rows[0].check and are_enough:
        return f"{fewest:,} to {most:,} samples per row"
    return f"only {fewest:,} of {spec.max_draws:,} samples per row, as {why_short}"
