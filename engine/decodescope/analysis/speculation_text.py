"""A run's speculation, in words."""

from decodescope.analysis.payoff import Payoff, payoff
from decodescope.analysis.speculation import acceptance, by_request
from decodescope.analysis.stages import percentiles
from decodescope.session.memory import Session
from decodescope.text import duration, figure, percent


def describe_speculation(session: Session) -> dict[str, str]:
    if not (found := acceptance(session)):
        return {}
    facts = {
        "Accepted": (
            f"{found.accepted:,} of {found.drafted:,} drafts ({percent(found.acceptance_rate)}) in "
            f"{found.rounds:,} rounds, an acceptance length of {figure(found.acceptance_length)}"
        ),
        "Rejected": f"{found.rejected_by_model:,} by the model",
    }
    if session.info.spec.grammar:
        facts["Rejected"] += f" and {found.rejected_by_grammar:,} by the grammar"
    if found.copied_rounds:
        facts["Copied"] = f"{found.copied_rounds:,} rounds took their drafts from the text"
    if len(session.requests) > 1:
        lengths = percentiles(by_request(session)["acceptance_length"])
        facts["Over requests"] = (
            f"acceptance length p50 {figure(lengths['p50'])}, p90 {figure(lengths['p90'])}, "
            f"p99 {figure(lengths['p99'])}"
        )
    paid = payoff(session)
    return facts | (_describe_payoff(paid) if paid else {"Speed-up": "not measured"})


def _describe_payoff(paid: Payoff) -> dict[str, str]:
    facts = {
        "Speed-up": (
            f"{figure(paid.speedup)}×: {duration(paid.speculative_ms)} a token against "
            f"{duration(paid.plain_ms)} without drafts, from one pass of each"
        )
    }
    if paid.break_even_rate is not None and (best := paid.best_draft_length) is not None:
        rate = f"at an acceptance rate of {percent(paid.break_even_rate)}"
        facts["Break-even"] = (
            f"{rate if paid.break_even_rate <= 1 else 'at no acceptance rate'}, "
            f"since a round takes {figure(paid.round_cost)} plain steps"
        )
        facts["Predicted best"] = (
            f"a draft length of {best}, for {figure(paid.predicted[best])}×"
            if best
            else "no drafts"
        )
    return facts
