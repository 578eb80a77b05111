"""The llguidance adapter."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import llguidance

from decodescope.errors import GrammarError, RefusalError
from decodescope.grammar.gbnf.rules import Token
from decodescope.grammar.gbnf.writer import normalise
from decodescope.grammar.structural_tags import StructuralTags, parse_structural_tags
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.protocols import Mask, Matcher
from decodescope.worker.tokenization.vocabulary import Vocabulary

_LARK_PART = re.compile(
    r"""(?P<literal> "(?:\\.|[^"\\])*+" | /(?:\\.|[^/\\\n])++/ )
    | (?P<token> <[^<>\s]+> )
    | (?P<stop> \bstop\s*=(?!\s*"") )
    | (?:\#|//).*""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(?:(?:x|u00)([0-9a-fA-F]{2}))?")


class LLGuidanceMatcher(Matcher):
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> "LLGuidanceMatcher":
        return LLGuidanceMatcher(self._matcher.deep_copy())

    def fill_mask(self, mask: Mask) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            raise self._failure()

    def allows(self, tokens: list[int]) -> list[bool]:
        # Where the text is forced, its mask allows only the tokenizer's own split of it.
        if forced := self._matcher.compute_ff_tokens():
            return [token == forced[0] for token in tokens]
        return [self.fits(token) for token in tokens]

    def fits(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def takes_special(self, token: int) -> bool:
        """A Lark grammar can name one, and llguidance itself bars the rest."""
        return True

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()

    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def _failure(self) -> GrammarError:
        reason = _reason(self._matcher)
        if reason.startswith("NoExtension"):
            reason = "it is at a dead end, with no token that continues the text"
        return GrammarError(
            f"llguidance could not go on with the grammar: {reason}. "
            "Simplify the grammar, or try another engine."
        )


def _reason(matcher: llguidance.LLMatcher, with_line: bool = False) -> str:
    """Its error without the excerpt and parser state that follow."""
    lines = matcher.get_error().strip().splitlines()
    reason = " ".join([lines[0], *(line[7:] for line in lines if line.startswith("error: "))])
    line = r"line \1: " if with_line else ""
    return re.sub(r"^(?:at )?(\d+)\(\d+\): ?", line, reason)[:400].rstrip(".")


class LLGuidanceEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = make_tokenizer(vocabulary)
        # It takes more tokens for special than the tokenizer does, such as <tool_call>.
        self._specials = {
            piece.decode(errors="replace"): token
            for token, piece in enumerate(vocabulary.text_pieces)
            if piece and self._tokenizer.is_special_token(token)
        }
        self._tokenizer_with = lru_cache(4)(partial(_with_text, self._tokenizer, vocabulary))

    def set_up(self, grammar: Grammar) -> bool:
        """Whether the grammar needs a tokenizer of its own, which is no part of a compile."""
        return self._tokenizer_for(grammar) is not self._tokenizer

    def _tokenizer_for(self, grammar: Grammar) -> llguidance.LLTokenizer:
        """Forced text that spells <think> fails while llguidance takes that token for special."""
        if not self._specials or grammar.format == "structural_tag":
            return self._tokenizer
        text, named = grammar.text, []
        if grammar.format == "lark":
            text, named = " ".join(_lark_parts(text, "literal")), _lark_parts(text, "token")
        text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", text)
        spelled = frozenset(
            token for name, token in self._specials.items() if name in text and name not in named
        )
        return self._tokenizer_with(spelled) if spelled else self._tokenizer

    def compile(self, grammar: Grammar) -> LLGuidanceMatcher:
        try:
            source = _source(grammar, self._specials)
        except ValueError as error:
            raise RefusalError("llguidance", str(error)) from error
        matcher = llguidance.LLMatcher(self._tokenizer_for(grammar), source, log_level=0)
        # llguidance never raises; it has to be asked. Its lines are those of the grammar as Lark.
        if matcher.is_error():
            raise RefusalError("llguidance", _reason(matcher, with_line=grammar.format == "lark"))
        return LLGuidanceMatcher(matcher)

    def notes(self, grammar: Grammar) -> list[str]:
        if grammar.format != "gbnf":
            return []
        return [
            "llguidance reads GBNF with a greedy lexer, so it can forbid text that the grammar "
            "allows. The default engine for GBNF, xgrammar, does not."
        ]


class _PlainTokenizer:
    """What llguidance asks of a tokenizer that has no description."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.pieces
        self.eos_token_id = vocabulary.eos_ids[0]
        self.special_token_ids = list(vocabulary.special_ids.union(vocabulary.eos_ids))
        self.encode: Callable[[bytes], list[int]] = vocabulary.tokenize

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


def make_tokenizer(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    source = vocabulary.description or llguidance.TokenizerWrapper(_PlainTokenizer(vocabulary))
    try:
        return llguidance.LLTokenizer(source, len(vocabulary), list(vocabulary.eos_ids))
    except ValueError as error:
        raise GrammarError(
            f"llguidance cannot use this model's tokenizer ({error}). Try another engine."
        ) from error


def _with_text(
    tokenizer: llguidance.LLTokenizer, vocabulary: Vocabulary, as_text: frozenset[int]
) -> llguidance.LLTokenizer:
    """A tokenizer that differs only in taking these tokens for text."""
    specials = set(filter(tokenizer.is_special_token, range(len(vocabulary)))) - as_text

    def encode(text: bytes) -> list[int]:
        tokens = tokenizer.tokenize_bytes(text)
        return tokens if specials.isdisjoint(tokens) else vocabulary.tokenize(text)

    plain = _PlainTokenizer(vocabulary)
    plain.special_token_ids, plain.encode = list(specials), encode
    source = llguidance.TokenizerWrapper(plain)
    return llguidance.LLTokenizer(source, len(vocabulary), list(vocabulary.eos_ids))


def _lark_parts(text: str, kind: str) -> list[str]:
    return [part[kind] for part in _LARK_PART.finditer(text) if part[kind]]


def _whitespace(grammar: Grammar) -> str:
    return rf"[\x20\x0A\x0D\x09]{{1,{grammar.max_blanks}}}"


def _refuse_token(reference: Token) -> str:
    raise RefusalError(
        "llguidance", f"its GBNF has no token references, such as {reference.spelling}"
    )


def _source(grammar: Grammar, specials: Mapping[str, int]) -> str:
    if grammar.format == "structural_tag":
        return _tags_as_lark(parse_structural_tags(grammar.text), _whitespace(grammar), specials)
    if grammar.format == "json":
        return llguidance.LLMatcher.grammar_from_json_schema(
            grammar.text, defaults={"whitespace_pattern": _whitespace(grammar)}
        )
    if grammar.format == "gbnf":
        # Its converter mangles \u escapes.
        source = normalise(grammar.text, r"\x{:02x}", _refuse_token)
        return llguidance.grammar_from("gbnf", source)
    # It compiles one, and then panics when it would take back the stop text.
    if grammar.format == "lark" and _lark_parts(grammar.text, "stop"):
        raise GrammarError(
            "A Lark rule with stop= cannot be run, since it takes back text that was already put "
            "out. Use suffix=, which keeps that text in the output."
        )
    return llguidance.grammar_from(grammar.format, grammar.text)


def _tags_as_lark(tags: StructuralTags, whitespace: str, specials: Mapping[str, int]) -> str:
    """A lazy lexeme reads free text up to a trigger. `specials` are matched only by their ids."""
    spellings = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"

    def literal(text: str) -> str:
        parts = filter(None, re.split(f"({spellings})", text))
        return " ".join(
            f"<[{specials[part]}]>" if part in specials else json.dumps(part, ensure_ascii=False)
            for part in parts
        )

    lines, first, later = [r"TEXT: /(.|\n)*/"], [], []
    for number, tag in enumerate(tags.tags):
        schema = tag.schema if isinstance(tag.schema, dict) else {"allOf": [tag.schema]}
        options = {"x-guidance": {"whitespace_pattern": whitespace}}
        lines.append(f"json_{number}: %json {json.dumps(options | schema)}")
        rest, trigger = f"json_{number} {literal(tag.end)}", tags.trigger_of(tag)
        first.append(f"{literal(tag.begin)} {rest}")
        if re.search(spellings, trigger):
            later.append(f"TEXT {first[-1]}")
        else:
            lead_in = f"until_{tags.triggers.index(trigger)}"
            lines.append(f"{lead_in}[lazy]: TEXT {literal(trigger)}")
            later.append(f"{lead_in} {literal(tag.begin.removeprefix(trigger))} {rest}")
    if tags.stop_after_first:
        start = "first" if tags.at_least_one else "later | TEXT"
    else:
        start = "first later* TEXT" if tags.at_least_one else "later* TEXT"
    rules = [f"start: {start}", f"first: {' | '.join(first)}", f"later: {' | '.join(later)}"]
    return "\n".join([*rules, *dict.fromkeys(lines)])
