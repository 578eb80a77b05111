"""What is asked of a check of a sampler, and what it answers."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from decodescope.sampling.samplers import (
    OURS,
    SamplerRule,
    SamplingParams,
    Ties,
    check_sampler_name,
    rule_of,
)
from decodescope.session.info import FrozenModel, ServerInfo
from decodescope.spec.declaration import Settings
from decodescope.spec.groups.model import Device
from decodescope.spec.groups.sampling import Order

# For all the draws from a server, unless the user says.
SERVER_SECONDS = 120
_USUAL_DRAWS = 500_000
SamplerVerdict = Literal["pass", "fail", "inconclusive"]


def is_solution(sampler: str) -> bool:
    """Whether it names a file of flashinfer-bench."""
    return sampler.lower().endswith(".json")


def _known_sampler(sampler: str) -> str:
    return sampler if is_solution(sampler) else check_sampler_name(sampler)


class SamplerCheckSpec(Settings):
    sampler: Annotated[str, AfterValidator(_known_sampler)] = OURS
    # The rule to judge by, where it is not the one that the sampler declares.
    order: Order | None = None
    ties: Ties | None = None
    device: Device = "auto"
    # For each row. None lets the built-in checks end early, once they have enough.
    draws: int | None = Field(default=None, ge=1, le=1_000_000_000)
    seed: int = Field(default=0, ge=0, lt=2**64)
    seconds: float = Field(default=60, gt=0)
    # For one call of a sampler file.
    call_seconds: float = Field(default=30, gt=0)
    memory_bytes: int = Field(default=64_000_000, gt=0)
    max_tvd: float | None = Field(default=None, ge=0, le=1)
    # So many checks share the chance of a false alarm.
    workloads: int = Field(default=1, ge=1)

    @property
    def max_draws(self) -> int:
        return self.draws or _USUAL_DRAWS

    @property
    def rule(self) -> SamplerRule:
        return rule_of(self.sampler, self.order, self.ties)


class ServerCheck(Settings):
    spec: SamplerCheckSpec
    # None is the server's only one.
    model: str | None = None
    # Many tokens are likely after it.
    prompt: str = Field(default="Once upon a time, in a small town, there lived a", min_length=1)
    # Those of the sampler's settings that the user gave.
    sampling: dict[str, Any] = Field(default_factory=dict)
    max_requests: int = Field(default=2000, ge=1, le=100_000_000)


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
