"""Where the time of a step goes."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.records import GRAMMAR_STAGES, STEP_TIMES, TIMED_STAGES, Table
from decodescope.session.memory import Session

Times: TypeAlias = NDArray[np.float64]

STAGE_LABELS = {
    "forward": "Forward",
    "grammar_mask": "Grammar mask",
    "mask_apply": "Mask apply",
    "sampling": "Sampling",
    "grammar_advance": "Grammar advance",
    "probe": "Probe",
    "stalled": "Stalled",
    "unaccounted": "Unaccounted",
}


class Spread(NamedTuple):
    mean_ms: float | None
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    max_ms: float | None


def stage_names(session: Session) -> list[str]:
    """The stages of this run. Without a grammar, a grammar's are absent, not zero."""
    has_grammar = session.info.spec.grammar is not None
    return [stage for stage in STAGE_LABELS if has_grammar or stage not in GRAMMAR_STAGES]


def decode_steps(session: Session) -> Table:
    return session.steps.compress(session.steps["prefill"] == 0)


def prefill_steps(session: Session) -> Table:
    return session.steps.compress(session.steps["prefill"] == 1)


def stage_times(steps: Table, stage: str) -> Times:
    """One value a step, for a stage, for "grammar" (its three stages together) or for "total"."""
    if stage == "grammar":
        return np.asarray(sum(steps[f"{part}_ms"] for part in GRAMMAR_STAGES))
    if stage == "unaccounted":
        timed = np.nansum([steps[f"{part}_ms"] for part in (*TIMED_STAGES, "stalled")], axis=0)
        return np.asarray(steps["total_ms"] - timed)
    return steps[f"{stage}_ms"]


def spread(times: Times) -> Spread:
    """A percentile is a value that was measured: the one at index floor(q × n) in order."""
    ordered = np.sort(times[~np.isnan(times)])
    if not len(ordered):
        return Spread(None, None, None, None, None)
    p50, p90, p99 = (float(ordered[len(ordered) * percent // 100]) for percent in (50, 90, 99))
    return Spread(float(ordered.mean()), p50, p90, p99, float(ordered[-1]))


def clock_means(steps: Table, stage: str) -> dict[str, float | None]:
    """A stage's mean on the host's wall clock, its thread's CPU clock and the device's."""
    columns = {clock: f"{stage}_{clock}_ms" for clock in ("wall", "cpu", "device")}
    return {
        f"{clock}_mean_ms": spread(steps[column]).mean_ms if column in STEP_TIMES else None
        for clock, column in columns.items()
    }


def share(steps: Table, stage: str) -> float | None:
    """The part of these steps' time that a stage took."""
    times = stage_times(steps, stage)
    return None if np.isnan(times).all() else float(np.nansum(times) / steps["total_ms"].sum())
