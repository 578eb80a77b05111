"""What is wrong with a run's output, in sentences."""

from typing import NamedTuple

from decodescope.analysis.requests import RequestReport, request_reports
from decodescope.session.memory import Session


class Finding(NamedTuple):
    kind: str
    request: int
    message: str


def findings(session: Session) -> list[Finding]:
    return [
        Finding(flag, index, _explain(flag, request, session))
        for index, request in enumerate(request_reports(session))
        for flag in request.flags
    ]


def _explain(flag: str, request: RequestReport, session: Session) -> str:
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
    return [*([ending] if ending else []), *found, *session.info.notes]
