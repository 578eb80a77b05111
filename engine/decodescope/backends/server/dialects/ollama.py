"""Ollama, through its own API. Its OpenAI route ignores top-k and min-p, and always penalises."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from decodescope.backends.server.dialects.chunk import (
    Chunk,
    Count,
    Duration,
    Logprob,
    finish_reason_of,
)
from decodescope.backends.server.dialects.dialect import (
    RAW_LOGPROBS,
    Ask,
    Dialect,
    ListedModel,
    ReportedError,
)
from decodescope.backends.server.dialects.llama_cpp import sampler_fields
from decodescope.backends.server.dialects.openai import Delta
from decodescope.backends.server.dialects.request import Request
from decodescope.sampling.samplers import ORDERS
from decodescope.spec.groups.prompts import Turn
from decodescope.stacks.facts import STACKS

_THINKING_SWITCHES = ("think", "enable_thinking", "thinking", "reasoning_effort")
_RENAMED = {"reasoning_content": "thinking", "name": "tool_name"}


class _Event(msgspec.Struct):
    message: Delta | None = None
    response: str = ""
    thinking: str = ""
    logprobs: list[Logprob] | None = None
    error: Any = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    eval_count: Count | None = None
    # In nanoseconds.
    load_duration: Duration | None = None
    prompt_eval_duration: Duration | None = None
    eval_duration: Duration | None = None


class _Shown(msgspec.Struct):
    parameters: str = ""
    details: dict[str, Any] = {}
    model_info: dict[str, Any] = {}


_decoder = msgspec.json.Decoder(_Event)


class Ollama(Dialect):
    kind = "ollama"
    title = "Ollama"
    max_seed = 2**32 - 2
    order = ORDERS["llama.cpp"]
    further_stages = ("penalties", "typical_p")
    logprobs = RAW_LOGPROBS
    counts_eos = True
    batches_alike = False
    shortest_cached = 0
    # Those of its Modelfile, which a request's own would replace.
    _stops: tuple[str, ...] = ()

    @classmethod
    def names_of(cls, model: ListedModel) -> list[str]:
        return [model.id, model.id.removesuffix(":latest")]

    def look_around(self, ask: Ask) -> None:
        root = self.address.root
        version = ask(f"{root}/api/version").parsed(dict[str, str]) or {}
        self.info = self.info.model_copy(update={"version": version.get("version")})
        shown = ask(f"{root}/api/show", {"model": self.model.id}).parsed(_Shown) or _Shown()
        parameters = []
        for line in shown.parameters.splitlines():
            name, _, value = line.partition(" ")
            with suppress(ValueError):
                parameters.append((name, json.loads(value)))
        self._stops = tuple(str(value) for name, value in parameters if name == "stop")
        self.describe_model(
            architecture=shown.details.get("family"),
            parameters=shown.model_info.get("general.parameter_count"),
            dtype=shown.details.get("quantization_level"),
            recommended=STACKS["ollama"].defaults | dict(parameters),
        )

    def cache_clearer(self, salt: str) -> tuple[str, dict[str, Any]]:
        # With no prompt, it only loads the model.
        body = {"model": self.model.id, "prompt": salt[:3], "raw": True, "stream": False}
        return f"{self.address.root}/api/generate", body | {"options": {"num_predict": 1}}

    def caveats(self, request: Request) -> list[str]:
        sampling = request.spec.sampling
        names = {
            "the repetition penalty": sampling.repetition_penalty != 1,
            "the presence penalty": sampling.presence_penalty,
            "the frequency penalty": sampling.frequency_penalty,
            "typical-p": sampling.typical_p != 1,
        }
        return [
            f"Ollama ignores {name} for the models that run on its own engine."
            for name, is_set in names.items()
            if is_set
        ]

    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        spec = request.spec
        options = sampler_fields(request, None) | {"num_predict": spec.max_tokens}
        if request.stops:
            options["stop"] = [*self._stops, *request.stops]
        # Otherwise it drops the start of a long prompt, and says nothing.
        body = {"model": self.model.id, "stream": True, "truncate": False, "options": options}
        if spec.grammar:
            body["format"] = request.schema or "json"
        if request.top_logprobs:
            body |= {"logprobs": True, "top_logprobs": request.top_logprobs}
        if request.is_chat:
            return f"{self.address.root}/api/chat", body | self._chat_fields(request)
        if not isinstance(request.raw_prompt, str):
            raise self.lacks("token ids", "Give the prompts as text")
        if request.is_infill and not request.prompt.suffix:
            raise self.lacks("an infill with no suffix", "Give a suffix, or send a raw prompt")
        how = {"suffix": request.prompt.suffix} if request.is_infill else {"raw": True}
        return f"{self.address.root}/api/generate", body | {"prompt": request.raw_prompt} | how

    def _chat_fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"messages": list(map(_message, request.turns))}
        if request.spec.tools:
            if request.spec.tool_choice:
                raise self.lacks("a tool choice")
            fields["tools"] = request.spec.tools
        for name, value in request.spec.template_values.items():
            if name not in _THINKING_SWITCHES:
                raise self.lacks(f"the template argument {name}")
            fields["think"] = value
        return fields

    def read(self, event: bytes) -> Chunk:
        own = _decoder.decode(event)
        if own.error:
            raise ReportedError
        chunk = own.message.as_chunk() if own.message else Chunk(own.response, own.thinking)
        chunk.logprobs = own.logprobs
        if own.done and own.done_reason:
            chunk.finish_reason, chunk.is_last = finish_reason_of(own.done_reason), True
            chunk.count = own.eval_count
            times = {
                "server_load_ms": own.load_duration,
                "server_prefill_ms": own.prompt_eval_duration,
                "server_decode_ms": own.eval_duration,
            }
            chunk.figures = {name: time and time / 1e6 for name, time in times.items()}
            chunk.figures["prompt_tokens"] = own.prompt_eval_count
        return chunk


def _message(turn: Turn) -> dict[str, Any]:
    fields = turn.model_dump(mode="json", exclude_defaults=True)
    return {_RENAMED.get(name, name): value for name, value in fields.items()}
