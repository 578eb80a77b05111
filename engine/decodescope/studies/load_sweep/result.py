"""What a load sweep finds."""

from datetime import datetime
from pathlib import Path

from decodescope.session.info import FrozenModel
from decodescope.spec.groups.slo import SLO

Interval = tuple[float, float]
# A throughput from fewer says more about those requests than about the server.
ENOUGH_REQUESTS = 10
_MANY_ERRORS = 0.05
# More load that gives less than this factor more throughput has found the capacity.
PLATEAU = 1.1


class LoadPoint(FrozenModel):
    """One run, without its warm-up and its drain. It has a rate or a concurrency."""

    # Its session's.
    started: datetime
    offered_rate: float | None
    concurrency: int | None
    # Those that the latencies are of.
    requests: int
    # Of all its requests: those that failed, and those that its time ran out on.
    errors: int
    unfinished: int
    first_error: str | None
    # Of the errors, those in which the server said that it was busy.
    refused: int = 0
    # Of the requests behind the latencies, those that did not fail. None in an earlier result.
    succeeded: int | None = None
    requests_per_second: float | None
    output_tokens_per_second: float | None
    # Requests a second that ended well, and within any limits.
    goodput: float | None
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    ttft_mean_ms: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_mean_ms: float | None
    tpot_p50_ms: float | None
    tpot_p99_ms: float | None
    # Of each request's longest wait between two tokens.
    itl_mean_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p99_ms: float | None = None
    total_p50_ms: float | None
    # 95% intervals, under the names of the figures that have enough requests for one.
    intervals: dict[str, Interval]
    within_limits: bool | None
    overloaded: bool
    client_behind: bool
    # Whether it was long enough to leave its warm-up and its drain out.
    is_steady: bool

    @property
    def has_many_errors(self) -> bool:
        return self.errors > _MANY_ERRORS * self.requests

    @property
    def sample_size(self) -> int:
        return max(0, self.requests - self.errors) if self.succeeded is None else self.succeeded


class LoadResult(FrozenModel):
    started: datetime
    # Of the server, or of the model.
    name: str
    setup: dict[str, str]
    limits: SLO
    is_finished: bool
    # Why it ended early, if the server or the model broke down.
    failure: str | None = None
    # In the order in which they ran.
    points: list[LoadPoint]
    capacity_rps: float | None
    # If it is false, more load might still have given more.
    capacity_reached: bool
    max_rate_within_limits: float | None
    # The lowest rate above that one which surely missed the limits. The answer lies between them.
    min_rate_over_limits: float | None = None
    # The point with the most throughput for its latency.
    knee: int | None
    notes: list[str]
    # Another sweep, laid over it.
    other: "LoadResult | None" = None


def points_folder(result_path: Path) -> Path:
    return result_path.with_suffix(".points")


def point_path(folder: Path, index: int) -> Path:
    return folder / f"point-{index + 1}.h5"
