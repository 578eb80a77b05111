"""What a comparison of set-ups finds."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from decodescope.session.info import FrozenModel
from decodescope.spec.groups.slo import SLO
from decodescope.studies.answers.result import Agreement, Answers, GrammarChange

RatioVerdict = Literal["slower", "faster", "no difference", "inconclusive"]


class StageRatio(FrozenModel):
    """A request's time for each token. The rest is None for a stage that only one side has."""

    base_ms: float | None
    ms: float | None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    verdict: RatioVerdict | None = None
    # About how many repeats would settle an inconclusive one.
    repeats_needed: int | None = None
    # Why there is no ratio, though both sides have the figure.
    withheld: str | None = None

    @property
    def slowdown(self) -> float | None:
        return self.ratio

    @property
    def slowdown_interval(self) -> tuple[float, float] | None:
        if not self.interval or self.slowdown == self.ratio:
            return self.interval
        return 1 / self.interval[1], 1 / self.interval[0]


class MetricRatio(StageRatio):
    """One of the metrics. Throughput has no times, and over 1 its ratio is the faster."""

    base_tokens_per_second: float | None = None
    tokens_per_second: float | None = None

    @property
    def slowdown(self) -> float | None:
        return self.ratio and (1 / self.ratio if self.tokens_per_second else self.ratio)


class Divergence(FrozenModel):
    """The first request whose outputs differ, at the first token that does."""

    request: int
    token: int
    after: str
    # None for the one that had ended.
    base_text: str | None
    text: str | None
    requests_differing: int


class LengthShift(FrozenModel):
    base_mean: float
    mean: float
    # Over requests that have the same prompt on both sides; None if the prompts differ.
    changed: int | None
    mean_absolute_change: float | None


# Those that choose the weights, or the arithmetic by which they give logits.
MODEL_KEYS = frozenset(
    {
        *("model", "revision", "random_weights", "dtype", "device", "runtime"),
        *("gpu_layers", "flash_attention", "kv_cache_type"),
    }
)
# It begins a note that belongs beside the decision.
STILL_FOUND = "Still found"
# Past this share of failures, the requests that are left had a lighter load.
MANY_FAILURES = 0.05


class Errors(FrozenModel):
    """The requests that failed on each side, and those that were sent, over all the repeats."""

    base: int
    variant: int
    base_requests: int
    variant_requests: int
    first: str | None

    @property
    def added_share(self) -> float:
        return self.variant / max(self.variant_requests, 1) - self.base / max(self.base_requests, 1)


class Traffic(FrozenModel):
    """What a side made of the same traffic. Each figure is a mean over its repeats."""

    requests: float
    # Of the prompt tokens, where the server tells.
    cached_share: float | None
    # Requests a second that ended well, and within any limits.
    goodput: float | None
    # Summed over the requests.
    total_ms: float
    breakdown_ms: dict[str, float]
    # Whether its own answers differ from one repeat to the next.
    answers_vary: bool


class Side(FrozenModel):
    name: str
    setup: dict[str, str]
    # For each stage: its time along the run, and 200 evenly spaced quantiles of that.
    series: dict[str, list[float]]
    quantiles: dict[str, list[float]]
    tokens: int
    acceptance_length: float | None
    traffic: Traffic | None = None
    # What to do to get this side: the command that starts its server, or an edit of the prompts.
    command: str | None = None
    edit: str | None = None


class Variant(Side):
    """A side, against the base."""

    # None in a result from before they were counted.
    errors: Errors | None = None
    metrics: dict[str, MetricRatio] = Field(default_factory=dict)
    stages: dict[str, StageRatio]
    # Each setting or fact of the hardware that differs: the base's, then its own.
    differences: dict[str, tuple[str, str]]
    parting: Divergence | None
    # Of the requests that ended; None if none did.
    lengths: LengthShift | None
    # Where each side wrote its own text, to its own end.
    answers: Answers | None = None
    # Of the two models, where they saw the same tokens.
    agreement: Agreement | None = None
    grammar_change: GrammarChange | None = None
    # Why it has no figures: its server did not start, or died.
    failure: str | None = None


class ExperimentResult(FrozenModel):
    started: datetime
    # How often each side ran, taking turns; 1 for two sessions.
    repeats: int
    # Whether every side was made to put out the same tokens.
    forced: bool
    base: Side
    variants: list[Variant] = Field(min_length=1)
    notes: list[str]
    # Why the repeats ended early, if a configuration that had run broke down.
    failure: str | None = None
    # The variants that could not run at all. The notes say why.
    left_out: list[str] = Field(default_factory=list)
    # On a server: the TPOT of one set-up against itself, which shows how far noise alone goes.
    control: StageRatio | None = None
    # The share of the base's tokens at which llama-server rejected its first draw.
    rejection_rate: float | None = None
    # Whether it was run for the sake of the outputs, and not of their times.
    is_about_answers: bool = False
    # The metric that a finding's cure was to improve, and the limits that the goodput is within.
    aim: str | None = None
    limits: SLO = SLO()
