"""Reads a request that an application sent. Unlike a file's row, it is never refused."""

from contextlib import suppress
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.protocols.messages import without_blocks
from decodescope.protocols.protocol import Body, Protocol, objects_in
from decodescope.spec.declaration import Changes, validated
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.own_settings import AUTO_KEYS, checked_own
from decodescope.spec.pasted.request import template_arguments
from decodescope.spec.prompt_sets.conversations import read_turn
from decodescope.spec.prompt_sets.row import Row, RowError
from decodescope.spec.prompt_sets.row_settings import settings_in
from decodescope.spec.run_spec import MAX_TOKENS, RunSpec

# What an application does not set is the server's to choose.
RECORDING_SPEC = RunSpec(
    model="unknown",
    max_tokens=MAX_TOKENS,
    left_to_stack=AUTO_KEYS,
    keep_cache=True,
    detail="timing",
).model_copy(update={"replay": True})
# The same, once a request has brought a grammar.
WITH_OWN_GRAMMARS = RECORDING_SPEC.model_copy(
    update={"grammar": Grammar(format="json", text="", per_prompt=True)}
)
_PROMPT_FIELDS = ("messages", "prompt", "input_prefix")
_UNREADABLE = (RowError, DecodescopeError, RecursionError)


def read_recorded(protocol: Protocol, body: Body) -> Prompt:
    """What cannot be read is named in `unused`."""
    common, unread = protocol.read_request(body), list[str]()
    fields = {name: value for name, value in common.items() if name not in _PROMPT_FIELDS}
    settings = _settings(fields, unread)
    given = Row(fields).cells.get("stop") or []
    stops = given if isinstance(given, list | tuple) else [given]
    prompt = {"stop": [stop for stop in stops if stop and isinstance(stop, str)]}
    if not all(isinstance(stop, str) for stop in stops):
        unread.append("stop")
    with suppress(*_UNREADABLE):
        content = _content(protocol, common, unread)
        if content.get("messages"):
            settings.pop("raw", None)
        elif "text" in content and protocol.name != "ollama":
            settings["raw"] = True
        unused = {"unused": list(dict.fromkeys(unread)), "settings": settings}
        return validated(Prompt, content | prompt | unused)
    return Prompt(text="", settings=settings, unused=("its prompt",))


def _settings(fields: Body, unread: list[str]) -> Changes:
    with suppress(*_UNREADABLE):
        return _settings_of(fields)
    settings: Changes = {}
    for name, value in Row(fields).cells.items():
        try:
            settings |= _settings_of({name: value})
        except _UNREADABLE:
            unread.append(name)
    return settings


def _settings_of(fields: Body) -> Changes:
    settings = settings_in(row := Row(fields))
    if arguments := template_arguments(row):
        settings.setdefault("template_args", arguments)
    return checked_own(settings)


def _content(protocol: Protocol, common: Body, unread: list[str]) -> dict[str, Any]:
    prompt, suffix = common.get("input_prefix", common.get("prompt")), common.get("input_suffix")
    if "input_prefix" in common or common.get("suffix"):
        return {"prefix": prompt or "", "suffix": suffix or common.get("suffix") or ""}
    messages = objects_in(common.get("messages"))
    if isinstance(prompt, list) and not messages:
        if all(isinstance(token, int) for token in prompt):
            return {"ids": prompt}
        prompt = "\n".join(map(str, prompt))
    if system := common.get("system"):
        asked = messages or [{"role": "user", "content": prompt or ""}]
        messages = [{"role": "system", "content": system}, *asked]
    if not messages:
        return {"text": prompt or ""}
    return {"messages": [_turn(message, unread) for message in without_blocks(messages)]}


def _turn(message: Body, unread: list[str]) -> dict[str, Any]:
    """A part that is no text stands as its type in brackets."""
    content = message.get("content")
    if isinstance(content, list):
        content = [_text_of(part, unread) for part in content]
    if message.get("images"):
        unread.append("images")
    try:
        return read_turn(message | {"content": content or ""}, Row({}))
    except RowError:
        # Such as a call whose arguments are no JSON, which the application sends back as it came.
        unread.append("a message")
        return {"role": str(message.get("role")), "content": str(message)}


def _text_of(part: Any, unread: list[str]) -> str:
    if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
        return text
    unread.append(kind := str(part.get("type") if isinstance(part, dict) else "a part")[:40])
    return f"[{kind}]"
