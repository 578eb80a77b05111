"""A run's speculation, in words."""

from decodescope.analysis.speculation.acceptance import Acceptance, acceptance, by_request
from decodescope.analysis.speculation.payoff import Payoff, payoff
from decodescope.analysis.statistics import percentiles
from decodescope.formatting import format_duration, format_number, format_percent, format_speed
from decodescope.session.session import Session

_SOURCES = {
    "requests": "the server's totals for each request",
    "metrics": "the server's /metrics during the run, which count its other clients too",
}


def describe_speculation(session: Session) -> dict[str, str]:
    if not (drafts := acceptance(session)):
        return {}
    facts = {"Accepted": _describe_accepted(drafts)}
    if drafts.source != "rounds":
        facts["Source"] = _SOURCES[drafts.source]
    if drafts.rejected_by_model is not None:
        facts["Rejected"] = f"{drafts.rejected_by_model:,} by the target model"
        if session.info.spec.grammar:
            facts["Rejected"] += f" and {drafts.rejected_by_grammar:,} by the grammar"
    if drafts.copied_rounds:
        facts["Copied"] = (
            f"{drafts.copied_rounds:,} rounds copied their draft tokens from earlier text"
        )
    if len(session.requests) > 1 and drafts.source != "metrics":
        lengths = percentiles(by_request(session)["acceptance_length"])
        facts["Per request"] = (
            f"acceptance length p50 {format_number(lengths['p50'])}, p90 "
            f"{format_number(lengths['p90'])}, "
            f"p99 {format_number(lengths['p99'])}"
        )
    is_served = session.info.server is not None
    if paid := payoff(session):
        return facts | _describe_payoff(paid)
    how = ". Repeat the run on a server with speculation off, and compare the two sessions"
    return facts | {"Speed-up": f"not measured{how}" if is_served else "not measured"}


def _describe_accepted(drafts: Acceptance) -> str:
    parts = []
    if drafts.accepted is not None:
        rounds = "" if drafts.rounds is None else f" in {drafts.rounds:,} rounds"
        share = format_percent(drafts.acceptance_rate)
        parts.append(f"{drafts.accepted:,} of {drafts.drafted:,} draft tokens ({share}){rounds}")
    if drafts.acceptance_length or not parts:
        parts.append(f"acceptance length {format_number(drafts.acceptance_length)}")
    return ", ".join(parts)


def _describe_payoff(paid: Payoff) -> dict[str, str]:
    facts = {
        "Speed": (
            f"{format_speed(1 / paid.speedup)}: {format_duration(paid.speculative_ms)} per token, "
            f"compared with {format_duration(paid.plain_ms)} without speculation (one pass of each)"
        )
    }
    if paid.break_even_rate is not None and (best := paid.best_draft_length) is not None:
        rate = f"speculation pays from an acceptance rate of {format_percent(paid.break_even_rate)}"
        facts["Break-even"] = (
            f"{rate if paid.break_even_rate <= 1 else 'no acceptance rate would pay'}, since a "
            f"round takes as long as {format_number(paid.round_cost)} ordinary decode steps"
        )
        facts["Predicted best"] = (
            f"a draft length of {best}, which would be {format_speed(1 / paid.predicted[best])}"
            if best
            else "no speculation"
        )
    return facts
