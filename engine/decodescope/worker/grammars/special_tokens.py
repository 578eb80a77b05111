"""The special tokens that GBNF and structural tags name. llguidance finds Lark's by itself."""

from collections.abc import Iterator
from functools import lru_cache

from decodescope.errors import GrammarError
from decodescope.grammar.gbnf.parser import token_references
from decodescope.grammar.gbnf.rules import Token
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.protocols import Mask, Matcher
from decodescope.worker.tokenization.vocabulary import Vocabulary


def token_id(reference: Token, vocabulary: Vocabulary) -> int:
    token = _find(reference.name, vocabulary) if reference.id is None else reference.id
    if token is None or token >= len(vocabulary):
        raise GrammarError(
            f"The grammar refers to the token {reference.name}, and this model has no such token. "
            "Put text in double quotes, or give a token's id as <[42]>."
        )
    if token in vocabulary.eos_ids and not reference.negated:
        raise GrammarError(
            f"The grammar refers to {reference.name}, which ends the output. That token is "
            "allowed wherever the grammar is complete, so take it out."
        )
    return token


@lru_cache(16)
def _find(text: str, vocabulary: Vocabulary) -> int | None:
    """A tokenizer looks for its special tokens first."""
    spelling = text.encode()
    tokens = [token for token, piece in enumerate(vocabulary.pieces) if piece == spelling]
    return max(tokens, key=lambda token: token in vocabulary.special_ids, default=None)


def named_specials(grammar: Grammar, vocabulary: Vocabulary) -> frozenset[int]:
    return vocabulary.special_ids.intersection(_named(grammar, vocabulary)) - {*vocabulary.eos_ids}


def _named(grammar: Grammar, vocabulary: Vocabulary) -> Iterator[int]:
    if grammar.format == "gbnf":
        yield from (token_id(reference, vocabulary) for reference in token_references(grammar.text))
    elif grammar.format == "structural_tag":
        tags = parse_structural_tags(grammar.text).tags
        texts = [text.encode() for tag in tags for text in (tag.begin, tag.end)]
        for token in vocabulary.special_ids:
            if (piece := vocabulary.pieces[token]) and any(piece in text for text in texts):
                yield token


class MatcherWithSpecials(Matcher):
    """An engine's matcher, for a vocabulary in which these special tokens count as text."""

    def __init__(self, matcher: Matcher, specials: frozenset[int]) -> None:
        self._matcher, self._specials = matcher, specials

    def takes_special(self, token: int) -> bool:
        return token in self._specials

    def fill_mask(self, mask: Mask) -> None:
        self._matcher.fill_mask(mask)

    def allows(self, tokens: list[int]) -> list[bool]:
        return self._matcher.allows(tokens)

    def fits(self, token: int) -> bool:
        return self._matcher.fits(token)

    def advance(self, token: int) -> None:
        self._matcher.advance(token)

    def is_complete(self) -> bool:
        return self._matcher.is_complete()

    def fork(self) -> "MatcherWithSpecials":
        return MatcherWithSpecials(self._matcher.fork(), self._specials)

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)
