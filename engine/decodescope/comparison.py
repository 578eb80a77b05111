"""A comparison of grammar engines: what is asked, and what is found."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import ConfigDict, Field

from decodescope.info import Facts
from decodescope.spec import EngineName, Grammar, GrammarFormat, Settings

MAX_TOKENS = 20_000
Status = Literal["ok", "refused", "timeout", "crashed"]


class Limits(Settings):
    """For each engine, over its compile and all its masks."""

    seconds: float = Field(default=20, gt=0)
    memory_bytes: int = Field(default=2_000_000_000, gt=0)


class Sample(Settings):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    text: bytes
    # A session's own tokens. They are used if they spell the text in this tokenizer too.
    token_ids: tuple[int, ...] = ()


class ComparisonSpec(Settings):
    grammar: Grammar
    tokenizer: str = Field(min_length=1)
    revision: str | None = None
    trust_remote_code: bool = False
    # With none, a seeded walk of the grammar.
    samples: tuple[Sample, ...] = ()
    seed: int = Field(default=0, ge=0)
    # With none, all.
    engines: tuple[EngineName, ...] = ()
    blame: bool = False
    scaling: bool = False
    limits: Limits = Limits()


class Culprit(Facts):
    keyword: str
    path: str
    # "compile" or "mask" time; or "limit", where the engine finishes only without the keyword.
    cost: str
    share: float | None = None
    saved_ms: float | None = None
    message: str


class Blame(Facts):
    culprits: list[Culprit]
    tried: int
    keywords: int


class Point(Facts):
    size: int
    status: Status
    compile_ms: float | None
    mask_us: float | None
    fork_us: float | None


class Curve(Facts):
    points: list[Point]
    # 0 is flat, 1 linear and 2 quadratic.
    mask_exponent: float | None
    fork_exponent: float | None


class EngineResult(Facts):
    status: Status
    message: str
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
    scaling: dict[str, Curve] | None = None


class Split(Facts):
    allowed_by: list[str]
    forbidden_by: list[str]
    count: int
    # The first few.
    token_ids: list[int]
    tokens: list[str]


class Disagreement(Facts):
    text: int
    token: int
    after: str
    splits: list[Split]


class FedText(Facts):
    name: str
    tokens: list[str]


class Comparison(Facts):
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    format: GrammarFormat
    tokenizer: str
    vocab_size: int
    max_blanks: int | None
    limits: Limits
    texts: list[FedText]
    engines: dict[str, EngineResult]
    disagreements: list[Disagreement]
