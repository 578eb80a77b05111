"""llama.cpp's llama-server. Chats use its OpenAI route, and raw text and infill its own."""

from collections.abc import Collection, Mapping
from pathlib import PureWindowsPath
from typing import Annotated, Any, ClassVar
from urllib.parse import urlencode

import msgspec

from decodescope.backends.server.dialects.dialect import (
    RAW_LOGPROBS,
    Ask,
    Dialect,
    ListedModel,
    Rendering,
    Tokens,
)
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.dialects.stage_fields import (
    llama_server_fields,
    stages_on,
)
from decodescope.errors import DecodescopeError
from decodescope.protocols.chunk import (
    Chunk,
    Count,
    Duration,
    decoded,
)
from decodescope.protocols.protocol import Body, Protocol
from decodescope.sampling.samplers import ORDERS
from decodescope.sampling.stages import STAGES
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.request_fields import Api

# It gives -1 for none.
SignedCount = Annotated[int, msgspec.Meta(ge=-1, lt=2**30)]


class _Timings(msgspec.Struct):
    cache_n: SignedCount | None = None
    prompt_n: Count | None = None
    prompt_ms: Duration | None = None
    predicted_n: Count | None = None
    predicted_ms: Duration | None = None
    draft_n: Count = 0
    draft_n_accepted: Count = 0


class _Event(msgspec.Struct):
    timings: _Timings | None = None


_decoder = msgspec.json.Decoder(_Event, strict=False)


class _Defaults(msgspec.Struct):
    params: dict[str, Any] = {}
    n_ctx: int | None = None


class _Props(msgspec.Struct):
    default_generation_settings: _Defaults = msgspec.field(default_factory=_Defaults)
    total_slots: int | None = None
    build_info: str | None = None
    chat_template_caps: dict[str, Any] = {}


class _Slot(msgspec.Struct):
    speculative: bool = False


class LlamaServer(Dialect):
    kind = "llama.cpp"
    title = "llama-server"
    owner = "llamacpp"
    grammar_formats = ("json", "gbnf")
    # One more asks for a random seed.
    max_seed = 2**32 - 2
    order = ORDERS["llama.cpp"]
    further_stages = tuple(STAGES)
    logprobs = RAW_LOGPROBS
    max_logprobs = 200
    samples_first = counts_as_it_goes = has_ignore_eos = seeds_for_free = True
    has_vague_endings, batches_alike = True, False
    shortest_cached = None
    metrics: ClassVar[Mapping[str, str]] = {
        "waiting": "llamacpp:requests_deferred",
        "running": "llamacpp:requests_processing",
    }
    _props = _Props()

    @classmethod
    def names_of(cls, model: ListedModel) -> list[str]:
        path = PureWindowsPath(model.id)
        return [*super().names_of(model), path.name, path.name.removesuffix(".gguf")]

    def loader(self, spec: RunSpec) -> tuple[str, None] | None:
        """A router loads a model when it is first asked about it."""
        status = self.model.status
        is_unloaded = isinstance(status, dict) and status.get("value") != "loaded"
        return (self._route("props"), None) if is_unloaded else None

    def metrics_route(self) -> str:
        return self._route("metrics")

    def _route(self, name: str, **query: str) -> str:
        """A router must be told which of its models is meant."""
        if self.model.status is None:
            return f"{self.address.root}/{name}"
        return f"{self.address.root}/{name}?{urlencode({'model': self.model.id} | query)}"

    def read_facts(self, ask: Ask) -> None:
        props = self._props = ask(self._route("props", autoload="false")).parsed(_Props) or _Props()
        # /props says that it does not speculate even when it does.
        slots = ask(self._route("slots", autoload="false")).parsed(list[_Slot])
        facts = {
            "version": props.build_info,
            "slots": props.total_slots,
            "speculates": any(slot.speculative for slot in slots) if slots else None,
        }
        self.info = self.info.model_copy(update=facts)
        defaults = props.default_generation_settings
        self.describe_model(
            parameters=(self.model.meta or {}).get("n_params"),
            context_length=defaults.n_ctx,
            recommended=defaults.params,
        )

    def render(self, ask: Ask, protocol: Protocol, body: Body) -> Rendering | None:
        model, text = {"model": self.model.id}, body.get("prompt")
        if "messages" in body:
            rendered = ask(self._route("apply-template", autoload="false"), body | model)
            text = (rendered.parsed(dict[str, Any]) or {}).get("prompt")
        if not isinstance(text, str):
            return None
        content = {"content": text, "add_special": True, "parse_special": True}
        tokens = ask(self._route("tokenize", autoload="false"), content | model).parsed(Tokens)
        return Rendering(text, tokens.tokens if tokens else ())

    def lacks_token(self, ask: Ask, text: str) -> bool:
        content = {"content": text, "parse_special": True, "model": self.model.id}
        answer = ask(self._route("tokenize", autoload="false"), content).parsed(Tokens)
        # Some tokenizers put a space first.
        return bool(answer and len(answer.tokens) > 2)

    def caveats(self, request: Request) -> list[str]:
        if request.spec.tools and self._props.chat_template_caps.get("supports_tools") is False:
            return ["The server says that its chat template has no place for tools."]
        return []

    def why_no_logprobs(self, request: Request) -> str | None:
        if request.spec.tools:
            return "llama-server gives none together with tools"
        return super().why_no_logprobs(request)

    def check(self, request: Request, unchecked: Collection[str]) -> None:
        super().check(request, unchecked)
        stages = [stage for stage in stages_on(request.spec.sampling) if stage != "logit_bias"]
        if "mirostat" in stages:
            if ignored := [stage for stage in stages if stage not in ("mirostat", "temperature")]:
                raise DecodescopeError(
                    f"With Mirostat, llama-server ignores {STAGES[ignored[0]].label}. Leave out "
                    "one of the two."
                )
            return
        stages = ["typ_p" if stage == "typical_p" else stage for stage in stages]
        chain = self._props.default_generation_settings.params.get("samplers")
        if isinstance(chain, list) and (missing := [name for name in stages if name not in chain]):
            raise DecodescopeError(
                f"The server was started with --samplers that lack {missing[0]}, so it would "
                "ignore that setting. Leave it out, or start the server with it."
            )

    def api_of(self, request: Request) -> Api:
        is_for_v1 = request.spec.pasted_api == "openai" and not request.is_infill
        return self.api if request.is_chat or is_for_v1 else "llama.cpp"

    def tool_choice(self, request: Request) -> Any:
        # It would take an object for auto.
        if not isinstance(choice := super().tool_choice(request), str):
            raise self.lacks("a named tool", "Give it that tool alone, and the choice required")
        return choice

    def prefill_fields(self) -> dict[str, Any]:
        return {}

    def grammar_fields(self, request: Request) -> dict[str, Any]:
        grammar = request.spec.grammar
        assert grammar
        if grammar.format == "gbnf":
            return {"grammar": grammar.text}
        # In Responses it ignores the standard field.
        is_standard = request.is_chat and self.api == "openai"
        return super().grammar_fields(request) if is_standard else {"json_schema": request.schema}

    def own_fields(self, request: Request) -> dict[str, Any]:
        return {
            **llama_server_fields(request, self.model_info.context_length),
            "ignore_eos": request.ignores_eos,
            "cache_prompt": request.reads_the_cache,
            "timings_per_token": True,
            "post_sampling_probs": request.after_sampling,
        }

    def add_figures(self, chunk: Chunk, event: bytes) -> None:
        if timings := decoded(_decoder, event).timings:
            chunk.count, chunk.server_ms = timings.predicted_n, timings.predicted_ms
            chunk.drafted, chunk.accepted = timings.draft_n, timings.draft_n_accepted
            cached, read = timings.cache_n, timings.prompt_n
            chunk.figures = {
                "prompt_tokens": None if read is None else read + max(0, cached or 0),
                "cached_tokens": cached,
                "server_prefill_ms": timings.prompt_ms,
                "server_decode_ms": timings.predicted_ms,
            }
