"""Runs a plan's set-ups in turn, again and again."""

import secrets
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from decodescope.analysis.breakdown.prompt_edits import with_opening
from decodescope.analysis.requests.latency import ended_well, output_lengths
from decodescope.backends.backend import Backend
from decodescope.backends.launch.command import as_shown
from decodescope.backends.launch.launcher import LaunchedServer, Launcher
from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError, ServerEndedError
from decodescope.session.info import Progress
from decodescope.session.session import Session
from decodescope.spec.declaration import SERVER_BACKEND, Changes
from decodescope.spec.groups.prompts import NO_SINGLE_PROMPT
from decodescope.spec.own_settings import SEED_KEY
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import with_values
from decodescope.studies.answers.agreement import measure_agreement
from decodescope.studies.answers.result import Agreement
from decodescope.studies.experiment.intervals import lacks_power
from decodescope.studies.experiment.metrics import METRICS
from decodescope.studies.experiment.plans import Plan
from decodescope.studies.experiment.ratios import Measured, failed_variant, judge_sides
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.sides import check_has_decode_steps, same_vocabulary
from decodescope.studies.experiment.traffic import TrafficLog

# Unless the repeats are given. The end depends on the time and the noise, never on a verdict.
MIN_REPEATS, MAX_REPEATS, SECONDS, SECONDS_IF_NOISY = 5, 200, 60, 180
_CONTROL = "the control"
# Servers that are slow to start get fewer repeats, and several of them from each start.
_FEWEST_REPEATS, _LONGEST_SECONDS, _MOST_IN_A_ROW = 4, 600, 3


def run_experiment(
    backend: Backend,
    plan: Plan,
    repeats: int | None = None,
    *,
    own_backends: Mapping[str, Backend] | None = None,
    stop: Event | None = None,
    on_update: Callable[[Progress], None] = lambda update: None,
) -> ExperimentResult | None:
    """After a stop it gives the repeats that were whole, or None if there was none."""
    if repeats is not None and repeats < 1:
        raise DecodescopeError("repeats should be 1 or more.")
    repeats = repeats or (1 if plan.is_about_answers else None)
    specs = dict(plan.specs)
    backends = dict.fromkeys(specs, backend) | dict(own_backends or {})
    if plan.equal_lengths:
        on_update(Progress(text="Finding the length of each output"))
        if not (specs := _at_equal_lengths(specs, backends, stop)):
            return None
        last = list(specs)[-1]
        specs[_CONTROL], backends[_CONTROL] = specs[last], backends[last]
    return _Trials(plan, specs, backends, stop, on_update).run(repeats)


def run_launched(
    launcher: Launcher, plan: Plan, repeats: int | None = None, **controls: Any
) -> ExperimentResult | None:
    """For a plan whose sides each start a server. None is left running."""
    assert plan.traffic
    own = {name: LaunchedServer(launcher, side) for name, side in plan.traffic.commands.items()}
    with launcher:
        return run_experiment(next(iter(own.values())), plan, repeats, own_backends=own, **controls)


@dataclass
class _Trials:
    """An experiment under way: a trial of each side in turn, until it has repeats enough."""

    plan: Plan
    specs: dict[str, RunSpec]
    backends: dict[str, Backend]
    stop: Event | None
    on_update: Callable[[Progress], None]

    def __post_init__(self) -> None:
        self.names, self.notes = list(self.specs), list(self.plan.notes)
        self.sides: dict[str, Measured] = {}
        self.agreements: dict[str, Agreement] = {}
        # By its name, why each server that we started could not go on.
        self.failures: dict[str, str] = {}
        self._started = time.monotonic()

    def run(self, repeats: int | None) -> ExperimentResult | None:
        repeat, in_a_row, done, order = 0, 1, 0.0, self.names.copy()
        while done < 1 and (len(self.names) > 1 or not repeat):
            seconds = []
            for name, own in product(order, range(repeat, repeat + in_a_row)):
                if name not in self.names:
                    continue
                self.on_update(Progress(text=f"Repeat {own + 1}: {name}", fraction=done))
                began = time.monotonic()
                try:
                    if not self._measure(name, own):
                        return self._judged() if repeat else None
                except DecodescopeError as error:
                    if repeat and not isinstance(error, ServerEndedError):
                        return self._judged(f"{name} broke down in repeat {own + 1}. {error}")
                    self._leave_out(name, error)
                    continue
                seconds.append(time.monotonic() - began)
                # Loading is no part of the time allowed.
                self._started = time.monotonic() if len(self.sides) == 1 else self._started
            if not repeat:
                # Now, so that a stop leaves it in the result. Nor is this part of the time allowed.
                paused = time.monotonic()
                self._measure_agreements()
                self._started += time.monotonic() - paused
            # Each order and its reverse, so that a steady drift cancels.
            repeat, order = repeat + in_a_row, order[::-1]
            done = repeat / repeats if repeats else self._share_done(repeat)
            if repeat == 1:
                in_a_row = self._repeats_from_a_start(seconds)
            in_a_row = min(in_a_row, (repeats or MAX_REPEATS) - repeat)
        return self._judged()

    def _repeats_from_a_start(self, seconds: list[float]) -> int:
        """So many that they take as long as the start. `seconds` are of trials with theirs."""
        start = max((self.backends[name].return_seconds for name in self.names), default=0)
        trial = max(max(seconds, default=0) - start, 0.001)
        return int(np.clip(start / trial, 1, _MOST_IN_A_ROW))

    def _measure(self, name: str, repeat: int) -> bool:
        """Runs one trial of a side. False if it was stopped."""
        if self.plan.traffic:
            return self._send_the_traffic(name, repeat)
        draw = 0 if self.plan.forced or self.plan.equal_lengths else repeat
        session = run_trial(self.backends[name], self.specs[name], draw, self.stop, not repeat)
        if not session:
            return False
        if not self.plan.is_about_answers:
            check_has_decode_steps(session, name)
        has_a_server = any(backend.name == SERVER_BACKEND for backend in self.backends.values())
        self.sides.setdefault(name, Measured(name, session, has_a_server, [], [])).add(session)
        return True

    def _send_the_traffic(self, name: str, repeat: int) -> bool:
        assert self.plan.traffic
        backend, spec = self.backends[name], self.specs[name]
        # The cache of a server that is running holds the earlier trials, unless ours begin anew.
        # That could change an answer, so two further trials are left as they are.
        is_shared, session = not self.plan.traffic.commands, None
        if not is_shared or repeat < 2:
            if not (session := run_trial(backend, spec, 0, self.stop, is_first=False)):
                return False
            side = self.sides.setdefault(name, Measured(name, session, True, [], [], TrafficLog()))
            assert side.traffic
            side.traffic.note_answers(session)
        if is_shared:
            opening = f"{secrets.token_hex(3)}\n"
            prompts = tuple(with_opening(prompt, opening) for prompt in spec.prompts)
            session = run_trial(
                backend, with_values(spec, {"prompts": prompts}), 0, self.stop, False
            )
        if session:
            self.sides[name].add(session)
        return bool(session)

    def _leave_out(self, name: str, error: DecodescopeError) -> None:
        """Goes on without a side that cannot run, unless the comparison needs it."""
        if isinstance(error, ServerEndedError) and len(self.names) > 1:
            self.failures[name] = str(error)
        elif name == self.names[0] or len(self.names) == 2 or self.plan.equal_lengths:
            raise DecodescopeError(f"With {name}: {error}") from error
        else:
            self.notes.append(f"{name} was left out. {error}")
        self.names.remove(name)

    def _share_done(self, repeats: int) -> float:
        is_noisy = _is_too_noisy([self.sides[name] for name in self.names])
        seconds = time.monotonic() - self._started
        by_time = seconds / (SECONDS_IF_NOISY if is_noisy else SECONDS)
        share = max(min(by_time, repeats / MIN_REPEATS), repeats / MAX_REPEATS)
        if self.plan.traffic:
            return max(share, min(seconds / _LONGEST_SECONDS, repeats / _FEWEST_REPEATS))
        return share

    def _measure_agreements(self) -> None:
        """Compares the plan's other models with the base, or notes why it cannot."""
        text, base = self.plan.session, self.sides[self.names[0]].session
        if not text or not isinstance(engine := self.backends[self.names[0]], Engine):
            return
        specs = {}
        for name in self.plan.other_models:
            if name not in self.sides or (other := self.sides[name].session).info.server:
                continue
            if same_vocabulary(text, base) and same_vocabulary(text, other):
                specs[name] = other.info.spec
            else:
                self.notes.append(f"{name} has another vocabulary, so there is no KL divergence.")
        if not specs:
            return
        try:
            self.agreements = measure_agreement(
                engine, text, base.info.spec, specs, self.stop, self.on_update
            )
        except DecodescopeError as error:
            self.notes.append(f"The KL divergence was not measured. {error}")

    def _judged(self, failure: str | None = None) -> ExperimentResult:
        plan, control = self.plan, self.sides.get(_CONTROL)
        compared = [self.sides[name] for name in self.names if name != _CONTROL]
        tries_a_patch = plan.is_from_a_finding and plan.is_about_answers
        failed = [failed_variant(name, problem) for name, problem in self.failures.items()]
        result = judge_sides(compared, plan.forced, self.notes, control, tries_a_patch, failed)
        variants = [
            variant.model_copy(
                update={"agreement": self.agreements.get(variant.name)} | self._how(variant.name)
            )
            for variant in result.variants
        ]
        return result.model_copy(
            update={
                "base": result.base.model_copy(update=self._how(result.base.name)),
                "aim": plan.traffic and plan.traffic.aim,
                "limits": self.specs[self.names[0]].limits,
                "variants": variants,
                "failure": failure,
                "left_out": [name for name in self.specs if name not in self.names],
                "rejection_rate": plan.rejection_rate,
                "is_about_answers": plan.is_about_answers,
            }
        )

    def _how(self, name: str) -> dict[str, str | None]:
        """What a user does to get this side."""
        if not (traffic := self.plan.traffic):
            return {}
        side = traffic.commands.get(name)
        return {"command": side and as_shown(side.words), "edit": traffic.edits.get(name)}


def _is_too_noisy(sides: list[Measured]) -> bool:
    """Whether the repeats so far could miss a slower TPOT or throughput."""
    base, *others = (
        {
            name: np.array([means.get(name, 1) for means in side.means])
            for name in ("tpot", "throughput")
        }
        for side in sides
    )
    return len(sides[0].means) >= MIN_REPEATS and any(
        lacks_power(base[name], other[name], 2 * len(METRICS) * len(others))
        for other in others
        for name in base
    )


def _at_equal_lengths(
    specs: dict[str, RunSpec], backends: Mapping[str, Backend], stop: Event | None
) -> dict[str, RunSpec]:
    """Each request is cut to its shortest output on any side. Empty if it was stopped."""
    has_grammar = any(spec.grammar for spec in specs.values())
    lengths: list[int] = []
    is_unseeded = False
    # A side with no grammar goes last, and is held to the others' length if the server can.
    for name, spec in sorted(specs.items(), key=lambda side: not side[1].grammar):
        if lengths and has_grammar and not spec.grammar:
            specs[name] = spec = with_values(spec, {"min_tokens": spec.max_tokens})
        try:
            session = run_trial(backends[name], _cut_to(spec, lengths), 0, stop)
        except DecodescopeError as error:
            raise DecodescopeError(f"With {name}: {error}") from error
        if not session:
            return {}
        # A request that failed shows no length.
        limits = lengths or [
            session.spec_of(one).max_tokens for one in range(len(session.requests))
        ]
        lengths = np.where(ended_well(session), output_lengths(session).clip(1), limits).tolist()
        is_unseeded |= bool(session.requests["is_unseeded"].any())
    if is_unseeded:
        # Each repeat then draws another text, which must not end sooner.
        specs = {
            name: spec if spec.grammar else with_values(spec, {"min_tokens": spec.max_tokens})
            for name, spec in specs.items()
        }
    return {name: _cut_to(spec, lengths) for name, spec in specs.items()}


def _cut_to(spec: RunSpec, lengths: list[int]) -> RunSpec:
    if not lengths:
        return spec
    prompts = tuple(
        prompt.model_copy(update={"settings": _with_limit(prompt.settings, length)})
        for prompt, length in zip(spec.all_prompts, lengths, strict=True)
    )
    return with_values(spec, NO_SINGLE_PROMPT | {"prompts": prompts})


def _with_limit(settings: Changes, length: int) -> Changes:
    least = {"min_tokens": min(settings["min_tokens"], length)} if "min_tokens" in settings else {}
    return settings | least | {"max_tokens": length}


def run_trial(
    backend: Backend, spec: RunSpec, repeat: int, stop: Event | None, is_first: bool = True
) -> Session | None:
    """Free runs draw other texts in each repeat, so that the interval covers those too."""
    trial = changed(spec, {SEED_KEY: spec.sampling.seed_of(repeat * len(spec.all_prompts))})
    # That seed is ours, so a server gets it only if it would have got the first.
    trial = with_values(trial, {"left_to_stack": spec.left_to_stack})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        session = backend.run(trial, Path(folder, "trial.h5"), stop=stop)
    if not session or session.outcome.status == "stopped":
        return None
    backend.check_alive()
    results = session.tables["results"]
    problems = results["problem"][results["finish_reason"] == b"error"]
    # A server that begins to fail in a later repeat is a result, and so are some failed requests.
    has_failed = session.outcome.status == "failed" and (is_first or not len(problems))
    if has_failed or (len(problems) and spec.all_prompts[0].forced):
        raise DecodescopeError(session.outcome.message or problems[0].decode(errors="ignore"))
    return session
