"""The token sequences that a comparison feeds to every engine."""

import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.grammar.languages import language_of
from decodescope.grammar.validity import CHECK_SECONDS
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import (
    MAX_FED_TOKENS,
    GrammarBenchSpec,
    OwnRun,
    SampleText,
)
from decodescope.worker.grammars.adapters.llguidance_engine import make_tokenizer
from decodescope.worker.studies.grammar_bench.budget import Budget
from decodescope.worker.studies.grammar_bench.sandbox import Sandbox
from decodescope.worker.studies.grammar_bench.trial import Task
from decodescope.worker.tokenization.vocabulary import Vocabulary

_WALK_SECONDS = 3
_MAX_WALKS = 4
_ENOUGH_BYTES = 100


class TokenSequence(NamedTuple):
    name: str
    tokens: list[int]


def sequences(
    spec: GrammarBenchSpec, vocabulary: Vocabulary, walkers: list[Sandbox]
) -> list[TokenSequence]:
    # With no engine to run it, the grammar may be one that is unsafe even to parse.
    samples = [
        _without_editors_break(sample, spec.grammar) if walkers else sample
        for sample in spec.samples
    ]
    return encoded(samples or _walks(spec, vocabulary, walkers), vocabulary)


def _without_editors_break(sample: SampleText, grammar: Grammar) -> SampleText:
    """A file's last line break is no part of JSON, nor of a regex that does not match it."""
    text = re.sub(rb"\r?\n\Z", b"", sample.text)
    if not sample.is_file or text == sample.text or grammar.format not in ("json", "regex"):
        return sample
    if grammar.format == "regex" and (language := language_of("regex", grammar.text)):
        with suppress(TimeoutError, UnicodeError):
            deadline = time.monotonic() + CHECK_SECONDS
            state = language.after(language.start, sample.text.decode(), deadline)
            if state is not None and language.is_complete(state):
                return sample
    return sample.model_copy(update={"text": text})


def encoded(samples: Iterable[SampleText], vocabulary: Vocabulary) -> list[TokenSequence]:
    # It takes a second to make, which a session's own tokens do not need.
    tokenizer = cache(partial(make_tokenizer, vocabulary))

    def splittings(sample: SampleText) -> Iterator[list[int]]:
        yield list(sample.token_ids)
        yield tokenizer().tokenize_bytes(sample.text)
        yield vocabulary.longest_matches(sample.text)

    def encode(sample: SampleText) -> TokenSequence:
        # A tokenizer may normalise the text, or read a special token in it.
        for tokens in splittings(sample):
            all_are_text = all(text_of([token], vocabulary) for token in tokens)
            if all_are_text and text_of(tokens, vocabulary) == sample.text:
                return TokenSequence(sample.name, tokens)
        raise DecodescopeError(f"{sample.name} holds a byte that no token of this model spells.")

    fed = [encode(sample) for sample in samples]
    if (count := sum(len(sequence.tokens) for sequence in fed)) > MAX_FED_TOKENS:
        raise DecodescopeError(
            f"The texts are {count:,} tokens long. The limit is {MAX_FED_TOKENS:,}."
        )
    return fed


def replay_task(
    grammar: Grammar, run: OwnRun, fed: list[TokenSequence], vocabulary: Vocabulary
) -> Task:
    """`fed` is the run's samples, which another tokenizer may have split in other places."""
    all_weights = []
    for sample, (_, tokens) in zip(run.samples, fed, strict=True):
        ends = list(accumulate(len(vocabulary.text_pieces[token]) for token in tokens))
        weights = [0.0] * (len(tokens) + 1)
        for byte, weight in sample.mask_weights.items():
            weights[bisect_right(ends, byte)] += weight
        all_weights.append(weights)
    return Task(
        grammar,
        tuple(sequence.tokens for sequence in fed),
        keep_masks=True,
        mask_weights=tuple(all_weights),
        times_checks=run.strategy != "mask-first",
    )


def _walks(
    spec: GrammarBenchSpec, vocabulary: Vocabulary, walkers: list[Sandbox]
) -> list[SampleText]:
    """Several, since one may find a very short sentence, such as {}."""
    samples: list[SampleText] = []
    budget = Budget(spec.limits.seconds)
    for seed in range(spec.seed, spec.seed + _MAX_WALKS):
        walked: list[int] = []
        while walkers:
            # An engine that hangs must leave time for the next.
            seconds = min(_WALK_SECONDS, budget.seconds_left / len(walkers))
            trial = budget.run(walkers[0], Task(spec.grammar, seed=seed), seconds)
            walked = max(walked, trial.walked, key=len)
            if trial.status == "ok":
                break
            walkers = walkers[1:]
        samples.append(
            SampleText(name=f"a random text (seed {seed})", text=text_of(walked, vocabulary))
        )
        if not walkers or sum(len(sample.text) for sample in samples) >= _ENOUGH_BYTES:
            break
    return samples


def text_of(tokens: list[int], vocabulary: Vocabulary) -> bytes:
    pieces = vocabulary.text_pieces
    return b"".join(pieces[token] for token in tokens if 0 <= token < len(pieces))
