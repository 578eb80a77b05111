"""Where the time of a step goes."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from decodescope.analysis.statistics import Spread, Times, spread
from decodescope.session.records import STEP_TIMES, Table
from decodescope.session.session import Session, cached
from decodescope.session.stages import GRAMMAR_STAGES, TIMED_STAGES, stages_of_a_run

_BLOCK_ROWS, _SAMPLED_STEPS = 4096, 16


def stage_names(session: Session) -> list[str]:
    """The parts of a step that were timed, and then the stalls and the unaccounted."""
    if not session.info.observed.stage_times:
        return []
    spec, server = session.info.spec, session.info.server
    speculates = bool(spec.speculation or (server and server.speculates))
    stages = stages_of_a_run(bool(spec.grammar), speculates, bool(server))
    # Not every source times them all, and a session may be older than a stage.
    some = session.steps[:: max(1, len(session.steps) // _SAMPLED_STEPS)]
    timed = [
        name
        for name in (*stages, "stalled")
        if not len(some) or not np.isnan(some[f"{name}_ms"]).all()
    ]
    return [*timed, "unaccounted"]


def has_mask_times(session: Session) -> bool:
    """For each token."""
    return session.info.observed.stage_times and not np.isnan(session.tokens["mask_ms"]).any()


class Steps:
    """Some of a session's steps. A column is gathered when it is first wanted, and then kept."""

    def __init__(self, rows: Table, wanted: NDArray[np.bool_]) -> None:
        self._rows, self._wanted, self._count = rows, wanted, int(wanted.sum())
        self._columns: dict[str, Table] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Table:
        self.gather([name])
        return self._columns[name]

    def gather(self, names: list[str]) -> None:
        """Columns are gathered faster together, from rows that are still in the CPU's cache."""
        columns = {
            name: np.empty(self._count, self._rows.dtype[name])
            for name in names
            if name not in self._columns
        }
        filled = 0
        for start in range(0, len(self._rows) if columns else 0, _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            rows, wanted = self._rows[block], self._wanted[block]
            count = int(np.count_nonzero(wanted))
            for name, column in columns.items():
                column[filled : filled + count] = (
                    rows[name] if count == len(rows) else rows[name][wanted]
                )
            filled += count
        self._columns |= columns

    @cached_property
    def own_total_ms(self) -> float:
        return float(own_time(self).sum())


@cached
def decode_steps(session: Session) -> Steps:
    return Steps(session.steps, session.steps["prefill"] == 0)


def prefill_steps(session: Session) -> Steps:
    return Steps(session.steps, session.steps["prefill"] == 1)


def is_lone_prefill(steps: Table) -> NDArray[np.bool_]:
    """A prefill that shares its step is also a wait between the other requests' tokens."""
    return np.asarray((steps["prefill"] == 1) & (steps["batch"] == 1))


def stage_times(steps: Table | Steps, stage: str) -> Times:
    """One value a step, for a stage, for "grammar" (its stages together) or for "total"."""
    if stage == "grammar":
        # Every grammar has a mask, and a run may lack any of its other stages.
        others = (part for part in GRAMMAR_STAGES if part != "grammar_mask")
        rest = sum(np.fmax(steps[f"{part}_ms"], 0) for part in others)
        return np.asarray(steps["grammar_mask_ms"] + rest)
    if stage == "unaccounted":
        timed = np.zeros(len(steps))
        for part in TIMED_STAGES:
            times = steps[f"{part}_ms"]
            np.add(timed, times, out=timed, where=~np.isnan(times))
        rest = steps["total_ms"] - timed - np.fmax(steps["stalled_ms"], 0)
        # Stage times always include the forward pass. Without them, this is absent too.
        return np.where(np.isnan(steps["forward_ms"]), np.nan, rest)
    return steps[f"{stage}_ms"]


@cached
def server_times(session: Session) -> Times:
    """Each step by the server's own clock, where it gave one."""
    times, rows = np.full(len(session.steps), np.nan), session.tables["server_steps"]
    times[rows["step"]] = rows["server_ms"]
    return times


def own_time(steps: Table | Steps) -> Times:
    """Each step's time, less what the profiler and the machine's stalls added."""
    added = np.fmax(steps["probe_ms"], 0) + np.fmax(steps["stalled_ms"], 0)
    return np.asarray(steps["total_ms"] - added)


def busy_spans(steps: Table | Steps) -> tuple[Times, Times]:
    """Where each step begins and ends, if those that overlap are laid one after another.

    Together they cover just the time in which any step was under way.
    """
    starts = np.ascontiguousarray(steps["start_ms"])
    ends = np.maximum.accumulate(starts + steps["total_ms"])
    earliest = np.minimum.accumulate(starts[::-1])[::-1]
    return np.maximum(earliest, np.concatenate([earliest[:1], ends[:-1]])), ends


def clock_means(steps: Table | Steps, stage: str) -> dict[str, float | None]:
    """A stage's mean on the host's wall clock, its thread's CPU clock and the device's."""
    means: dict[str, float | None] = {}
    for clock in ("wall", "cpu", "device"):
        column = f"{stage}_{clock}_ms"
        means[f"{clock}_mean_ms"] = None
        if column in STEP_TIMES and not np.isnan(steps[column]).all():
            # A step that did not need the stage counts as zero, as it does in the stage's own mean.
            skipped = np.isnan(steps[f"{stage}_wall_ms"])
            times = np.where(skipped, 0, steps[column])
            times = times[~np.isnan(times)]
            means[f"{clock}_mean_ms"] = float(times.mean(dtype=float))
    return means


def share(steps: Steps, stage: str) -> float | None:
    """Of the user's own work. The probe's is of that and itself, and the stalls' of everything."""
    if np.isnan(times := stage_times(steps, stage)).all():
        return None
    whole = steps["total_ms"].sum() if stage == "stalled" else steps.own_total_ms
    part = np.nansum(times)
    whole += part if stage == "probe" else 0
    return float(part / whole) if whole > 0 else None


@cached
def grammar_cost(session: Session) -> dict[str, Spread]:
    """The time that it took in a decode step, and the part that the forward pass did not hide."""
    steps = decode_steps(session)
    if session.info.is_inside_a_server:
        # Many of its steps have no request with a grammar.
        is_masked = (session.steps["prefill"] == 0) & (session.steps["grammar_mask_wall_ms"] > 0)
        steps = Steps(session.steps, is_masked)
    unhidden = stage_times(steps, "grammar")
    return {"took": spread(unhidden + steps["grammar_hidden_ms"]), "unhidden": spread(unhidden)}
