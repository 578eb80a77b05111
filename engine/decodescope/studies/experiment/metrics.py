"""What users feel of a run: TTFT, TPOT and throughput, less our probe and the machine's stalls."""

import numpy as np

from decodescope.analysis.requests.latency import (
    finish_reasons,
    latencies_without,
    throughput,
)
from decodescope.analysis.statistics import Times
from decodescope.session.session import Session, cached
from decodescope.studies.experiment.intervals import block_means, variance_within
from decodescope.studies.experiment.result import MetricRatio, StageRatio

METRICS = ("ttft", "tpot", "throughput")
# How far one prefill strays from the next, as the standard deviation of a log ratio.
_PREFILL_NOISE = 0.25


@cached
def request_times(session: Session) -> dict[str, Times]:
    """One value a request. A failure's is left out, since it is often quick."""
    times = latencies_without(session, "probe", "stalled")
    has_failed = finish_reasons(session) == "error"
    own = {"ttft": times.ttft_ms, "tpot": times.tpot_ms}
    return {name: np.where(has_failed, np.nan, values) for name, values in own.items()}


def metric_means(session: Session) -> dict[str, float]:
    """Those that it has. Throughput is the run's time for each token, so less is better in all."""
    means = {
        name: float(np.nanmean(times))
        for name, times in request_times(session).items()
        if not np.isnan(times).all()
    }
    rates = throughput(session)
    if rates.output_tokens_per_second and rates.duration_ms:
        lost_ms = np.nansum([session.steps["probe_ms"], session.steps["stalled_ms"]])
        # At a given rate the run takes as long, whatever its steps lose.
        own_share = 1 if session.info.spec.is_open_loop else 1 - lost_ms / rates.duration_ms
        means["throughput"] = float(1000 * own_share / rates.output_tokens_per_second)
    return {name: mean for name, mean in means.items() if mean > 0}


def ttft_variance(base: Session, other: Session, are_paired: bool) -> float:
    """Of the log ratio of the two means. Pairing cancels what is due to the prompts' lengths."""
    first, second = (request_times(session)["ttft"] for session in (base, other))
    fewest = min(np.count_nonzero(~np.isnan(times)) for times in (first, second))
    seen = 0.0
    if are_paired and (both := ~np.isnan(first + second)).sum() > 1:
        changes = block_means(second[both] / second[both].mean() - first[both] / first[both].mean())
        seen = float(changes.var(ddof=1) / len(changes))
    elif fewest > 1:
        seen = sum(variance_within(times[~np.isnan(times)]) for times in (first, second))
    return max(seen, _PREFILL_NOISE**2 / int(fewest))


def as_metric(name: str, ratio: StageRatio) -> MetricRatio:
    if name != "throughput":
        return MetricRatio(**dict(ratio))
    return MetricRatio.model_validate(
        dict(ratio)
        | {
            "base_ms": None,
            "ms": None,
            "base_tokens_per_second": ratio.base_ms and 1000 / ratio.base_ms,
            "tokens_per_second": ratio.ms and 1000 / ratio.ms,
            "ratio": ratio.ratio and 1 / ratio.ratio,
            "interval": ratio.interval and (1 / ratio.interval[1], 1 / ratio.interval[0]),
        }
    )
