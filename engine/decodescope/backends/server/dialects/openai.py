"""OpenAI's chat and completions API: for a server that is not recognised, and the base of most."""

import json
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.chunk import (
    Chunk,
    Count,
    Logprob,
    StreamError,
    finish_reason_of,
)
from decodescope.backends.server.dialects.dialect import Dialect, ReportedError
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.dialects.stage_fields import openai_fields
from decodescope.grammar.tools import AUTO, REQUIRED
from decodescope.spec.groups.prompts import Turn

# Beyond OpenAI's own, each with the value that turns it off.
_EXTRA_SAMPLING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None

    @property
    def text(self) -> str:
        is_text = self.arguments is None or isinstance(self.arguments, str)
        arguments = self.arguments if is_text else json.dumps(self.arguments, ensure_ascii=False)
        return (self.name or "") + (arguments or "")


class ToolCall(msgspec.Struct):
    function: Function | None = None


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None

    def as_chunk(self) -> Chunk:
        chunk = Chunk(
            self.content or self.refusal or "",
            self.reasoning_content or self.reasoning or self.thinking or "",
        )
        for call in self.tool_calls or ():
            chunk.text += call.function.text if call.function else ""
            chunk.calls_a_tool = True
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
    # Only an answer that was not streamed has one.
    message: Any = None
    # trtllm-serve's.
    avg_decoded_tokens_per_iter: float | None = None


class PromptDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class Usage(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class Event(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    # An error of vLLM's or SGLang's may say only here that it is one.
    object: str | None = None


class OpenAI(Dialect):
    kind = "openai"
    title = "An OpenAI-compatible server"
    logprobs = "taken at a point in its sampler that this server does not reveal"
    counts_as_it_goes = False
    # A cache saves little on a shorter one, and a prefix would change much of it.
    shortest_cached: ClassVar[int | None] = 400
    decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder(Event)

    def caveats(self, request: Request) -> list[str]:
        sampling = request.spec.sampling
        extras = [name for name, off in _EXTRA_SAMPLING.items() if getattr(sampling, name) != off]
        if request.spec.template_args:
            extras.append("chat_template_kwargs")
        if request.is_infill:
            extras.append("suffix")
        caveats = [
            "OpenAI's API cannot turn off top-k, min-p or a repetition penalty, so this server's "
            "own defaults apply for those that you did not set."
        ]
        if extras:
            caveats.append(
                f"It was sent {', '.join(extras)}, which some OpenAI-compatible servers ignore."
            )
        return caveats

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        spec, sampling = request.spec, request.spec.sampling
        body: dict[str, Any] = {
            "model": self.model.id,
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": spec.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": request.seed,
        }
        if request.stops:
            body["stop"] = request.stops
        if spec.grammar:
            body |= self.grammar_fields(request)
        body |= self.chat_fields(request) if request.is_chat else self.text_fields(request)
        path = "/chat/completions" if request.is_chat else "/completions"
        return self.address.api + path, body | self.own_fields(request)

    def chat_fields(self, request: Request) -> dict[str, Any]:
        spec = request.spec
        fields: dict[str, Any] = {"messages": list(map(_message, request.turns))}
        if spec.tools:
            fields |= {"tools": spec.tools, "tool_choice": self.tool_choice(request)}
        if spec.template_args:
            fields["chat_template_kwargs"] = spec.template_values
        if request.top_logprobs:
            fields |= {"logprobs": True, "top_logprobs": request.top_logprobs}
        return fields | (self.prefill_fields() if request.prompt.answer_start else {})

    def tool_choice(self, request: Request) -> Any:
        choice = request.spec.tool_choice or AUTO
        if choice in (AUTO, REQUIRED):
            return choice
        return {"type": "function", "function": {"name": choice}}

    def text_fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt": request.raw_prompt}
        if request.is_infill:
            fields["suffix"] = request.prompt.suffix
        return fields | ({"logprobs": request.top_logprobs} if request.top_logprobs else {})

    def prefill_fields(self) -> dict[str, Any]:
        """Those that make the server go on from a last message of the assistant's."""
        raise self.lacks("the start of an answer", "End the conversation with the user's message")

    def grammar_fields(self, request: Request) -> dict[str, Any]:
        wrapped = {"name": "output", "schema": request.schema}
        return {"response_format": {"type": "json_schema", "json_schema": wrapped}}

    def own_fields(self, request: Request) -> dict[str, Any]:
        """Only where they are set, since some servers refuse a field that they do not know."""
        if request.spec.sampling.repeat_last_n:
            raise self.lacks("the penalty's window")
        values = {name: getattr(request.spec.sampling, name) for name in _EXTRA_SAMPLING}
        extras = {name: value for name, value in values.items() if value != _EXTRA_SAMPLING[name]}
        return extras | openai_fields(request.spec.sampling)

    def read(self, event: bytes) -> Chunk:
        return self.chunk_of(self.decoder.decode(event))

    def chunk_of(self, event: Any) -> Chunk:
        if event.error or event.object == "error":
            raise ReportedError
        chunk = _read_choice(event.choices[0]) if event.choices else Chunk()
        if usage := event.usage:
            chunk.count = usage.completion_tokens
            details = usage.prompt_tokens_details
            chunk.figures = {
                "prompt_tokens": usage.prompt_tokens or None,
                "cached_tokens": details and details.cached_tokens,
            }
        return chunk


def _read_choice(choice: Choice) -> Chunk:
    if choice.message and not choice.delta:
        raise StreamError("The server did not stream its answer, so the tokens' times are unknown.")
    chunk = choice.delta.as_chunk() if choice.delta else Chunk(choice.text or "")
    if choice.finish_reason:
        chunk.finish_reason = finish_reason_of(choice.finish_reason)
    if choice.logprobs:
        chunk.logprobs = choice.logprobs.entries()
    return chunk


def _message(turn: Turn) -> dict[str, Any]:
    message = turn.model_dump(mode="json", exclude_defaults=True)
    for number, call in enumerate(message.get("tool_calls", ())):
        call.setdefault("id", f"call_{number}")
        call.setdefault("type", "function")
        # Chat templates take them as an object, and this API as text.
        if not isinstance(arguments := call.get("function", {}).get("arguments", ""), str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return message
