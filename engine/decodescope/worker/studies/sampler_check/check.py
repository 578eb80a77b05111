"""Puts a sampler through its cases and the checks of its random numbers, and has it judged."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decodescope.errors import DecodescopeError, SamplerError
from decodescope.sampling.samplers import OURS, SamplingParams
from decodescope.studies.sampler_check.cases import Case
from decodescope.studies.sampler_check.checks import ONLY_THERE, describe_failed, failed_check
from decodescope.studies.sampler_check.contract import CheckResult, SamplerCheckSpec
from decodescope.studies.sampler_check.judging.faults import DrawnRow
from decodescope.studies.sampler_check.judging.verdict import Tally, conclude, conclusive_draws
from decodescope.studies.sampler_check.wording import format_params
from decodescope.worker import environment
from decodescope.worker.job import EngineJob
from decodescope.worker.measure.gpu_check import kernels_device
from decodescope.worker.sampling.function import SampleFunction
from decodescope.worker.studies.sampler_check.drawing import Budget, Drawer
from decodescope.worker.studies.sampler_check.randomness import check_independence, check_seeds
from decodescope.worker.timing.stopwatch import timed

# The built-in checks draw for so long, unless the user says how many draws or a verdict needs more.
_USUAL_SECONDS = 5
_REDRAW_SECONDS = 2

# The GPU's kernels are tried at one width, and not at that of every row.
_USUAL_WIDTH = 32_000


def check_sampler(
    spec: SamplerCheckSpec, cases: list[Case], job: EngineJob, sample: SampleFunction | None = None
) -> dict[str, Any]:
    """What the engine finds of a SamplerCheckResult. A given `sample` sees only the cases."""
    device = environment.choose_device(spec.device)
    if spec.sampler == OURS and not sample:
        # It is checked where a run on that device would sample.
        device, notes = kernels_device(device, _USUAL_WIDTH)
        if notes and spec.device != "auto":
            raise DecodescopeError(f"A run on {spec.device} does not sample there. {notes[0]}")
    facts: dict[str, Any] = {"device": str(device), "versions": environment.versions()}
    job.send("drawing")
    trial = _Trial(spec, Drawer(spec, device, job, sample), job)
    is_suite, may_probe = bool(cases[0].check), sample is None
    try:
        trial.draw(cases)
        if is_suite:
            trial.check_randomness()
    except SamplerError as error:
        trial.note_failure()
        return facts | {"verdict": "fail", "message": str(error)}
    job.send("judging")
    job.progress("Judging the counts")
    why_short = "it was stopped" if job.stop.is_set() else f"its {spec.seconds:g} s ran out"
    costs = {"sampler_ms": trial.drawer.sampler_ms}
    conclusion, judging_ms = timed(
        lambda: conclude(
            spec,
            trial.tallies,
            why_short,
            checks=trial.checks,
            redraw=trial.redraw if may_probe else None,
            dependence=trial.dependence if may_probe and not is_suite else None,
        )
    )
    judging_ms -= trial.drawer.sampler_ms - costs["sampler_ms"]
    costs["counting_and_judging_ms"] = trial.drawer.counting_ms + judging_ms
    return facts | conclusion | costs


class _Trial:
    def __init__(self, spec: SamplerCheckSpec, drawer: Drawer, job: EngineJob) -> None:
        self._spec, self.drawer, self._job = spec, drawer, job
        self.tallies: list[Tally] = []
        self.checks: list[CheckResult] = []

    def draw(self, cases: list[Case]) -> None:
        """The cases share the time by how many draws each needs for a verdict."""
        spec, start = self._spec, time.monotonic()
        is_brief = spec.draws is None and bool(cases[0].check)
        enough = conclusive_draws(spec, cases) if len(cases) > 1 else [spec.max_draws]
        needs = [draws * len(case.logits) for draws, case in zip(enough, cases, strict=True)]
        wants = [need * case.weight for need, case in zip(needs, cases, strict=True)]
        for index, case in enumerate(cases):
            share, spent = needs[index] / sum(needs[index:]), time.monotonic() - start
            usual_share = wants[index] / sum(wants[index:])
            usual = (_USUAL_SECONDS - spent) * usual_share if is_brief else math.inf
            draws = min(spec.max_draws, case.spot_draws or spec.max_draws)
            budget = Budget(draws, (spec.seconds - spent) * share, enough[index], usual)
            try:
                self.tallies.append(self.drawer.draw(case, budget, wants[index] / sum(wants)))
            except SamplerError as error:
                self._carry_on(case.check, error, case.params)

    def check_randomness(self) -> None:
        self.drawer.activity = "Checking the random numbers"
        self._attempt("rows_independent", lambda: check_independence(self.drawer))
        self._attempt("same_seed", lambda: check_seeds(self.drawer, self._spec.seed))

    def redraw(self, row: DrawnRow) -> NDArray[Any] | None:
        case, draws = Case([""], np.array([row.logits], np.float32), [row.params]), row.counts.sum()
        budget = Budget(int(draws), _REDRAW_SECONDS, int(draws), _REDRAW_SECONDS)
        tally: Tally | None = self._probe(lambda: self.drawer.draw(case, budget))
        return tally.counts[0] if tally else None

    def dependence(self) -> list[CheckResult]:
        return self._probe(lambda: check_independence(self.drawer)) or []

    def note_failure(self) -> None:
        if self.drawer.device.type == "cuda":
            # A kernel that failed leaves nothing able to run in this process.
            self._job.send("broken")

    def _probe(self, work: Callable[[], Any]) -> Any:
        """More draws, to find the cause of a failure. None if the sampler cannot make them."""
        if self._job.stop.is_set():
            return None
        self._job.send("drawing")
        try:
            return work()
        except SamplerError:
            self.note_failure()
            return None
        finally:
            self._job.send("judging")

    def _attempt(self, check: str, work: Callable[[], Iterable[CheckResult]]) -> None:
        try:
            self.checks += work()
        except SamplerError as error:
            self._carry_on(check, error, [])

    def _carry_on(self, check: str, error: SamplerError, batch: list[SamplingParams]) -> None:
        """A sampler that breaks in one check still meets the others, if it has worked before."""
        if not check or not self.tallies:
            raise error
        settings = format_params(batch[0]) if len(set(batch)) == 1 else ""
        detail = f"{error} The settings were {settings}." if settings else str(error)
        failure = failed_check(check, detail, None if self.checks else ONLY_THERE.get(check))
        if self.drawer.device.type == "cuda":
            raise SamplerError(describe_failed(failure)) from error
        self.checks.append(failure)
