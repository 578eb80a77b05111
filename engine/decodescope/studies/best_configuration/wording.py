"""A search for the best configuration in words."""

import math

from decodescope.formatting import ABSENT, counted, format_duration
from decodescope.presentation.decision import (
    Decision,
    Figure,
    command_title,
    failure_texts,
    in_words,
)
from decodescope.studies.best_configuration.result import BestConfiguration, Candidate
from decodescope.studies.load_sweep.decision import (
    format_rate,
    latency_figures,
    most_it_could_carry,
    rate_figure,
)
from decodescope.studies.load_sweep.result import PLATEAU
from decodescope.studies.load_sweep.wording import name_limits

_FEW_REQUESTS = 30


def decide_best(result: BestConfiguration) -> Decision:
    ranked = sorted(
        result.candidates,
        key=lambda one: (one.name == result.winner, one.rate or 0, one.quick_rps or 0),
        reverse=True,
    )
    swept = "Within the limits" if result.limits.given else "Capacity"
    figures = [rate_figure(swept, [one.rate for one in ranked])]
    if any(one.quick_rps is not None for one in ranked):
        figures.append(rate_figure("Quick look", [one.quick_rps for one in ranked]))
    swept_at = [at for at, one in enumerate(ranked) if one.sweep]
    sweeps = [one.sweep for one in ranked if one.sweep]
    for figure in latency_figures(sweeps) if sweeps else ():
        cells = dict(zip(swept_at, figure.cells, strict=True))
        bars = dict(zip(swept_at, figure.bars, strict=True))
        every = range(len(ranked))
        figures.append(
            Figure(
                figure.label, [cells.get(at, ABSENT) for at in every], list(map(bars.get, every))
            )
        )
    figures.append(Figure("Outcome", [_outcome(result, one) for one in ranked], []))
    texts = (
        {command_title(result.winner, ranked[0].command): ranked[0].command}
        if result.winner
        else {}
    )
    for candidate in ranked:
        texts |= failure_texts(candidate.name, candidate.failure) if candidate.failure else {}
    names, remarks = [one.name for one in ranked], _remarks(result, ranked)
    return Decision(_conclude(result, ranked[0]), names, figures, remarks, texts, is_tall=True)


def _conclude(result: BestConfiguration, first: Candidate) -> str:
    within = f" within {name_limits(result.limits)}" if result.limits.given else ""
    if not result.is_finished:
        return "The search has not finished."
    if all(one.failure for one in result.candidates):
        return "Every configuration failed."
    if not result.winner:
        return f"No configuration was shown to carry any load{within}."
    if not any(one.is_tried and not one.failure for one in result.candidates if one is not first):
        return f"Only {first.name} could be measured. It carried {format_rate(first.rate)}{within}."
    if tied := [one.name for one in result.candidates if _is_tied(one, first)]:
        both = in_words([first.name, *tied])
        rate = format_rate(first.rate)
        return f"{both} carry about the same, {rate}{within}, so choose by their latencies."
    if result.confirmed_rps:
        rate, again = map(format_rate, (first.rate, result.confirmed_rps))
        return f"Use {first.name}: it carries {rate}{within}, and {again} on a fresh start."
    why = "that did not hold" if result.confirmation else "there was no time to confirm that"
    carried = f"{first.name} carried the most, {format_rate(first.rate)}{within}"
    return f"{carried}, but {why} on a fresh start."


def _is_tied(other: Candidate, first: Candidate) -> bool:
    is_close = other is not first and PLATEAU * (other.rate or 0) >= (first.rate or 0)
    # A sweep finds a rate only roughly, and the quick look may have told the two apart.
    return is_close and PLATEAU * (other.quick_rps or 0) >= (first.quick_rps or 0)


def _outcome(result: BestConfiguration, candidate: Candidate) -> str:
    if candidate.failure:
        return "failed"
    if candidate.name == result.winner:
        return "the most"
    if candidate.sweep:
        return "finalist"
    if not result.is_finished:
        return "looked at" if candidate.is_tried else "waiting"
    return "dropped early" if candidate.is_tried else "not tried"


def _remarks(result: BestConfiguration, ranked: list[Candidate]) -> list[str]:
    remarks, (first, *others) = [], ranked
    close = [one.name for one in others if not one.failure and _may_carry(one) > (first.rate or 0)]
    if result.winner and close:
        remarks.append(f"The search cannot rule out that {in_words(close)} would carry as much.")
    if result.confirmed_rps and result.confirmation[-1].requests < _FEW_REQUESTS:
        count = counted(result.confirmation[-1].requests, "request")
        remarks.append(f"The fresh start had only {count}. Raise the time limit to be surer.")
    if result.is_finished and (
        untried := sum(_outcome(result, one) == "not tried" for one in ranked)
    ):
        remarks.append(f"{counted(untried, 'configuration')} had no time. Raise the time limit.")
    if result.is_finished and not result.winner and any(_may_carry(one) for one in ranked):
        remarks.append("The sweeps were too short to tell. Raise the time limit.")
    return [*remarks, *result.notes]


def _may_carry(candidate: Candidate) -> float:
    """Of a finalist. The others were beaten in the quick look."""
    if candidate.failure or not candidate.sweep:
        return 0
    return min(candidate.quick_most_rps or math.inf, most_it_could_carry(candidate.sweep))


def describe_search(result: BestConfiguration) -> dict[str, str]:
    """For the end of a report."""
    steps = []
    if any(one.quick_rps is not None for one in result.candidates):
        steps.append(
            "Each configuration first got a quick look at fixed concurrencies. Those have no "
            "bursts, so they give a higher rate than real arrivals would."
        )
    steps.append(
        "Each finalist got a load sweep, and the winner ran once more on a fresh start. "
        f"It all took {format_duration(1000 * result.seconds)}."
    )
    setup = next((one.sweep.setup for one in result.candidates if one.sweep), {})
    facts = {"Method": " ".join(steps)}
    points = (point for one in result.candidates if one.sweep for point in one.sweep.points)
    if sized := next((one for one in points if one.mean_prompt_tokens), None):
        sizes = sized.mean_prompt_tokens, sized.mean_output_tokens or 0
        facts["A request"] = f"about {sizes[0]:,.0f} tokens in, and {sizes[1]:,.0f} out"
    facts |= {name: setup[name] for name in ("Model", "Server", "Versions") if name in setup}
    if "Server" in facts:
        # Its slots are those of one configuration only.
        facts["Server"] = facts["Server"].partition(", with ")[0]
    return facts
