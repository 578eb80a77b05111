"""Tries each rewrite of a GBNF on one engine, keeps those that pay, and checks the outcome."""

from collections.abc import Callable
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import why_unusable
from decodescope.grammar.gbnf.optimiser.editing import misread_rules, patched
from decodescope.grammar.gbnf.optimiser.rewrites import REWRITES, patches
from decodescope.grammar.gbnf.optimiser.shapes import items_within
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.recogniser import Recogniser
from decodescope.grammar.gbnf.rules import Rules, Token
from decodescope.grammar.gbnf.walks import first_difference, random_text
from decodescope.studies.grammar_bench.result import GrammarBenchResult, KeptRewrite, Optimised
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec, SampleText
from decodescope.worker.job import Job
from decodescope.worker.studies.grammar_bench.figures import (
    bench_result,
    engine_result,
    rule_shares,
)
from decodescope.worker.studies.grammar_bench.race import Race, Timed, masks_in_common
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox
from decodescope.worker.studies.grammar_bench.sequences import TokenSequence, encoded, text_of
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

# Every rewrite is timed on these, so they are few.
_TIMED_TOKENS, _TIMED_WALKS = 160, 4
_WALKS = 40
_MAX_TRIMS = 12
_CHECK_SECONDS = 4


class _Proof(NamedTuple):
    """At how many positions two grammars were seen to agree, or how they did not."""

    masks: int = 0
    characters: int = 0
    problem: str = ""


def optimise(spec: GrammarBenchSpec, vocabulary: Vocabulary, job: Job) -> GrammarBenchResult:
    grammar, name = spec.grammar, next(iter(spec.engines), spec.grammar.chosen_engine)
    rules = parse_gbnf(grammar.text)
    if any(isinstance(item, Token) for body in rules.values() for item in items_within(body)):
        raise DecodescopeError("A grammar that refers to tokens cannot be optimised.")
    original = Recogniser(rules)
    if reason := why_unusable(name, grammar.format):
        raise DecodescopeError(reason)
    fed = _shortened(encoded(spec.samples or _walks(original, spec.seed), vocabulary))
    _refuse_rejected(fed, original, vocabulary)
    with Sandbox(name, vocabulary, spec.limits, job.stop) as sandbox:
        job.progress(f"Timing the grammar on {name}")
        race = Race(sandbox, _task(spec, fed), spec.limits.seconds)
        first = race.time(grammar.text)

        def costliest(timed: Timed) -> list[str]:
            own = grammar.model_copy(update={"text": timed.text})
            return [rule.name for rule in rule_shares(timed.trial, fed, own, vocabulary)]

        search = _Search(race, first, costliest)
        for done, kind in enumerate(REWRITES):
            job.progress(f"Trying: {REWRITES[kind].description}", done / len(REWRITES))
            search.try_rewrite(kind)
        best, kept = search.best, search.kept
        job.progress("Checking that both grammars accept the same texts")
        proof = _Proof(problem=search.problem)
        if kept:
            proof = _prove_same_language(spec, sandbox, vocabulary, original, first, best)
            if proof.problem:
                best, kept = first, []
            else:
                race.time_again(first, best)
    after = best.text
    if kept and (misread := misread_rules(after, name)):
        after = patched(after, misread)
        description = f"rewritten in a form that {name} parses correctly"
        kept.append(KeptRewrite(kind="spelling", rules=list(misread), description=description))
    speedup, masks_timed = _speedup(first, best)
    result = engine_result(first.trial, fed, spec, vocabulary)
    update: dict[str, object] = {"speedup": speedup, "accepted": []}
    if first.trial.status == "ok":
        update["mask_mean_us"] = first.mean_us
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
    )
    bench = bench_result(spec, vocabulary, fed, {name: result.model_copy(update=update)})
    return bench.model_copy(update={"rewrites": kept, "optimised": optimised})


def _prove_same_language(
    spec: GrammarBenchSpec,
    sandbox: Sandbox,
    vocabulary: Vocabulary,
    original: Recogniser,
    first: Timed,
    best: Timed,
) -> _Proof:
    """By the engine's masks, on the timed texts and on fresh ones, and by our own recogniser."""
    fresh = _shortened(encoded(_walks(original, spec.seed + _WALKS), vocabulary))
    on_fresh: int | None = 0
    # An original that was cut off would be again.
    if first.trial.status == "ok":
        race = Race(sandbox, _task(spec, fresh), _CHECK_SECONDS)
        on_fresh = masks_in_common(race.time(first.text).trial, race.time(best.text).trial)
    on_timed = masks_in_common(first.trial, best.trial)
    characters = _characters_in_common(original, Recogniser(parse_gbnf(best.text)), spec.seed)
    if on_fresh is None or on_timed is None or characters is None:
        judge = "The recogniser" if characters is None else sandbox.name
        return _Proof(problem=f"{judge} accepts different texts under the rewritten grammar")
    return _Proof(on_fresh + on_timed, characters)


class _Search:
    def __init__(self, race: Race, first: Timed, costliest: Callable[[Timed], list[str]]) -> None:
        self._race, self._costliest = race, costliest
        self.best = first
        self.kept: list[KeptRewrite] = []
        self.tried = 0
        self.problem = ""

    def try_rewrite(self, kind: str) -> None:
        """On every rule at once; or, as one may gain what another loses, on the costliest alone."""
        if not (by_rule := patches(kind, parse_gbnf(self.best.text))):
            return
        self.tried += 1
        ranked = [name for name in self._costliest(self.best) if name in by_rule]
        everywhere = list(dict.fromkeys([*ranked, *by_rule]))
        attempts = [everywhere, ranked[:1]] if ranked and len(by_rule) > 1 else [everywhere]
        for names in attempts:
            timed = self._time(by_rule, names, self.best)
            if not self._race.beats(timed, self.best):
                continue
            if masks_in_common(timed.trial, self.best.trial) is None:
                self.problem = "the engine computes different masks for the rewritten grammar"
                continue
            names, self.best = self._trimmed(by_rule, names, timed)
            description = REWRITES[kind].description
            self.kept.append(KeptRewrite(kind=kind, rules=names, description=description))
            return

    def _time(self, by_rule: dict[str, Rules], names: list[str], against: Timed) -> Timed:
        text = patched(self.best.text, {name: by_rule[name] for name in names})
        return self._race.time(text, against)

    def _trimmed(
        self, by_rule: dict[str, Rules], names: list[str], whole: Timed
    ) -> tuple[list[str], Timed]:
        """Gives the user back each rule whose rewrite gains nothing. The cheap ones come last."""
        timed, chunks = whole, [names[:1], names[1:]]
        for _ in range(_MAX_TRIMS):
            chunk = chunks.pop() if chunks else []
            if not chunk or not (rest := [name for name in names if name not in chunk]):
                continue
            without = self._time(by_rule, rest, whole)
            if not self._race.beats(whole, without) and self._race.beats(without, self.best):
                names, timed = rest, without
            elif half := len(chunk) // 2:
                chunks += [chunk[:half], chunk[half:]]
        return names, timed


def _task(spec: GrammarBenchSpec, fed: list[TokenSequence]) -> Task:
    return Task(spec.grammar, tuple(sequence.tokens for sequence in fed), keep_masks=True)


def _walks(recogniser: Recogniser, seed: int) -> list[SampleText]:
    """The longest of many, which reach the most rules."""
    walks = [
        SampleText(name=f"a random text (seed {own})", text=random_text(recogniser, own).encode())
        for own in range(seed, seed + _WALKS)
    ]
    return sorted(walks, key=lambda walk: -len(walk.text))[:_TIMED_WALKS]


def _shortened(fed: list[TokenSequence]) -> list[TokenSequence]:
    most = max(_TIMED_TOKENS // len(fed), _TIMED_TOKENS // 8)
    return [TokenSequence(name, tokens[:most]) for name, tokens in fed]


def _refuse_rejected(
    fed: list[TokenSequence], original: Recogniser, vocabulary: Vocabulary
) -> None:
    """Masks past the place where a text leaves the grammar cannot be timed."""
    for sequence in fed:
        text = text_of(sequence.tokens, vocabulary).decode(errors="ignore")
        if original.after(original.start, text) is None:
            raise DecodescopeError(
                f"The grammar does not allow {sequence.name}, so it cannot be timed on it."
            )


def _characters_in_common(one: Recogniser, other: Recogniser, seed: int) -> int | None:
    """Along walks of each, at how many places they allow the same. None if they ever do not."""
    texts = {random_text(own, seed + walk) for own in (one, other) for walk in range(_WALKS)}
    if any(first_difference(one, other, text) is not None for text in texts):
        return None
    return sum(len(text) + 1 for text in texts)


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
