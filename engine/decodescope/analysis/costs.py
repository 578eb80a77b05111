"""What a run cost beside its stages: the grammar twice over, stalls and memory."""

from decodescope.analysis.grammar_text import describe_grammar_effects
from decodescope.analysis.machine import MARK_LABELS, mark_counts, peak_memory
from decodescope.analysis.requests import suppressed
from decodescope.analysis.stages import Spread, decode_steps, spread, stage_times
from decodescope.session.memory import Session, once
from decodescope.text import duration, figure, percent, size


def grammar_cost(session: Session) -> dict[str, Spread]:
    """The time that it took in a decode step, and the part that the forward pass did not hide."""
    steps = decode_steps(session)
    unhidden = stage_times(steps, "grammar")
    return {"took": spread(unhidden + steps["grammar_hidden_ms"]), "unhidden": spread(unhidden)}


@once
def describe_grammar_costs(session: Session) -> dict[str, str]:
    if not session.info.spec.grammar:
        return {}
    took, unhidden = (duration(each.mean_ms) for each in grammar_cost(session).values())
    cost = f"{duration(session.info.compile_ms)} to compile, and {took} a step"
    if took != unhidden:
        cost += f", of which the forward pass hid all but {unhidden}"
    return {"Grammar cost": cost} | describe_grammar_effects(session)


def describe_costs(session: Session) -> dict[str, str]:
    facts = dict(describe_grammar_costs(session))
    if taken := suppressed(session):
        facts["Minimum length"] = (
            f"EOS suppressed at {taken.tokens:,} tokens, and the model's first choice at "
            f"{taken.likeliest:,}; {figure(taken.probability_sum)} of probability taken in all, "
            f"and at most {percent(taken.probability_max)} at one token"
        )
    counts = mark_counts(session.steps)
    marked = ", ".join(f"{n:,} {MARK_LABELS[cause]}" for cause, n in counts.items() if n)
    facts["Marked steps"] = f"{marked or 'none'} of {len(session.steps):,}"
    used, cache, reserved = peak_memory(session)
    if used is not None and cache is not None and reserved is not None:
        where = "on the host" if session.info.model.device == "cpu" else "on the GPU"
        facts["Peak memory"] = f"{size(used)} {where}; KV cache {size(cache)} of {size(reserved)}"
    return facts
