"""Applies a chat template, and tells where a text that was templated elsewhere departs from it."""

import re
from functools import cache
from typing import Any, NamedTuple

import jinja2

from decodescope.errors import DecodescopeError, first_line
from decodescope.formatting import common_prefix_length, show_spaces

_GAP = "\ue000"
_MAX_EXCHANGES = 16
_BEFORE, _AFTER = 24, 32


class _Frame(NamedTuple):
    """A conversation's roles, and a pattern for each stretch that the template puts around them."""

    roles: list[str]
    patterns: list[re.Pattern[str]]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._frame = cache(self._make_frame)

    def apply(self, messages: list[dict[str, str]]) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
            )
        except jinja2.TemplateError as error:
            raise DecodescopeError(
                f"was refused by the model's chat template: {first_line(error).rstrip('.')}. "
                "Clear the system message, or send raw text."
            ) from error

    def departure(self, text: str) -> str | None:
        """Takes the messages out of the text, templates them again, and compares."""
        text, closest = self._without_bos(text), None
        for system in (True, False):
            messages = None
            for exchanges in range(_MAX_EXCHANGES):
                if not (more := self._messages(text, self._frame(system, exchanges))):
                    break
                messages = more
            if not messages:
                continue
            expected = self._without_bos(self.apply(messages))
            # Words after the template's end are the start of the answer, given on purpose.
            if text == expected or (text.startswith(expected) and text[len(expected) :].strip()):
                return None
            closest = max(
                closest or expected,
                expected,
                key=lambda rendered: common_prefix_length(rendered, text),
            )
        if closest:
            return _difference(text, closest)
        head, _, tail = self._without_bos(self.apply([_turn("user", _GAP)])).partition(_GAP)
        if not text.startswith(head):
            return _difference(text, f"{head}…")
        return f'it ends "{show_spaces(text[-_AFTER:])}", and the template "…{show_spaces(tail)}"'

    def _without_bos(self, text: str) -> str:
        """The tokenizer's own BOS stands in for one that the text leaves out."""
        bos = self._tokenizer.bos_token
        adds_bos = self._tokenizer.encode("")[:1] == [self._tokenizer.bos_token_id]
        while bos and adds_bos and text.startswith(bos):
            text = text.removeprefix(bos)
        return text

    def _make_frame(self, system: bool, exchanges: int) -> _Frame | None:
        roles = ["user", "assistant"] * exchanges + ["user"]
        if system:
            roles.insert(0, "system")
        try:
            text = self._without_bos(self.apply([_turn(role, _GAP) for role in roles]))
        except DecodescopeError:
            return None
        if len(stretches := text.split(_GAP)) != len(roles) + 1:
            return None
        return _Frame(roles, [re.compile(_loosely(stretch)) for stretch in stretches])

    def _messages(self, text: str, frame: _Frame | None) -> list[dict[str, str]] | None:
        if not frame or not (match := frame.patterns[0].match(text)):
            return None
        messages = []
        for role, pattern in zip(frame.roles, frame.patterns[1:], strict=True):
            start = match.end()
            if not (match := pattern.search(text, start)):
                return None
            messages.append(_turn(role, text[start : match.start()].strip(" ")))
        return messages


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _loosely(stretch: str) -> str:
    """Matches it with other whitespace, and takes in as much of that around it as it has itself."""
    if not (marks := "".join(stretch.split())):
        return re.escape(stretch)
    before, after = len(stretch) - len(stretch.lstrip()), len(stretch) - len(stretch.rstrip())
    lead = rf"\s{{0,{before}}}"
    return lead + r"\s*".join(map(re.escape, marks)) + rf" *\s{{0,{after}}}"


def _difference(text: str, expected: str) -> str:
    at = common_prefix_length(text, expected)
    actual, wanted = (
        show_spaces(whole[max(0, at - _BEFORE) : at + _AFTER]) for whole in (text, expected)
    )
    return f'it has "{actual}" where the template has "{wanted}"'
