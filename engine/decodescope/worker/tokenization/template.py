"""Applies a model's chat template."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from decodescope.errors import DecodescopeError, first_line

ChatMessage: TypeAlias = dict[str, Any]
# The prompt gives these, and so a user cannot.
_TAKEN = ("messages", "tools", "add_generation_prompt", "tokenize", "chat_template")


class Chat(NamedTuple):
    messages: list[ChatMessage]
    tools: tuple[dict[str, Any], ...] = ()
    arguments: Mapping[str, Any] = MappingProxyType({})


class Template:
    # Whether it leaves the BOS to the tokenizer.
    adds_no_bos = False
    # The stop strings that come with it. As in Ollama, any of the user's take their place.
    stops: tuple[str, ...] = ()

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def apply(self, chat: Chat, add_generation_prompt: bool = True) -> str:
        tools = list(chat.tools) or None
        source = self.tokenizer.get_chat_template(tools=tools)
        for name in chat.arguments:
            if name in _TAKEN or not re.search(rf"\b{name}\b", source):
                raise DecodescopeError(
                    f"has the template argument {name}, which the model's chat template does "
                    "not take. Check its spelling, or leave it out."
                )
        try:
            text = self.tokenizer.apply_chat_template(
                chat.messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **chat.arguments,
            )
            # Half a surrogate pair, as a tool's JSON can hold, fails here.
            str(text).encode()
        except Exception as error:
            # A template is a small program, and can fail as any does.
            raise DecodescopeError(
                f"was refused by the model's chat template: {first_line(error).rstrip('.')}. "
                "Change its messages to suit that template, or send raw text."
            ) from error
        return str(text)


def message(role: str, content: str) -> ChatMessage:
    return {"role": role, "content": content}
