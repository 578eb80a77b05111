"""OpenAI's Responses."""

from typing import Any

import msgspec

from decodescope.protocols.chat import OutputDetails, PromptDetails, calls_of
from decodescope.protocols.chunk import Chunk, Count, ReportedError, decoded
from decodescope.protocols.protocol import Body, Protocol, objects_in, renamed

# llama-server and Ollama say this also of an output that the token limit cut off.
COMPLETED = "completed"
_ANSWER = ("response.output_text.delta", "response.refusal.delta")
_REASONING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
_ARGUMENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_CALLS = ("function_call", "custom_tool_call")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


_OTHER_PROMPTS = frozenset(
    {"messages", "prompt", "prompts", "instruction", "question", "turns", "conversation"}
    | {"conversations", "tok_input", "ref_output"}
)


class _Part(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    type: str = ""
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None

    @property
    def words(self) -> str:
        parts = self.content or self.summary or ()
        return "".join(part.text or part.refusal or "" for part in parts)


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: PromptDetails | None = None
    output_tokens_details: OutputDetails | None = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    id: str | None = None
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(_Response):
    """One with no type is a whole response."""

    type: str | None = None
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Responses(Protocol):
    name, title = "responses", "Responses"
    routes = "/responses"
    usual_route = "/v1/responses"

    def write_request(self, common: Body) -> tuple[str, Body]:
        body = renamed(common, max_tokens="max_output_tokens", messages="input")
        body["input"] = [item for message in body["input"] for item in _items_of(message)]
        # Otherwise OpenAI keeps the conversation, which it does not for a chat.
        body["store"] = False
        if "tools" in body:
            # Unlike a chat's, a tool is strict unless it says otherwise.
            plain = {"type": "function", "strict": False}
            body["tools"] = [plain | tool["function"] for tool in body["tools"]]
        if isinstance(choice := body.get("tool_choice"), dict):
            body["tool_choice"] = {"type": "function"} | choice["function"]
        if "json_schema" in body.get("response_format", ()):
            wanted = body.pop("response_format")["json_schema"]
            body["text"] = {"format": {"type": "json_schema"} | wanted}
        if "reasoning_effort" in body:
            body["reasoning"] = {"effort": body.pop("reasoning_effort")}
        return "/responses", body

    def read_request(self, body: Body) -> Body:
        common = renamed(body, input="messages")
        if "system" not in common:
            common = renamed(common, instructions="system")
        if built_in := [tool for tool in objects_in(common.get("tools")) if "name" not in tool]:
            # Such as a web search, which the server runs itself.
            common["built-in tools"] = built_in
            common["tools"] = [tool for tool in common["tools"] if tool not in built_in]
        if isinstance(given := common.get("messages"), str):
            common["messages"] = [{"role": "user", "content": given}]
        elif items := objects_in(given):
            common["messages"] = _messages_of(items)
        if isinstance(common.get("text"), dict) and (wanted := common.pop("text").get("format")):
            common["response_format"] = wanted
        if isinstance(common.get("reasoning"), dict):
            common["reasoning_effort"] = common.pop("reasoning").get("effort")
        return common

    def is_shown_by(self, body: Body) -> bool:
        has_its_fields = body.keys() & {"instructions", "max_output_tokens", "stream"}
        is_its_input = "input" in body and (has_its_fields or objects_in(body["input"]))
        return bool(is_its_input and not self.is_ruled_out_by(body))

    def is_ruled_out_by(self, row: Body) -> bool:
        return not _OTHER_PROMPTS.isdisjoint(row)

    def read_reply(self, data: bytes) -> Chunk:
        event = decoded(_decoder, data)
        if event.error or event.type in ("error", "response.failed"):
            raise ReportedError
        if isinstance(event.delta, str):
            if event.type in _REASONING:
                return Chunk(reasoning=event.delta)
            return Chunk(event.delta if event.type in _ANSWER + _ARGUMENTS else "")
        if event.type == "response.output_item.added" and event.item and event.item.type in _CALLS:
            (chunk := Chunk()).add_call(event.item.name)
            return chunk
        if event.type in _ENDINGS and event.response:
            return _ending(event.response)
        return _whole(event) if event.type is None and event.status else Chunk()


def _ending(response: _Response) -> Chunk:
    details, usage = response.incomplete_details, response.usage or _Usage()
    prompt, output = usage.input_tokens_details, usage.output_tokens_details
    return Chunk(
        finish_reason=(details and details.reason) or response.status or COMPLETED,
        is_last=True,
        reply_id=response.id,
        count=usage.output_tokens,
        reasoning_count=output.reasoning_tokens if output else None,
        figures={
            "prompt_tokens": usage.input_tokens or None,
            "cached_tokens": prompt and prompt.cached_tokens,
        },
    )


def _whole(response: _Response) -> Chunk:
    chunk = _ending(response)
    chunk.is_whole = True
    for item in response.output or ():
        if item.type in _CALLS:
            chunk.add_call(item.name, str(item.arguments or item.input or ""))
        elif item.type == "reasoning":
            chunk.reasoning += item.words
        else:
            chunk.text += item.words
    return chunk


def _items_of(message: Body) -> list[Body]:
    role, text = message["role"], message["content"]
    if role == "tool":
        call_id = message.get("tool_call_id", "call_0")
        return [{"type": "function_call_output", "call_id": call_id, "output": text}]
    items: list[Body] = []
    if reasoning := message.get("reasoning_content"):
        parts = [{"type": "reasoning_text", "text": reasoning}]
        items.append({"type": "reasoning", "id": "rs_0", "summary": [], "content": parts})
    calls = calls_of(message)
    if text or not calls:
        items.append({"type": "message", "role": role, "content": text})
    return items + [
        {"type": "function_call", "call_id": call["id"]} | call["function"] for call in calls
    ]


def _messages_of(items: list[Body]) -> list[Body]:
    """An answer's reasoning, its text and its calls are items of their own, and one message."""
    messages: list[Body] = []
    for item in items:
        message, last = _message_of(item), messages[-1] if messages else {}
        is_one_answer = message.get("role") == last.get("role") == "assistant"
        if is_one_answer and ("tool_calls" in message or not last["content"]):
            calls = last.get("tool_calls", []) + message.get("tool_calls", [])
            last |= message | {"content": last["content"] or message["content"]}
            last |= {"tool_calls": calls} if calls else {}
        else:
            messages.append(message)
    return messages


def _message_of(item: Body) -> Body:
    kind, answer = str(item.get("type", "message")), {"role": "assistant", "content": ""}
    if kind in _CALLS:
        arguments = (
            item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
        )
        function = {"name": item.get("name"), "arguments": arguments}
        return answer | {"tool_calls": [{"id": item.get("call_id"), "function": function}]}
    if kind.removesuffix("_output") in _CALLS:
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    if kind == "reasoning":
        parts = objects_in(item.get("content")) or objects_in(item.get("summary"))
        return answer | {"reasoning_content": "\n".join(str(part.get("text")) for part in parts)}
    # An item of another type becomes a part that is no text, and is refused by that name.
    return {"role": item.get("role", "assistant"), "content": item.get("content", [item])}
