"""Where the time of a step goes."""

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.statistics import Spread, Times, spread
from decodescope.session.records import (
    GRAMMAR_STAGES,
    STEP_TIMES,
    TIMED_STAGES,
    Table,
    stages_of_a_run,
)
from decodescope.session.session import Session, cached

STAGE_LABELS = {
    "draft": "Draft",
    "forward": "Forward",
    "grammar_mask": "Grammar mask",
    "mask_apply": "Mask apply",
    "sampling": "Sampling",
    "verify": "Verify",
    "rollback": "Rollback",
    "grammar_rollback": "Grammar rollback",
    "grammar_advance": "Grammar advance",
    "probe": "Probe",
    "stalled": "Stalled",
    "unaccounted": "Unaccounted",
}


def stage_names(session: Session) -> list[str]:
    spec = session.info.spec
    return [*stages_of_a_run(bool(spec.grammar), bool(spec.speculation)), "stalled", "unaccounted"]


class Steps:
    """Some of a session's steps. A column is gathered when it is first wanted, and then kept."""

    def __init__(self, rows: Table, wanted: NDArray[np.bool_]) -> None:
        self._rows, self._wanted, self._count = rows, wanted, int(wanted.sum())
        self._columns: dict[str, Table] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Table:
        if name not in self._columns:
            self._columns[name] = self._rows[name][self._wanted]
        return self._columns[name]


@cached
def decode_steps(session: Session) -> Steps:
    return Steps(session.steps, session.steps["prefill"] == 0)


def prefill_steps(session: Session) -> Steps:
    return Steps(session.steps, session.steps["prefill"] == 1)


def stage_times(steps: Table | Steps, stage: str) -> Times:
    """One value a step, for a stage, for "grammar" (its stages together) or for "total"."""
    if stage == "grammar":
        # Only speculation rolls a grammar back.
        always = sum(steps[f"{part}_ms"] for part in GRAMMAR_STAGES if part != "grammar_rollback")
        return np.asarray(always + np.fmax(steps["grammar_rollback_ms"], 0))
    if stage == "unaccounted":
        timed = np.nansum([steps[f"{part}_ms"] for part in (*TIMED_STAGES, "stalled")], axis=0)
        return np.asarray(steps["total_ms"] - timed)
    return steps[f"{stage}_ms"]


def own_time(steps: Table | Steps) -> Times:
    """Each step's time, less what the profiler and the machine's stalls added."""
    return np.asarray(steps["total_ms"] - steps["probe_ms"] - steps["stalled_ms"])


def clock_means(steps: Table | Steps, stage: str) -> dict[str, float | None]:
    """A stage's mean on the host's wall clock, its thread's CPU clock and the device's."""
    means: dict[str, float | None] = {}
    for clock in ("wall", "cpu", "device"):
        column = f"{stage}_{clock}_ms"
        means[f"{clock}_mean_ms"] = None
        if column in STEP_TIMES and not np.isnan(steps[column]).all():
            # A step that did not need the stage counts as zero, as it does in the stage's own mean.
            skipped = np.isnan(steps[f"{stage}_wall_ms"])
            means[f"{clock}_mean_ms"] = spread(np.where(skipped, 0, steps[column])).mean_ms
    return means


def share(steps: Table | Steps, stage: str) -> float | None:
    """The part of these steps' time that a stage took."""
    times = stage_times(steps, stage)
    return None if np.isnan(times).all() else float(np.nansum(times) / steps["total_ms"].sum())


def grammar_cost(session: Session) -> dict[str, Spread]:
    """The time that it took in a decode step, and the part that the forward pass did not hide."""
    steps = decode_steps(session)
    unhidden = stage_times(steps, "grammar")
    return {"took": spread(unhidden + steps["grammar_hidden_ms"]), "unhidden": spread(unhidden)}
