"""Which set-ups an experiment runs, and on which tokens."""

from pathlib import Path
from typing import Any, NamedTuple

from decodescope.analysis.payoff import lengths_to_check
from decodescope.errors import DecodescopeError
from decodescope.experiments.sides import same_prompts, same_vocabulary
from decodescope.inputs import read_grammar
from decodescope.records import rows_by_request
from decodescope.samplers import is_file
from decodescope.session.memory import Session
from decodescope.spec import Changes, Prompt, RunSpec, Sampling, changed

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
_OF_THE_TEXT = (
    "model",
    "revision",
    "prompt",
    "prompts",
    "system",
    "raw",
    "max_tokens",
    "min_tokens",
)
LEAST_REQUESTS = 8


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
            variants[f"{name}={Path(value).name if plain == 'grammar' else value}"] = changes
    return variants


def vary(
    session: Session, variants: dict[str, Changes], free: bool = False, trust: Trust = NO_TRUST
) -> Plan:
    base = _base(session, trust)
    specs = {"the session": base} | {name: changed(base, it) for name, it in variants.items()}
    free = free or any(name in _OF_THE_TEXT for changes in variants.values() for name in changes)
    return _plan(session, specs, free)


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
    if is_file(sampler := spec.sampling.sampler) and sampler not in trust.samplers:
        raise DecodescopeError(
            f"The session names the sampler {sampler}, which is code. If you trust it, name it "
            "yourself: with --sampler, or in Set-up."
        )
    return changed(spec, {"trust_remote_code": trust.remote_code})


def _plan(session: Session, specs: dict[str, RunSpec], free: bool) -> Plan:
    count = max(LEAST_REQUESTS, *(2 * spec.batch_size for spec in specs.values()))
    notes = []
    if len(session.requests) > count:
        notes.append(f"Each trial ran the first {count:,} requests, all arriving at once.")
    if not free and any(map(_samples_its_drafts, specs.values())):
        free = True
        notes.append("Sampled drafts cannot follow a given text, so each repeat drew its own.")
    trial: dict[str, Any] = {"detail": "timing", "rate": None, "concurrency": None}
    if not free:
        own_rows = enumerate(rows_by_request(session.tokens, len(session.requests))[:count])
        prompts = [
            Prompt(
                ids=tuple(session.prompt_ids(n).tolist()),
                forced=tuple(session.tokens["id"][own].tolist()),
            )
            for n, own in own_rows
            if len(own)
        ]
        trial |= {"prompts": prompts, "prompt": "", "system": "", "prefix": None, "suffix": None}
    trials = {
        name: changed(
            spec,
            {"prompts": spec.prompts[:count]}
            | trial
            | ({"speculation.baseline": False} if spec.speculation else {}),
        )
        for name, spec in specs.items()
    }
    return Plan(trials, not free, notes)


def _samples_its_drafts(spec: RunSpec) -> bool:
    return bool(
        spec.speculation and spec.speculation.draft != "ngram" and spec.sampling.temperature
    )
