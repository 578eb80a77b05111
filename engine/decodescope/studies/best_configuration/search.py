"""Takes a quick look at every configuration, sweeps the best few, and confirms the winner."""

import math
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from threading import Event

from decodescope.backends.launch.command import Configuration, as_shown
from decodescope.backends.launch.launcher import LaunchedServer, Launcher
from decodescope.errors import DecodescopeError, LinkLostError
from decodescope.session.info import Progress
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.studies.best_configuration.result import BestConfiguration, Candidate
from decodescope.studies.load_sweep.decision import carried_rate
from decodescope.studies.load_sweep.loads import Load, Loads, meets_the_limits
from decodescope.studies.load_sweep.result import PLATEAU, LoadPoint, LoadResult
from decodescope.studies.load_sweep.running import run_load_sweep
from decodescope.studies.load_sweep.spec import LoadSpec

FINALISTS = 3
# What a quick look and the confirmation each get, of the time of a finalist's sweep.
_LOOK, _CONFIRMATION = 1 / 6, 1 / 2
# A quick look takes what its loads need, up to so many times its share.
_OVERRUN = 3
# Shares of the winner's rate. The second is tried if the first does not hold.
_CONFIRMED_AT = (1, 0.8)
# A sweep finds a rate only to about this factor, so within it the quick look decides.
_CLOSE = 1.15


def find_best(
    launcher: Launcher,
    spec: RunSpec,
    asked: LoadSpec,
    configurations: list[Configuration],
    budget: float | None = None,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress | BestConfiguration], None] = lambda update: None,
) -> BestConfiguration | None:
    """`budget` is in seconds, for everything. Without one, each sweep has its own time limit."""
    with launcher, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        launcher.deadline = time.monotonic() + (budget or math.inf)
        servers = {one.name: LaunchedServer(launcher, one, False) for one in configurations}
        search = _Search(servers, spec, asked, Path(folder), stop or Event(), on_update)
        return search.run(configurations, budget)


class _Search:
    def __init__(
        self,
        servers: dict[str, LaunchedServer],
        spec: RunSpec,
        asked: LoadSpec,
        folder: Path,
        stop: Event,
        on_update: Callable[[Progress | BestConfiguration], None],
    ) -> None:
        self._servers, self._spec, self._folder = servers, spec, folder
        self._asked = asked.model_copy(update={"searches": True})
        self._stop, self._on_update = stop, on_update
        self._started, self._began = datetime.now(UTC), time.monotonic()
        self._end = math.inf
        self._candidates: dict[str, Candidate] = {}
        self._confirmation: list[LoadPoint] = []
        self._confirmed: float | None = None
        self._notes: list[str] = []

    def run(
        self, configurations: list[Configuration], budget: float | None
    ) -> BestConfiguration | None:
        self._end = self._began + (budget or math.inf)
        for name, words in configurations:
            self._candidates[name] = Candidate(name=name, command=as_shown(words))
        finalists = list(self._candidates)
        # Loads that the user lists are run on every configuration.
        if len(finalists) > 2 and not (self._asked.rates or self._asked.concurrencies):
            finalists = self._look_at_each()
        for at, name in enumerate(finalists):
            if sweep := self._sweep(name, self._asked, self._share(0, len(finalists) - at)):
                self._note(name, sweep=sweep, rate=carried_rate(sweep))
        if winner := self._winner():
            self._confirm(winner)
        if self._stop.is_set():
            self._notes.append("The search was stopped.")
        if not any(one.is_tried or one.failure for one in self._candidates.values()):
            if self._stop.is_set():
                return None
            raise DecodescopeError(
                "The time ran out before any load had run. Raise the time limit."
            )
        return self._result(is_finished=True)

    def _share(self, looks: int, sweeps: int) -> float:
        """The seconds for one sweep, with so much still to do."""
        if self._end == math.inf:
            return self._asked.time_limit
        starts = [server.start_seconds for server in self._servers.values() if server.start_seconds]
        starting = (looks + sweeps + 1) * sum(starts) / max(len(starts), 1)
        left = self._end - time.monotonic() - starting
        return max(left, 0) / (looks * _LOOK + sweeps + _CONFIRMATION)

    def _look_at_each(self) -> list[str]:
        """Returns those that may be the best. Each look begins where the best so far did best."""
        names, concurrency, best = list(self._candidates), 1, 0.0
        # So that the time does not run out on all the high values.
        random.Random(0).shuffle(names)
        for at, name in enumerate(names):
            seconds = _LOOK * self._share(len(names) - at, FINALISTS)

            climb = partial(Loads.climb, concurrency=concurrency, seconds=seconds / 6, to_beat=best)
            if not (look := self._sweep(name, self._asked, _OVERRUN * seconds, climb)):
                continue
            passed = [point for point in look.points if meets_the_limits(point)]
            top = max(passed, key=lambda point: point.goodput or 0, default=None)
            rate = (top and top.goodput) or 0
            self._note(name, quick_rps=rate, quick_most_rps=_most_possible(look))
            if top and rate > PLATEAU * best:
                concurrency = top.concurrency or 1
            best = max(best, rate)
        looked = [one for one in self._candidates.values() if one.is_tried and not one.failure]
        hopeful = [one for one in looked if PLATEAU * (one.quick_most_rps or 0) > best]
        # With too little time to see anything, none can be dropped for its figures.
        hopeful = hopeful if any(one.quick_most_rps for one in looked) else looked
        hopeful.sort(key=lambda one: one.quick_rps or 0, reverse=True)
        return [one.name for one in hopeful[:FINALISTS]]

    def _winner(self) -> Candidate | None:
        finalists = [one for one in self._candidates.values() if one.rate and not one.failure]
        best = max((one.rate or 0 for one in finalists), default=0)
        close = [one for one in finalists if _CLOSE * (one.rate or 0) >= best]
        return max(close, key=lambda one: (one.quick_rps or 0, one.rate or 0), default=None)

    def _confirm(self, winner: Candidate) -> None:
        """With other arrivals, since the winner was chosen partly for its luck with these."""
        assert winner.sweep and winner.rate
        self._spec = with_values(self._spec, {"sampling.seed": self._spec.sampling.seed + 1})
        best = max(winner.sweep.points, key=lambda point: point.requests_per_second or 0)
        is_by_rate = bool(self._spec.limits.given and not self._asked.concurrencies)
        shares = _CONFIRMED_AT if is_by_rate else _CONFIRMED_AT[:1]
        if self._spec.limits.given and not is_by_rate:
            passed = (point for point in winner.sweep.points if point.within_limits)
            best = max(passed, key=lambda point: point.requests_per_second or 0)
        self._servers[winner.name].close()
        for share in shares:
            loads: dict[str, object] = {"rates": (), "concurrencies": (best.concurrency,)}
            if is_by_rate or not best.concurrency:
                rate = share * winner.rate if is_by_rate else best.offered_rate
                loads = {"rates": (float(f"{rate:.3g}"),), "concurrencies": ()}
            seconds = _CONFIRMATION * self._share(0, 0) / (len(shares) if share == 1 else 1)
            seconds = seconds if self._end < math.inf else _CONFIRMATION * self._asked.time_limit
            if not (
                again := self._sweep(winner.name, self._asked.model_copy(update=loads), seconds)
            ):
                return
            self._confirmation += again.points
            if (rate := carried_rate(again)) and PLATEAU * rate >= share * winner.rate:
                self._confirmed = rate
                return

    def _sweep(
        self,
        name: str,
        asked: LoadSpec,
        seconds: float,
        choose: Callable[[Loads], Iterator[Load]] | None = None,
    ) -> LoadResult | None:
        """None if it failed, was stopped, or had no time."""

        def tell(update: Progress | LoadResult) -> None:
            if isinstance(update, Progress):
                share = (time.monotonic() - self._began) / (self._end - self._began)
                text = update.text if name in update.text else f"{name}. {update.text}"
                self._on_update(Progress(text=text, fraction=min(share, 1) or None))

        if self._stop.is_set() or time.monotonic() >= self._end or not seconds:
            return None
        asked, server = asked.model_copy(update={"time_limit": seconds}), self._servers[name]
        try:
            sweep = run_load_sweep(
                server,
                self._spec,
                asked,
                self._folder,
                stop=self._stop,
                on_update=tell,
                choose=choose,
            )
        except LinkLostError:
            raise
        except DecodescopeError as error:
            self._note(name, failure=str(error))
            return None
        if sweep:
            self._note(name, is_tried=True, failure=sweep.failure)
        return sweep if sweep and not sweep.failure else None

    def _note(self, name: str, **facts: object) -> None:
        self._candidates[name] = self._candidates[name].model_copy(update=facts)
        self._on_update(self._result(is_finished=False))

    def _result(self, is_finished: bool) -> BestConfiguration:
        return BestConfiguration(
            started=self._started,
            limits=self._spec.limits,
            candidates=list(self._candidates.values()),
            winner=winner.name if is_finished and (winner := self._winner()) else None,
            confirmation=self._confirmation,
            confirmed_rps=self._confirmed,
            seconds=time.monotonic() - self._began,
            is_finished=is_finished,
            notes=self._notes,
        )


def _most_possible(look: LoadResult) -> float:
    """Twice what it served, unless more load would miss the limits or bring no more."""
    ended = [point for point in look.points if point.requests_per_second is not None]
    missed = [point for point in ended if not meets_the_limits(point)]
    if lightest := min(missed, key=lambda point: point.concurrency or 0, default=None):
        if lightest.concurrency == 1 and lightest.within_limits is False:
            return 0
        ended = [one for one in ended if (one.concurrency or 0) <= (lightest.concurrency or 0)]
    most = max((point.requests_per_second or 0 for point in ended), default=0)
    return most if lightest or look.capacity_reached else 2 * most
