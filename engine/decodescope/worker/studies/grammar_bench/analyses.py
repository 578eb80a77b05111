"""What runs in the analyst's process. Each yields as it goes, so a cut-off loses only the rest."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

# Imported ahead, so that the import does not count against the time limit.
import jsonschema  # noqa: F401

from decodescope.grammar.formats import GrammarFormat
from decodescope.grammar.gbnf.active_rules import rule_reader
from decodescope.grammar.gbnf.optimiser.rewrites import REWRITES, each_patch
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.recogniser import Recogniser
from decodescope.grammar.gbnf.rules import Rules
from decodescope.grammar.gbnf.walks import first_difference, random_text
from decodescope.grammar.validity import Validity, validate_output


def schema_verdicts(schema: str, texts: list[bytes]) -> Iterator[Validity]:
    for text in texts:
        yield validate_output(schema, text)


def active_rules(
    grammar_format: GrammarFormat, grammar: str, texts: list[list[bytes]]
) -> Iterator[list[Sequence[str]]]:
    """For each text, the rules at work at each of its pieces. Nothing if there are no rules."""
    if reader := rule_reader(grammar_format, grammar):
        yield from map(reader.active, texts)


def random_texts(gbnf: str, seeds: range) -> Iterator[str]:
    for seed in seeds:
        yield random_text(_recogniser(gbnf), seed)


def allowed_beginnings(gbnf: str, texts: list[str]) -> Iterator[bool]:
    """For each text, whether a sentence of the grammar can begin with it."""
    recogniser = _recogniser(gbnf)
    for text in texts:
        yield recogniser.after(recogniser.start, text) is not None


def places_in_common(gbnf: str, other_gbnf: str, seeds: range) -> Iterator[int | None]:
    """For each walk of either, at how many places both allow the same. None if they ever do not."""
    one, other = _recogniser(gbnf), _recogniser(other_gbnf)
    seen = set()
    for seed in seeds:
        for walker in (one, other):
            if (text := random_text(walker, seed)) not in seen:
                seen.add(text)
                yield len(text) + 1 if first_difference(one, other, text) is None else None


def rule_patches(kind: str, gbnf: str) -> Iterator[tuple[str, Rules]]:
    return each_patch(kind, _rules(gbnf))


def idle_rewrites(gbnf: str) -> Iterator[str]:
    """The kinds that change no rule of the grammar."""
    return (kind for kind in REWRITES if not any(rule_patches(kind, gbnf)))


@lru_cache(2)
def _rules(gbnf: str) -> Rules:
    return parse_gbnf(gbnf)


@lru_cache(2)
def _recogniser(gbnf: str) -> Recogniser:
    return Recogniser(_rules(gbnf))
