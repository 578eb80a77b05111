"""Judges text by a grammar of any format, where a server and not our own engine applied it.

Servers differ in what they make of a schema, so a text is condemned only if all of them must.
"""

import json
import math
import time
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, ClassVar, Literal

from pydantic_core import from_json

from decodescope.errors import GrammarError
from decodescope.formatting import show_spaces
from decodescope.grammar.formats import GrammarFormat
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.recogniser import Recogniser
from decodescope.grammar.structural_tags import parse_structural_tags
from decodescope.grammar.validity import (
    CHECK_SECONDS,
    NOT_CHECKED,
    Validity,
    validate_beginning,
    validate_output,
)

_JSON = r"""
value ::= object | array | string | number | "true" | "false" | "null"
object ::= "{" space (member ("," space member)*)? "}"
member ::= string space ":" space value space
array ::= "[" space (value space ("," space value space)*)? "]"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
space ::= [ \t\n\r]*
"""
_ROOT_RULES = {"object": "object", "array": "array", "string": "string", "number": "number"}
# A chat server may trim an answer's ends.
_TRIMMED = ("", "\n", " ")
_BYTES_AT_ONCE = 64
AT_THE_START = "at the start"


class Language(ABC):
    """A state stands for a text that the grammar allows so far, and None for one that it bars."""

    start: Any
    # After one text has taken too long, others of about its length are not tried.
    _too_long = math.inf

    @abstractmethod
    def after(self, state: Any, text: str, deadline: float) -> Any:
        """Raises TimeoutError if that is too much work, or not done by the deadline."""

    @abstractmethod
    def is_complete(self, state: Any) -> bool: ...

    def allows(self, text: str, deadline: float) -> bool:
        """Whether an output can begin so."""
        return self.after(self.start, text, deadline) is not None

    def judge(self, text: str, has_ended: bool) -> Validity:
        """An output that was cut off can be wrong, but cannot yet be right."""
        if len(text) >= self._too_long:
            return NOT_CHECKED
        began = time.thread_time()
        try:
            return self._judge(text, has_ended, time.monotonic() + CHECK_SECONDS)
        except TimeoutError:
            # Otherwise the machine was busy, which says nothing of the grammar.
            if time.thread_time() - began > CHECK_SECONDS / 4:
                self._too_long = len(text) // 2
            return NOT_CHECKED

    def _judge(self, text: str, has_ended: bool, deadline: float) -> Validity:
        is_allowed = False
        for before in _TRIMMED:
            if (state := self.after(self.start, before + text, deadline)) is None:
                continue
            if not has_ended:
                return Validity(None)
            endings = (self.after(state, after, deadline) for after in _TRIMMED)
            if any(ending is not None and self.is_complete(ending) for ending in endings):
                return Validity(True)
            is_allowed = True
        if is_allowed:
            return Validity(False, "it ends before the grammar is complete")
        return Validity(False, self._explain(text, deadline))

    def _explain(self, text: str, deadline: float) -> str:
        state, length = self.start, 0
        while (state := self.after(state, text[length], deadline)) is not None:
            length += 1
        before = show_spaces(text[:length][-20:])
        where = f"after `{before}`" if length else AT_THE_START
        return f"`{show_spaces(text[length:][:20])}` cannot stand {where}"


class _Gbnf(Language):
    def __init__(self, text: str) -> None:
        self._recogniser = Recogniser(parse_gbnf(text))
        self.start = self._recogniser.start

    def after(self, state: Any, text: str, deadline: float) -> Any:
        return self._recogniser.after(state, text, deadline)

    def is_complete(self, state: Any) -> bool:
        return bool(state.is_complete)


class _Schema(_Gbnf):
    """Its states know only JSON's syntax and the type of the whole. `judge` knows the rest."""

    def __init__(self, text: str) -> None:
        self._text, schema = text, json.loads(text)
        root = _ROOT_RULES.get(str(isinstance(schema, dict) and schema.get("type")), "value")
        super().__init__(f"root ::= space {root} space {_JSON}")

    def judge(self, text: str, has_ended: bool) -> Validity:
        if has_ended:
            return validate_output(self._text, text.encode())
        return super().judge(text, has_ended)

    def _judge(self, text: str, has_ended: bool, deadline: float) -> Validity:
        if (syntax := super()._judge(text, has_ended, deadline)).valid is False:
            return syntax
        try:
            return validate_beginning(self._text, from_json(text, allow_partial=True))
        except ValueError:
            return Validity(None)


class _Tagged(Language):
    """Its one state bars no text. `judge` reads the tags."""

    start = True

    def __init__(self, text: str) -> None:
        self._tags = parse_structural_tags(text)

    def after(self, state: Any, text: str, deadline: float) -> Any:
        return state

    def is_complete(self, state: Any) -> bool:
        return True

    def _judge(self, text: str, has_ended: bool, deadline: float) -> Validity:
        return self._tags.judge(text.encode(), has_ended)


class _ByLlguidance(Language):
    """A regex or a Lark grammar, in the dialect that the servers' engines read."""

    class _Bytes:
        tokens: ClassVar = [*(bytes([byte]) for byte in range(256)), b"<end>"]
        eos_token_id, bos_token_id = 256, None
        special_token_ids: ClassVar = [256]

        def __call__(self, text: bytes) -> list[int]:
            return list(text)

    def __init__(self, grammar_format: Literal["lark", "regex"], text: str) -> None:
        import llguidance

        tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self._Bytes()))
        source = llguidance.grammar_from(grammar_format, text)
        self.start = llguidance.LLMatcher(tokenizer, source, log_level=0)
        if self.start.is_error():
            raise GrammarError(self.start.get_error())

    def after(self, state: Any, text: str, deadline: float) -> Any:
        if state is None:
            return None
        state, data = state.deep_copy(), text.encode()
        for start in range(0, len(data), _BYTES_AT_ONCE):
            part = list(data[start : start + _BYTES_AT_ONCE])
            taken = state.try_consume_tokens(part)
            # Its only errors here are its own limits on the parser's work.
            if state.is_error() or time.monotonic() > deadline:
                raise TimeoutError
            if taken < len(part):
                return None
        return state

    def is_complete(self, state: Any) -> bool:
        return bool(state.is_accepting())


@lru_cache(64)
def language_of(grammar_format: GrammarFormat, text: str) -> Language | None:
    """None for a grammar that cannot be read here, though a server may read it."""
    try:
        if grammar_format == "json":
            return _Schema(text)
        if grammar_format == "structural_tag":
            return _Tagged(text)
        return _Gbnf(text) if grammar_format == "gbnf" else _ByLlguidance(grammar_format, text)
    except (GrammarError, ValueError, RecursionError):
        return None
