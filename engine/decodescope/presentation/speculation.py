"""A run's speculation, in words."""

from decodescope.analysis.speculation.acceptance import acceptance, by_request
from decodescope.analysis.speculation.payoff import Payoff, payoff
from decodescope.analysis.statistics import percentiles
from decodescope.formatting import format_duration, format_number, format_percent
from decodescope.session.session import Session


def describe_speculation(session: Session) -> dict[str, str]:
    if not (drafts := acceptance(session)):
        return {}
    facts = {
        "Accepted": (
            f"{drafts.accepted:,} of {drafts.drafted:,} drafts "
            f"({format_percent(drafts.acceptance_rate)}) in "
            f"{drafts.rounds:,} rounds, an acceptance length of "
            f"{format_number(drafts.acceptance_length)}"
        ),
        "Rejected": f"{drafts.rejected_by_model:,} by the model",
    }
    if session.info.spec.grammar:
        facts["Rejected"] += f" and {drafts.rejected_by_grammar:,} by the grammar"
    if drafts.copied_rounds:
        facts["Copied"] = f"{drafts.copied_rounds:,} rounds took their drafts from the text"
    if len(session.requests) > 1:
        lengths = percentiles(by_request(session)["acceptance_length"])
        facts["Over requests"] = (
            f"acceptance length p50 {format_number(lengths['p50'])}, p90 "
            f"{format_number(lengths['p90'])}, "
            f"p99 {format_number(lengths['p99'])}"
        )
    paid = payoff(session)
    return facts | (_describe_payoff(paid) if paid else {"Speed-up": "not measured"})


def _describe_payoff(paid: Payoff) -> dict[str, str]:
    facts = {
        "Speed-up": (
            f"{format_number(paid.speedup)}×: {format_duration(paid.speculative_ms)} a token "
            "against "
            f"{format_duration(paid.plain_ms)} without drafts, from one pass of each"
        )
    }
    if paid.break_even_rate is not None and (best := paid.best_draft_length) is not None:
        rate = f"at an acceptance rate of {format_percent(paid.break_even_rate)}"
        facts["Break-even"] = (
            f"{rate if paid.break_even_rate <= 1 else 'at no acceptance rate'}, "
            f"since a round takes {format_number(paid.round_cost)} plain steps"
        )
        facts["Predicted best"] = (
            f"a draft length of {best}, for {format_number(paid.predicted[best])}×"
            if best
            else "no drafts"
        )
    return facts
