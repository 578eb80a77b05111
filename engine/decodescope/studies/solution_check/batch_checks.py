"""Has an engine process try a solution on each batch, and joins their verdicts into one."""

from collections.abc import Callable
from datetime import UTC, datetime
from threading import Event
from typing import Any, NamedTuple

from decodescope.backends.local.engine import Engine
from decodescope.backends.local.location import Location
from decodescope.errors import DecodescopeError
from decodescope.session.info import Progress
from decodescope.studies.sampler_check.cases import pack_cases
from decodescope.studies.sampler_check.client import Watchdog
from decodescope.studies.sampler_check.contract import (
    SamplerCheckResult,
    SamplerCheckSpec,
    SolutionResult,
    WorkloadResult,
)
from decodescope.studies.solution_check.solution import Solution
from decodescope.studies.solution_check.trace import Execution, trace_record
from decodescope.studies.solution_check.workloads import SolutionBatch

_GRAVEST_FIRST = ("fail", "inconclusive", "pass")
# Past so many rows, only the worst workload keeps its plots.
_PLOTTED_ROWS = 256


class _Checked(NamedTuple):
    batch: SolutionBatch
    shape: tuple[int, ...]
    result: SamplerCheckResult
    execution: Execution


def run_solution_check(
    location: Location,
    spec: SamplerCheckSpec,
    solution: Solution,
    batches: list[SolutionBatch],
    source: str,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> SamplerCheckResult | None:
    """Runs the solution's code. None if it was stopped before any batch was judged."""
    stop, checked = stop or Event(), list[_Checked]()
    share = spec.model_copy(
        update={"workloads": len(batches), "seconds": spec.seconds / len(batches)}
    )

    def report(update: Progress) -> None:
        text = f"Workload {len(checked) + 1:,} of {len(batches):,}: {update.text}"
        done = (len(checked) + (update.fraction or 0)) / len(batches)
        on_update(Progress(text=text, fraction=done))

    # A process of its own, since Triton's interpreter must be chosen before Triton is imported.
    with Engine(*location) as engine:
        for batch in batches:
            if stop.is_set() or not (one := _check(engine, share, solution, batch, stop, report)):
                break
            checked.append(one)
    if not checked:
        return None
    whole = {"spec": spec, "source": source, "solution": _summarise(solution, checked)}
    return _join(checked, len(batches)).model_copy(update=whole)


def _check(
    engine: Engine,
    spec: SamplerCheckSpec,
    solution: Solution,
    batch: SolutionBatch,
    stop: Event,
    on_update: Callable[[Progress], None],
) -> _Checked | None:
    case, watch = batch.load(), Watchdog(spec.call_seconds)
    asked = {"spec": spec, "source": "", "rule": str(spec.rule), "started": datetime.now(UTC)}
    shapes, rows = pack_cases([case])
    body = {
        "spec": spec.model_dump(),
        "cases": shapes,
        "solution": solution.model_dump(),
        "scalars": batch.scalars,
    }
    try:
        answer = engine.ask(
            "solution_check", body, rows, stop=stop, on_update=on_update, watch=watch
        )
    except DecodescopeError as error:
        if not watch.is_drawing:
            raise
        answer = {
            "verdict": "fail",
            "message": f"The solution gave no result. {error}",
            "failure": "TIMEOUT" if watch.timed_out else "RUNTIME_ERROR",
        }
    if not answer:
        return None
    answer = watch.environment | answer
    result = SamplerCheckResult.model_validate(asked | answer)
    return _Checked(batch, case.logits.shape, result, Execution.model_validate(answer))


def _summarise(solution: Solution, checked: list[_Checked]) -> SolutionResult:
    return SolutionResult(
        name=solution.name,
        definition=solution.definition,
        language=solution.spec.language,
        interpreted=any(workload.execution.interpreted for workload in checked),
        workloads=[
            WorkloadResult(
                name=batch.name,
                batch_size=shape[0],
                vocab_size=shape[1],
                verdict=result.verdict,
                latency_ms=execution.latency_ms,
                timed_calls=execution.timed_calls,
            )
            for batch, shape, result, execution in checked
        ],
        traces=[
            trace_record(solution, batch.workload, result, execution)
            for batch, _, result, execution in checked
            if batch.workload
        ],
    )


def _gravity(result: SamplerCheckResult) -> tuple[int, float]:
    """Sorts the worst first: by verdict, and then by the error found or not ruled out."""
    error = result.max_tvd if result.verdict == "fail" else result.detectable_tvd
    return _GRAVEST_FIRST.index(result.verdict), -(1 if error is None else error)


def _join(checked: list[_Checked], batch_count: int) -> SamplerCheckResult:
    """The worst batch's verdict and cause, with the rows of all."""
    ranked = sorted(checked, key=lambda workload: _gravity(workload.result))
    worst, plotted = (
        ranked[0],
        next((workload for workload in ranked if workload.result.rows), None),
    )
    joined: dict[str, Any] = {"rows": [], "started": checked[0].result.started}
    for each in checked:
        rows = each.result.rows
        if each is plotted and each.result.worst_row is not None:
            joined["worst_row"] = len(joined["rows"]) + each.result.worst_row
        elif len(joined["rows"]) > _PLOTTED_ROWS:
            rows = [row.model_copy(update={"histogram": None, "progress": []}) for row in rows]
        joined["rows"] += rows
    for field, combine in (
        ("max_tvd", max),
        ("detectable_tvd", max),
        ("sampler_ms", sum),
        ("counting_and_judging_ms", sum),
    ):
        values = [
            value for workload in checked if (value := getattr(workload.result, field)) is not None
        ]
        joined[field] = combine(values) if values else None
    message = worst.result.message
    if batch_count > 1:
        message = f"In the worst workload, {worst.batch.name}: {message}"
    if len(checked) < batch_count:
        message = f"It was stopped after {len(checked):,} of {batch_count:,} workloads. {message}"
        joined["verdict"] = "fail" if worst.result.verdict == "fail" else "inconclusive"
    return worst.result.model_copy(update=joined | {"message": message})
