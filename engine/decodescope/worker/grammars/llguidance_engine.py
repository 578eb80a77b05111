"""The llguidance adapter."""

import re

import llguidance
import llguidance.hf

from decodescope.errors import GrammarError
from decodescope.spec import Grammar
from decodescope.worker.grammars import gbnf_writer
from decodescope.worker.grammars.protocols import Mask
from decodescope.worker.grammars.schema import MAX_BLANKS
from decodescope.worker.vocabulary import Vocabulary


class LLGuidanceMatcher:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        # llguidance never raises; it has to be asked.
        if matcher.is_error():
            raise GrammarError(
                f"llguidance refused the grammar: {self._reason()}. "
                "Mend the grammar, or try the engine xgrammar."
            )

    def fork(self) -> "LLGuidanceMatcher":
        return LLGuidanceMatcher(self._matcher.deep_copy())

    def fill_mask(self, mask: Mask) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            raise self._failure()

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()

    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def _failure(self) -> GrammarError:
        reason = self._reason()
        if reason.startswith("NoExtension"):
            reason = "it is at a dead end, with no token that continues the text"
        return GrammarError(
            f"llguidance could not go on with the grammar: {reason}. "
            "Simplify the grammar, or try the engine xgrammar."
        )

    def _reason(self) -> str:
        """Its error without the excerpt and parser state that follow."""
        lines = self._matcher.get_error().strip().splitlines()
        reason = " ".join([lines[0], *(line[7:] for line in lines if line.startswith("error: "))])
        return re.sub(r"^(?:at )?(\d+)\(\d+\):", r"line \1:", reason)[:400].rstrip(".")


class LLGuidanceEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        try:
            self._tokenizer = llguidance.hf.from_tokenizer(
                vocabulary.tokenizer, n_vocab=len(vocabulary), eos_token=list(vocabulary.eos_ids)
            )
        except ValueError as error:
            raise GrammarError(
                f"llguidance cannot use this model's tokenizer ({error}). Try the engine xgrammar."
            ) from error

    def compile(self, grammar: Grammar) -> LLGuidanceMatcher:
        try:
            source = _source(grammar)
        except ValueError as error:
            raise GrammarError(f"llguidance refused the grammar: {error}.") from error
        return LLGuidanceMatcher(llguidance.LLMatcher(self._tokenizer, source, log_level=0))

    def notes(self, grammar: Grammar) -> list[str]:
        if grammar.format != "gbnf":
            return []
        return [
            "llguidance reads GBNF with a greedy lexer, so it can forbid text that the grammar "
            "allows. The default engine for GBNF, xgrammar, does not."
        ]


def _source(grammar: Grammar) -> str:
    if grammar.format == "json":
        blanks = rf"[\x20\x0A\x0D\x09]{{1,{MAX_BLANKS}}}"
        return llguidance.LLMatcher.grammar_from_json_schema(
            grammar.text, defaults={"whitespace_pattern": blanks}
        )
    if grammar.format == "gbnf":
        # Its converter mangles \u escapes.
        return llguidance.grammar_from("gbnf", gbnf_writer.normalise(grammar.text, r"\x{:02x}"))
    return llguidance.grammar_from(grammar.format, grammar.text)
