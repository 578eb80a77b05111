"""Keeps a pasted request's own words for its settings, and tells which of them a server ignores."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from pydantic_core import to_jsonable_python

from decodescope.grammar.sources.wrappers import GRAMMAR_KEYS, SCHEMA_KEYS, grammar_under
from decodescope.spec.groups.written import GRAMMAR_KEY, NO_KEY, WrittenField
from decodescope.spec.pasted.fields import FOR_THE_SERVER
from decodescope.spec.prompt_sets.request_fields import NUMBERS
from decodescope.spec.prompt_sets.row import ENVELOPES
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS, value_of
from decodescope.stacks.request_fields import Reads, form_of, is_read

_KEYS = {name: key for key, names in NUMBERS.items() for name in names} | {
    "ignore_eos": "min_tokens",
    **{name: name for name in ("tool_choice", "stop", "system", "tools")},
    "stop_sequences": "stop",
    **dict.fromkeys(("think", "thinking", "reasoning", "reasoning_effort"), "template_args"),
    **dict.fromkeys(("chat_template_kwargs", "effort"), "template_args"),
}
_GRAMMAR_FIELDS = (*SCHEMA_KEYS, *GRAMMAR_KEYS, "regex")
# An SDK merges this into the body, so a text that has it shows a call's arguments.
_MERGED = "extra_body"
# In Messages, it holds both the grammar and a template's argument.
_CONFIG = "output_config"


def written_fields(body: dict[str, Any], prefix: str = "") -> Iterator[WrittenField]:
    """Their meanings are not known until the run's settings are."""
    for name, value in body.items():
        if name == _CONFIG and isinstance(value, dict) and "effort" in value:
            yield WrittenField(path=f"{name}.effort", value=value["effort"], key="template_args")
        if name in ENVELOPES and isinstance(value, dict):
            # A line of a log or of a batch file holds the whole request in one of these.
            holds_all = name == _MERGED or value.keys() & {"messages", "prompt", "input"}
            yield from written_fields(value, prefix if holds_all else f"{prefix}{name}.")
        elif name in _GRAMMAR_FIELDS and grammar_under(name, value):
            yield WrittenField(path=prefix + name, value=value, key=GRAMMAR_KEY)
        elif name in _KEYS and value is not None:
            yield WrittenField(path=prefix + name, value=value, key=_KEYS[name])
        elif FOR_THE_SERVER.fullmatch(name) and value is not None:
            yield WrittenField(path=prefix + name, value=value, key=NO_KEY)


def with_fields(body: dict[str, Any], fields: Iterable[WrittenField]) -> dict[str, Any]:
    for field in fields:
        envelopes, name = _split(field.path)
        inner = body
        for envelope in envelopes:
            inner = inner.setdefault(envelope, {})
        inner[name] = field.value
    return body


def names_of(key: str) -> Sequence[str]:
    """The fields that give a setting, on any server."""
    return _GRAMMAR_FIELDS if key == GRAMMAR_KEY else [name for name in _KEYS if _KEYS[name] == key]


def other_names_of(field: str) -> Sequence[str]:
    """Those of the setting that this field gives."""
    return names_of(GRAMMAR_KEY if field in _GRAMMAR_FIELDS else _KEYS.get(field, NO_KEY))


def meaning_in(spec: RunSpec, key: str) -> Any:
    if key == GRAMMAR_KEY:
        return spec.grammar and spec.grammar.text
    # As it will be after the session has been saved.
    return to_jsonable_python(value_of(spec, key)) if key in SETTINGS else None


def still_as_written(spec: RunSpec) -> list[WrittenField]:
    """Those whose settings have not been changed since."""
    return [
        field
        for field in spec.as_written
        # A session is a file from anyone, and may name only such fields as a paste gives.
        if (
            _name_of(field.path) in names_of(field.key)
            or FOR_THE_SERVER.fullmatch(_name_of(field.path))
        )
        and field.meaning == meaning_in(spec, field.key)
    ]


def ignored_fields(fields: Sequence[WrittenField], reads: Reads) -> list[WrittenField]:
    """A request that gives a setting in two ways needs only one of them read."""
    given = {field.key for field in fields if is_read(reads, field.path, field.value)}
    return [field for field in fields if field.key not in {*given, NO_KEY}]


def explain_ignored(field: WrittenField, reads: Reads, server: str) -> str:
    if field.key == GRAMMAR_KEY:
        grammar = grammar_under(_name_of(field.path), field.value)
        right = reads.grammars.get(grammar.format) if grammar else None
    elif field.key == "system":
        right = "messages"
    else:
        right = next(
            (one for one in sorted(reads.others) if _name_of(one) in names_of(field.key)), None
        )
    instead = f"Use `{right}` instead" if right else "It has no such field on this route"
    return f"{server} does not read `{form_of(field.path, field.value)}`. {instead}."


def _name_of(path: str) -> str:
    return _split(path)[1]


def _split(path: str) -> tuple[list[str], str]:
    """Its envelopes and its name, which may have a dot of its own, as `speculative.n_max` has."""
    *outer, _ = parts = path.split(".")
    envelopes = list(takewhile((*ENVELOPES, _CONFIG).__contains__, outer))
    return envelopes, ".".join(parts[len(envelopes) :])
