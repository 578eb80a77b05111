"""Which set-ups an experiment runs, and on which tokens."""

from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from decodescope.analysis.speculation.payoff import lengths_to_check
from decodescope.errors import DecodescopeError
from decodescope.grammar.formats import read_grammar
from decodescope.sampling.samplers import is_sampler_file
from decodescope.session.session import Session
from decodescope.spec.run_spec import Changes, Prompt, RunSpec, Sampling, changed
from decodescope.studies.experiment.sides import same_prompts, same_vocabulary

# The names of `run`'s options, where they are not those of the settings.
_OPTIONS = {
    "grammar_engine": "grammar.engine",
    "grammar_strategy": "grammar.strategy",
    "max_blanks": "grammar.max_blanks",
    "draft": "speculation.draft",
    "max_draft_len": "speculation.max_draft_len",
    "suffix_threshold": "speculation.suffix_threshold",
} | {name: f"sampling.{name}" for name in Sampling.model_fields}
# They change the text itself, which is then no longer the session's.
_OF_THE_TEXT = {
    *("model", "revision", "prompt", "prompts", "system", "raw"),
    *("prefix", "suffix", "fim"),
}
MIN_REQUESTS = 8


class Trust(NamedTuple):
    """The code that the user has agreed to run. A session cannot agree for them."""

    samplers: tuple[str, ...] = ()
    remote_code: bool = False


NO_TRUST = Trust()


class Plan(NamedTuple):
    # The base comes first.
    specs: dict[str, RunSpec]
    forced: bool
    notes: list[str]


def parse_variants(options: list[str]) -> dict[str, Changes]:
    """Each option is NAME=VALUE or NAME=VALUE,VALUE,… Every value is a variant."""
    variants: dict[str, Changes] = {}
    for option in options:
        name, _, values = (part.strip() for part in option.partition("="))
        if not name or not values:
            raise DecodescopeError(
                f"{option} should be a setting and its values, as in top-k=5,50."
            )
        plain = name.removeprefix("--").lower().replace("-", "_")
        for value in (it.strip() for it in values.split(",")):
            changes: Changes = {_OPTIONS.get(plain, plain): value}
            if plain in ("grammar", "draft") and value.lower() == "none":
                changes = {plain.replace("draft", "speculation"): None}
            elif plain == "grammar":
                changes = {f"grammar.{key}": it for key, it in read_grammar(Path(value)).items()}
            elif plain in ("model", "draft"):
                changes |= {"revision" if plain == "model" else "speculation.revision": None}
            elif plain == "concurrency":
                changes |= {"batch_size": value}
            variants[f"{name}={Path(value).name if plain == 'grammar' else value}"] = changes
    return variants


def vary(
    session: Session, variants: dict[str, Changes], free: bool = False, trust: Trust = NO_TRUST
) -> Plan:
    base = _base(session, trust)
    specs = {"the session": base} | {name: changed(base, it) for name, it in variants.items()}
    varied = {name.partition(".")[0] for changes in variants.values() for name in changes}
    if "detail" in varied:
        raise DecodescopeError(
            "A repeat records timing only, so the detail cannot be varied. The session's "
            "Profiler figure is what the probe cost."
        )
    return _plan(session, specs, free or bool(varied & _OF_THE_TEXT))


def draft_lengths(session: Session, trust: Trust = NO_TRUST) -> Plan:
    """Plain decoding is the base, so that each ratio tells whether that length pays."""
    if not session.info.draft:
        raise DecodescopeError(
            "The session had no drafter, so there are no draft lengths to check."
        )
    base = _base(session, trust)
    specs = {
        f"draft length {length}": changed(base, {"speculation.max_draft_len": length})
        for length in lengths_to_check(session)
    }
    return _plan(session, {"no drafts": changed(base, {"speculation": None})} | specs, free=False)


def both_again(sessions: dict[str, Session], trust: Trust = NO_TRUST) -> Plan:
    first, second = sessions.values()
    free = not (same_vocabulary(first, second) and same_prompts(first, second))
    return _plan(first, {name: _base(it, trust) for name, it in sessions.items()}, free)


def _base(session: Session, trust: Trust) -> RunSpec:
    spec = session.info.spec_to_repeat()
    if is_sampler_file(sampler := spec.sampling.sampler) and sampler not in trust.samplers:
        raise DecodescopeError(
            f"The session names the sampler {sampler}, which is code. If you trust it, name it "
            "yourself: with --sampler, or in Set-up."
        )
    return changed(spec, {"trust_remote_code": trust.remote_code})


def _plan(session: Session, specs: dict[str, RunSpec], free: bool) -> Plan:
    count = max(MIN_REQUESTS, *(2 * spec.batch_size for spec in specs.values()))
    if len(rates := {spec.rate for spec in specs.values()}) > 1:
        raise DecodescopeError(
            "A repeat is too short to tell arrival rates apart. Run the set at each rate, and "
            "compare the sessions as they were recorded."
        )
    notes = ["The requests of a trial arrived all at once."] if any(rates) else []
    if len(session.requests) > count:
        notes.append(f"Each trial ran the first {count:,} requests.")
    notes += [
        f"With {name}, the requests filled only {spec.slots} of {spec.batch_size} slots."
        for name, spec in specs.items()
        if spec.slots < spec.batch_size
    ]
    if not free and (reason := _why_not_forced(list(specs.values()))):
        free = True
        notes.append(f"{reason}, so each repeat drew its own.")
    forced = [] if free else _forced_prompts(session, count)
    trials = {name: _trial(spec, forced, count) for name, spec in specs.items()}
    return Plan(trials, bool(forced), notes)


def _why_not_forced(specs: list[RunSpec]) -> str | None:
    if len({(spec.max_tokens, spec.min_tokens, spec.stop) for spec in specs}) > 1:
        return "The set-ups end a text differently"
    drafting = [(spec.speculation, spec.sampling) for spec in specs if spec.speculation]
    if any(it.relaxed or (it.draft != "ngram" and how.temperature) for it, how in drafting):
        return "Sampled or relaxed drafts cannot follow a given text"
    samplings = {(spec.sampling.params, spec.sampling.repetition_penalty) for spec in specs}
    if drafting and len(samplings) > 1:
        return "The sampler's settings decide how much of a text the drafts get right"
    return None


def _forced_prompts(session: Session, count: int) -> list[Prompt]:
    own_rows = enumerate(islice(session.tokens_by_request, count))
    return [
        Prompt(
            ids=tuple(session.prompt_ids(request).tolist()),
            forced=tuple(session.tokens["id"][own].tolist()),
        )
        for request, own in own_rows
        if len(own)
    ]


def _trial(spec: RunSpec, forced: list[Prompt], count: int) -> RunSpec:
    changes: Changes = {"detail": "timing", "rate": None, "prompts": spec.prompts[:count]}
    if spec.speculation:
        changes["speculation.baseline"] = False
    if forced:
        # Copies fill a batch that is larger than the session's.
        prompts = list(islice(cycle(forced), max(len(forced), spec.slots)))
        changes |= {"prompts": prompts, "prompt": "", "system": "", "prefix": None, "suffix": None}
    return changed(spec, changes)
