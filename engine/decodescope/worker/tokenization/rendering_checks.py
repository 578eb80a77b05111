"""Holds a rendered prompt to what was given. Templates drop text, and forget the assistant."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from decodescope.errors import DecodescopeError
from decodescope.formatting import excerpt, listed, show_spaces
from decodescope.worker.tokenization.template import Chat, ChatMessage, Template, message

_WORD = re.compile(r"/?[^\W\d]+")
_EMPTY_THOUGHT = re.compile(r"</?think>|\s")
_SHOWN = 40


class _Traced(NamedTuple):
    """What a template does to any conversation with these roles."""

    dropped: frozenset[int]
    drops_tools: bool
    wrong_ending: bool


class RenderingChecks:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._traced: dict[object, _Traced] = {}

    def problems(self, chat: Chat, text: str) -> dict[str, str]:
        """By kind. Each goes on from the prompt's name."""
        shape = (
            tuple(
                (turn["role"], bool(turn["content"]), "tool_calls" in turn)
                for turn in chat.messages
            ),
            bool(chat.tools),
            repr(chat.arguments),
        )
        if shape not in self._traced:
            self._traced[shape] = self._trace(chat)
        traced, problems = self._traced[shape], {}
        if missing := list(dict.fromkeys(_missing(chat, text, traced))):
            problems["dropped_text"] = (
                "lost text in the model's chat template, which left out "
                f"{listed(missing, 4)}. Put that text in a user's message, or use a model "
                "whose template takes it."
            )
        if traced.wrong_ending:
            problems["no_assistant_turn"] = (
                f'ends "{show_spaces(text[-_SHOWN:])}", which is not where the assistant\'s turn '
                "begins. Fix the generation prompt of the model's chat template."
            )
        return problems

    def _trace(self, chat: Chat) -> _Traced:
        """With a mark for each message's text, since a short text may be there by chance."""
        marked = [
            turn | {"content": turn["content"] and _mark(at)}
            for at, turn in enumerate(chat.messages)
        ]
        tools = tuple(
            tool | {"function": tool["function"] | {"name": _mark("tool")}} for tool in chat.tools
        )
        try:
            text = self._template.apply(chat := chat._replace(messages=marked, tools=tools))
        except DecodescopeError:
            # It reads the texts themselves.
            return _Traced(frozenset(), drops_tools=False, wrong_ending=False)
        dropped = frozenset(at for at, turn in enumerate(marked) if turn["content"] not in text)
        return _Traced(dropped, _mark("tool") not in text, self._ends_wrongly(chat, text))

    def _ends_wrongly(self, chat: Chat, text: str) -> bool:
        """Judged by how the template itself opens an answer that comes next."""
        answer, question = _mark("answer"), _mark("question")
        longer = [*chat.messages, message("assistant", answer), message("user", question)]
        try:
            whole = self._template.apply(chat._replace(messages=longer))
            bare = self._template.apply(chat, add_generation_prompt=False)
        except DecodescopeError:
            return False
        before, has_answer, after = whole.partition(answer)
        if not has_answer:
            return False
        opening, ending = (_after_the_last_text(part) for part in (before, text))
        if text == bare and opening.startswith(ending):
            return bool(_EMPTY_THOUGHT.sub("", opening.removeprefix(ending)))
        # The first word that opens an answer and no question, such as "assistant" or "/INST".
        of_a_question = _WORD.findall(after.partition(question)[0])
        cue = next((word for word in _WORD.findall(opening) if word not in of_a_question), None)
        eos = self._template.tokenizer.eos_token
        is_closed = eos and ending.rstrip().endswith(eos) and not opening.rstrip().endswith(eos)
        return bool(is_closed or (cue and cue not in ending))


def _mark(name: object) -> str:
    return f"Mark{name}kraM"


def _after_the_last_text(text: str) -> str:
    return text.rpartition("kraM")[2]


def _missing(chat: Chat, rendered: str, traced: _Traced) -> Iterator[str]:
    for at, turn in enumerate(chat.messages):
        which = f"message {at + 1} ({excerpt(turn['role'], 20)})"
        if at in traced.dropped:
            yield f"the text of {which}"
        for part, piece in _pieces(turn):
            if not _is_in(piece, rendered):
                yield f"{part} of {which}"
    for tool in chat.tools:
        function = tool["function"]
        name, schema = excerpt(function["name"], 30), function.get("parameters")
        properties = schema.get("properties") if isinstance(schema, dict) else None
        parameters = properties if isinstance(properties, dict) else {}
        if traced.drops_tools or not _is_in(function["name"], rendered):
            yield f"the tool {name}"
        elif not _is_in(str(function.get("description") or ""), rendered):
            yield f"the description of the tool {name}"
        elif not all(_is_in(str(parameter), rendered) for parameter in parameters):
            yield f"the parameters of the tool {name}"


def _pieces(turn: ChatMessage) -> Iterator[tuple[str, str]]:
    thought, _, answer = turn["content"].rpartition("</think>")
    yield "the text", answer
    yield "the reasoning", thought.replace("<think>", "")
    yield "the reasoning", turn.get("reasoning_content", "")
    for call in turn.get("tool_calls", ()):
        function = call.get("function", {})
        for piece in (function.get("name", ""), *_strings(function.get("arguments"))):
            yield "a tool call", piece


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _is_in(piece: str, rendered: str) -> bool:
    """A template may trim a text, indent it, or quote it."""
    if (piece := piece.strip()) in rendered:
        return True
    squeezed = _squeezed(rendered)
    return any(_squeezed(spelling) in squeezed for spelling in _spellings(piece))


def _spellings(piece: str) -> Iterator[str]:
    yield piece
    for ensure_ascii in (False, True):
        yield (quoted := json.dumps(piece, ensure_ascii=ensure_ascii)[1:-1])
        yield json.dumps(quoted, ensure_ascii=ensure_ascii)[1:-1]
    yield repr(piece)[1:-1]
    yield html.escape(piece)


def _squeezed(text: str) -> str:
    return "".join(text.split())
