"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import msgspec

from decodescope.protocols.chat import calls_of
from decodescope.protocols.chunk import Chunk, Count, ReportedError, decoded
from decodescope.protocols.protocol import Body, Protocol, objects_in, renamed

# The blocks that a chat has outside a message's content.
_APART = ("tool_use", "tool_result", "thinking", "redacted_thinking")


class _Block(msgspec.Struct):
    """Or the part of one that an event adds, or the end of the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | msgspec.UnsetType | None = msgspec.UNSET

    def add_to(self, chunk: Chunk) -> None:
        chunk.reasoning += self.thinking or ""
        chunk.text += self.text or self.partial_json or ""
        if self.type == "tool_use":
            arguments = json.dumps(self.input, ensure_ascii=False) if self.input else ""
            chunk.add_call(self.name, arguments)


class _Usage(msgspec.Struct):
    # Without those that were read from the cache or written to it.
    input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens: Count | None = None


class _Event(msgspec.Struct):
    """Or a whole message."""

    type: str | None = None
    message: "_Event | None" = None
    content_block: _Block | None = None
    delta: _Block | None = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Messages(Protocol):
    name, title = "messages", "Messages"
    routes = "/messages"
    usual_route = "/v1/messages"
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    key_header = "x-api-key"

    def write_request(self, common: Body) -> tuple[str, Body]:
        body, messages = renamed(common, stop="stop_sequences"), list(common["messages"])
        if messages[0]["role"] in ("system", "developer"):
            body["system"] = messages.pop(0)["content"]
        body["messages"] = _in_blocks(messages)
        if "tools" in body:
            no_arguments = {"input_schema": {"type": "object"}}
            body["tools"] = [
                no_arguments | renamed(tool["function"], parameters="input_schema")
                for tool in body["tools"]
            ]
        if isinstance(choice := body.get("tool_choice"), dict):
            body["tool_choice"] = {"type": "tool"} | choice["function"]
        elif choice:
            body["tool_choice"] = {"type": "any" if choice == "required" else choice}
        if "json_schema" in body.get("response_format", ()):
            schema = body.pop("response_format")["json_schema"]["schema"]
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if "think" in body:
            body["thinking"] = {"type": "enabled" if body.pop("think") else "disabled"}
        return "/messages", body

    def read_request(self, body: Body) -> Body:
        common = renamed(body, stop_sequences="stop")
        common.pop("anthropic_version", None)
        if messages := objects_in(common.get("messages")):
            common["messages"] = list(without_blocks(messages))
        if isinstance(common.get("thinking"), dict):
            common["think"] = common.pop("thinking").get("type") != "disabled"
        if isinstance(common.get("output_config"), dict):
            config = common.pop("output_config")
            common |= renamed(config, format="response_format", effort="reasoning_effort")
        return common

    def is_shown_by(self, body: Body) -> bool:
        has_its_fields = body.keys() & {"stop_sequences", "output_config", "anthropic_version"}
        has_its_tools = any("input_schema" in tool for tool in objects_in(body.get("tools")))
        return "messages" in body and "max_tokens" in body and bool(has_its_fields or has_its_tools)

    def read_reply(self, data: bytes) -> Chunk:
        event = decoded(_decoder, data)
        if event.error or event.type == "error":
            raise ReportedError
        is_whole = event.type == "message"
        chunk = Chunk(is_last=is_whole or event.type == "message_stop", is_whole=is_whole)
        for block in filter(None, event.content or (event.content_block, event.delta)):
            block.add_to(chunk)
        chunk.finish_reason = event.delta.stop_reason if event.delta else event.stop_reason
        if event.delta and event.delta.stop_sequence is not msgspec.UNSET:
            chunk.met_stop_string = bool(event.delta.stop_sequence)
        if usage := (event.message or event).usage:
            # The count of output tokens with which a stream opens is a placeholder.
            chunk.count = None if event.message else usage.output_tokens
            cached = usage.cache_read_input_tokens
            if usage.input_tokens is not None:
                total = (
                    usage.input_tokens + (cached or 0) + (usage.cache_creation_input_tokens or 0)
                )
                chunk.figures = {"prompt_tokens": total or None, "cached_tokens": cached}
        return chunk


def _in_blocks(messages: list[Body]) -> list[Body]:
    """The results of one answer's calls go together, into one message of the user's."""
    written: list[Body] = []
    for message, role_before in zip(
        messages, [None, *(one["role"] for one in messages)], strict=False
    ):
        if message["role"] != "tool":
            written.append({"role": message["role"], "content": _content_of(message)})
            continue
        if role_before != "tool":
            written.append({"role": "user", "content": []})
        result = {
            "tool_use_id": message.get("tool_call_id", "call_0"),
            "content": message["content"],
        }
        written[-1]["content"].append({"type": "tool_result"} | result)
    return written


def _content_of(message: Body) -> str | list[Body]:
    text: str = message["content"]
    reasoning, calls = message.get("reasoning_content"), calls_of(message)
    if not reasoning and not calls:
        return text
    blocks = [{"type": "thinking", "thinking": reasoning, "signature": ""}] if reasoning else []
    blocks += [{"type": "text", "text": text}] if text else []
    for call in calls:
        name, arguments = call["function"].get("name"), call["function"].get("arguments") or "{}"
        blocks.append(
            {"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)}
        )
    return blocks


def without_blocks(messages: list[Body]) -> Iterator[Body]:
    """As a chat has them, with calls and reasoning beside the text, and results as messages."""
    for message in messages:
        content = message.get("content")
        if not (apart := [block for block in objects_in(content) if block.get("type") in _APART]):
            yield message
            continue
        plain = message | {"content": [block for block in content or () if block not in apart]}
        for block in apart:
            if block["type"] == "tool_result":
                result = {
                    "content": block.get("content", ""),
                    "tool_call_id": block.get("tool_use_id"),
                }
                yield {"role": "tool"} | result
            elif block["type"] == "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                plain.setdefault("tool_calls", []).append(
                    {"id": block.get("id"), "function": function}
                )
            elif thought := block.get("thinking"):
                plain["reasoning_content"] = (
                    f"{plain.get('reasoning_content', '')}\n{thought}".lstrip("\n")
                )
        if plain["content"] or any(block["type"] != "tool_result" for block in apart):
            yield plain
