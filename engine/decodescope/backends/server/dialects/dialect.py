"""What every dialect is: one kind of server, with one of its models chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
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

# Takes a path and, for a POST, a body.
Ask = Callable[..., Reply]
RAW_LOGPROBS = "the model's own, before the grammar and the sampler"
# What servers call the settings that they have defaults for.
_DEFAULT_KEYS = {
    **{name: f"sampling.{name}" for name in SAMPLER_STAGES},
    **dict.fromkeys(("repetition_penalty", "repeat_penalty"), "sampling.repetition_penalty"),
}


class ListedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None


class ReportedError(Exception):
    """The event is the server's report of an error."""


class Dialect(ABC):
    kind: ClassVar[str]
    title: ClassVar[str]
    # What its models have as `owned_by`.
    owner: ClassVar[str | None] = None
    grammar_formats: ClassVar[tuple[GrammarFormat, ...]] = ("json",)
    max_seed: ClassVar[int] = 2**63 - 1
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
    metrics_path: ClassVar[str] = "/metrics"
    # The name in /metrics of each column of the table `server_metrics`.
    metrics: ClassVar[Mapping[str, str]] = {}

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

    def look_around(self, ask: Ask) -> None:  # noqa: B027 (not every server tells more)
        """Adds what the server's other routes tell to `info` and `model_info`."""

    def describe_model(self, recommended: Mapping[str, Any], **facts: Any) -> None:
        """`recommended` are the server's defaults. A fact that is of the wrong type is left out."""
        facts["recommended"] = {
            # llama.cpp keeps them as float32, and prints 0.8 as 0.800000011920929.
            key: round(value, 6)
            for name, key in _DEFAULT_KEYS.items()
            if isinstance(value := recommended.get(name), int | float)
        }
        for name, value in facts.items():
            with suppress(ValueError):
                self.model_info = LoadedModelInfo(**dict(self.model_info) | {name: value})

    def cache_clearer(self, salt: str) -> tuple[str, dict[str, Any]] | None:
        """A request that loads the model, and pushes the last prompt out of the cache."""
        return None

    def caveats(self, request: Request) -> list[str]:
        """The request's settings that the server may ignore, each in a sentence."""
        return []

    def why_no_logprobs(self, request: Request) -> str | None:
        return None

    @abstractmethod
    def encode(self, request: Request) -> tuple[str, dict[str, Any]]:
        """Its path and its body. What the server is known to ignore is refused."""

    @abstractmethod
    def read(self, event: bytes) -> Chunk:
        """Raises ValueError for an event that is malformed."""

    def check(self, request: Request) -> None:
        grammar = request.spec.grammar
        if grammar and grammar.format not in self.grammar_formats:
            takes = " or ".join(GRAMMAR_FORMATS[name] for name in self.grammar_formats)
            raise self.lacks(f"a {GRAMMAR_FORMATS[grammar.format]} grammar", f"Give it {takes}")
        for stage in stages_on(request.spec.sampling):
            if stage not in (*SAMPLER_STAGES, *self.further_stages):
                raise self.lacks(STAGES[stage].label)
        if request.seed > self.max_seed:
            raise self.lacks(f"a seed over {self.max_seed:,}", "Give a smaller one")

    def holds_length(self, request: Request) -> bool:
        """Whether the request's minimum length takes effect."""
        is_ignore_eos = self.has_ignore_eos and request.ignores_eos
        return not request.spec.min_tokens or self.has_min_tokens or is_ignore_eos

    def lacks(self, what: str, remedy: str = "Leave it out") -> DecodescopeError:
        return DecodescopeError(f"{self.title} has no field for {what}. {remedy}.")
