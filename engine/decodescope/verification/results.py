"""A verification: what is asked, and what is found."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from decodescope.info import Facts
from decodescope.samplers import OURS, Knobs, Rule, Ties, rule_of
from decodescope.spec import Device, Order, SamplerName, Settings

Verdict = Literal["pass", "fail", "inconclusive"]


class VerifySpec(Settings):
    sampler: SamplerName = OURS
    # The rule to judge by, where it is not the one that the sampler declares.
    order: Order | None = None
    ties: Ties | None = None
    device: Device = "auto"
    draws: int = Field(default=500_000, ge=1, le=1_000_000_000)
    seed: int = Field(default=0, ge=0, lt=2**64)
    seconds: float = Field(default=60, gt=0)
    # For one call of a sampler file.
    call_seconds: float = Field(default=30, gt=0)
    memory_bytes: int = Field(default=64_000_000, gt=0)
    max_tvd: float | None = Field(default=None, ge=0, le=1)

    @property
    def rule(self) -> Rule:
        return rule_of(self.sampler, self.order, self.ties)


class Deviation(Facts):
    token_id: int
    expected: float
    observed: float


class Histogram(Facts):
    """The likeliest tokens, with the range in which a perfect sampler's frequencies would lie."""

    token_ids: list[int]
    expected: list[float]
    observed: list[float]
    low: list[float]
    high: list[float]


class Checkpoint(Facts):
    draws: int
    tvd: float
    tvd_limit: float


class RowResult(Facts):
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
    # The checks that it failed: support, tvd, fit, token or max_tvd.
    failures: list[str]
    over_drawn: list[Deviation]
    under_drawn: list[Deviation]
    histogram: Histogram | None = None
    progress: list[Checkpoint] = Field(default_factory=list)

    @property
    def knobs(self) -> Knobs:
        return Knobs(self.temperature, self.top_k, self.top_p, self.min_p)


class Verification(Facts):
    verdict: Verdict
    message: str
    cause: str | None = None
    rule: str
    max_tvd: float | None = None
    worst_row: int | None = None
    detectable_tvd: float | None = None
    started: datetime
    source: str
    spec: VerifySpec
    device: str | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    sampler_ms: float | None = None
    counting_and_judging_ms: float | None = None
    rows: list[RowResult] = Field(default_factory=list)
