"""Which set-ups an experiment runs, and on which tokens."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from decodescope.analysis.findings.finding import Finding
from decodescope.analysis.speculation.payoff import lengths_to_check
from decodescope.analysis.tokens.distortion import known_masks
from decodescope.errors import DecodescopeError
from decodescope.session.session import Session
from decodescope.spec.declaration import Changes
from decodescope.spec.groups.prompts import MAX_PROMPTS, Prompt
from decodescope.spec.own_settings import STAGE_KEYS, values_of, without_own
from decodescope.spec.resolving import changed
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import PROMPT_FIELDS, SETTINGS, key_named, with_values
from decodescope.spec.trust import Trust
from decodescope.studies.experiment.sides import same_prompts, same_vocabulary

MIN_REQUESTS = 8
# Those that choose the weights, or the arithmetic by which they give logits.
MODEL_KEYS = frozenset(
    {
        *("model", "revision", "random_weights", "dtype", "device", "runtime"),
        *("gpu_layers", "flash_attention", "kv_cache_type"),
    }
)
_NO_RATES = (
    "A sweep's runs are too short to compare arrival rates. Use `decodescope load --rates`, or "
    "compare the sessions as they were recorded."
)
_TIMING_ONLY = (
    "A sweep records timing only. The session's Profiler share shows what the full detail costs."
)
_NO_LIMITS = "A sweep does not check latency limits. Give them to `decodescope report`."
# The settings that a repeat sets for itself, each with the reason.
_NOT_IN_A_REPEAT = {
    **dict.fromkeys(("rate", "replay"), _NO_RATES),
    "detail": _TIMING_ONLY,
    "keep_logits": _TIMING_ONLY,
    "grammar.other_stacks": (
        "A sweep does not time other serving stacks. Use --vary like=... for that."
    ),
    "speculation.baseline": (
        "A sweep makes no pass without speculation. Use --vary draft=none for one."
    ),
    **dict.fromkeys(("limits", "limits.ttft_ms", "limits.tpot_ms"), _NO_LIMITS),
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
    base = _base(session)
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


def draft_lengths(session: Session, free: bool = False, trust: Trust = NO_TRUST) -> Plan:
    """Plain decoding is the base, so that each ratio tells whether that length pays."""
    if not session.info.draft:
        raise DecodescopeError(
            "The session had no drafter, so there are no draft lengths to check."
        )
    base = _base(session)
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
    plan = _plan(first, {name: _base(session) for name, session in sessions.items()}, free, trust)
    return plan._replace(session=first, other_models=[] if free else list(sessions)[1:])


def _base(session: Session) -> RunSpec:
    spec = session.info.spec_to_repeat()
    if spec.is_open_loop and not spec.batch_size and not session.info.server:
        # A trial's requests arrive at once, and would fill a batch that the rate never did.
        return with_values(spec, {"batch_size": int(session.steps["batch"].max(initial=1))})
    return spec


def _plan(
    session: Session,
    specs: dict[str, RunSpec],
    free: bool,
    trust: Trust,
    remarks: Sequence[str] = (),
    runs_all: bool = False,
) -> Plan:
    if len({spec.rate for spec in specs.values()}) > 1:
        raise DecodescopeError(_NO_RATES)
    least = MAX_PROMPTS if runs_all else MIN_REQUESTS
    if session.info.server:
        # The other side of a comparison may run here, and so may run code.
        specs = {name: trust.applied_to(spec) for name, spec in specs.items()}
        return _plan_for_a_server(session, specs, free, list(remarks), least)
    sizes = {name: spec.batch_size or spec.automatic_batch_size for name, spec in specs.items()}
    count = max(least, 2 * max(sizes.values()))
    notes = list(remarks)
    if session.info.spec.is_open_loop:
        notes.append("In each repeat, the requests arrived all at once.")
    if len(session.requests) > count:
        notes.append(f"Each repeat ran the first {count:,} requests.")
    notes += [
        f"With {name}, the requests filled only {spec.slots} of {sizes[name]} slots."
        for name, spec in specs.items()
        if spec.slots < sizes[name]
    ]
    if not free and (reason := _why_not_forced(list(specs.values()))):
        free = True
        notes.append(f"{reason}, so each repeat generated its own text.")
    forced = {} if free else _forced_prompts(session, count)
    trials = {name: trust.applied_to(_trial(spec, forced, count)) for name, spec in specs.items()}
    return Plan(trials, bool(forced), notes)


def _plan_for_a_server(
    session: Session, specs: dict[str, RunSpec], free: bool, notes: list[str], least: int
) -> Plan:
    count = max(least, *(2 * (spec.concurrency or 1) for spec in specs.values()))
    if session.info.spec.is_open_loop:
        notes.append("In each repeat, the requests were sent one at a time.")
    if len(session.requests) > count:
        notes.append(f"Each repeat ran the first {count:,} requests.")
    trials = {name: _trial(spec, {}, count) for name, spec in specs.items()}
    counts = {len(spec.all_prompts) for spec in trials.values()}
    if free or len(counts) > 1 or _end_differently(list(specs.values())):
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
    changes: Changes = {"detail": "timing", "rate": None, "replay": False}
    if spec.prompts:
        changes["prompts"] = spec.prompts[:count]
    if spec.grammar:
        changes["grammar.other_stacks"] = "auto"
    if spec.speculation:
        changes["speculation.baseline"] = False
    if forced:
        # Copies fill a batch that is larger than the session's.
        own = dict(enumerate(without_own(spec.prompts[:count], PROMPT_FIELDS)))
        prompts = [
            prompt.model_copy(update={"settings": own[request].settings})
            if request in own
            else prompt
            for request, prompt in forced.items()
        ]
        prompts = list(islice(cycle(prompts), max(len(prompts), spec.slots)))
        changes |= {"prompts": prompts, "system": ""}
    return changed(spec, changes)
