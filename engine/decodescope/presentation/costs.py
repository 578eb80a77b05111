"""What a run cost beside its stages: the grammar twice over, stalls and memory."""

from decodescope.analysis.requests.latency import total_compile_ms
from decodescope.analysis.requests.outputs import suppressed
from decodescope.analysis.timing.machine import mark_counts, peak_memory
from decodescope.analysis.timing.stages import grammar_cost, stage_names
from decodescope.analysis.tokens.stack_costs import stack_costs
from decodescope.formatting import (
    counted,
    format_bytes,
    format_duration,
    format_number,
    format_percent,
)
from decodescope.presentation.grammar import describe_grammar_effects
from decodescope.presentation.server import describe_known_masks, describe_server
from decodescope.session.session import Session, cached
from decodescope.spec.groups.model import LLAMA_CPP
from decodescope.stacks.facts import STACKS

_FEWEST_TOKENS = 4
MARK_LABELS = {
    "descheduled": "Waiting for a CPU core",
    "gc": "Garbage collection",
    "compile": "torch.compile",
}
_STALL_SENTENCES = {
    "descheduled": "The decode loop waited for a free CPU core",
    "gc": "Python's garbage collector ran",
    "compile": "torch.compile ran",
}


@cached
def describe_grammar_costs(session: Session) -> dict[str, str]:
    if not session.info.spec.grammar:
        return {}
    if not session.info.observed.stage_times:
        return describe_known_masks(session)
    took, unhidden = (format_duration(figure.mean_ms) for figure in grammar_cost(session).values())
    cost = f"{format_duration(total_compile_ms(session))} to compile, then {took} per step"
    if took != unhidden:
        cost += f", of which {unhidden} did not overlap with the forward pass"
    return {"Grammar cost": cost} | _describe_stacks(session) | describe_grammar_effects(session)


def _describe_stacks(session: Session) -> dict[str, str]:
    facts = {}
    for cost in stack_costs(session):
        how = f"{cost.engine}, {STACKS[cost.stack].strategy}"
        # The first few masks say nothing of the later ones.
        if cost.mask_ms is None or cost.tokens < min(_FEWEST_TOKENS, len(session.tokens)):
            facts[f"Cost in {STACKS[cost.stack].title}"] = (
                f"not measured: {cost.engine} ran out of time, or does not support this grammar"
            )
            continue
        text = f"{format_duration(cost.mask_ms)} per token ({how})"
        if cost.of_forward is not None:
            text += f", which is {format_percent(cost.of_forward)} of this run's forward pass"
        if cost.tokens < len(session.tokens):
            text += f", over the first {counted(cost.tokens, 'token')}"
        facts[f"Cost in {STACKS[cost.stack].title}"] = text
    return facts


def describe_costs(session: Session) -> dict[str, str]:
    return describe_grammar_costs(session) | describe_conditions(session)


def describe_conditions(session: Session) -> dict[str, str]:
    """The state of the server or the machine, and what a minimum length did."""
    facts = describe_server(session)
    if taken := suppressed(session):
        facts["Minimum length"] = (
            f"EOS was suppressed at {taken.tokens:,} tokens, and was the model's top token at "
            f"{taken.likeliest:,} of them. Its probabilities there add up to "
            f"{format_number(taken.probability_sum)}, and the highest was "
            f"{format_percent(taken.probability_max)}"
        )
    if "stalled" in stage_names(session):
        facts["Stalls"] = _describe_stalls(session)
    used, cache, reserved = peak_memory(session)
    if used is not None and cache is not None and reserved is not None:
        where = (
            "of RAM"
            if session.info.model.device == "cpu" or session.info.runtime == LLAMA_CPP
            else "on the GPU"
        )
        facts["Peak memory"] = (
            f"{format_bytes(used)} {where}. The KV cache used {format_bytes(cache)} of the "
            f"{format_bytes(reserved)} allocated"
        )
    return facts


def _describe_stalls(session: Session) -> str:
    steps = counted(len(session.steps), "step")
    stalls = [
        f"{_STALL_SENTENCES[cause]} in {count:,} of {steps}."
        for cause, count in mark_counts(session).items()
        if count
    ]
    return " ".join(stalls) or f"None in {steps}."


def name_of_step(session: Session, step: int) -> str:
    """What its time is of."""
    is_prefill = session.steps["prefill"][step]
    if session.info.observed.engine_steps:
        return "Prefill step" if is_prefill else "Decode step"
    return "Since the request was sent" if is_prefill else "Since the last chunk"
