"""What is known of one kind of server, with one of its models chosen."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, ClassVar, NamedTuple, cast

import msgspec

from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.dialects.stage_fields import openai_biases, stages_on
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.replies import Reply
from decodescope.errors import DecodescopeError
from decodescope.grammar.formats import GRAMMAR_FORMATS, GrammarFormat
from decodescope.grammar.tools import AUTO, REQUIRED
from decodescope.protocols.chat import schema_format
from decodescope.protocols.chunk import Chunk, Count
from decodescope.protocols.known import PROTOCOLS, protocol_at
from decodescope.protocols.protocol import Body, Protocol
from decodescope.sampling.samplers import SAMPLER_STAGES
from decodescope.sampling.stages import OFF, STAGES
from decodescope.session.info import LoadedModelInfo, ServerInfo
from decodescope.spec.groups.written import GRAMMAR_KEY, WrittenField
from decodescope.spec.own_settings import AUTO_KEYS, SEED_KEY, with_defaults
from decodescope.spec.pasted.written import still_as_written
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS
from decodescope.stacks.facts import StackName
from decodescope.stacks.request_fields import READS, STANDARD_READS, Api, Reads

# Takes a path and, for a POST, a body.
Ask = Callable[..., Reply]
# In characters. A shorter prompt hardly fills one of a cache, and a prefix would change much of it.
_BARELY_A_BLOCK = 80
# Beyond OpenAI's own.
EXTRA_SAMPLING = ("top_k", "min_p", "repetition_penalty")
RAW_LOGPROBS = "the model's own, before the grammar and the sampler"
# What servers call the settings that they have defaults for.
_DEFAULT_KEYS = {
    **{key.removeprefix("sampling."): key for key in AUTO_KEYS if key != SEED_KEY},
    "repeat_penalty": "sampling.repetition_penalty",
}


class ListedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None
    # Only llama-server's router gives this.
    status: Any = None


class Tokens(msgspec.Struct):
    tokens: list[Count]


class Rendering(NamedTuple):
    """A prompt as the model gets it."""

    text: str
    # Empty where the server does not tell them.
    ids: Sequence[int] = ()
    # Of a server that cuts a longer prompt without saying so.
    context_length: int = -1
    # A mark that ends a turn in the text, and is no token of the model's.
    foreign_mark: str = ""


class Dialect:
    """A server of no known kind, and the base of the known ones.

    1. Its attributes say what the server can do.
    2. `read_facts`, `render`, `loader`, `start_cold` and `cache_clearer` use its other routes.
    3. `own_fields` and its neighbours give the fields that it has beyond the standard, in the
       protocols' common form. `bodies.py` makes a request of them.
    4. `add_figures` reads what it adds to a reply.
    """

    kind: ClassVar[str] = "openai"
    title: ClassVar[str] = "An OpenAI-compatible server"
    # What its models have as `owned_by`.
    owner: ClassVar[str | None] = None
    grammar_formats: ClassVar[tuple[GrammarFormat, ...]] = ("json",)
    max_seed: ClassVar[int] = 2**63 - 1
    # Whether it compiles a grammar at its first use, and keeps the result.
    keeps_compiled_grammars: ClassVar[bool] = False
    # The order of its sampler's stages, by its source.
    order: ClassVar[tuple[str, ...]] = SAMPLER_STAGES
    # The stages that it has beside those four.
    further_stages: ClassVar[tuple[str, ...]] = ("logit_bias", "penalties")
    logprobs: ClassVar[str] = "taken at a point in its sampler that this server does not reveal"
    max_logprobs: ClassVar[int] = 20
    # Whether it masks only after a draw that breaks the grammar, and can list the survivors.
    samples_first: ClassVar[bool] = False
    # Whether its final count holds an end-of-sequence token that it does not send.
    counts_eos: ClassVar[bool] = False
    # Whether Responses and Messages get the word for a natural end, whatever ended the output.
    has_vague_endings: ClassVar[bool] = False
    # Whether it gives a request the same logits however many others it is decoding.
    batches_alike: ClassVar[bool] = True
    # The name in /metrics of each column of the table `server_metrics`.
    metrics: ClassVar[Mapping[str, str]] = {}

    # The rest hold for its main routes, and may be lost on others.
    # Whether it is known to be no slower for a request that has a seed.
    seeds_for_free = False
    # Whether its stream shows how many tokens there have been, before it ends.
    counts_as_it_goes = False
    has_min_tokens = has_ignore_eos = False
    # The shortest prompt, in characters, that needs a unique prefix. None if a field turns the
    # prompt cache off.
    shortest_cached: int | None = _BARELY_A_BLOCK
    # The stop strings that the model has unasked.
    model_stops: tuple[str, ...] = ()

    def __init__(self, address: Address, model: ListedModel, spec: RunSpec) -> None:
        self.address, self.model = address, model
        # The family of routes that chats go to.
        self.api = self._choose_api(spec)
        self._keep_to_its_limits()
        self.info = ServerInfo(
            kind=self.kind, title=self.title, url=address.url, logprobs=self.logprobs
        )
        self.model_info = LoadedModelInfo(
            revision=None,
            architecture=None,
            parameters=None,
            device=None,
            dtype=None,
            context_length=model.max_model_len,
            eos_ids=(),
        )

    def speaking(self, protocol: Protocol) -> "Dialect":
        """The same, for requests in that protocol. This one must be on the server's main routes."""
        other = copy(self)
        other.api = (
            "openai" if protocol.name in ("chat", "completions") else cast(Api, protocol.name)
        )
        other._keep_to_its_limits()
        return other

    def _keep_to_its_limits(self) -> None:
        # The only fields that those read, if they lack some of the server's own.
        self.limited_to = self._limits()
        if self.limited_to:
            fields = self.limited_to.others
            self.counts_as_it_goes = False
            self.seeds_for_free &= "seed" in fields
            self.has_min_tokens &= "min_tokens" in fields
            self.has_ignore_eos &= "ignore_eos" in fields
            if self.shortest_cached is None and fields.isdisjoint(("cache_salt", "cache_prompt")):
                self.shortest_cached = _BARELY_A_BLOCK

    def _choose_api(self, spec: RunSpec) -> Api:
        return spec.protocol if spec.protocol in ("responses", "messages") else "openai"

    def _limits(self) -> Reads | None:
        standard = STANDARD_READS.get(self.api)
        return standard and (self.reads(self.api) or standard)

    def reads(self, api: Api) -> Reads | None:
        """The fields that those routes read, if that is known."""
        return READS.get((cast(StackName, self.kind), api))

    @classmethod
    def names_of(cls, model: ListedModel) -> list[str]:
        """Those by which a user may ask for it."""
        return [model.id, *(model.aliases or ())]

    def start_cold(self, ask: Ask) -> bool:
        """For a run that keeps the cache. Returns whether that run will find it empty."""
        return False

    def loader(self, spec: RunSpec) -> tuple[str, dict[str, Any] | None] | None:
        """A request that loads the model, for a server that does so at its first use."""
        return None

    def read_facts(self, ask: Ask) -> None:
        """Adds what the server's other routes tell to `info` and `model_info`."""

    def render(self, ask: Ask, protocol: Protocol, body: Body) -> Rendering | None:
        """Has the server apply its chat template, without running the model.

        `body` is in that protocol, which is Chat Completions or one of the server's own.
        """
        return None

    def lacks_token(self, ask: Ask, text: str) -> bool:
        """Whether the model is known to have no single token for that text."""
        return False

    def metrics_route(self) -> str:
        return f"{self.address.root}/metrics"

    def describe_model(self, recommended: Mapping[str, Any], **facts: Any) -> None:
        """`recommended` are the server's defaults. A fact that is of the wrong type is left out."""
        defaults = {
            # llama.cpp keeps them as float32, and prints 0.8 as 0.800000011920929.
            key: round(_as_our_value(name, value), 6)
            for name, key in _DEFAULT_KEYS.items()
            if isinstance(value := recommended.get(name), int | float)
        }
        facts["recommended"] = {
            key: value
            for key, value in defaults.items()
            if value != SETTINGS[key].default or key.removeprefix("sampling.") in SAMPLER_STAGES
        }
        for name, value in facts.items():
            with suppress(ValueError):
                self.model_info = LoadedModelInfo(**dict(self.model_info) | {name: value})

    def is_default(self, field: str, value: Any) -> bool:
        """Whether the server would use that value of a sampler's field if it were not sent."""
        if not (key := _DEFAULT_KEYS.get(field)):
            return False
        default = self.model_info.recommended.get(key, SETTINGS[key].default)
        return bool(_as_our_value(field, value) == default)

    def cache_clearer(self, spec: RunSpec, salt: str) -> tuple[str, dict[str, Any]] | None:
        """A request that pushes the last prompt out of the cache."""
        return None

    def caveats(self, request: Request) -> list[str]:
        """The request's settings that the server may ignore, each in a sentence."""
        extras = list(self.extras(request))
        if request.spec.template_args:
            extras.append("chat_template_kwargs")
        if request.is_infill:
            extras.append("suffix")
        caveat = f"It was sent {', '.join(extras)}, which some OpenAI-compatible servers ignore."
        return [caveat] if extras and not self.limited_to else []

    def why_no_logprobs(self, request: Request) -> str | None:
        if self.api in STANDARD_READS:
            return (
                f"they are asked for only in Chat Completions, not in {PROTOCOLS[self.api].title}"
            )
        return None

    def in_effect(self, request: Request) -> RunSpec:
        """The request's settings, with the server's own for those that were left to it."""
        return with_defaults(request.spec, self.model_info.recommended)

    def api_of(self, request: Request) -> Api:
        """The family of routes that the request goes to."""
        return self.api

    def protocol_of(self, request: Request) -> Protocol:
        if (recorded := request.prompt.recorded) and (its_own := protocol_at(recorded.route)):
            return its_own
        if (api := self.api_of(request)) == "openai":
            return PROTOCOLS["chat" if request.is_chat else "completions"]
        return PROTOCOLS[api]

    def written_fields(self, request: Request) -> list[WrittenField]:
        """Those of a pasted request, unless it was for routes that this server lacks."""
        is_served = request.spec.pasted_api == self.api_of(request)
        return still_as_written(request.spec) if is_served else []

    def tools(self, request: Request) -> Sequence[dict[str, Any]]:
        return request.spec.tools

    def tool_choice(self, request: Request) -> Any:
        choice = request.spec.tool_choice or AUTO
        if choice in (AUTO, REQUIRED):
            return choice
        return {"type": "function", "function": {"name": choice}}

    def template_fields(self, request: Request) -> Body:
        return {"chat_template_kwargs": request.spec.template_values}

    def prefill_fields(self) -> Body:
        """Those that make the server go on from a last message of the assistant's."""
        raise self.lacks("the start of an answer", "End the conversation with the user's message")

    def grammar_fields(self, request: Request) -> Body:
        return {"response_format": schema_format(request.schema)}

    def own_fields(self, request: Request) -> Body:
        sampling = request.spec.sampling
        if sampling.repeat_last_n:
            raise self.lacks("the penalty's window")
        fields = request.given("presence_penalty", "frequency_penalty") | self.extras(request)
        return fields | ({"logit_bias": openai_biases(sampling)} if sampling.logit_bias else {})

    def extras(self, request: Request) -> Body:
        """One that is off is left out, since OpenAI itself refuses a field that it lacks."""
        given = request.given(*EXTRA_SAMPLING)
        return {name: value for name, value in given.items() if value != getattr(OFF, name)}

    def add_figures(self, chunk: Chunk, event: bytes) -> None:
        """Those that the server adds to an event. Raises ValueError if they are malformed."""

    def check(self, request: Request, unchecked: Collection[str]) -> None:
        """The `unchecked` settings are sent as the user wrote them, whatever comes of that."""
        grammar = None if GRAMMAR_KEY in unchecked else request.spec.grammar
        formats = [
            name
            for name in self.grammar_formats
            if not self.limited_to or name in self.limited_to.grammars
        ]
        if grammar and grammar.format not in formats:
            takes = " or ".join(GRAMMAR_FORMATS[name] for name in formats)
            remedy = f"Give it {takes}" if takes else "Leave it out"
            raise self.lacks(f"a {GRAMMAR_FORMATS[grammar.format]} grammar", remedy)
        for stage in stages_on(request.spec.sampling):
            if stage not in (*SAMPLER_STAGES, *self.further_stages):
                raise self.lacks(STAGES[stage].label)
        if (request.seed or 0) > self.max_seed:
            raise self.lacks(f"a seed over {self.max_seed:,}", "Give a smaller one")

    def holds_length(self, request: Request) -> bool:
        """Whether the request's minimum length takes effect."""
        if request.has_fixed_length:
            return self.has_ignore_eos and request.ignores_eos
        return not request.spec.min_tokens or self.has_min_tokens

    def lacks(self, what: str, remedy: str = "Leave it out") -> DecodescopeError:
        where = ""
        if self.limited_to:
            where = f" in {PROTOCOLS.get(self.api, PROTOCOLS['chat']).title}"
            remedy += ", or use another protocol"
        return DecodescopeError(f"{self.title} has no field for {what}{where}. {remedy}.")


def _as_our_value(field: str, value: float) -> float:
    """A negative value turns a stage off, as our 0 does, but a negative penalty is a reward."""
    return value if field.endswith("_penalty") else max(value, 0)
