"""Structural tags: free text, in which a trigger opens a tag that holds JSON of a schema."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from decodescope.errors import GrammarError
from decodescope.formatting import excerpt, listed, show_spaces
from decodescope.grammar.schema import parse_schema
from decodescope.grammar.validity import Validity, validate_output

_OPTIONS = ("at_least_one", "stop_after_first")
_WHITESPACE = " \t\r\n"


class Tag(NamedTuple):
    begin: str
    schema: Any
    end: str


class Call(NamedTuple):
    """One use of a tag in an output. Its places count bytes."""

    # Those that begin as it does. There are none if its trigger leads to no tag.
    tags: list[Tag]
    start: int
    json_start: int
    # Both are the output's length if the JSON does not end.
    json_end: int
    end: int
    is_closed: bool = False


class StructuralTags(NamedTuple):
    tags: list[Tag]
    triggers: list[str]
    # Whether the output must begin with a tag, and whether it ends with its first.
    at_least_one: bool = False
    stop_after_first: bool = False

    def trigger_of(self, tag: Tag) -> str:
        return next(trigger for trigger in self.triggers if tag.begin.startswith(trigger))

    def document(self) -> dict[str, Any]:
        """In xgrammar's newer form, which alone has the options."""
        tags = [
            {"begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": end}
            for begin, schema, end in self.tags
        ]
        options = {name: True for name in _OPTIONS if getattr(self, name)}
        content = {"type": "triggered_tags", "triggers": self.triggers, "tags": tags} | options
        return {"type": "structural_tag", "format": content}

    def calls(self, output: bytes) -> Iterator[Call]:
        text, position = output.decode("latin-1"), 0
        triggers = [_bytewise(trigger) for trigger in self.triggers]
        while starts := [at for trigger in triggers if (at := text.find(trigger, position)) >= 0]:
            yield (call := self._call_at(text, min(starts)))
            position = call.end

    def judge(self, output: bytes, has_ended: bool = True) -> Validity:
        """In an output that was cut off, the last tag may be unfinished."""
        calls, verdict = list(self.calls(output)), Validity(True if has_ended else None)
        if self.at_least_one and calls and calls[0].start:
            return Validity(False, "it does not begin with a tag")
        for call in calls:
            if not call.is_closed and not has_ended:
                return Validity(None)
            of_call = _judge_call(call, output)
            if of_call.valid is False:
                return of_call
            verdict = verdict if of_call.valid else of_call
        if self.at_least_one and has_ended and not calls:
            return Validity(False, "it holds none of the tags")
        if self.stop_after_first and has_ended and calls:
            ends = [tag.end.encode() for tag in calls[0].tags]
            if output[calls[0].json_end :] not in ends:
                return Validity(False, "it goes on after its first tag")
        return verdict

    def _call_at(self, text: str, start: int) -> Call:
        fitting = [tag for tag in self.tags if text.startswith(_bytewise(tag.begin), start)]
        if not fitting:
            return Call([], start, len(text), len(text), len(text))
        begin = max((tag.begin for tag in fitting), key=len)
        tags, json_start = (
            [tag for tag in fitting if tag.begin == begin],
            start + len(begin.encode()),
        )
        try:
            json_end = json.JSONDecoder().raw_decode(text, _past_whitespace(text, json_start))[1]
        except (ValueError, RecursionError):
            return Call(tags, start, json_start, len(text), len(text))
        for at in range(json_end, _past_whitespace(text, json_end) + 1):
            if closing := [tag for tag in tags if text.startswith(_bytewise(tag.end), at)]:
                return Call(closing, start, json_start, at, at + len(closing[0].end.encode()), True)
        return Call(tags, start, json_start, json_end, len(text))


def _bytewise(text: str) -> str:
    """With one character for each byte, as an output is searched."""
    return text.encode().decode("latin-1")


def _past_whitespace(text: str, position: int) -> int:
    while position < len(text) and text[position] in _WHITESPACE:
        position += 1
    return position


def _judge_call(call: Call, output: bytes) -> Validity:
    if not call.tags:
        opening = output[call.start :][:40].decode(errors="replace")
        return Validity(False, f"`{show_spaces(opening)}` begins none of the tags")
    content = output[call.json_start : call.json_end]
    verdicts = [validate_output(json.dumps(tag.schema), content) for tag in call.tags]
    verdict = next((verdict for verdict in verdicts if verdict.valid is not False), verdicts[0])
    begin, _, end = call.tags[0]
    if verdict.valid is False:
        return verdict._replace(problem=f"after `{show_spaces(begin)}`, {verdict.problem}")
    if not call.is_closed:
        return Validity(False, f"`{show_spaces(begin)}` is not closed by `{show_spaces(end)}`")
    return verdict


def is_structural_tag(document: Any) -> bool:
    return isinstance(document, dict) and (
        document.get("type") == "structural_tag" or document.keys() == {"structures", "triggers"}
    )


@lru_cache(64)
def parse_structural_tags(text: str) -> StructuralTags:
    """The form with `structures`, or xgrammar's `format` of the type `triggered_tags` or `tag`."""
    if not is_structural_tag(document := parse_schema(text)):
        raise _error('it should be an object with "type": "structural_tag"')
    if "format" not in document:
        _check_keys(document, "type", "structures", "triggers")
        return _checked(document.get("structures"), document.get("triggers"))
    _check_keys(document, "type", "format")
    content = document["format"]
    kind = content.get("type") if isinstance(content, dict) else None
    if kind == "tag":
        return _checked([content], [content.get("begin")], at_least_one=True, stop_after_first=True)
    if kind != "triggered_tags":
        raise _error(f"only the formats triggered_tags and tag are read, and this is {kind!s:.40}")
    _check_keys(content, "type", "triggers", "tags", *_OPTIONS)
    options = {name: bool(content.get(name)) for name in _OPTIONS}
    return _checked(content.get("tags"), content.get("triggers"), **options)


def _checked(entries: Any, triggers: Any, **options: bool) -> StructuralTags:
    if not isinstance(entries, list) or not entries:
        raise _error("it needs a list of tags, each with a begin, a schema and an end")
    if not isinstance(triggers, list) or not all(
        _is_text(trigger) and trigger for trigger in triggers
    ):
        raise _error("it needs a list of triggers, each a text that some tag begins with")
    tags = list(map(_tag, entries))
    for tag in tags:
        if sum(tag.begin.startswith(trigger) for trigger in triggers) != 1:
            raise _error(f"the tag {excerpt(tag.begin, 60)!r} must begin with exactly one trigger")
    for trigger in triggers:
        if not any(tag.begin.startswith(trigger) for tag in tags):
            raise _error(f"no tag begins with the trigger {excerpt(trigger, 60)!r}")
    return StructuralTags(tags, triggers, **options)


def _tag(entry: Any) -> Tag:
    if not isinstance(entry, dict) or not all(_is_text(entry.get(key)) for key in ("begin", "end")):
        raise _error("each tag needs a begin and an end, both of them text")
    if "schema" in entry:
        _check_keys(entry, "begin", "schema", "end")
        return Tag(entry["begin"], entry["schema"], entry["end"])
    _check_keys(entry, "type", "begin", "content", "end")
    content = entry.get("content")
    if not isinstance(content, dict) or "json_schema" not in content:
        raise _error("each tag needs a schema, or a content of the type json_schema")
    _check_keys(
        content, "type", "json_schema", *(["style"] if content.get("style") == "json" else [])
    )
    return Tag(entry["begin"], content["json_schema"], entry["end"])


def _is_text(value: Any) -> bool:
    """JSON can spell half a surrogate pair, which no output holds."""
    return isinstance(value, str) and value == value.encode(errors="ignore").decode()


def _check_keys(part: dict[str, Any], *known: str) -> None:
    """An option that is off does no harm."""
    if others := [key for key, value in part.items() if value and key not in known]:
        raise _error(f"it sets {listed(others)}, which would have no effect here")


def _error(problem: str) -> GrammarError:
    return GrammarError(f"The structural tag cannot be used: {problem}.")
