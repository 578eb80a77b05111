"""What is wrong with a run, in sentences."""

from collections import defaultdict
from typing import NamedTuple

from decodescope.analysis.requests import RequestReport, request_reports
from decodescope.analysis.stages import decode_steps
from decodescope.samplers import is_file
from decodescope.session.memory import Session
from decodescope.text import percent

# Past both, stalls have changed TPOT by more than a user would ignore.
_NOISY_SHARE = 0.1
_NOISY_MS = 500


class Finding(NamedTuple):
    kind: str
    requests: list[int]
    message: str


def findings(session: Session) -> list[Finding]:
    requests = request_reports(session)
    flagged = defaultdict(list)
    for index, request in enumerate(requests):
        for flag in request.flags:
            flagged[flag].append(index)
    found = []
    for flag, indices in flagged.items():
        message = _explain(flag, requests[indices[0]], session)
        if len(requests) > 1:
            more = f" and {len(indices) - 1:,} more" if len(indices) > 1 else ""
            message = f"Request {indices[0]}{more} of {len(requests):,}: {message}"
        found.append(Finding(flag, indices, message))
    return found


def _explain(flag: str, request: RequestReport, session: Session) -> str:
    if flag == "error":
        return str(request.problem)
    if flag == "invalid":
        return f"The output does not satisfy the grammar: {request.problem}."
    if flag == "empty":
        return "The output is empty. Check the prompt, its chat template and the stop strings."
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
