"""OpenAI's chat and completions API: for a server that is not recognised, and the base of most."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.chunk import (
    Chunk,
    Count,
    Logprob,
    StreamError,
    decoded,
)
from decodescope.backends.server.dialects.dialect import Dialect, ReportedError
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.dialects.stage_fields import openai_biases
from decodescope.grammar.tools import AUTO, REQUIRED
from decodescope.sampling.stages import OFF
from decodescope.spec.groups.prompts import Turn

# Beyond OpenAI's own.
EXTRA_SAMPLING = ("top_k", "min_p", "repetition_penalty")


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
    error: Any = None
    # Only an answer that was not streamed has one.
    message: Any = None
    # vLLM's. The stop string or token that ended the output is null for the usual EOS.
    token_ids: list[int] | None = None
    stop_reason: str | int | msgspec.UnsetType | None = msgspec.UNSET
    # trtllm-serve's.
    avg_decoded_tokens_per_iter: float | None = None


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


class Event(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    # An error of vLLM's or SGLang's may say only here that it is one.
    object: str | None = None
    type: str | None = None


class OpenAI(Dialect):
    kind = "openai"
    title = "An OpenAI-compatible server"
    logprobs = "taken at a point in its sampler that this server does not reveal"
    counts_as_it_goes = False
    # A shorter one barely fills a block of a cache, and a prefix would change much of it.
    shortest_cached: ClassVar[int | None] = 80
    decoder: ClassVar[msgspec.json.Decoder[Any]] = msgspec.json.Decoder(Event, strict=False)

    def caveats(self, request: Request) -> list[str]:
        extras = list(self.extras(request))
        if request.spec.template_args:
            extras.append("chat_template_kwargs")
        if request.is_infill:
            extras.append("suffix")
        caveat = f"It was sent {', '.join(extras)}, which some OpenAI-compatible servers ignore."
        return [caveat] if extras else []

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        spec = request.spec
        body: dict[str, Any] = {
            "model": self.model.id,
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": spec.max_tokens,
            **request.given("temperature", "top_p"),
        }
        if request.seed is not None:
            body["seed"] = request.seed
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
            fields |= {"tools": self.tools(request), "tool_choice": self.tool_choice(request)}
        if spec.template_args:
            fields["chat_template_kwargs"] = spec.template_values
        if request.top_logprobs:
            fields |= {"logprobs": True, "top_logprobs": request.top_logprobs}
        return fields | (self.prefill_fields() if request.prompt.answer_start else {})

    def tools(self, request: Request) -> Sequence[dict[str, Any]]:
        return request.spec.tools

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
        sampling = request.spec.sampling
        if sampling.repeat_last_n:
            raise self.lacks("the penalty's window")
        fields = request.given("presence_penalty", "frequency_penalty") | self.extras(request)
        return fields | ({"logit_bias": openai_biases(sampling)} if sampling.logit_bias else {})

    def extras(self, request: Request) -> dict[str, Any]:
        """One that is off is left out, since OpenAI itself refuses a field that it lacks."""
        given = request.given(*EXTRA_SAMPLING)
        return {name: value for name, value in given.items() if value != getattr(OFF, name)}

    def read(self, event: bytes) -> Chunk:
        return self.chunk_of(decoded(self.decoder, event))

    def chunk_of(self, event: Any) -> Chunk:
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
    if choice.message and not choice.delta:
        raise StreamError("The server did not stream its answer, so the tokens' times are unknown.")
    chunk = choice.delta.as_chunk() if choice.delta else Chunk(choice.text or "")
    chunk.finish_reason, chunk.ids = choice.finish_reason, choice.token_ids
    if choice.finish_reason and choice.stop_reason is not msgspec.UNSET:
        chunk.met_stop_string = isinstance(choice.stop_reason, str)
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
