"""What is asked of a benchmark of the grammar engines, and what it answers."""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from decodescope.errors import DecodescopeError
from decodescope.grammar.engines import EngineName
from decodescope.grammar.formats import GrammarFormat
from decodescope.session.info import FrozenModel
from decodescope.spec.declaration import Settings
from decodescope.spec.groups.grammar import Grammar

MAX_FED_TOKENS = 20_000
TrialStatus = Literal["ok", "refused", "timeout", "crashed"]


class ResourceLimits(Settings):
    """For each engine, over its compile and all its masks; and again for each search or check."""

    seconds: float = Field(default=20, gt=0)
    memory_bytes: int = Field(default=2_000_000_000, gt=0)


class SampleText(Settings):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    text: bytes
    # A file's last line break may be only its editor's.
    is_file: bool = False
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


class Culprit(FrozenModel):
    keyword: str
    path: str
    # "compile" or "mask" time; or "limit", where the engine finishes only without the keyword.
    cost: str
    share: float | None = None
    saved_ms: float | None = None
    message: str
    # The schema without the keyword. It allows more than the original.
    patched: str | None = None


class Blame(FrozenModel):
    culprits: list[Culprit]
    tried: int
    keywords: int


class ScalingPoint(FrozenModel):
    size: int
    status: TrialStatus
    compile_ms: float | None
    mask_us: float | None
    fork_us: float | None


class ScalingCurve(FrozenModel):
    points: list[ScalingPoint]
    # 0 is flat, 1 linear and 2 quadratic.
    mask_exponent: float | None
    fork_exponent: float | None


class RuleShare(FrozenModel):
    name: str
    # Of the mask time.
    share: float


class EngineResult(FrozenModel):
    status: TrialStatus
    message: str
    # The status of an engine that is not installed is "refused", which scripts rely on.
    installed: bool = True
    # One for each text; None for one that the engine did not get through.
    accepted: list[bool | None]
    rejected_at: list[int | None]
    stopped_at: int | None
    compile_ms: float | None
    mask_mean_us: float | None
    mask_p50_us: float | None
    mask_p99_us: float | None
    mask_max_us: float | None
    growth: float | None
    check_us: float | None
    fork_us: float | None
    rollback_us: float | None
    peak_memory_bytes: int | None
    mask_us: list[list[float]]
    blame: Blame | None = None
    scaling: dict[str, ScalingCurve] | None = None
    # Where a GBNF or a Lark grammar was when the time was spent, which does not show the cause.
    rules: list[RuleShare] = Field(default_factory=list)
    # The mean mask time of the grammar over that of its optimised form.
    speedup: float | None = None


class MaskSplit(FrozenModel):
    allowed_by: list[str]
    forbidden_by: list[str]
    count: int
    # The first few.
    token_ids: list[int]
    tokens: list[str]


class Disagreement(FrozenModel):
    text: int
    token: int
    after: str
    splits: list[MaskSplit]


class FedText(FrozenModel):
    name: str
    tokens: list[str]
    # What `jsonschema` says of it, and for one that fails, the keyword and its place in the text.
    valid: bool | None = None
    keyword: str | None = None
    path: str | None = None


class KeptRewrite(FrozenModel):
    kind: str
    rules: list[str]
    description: str
    # Of the original's time, on top of the earlier rewrites.
    saved_share: float | None = None
    # Whether it was seen to gain less without any one of its rules.
    needs_each_rule: bool = False


class Optimised(FrozenModel):
    after: str
    # Of `after`. None where the engine gets through neither.
    compile_ms: float | None
    mask_mean_us: float | None
    # The masks that the speedup is of. If the original was cut off, its last one did not end.
    masks_timed: int
    speedup_is_lower_bound: bool
    # Places at which the engine gave both grammars the same mask, and at which a recogniser
    # that shares no code with it allowed both the same characters.
    masks_compared: int
    characters_compared: int
    rewrites_tried: int
    # Why rewrites that measured faster were not kept.
    problem: str = ""
    # The session's strategy, if its work was timed and not a full mask at every token. The means
    # are then of all the engine's time for a token.
    strategy: str | None = None
    # Of that session's decoding as a whole.
    run_speedup: float | None = None


class GrammarBenchResult(FrozenModel):
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    format: GrammarFormat
    # Its text, which an older result does not hold.
    grammar: str = ""
    tokenizer: str
    vocab_size: int
    max_blanks: int | None
    limits: ResourceLimits
    texts: list[FedText]
    engines: dict[str, EngineResult]
    disagreements: list[Disagreement]
    allows_any_json: bool = False
    rewrites: list[KeptRewrite] = Field(default_factory=list)
    optimised: Optimised | None = None
    # What the limits cut short, apart from the engines' own trials.
    notes: list[str] = Field(default_factory=list)
