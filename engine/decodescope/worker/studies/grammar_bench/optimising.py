"""Optimises a GBNF for one engine: times it, searches for rewrites, and checks the outcome.

Each of those three stages has the time limit to itself.
"""

import math
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.formatting import listed
from decodescope.grammar.engines import why_unusable
from decodescope.grammar.gbnf.optimiser.editing import misread_rules, patched
from decodescope.grammar.gbnf.optimiser.shapes import items_within
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.rules import Token
from decodescope.studies.grammar_bench.contract import (
    GrammarBenchResult,
    GrammarBenchSpec,
    KeptRewrite,
    Optimised,
    OwnRun,
    SampleText,
)
from decodescope.worker.job import EngineJob
from decodescope.worker.studies.grammar_bench import analyses
from decodescope.worker.studies.grammar_bench.analyst import ANALYSIS_SHARE, Analyst
from decodescope.worker.studies.grammar_bench.budget import Budget
from decodescope.worker.studies.grammar_bench.figures import (
    bench_result,
    engine_result,
    find_active_rules,
    notes_on_rules,
    rule_shares,
)
from decodescope.worker.studies.grammar_bench.race import Race, Timed, masks_in_common
from decodescope.worker.studies.grammar_bench.rewrite_search import RewriteSearch
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox
from decodescope.worker.studies.grammar_bench.sequences import (
    TokenSequence,
    encoded,
    replay_task,
    text_of,
)
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

# Every rewrite is timed on these, so they are few.
_TIMED_TOKENS, _TIMED_WALKS = 160, 4
_WALKS = 40
_CHECK_SECONDS = 4
_DISAGREES = "accepts different texts under the rewritten grammar"


class _Proof(NamedTuple):
    """At how many positions two grammars were seen to agree, or how they did not."""

    masks: int = 0
    characters: int = 0
    problem: str = ""


def optimise(
    spec: GrammarBenchSpec, vocabulary: Vocabulary, job: EngineJob, checks_result: bool = True
) -> GrammarBenchResult:
    """The last stage is not needed where only the gains are wanted, and not the new grammar."""
    grammar, name = spec.grammar, next(iter(spec.engines), spec.grammar.chosen_engine)
    rules = parse_gbnf(grammar.text)
    if any(isinstance(item, Token) for body in rules.values() for item in items_within(body)):
        raise DecodescopeError("A grammar that refers to tokens cannot be optimised.")
    if reason := why_unusable(name, grammar.format):
        raise DecodescopeError(reason)
    with (
        Analyst(spec.limits.memory_bytes, job.stop) as analyst,
        Sandbox(name, vocabulary, spec.limits, job.stop) as sandbox,
    ):
        return _optimise(spec, vocabulary, job, analyst, sandbox, checks_result)


def _optimise(
    spec: GrammarBenchSpec,
    vocabulary: Vocabulary,
    job: EngineJob,
    analyst: Analyst,
    sandbox: Sandbox,
    checks_result: bool,
) -> GrammarBenchResult:
    grammar, name, limit = spec.grammar, sandbox.name, spec.limits.seconds
    job.progress("Preparing the tokens")
    run = spec.run_on(name)
    fed = _timed_sequences(spec, run, vocabulary, analyst)
    task = replay_task(grammar, run, fed, vocabulary) if run else _task(spec, fed)

    job.progress(f"Timing the grammar on {name}")
    first = Race(sandbox, task, Budget(math.inf)).time(grammar.text)
    active = find_active_rules(
        analyst, limit * ANALYSIS_SHARE, grammar, [first.trial], fed, vocabulary
    )

    def costliest_rules(timed: Timed, seconds: float) -> list[str]:
        in_timed = active
        if timed is not first:
            rewritten = grammar.model_copy(update={"text": timed.text})
            in_timed = find_active_rules(
                analyst, seconds, rewritten, [timed.trial], fed, vocabulary
            )
        return [rule.name for rule in rule_shares(timed.trial, in_timed)]

    search = RewriteSearch(Race(sandbox, task, Budget(limit)), analyst, first, costliest_rules)
    search.run(job.progress)
    best, kept = search.best, search.kept

    proof = _Proof(problem=search.problem)
    if kept:
        budget = Budget(limit)
        if checks_result:
            job.progress("Checking that both grammars accept the same texts")
            proof = _prove_same_language(spec, sandbox, analyst, budget, vocabulary, first, best)
        else:
            proof = _Proof()
        if proof.problem:
            best, kept = first, []
        else:
            Race(sandbox, task, budget).time_again(first, *search.steps)
            kept = _with_savings(kept, first, search.steps)

    after = best.text
    if kept and (misread := misread_rules(after, name)):
        after = patched(after, misread)
        description = f"rewritten in a form that {name} parses correctly"
        kept.append(KeptRewrite(kind="spelling", rules=list(misread), description=description))
    speedup, masks_timed = _speedup(first, best)
    result = engine_result(first.trial, fed, spec, vocabulary, active)
    update: dict[str, object] = {"speedup": speedup, "accepted": []}
    if first.trial.status == "ok":
        update["mask_mean_us"] = first.mean_us
    if run:
        # Its times are weighted, so only their mean is a time that the run had.
        update |= dict.fromkeys(("mask_p50_us", "mask_p99_us", "mask_max_us", "growth"))
        update["mask_us"] = []
    optimised = Optimised(
        after=after,
        compile_ms=best.trial.compile_ms if best.trial.status == "ok" else None,
        mask_mean_us=best.mean_us if best.trial.status == "ok" else None,
        masks_timed=masks_timed,
        speedup_is_lower_bound=speedup is not None and first.trial.status != "ok",
        masks_compared=proof.masks,
        characters_compared=proof.characters,
        rewrites_tried=search.tried,
        problem=proof.problem,
        strategy=run.strategy if run else None,
        run_speedup=run.speedup(speedup) if run and speedup else None,
    )
    notes = notes_on_rules(active)
    if search.cut_short:
        kinds = listed([f"`{kind}`" for kind in search.cut_short])
        notes.append(
            f"The limits cut these rewrites short: {kinds}. A higher time limit or "
            "memory limit may find more."
        )
    results = {name: result.model_copy(update=update)}
    bench = bench_result(spec, vocabulary, fed, results, analyst, notes)
    return bench.model_copy(update={"rewrites": kept, "optimised": optimised})


def _prove_same_language(
    spec: GrammarBenchSpec,
    sandbox: Sandbox,
    analyst: Analyst,
    budget: Budget,
    vocabulary: Vocabulary,
    first: Timed,
    best: Timed,
) -> _Proof:
    """By our own recogniser, and by the engine's masks on the timed texts and on fresh ones."""
    seeds = range(spec.seed, spec.seed + _WALKS)
    places = analyst.collect(
        budget.seconds_left / 2, analyses.places_in_common, first.text, best.text, seeds
    )
    if not places.items:
        return _Proof(
            problem=f"the check of the rewritten grammar was cut off by {places.cut_off_by}"
        )
    if None in places.items:
        return _Proof(problem=f"the recogniser {_DISAGREES}")
    on_fresh: int | None = 0
    # An original that was cut off would be again.
    if first.trial.status == "ok":
        walks = _walks(analyst, budget.seconds_left / 4, first.text, spec.seed + _WALKS)
        if walks:
            race = Race(sandbox, _task(spec, _shortened(encoded(walks, vocabulary))), budget)
            trials = (race.time(timed.text, _CHECK_SECONDS).trial for timed in (best, first))
            on_fresh = masks_in_common(*trials)
    on_timed = masks_in_common(first.trial, best.trial)
    if on_fresh is None or on_timed is None:
        return _Proof(problem=f"{sandbox.name} {_DISAGREES}")
    return _Proof(on_fresh + on_timed, sum(filter(None, places.items)))


def _task(spec: GrammarBenchSpec, fed: list[TokenSequence]) -> Task:
    return Task(spec.grammar, tuple(sequence.tokens for sequence in fed), keep_masks=True)


def _timed_sequences(
    spec: GrammarBenchSpec, run: OwnRun | None, vocabulary: Vocabulary, analyst: Analyst
) -> list[TokenSequence]:
    gbnf, seconds = spec.grammar.text, spec.limits.seconds * ANALYSIS_SHARE
    if not run and not spec.samples:
        if not (walks := _walks(analyst, seconds, gbnf, spec.seed)):
            raise DecodescopeError(
                "No random text of the grammar was found within the limits. Give a text to time it "
                "on, or raise the time limit or the memory limit."
            )
        return _shortened(encoded(walks, vocabulary))
    fed = encoded(run.samples, vocabulary) if run else _shortened(encoded(spec.samples, vocabulary))
    if run and run.share is not None:
        return fed  # They were generated under this very grammar.
    # Masks past the place where a text leaves the grammar cannot be timed.
    texts = [text_of(sequence.tokens, vocabulary).decode(errors="ignore") for sequence in fed]
    verdicts = analyst.collect(seconds, analyses.allowed_beginnings, gbnf, texts).items
    for sequence, is_allowed in zip(fed, verdicts, strict=False):
        if not is_allowed:
            raise DecodescopeError(
                f"The grammar does not allow {sequence.name}, so it cannot be timed on it."
            )
    return fed


def _walks(analyst: Analyst, seconds: float, gbnf: str, first_seed: int) -> list[SampleText]:
    """The longest of many, which reach the most rules."""
    seeds = range(first_seed, first_seed + _WALKS)
    texts = analyst.collect(seconds, analyses.random_texts, gbnf, seeds).items
    walks = [
        SampleText(name=f"a random text (seed {seed})", text=text.encode())
        for seed, text in zip(seeds, texts, strict=False)
    ]
    return sorted(walks, key=lambda walk: -len(walk.text))[:_TIMED_WALKS]


def _shortened(fed: list[TokenSequence]) -> list[TokenSequence]:
    most = max(_TIMED_TOKENS // len(fed), _TIMED_TOKENS // 8)
    return [TokenSequence(name, tokens[:most]) for name, tokens in fed]


def _with_savings(kept: list[KeptRewrite], first: Timed, steps: list[Timed]) -> list[KeptRewrite]:
    measured, left = [], 1.0
    for rewrite, step in zip(kept, steps, strict=True):
        speedup, _ = _speedup(first, step)
        before, left = left, 1 / speedup if speedup else left
        measured.append(rewrite.model_copy(update={"saved_share": speedup and before - left}))
    return measured


def _speedup(first: Timed, best: Timed) -> tuple[float | None, int]:
    """And the masks that it is of: all, or those that the original had begun."""
    if best.trial.status != "ok":
        return None, 0
    if first.trial.status == "ok":
        return first.mean_us / best.mean_us, len(best.mask_us)
    if not first.trial.cut_off_us:
        return None, 0
    count = len(first.mask_us) + 1
    return float((first.mask_us.sum() + first.trial.cut_off_us) / best.mask_us[:count].sum()), count
