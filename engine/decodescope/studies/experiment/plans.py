"""Which set-ups an experiment runs, and on which tokens."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.speculation.payoff import lengths_to_check
from decodescope.analysis.tokens.distortion import known_masks
from decodescope.backends.launch.command import Configuration
from decodescope.errors import DecodescopeError
from decodescope.session.session import Session
from decodescope.spec.arrivals import arrival_times
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.prompts import MAX_PROMPTS, Prompt, with_timestamps
from decodescope.spec.own_settings import STAGE_KEYS, values_of, without_own
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import PROMPT_FIELDS, SETTINGS, key_named, with_values
from decodescope.spec.trust import Trust
from decodescope.studies.experiment.result import MODEL_KEYS
from decodescope.studies.experiment.sides import same_prompts, same_vocabulary

MIN_REQUESTS = 8
_LONGEST_ARRIVALS_MS = 60_000
_NO_RATES = (
    "A sweep gives all sides the same arrivals. To compare rates, run a load sweep, "
    "or compare the sessions as they were recorded."
)
_TIMING_ONLY = (
    "A sweep records timing only. The session's Profiler share shows what the full detail costs."
)
_NO_LIMITS = "A latency limit judges a run, and changes nothing in it."
# The settings that a repeat sets for itself, each with the reason.
_NOT_IN_A_REPEAT = {
    **dict.fromkeys(("rate", "replay", "speed"), _NO_RATES),
    "detail": _TIMING_ONLY,
    "keep_logits": _TIMING_ONLY,
    "grammar.other_stacks": ("A sweep does not time other serving stacks. Vary like=… for that."),
    "speculation.baseline": ("A sweep makes no pass without speculation. Vary draft=none for one."),
    **dict.fromkeys(("limits", "limits.ttft_ms", "limits.tpot_ms", "limits.itl_ms"), _NO_LIMITS),
}


NO_TRUST = Trust()


class Plan(NamedTuple):
    # The base comes first.
    specs: dict[str, RunSpec]
    forced: bool
    notes: list[str]
    # No token can be forced on a server. There each request keeps its seed and is cut to one length
    # on all sides, and one set-up runs twice, as a control.
    equal_lengths: bool = False
    rejection_rate: float | None = None
    # The session, and the variants whose models are to read its tokens beside the base's.
    session: Session | None = None
    other_models: Sequence[str] = ()
    # Whether each side is to answer every prompt, and whether a finding gave the variants.
    is_about_answers: bool = False
    is_from_a_finding: bool = False
    traffic: "TrafficPlan | None" = None


class TrafficPlan(NamedTuple):
    """All sides get the session's own traffic, each time on a cold cache."""

    # The server that each side starts. With none, they share one that is running.
    commands: Mapping[str, Configuration]
    # What was done to a side's prompts, in words.
    edits: Mapping[str, str] = {}
    # The metric that a finding's cure is to improve.
    aim: str | None = None


def parse_variants(options: list[str]) -> dict[str, Changes]:
    """Each option is NAME=VALUE or NAME=VALUE,VALUE,… Every value is a variant."""
    variants: dict[str, Changes] = {}
    for option in options:
        name, _, values = (part.strip() for part in option.partition("="))
        if not name or not values:
            raise DecodescopeError(
                f"{option} should be a setting and its values, as in top-k=5,50."
            )
        key = key_named(name)
        if key.endswith("trust_remote_code"):
            raise DecodescopeError(f"{name} cannot be varied. Give it as an option of its own.")
        is_file = key in SETTINGS and SETTINGS[key].setting.from_file
        for value in map(str.strip, values.split(",")):
            # A result gets shared, so it names a file without its folder where that is enough.
            has_folder = is_file or value.lower().endswith(".gguf")
            label = f"{name}={Path(value).name if has_folder else value}"
            variants[f"{name}={value}" if label in variants else label] = {key: value}
    return variants


def vary(
    session: Session,
    variants: dict[str, Changes],
    free: bool = False,
    trust: Trust = NO_TRUST,
    answers: bool = False,
) -> Plan:
    """With `answers`, each side writes its own text for every prompt of the session."""
    for name, changes in variants.items():
        if reasons := [_NOT_IN_A_REPEAT[key] for key in changes if key in _NOT_IN_A_REPEAT]:
            raise DecodescopeError(f"{name} cannot be varied. {reasons[0]}")
    base = session.spec_to_repeat()
    specs, notes = {"the session": base}, []
    for name, changes in variants.items():
        spec = changed(base, changes)
        if "batch_size" in changes and spec.concurrency and spec.concurrency < spec.slots:
            notes.append(
                f"With {name}, the concurrency was raised to {spec.slots} to fill the batch."
            )
            spec = with_values(spec, {"concurrency": spec.slots})
        specs[name] = spec
    varied = {key for changes in variants.values() for key in changes}
    has_other_text = any(SETTINGS[key].setting.chooses for key in varied & set(SETTINGS))
    # A sampler file that the user has typed as a variant is one that they have named.
    named = [changes.get("sampling.sampler", "") for changes in variants.values()]
    trust = trust._replace(samplers=[*trust.samplers, *named])
    plan = _plan(session, specs, free or has_other_text or answers, trust, notes, answers)
    other_models = [name for name, changes in variants.items() if MODEL_KEYS & changes.keys()]
    return plan._replace(session=session, other_models=other_models, is_about_answers=answers)


def try_finding(session: Session, finding: Finding, trust: Trust = NO_TRUST) -> Plan:
    plan = vary(session, finding.variants or {}, trust=trust, answers=finding.changes_text)
    return plan._replace(is_from_a_finding=True)


def check_ran_on_a_server(session: Session) -> None:
    if not session.info.server:
        raise DecodescopeError("The session did not run on a server. Run it there first.")


def same_traffic(session: Session, specs: dict[str, RunSpec], traffic: TrafficPlan) -> Plan:
    check_ran_on_a_server(session)
    return _plan(session, specs, True, NO_TRUST, runs_all=True)._replace(traffic=traffic)


def draft_lengths(session: Session, free: bool = False, trust: Trust = NO_TRUST) -> Plan:
    """Plain decoding is the base, so that each ratio tells whether that length pays."""
    if not session.info.draft:
        raise DecodescopeError(
            "The session had no drafter, so there are no draft lengths to check."
        )
    base = session.spec_to_repeat()
    specs = {
        f"draft length {length}": changed(base, {"speculation.max_draft_len": length})
        for length in lengths_to_check(session)
    }
    return _plan(
        session, {"no speculation": changed(base, {"speculation": None})} | specs, free, trust
    )


def both_again(sessions: dict[str, Session], trust: Trust = NO_TRUST) -> Plan:
    first, second = sessions.values()
    are_served = first.info.server and second.info.server
    free = not ((are_served or same_vocabulary(first, second)) and same_prompts(first, second))
    specs = {name: session.spec_to_repeat() for name, session in sessions.items()}
    plan = _plan(first, specs, free, trust)
    return plan._replace(session=first, other_models=[] if free else list(sessions)[1:])


def _plan(
    session: Session,
    specs: dict[str, RunSpec],
    free: bool,
    trust: Trust,
    remarks: Sequence[str] = (),
    runs_all: bool = False,
) -> Plan:
    if len({spec.rate for spec in specs.values() if spec.is_open_loop}) > 1:
        raise DecodescopeError(_NO_RATES)
    count = MAX_PROMPTS if runs_all else max(MIN_REQUESTS, *map(_needed, specs.values()))
    notes = list(remarks)
    if len(session.requests) > count:
        notes.append(f"Each repeat ran the first {count:,} requests.")
    if session.info.server:
        # The other side of a comparison may run here, and so may run code.
        trials = {name: _trial(trust.applied_to(spec), {}, count) for name, spec in specs.items()}
        return _plan_for_a_server(session, trials, free, notes)
    for name, spec in specs.items():
        size = spec.batch_size or spec.automatic_batch_size
        if spec.slots < size and not spec.is_open_loop:
            notes.append(f"With {name}, the requests filled only {spec.slots} of {size} slots.")
    if not free and (reason := _why_not_forced(list(specs.values()))):
        free = True
        notes.append(f"{reason}, so each repeat generated its own text.")
    forced = {} if free else _forced_prompts(session, count)
    trials = {name: trust.applied_to(_trial(spec, forced, count)) for name, spec in specs.items()}
    return Plan(trials, bool(forced), notes)


def _needed(spec: RunSpec) -> int:
    """How many requests carry its load: two batches of conversations, or the first minute's."""
    if spec.is_open_loop:
        return bisect(_conversation_starts(spec), _LONGEST_ARRIVALS_MS)
    wanted = max(MIN_REQUESTS, 2 * (spec.batch_size or 1), 2 * (spec.concurrency or 1))
    firsts = [number for number, prompt in enumerate(spec.prompts) if not prompt.follows]
    return firsts[wanted] if wanted < len(firsts) else max(wanted, len(spec.prompts))


def _conversation_starts(spec: RunSpec) -> list[float]:
    """For each request, when the first turn of its conversation is due."""
    return list(np.fmax.accumulate(arrival_times(spec)).tolist())


def _plan_for_a_server(
    session: Session, trials: dict[str, RunSpec], free: bool, notes: list[str]
) -> Plan:
    counts = {len(spec.all_prompts) for spec in trials.values()}
    if free or len(counts) > 1 or _end_differently(list(trials.values())):
        return Plan(trials, False, notes)
    known = known_masks(session)
    rate = known.rejections / known.draws if known and known.rejections is not None else None
    return Plan(trials, False, notes, equal_lengths=True, rejection_rate=rate)


def _end_differently(specs: list[RunSpec]) -> bool:
    return len({(_values(spec, "max_tokens", "min_tokens"), spec.stop) for spec in specs}) > 1


def _why_not_forced(specs: list[RunSpec]) -> str | None:
    if _end_differently(specs):
        return "The configurations stop generating at different points"
    drafting = [(spec.speculation, spec) for spec in specs if spec.speculation]
    if any(
        drafter.relaxed
        or (drafter.draft != "ngram" and any(values_of(spec, "sampling.temperature")))
        for drafter, spec in drafting
    ):
        return "Sampled or relaxed drafts cannot follow a given text"
    samplings = {_values(spec, *STAGE_KEYS) for spec in specs}
    if drafting and len(samplings) > 1:
        return "The sampler's settings affect how many draft tokens are accepted"
    return None


def _values(spec: RunSpec, *keys: str) -> tuple[frozenset[object], ...]:
    return tuple(frozenset(values_of(spec, key)) for key in keys)


def _forced_prompts(session: Session, count: int) -> dict[int, Prompt]:
    """By request."""
    return {
        request: Prompt(
            ids=tuple(session.prompt_ids(request).tolist()),
            forced=tuple(session.tokens["id"][own].tolist()),
        )
        for request, own in enumerate(islice(session.tokens_by_request, count))
        if len(own)
    }


def _trial(spec: RunSpec, forced: dict[int, Prompt], count: int) -> RunSpec:
    changes: Changes = {"detail": "timing"}
    prompts = list(spec.all_prompts[:count])
    if spec.is_open_loop:
        # As timestamps, so that they stay the same with fewer requests, and under another seed.
        prompts = with_timestamps(prompts, _conversation_starts(spec)[:count])
        changes |= {"rate": None, "replay": True, "speed": 1, "batch_size": spec.batch_size}
    if spec.prompts or spec.is_open_loop:
        changes["prompts"] = prompts
    if spec.grammar:
        changes["grammar.other_stacks"] = "auto"
    if spec.speculation:
        changes["speculation.baseline"] = False
    if forced:
        own = dict(enumerate(without_own(prompts, PROMPT_FIELDS)))
        prompts = [
            prompt.model_copy(
                update=own[request].model_dump(include={"settings", "timestamp_ms", "follows"})
            )
            if request in own
            else prompt
            for request, prompt in forced.items()
        ]
        if not spec.is_open_loop:
            # Copies fill a batch that is larger than the session's.
            prompts = list(islice(cycle(prompts), max(len(prompts), spec.slots)))
        changes |= {"prompts": prompts, "system": ""}
    return changed(spec, changes)
