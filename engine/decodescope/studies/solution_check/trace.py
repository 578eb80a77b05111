"""flashinfer-bench's Trace records, with our verdict as their status."""

import json
from pathlib import Path
from typing import Any, Literal

from decodescope.files import write_text
from decodescope.session.info import FrozenModel
from decodescope.studies.sampler_check.contract import SamplerCheckResult
from decodescope.studies.solution_check.solution import Solution
from decodescope.studies.solution_check.workloads import BenchWorkload

Failure = Literal[
    "INCORRECT_SHAPE", "INCORRECT_DTYPE", "INCORRECT_NUMERICAL", "RUNTIME_ERROR", "TIMEOUT"
]


class Execution(FrozenModel):
    """What the engine saw of a solution on one batch, besides its draws."""

    hardware: str
    interpreted: bool
    # Why it gave no draws to judge.
    failure: Failure | None = None
    latency_ms: float | None = None
    timed_calls: int = 0


def trace_record(
    solution: Solution, workload: BenchWorkload, result: SamplerCheckResult, execution: Execution
) -> dict[str, Any]:
    # The format has no "inconclusive". Such a check ended before it had enough draws.
    statuses = {"pass": "PASSED", "fail": "INCORRECT_NUMERICAL", "inconclusive": "TIMEOUT"}
    status = execution.failure or statuses[result.verdict]
    log = [f"decodescope verify: {result.verdict}. {result.message}"]
    if result.cause:
        log.append(f"Likely cause: {result.cause}.")
    if execution.interpreted:
        log.append("It ran in Triton's interpreter, so no latency was measured.")
    evaluation = {
        "status": status,
        "environment": {"hardware": execution.hardware, "libs": result.versions},
        "timestamp": result.started.isoformat(),
        "log": " ".join(log),
    }
    # The format requires each of these for some statuses, and forbids it for the rest.
    if status in ("PASSED", "INCORRECT_NUMERICAL"):
        evaluation["correctness"] = _correctness(result)
    if status == "PASSED":
        evaluation["performance"] = execution.model_dump(include={"latency_ms"}, exclude_none=True)
    return {
        "definition": solution.definition,
        "solution": solution.name,
        "workload": workload.model_dump(),
        "evaluation": evaluation,
    }


def _correctness(result: SamplerCheckResult) -> dict[str, Any]:
    """What was not measured is left out."""
    extra: dict[str, Any] = {"verdict": result.verdict, "cause": result.cause}
    correctness: dict[str, Any] = {"extra": extra}
    if rows := result.rows:
        extra |= {
            "tvd": result.max_tvd,
            "tvds_per_batch": [row.tvd for row in rows],
            "tvd_limits": [row.tvd_limit for row in rows],
            "detectable_tvd": result.detectable_tvd,
            "draws_per_row": min(row.draws for row in rows),
        }
        correctness["max_absolute_error"] = max(row.max_absolute_error for row in rows)
    if relative := [row.max_relative_error for row in rows if row.max_relative_error is not None]:
        correctness["max_relative_error"] = max(relative)
    return correctness


def write_traces(result: SamplerCheckResult, path: Path, overwrite: bool) -> None:
    assert result.solution
    lines = (json.dumps(trace, allow_nan=False) + "\n" for trace in result.solution.traces)
    write_text("".join(lines), path, overwrite)
