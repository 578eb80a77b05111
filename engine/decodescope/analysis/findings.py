"""What is wrong with a run, in sentences."""

from typing import NamedTuple

import numpy as np

from decodescope.analysis.latency import finish_reasons
from decodescope.analysis.requests import RequestReport, flags, request_reports, suppressed
from decodescope.analysis.speculation import acceptance
from decodescope.analysis.stages import decode_steps
from decodescope.info import UNRUNNABLE
from decodescope.records import Origin
from decodescope.samplers import is_file
from decodescope.session.memory import Session
from decodescope.text import figure, percent

# Past both, stalls have changed TPOT by more than a user would ignore.
_NOISY_SHARE = 0.1
_NOISY_MS = 500


class Finding(NamedTuple):
    kind: str
    requests: list[int]
    message: str


def findings(session: Session) -> list[Finding]:
    checks = session.info.checks
    found = [Finding(check.kind, list(check.requests), check.message) for check in checks]
    raised = flags(session)
    # A prompt that could not be run has been told of, and so has an empty output's TPOT.
    raised["error"][
        [it for check in checks if check.kind in UNRUNNABLE for it in check.requests]
    ] = False
    raised["no_tpot"] &= ~raised["empty"] & (finish_reasons(session) != "error")
    for flag, values in raised.items():
        if indices := np.flatnonzero(values).tolist():
            message = _explain(flag, request_reports(session, indices[:1])[0], session)
            found.append(Finding(flag, indices, _of_requests(indices, session) + message))
    if (taken := suppressed(session)) and taken.tokens:
        message = (
            f"The minimum length suppressed EOS at {taken.tokens:,} tokens, of which "
            f"{taken.likeliest:,} had it as the model's first choice. That took "
            f"{figure(taken.probability_sum)} of probability in all, and at most "
            f"{percent(taken.probability_max)} at one token. It changes the outputs."
        )
        found.append(Finding("suppressed_eos", taken.requests, message))
    if (drafts := acceptance(session)) and drafts.distribution_changed:
        relaxed = session.tokens["request"][session.tokens["origin"] == Origin.RELAXED]
        message = (
            "Relaxed acceptance changed the output's distribution: "
            f"{drafts.accepted_by_relaxing:,} tokens were accepted only because of it."
        )
        found.append(Finding("relaxed", np.unique(relaxed).tolist(), message))
    return found


def _of_requests(indices: list[int], session: Session) -> str:
    more = f" and {len(indices) - 1:,} more" if len(indices) > 1 else ""
    return f"Request {indices[0]}{more} of {len(session.requests):,}: " * (
        len(session.requests) > 1
    )


def _explain(flag: str, request: RequestReport, session: Session) -> str:
    if flag == "error":
        return str(request.problem)
    if flag == "invalid":
        return f"The output does not satisfy the grammar: {request.problem}."
    if flag == "empty":
        return "The output is empty. Check the prompt, its chat template and the stop strings."
    if flag == "no_tpot":
        return "The output is one token long, so it has no TPOT."
    before = ", before it had ended the grammar" if session.info.spec.grammar else ""
    if request.finish_reason == "context":
        return f"The output was cut off by the model's full context{before}. Shorten the prompt."
    return (
        f"The output was cut off at its limit of {len(request.token_ids):,} tokens{before}. "
        "Raise the limit to see it end."
    )


def remarks(session: Session) -> list[str]:
    """All that a reader should be told beside the figures, the gravest first."""
    ending = session.outcome.message
    if session.outcome.status == "interrupted":
        ending = "The program that recorded this run ended first. This is what it had saved."
    found = [finding.message for finding in findings(session)]
    return list(
        dict.fromkeys(
            filter(
                None, [ending, *found, _noise(session), *session.info.notes, _own_sampler(session)]
            )
        )
    )


def _noise(session: Session) -> str | None:
    steps = decode_steps(session)
    stalled, total = steps["stalled_ms"].sum(), steps["total_ms"].sum()
    if stalled <= max(_NOISY_MS, _NOISY_SHARE * total):
        return None
    return (
        f"The engine was stalled for {percent(stalled / total)} of the decode time. Stage times "
        "leave that out; TPOT and tokens/s include it. Close other programs and run again."
    )


def _own_sampler(session: Session) -> str | None:
    if not is_file(session.info.spec.sampling.sampler):
        return None
    return "The sampler was a Python file. To run it again, name it yourself: a session never does."
