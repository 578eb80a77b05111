"""The bars of a plot of steps. As a run grows, only the new ones are worked out."""

import math
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from decodescope.analysis.statistics import Times
from decodescope.analysis.timing.machine import marks
from decodescope.analysis.timing.stages import (
    is_lone_prefill,
    server_times,
    stage_names,
    stage_times,
)
from decodescope.session.records import Table
from decodescope.session.session import Session, cached
from decodescope.session.stages import GRAMMAR_STAGES
from decodescope_app.gui.state.timeline import Edges
from decodescope_app.gui.widgets.plot import tallest


class Bar(NamedTuple):
    # The slowest of the steps that it stands for.
    step: int
    left: float
    right: float
    # One for each stage, from the bottom up.
    times: list[float]
    is_stalled: bool
    # NaN unless a server reported it.
    server_ms: float


def stages_of(session: Session, subject: str) -> list[str]:
    """`subject` is "total", "sampling" or "grammar"."""
    timed = stage_names(session)
    if subject == "grammar":
        return [*(stage for stage in timed if stage in GRAMMAR_STAGES), "grammar_hidden"]
    return (timed or ["total"]) if subject == "total" else [subject]


def steps_per_bar(step_count: int, pixels: int) -> int:
    """A power of two, so that it seldom changes, which leaves each bar two pixels or more."""
    return 1 << (max(math.ceil(2 * step_count / max(pixels, 1)), 1) - 1).bit_length()


class StepBars:
    def __init__(self, subject: str, stages: list[str], first: int, group: int) -> None:
        self.subject, self.stages, self.group = subject, stages, group
        self.bars: list[Bar] = []
        # The tallest bar, and the longest time of each stage.
        self.top = 0.0
        self.longest = [0.0] * len(stages)
        # Groups keep their steps while the view is panned, so that the bars do not shimmer.
        self.first = self.end = first // group * group

    def extend(self, session: Session, edges: Edges, end: int) -> list[Bar]:
        """Up to this step. Returns the bars that are new or have changed."""
        if end <= self.end:
            return []
        complete = (self.end - self.first) // self.group
        start, self.end = self.first + complete * self.group, end
        shown = firsts = np.arange(start, end, self.group)
        if self.group > 1:
            shown = start + tallest(self._heights(session, start, end), self.group)
        steps = session.steps[shown]
        times = np.fmax([stage_times(steps, stage) for stage in self.stages], 0)
        stalled, server_ms = np.zeros(len(steps), bool), np.full(len(steps), np.nan)
        if self.subject == "total":
            # The prefill is no decode step, and would flatten them all.
            times[:, is_lone_prefill(steps)] = 0
            stalled = np.any(list(marks(steps).values()), axis=0)
            if len(session.tables["server_steps"]):
                server_ms = server_times(session)[shown]
        lefts, rights = edges.left[firsts], edges.right[np.minimum(firsts + self.group, end) - 1]
        busy = np.add.reduceat(edges.right[start:end] - edges.left[start:end], firsts - start)
        # A bar must not reach across a time in which nothing ran.
        has_a_gap = rights - lefts > 2 * busy
        lefts, rights = np.where(
            has_a_gap, [edges.left[shown], edges.right[shown]], [lefts, rights]
        )
        columns = (shown, lefts, rights, times.T, stalled, server_ms)
        self.bars[complete:] = new = list(map(Bar, *(column.tolist() for column in columns)))
        # A step with a long prompt in it runs off the top, and does not flatten the others.
        self.top = max(self.top, times.sum(0)[steps["prefill"] == 0].max(initial=0))
        self.longest = list(map(max, self.longest, times.max(1).tolist()))
        return new

    def between(self, low: float, high: float) -> list[Bar]:
        first = bisect_left(self.bars, low, key=attrgetter("right"))
        return self.bars[first : bisect_right(self.bars, high, key=attrgetter("left"))]

    def _heights(self, session: Session, start: int, end: int) -> Times:
        if session.outcome.status == "running":
            return _heights_of(session.steps[start:end], self.subject)
        known = _known_heights(session)
        if self.subject not in known:
            known[self.subject] = np.ascontiguousarray(_heights_of(session.steps, self.subject))
        return known[self.subject][start:end]


@cached
def _known_heights(session: Session) -> dict[str, Times]:
    """Each subject's whole bars, so that a zoom needs only to pick among them."""
    return {}


def _heights_of(steps: Table, subject: str) -> Times:
    if subject == "total":
        return np.where(is_lone_prefill(steps), 0, steps["total_ms"])
    hidden = np.fmax(steps["grammar_hidden_ms"], 0) if subject == "grammar" else 0
    return np.asarray(stage_times(steps, subject) + hidden)
