"""Gives each moment of a step to a stage, from what the scheduler and the worker saw."""

import math
from collections.abc import Collection

from decodescope.backends.inside.messages import Pass, Step

_OF_THE_WORKER = ("forward", "mask_apply", "sampling", "probe")
_OF_A_DRAFTER = ("draft", "verify")


class StepClock:
    """One engine's steps, laid end to end.

    On a GPU the scheduler works on one step while the device runs another. So a step begins when
    the one before has ended, and the scheduler's work counts only as far as the device was idle.
    """

    def __init__(self, speculates: bool, absent: Collection[str]) -> None:
        self._stages, self._absent = _OF_THE_WORKER + _OF_A_DRAFTER * speculates, absent
        self._end_ms, self._was_busy = -math.inf, False

    def rest(self) -> None:
        """No request is under way, so the time until the next step is nobody's."""
        self._was_busy = False

    def columns(self, step: Step, seen: Pass | None) -> dict[str, float]:
        start_ms = self._end_ms if self._was_busy else max(self._end_ms, step.start_ms)
        on_the_host = {
            "grammar_mask": step.mask_ms,
            "grammar_advance": step.advance_ms,
            "schedule": step.schedule_ms,
        }
        times = {f"{stage}_wall_ms": took for stage, took in on_the_host.items() if took}
        total_ms = max(0, step.time_ms - start_ms)
        if seen:
            added = {stage: seen.stages_ms.get(stage, 0) for stage in self._stages}
            times |= {
                f"{stage}_wall_ms": seen.wall_ms[stage] for stage in added if stage in seen.wall_ms
            }
            added["grammar_mask"] = min(step.mask_ms, seen.idle_ms)
            # The tokens can be handed out before the device has finished, as when it drafts.
            total_ms = max(total_ms, sum(added.values()))
            for stage in ("grammar_advance", "schedule"):
                added[stage] = min(on_the_host[stage], max(0, total_ms - sum(added.values())))
            times |= {f"{stage}_ms": took for stage, took in added.items()}
            if "grammar_mask" not in self._absent:
                times["grammar_hidden_ms"] = step.mask_ms - added["grammar_mask"]
        for stage in self._absent:
            times[f"{stage}_ms"] = times[f"{stage}_wall_ms"] = math.nan
        self._end_ms, self._was_busy = start_ms + total_ms, step.running > 0
        return times | {"start_ms": start_ms, "total_ms": total_ms}
