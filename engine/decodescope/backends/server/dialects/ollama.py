"""Ollama. Its own API is used, unless a pasted request is for its poorer OpenAI routes."""

import json
import re
import secrets
import time
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.chunk import (
    Chunk,
    Count,
    Duration,
    Logprob,
    decoded,
)
from decodescope.backends.server.dialects.dialect import (
    RAW_LOGPROBS,
    Ask,
    Dialect,
    ListedModel,
    ReportedError,
)
from decodescope.backends.server.dialects.openai import Delta, OpenAI
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.dialects.stage_fields import llama_cpp_fields
from decodescope.sampling.samplers import ORDERS
from decodescope.spec.groups.prompts import Turn
from decodescope.spec.groups.written import NO_KEY
from decodescope.spec.pasted.written import still_as_written, with_fields
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.facts import OLLAMAS_OPENAI_DEFAULTS, STACKS
from decodescope.stacks.request_fields import OLLAMAS_THINKING_SWITCHES, Api, as_ollamas_message

_FIRST_WITHOUT_A_PENALTY = [0, 30]
_UNLOAD_SECONDS = 10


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


class _Loaded(msgspec.Struct):
    models: list[dict[str, Any]]


_decoder = msgspec.json.Decoder(_Event, strict=False)


class Ollama(Dialect):
    kind = "ollama"
    title = "Ollama"
    max_seed = 2**32 - 2
    order = ORDERS["llama.cpp"]
    further_stages: ClassVar[tuple[str, ...]] = ("penalties", "typical_p")
    logprobs = RAW_LOGPROBS
    counts_eos = seeds_for_free = True
    batches_alike = False
    shortest_cached = 0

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
        self.model_stops = tuple(str(value) for name, value in parameters if name == "stop")
        self.describe_model(
            architecture=shown.details.get("family"),
            parameters=shown.model_info.get("general.parameter_count"),
            dtype=shown.details.get("quantization_level"),
            recommended=self._defaults(dict(parameters)),
        )

    def _defaults(self, of_the_model: dict[str, Any]) -> dict[str, Any]:
        defaults = dict(STACKS["ollama"].defaults)
        release = [int(part) for part in re.findall(r"\d+", self.info.version or "")[:2]]
        if release >= _FIRST_WITHOUT_A_PENALTY:
            del defaults["repetition_penalty"]
        return defaults | of_the_model

    def start_cold(self, ask: Ask) -> bool:
        """Only unloading the model empties every slot. That waits for other clients' requests."""
        root = self.address.root
        ask(f"{root}/api/generate", {"model": self.model.id, "prompt": "", "keep_alive": 0})
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while time.monotonic() < deadline and (loaded := ask(f"{root}/api/ps").parsed(_Loaded)):
            if all(model.get("name") != self.model.id for model in loaded.models):
                return True
            time.sleep(0.1)
        return False

    def loader(self, spec: RunSpec) -> tuple[str, dict[str, Any]]:
        return self.cache_clearer(spec, secrets.token_hex())

    def api_of(self, request: Request) -> Api:
        return "ollama"

    def cache_clearer(self, spec: RunSpec, salt: str) -> tuple[str, dict[str, Any]]:
        body = {"model": self.model.id, "prompt": salt[:3], "raw": True, "stream": False}
        body["options"] = {"num_predict": 1}
        # With another context size than the requests', Ollama would load the model anew each time.
        pasted = still_as_written(spec) if spec.pasted_api == "ollama" else []
        same_load = (field for field in pasted if field.key == NO_KEY)
        return f"{self.address.root}/api/generate", with_fields(body, same_load)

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
        options = llama_cpp_fields(request, None) | {"num_predict": spec.max_tokens}
        if request.stops:
            # A request's would replace those of the Modelfile.
            options["stop"] = [*self.model_stops, *request.stops]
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
            if name not in OLLAMAS_THINKING_SWITCHES:
                raise self.lacks(f"the template argument {name}")
            fields["think"] = value
        return fields

    def read(self, event: bytes) -> Chunk:
        own = decoded(_decoder, event)
        if own.error:
            raise ReportedError
        chunk = own.message.as_chunk() if own.message else Chunk(own.response, own.thinking)
        chunk.logprobs = own.logprobs
        if own.done and own.done_reason:
            chunk.finish_reason, chunk.is_last = own.done_reason, True
            chunk.count = own.eval_count
            times = {
                "server_load_ms": own.load_duration,
                "server_prefill_ms": own.prompt_eval_duration,
                "server_decode_ms": own.eval_duration,
            }
            chunk.figures = {name: time and time / 1e6 for name, time in times.items()}
            chunk.figures["prompt_tokens"] = own.prompt_eval_count
        return chunk


class OllamaV1(OpenAI, Ollama):
    """Its OpenAI routes."""

    kind, title, logprobs = Ollama.kind, Ollama.title, Ollama.logprobs
    shortest_cached = Ollama.shortest_cached
    further_stages = ("penalties",)

    def _defaults(self, of_the_model: dict[str, Any]) -> dict[str, Any]:
        return super()._defaults(of_the_model) | OLLAMAS_OPENAI_DEFAULTS

    def api_of(self, request: Request) -> Api:
        return "openai"

    def caveats(self, request: Request) -> list[str]:
        return Ollama.caveats(self, request)

    def extras(self, request: Request) -> dict[str, Any]:
        pasted = {field.key.removeprefix("sampling.") for field in self.written_fields(request)}
        if names := super().extras(request).keys() - pasted:
            raise self.lacks(f"{min(names)} on the /v1 route that the pasted request is for")
        return {}

    def prefill_fields(self) -> dict[str, Any]:
        return {}


def _message(turn: Turn) -> dict[str, Any]:
    return as_ollamas_message(turn.model_dump(mode="json", exclude_defaults=True))
