"""What makes two runs' times fit to be divided, and what does not."""

from typing import NamedTuple, TypeAlias

import numpy as np

from decodescope.analysis.requests.latency import finish_reasons, output_lengths
from decodescope.analysis.requests.prompt_cache import doubt_about_the_cache, share_cached_unasked
from decodescope.formatting import format_percent
from decodescope.session.session import Session
from decodescope.studies.experiment.result import MANY_FAILURES, Errors

_OTHER_CACHE_SHARE = 0.1
_OTHER_LENGTH = 1.05


class Conditions(NamedTuple):
    """Of one run."""

    requests: int
    failed: frozenset[int]
    first_error: str | None
    tokens: int
    cache_doubt: str | None
    # Of the prompt tokens, where the cache was to be bypassed.
    unwanted_hits: float | None


# A side's name, and its runs.
NamedRuns: TypeAlias = tuple[str, list[Conditions]]


def conditions_of(session: Session) -> Conditions:
    reasons, results = finish_reasons(session), session.tables["results"]
    has_failed = reasons == "error"
    problems = [
        one.decode(errors="ignore") for one in results["problem"][has_failed[results["request"]]]
    ]
    # A server that hangs gets its run stopped. With one request, that only says how far to go.
    is_cut_short = session.outcome.status == "stopped" and len(reasons) > 1
    if session.outcome.status in ("failed", "interrupted") or (
        is_cut_short and not session.info.observed.engine_steps
    ):
        has_failed = has_failed | (reasons == "")
        unended = f"The run was {session.outcome.status} before they had ended."
        problems.append(session.outcome.message or unended)
    return Conditions(
        requests=len(reasons),
        failed=frozenset(np.flatnonzero(has_failed).tolist()),
        first_error=problems[0] if problems else None,
        tokens=int(output_lengths(session).sum()),
        cache_doubt=doubt_about_the_cache(session),
        unwanted_hits=share_cached_unasked(session),
    )


def count_errors(base: list[Conditions], variant: list[Conditions]) -> Errors:
    """Each has one entry a run."""
    return Errors(
        base=sum(len(run.failed) for run in base),
        variant=sum(len(run.failed) for run in variant),
        base_requests=sum(run.requests for run in base),
        variant_requests=sum(run.requests for run in variant),
        first=next((run.first_error for run in (*variant, *base) if run.failed), None),
    )


def reasons_for_no_verdict(
    sides: list[NamedRuns], figures: list[str], at_equal_lengths: bool
) -> dict[str, str]:
    """For each of the figures that these two sides cannot be compared by, why not."""
    (_, base), (_, variant) = sides
    reasons = {}
    lengths = sorted(sum(run.tokens for run in runs) for runs in (base, variant))
    if at_equal_lengths and lengths[1] > _OTHER_LENGTH * lengths[0]:
        reasons["throughput"] = "the outputs could not be held to the same lengths"
    if doubt := _doubt_about_caches(sides):
        reasons |= dict.fromkeys(("ttft", "pause", "throughput"), doubt)
    if [run.failed for run in base] != [run.failed for run in variant]:
        errors = count_errors(base, variant)
        worst = max(errors.base / errors.base_requests, errors.variant / errors.variant_requests)
        affected = figures if worst > MANY_FAILURES else ["throughput"]
        reasons |= dict.fromkeys(affected, "requests failed, so the two did not do the same work")
    return reasons


def _doubt_about_caches(sides: list[NamedRuns]) -> str | None:
    for name, runs in sides:
        if doubt := next((run.cache_doubt for run in runs if run.cache_doubt), None):
            return f"{name} {doubt}"
    shares = [
        float(np.mean([run.unwanted_hits or 0 for run in runs]))
        for _, runs in sides
        if runs[0].unwanted_hits is not None
    ]
    if len(shares) == 2 and abs(shares[0] - shares[1]) > _OTHER_CACHE_SHARE:
        hits = " against ".join(map(format_percent, shares))
        return f"the server's cache could not be bypassed, and its hits were {hits}"
    return None
