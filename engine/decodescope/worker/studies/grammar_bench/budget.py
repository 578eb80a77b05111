"""The time that one search or check may take, over all its trials."""

import math
import time

from decodescope.worker.studies.grammar_bench.sandbox import Sandbox, Trial
from decodescope.worker.studies.grammar_bench.trial import Task

# Starting an engine's process can take longer than a short limit, so it is not counted. Past this
# many starts it is, since an engine that crashes on every trial would keep a search going.
_FREE_STARTS = 8


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._starts = 0

    @property
    def seconds_left(self) -> float:
        return max(0, self._end - time.monotonic())

    @property
    def is_spent(self) -> bool:
        return not self.seconds_left

    def run(self, sandbox: Sandbox, task: Task, most_seconds: float = math.inf) -> Trial:
        """The trial is cut off when the budget is spent, and is not begun after that."""
        seconds = min(most_seconds, self.seconds_left)
        if seconds <= 0:
            return Trial("timeout", f"No time was left for {sandbox.name}.")
        trial = sandbox.run(task, seconds)
        if trial.start_seconds and self._starts < _FREE_STARTS:
            self._starts += 1
            self._end += trial.start_seconds
        return trial
