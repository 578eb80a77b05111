"""The xgrammar adapter."""

import json
import re

import xgrammar

from decodescope.errors import GrammarError, RefusalError, first_line
from decodescope.grammar.formats import JSON_FORMATS
from decodescope.grammar.gbnf.rules import Token
from decodescope.grammar.gbnf.writer import normalise
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.protocols import Mask, Matcher
from decodescope.worker.grammars.special_tokens import token_id
from decodescope.worker.tokenization.vocabulary import Vocabulary

_REGEX_DOT = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|(\.)", re.DOTALL)


class XGrammarMatcher(Matcher):
    def __init__(self, matcher: xgrammar.GrammarMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> "XGrammarMatcher":
        return XGrammarMatcher(self._matcher.fork())

    def fill_mask(self, mask: Mask) -> None:
        self._matcher.fill_next_token_bitmask(mask)

    def allows(self, tokens: list[int]) -> list[bool]:
        answers = []
        for token in tokens:
            answers.append(self._matcher.accept_token(token))
            if answers[-1]:
                self._matcher.rollback(1)
        return answers

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def advance(self, token: int) -> None:
        if not self._matcher.accept_token(token):
            raise GrammarError(f"xgrammar rejected token {token}. Try another engine.")

    def is_complete(self) -> bool:
        return self._matcher.is_completed()


class XGrammarEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        pieces, eos_ids = vocabulary.text_pieces, list(vocabulary.eos_ids)
        self._tokens = xgrammar.TokenizerInfo(pieces, stop_token_ids=eos_ids)

    def compile(self, grammar: Grammar) -> XGrammarMatcher:
        # One thread and no cache, so that the time is this grammar's own on any machine.
        compiler = xgrammar.GrammarCompiler(self._tokens, max_threads=1, cache_enabled=False)
        try:
            compiled = compiler.compile_grammar(self._translate(grammar))
        except RuntimeError as error:
            reason = re.sub(r"^\[[\d:]+\] \S+: ", "", first_line(error))
            raise RefusalError("xgrammar", reason) from error
        return XGrammarMatcher(xgrammar.GrammarMatcher(compiled))

    def notes(self, grammar: Grammar) -> list[str]:
        if grammar.format not in JSON_FORMATS:
            return []
        return ["xgrammar silently ignores some schema keywords, so its output may be invalid."]

    def _translate(self, grammar: Grammar) -> xgrammar.Grammar:
        if grammar.format != "gbnf":
            return translate(grammar)
        # Its \x escape swallows any hex digits that follow.
        source = normalise(grammar.text, r"\u{:04x}", self._write_token)
        return xgrammar.Grammar.from_ebnf(source)

    def _write_token(self, reference: Token) -> str:
        token = token_id(reference, self._vocabulary)
        return f"ExcludeToken({token})" if reference.negated else f"Token({token})"


def translate(grammar: Grammar) -> xgrammar.Grammar:
    """Any grammar but GBNF in xgrammar's own form. Raises RuntimeError where it has none."""
    if grammar.format == "json":
        # Its strict mode forbids properties that the schema allows.
        return xgrammar.Grammar.from_json_schema(
            grammar.text, strict_mode=False, max_whitespace_cnt=grammar.max_blanks
        )
    if grammar.format == "structural_tag":
        document = parse_structural_tags(grammar.text).document()
        # Left to itself, it would read each schema in its strict mode.
        for tag in document["format"]["tags"]:
            schema = {"format": "json", "text": json.dumps(tag["content"]["json_schema"])}
            rules = str(translate(grammar.model_copy(update=schema)))
            tag["content"] = {"type": "grammar", "grammar": rules}
        return xgrammar.Grammar.from_structural_tag(document)
    if grammar.format == "lark":
        return xgrammar.Grammar.from_lark(grammar.text)
    # Its dot would match a newline.
    pattern = _REGEX_DOT.sub(lambda match: r"[^\n]" if match[1] else match[0], grammar.text)
    return xgrammar.Grammar.from_regex(pattern)
