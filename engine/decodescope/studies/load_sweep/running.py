"""Runs a load sweep."""

import math
import secrets
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from threading import Event

import numpy as np

from decodescope.analysis.breakdown.prompt_edits import with_opening
from decodescope.analysis.findings import server_faults
from decodescope.backends.backend import Backend
from decodescope.errors import DecodescopeError
from decodescope.formatting import counted, format_duration
from decodescope.presentation.notes import notes
from decodescope.presentation.setup import describe_setup, model_name
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope.spec.arrivals import poisson_times
from decodescope.spec.declaration import LOCAL_BACKEND, Changes
from decodescope.spec.groups.prompts import MAX_PROMPTS, NO_SINGLE_PROMPT, Prompt, with_timestamps
from decodescope.spec.prompt_sets.made_up import BYTES_A_TOKEN, made_up_text
from decodescope.spec.run_spec import MAX_BATCH_SIZE, RunSpec
from decodescope.spec.settings import with_values
from decodescope.spec.timestamps import is_timestamp_column
from decodescope.studies.load_sweep.loads import SEARCHED_CONCURRENCY, Load, Loads
from decodescope.studies.load_sweep.points import (
    around_the_limits,
    has_reached_capacity,
    highest_throughput,
    knee_of,
    measure_point,
)
from decodescope.studies.load_sweep.result import LoadPoint, LoadResult, point_path
from decodescope.studies.load_sweep.spec import LoadSpec
from decodescope.studies.load_sweep.wording import load_name

# The session of the load under way, so that an earlier sweep's stay until this has one of its own.
_RUNNING = "running.h5"
_PROBES, _PROBE_SECONDS = 2, 10
# After so many loads in a row at which everything failed, the server is not just busy.
_BARREN_LOADS = 3
# Of one run's prompts together, all of which are made before it starts.
_MAX_PROMPT_BYTES = 100_000_000


class _Deadline(Event):
    """It is set once its time has come, or the user has pressed Stop."""

    def __init__(self, stop: Event) -> None:
        super().__init__()
        self._stop, self.moment = stop, math.inf

    def is_set(self) -> bool:
        return self._stop.is_set() or time.monotonic() > self.moment


def run_load_sweep(
    backend: Backend,
    spec: RunSpec,
    asked: LoadSpec,
    folder: Path,
    *,
    stop: Event | None = None,
    on_update: Callable[[Progress | LoadResult], None] = lambda update: None,
    choose: Callable[[Loads], Iterator[Load]] | None = None,
) -> LoadResult | None:
    """Each point's session is saved in `folder`. None if it was stopped before the first ended.

    `choose` gives the loads, in place of those that were asked for.
    """
    try:
        return _Sweep(backend, spec, asked, folder, stop or Event(), on_update).run(choose)
    finally:
        (folder / _RUNNING).unlink(missing_ok=True)


def _is_recorded(spec: RunSpec) -> bool:
    first = spec.distinct_prompts[0]
    return spec.keep_cache and bool(first.recorded or first.templated)


class _Sweep:
    def __init__(
        self,
        backend: Backend,
        spec: RunSpec,
        asked: LoadSpec,
        folder: Path,
        stop: Event,
        on_update: Callable[[Progress | LoadResult], None],
    ) -> None:
        self._backend, self._spec, self._asked, self._folder = backend, spec, asked, folder
        self._stop, self._on_update = stop, on_update
        self._started, self._points = datetime.now(UTC), list[LoadPoint]()
        turns = len(spec.distinct_prompts) / sum(not one.follows for one in spec.distinct_prompts)
        self._loads = Loads(self._points, self._seconds_left, turns, spec.think_time)
        self._sent, self._notes = 0, list[str]()
        if turns > 1:
            self._notes.append(
                f"The prompts are conversations of {turns:.1f} turns on average, with "
                f"{spec.think_time:g} s of think time. A rate counts every turn. A concurrency "
                "counts conversations, also while their users think."
            )
        # The time limit counts from the first request, so that loading a model is no part of it.
        self._end: float | None = None
        self._name, self._setup = "", dict[str, str]()
        self._prompts = spec.distinct_prompts
        untimed = [n for n, prompt in enumerate(self._prompts) if prompt.timestamp_ms is None]
        self._is_trace = not asked.input_tokens and not untimed
        columns = (name for prompt in self._prompts for name in prompt.unused)
        if untimed and not asked.concurrencies and any(map(is_timestamp_column, columns)):
            raise DecodescopeError(
                f"{self._prompts[untimed[0]].title(untimed[0])} has no timestamp that can be read, "
                f"so the file cannot be replayed: {len(untimed):,} of its {len(self._prompts):,} "
                f"prompts lack one. {self._prompts[0].timestamp_problem} To search for the "
                "capacity instead, remove the column."
            )
        if self._is_trace:
            self._prompts = tuple(
                sorted(self._prompts, key=lambda prompt: prompt.timestamp_ms or 0)
            )
            self._is_trace = self._prompts[-1].timestamp_ms != self._prompts[0].timestamp_ms
        if spec.speed != 1 and (asked.rates or asked.concurrencies):
            raise DecodescopeError("Both a speed and loads were given. Keep one.")
        # A recording has been seen at its own pace.
        replays = (
            self._is_trace and not asked.searches and not (_is_recorded(spec) and spec.speed == 1)
        )
        self._is_search = not (asked.rates or asked.concurrencies or replays)

    def run(self, choose: Callable[[Loads], Iterator[Load]] | None) -> LoadResult | None:
        for load in choose(self._loads) if choose else self._each_load():
            if self._stop.is_set() or load.seconds <= 0:
                reason = "it was stopped" if self._stop.is_set() else "the time ran out"
                self._notes.append(f"The sweep ended early, since {reason}.")
                break
            try:
                if session := self._run_point(load):
                    self._backend.check_alive()
                    self._take(session)
                    self._check_that_it_still_answers()
                elif not self._points:
                    return None
            except DecodescopeError as error:
                if not self._points:
                    raise
                failure = f"The sweep failed at {load_name(load.rate, load.concurrency)}. {error}"
                return self._result(is_finished=True, failure=failure)
        return self._result(is_finished=True) if self._points else None

    def _check_that_it_still_answers(self) -> None:
        """A server that has died or hangs would pass for one that has reached its capacity."""
        last = self._points[-1]
        if self._backend.name == LOCAL_BACKEND or (last.requests_per_second and not last.errors):
            return
        recent = self._points[-_BARREN_LOADS:]
        if len(recent) == _BARREN_LOADS and all(one.requests_per_second == 0 for one in recent):
            raise DecodescopeError(
                f"No request has succeeded at the last {_BARREN_LOADS} loads. {last.first_error}"
            )
        spec = self._spec_at(Load(1, math.inf, concurrency=1))
        # A recorded request may name a model that the server does not list.
        probe = self._prompts[0] if self._prompts[0].recorded else Prompt(text="Hi")
        probe = probe.model_copy(update={"settings": probe.settings | {"max_tokens": 1}})
        spec = with_values(spec, {"prompts": (probe,) * _PROBES})
        deadline, path = _Deadline(self._stop), self._folder / _RUNNING
        # A slow server may still be on a request that it was told to drop.
        longest_ms = max(point.total_p50_ms or 0 for point in self._points)
        seconds = max(_PROBE_SECONDS, 2 * longest_ms / 1000)
        deadline.moment = time.monotonic() + seconds
        for _ in range(_PROBES):
            session = self._backend.run(spec, path, overwrite=True, stop=deadline)
            is_silent = not session or not len(session.tables["results"])
            if is_silent and longest_ms and not self._stop.is_set():
                raise DecodescopeError(
                    f"The server no longer answers: a short request got nothing in {seconds:.0f} s."
                )
            if not session or session.outcome.status != "failed":
                return
            if HTTPStatus.TOO_MANY_REQUESTS in session.tables["responses"]["status"]:
                return
            # It may still be working off that load.
            self._stop.wait(1)
        assert session
        problem = session.tables["results"]["problem"][-1].decode(errors="ignore")
        raise DecodescopeError(f"The server no longer answers even one request. {problem}")

    def _each_load(self) -> Iterator[Load]:
        if self._is_search:
            is_local = self._backend.name == LOCAL_BACKEND
            most = MAX_BATCH_SIZE if is_local else SEARCHED_CONCURRENCY
            return self._loads.search(self._asked.time_limit, bool(self._spec.limits.given), most)
        if self._asked.rates or self._asked.concurrencies:
            return self._loads.given(self._asked)
        stamps = np.array([prompt.timestamp_ms for prompt in self._prompts], float)
        fitting_ms = 900 * self._asked.time_limit * self._spec.speed
        count = int(np.count_nonzero(stamps - stamps[0] <= fitting_ms))
        self._notes.append(
            f"The file's timestamps were read as spanning {format_duration(np.ptp(stamps))}, and "
            f"{count:,} of its {len(stamps):,} requests fitted the time limit. To give their unit, "
            "name the column timestamp_ms or timestamp_s. To change their pace, give rates."
        )
        return iter([Load(count, self._asked.time_limit)])

    def _seconds_left(self) -> float:
        return self._asked.time_limit if self._end is None else self._end - time.monotonic()

    def _run_point(self, load: Load) -> Session | None:
        deadline, name = _Deadline(self._stop), load_name(load.rate, load.concurrency)

        def watch(update: Progress | Session) -> None:
            if isinstance(update, Progress):
                if self._end is None:
                    self._on_update(update)
                return
            if deadline.moment == math.inf:
                self._end = self._end or time.monotonic() + self._asked.time_limit
                deadline.moment = min(time.monotonic() + load.seconds, self._end)
            done = counted(len(update.tables["results"]), "request")
            share = min(1, 1 - self._seconds_left() / self._asked.time_limit)
            self._on_update(Progress(text=f"At {name}: {done} done", fraction=share))

        path = self._folder / _RUNNING
        return self._backend.run(
            self._spec_at(load), path, overwrite=True, stop=deadline, on_update=watch
        )

    def _spec_at(self, load: Load) -> RunSpec:
        prompts = self._next_prompts(load)
        if load.rate and not self._is_trace:
            # Poisson arrivals, given their number: so a short run has the very rate that it names.
            firsts = np.flatnonzero([not prompt.follows for prompt in prompts])
            times = poisson_times(firsts, load.rate, [self._spec.sampling.seed, len(self._points)])
            turns = np.diff(firsts, append=len(prompts))
            prompts = with_timestamps(prompts, times.repeat(turns).tolist())
        values: Changes = {
            "prompts": tuple(prompts),
            **NO_SINGLE_PROMPT,
            "rate": load.rate,
            "concurrency": load.concurrency,
            "replay": not load.concurrency,
            "detail": "timing",
            "keep_logits": (),
        }
        if self._spec.grammar:
            values["grammar.other_stacks"] = "auto"
        if self._spec.speculation:
            values["speculation.baseline"] = False
        return with_values(self._spec, values)

    def _next_prompts(self, load: Load) -> list[Prompt]:
        tokens, prompts = self._asked.input_tokens, self._prompts
        size = (
            BYTES_A_TOKEN * tokens
            if tokens
            else np.mean([len(prompt.excerpt) for prompt in prompts[:100]])
        )
        count = min(load.requests, MAX_PROMPTS, max(2, int(_MAX_PROMPT_BYTES / max(size, 1))))
        if tokens:
            numbers = range(self._sent, self._sent + count)
            self._sent += count
            return [Prompt(text=made_up_text(n, tokens, self._spec.sampling.seed)) for n in numbers]
        while prompts[count % len(prompts)].follows and count < MAX_PROMPTS:
            count += 1
        # Every run starts from the first, so that they differ only in their load.
        chosen = [prompts[number % len(prompts)] for number in range(count)]
        if _is_recorded(self._spec):
            # A recording that was sent again as it is would be all cache hits.
            openings = [f"{secrets.token_hex(3)}\n" for _ in range(0, count, len(prompts))]
            chosen = [
                with_opening(prompt, openings[number // len(prompts)])
                for number, prompt in enumerate(chosen)
            ]
        if not self._is_trace:
            return chosen
        stamps = np.array([prompt.timestamp_ms for prompt in prompts], float)
        laps, indices = np.divmod(np.arange(count), len(stamps))
        lap_ms = np.ptp(stamps) * len(stamps) / (len(stamps) - 1)
        return with_timestamps(chosen, (stamps[indices] + laps * lap_ms).tolist())

    def _take(self, session: Session) -> None:
        if session.outcome.status in ("failed", "interrupted") and not (
            self._points and session.info.server
        ):
            raise DecodescopeError(session.outcome.message)
        info = session.info
        if not self._points:
            for earlier in self._folder.glob("point-*.h5"):
                earlier.unlink()
            self._name = model_name(info) + (f" ({info.server.title})" if info.server else "")
            self._setup = describe_setup(session)
            del self._setup["Requests"]
        # Each run would say the same with its own counts, so one of each is enough.
        told = [check.message for check in info.checks]
        told += [note for note in notes(session) if note != session.outcome.message]
        for fault in server_faults(session):
            if not any(note.startswith(fault.title) for note in self._notes):
                told.append(f"{fault.title}. {fault.message}")
        self._notes += [note for note in told if note[:40] not in {old[:40] for old in self._notes}]
        (self._folder / _RUNNING).replace(point_path(self._folder, len(self._points)))
        self._points.append(measure_point(session))
        self._on_update(self._result(is_finished=False))

    def _result(self, is_finished: bool, failure: str | None = None) -> LoadResult:
        points = list(self._points)
        sound = points[:-1] if failure and points[-1].errors else points
        is_reached, (within, over) = (
            has_reached_capacity(sound),
            around_the_limits(sound, self._is_search),
        )
        return LoadResult(
            started=self._started,
            name=self._name,
            setup=self._setup,
            limits=self._spec.limits,
            is_finished=is_finished,
            failure=failure,
            points=points,
            capacity_rps=highest_throughput(points) if is_reached or self._is_search else None,
            capacity_reached=is_reached,
            max_rate_within_limits=within,
            min_rate_over_limits=over,
            knee=knee_of(sound),
            notes=[*self._loads.notes, *self._notes],
        )
