"""From one row's columns to a prompt."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.files import MAX_FILE_LENGTH
from decodescope.spec.declaration import validated
from decodescope.spec.groups.prompts import Prompt
from decodescope.spec.prompt_sets.conversations import read_conversation, text_of
from decodescope.spec.prompt_sets.made_up import BYTES_A_TOKEN, MAX_MADE_UP_TOKENS, made_up_text
from decodescope.spec.prompt_sets.row import Row, RowError, in_common_form, is_blank, unpacked
from decodescope.spec.prompt_sets.row_settings import plain_count, take_settings
from decodescope.spec.prompt_sets.shapes import (
    REFERENCE_IDS,
    REFERENCE_LENGTHS,
    REFERENCES,
    STOP_COLUMNS,
    SYSTEM_COLUMNS,
    Shape,
    shape_of,
)

_MEDIA = ("image", "images", "image_url", "audio", "video")
# A shorter text can be part of a prompt by chance.
_PASSAGE_LENGTH = 60
_NAMES = ("id", "custom_id", "task_id", "question_id")


@dataclass
class Seen:
    """What the rows of one file have shown so far."""

    unused: set[str] = field(default_factory=set)
    made_up_prompts: int = 0
    made_up_tokens: int = 0
    first_places: dict[Shape, str] = field(default_factory=dict)

    def incomplete_rows(self) -> dict[str, str]:
        """By its place, a row whose prompt is only what goes with the prompt in the others."""
        return {
            place: f"has no text in {other.column}."
            for shape, place in self.first_places.items()
            for other in self.first_places
            if shape.column in other.after
        }


def shows_a_prompt(columns: dict[str, Any], column: str | None) -> bool:
    return bool(_shape(_row_of(columns, column), column))


def make_prompts(columns: Any, place: str, column: str | None, seen: Seen) -> list[Prompt]:
    """One, or one for each of the user's turns."""
    if isinstance(columns, RowError):
        raise columns
    if not isinstance(columns, dict):
        columns, column = {"prompt": columns}, None
    if not (shape := _shape(row := _row_of(columns, column), column)):
        raise RowError(
            f"does not show its prompt. It has: {', '.join(row.cells)[:200] or 'nothing'}."
        )
    seen.first_places.setdefault(shape, place)
    if medium := next(filter(row.has, _MEDIA), None):
        raise RowError(
            f"has a column {medium}, and only text can be sent. Take it out to run without it."
        )
    fields = _with_earlier_turns(
        _made_up(shape, row, seen) if shape.form == "length" else _input(shape, row), row
    )
    later_turns = fields.pop("later_turns", ())
    if "reference" not in fields:
        fields |= _reference(row)
    fields["stop"] = _stops(row)
    name = row.take(*_NAMES)
    try:
        fields |= {
            "place": place,
            "name": "" if name is None else str(name),
            "settings": take_settings(row),
        }
        if fields["settings"].get("raw") and fields.get("messages"):
            raise RowError(
                "is raw, and has messages or a system message, which need the chat template."
            )
        unused = [name for name in dict.fromkeys(row.unused) if name not in seen.unused]
        seen.unused.update(unused)
        return [
            validated(Prompt, one)
            for one in (fields | {"unused": unused}, *_later(fields, later_turns, row))
        ]
    except DecodescopeError as error:
        raise RowError(f"cannot be used. {error}") from error


def _row_of(columns: dict[str, Any], column: str | None) -> Row:
    """A log's request is read by its protocol, unless the user has named one of its columns."""
    url = str(columns.get("url") or "")
    return Row(columns if column else in_common_form(columns, url, is_of_a_set=True))


def _later(first: dict[str, Any], questions: Sequence[str], row: Row) -> Iterator[dict[str, Any]]:
    """MT-Bench lists a reference for each turn, if it has any."""
    shared = {name: first[name] for name in ("stop", "place", "name", "settings")}
    listed = unpacked(row.cells.get("reference"))
    references = listed[1:] if isinstance(listed, list) else []
    for question, reference in zip(questions, chain(references, repeat(None)), strict=False):
        message = {"role": "user", "content": question}
        yield shared | {
            "messages": [message],
            "follows": True,
            "reference": _first_answer(reference),
        }


def _shape(row: Row, column: str | None) -> Shape | None:
    names = frozenset(row.cells)
    # Clients send an empty suffix with every request.
    if "model" in names and not row.cells.get("suffix"):
        names -= {"suffix"}
    return shape_of(names, column)


def _stops(row: Row) -> list[Any]:
    """Not through `take`, to which a cell of line breaks alone is blank."""
    row.used.update(STOP_COLUMNS)
    cells = (unpacked(row.cells.get(name) or []) for name in STOP_COLUMNS)
    return [stop for cell in cells for stop in (cell if isinstance(cell, list) else [cell])]


def _input(shape: Shape, row: Row) -> dict[str, Any]:
    value = row.cells[shape.column]
    row.used.add(shape.column)
    match shape.form:
        case "infill":
            row.used.update(shape.after)
            return {"prefix": value, "suffix": row.cells.get(shape.after[0], "")}
        case "ids":
            return {"ids": _ids(value, shape.column)}
        case "conversation":
            return read_conversation(unpacked(value), row)
        case "turns" if (
            isinstance(turns := unpacked(value), list) and turns and isinstance(turns[0], str)
        ):
            first, *later = (_text(turn, shape, row) for turn in turns)
            return {"text": first, "later_turns": later}
    if isinstance(value, list) and value:
        return {"ids": value} if isinstance(value[0], int) else read_conversation(value, row)
    if shape.form == "templated":
        ids = _ids(row.take("tok_input") or [], "tok_input")
        if ids and value == "":
            return {"ids": ids}
        return {"text": _text(value, shape, row), "templated": True, "ids": ids}
    return {"text": _text(value, shape, row)}


def _made_up(shape: Shape, row: Row, seen: Seen) -> dict[str, Any]:
    length = str(plain_count(row.take(shape.column))).removesuffix(".0")
    if not length.isdecimal() or not 0 < int(length) <= MAX_MADE_UP_TOKENS:
        raise RowError(
            f"should have a count from 1 to {MAX_MADE_UP_TOKENS:,} as its {shape.column}."
        )
    seen.made_up_tokens += int(length)
    seen.made_up_prompts += 1
    if seen.made_up_tokens > (most := MAX_FILE_LENGTH // BYTES_A_TOKEN):
        raise DecodescopeError(
            f"The trace is over the limit of {most:,} prompt tokens. Keep fewer rows."
        )
    return {"text": made_up_text(seen.made_up_prompts, int(length))}


def _text(value: Any, shape: Shape, row: Row) -> str:
    if not isinstance(value, str) or not value.strip():
        raise RowError(f"has no text in {shape.column}.")
    before, after = (
        [text for name in names if (text := _passage(row, name))]
        for names in (shape.before, shape.after)
    )
    # Some sets keep the context that a finished prompt was made from.
    before = [text for text in before if len(text) < _PASSAGE_LENGTH or text not in value]
    return "\n\n".join([*before, value, *after])


def _passage(row: Row, name: str) -> str:
    """Anything but text, such as the token ids of Ollama's context, is left unused."""
    value = row.cells.get(name)
    parts: list[Any] = (
        value if isinstance(value, list) else [str(value) if type(value) in (int, float) else value]
    )
    if not all(isinstance(part, str) for part in parts) or is_blank(row.take(name)):
        return ""
    return "\n\n".join(parts)


def _with_earlier_turns(fields: dict[str, Any], row: Row) -> dict[str, Any]:
    """Puts the system and history columns before the prompt."""
    text, turns = fields.get("text"), fields.get("messages", [])
    is_message = text and not fields.get("templated")
    if is_message and row.has("history"):
        history = [*_history(unpacked(row.take("history"))), {"role": "user", "content": text}]
        turns, text = read_conversation(history, row)["messages"], None
        fields = fields | {"messages": turns, "text": None}
    # MLPerf's sets keep it beside the text that it is already part of.
    if not (is_message or turns or row.has("system")) or not (system := row.take(*SYSTEM_COLUMNS)):
        return fields
    turn = {"role": "system", "content": text_of(system)}
    if text and is_message:
        return fields | {"messages": [turn, {"role": "user", "content": text}], "text": None}
    if turns and turns[0]["role"] != "system":
        return fields | {"messages": [turn, *turns]}
    if (turns and turns[0]["content"] == turn["content"]) or (text and turn["content"] in text):
        return fields
    raise RowError(
        "has a system column, which can only go with a column named prompt, or with messages "
        "that have no system message. Remove it, or rename the prompt's column."
    )


def _history(history: Any) -> list[Any]:
    """Messages, or pairs of a question and its answer."""
    if not isinstance(history, list):
        raise RowError("should have a list of messages, or of pairs of texts, as its history.")
    turns = []
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            turns += [
                {"role": "user", "content": item[0]},
                {"role": "assistant", "content": item[1]},
            ]
        else:
            turns.append(item)
    return turns


def _reference(row: Row) -> dict[str, Any]:
    if (length := row.take(*REFERENCE_LENGTHS)) is not None:
        row.used.update(("ref_output", *REFERENCE_IDS))
        return {"reference_length": plain_count(length)}
    if (ids := row.take(*REFERENCE_IDS)) is not None:
        row.used.add("ref_output")
        return {"reference_length": len(_ids(ids, "tok_ref_output"))}
    for name in REFERENCES:
        if name not in row.used and (text := _first_answer(row.cells.get(name))):
            row.used.add(name)
            return {"reference": text}
    return {}


def _first_answer(value: Any) -> str | None:
    """SQuAD and MT-Bench list several."""
    if isinstance(value, list):
        return _first_answer(value[0]) if value else None
    if isinstance(value, dict):
        return _first_answer(value.get("text"))
    is_text = type(value) in (str, int, float) and not is_blank(value)
    return str(value) if is_text else None


def _ids(value: Any, column: str) -> list[Any]:
    # In a cell they are spelled as JSON, or as numpy prints them.
    if isinstance(value, str) and re.fullmatch(r"[\[(]?[\d\s,]*[\])]?", value.strip()):
        return re.findall(r"\d+", value)
    if not isinstance(value, list):
        raise RowError(f"should have a list of token ids in {column}.")
    return value
