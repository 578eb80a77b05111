"""The token sequences that a comparison feeds to every engine."""

from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.studies.grammar_bench.spec import MAX_FED_TOKENS, GrammarBenchSpec, SampleText
from decodescope.worker.grammars.llguidance_engine import make_tokenizer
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
    tokenizer = make_tokenizer(vocabulary)

    def spell(tokens: list[int]) -> bytes:
        pieces = vocabulary.text_pieces
        return b"".join(pieces[token] for token in tokens if 0 <= token < len(pieces))

    def encode(sample: SampleText) -> TokenSequence:
        # A tokenizer may normalise the text, or read a special token in it.
        for tokens in (
            list(sample.token_ids),
            tokenizer.tokenize_bytes(sample.text),
            vocabulary.longest_matches(sample.text),
        ):
            if spell(tokens) == sample.text and all(spell([token]) for token in tokens):
                return TokenSequence(sample.name, tokens)
        raise DecodescopeError(f"{sample.name} holds a byte that no token of this model spells.")

    samples = list(spec.samples)
    # A walk may find a very short sentence, such as {}.
    for seed in () if samples else range(spec.seed, spec.seed + _MAX_WALKS):
        walked: list[int] = []
        while walkers:
            trial = walkers[0].run(Task(spec.grammar, seed=seed), _WALK_SECONDS)
            walked = max(walked, trial.walked, key=len)
            if trial.status == "ok":
                break
            walkers = walkers[1:]
        samples.append(SampleText(name=f"a walk with seed {seed}", text=spell(walked)))
        if not walkers or sum(len(sample.text) for sample in samples) >= _ENOUGH_BYTES:
            break
    found = [encode(sample) for sample in samples]
    if (count := sum(len(sequence.tokens) for sequence in found)) > MAX_FED_TOKENS:
        raise DecodescopeError(
            f"The texts are {count:,} tokens long. The limit is {MAX_FED_TOKENS:,}."
        )
    return found
