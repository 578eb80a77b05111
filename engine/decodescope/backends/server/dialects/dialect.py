"""What every dialect is: one kind of server, with one of its models chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from decodescope.backends.server.dialects.chunk import Chunk
from decodescope.backends.server.dialects.request import Request
from decodescope.backends.server.dialects.stage_fields import stages_on
from decodescope.backends.server.link.address import Address
from decodescope.backends.server.link.link import Reply
from decodescope.errors import DecodescopeError
from decodescope.grammar.formats import GRAMMAR_FORMATS, GrammarFormat
from decodescope.sampling.samplers import SAMPLER_STAGES
from decodescope.sampling.stages import STAGES
from decodescope.session.info import LoadedModelInfo, ServerInfo
from decodescope.spec.groups.written import GRAMMAR_KEY, WrittenField
from decodescope.spec.own_settings import AUTO_KEYS, SEED_KEY, with_defaults
from decodescope.spec.pasted.written import still_as_written
from decodescope.spec.run_spec import RunSpec
from decodescope.spec.settings import SETTINGS
from decodescope.stacks.request_fields import Api

# Takes a path and, for a POST, a body.
Ask = Callable[..., Reply]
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


class ReportedError(Exception):
    """The event is the server's report of an error."""


class Dialect(ABC):
    kind: ClassVar[str]
    title: ClassVar[str]
    # What its models have as `owned_by`.
    owner: ClassVar[str | None] = None
    grammar_formats: ClassVar[tuple[GrammarFormat, ...]] = ("json",)
    max_seed: ClassVar[int] = 2**63 - 1
    # Whether it is known to be no slower for a request that has a seed.
    seeds_for_free: ClassVar[bool] = False
    # Whether it compiles a grammar at its first use, and keeps the result.
    keeps_compiled_grammars: ClassVar[bool] = False
    # The order of its sampler's stages, by its source.
    order: ClassVar[tuple[str, ...]] = SAMPLER_STAGES
    # The stages that it has beside those four.
    further_stages: ClassVar[tuple[str, ...]] = ("logit_bias", "penalties")
    logprobs: ClassVar[str]
    max_logprobs: ClassVar[int] = 20
    # Whether it masks only after a draw that breaks the grammar, and can list the survivors.
    samples_first: ClassVar[bool] = False
    # Whether its stream shows how many tokens there have been, before it ends.
    counts_as_it_goes: ClassVar[bool] = True
    # Whether its final count holds an end-of-sequence token that it does not send.
    counts_eos: ClassVar[bool] = False
    # Whether it gives a request the same logits however many others it is decoding.
    batches_alike: ClassVar[bool] = True
    has_min_tokens: ClassVar[bool] = False
    has_ignore_eos: ClassVar[bool] = False
    # The shortest prompt, in characters, that needs a unique prefix. None if a field turns the
    # prompt cache off.
    shortest_cached: ClassVar[int | None] = None
    # The name in /metrics of each column of the table `server_metrics`.
    metrics: ClassVar[Mapping[str, str]] = {}
    # The stop strings that the model has unasked.
    model_stops: tuple[str, ...] = ()

    def __init__(self, address: Address, model: ListedModel) -> None:
        self.address, self.model = address, model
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

    def look_around(self, ask: Ask) -> None:  # noqa: B027 (not every server tells more)
        """Adds what the server's other routes tell to `info` and `model_info`."""

    def metrics_route(self) -> str:
        return f"{self.address.root}/metrics"

    def describe_model(self, recommended: Mapping[str, Any], **facts: Any) -> None:
        """`recommended` are the server's defaults. A fact that is of the wrong type is left out."""
        defaults = {
            # llama.cpp keeps them as float32, and prints 0.8 as 0.800000011920929.
            key: round(value if name.endswith("_penalty") else max(value, 0), 6)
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

    def cache_clearer(self, spec: RunSpec, salt: str) -> tuple[str, dict[str, Any]] | None:
        """A request that pushes the last prompt out of the cache."""
        return None

    def caveats(self, request: Request) -> list[str]:
        """The request's settings that the server may ignore, each in a sentence."""
        return []

    def why_no_logprobs(self, request: Request) -> str | None:
        return None

    def in_effect(self, request: Request) -> RunSpec:
        """The request's settings, with the server's own for those that were left to it."""
        return with_defaults(request.spec, self.model_info.recommended)

    def api_of(self, request: Request) -> Api:
        """The family of routes that the request goes to."""
        return "openai"

    def written_fields(self, request: Request) -> list[WrittenField]:
        """Those of a pasted request, unless it was for routes that this server lacks."""
        is_served = request.spec.pasted_api == self.api_of(request)
        return still_as_written(request.spec) if is_served else []

    @abstractmethod
    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        """Its path and its body. What the server is known to ignore is refused."""

    @abstractmethod
    def read(self, event: bytes) -> Chunk:
        """Raises ValueError for an event that is malformed."""

    def check(self, request: Request, unchecked: Collection[str]) -> None:
        """The `unchecked` settings are sent as the user wrote them, whatever comes of that."""
        grammar = None if GRAMMAR_KEY in unchecked else request.spec.grammar
        if grammar and grammar.format not in self.grammar_formats:
            takes = " or ".join(GRAMMAR_FORMATS[name] for name in self.grammar_formats)
            raise self.lacks(f"a {GRAMMAR_FORMATS[grammar.format]} grammar", f"Give it {takes}")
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
        return DecodescopeError(f"{self.title} has no field for {what}. {remedy}.")
