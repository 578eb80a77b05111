"""What users feel of a run, less our probe and the machine's stalls."""

import numpy as np

from decodescope.analysis.requests.latency import (
    latencies,
    latencies_without,
    longest_itl_without,
    throughput,
    without_failures,
)
from decodescope.analysis.statistics import Times, spread
from decodescope.analysis.timing.stages import stage_names
from decodescope.session.session import Session
from decodescope.studies.experiment.intervals import block_means, variance_within
from decodescope.studies.experiment.result import MetricRatio, StageRatio

# The last is a request's whole time, which is compared only where both sides got the same traffic.
METRICS = ("ttft", "tpot", "pause", "throughput", "request")
# Nobody feels a smaller change of a pause. In one run, a hiccup of the machine can give the second.
_FELT_MS, _HICCUP_MS = 100, 400
# How far the longest pause strays from run to run, as the standard deviation of a log ratio.
PAUSE_NOISE = 0.25
# How far one prefill strays from the next, as the standard deviation of a log ratio.
_PREFILL_NOISE = 0.25


def is_timed_as_a_client(base: Session, other: Session) -> bool:
    """Stalls that were not seen cannot be left out, and then the other side's are not either."""
    return not all("stalled" in stage_names(session) for session in (base, other))


def removed_parts(as_a_client: bool) -> tuple[str, ...]:
    """The parts of a step that are left out."""
    return ("probe",) if as_a_client else ("probe", "stalled")


def request_times(session: Session, as_a_client: bool) -> dict[str, Times]:
    """One value a request. A failure's is left out, since it is often quick."""
    parts, spec = removed_parts(as_a_client), session.info.spec
    times = latencies_without(session, *parts)
    ttfts = times.ttft_ms
    if as_a_client and not (session.info.server or spec.concurrency or spec.is_open_loop):
        # A set that has no arrivals of its own queues here, but goes to a server one at a time.
        ttfts = latencies(session).ttft_ms - latencies(session).queue_ms
    own = {"ttft": ttfts, "tpot": times.tpot_ms}
    return {name: without_failures(session, values) for name, values in own.items()}


def metric_means(session: Session, as_a_client: bool) -> dict[str, float]:
    """Those that it has. Throughput is the run's time for each token, so less is better in all."""
    means = {
        name: float(np.nanmean(times))
        for name, times in request_times(session, as_a_client).items()
        if not np.isnan(times).all()
    }
    pauses = without_failures(session, longest_itl_without(session, *removed_parts(as_a_client)))
    means["pause"] = spread(pauses).p99_ms or 0
    rates = throughput(session)
    if rates.output_tokens_per_second and rates.duration_ms:
        lost_ms = np.nansum([session.steps[f"{part}_ms"] for part in removed_parts(as_a_client)])
        # At a given rate the run takes as long, whatever its steps lose.
        own_share = 1 if session.info.spec.is_open_loop else 1 - lost_ms / rates.duration_ms
        means["throughput"] = float(1000 * own_share / rates.output_tokens_per_second)
    return {name: mean for name, mean in means.items() if mean > 0}


def ttft_variance(base: Session, other: Session, are_paired: bool) -> float:
    """Of the log ratio of the two means. Pairing cancels what is due to the prompts' lengths."""
    as_a_client = is_timed_as_a_client(base, other)
    first, second = (request_times(session, as_a_client)["ttft"] for session in (base, other))
    fewest = min(np.count_nonzero(~np.isnan(times)) for times in (first, second))
    seen = 0.0
    if are_paired and (both := ~np.isnan(first + second)).sum() > 1:
        changes = block_means(second[both] / second[both].mean() - first[both] / first[both].mean())
        seen = float(changes.var(ddof=1) / len(changes))
    elif fewest > 1:
        seen = sum(variance_within(times[~np.isnan(times)]) for times in (first, second))
    return max(seen, _PREFILL_NOISE**2 / int(fewest))


def as_metric(name: str, ratio: StageRatio, repeats: int, itl_limit: float | None) -> MetricRatio:
    if name == "pause" and ratio.verdict and ratio.base_ms and ratio.ms:
        change_ms = abs(ratio.ms - ratio.base_ms)
        shorter, longer = sorted((ratio.ms, ratio.base_ms))
        if change_ms < _FELT_MS and not (itl_limit and shorter <= itl_limit < longer):
            ratio = ratio.model_copy(update={"verdict": "no difference", "repeats_needed": None})
        elif repeats == 1 and change_ms < _HICCUP_MS and ratio.verdict != "no difference":
            ratio = ratio.model_copy(update={"verdict": "inconclusive"})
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
