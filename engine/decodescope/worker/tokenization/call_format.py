"""Learns from a chat template how its model writes the call of a tool."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.grammar.tools import CallFormat
from decodescope.worker.tokenization.template import Chat, ChatMessage, Template, message

# Some templates insist on an id of nine letters.
_NAME, _ANSWER, _ID = "MarkToolkraM", "MarkAnswerkraM", "MarkIkraM"
_ARGUMENTS = {"MarkKeykraM": "MarkValuekraM"}
_CALL = re.compile(
    rf'(.+?){_NAME}(.*?)\{{\s*"MarkKeykraM"\s*:\s*"MarkValuekraM"\s*\}}(.*)', re.DOTALL
)


def call_format(template: Template, chat: Chat, eos_texts: Sequence[str]) -> CallFormat | None:
    """None unless it writes the tool's name, and then its arguments as JSON.

    Of the chat, only the tools and the template's arguments matter.
    """

    def render(answer: ChatMessage) -> str:
        return template.apply(chat._replace(messages=[message("user", "Hi"), answer]), False)

    # Templates take the arguments either as an object or as its text.
    for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)):
        with suppress(DecodescopeError):
            opening, _, closing = render(message("assistant", _ANSWER)).partition(_ANSWER)
            prompt = template.apply(chat._replace(messages=[message("user", "Hi")]))
            whole = render(_calling(arguments))
            for before in (opening.rstrip(), prompt.rstrip()):
                if whole.startswith(before) and (
                    parts := _parts(whole[len(before) :].removesuffix(closing), eos_texts)
                ):
                    return parts
    return None


def _calling(arguments: Any) -> ChatMessage:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return message("assistant", "") | {"tool_calls": [call]}


def _parts(turn: str, eos_texts: Sequence[str]) -> CallFormat | None:
    for eos in filter(None, eos_texts):
        turn = turn.partition(eos)[0]
    # The model would make up an id, which no fixed text can stand for.
    if _ID in turn or turn.count(_NAME) != 1 or not (match := _CALL.fullmatch(turn.strip())):
        return None
    return CallFormat(*match.groups())
