"""OpenAI's Chat Completions, which is also the common form of a request."""

import json
from typing import Any

import msgspec

from decodescope.protocols.chunk import Chunk, Count, Logprob, ReportedError, decoded
from decodescope.protocols.protocol import Body, Protocol


class Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None

    @property
    def text(self) -> str:
        is_text = self.arguments is None or isinstance(self.arguments, str)
        return (self.arguments if is_text else json.dumps(self.arguments, ensure_ascii=False)) or ""


class ToolCall(msgspec.Struct):
    function: Function | None = None


class Part(msgspec.Struct):
    """Of a content that is a list, as Mistral and some gateways send it."""

    type: str = "text"
    text: str | None = None
    thinking: "str | list[Part] | None" = None

    @property
    def is_reasoning(self) -> bool:
        return self.type in ("thinking", "reasoning")

    @property
    def words(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(part.words for part in self.thinking)
        return self.text or self.thinking or ""


class Delta(msgspec.Struct):
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None

    def as_chunk(self) -> Chunk:
        chunk = Chunk(reasoning=self.reasoning_content or self.reasoning or self.thinking or "")
        if isinstance(self.content, list):
            chunk.reasoning += "".join(part.words for part in self.content if part.is_reasoning)
            chunk.text = "".join(part.words for part in self.content if not part.is_reasoning)
        else:
            chunk.text = self.content or self.refusal or ""
        for call in self.tool_calls or ():
            if call.function:
                chunk.add_call(call.function.name, call.function.text)
        return chunk


class Logprobs(msgspec.Struct):
    content: list[Logprob] | None = None
    # Completions have these instead.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self) -> list[Logprob]:
        columns = self.tokens or (), self.token_logprobs or (), self.top_logprobs or ()
        return self.content or [
            Logprob(token, logprob, None, [Logprob(*pair) for pair in (top or {}).items()])
            for token, logprob, top in zip(*columns, strict=False)
        ]


class Choice(msgspec.Struct):
    delta: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    error: Any = None
    # Only an answer that was not streamed has one.
    message: Delta | None = None
    # vLLM's. The stop string or token that ended the output is null for the usual EOS.
    token_ids: list[int] | None = None
    stop_reason: str | int | msgspec.UnsetType | None = msgspec.UNSET


class PromptDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class OutputDetails(msgspec.Struct):
    reasoning_tokens: Count | None = None


class Usage(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: OutputDetails | None = None
    reasoning_tokens: Count | None = None
    total_tokens: Count | None = None

    @property
    def counted_reasoning(self) -> int | None:
        """Some servers count the reasoning beside the completion's tokens, and not among them."""
        details, output = self.completion_tokens_details, self.completion_tokens or 0
        count = (details and details.reasoning_tokens) or self.reasoning_tokens or 0
        is_apart = count > output or self.total_tokens == (self.prompt_tokens or 0) + output + count
        return None if is_apart else count


class _Event(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    # An error of vLLM's or SGLang's may say only here that it is one.
    object: str | None = None
    type: str | None = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Chat(Protocol):
    name, title = "chat", "Chat Completions"
    routes = "/chat/completions"
    usual_route = "/v1/chat/completions"

    def write_request(self, common: Body) -> tuple[str, Body]:
        return "/chat/completions", common | {"messages": list(map(_message, common["messages"]))}

    def read_reply(self, data: bytes) -> Chunk:
        event = decoded(_decoder, data)
        has_failed = event.choices and event.choices[0].error
        if has_failed or event.error or "error" in (event.object, event.type):
            raise ReportedError
        chunk = _read_choice(event.choices[0]) if event.choices else Chunk()
        if usage := event.usage:
            chunk.count, chunk.reasoning_count = usage.completion_tokens, usage.counted_reasoning
            details = usage.prompt_tokens_details
            chunk.figures = {
                "prompt_tokens": usage.prompt_tokens or None,
                "cached_tokens": details and details.cached_tokens,
            }
        return chunk


def _read_choice(choice: Choice) -> Chunk:
    message = choice.delta or choice.message
    chunk = message.as_chunk() if message else Chunk(choice.text or "")
    chunk.is_whole = bool(choice.message and not choice.delta)
    chunk.finish_reason, chunk.ids = choice.finish_reason, choice.token_ids
    if choice.finish_reason and choice.stop_reason is not msgspec.UNSET:
        chunk.met_stop_string = isinstance(choice.stop_reason, str)
    if choice.logprobs:
        chunk.logprobs = choice.logprobs.entries()
    return chunk


def _message(message: Body) -> Body:
    return message | {"tool_calls": calls} if (calls := calls_of(message)) else message


def calls_of(message: Body) -> list[Body]:
    """Each with an id, and with its arguments as text. Chat templates take them as an object."""
    calls = []
    for number, call in enumerate(message.get("tool_calls", ())):
        function = dict(call.get("function", {}))
        if not isinstance(arguments := function.get("arguments", ""), str):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        calls.append({"id": f"call_{number}", "type": "function"} | call | {"function": function})
    return calls


def schema_format(schema: Any) -> Body:
    """The `response_format` that asks for a JSON Schema."""
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
