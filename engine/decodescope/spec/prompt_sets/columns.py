"""From one row's columns to a prompt."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.spec.declaration import validated
from decodescope.spec.prompts import Prompt

# MLPerf's, whose text has been through a chat template.
_TEMPLATED = ("input", "text_input")
_CERTAIN = ("prompt", "prompts", "messages", "prefix")
_LIKELY = (*_TEMPLATED, "text", "question", "instruction")
_REFERENCES = ("ref_output", "reference")
_REFERENCE_LENGTHS = ("tok_ref_output_len", "tok_output_len", "tok_output_length")
_REFERENCE_IDS = ("tok_ref_output", "tok_output")
_OF_MLPERF = {"tok_input", "ref_output", "stop_sequence", *_REFERENCE_LENGTHS, *_REFERENCE_IDS}
KNOWN = {*_CERTAIN, *_LIKELY, *_REFERENCES, *_OF_MLPERF, "id", "suffix", "stop", "system"}


class RowError(Exception):
    """Its message goes on from "Row 3 of FILE"."""


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def shows_a_prompt(row: dict[str, Any], column: str | None) -> bool:
    return bool(
        _choose({plain_name(name) for name, value in row.items() if value is not None}, column)
    )


def make_prompt(row: Any, place: str, column: str | None) -> Prompt:
    if isinstance(row, RowError):
        raise row
    if not isinstance(row, dict):
        row, column = {"prompt": row}, None
    cells = {plain_name(name): value for name, value in row.items() if value is not None}
    if not (chosen := _choose(set(cells), column)):
        raise RowError(f"does not show its prompt. It has: {', '.join(cells)[:200] or 'nothing'}.")
    given = {name: value for name, value in cells.items() if value != ""}
    settings = {"place": place, "name": str(given.get("id", ""))} | _reference(cells, given)
    settings |= _input(chosen, cells[chosen], given)
    if "system" in given and chosen != "system":
        settings = _with_system(settings, given["system"])
    if stop := _unpacked(_first(given, ("stop_sequence", "stop"))):
        settings["stop"] = [stop] if isinstance(stop, str) else stop
    try:
        return validated(Prompt, settings)
    except DecodescopeError as error:
        raise RowError(f"cannot be used. {error}") from error


def _choose(names: set[str], column: str | None) -> str | None:
    if column:
        return plain_name(column) if plain_name(column) in names else None
    templated = _TEMPLATED if names & _OF_MLPERF else ()
    for group in ((*_CERTAIN, *templated), _LIKELY, ("tok_input",)):
        if present := names.intersection(group):
            return present.pop() if len(present) == 1 else None
    return None


def _input(column: str, value: Any, given: dict[str, Any]) -> dict[str, Any]:
    if column == "prefix":
        return {"prefix": value, "suffix": given.get("suffix", "")}
    if column == "tok_input":
        return {"ids": _ids(value, column)}
    if column == "messages":
        value = _unpacked(value)
    if isinstance(value, list) and value:
        return {"ids": value} if isinstance(value[0], int) else _conversation(value)
    if column == "messages":
        raise RowError("should have a list of messages, each with a role and a content.")
    ids = _ids(given["tok_input"], "tok_input") if "tok_input" in given else []
    if column in _TEMPLATED and ids and value == "":
        return {"ids": ids}
    if not isinstance(value, str) or not value.strip():
        raise RowError(f"has no text in {column}.")
    if column in _TEMPLATED:
        return {"text": value, "templated": True, "ids": ids}
    return {"text": value}


def _with_system(settings: dict[str, Any], system: Any) -> dict[str, Any]:
    text, turn = settings.get("text"), {"role": "system", "content": system}
    if text and not settings.get("templated"):
        return settings | {"text": None, "messages": [turn, {"role": "user", "content": text}]}
    if (turns := settings.get("messages")) and turns[0]["role"] != "system":
        return settings | {"messages": [turn, *turns]}
    if (turns and turns[0] == turn) or (text and str(system) in text):
        return settings
    raise RowError(
        "has a system column, which can only go with a column named prompt, or with messages "
        "that have no system message. Remove it, or rename the prompt's column."
    )


def _conversation(messages: list[Any]) -> dict[str, Any]:
    turns = []
    for message in messages:
        items = message.items() if isinstance(message, dict) else ()
        turn = {plain_name(str(name)): value for name, value in items if value is not None}
        if more := sorted(set(turn) - {"role", "content", "name"}):
            raise RowError(
                f"has a message with the key `{more[0]}`. Name its keys role and content."
            )
        content = turn.get("content")
        if isinstance(content, list):
            with suppress(TypeError, KeyError):
                content = "".join(part["text"] for part in content)
        if not isinstance(turn.get("role"), str) or not isinstance(content, str):
            raise RowError("has a message that lacks a role, or text as its content.")
        turns.append({"role": turn["role"].strip().lower(), "content": content})
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        roles = ", ".join(dict.fromkeys(turn["role"] for turn in turns))[:200]
        raise RowError(f"has no text in a message whose role is user. Its roles are: {roles}.")
    # A data set's conversation ends with the answer that it expects.
    if len(turns) > 1 and turns[-1]["role"] == "assistant":
        return {"messages": turns[:-1], "reference": turns[-1]["content"]}
    return {"messages": turns}


def _reference(cells: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if (length := _first(given, _REFERENCE_LENGTHS)) is not None:
        # A spreadsheet may set the thousands apart.
        return {"reference_length": re.sub(r"(?<=\d)[,\s](?=\d{3}\b)", "", str(length))}
    if (ids := _first(given, _REFERENCE_IDS)) is not None:
        return {"reference_length": len(_ids(ids, "tok_ref_output"))}
    return {"reference": _first(cells, _REFERENCES)}


def _first(cells: dict[str, Any], names: Iterable[str]) -> Any:
    return next((cells[name] for name in names if name in cells), None)


def _ids(value: Any, column: str) -> list[Any]:
    # In a cell they are spelled as JSON, or as numpy prints them.
    if isinstance(value, str) and re.fullmatch(r"[\[(]?[\d\s,]*[\])]?", value.strip()):
        return re.findall(r"\d+", value)
    if not isinstance(value, list):
        raise RowError(f"should have a list of token ids in {column}.")
    return value


def _unpacked(value: Any) -> Any:
    """A list that a cell spells as JSON, or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                items = parse(value.strip())
                if isinstance(items, list) and all(isinstance(item, str | dict) for item in items):
                    return items
    return value
