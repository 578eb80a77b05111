"""Times texts of one grammar against each other, on the same tokens."""

import math
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from decodescope.worker.studies.grammar_bench.budget import Budget
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Task

# A smaller gain is not worth a changed grammar, and may be the machine's.
MIN_GAIN = 1.25
_MIN_SAVED_US = 3
# Past this ratio, or this time, timing both again could not change the answer.
_BEYOND_DOUBT, _LONG_SECONDS = 4, 5
_CONFIRMATIONS = 2
# A longer compile must be paid back within so many masks.
_PAYBACK_MASKS = 500


@dataclass
class Timed:
    text: str
    trial: Trial
    # Each mask's least time so far, since a busy machine only ever adds to it.
    mask_us: NDArray[np.float64]
    seconds: float

    @property
    def mean_us(self) -> float:
        return float(self.mask_us.mean()) if self.trial.status == "ok" else math.inf

    @property
    def clearly_slower_seconds(self) -> float:
        """When to give up on another text that is timed against it."""
        return 3 + 2 * self.seconds if self.trial.status == "ok" else math.inf


class Race:
    def __init__(self, sandbox: Sandbox, task: Task, budget: Budget) -> None:
        self._sandbox, self._task, self.budget = sandbox, task, budget

    def time(self, text: str, most_seconds: float = math.inf) -> Timed:
        grammar = self._task.grammar.model_copy(update={"text": text})
        start = time.monotonic()
        trial = self.budget.run(self._sandbox, self._task._replace(grammar=grammar), most_seconds)
        seconds = time.monotonic() - start - trial.start_seconds
        return Timed(text, trial, np.array(trial.mask_us), seconds)

    def beats(self, one: Timed, other: Timed) -> bool:
        if one.trial.status != "ok" or other.trial.status != "ok":
            return one.trial.status == "ok"
        for _ in range(_CONFIRMATIONS):
            if MIN_GAIN <= other.mean_us / one.mean_us < _BEYOND_DOUBT:
                self.time_again(other, one)
                if self.budget.is_spent:
                    return False
        saved_us = other.mean_us - one.mean_us
        added_ms = (one.trial.compile_ms or 0) - (other.trial.compile_ms or 0)
        return (
            other.mean_us >= MIN_GAIN * one.mean_us
            and saved_us >= _MIN_SAVED_US
            and saved_us * _PAYBACK_MASKS >= added_ms * 1000
        )

    def time_again(self, *both: Timed) -> None:
        """In turns, as a machine's speed drifts."""
        if all(timed.trial.status == "ok" and timed.seconds < _LONG_SECONDS for timed in both):
            for timed in both:
                if len(again := self.time(timed.text).mask_us) == len(timed.mask_us):
                    timed.mask_us = np.minimum(timed.mask_us, again)


def masks_in_common(one: Trial, other: Trial) -> int | None:
    """How many masks both have kept. None if any of them differ."""
    pairs = [(ours.masks, theirs.masks) for ours, theirs in zip(one.fed, other.fed, strict=False)]
    if not all(np.array_equal(*pair) for pair in pairs):  # type: ignore[arg-type]
        return None
    return sum(len(masks) for masks, _ in pairs if masks is not None)
