"""Tells how a text that was templated elsewhere departs from the model's chat template."""

import re
from functools import cache
from typing import NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.formatting import common_prefix_length, excerpt, show_spaces
from decodescope.worker.tokenization.template import Chat, ChatMessage, Template, message

_GAP = "\ue000"
_MAX_EXCHANGES = 16
_BEFORE, _AFTER = 24, 32
_MARKER = re.compile(r"<(?!/?think>)[^<>\s]+>|\[/?[A-Z_]+\]")
# Their turns have roles and markers of their own, which are not judged here.
_OF_TOOLS = re.compile(r"[<>|\[_\uff5c](tool|ipython|function|observation)", re.IGNORECASE)


class _Frame(NamedTuple):
    """A conversation's roles, and the stretches that the template puts around their texts."""

    roles: list[str]
    stretches: list[str]
    patterns: list[re.Pattern[str]]


class Departures:
    def __init__(self, template: Template) -> None:
        self._template = template
        tokenizer = template.tokenizer
        adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        self._own_bos = tokenizer.bos_token if adds_bos else None
        self._frame = cache(self._make_frame)

    def departure(self, text: str) -> str | None:
        text = self._without_bos(text)
        if not (difference := self._difference(text)):
            return None
        causes = []
        head, _, tail = self._render([message("user", _GAP)]).partition(_GAP)
        if default := self._lacking_default(text, head):
            shown = show_spaces(excerpt(default, 120))
            causes.append(f'it lacks the system message that the template adds, "{shown}"')
            text = default + text
            difference = self._difference(text)
        ending = _beyond(text, tail)
        if difference and ending.strip() and not self._difference(text + ending):
            causes.append(
                f'it ends "{show_spaces(text[-_BEFORE:])}", before the answer begins, '
                f'where the template goes on "{show_spaces(ending)}"'
            )
        elif difference:
            causes.append(difference)
        return "; and ".join(causes)

    def _lacking_default(self, text: str, head: str) -> str:
        """What the template puts before a first question, if the text has no system message."""
        frame = self._frame(True, 0)
        if not frame or not (opening := frame.stretches[0]).strip() or not head.startswith(opening):
            return ""
        at = next(at for at in range(len(head) + 1) if text.startswith(head[at:]))
        return head[:at] if at > len(opening) and head[at:].strip() else ""

    def _difference(self, text: str) -> str | None:
        """Takes the messages out of the text, templates them again, and compares."""
        closest = None
        for system in (True, False):
            messages = None
            for exchanges in range(_MAX_EXCHANGES):
                if not (more := self._messages(text, self._frame(system, exchanges))):
                    break
                messages = more
            if not messages:
                continue
            expected = self._render(messages)
            # Words after the template's end are the start of the answer, given on purpose.
            if text == expected or (text.startswith(expected) and text[len(expected) :].strip()):
                return self._stray_marker(
                    [*(turn["content"] for turn in messages), text[len(expected) :]]
                )
            closest = max(
                closest or expected,
                expected,
                key=lambda rendered: common_prefix_length(rendered, text),
            )
        if closest:
            return _first_difference(text, closest)
        head, _, tail = self._render([message("user", _GAP)]).partition(_GAP)
        frame = self._frame(True, 0)
        if frame and frame.stretches[0].strip() and text.startswith(frame.stretches[0]):
            head = frame.stretches[0]
        if not text.startswith(head):
            return _first_difference(text, f"{head}…")
        return f'it ends "{show_spaces(text[-_AFTER:])}", and the template "…{show_spaces(tail)}"'

    def _stray_marker(self, contents: list[str]) -> str | None:
        """A turn that is marked wrongly passes for a part of the message before it."""
        frame = self._frame(True, 1) or self._frame(False, 1)
        markers = set(_MARKER.findall("".join(frame.stretches))) if frame else set()
        if len(contents) >= 2 * _MAX_EXCHANGES:
            return None
        for content in contents:
            places = [at for marker in markers if (at := content.find(marker)) >= 0]
            if places and not _OF_TOOLS.search(content):
                around = show_spaces(
                    content[max(0, min(places) - _BEFORE) : min(places) + 2 * _AFTER]
                )
                return f'it has "{around}", which is not how the template passes from turn to turn'
        return None

    def _render(self, messages: list[ChatMessage]) -> str:
        return self._without_bos(self._template.apply(Chat(messages)))

    def _without_bos(self, text: str) -> str:
        """The tokenizer's own BOS stands in for one that the text leaves out."""
        while self._own_bos and text.startswith(self._own_bos):
            text = text.removeprefix(self._own_bos)
        return text

    def _make_frame(self, system: bool, exchanges: int) -> _Frame | None:
        roles = ["user", "assistant"] * exchanges + ["user"]
        if system:
            roles.insert(0, "system")
        try:
            text = self._render([message(role, _GAP) for role in roles])
        except DecodescopeError:
            return None
        if len(stretches := text.split(_GAP)) != len(roles) + 1:
            return None
        return _Frame(roles, stretches, [re.compile(_loosely(stretch)) for stretch in stretches])

    def _messages(self, text: str, frame: _Frame | None) -> list[ChatMessage] | None:
        if not frame or not (match := frame.patterns[0].match(text)):
            return None
        messages = []
        for role, pattern in zip(frame.roles, frame.patterns[1:], strict=True):
            start = match.end()
            if not (match := pattern.search(text, start)):
                return None
            messages.append(message(role, text[start : match.start()].strip(" ")))
        return messages


def _loosely(stretch: str) -> str:
    """Matches it with other whitespace, and takes in as much of that around it as it has itself."""
    if not (marks := "".join(stretch.split())):
        return re.escape(stretch)
    before, after = len(stretch) - len(stretch.lstrip()), len(stretch) - len(stretch.rstrip())
    lead = rf"\s{{0,{before}}}"
    return lead + r"\s*".join(map(re.escape, marks)) + rf" *\s{{0,{after}}}"


def _beyond(text: str, tail: str) -> str:
    """The rest of `tail`, after as much of it as the text ends with."""
    return next(tail[at:] for at in range(len(tail), -1, -1) if text.endswith(tail[:at]))


def _first_difference(text: str, expected: str) -> str:
    at = common_prefix_length(text, expected)
    actual, wanted = (
        show_spaces(whole[max(0, at - _BEFORE) : at + _AFTER]) for whole in (text, expected)
    )
    return f'it has "{actual}" where the template has "{wanted}"'
