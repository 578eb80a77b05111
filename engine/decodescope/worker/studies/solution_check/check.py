"""Verifies a flashinfer-bench solution on one batch, and times it.

The verdict and the figures come from calls on the batch itself. The time that is left goes to
larger batches of copies, where a failure counts too. Triton's interpreter allows so few calls that
the figures of a pass then come from the copies.
"""

import importlib
import os
import re
import statistics
import time
from importlib.util import find_spec
from typing import Any

import torch

from decodescope.errors import DecodescopeError
from decodescope.studies.sampler_check.cases import Case
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.studies.sampler_check.judging.verdict import conclusive_draws
from decodescope.studies.solution_check.solution import Solution
from decodescope.worker import environment
from decodescope.worker.device import synchronise
from decodescope.worker.job import EngineJob
from decodescope.worker.studies.sampler_check.check import check_sampler
from decodescope.worker.studies.solution_check.loading import (
    SolutionSampler,
    describe_solution_error,
    imported,
)

_WARM_UP_CALLS, _TIMED_CALLS = 10, 50
# A slow solution gets only so many calls, once it has taken this long.
_FEWEST_CALLS, _TIMING_SECONDS = 3, 1
_SLOW_CALL_MS = 50
# The calls on the workload's own batch, unless the user says how many or a verdict needs more.
_USUAL_CALLS = 20_000
_INTERPRETED_CALLS = 200


def check_solution(
    spec: SamplerCheckSpec, solution: Solution, case: Case, scalars: list[str], job: EngineJob
) -> dict[str, Any]:
    """The fields of a SamplerCheckResult and of an Execution that the engine finds."""
    device = environment.choose_device(spec.device)
    if device.type != "cuda":
        os.environ["TRITON_INTERPRET"] = "1"
    facts = _describe_environment(solution, device)
    job.send("environment", facts)
    # So that an import that never ends is noticed too.
    job.send("drawing")
    with imported(solution) as run, torch.no_grad():
        sampler = SolutionSampler(solution, run, scalars)
        # It is given no generator, so it most likely draws from torch's own.
        torch.manual_seed(spec.seed)
        result = dict(facts)
        # Its first call may compile a kernel, which must not use up the time for the draws.
        _time_calls(sampler, case, device, job, most=1)
        if not sampler.error:
            result |= _verify(spec, case, job, sampler, facts["interpreted"]) | facts
        if not sampler.error and result["verdict"] != "fail" and not facts["interpreted"]:
            job.send("drawing")
            job.progress("Timing it", 1)
            _time_calls(sampler, case, device, job, _WARM_UP_CALLS)
            times_ms = _time_calls(sampler, case, device, job, _TIMED_CALLS)
            if len(times_ms) >= _FEWEST_CALLS and not sampler.error:
                result |= {"latency_ms": statistics.median(times_ms), "timed_calls": len(times_ms)}
    if sampler.error:
        if device.type == "cuda":
            # A kernel that failed leaves nothing able to run in this process.
            job.send("broken")
        reason = describe_solution_error(sampler.error)
        if device.type != "cuda" and re.search(r"CUDA|\bcuda\b|\bGPU\b", reason):
            raise DecodescopeError(
                f"The solution needs a CUDA device, and was run on {device}. Run it on one, here "
                f"or with --ssh. It raised {reason}"
            )
        where = ", in Triton's interpreter," if facts["interpreted"] else ""
        result |= {"verdict": "fail", "message": f"The solution{where} raised {reason}"}
    if result["verdict"] == "fail" and (sampler.error or not result.get("rows")):
        result["failure"] = sampler.failure()
    return result


def _verify(
    spec: SamplerCheckSpec, case: Case, job: EngineJob, sampler: SolutionSampler, interpreted: bool
) -> dict[str, Any]:
    """A kernel may take another path at each batch size, so it must pass at the one that is timed.

    The time that is left goes to copies of the batch, whose many draws show smaller errors.
    """
    deadline = time.monotonic() + spec.seconds
    # The two checks share the chance of a false alarm.
    spec = spec.model_copy(update={"workloads": 2 * spec.workloads})
    limits: dict[str, Any] = {
        "draws": spec.draws or max(_USUAL_CALLS, *conclusive_draws(spec, [case]))
    }
    if interpreted:
        # It is not timed there, and single calls are too slow to show more than gross errors.
        limits = {"draws": _INTERPRETED_CALLS, "seconds": spec.seconds / 4}
    own_batch = case._replace(is_repeated=False)
    as_given = check_sampler(spec.model_copy(update=limits), [own_batch], job, sampler)
    seconds_left = round(deadline - time.monotonic(), 1)
    if as_given["verdict"] == "fail" or seconds_left <= 0 or job.stop.is_set():
        return as_given
    copied = check_sampler(spec.model_copy(update={"seconds": seconds_left}), [case], job, sampler)
    if copied["verdict"] == "fail":
        return copied | {"message": f"In calls with copies of the batch: {copied['message']}"}
    return copied if interpreted else as_given


def _describe_environment(solution: Solution, device: torch.device) -> dict[str, Any]:
    uses_triton = solution.spec.language == "triton" or any(
        re.search(r"^\s*(import|from)\s+triton\b", source.content, re.MULTILINE)
        for source in solution.sources
    )
    versions = environment.versions()
    if uses_triton and find_spec("triton"):
        versions["triton"] = importlib.import_module("triton").__version__
    interpreting = os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes")
    return {
        "device": str(device),
        "versions": versions,
        "hardware": environment.accelerator_name(device) or environment.hardware().cpu,
        "interpreted": uses_triton and interpreting,
    }


def _time_calls(
    sampler: SolutionSampler, case: Case, device: torch.device, job: EngineJob, most: int
) -> list[float]:
    """Milliseconds of the solution alone, on the batch as it was given, until it raises."""
    logits = torch.tensor(case.logits, device=device)
    settings = {
        "top_k": [params.top_k for params in case.params],
        "top_p": [params.top_p for params in case.params],
    }
    times_ms: list[float] = []
    deadline = time.monotonic() + _TIMING_SECONDS
    while len(times_ms) < most and not job.stop.is_set() and not sampler.error:
        arguments = sampler.arguments(logits, settings)
        synchronise(device)
        start = time.perf_counter()
        try:
            sampler.run(*arguments)
            synchronise(device)
        except (Exception, SystemExit) as error:
            sampler.error = error
            break
        times_ms.append((time.perf_counter() - start) * 1000)
        if times_ms[-1] > _SLOW_CALL_MS:
            # Shows that it has not hung. Between quick calls, this would disturb their times.
            job.send("drawing")
        if len(times_ms) >= _FEWEST_CALLS and time.monotonic() > deadline:
            break
    return times_ms
