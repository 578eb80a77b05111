"""What a benchmark of the grammar engines finds."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from decodescope.grammar.formats import GrammarFormat
from decodescope.session.info import FrozenModel
from decodescope.studies.grammar_bench.spec import ResourceLimits

TrialStatus = Literal["ok", "refused", "timeout", "crashed"]


class Culprit(FrozenModel):
    keyword: str
    path: str
    # "compile" or "mask" time; or "limit", where the engine finishes only without the keyword.
    cost: str
    share: float | None = None
    saved_ms: float | None = None
    message: str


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


class EngineResult(FrozenModel):
    status: TrialStatus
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
    scaling: dict[str, ScalingCurve] | None = None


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


class GrammarBenchResult(FrozenModel):
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    format: GrammarFormat
    tokenizer: str
    vocab_size: int
    max_blanks: int | None
    limits: ResourceLimits
    texts: list[FedText]
    engines: dict[str, EngineResult]
    disagreements: list[Disagreement]
    allows_any_json: bool = False
