"""What a benchmark of the grammar engines is asked to do."""

from typing import Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import EngineName
from decodescope.spec.declaration import Settings
from decodescope.spec.groups.grammar import Grammar

MAX_FED_TOKENS = 20_000


class ResourceLimits(Settings):
    """For each engine, over its compile and all its masks; and again for each search or check."""

    seconds: float = Field(default=20, gt=0)
    memory_bytes: int = Field(default=2_000_000_000, gt=0)


class SampleText(Settings):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    text: bytes
    # A session's own tokens. They are used if they spell the text in this tokenizer too.
    token_ids: tuple[int, ...] = ()
    # In an OwnRun, by the byte at which a full mask is timed: how many of the run's it stands for.
    mask_weights: dict[int, float] = Field(default_factory=dict)


class OwnRun(Settings):
    """What a session asked of its grammar engine."""

    engine: str
    strategy: str
    samples: tuple[SampleText, ...]
    # Of the decode time, what the engine added, or None if the session had another grammar; and
    # what it did while the forward pass ran.
    share: float | None
    hidden_share: float

    def speedup(self, of_the_engine: float) -> float | None:
        if self.share is None:
            return None
        saved = (self.share + self.hidden_share) * (1 - 1 / of_the_engine)
        return 1 / (1 - min(saved, self.share))


class GrammarBenchSpec(Settings):
    grammar: Grammar
    tokenizer: str = Field(min_length=1)
    revision: str | None = None
    trust_remote_code: bool = False
    # With none, a seeded walk of the grammar.
    samples: tuple[SampleText, ...] = ()
    # On its engine, blame and the optimiser time this in place of the samples' full masks.
    own_run: OwnRun | None = None
    seed: int = Field(default=0, ge=0)
    # With none, all.
    engines: tuple[EngineName, ...] = ()
    blame: bool = False
    scaling: bool = False
    # Rewrite a GBNF for the one engine that is named, or else the grammar's own.
    optimize: bool = False
    limits: ResourceLimits = ResourceLimits()

    def run_on(self, engine: str) -> OwnRun | None:
        return self.own_run if self.own_run and self.own_run.engine == engine else None

    @field_validator("grammar")
    @classmethod
    def _from_its_first_token(cls, grammar: Grammar) -> Grammar:
        """The free text before a grammar needs no masks."""
        return grammar.model_copy(update={"after": ""})

    @model_validator(mode="after")
    def _check_blame(self) -> Self:
        if self.blame and self.grammar.format != "json":
            raise DecodescopeError("Blame applies only to a JSON Schema. Leave it out.")
        return self

    @model_validator(mode="after")
    def _check_optimize(self) -> Self:
        if self.optimize and self.grammar.format != "gbnf":
            raise DecodescopeError(
                "Only GBNF can be optimised. For a JSON Schema, blame finds the costly keywords."
            )
        if self.optimize and len(set(self.engines)) > 1:
            raise DecodescopeError("A grammar is optimised for one engine at a time. Name one.")
        if self.optimize and (self.blame or self.scaling):
            raise DecodescopeError("Optimising does not go with blame or scaling. Ask for one.")
        return self
