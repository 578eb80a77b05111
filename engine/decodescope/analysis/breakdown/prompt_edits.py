"""Edits a session's prompts so that their start stays the same, as a finding advises."""

import json
import re
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from decodescope.analysis.breakdown.prefixes import Part, cache_losses, first_change, parts_of
from decodescope.formatting import common_prefix_length
from decodescope.protocols.known import protocol_at
from decodescope.protocols.protocol import as_object
from decodescope.session.session import Session
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.recorded import read_recorded

_SENTENCE, _WORD = re.compile(r".*?(?:[.;!?]\s+|\n+|$)", re.DOTALL), re.compile(r"\S+\s*|\s+")
# A sentence that is longer than this is not moved whole, and a larger change is another text.
_SHORT_CHANGE, _LARGEST_CHANGE = 200, 2000
_ALIGNED_SEGMENTS = 2000
_TOOLS, _RAW = "the tools", "the prompt"
# The fields of a body that hold its prompt, in the order in which a model reads them.
_PROMPT_FIELDS = ("system", "instructions", "messages", "input", "prompt", "text")
_TEXT_FIELDS = (*_PROMPT_FIELDS, "content", "output")


class Change(NamedTuple):
    """A stretch of a prompt, and what another request has in its place."""

    start: int
    text: str
    other: str


class PromptEdit(NamedTuple):
    name: str
    # What the user is to do in the application.
    instruction: str
    apply: Callable[[Prompt], Prompt]


class _Text(NamedTuple):
    """Where a string stands in a body."""

    holder: Any
    key: str | int

    @property
    def value(self) -> str:
        return str(self.holder[self.key])

    def set(self, value: str) -> None:
        self.holder[self.key] = value


def can_be_edited(old: Part, new: Part) -> bool:
    if old.name != new.name:
        return False
    if new.name == _TOOLS:
        return _as_a_set(json.loads(old.text)) == _as_a_set(json.loads(new.text))
    return bool(_changes(new, old.text))


def prompt_edit(session: Session, requests: list[int]) -> PromptEdit:
    """For the requests of a finding that `can_be_edited`."""
    losses = (loss for loss in cache_losses(session) if loss.request in requests)
    worst = max(losses, key=lambda loss: loss.reusable - loss.cached)
    pair = first_change(session, worst.request, worst.earlier)
    assert pair
    old, new = pair
    if new.name == _TOOLS:
        tools = session.body_fields(worst.earlier).get("tools")
        instruction = (
            "Send the tools in the same order, and with the same key order, in every turn."
        )
        return PromptEdit("the tools held still", instruction, lambda one: _with_tools(one, tools))
    example = _changes(new, old.text)[0].text.strip()[:_SHORT_CHANGE].replace("`", "'")
    # After a chat template, the end of the last message is not the end of the text.
    if new.name == _RAW:
        instruction = f"Keep `{example}` the same in every request."
        return PromptEdit("the change held still", instruction, lambda one: _held(one, old))
    instruction = f"Move `{example}` from {new.name} to the end of the last message."
    return PromptEdit("the change moved", instruction, lambda one: _moved(one, old, new))


def with_opening(prompt: Prompt, opening: str) -> Prompt:
    """No cache has seen a prompt that begins with a new one."""

    def begin(body: Any) -> None:
        if first := next(_texts(body), None):
            first.set(opening + first.value)

    return prompt if prompt.follows else _edited(prompt, begin)


def _changes(part: Part, other: str) -> list[Change]:
    """By sentence, or else by word. Empty if the two are not the same text but for a little."""
    for pattern, limit in ((_SENTENCE, _SHORT_CHANGE), (_WORD, _LARGEST_CHANGE)):
        changes = list(_differences(part, other, pattern))
        size = sum(len(change.text) for change in changes)
        if 0 < size <= min(limit, len(part.text) / 2):
            return changes
    return []


def _differences(part: Part, other: str, pattern: re.Pattern[str]) -> Iterator[Change]:
    ours, theirs = (list(filter(None, pattern.findall(text))) for text in (part.text, other))
    same = common_prefix_length(tuple(map(hash, ours)), tuple(map(hash, theirs)))
    offset, ours, theirs = sum(map(len, ours[:same])), ours[same:], theirs[same:]
    # Texts that repeat themselves can be aligned in many ways, so the plainest is tried first.
    if len(ours) == len(theirs):
        pairs = enumerate(zip(ours, theirs, strict=True))
        spans = [(at, at + 1, at, at + 1) for at, (own, its) in pairs if own != its]
    elif part.name == _RAW and ours[1:8] == theirs[1:8]:
        spans = [(0, 1, 0, 1)]
    else:
        ours, theirs = _without_the_common_end(ours, theirs)
        edits = SequenceMatcher(None, ours[:_ALIGNED_SEGMENTS], theirs[:_ALIGNED_SEGMENTS])
        spans = [edit[1:] for edit in edits.get_opcodes() if edit[0] != "equal"]
    for start, end, its_start, its_end in spans:
        # A raw prompt also grows at its end, which costs no cache.
        if part.name != _RAW or sum(map(len, theirs[its_end:])) > _SHORT_CHANGE:
            text, its = "".join(ours[start:end]), "".join(theirs[its_start:its_end])
            yield Change(offset + sum(map(len, ours[:start])), text, its)


def _without_the_common_end(ours: list[str], theirs: list[str]) -> tuple[list[str], list[str]]:
    same = common_prefix_length(*(tuple(map(hash, reversed(own))) for own in (ours, theirs)))
    # Some of it stays, to show that the change is not at the end.
    same = max(0, same - _SHORT_CHANGE)
    return ours[: len(ours) - same], theirs[: len(theirs) - same]


def _changes_in(prompt: Prompt, versions: tuple[Part, ...]) -> tuple[Part, list[Change]] | None:
    """Its own version of that part, and how it differs from the first of these that is not it."""
    part = next((one for one in parts_of(prompt) if one.name == versions[0].name), None)
    other = part and next((one for one in versions if one.text != part.text), None)
    return (part, _changes(part, other.text)) if part and other else None


def _held(prompt: Prompt, old: Part) -> Prompt:
    found = _changes_in(prompt, (old,))
    return _edited(prompt, lambda body: _replace(body, *found, True)) if found else prompt


def _moved(prompt: Prompt, old: Part, new: Part) -> Prompt:
    def move(body: Any) -> None:
        assert found
        if taken := _replace(body, *found, False):
            *_, last = _texts(body)
            last.set(f"{last.value}\n{taken}")

    found = _changes_in(prompt, (old, new))
    return _edited(prompt, move) if found else prompt


def _replace(body: Any, part: Part, changes: list[Change], is_held: bool) -> str:
    """Takes the changes out, or puts the other text in their place. Returns what was there."""
    taken = []
    for text in _texts(body):
        # A message may be given in several blocks.
        if not text.value or (offset := part.text.find(value := text.value)) < 0:
            continue
        own = [one for one in changes if 0 <= one.start - offset < len(value) and one not in taken]
        for change in reversed(own):
            start = change.start - offset
            value = value[:start] + change.other * is_held + value[start + len(change.text) :]
        text.set(value)
        taken += own
    return " ".join(change.text.strip() for change in taken)


def _texts(holder: Any, keys: tuple[str, ...] = _PROMPT_FIELDS) -> Iterator[_Text]:
    places: Any = range(len(holder)) if isinstance(holder, list) else filter(holder.get, keys)
    for key in places:
        if isinstance(holder[key], str):
            yield _Text(holder, key)
        elif isinstance(holder[key], list | dict):
            yield from _texts(holder[key], _TEXT_FIELDS)


def _with_tools(prompt: Prompt, tools: Any) -> Prompt:
    def hold(body: Any) -> None:
        if _as_a_set(body.get("tools") or []) == _as_a_set(tools):
            body["tools"] = tools

    if prompt.recorded:
        return _edited(prompt, hold)
    hold(settings := dict(prompt.settings))
    return prompt.model_copy(update={"settings": settings})


def _as_a_set(tools: Any) -> set[str]:
    return {json.dumps(tool, sort_keys=True) for tool in tools}


def _edited(prompt: Prompt, edit: Callable[[Any], object]) -> Prompt:
    """A recorded request is edited in its own body, so that nothing else about it changes."""
    if not (recorded := prompt.recorded):
        edit(fields := prompt.model_dump(mode="json"))
        return Prompt.model_validate(fields).model_copy(update={"settings": prompt.settings})
    if not (body := as_object(recorded.body.encode())) or not (
        protocol := protocol_at(recorded.route)
    ):
        return prompt
    edit(body)
    sent = recorded.model_copy(update={"body": json.dumps(body, ensure_ascii=False)})
    kept = {"recorded": sent, "timestamp_ms": prompt.timestamp_ms, "name": prompt.name}
    return read_recorded(protocol, body).model_copy(update=kept)
