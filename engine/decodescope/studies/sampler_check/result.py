"""What a check of a sampler finds."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from decodescope.sampling.samplers import SamplingParams
from decodescope.session.info import FrozenModel, ServerInfo
from decodescope.studies.sampler_check.spec import SamplerCheckSpec

SamplerVerdict = Literal["pass", "fail", "inconclusive"]


class WorkloadResult(FrozenModel):
    name: str
    batch_size: int
    vocab_size: int
    verdict: str
    # The median of so many calls. None where it failed, or ran in Triton's interpreter.
    latency_ms: float | None = None
    timed_calls: int = 0


class SolutionResult(FrozenModel):
    name: str
    definition: str
    language: str
    interpreted: bool
    workloads: list[WorkloadResult]
    # In flashinfer-bench's format, one for each workload of a file.
    traces: list[dict[str, Any]] = Field(default_factory=list)


class Deviation(FrozenModel):
    token_id: int
    expected: float
    observed: float


class DrawHistogram(FrozenModel):
    """The likeliest tokens, with the range in which a perfect sampler's frequencies would lie."""

    token_ids: list[int]
    expected: list[float]
    observed: list[float]
    low: list[float]
    high: list[float]


class Checkpoint(FrozenModel):
    draws: int
    tvd: float
    tvd_limit: float


class RowResult(FrozenModel):
    name: str
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    draws: int
    valid_tokens: int
    outside_support: int
    tvd: float
    tvd_limit: float
    p_value: float
    max_absolute_error: float
    max_relative_error: float | None
    detectable_tvd: float
    # The checks that it failed: support, tvd, fit, token, repeat or max_tvd.
    failures: list[str]
    over_drawn: list[Deviation]
    under_drawn: list[Deviation]
    histogram: DrawHistogram | None = None
    progress: list[Checkpoint] = Field(default_factory=list)
    # The built-in check that it belongs to.
    check: str | None = None
    # Those of stages beyond the four above that are not at their defaults.
    further_settings: dict[str, Any] = Field(default_factory=dict)

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(self.temperature, self.top_k, self.top_p, self.min_p)


class CheckResult(FrozenModel):
    name: str
    verdict: Literal["pass", "fail", "skipped"]
    detail: str
    # Where the check itself shows it.
    cause: str | None = None


class SamplerCheckResult(FrozenModel):
    verdict: SamplerVerdict
    message: str
    cause: str | None = None
    # With no cause, the faults that fit about equally well.
    possible_causes: list[str] = Field(default_factory=list)
    rule: str
    max_tvd: float | None = None
    worst_row: int | None = None
    detectable_tvd: float | None = None
    started: datetime
    source: str
    spec: SamplerCheckSpec
    device: str | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    sampler_ms: float | None = None
    counting_and_judging_ms: float | None = None
    rows: list[RowResult] = Field(default_factory=list)
    checks: list[CheckResult] = Field(default_factory=list)
    solution: SolutionResult | None = None
    # The rest are of a server. There a token's id is its place in `token_texts`.
    server: ServerInfo | None = None
    model: str | None = None
    requests: int | None = None
    token_texts: list[str] = Field(default_factory=list)
    # An order of the stages that fits its draws, and the pairs whose order they do not show.
    order: list[str] | None = None
    undecided: list[tuple[str, str]] = Field(default_factory=list)
