"""The outlines-core adapter."""

from collections import defaultdict

import outlines_core
from outlines_core.json_schema import build_regex_from_schema

from decodescope.errors import GrammarError, RefusalError, first_line
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.protocols import Mask, Matcher
from decodescope.worker.tokenization.vocabulary import Vocabulary


class OutlinesMatcher(Matcher):
    def __init__(self, index: outlines_core.Index) -> None:
        self._index = index
        self._guide = outlines_core.Guide(index)
        self._tokens: list[int] = []

    def fork(self) -> "OutlinesMatcher":
        # To copy a guide serialises the whole index, for seconds. A new one shares it.
        twin = OutlinesMatcher(self._index)
        for token in self._tokens:
            twin.advance(token)
        return twin

    def fill_mask(self, mask: Mask) -> None:
        self._guide.write_mask_into(mask.ctypes.data, mask.size, mask.itemsize)

    def allows(self, tokens: list[int]) -> list[bool]:
        return [self._guide.accepts_tokens([token]) for token in tokens]

    def advance(self, token: int) -> None:
        try:
            self._guide.advance(token, return_tokens=False)
        except ValueError as error:
            raise GrammarError(f"outlines rejected token {token}. Try another engine.") from error
        self._tokens.append(token)

    def is_complete(self) -> bool:
        return bool(self._guide.is_finished())

    def rollback(self, count: int) -> None:
        self._guide.rollback_state(count)
        del self._tokens[len(self._tokens) - count :]


class OutlinesEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        by_piece = defaultdict(list)
        for token, piece in enumerate(vocabulary.text_pieces):
            if piece:
                by_piece[piece].append(token)
        self._vocabulary = outlines_core.Vocabulary(vocabulary.eos_ids[0], dict(by_piece))

    def compile(self, grammar: Grammar) -> OutlinesMatcher:
        try:
            pattern = grammar.text
            if grammar.format == "json":
                pattern = build_regex_from_schema(pattern, rf"[ \n\r\t]{{0,{grammar.max_blanks}}}")
            index = outlines_core.Index(pattern, self._vocabulary)
        except (ValueError, TypeError) as error:
            raise RefusalError("outlines", first_line(error)) from error
        return OutlinesMatcher(index)

    def notes(self, grammar: Grammar) -> list[str]:
        if grammar.format != "json":
            return []
        return ["outlines silently ignores many schema keywords, so its output may be invalid."]
