"""Ollama. Its own API is used, unless the user asks for another, poorer protocol."""

import json
import re
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.dialect import (
    RAW_LOGPROBS,
    Ask,
    Dialect,
    ListedModel,
    Rendering,
)
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.dialects.stage_fields import llama_cpp_fields
from decodescope.protocols.chunk import (
    Chunk,
    Count,
)
from decodescope.protocols.protocol import Body, Protocol
from decodescope.sampling.samplers import ORDERS
from decodescope.spec.groups.written import NO_KEY
from decodescope.spec.pasted.written import still_as_written, with_fields
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.facts import OLLAMAS_ROUTE_DEFAULTS, STACKS
from decodescope.stacks.request_fields import (
    OLLAMAS_LOAD_OPTIONS,
    OLLAMAS_THINKING_SWITCHES,
    Api,
    Reads,
)

_FIRST_WITHOUT_A_PENALTY = [0, 30]
# An earlier one would answer the request instead.
_FIRST_THAT_RENDERS = [0, 13]
# From then on it may use the GGUF's own template in place of a missing one.
_FIRST_WITH_JINJA = [0, 30]
_UNLOAD_SECONDS = 10
_OF_A_LOAD = re.compile(rf"(?m)^(?:FROM|ADAPTER|PARAMETER (?:{'|'.join(OLLAMAS_LOAD_OPTIONS)})) .*")


class _Shown(msgspec.Struct):
    parameters: str = ""
    template: str = ""
    modelfile: str = ""
    details: dict[str, Any] = {}
    model_info: dict[str, Any] = {}


class _Debug(msgspec.Struct):
    rendered_template: str


class _Rendered(msgspec.Struct):
    debug: _Debug = msgspec.field(name="_debug_info")


class _Running(msgspec.Struct):
    name: str = ""
    context_length: Count = 0


class _Loaded(msgspec.Struct):
    models: list[_Running]


class Ollama(Dialect):
    kind = "ollama"
    title = "Ollama"
    max_seed = 2**32 - 2
    order = ORDERS["llama.cpp"]
    further_stages: ClassVar[tuple[str, ...]] = ("penalties", "typical_p")
    logprobs = RAW_LOGPROBS
    counts_eos = seeds_for_free = counts_as_it_goes = has_vague_endings = True
    batches_alike = False
    shortest_cached = 0

    @classmethod
    def names_of(cls, model: ListedModel) -> list[str]:
        return [model.id, model.id.removesuffix(":latest")]

    def read_facts(self, ask: Ask) -> None:
        root = self.address.root
        version = ask(f"{root}/api/version").parsed(dict[str, str]) or {}
        self.info = self.info.model_copy(update={"version": version.get("version")})
        shown = ask(f"{root}/api/show", {"model": self.model.id}).parsed(_Shown) or _Shown()
        is_bare = shown.template.strip() == "{{ .Prompt }}" and "\nRENDERER " not in shown.modelfile
        if is_bare and self._release < _FIRST_WITH_JINJA:
            self.info = self.info.model_copy(update={"has_chat_template": False})
        parameters = []
        for line in shown.parameters.splitlines():
            name, _, value = line.partition(" ")
            with suppress(ValueError):
                parameters.append((name, json.loads(value)))
        if isinstance(limit := dict(parameters).get("num_predict"), int) and limit > 0:
            self.info = self.info.model_copy(update={"token_limit": limit})
        self.model_stops = tuple(str(value) for name, value in parameters if name == "stop")
        self.describe_model(
            architecture=shown.details.get("family"),
            parameters=shown.model_info.get("general.parameter_count"),
            dtype=shown.details.get("quantization_level"),
            recommended=self._defaults(dict(parameters)),
        )

    def _defaults(self, of_the_model: dict[str, Any]) -> dict[str, Any]:
        defaults = dict(STACKS["ollama"].defaults)
        if self._release >= _FIRST_WITHOUT_A_PENALTY:
            del defaults["repetition_penalty"]
        return defaults | of_the_model | OLLAMAS_ROUTE_DEFAULTS.get(self.api, {})

    def start_cold(self, ask: Ask) -> bool:
        """Only unloading the model empties every slot. That waits for other clients' requests."""
        root = self.address.root
        ask(f"{root}/api/generate", {"model": self.model.id, "prompt": "", "keep_alive": 0})
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while time.monotonic() < deadline and (loaded := ask(f"{root}/api/ps").parsed(_Loaded)):
            if all(model.name != self.model.id for model in loaded.models):
                return True
            time.sleep(0.1)
        return False

    def render(self, ask: Ask, protocol: Protocol, body: Body) -> Rendering | None:
        """Only while the model is loaded, since asking would load it."""
        model = self._runner(ask)
        if not model or self._release < _FIRST_THAT_RENDERS or protocol.name == "completions":
            return None
        route = protocol.route_of(body)
        only_render = {"_debug_render_only": True, "stream": False}
        answer = ask(self.address.root + route, body | only_render).parsed(_Rendered)
        return answer and Rendering(answer.debug.rendered_template, (), model.context_length)

    def _runner(self, ask: Ask) -> _Running | None:
        """Models that load alike share one, which is listed under the name of the first."""
        root = self.address.root
        loaded = ask(f"{root}/api/ps").parsed(_Loaded) or _Loaded([])
        by_name = {model.name: model for model in loaded.models}
        if self.model.id in by_name or not by_name:
            return by_name.get(self.model.id)

        def how_it_loads(name: str) -> list[str]:
            shown = ask(f"{root}/api/show", {"model": name}).parsed(_Shown) or _Shown()
            return sorted(_OF_A_LOAD.findall(shown.modelfile))

        own = how_it_loads(self.model.id)
        return next((by_name[name] for name in by_name if own and how_it_loads(name) == own), None)

    def lacks_token(self, ask: Ask, text: str) -> bool:
        in_full = {"model": self.model.id, "verbose": True}
        shown = ask(f"{self.address.root}/api/show", in_full).parsed(_Shown) or _Shown()
        tokens = shown.model_info.get("tokenizer.ggml.tokens")
        return bool(isinstance(tokens, list) and tokens and text not in tokens)

    @property
    def _release(self) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", self.info.version or "")[:2]]

    def loader(self, spec: RunSpec) -> tuple[str, dict[str, Any]]:
        return self.cache_clearer(spec, secrets.token_hex())

    def _choose_api(self, spec: RunSpec) -> Api:
        is_in_url = self.address.protocol and self.address.protocol.is_under_v1
        is_asked_for = spec.protocol or spec.pasted_api == "openai" or is_in_url
        return super()._choose_api(spec) if is_asked_for else "ollama"

    def _limits(self) -> Reads | None:
        return None if self.api == "ollama" else self.reads(self.api)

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

    def check(self, request: Request, unchecked: Collection[str]) -> None:
        super().check(request, unchecked)
        if request.prompt.ids and request.prompt.text is None:
            raise self.lacks("token ids", "Give the prompts as text")
        if request.is_infill and not request.prompt.suffix:
            raise self.lacks("an infill with no suffix", "Give a suffix, or send a raw prompt")
        if request.spec.tools and request.spec.tool_choice and "tool_choice" not in unchecked:
            raise self.lacks("a tool choice")

    def template_fields(self, request: Request) -> Body:
        values = request.spec.template_values
        if others := values.keys() - OLLAMAS_THINKING_SWITCHES:
            raise self.lacks(f"the template argument {min(others)}")
        *_, think = values.values()
        if self.api == "ollama" or (self.api == "messages" and isinstance(think, bool)):
            return {"think": think}
        return {"reasoning_effort": {True: "medium", False: "none"}.get(think, think)}

    def prefill_fields(self) -> Body:
        return {}

    def own_fields(self, request: Request) -> Body:
        # Otherwise it drops the start of a long prompt, and says nothing.
        fields = llama_cpp_fields(request, None) | {"truncate": False}
        # A request's would replace those of the Modelfile.
        return fields | ({"stop": [*self.model_stops, *request.stops]} if request.stops else {})

    def add_figures(self, chunk: Chunk, event: bytes) -> None:
        if chunk.figures:
            # In Responses it gives 0, whatever was cached.
            chunk.add_figures(cached_tokens=None)
