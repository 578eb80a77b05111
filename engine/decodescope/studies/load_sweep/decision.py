"""Which of two load sweeps carries more, with their figures next to each other."""

from collections.abc import Iterator, Sequence

from decodescope.formatting import ABSENT, format_duration, format_number
from decodescope.presentation.decision import Decision, Figure
from decodescope.spec.groups.slo import SLO
from decodescope.studies.load_sweep.result import PLATEAU, LoadPoint, LoadResult
from decodescope.studies.load_sweep.wording import name_limits


def carried_rate(sweep: LoadResult) -> float | None:
    """The requests a second that it was shown to carry: within its limits, if it has any."""
    if sweep.limits.given:
        return sweep.max_rate_within_limits
    return sweep.capacity_rps or max(one.requests_per_second or 0 for one in sweep.points) or None


def most_it_could_carry(sweep: LoadResult) -> float:
    """The true figure lies between `carried_rate` and this."""
    is_full = sweep.capacity_reached and sweep.capacity_rps
    capacity = PLATEAU * (sweep.capacity_rps or 0) if is_full else float("inf")
    # A load of which too few requests were seen shows nothing either way.
    alone = sweep.points[0]
    is_hopeless = sweep.limits.given and alone.concurrency == 1 and alone.within_limits is False
    return 0 if is_hopeless else min(capacity, sweep.min_rate_over_limits or capacity)


def format_rate(rate: float | None) -> str:
    return f"{format_number(rate)} requests/s" if rate else ABSENT


def rate_figure(label: str, rates: Sequence[float | None]) -> Figure:
    bars = [(rate, format_rate(rate)) if rate else None for rate in rates]
    return Figure(label, list(map(format_rate, rates)), bars)


def decide_between(first: LoadResult, second: LoadResult) -> Decision:
    sweeps = (first, second)
    names = [sweep.name.partition(": ")[0] for sweep in sweeps]
    if first.limits.given != second.limits.given:
        sweeps = (_without_limits(first), _without_limits(second))
    within = f" within {name_limits(first.limits)}" if sweeps[0].limits.given else ""
    rates = list(map(carried_rate, sweeps))
    more, less = (0, 1) if (rates[0] or 0) >= (rates[1] or 0) else (1, 0)
    both = (
        f"{format_rate(rates[more])} against {format_rate(rates[less]) if rates[less] else 'none'}"
    )
    if failed := [name for name, sweep in zip(names, sweeps, strict=True) if sweep.failure]:
        sentence = f"There is no verdict, since the sweep of {failed[0]} failed."
    elif not rates[more]:
        sentence = f"Neither {names[0]} nor {names[1]} was shown to carry any load{within}."
    elif (rates[more] or 0) >= most_it_could_carry(sweeps[less]):
        sentence = f"{names[more]} carries more than {names[less]}{within}: {both}."
    else:
        sentence = (
            f"The sweeps cannot tell {names[more]} from {names[less]}{within}: {both}, which may "
            "carry as much."
        )
    remarks = []
    sizes = [max(one.points, key=lambda point: point.requests).mean_output_tokens for one in sweeps]
    if sizes[0] and sizes[1] and not 1 / PLATEAU < sizes[0] / sizes[1] < PLATEAU:
        remarks.append(
            f"Their outputs differ in length: {sizes[0]:,.0f} and {sizes[1]:,.0f} tokens."
        )
    if first.limits.given != second.limits.given:
        remarks.append("They had different limits, so only their throughput is compared.")
    return Decision(sentence, names, list(_figures(sweeps)), remarks, {})


def _without_limits(sweep: LoadResult) -> LoadResult:
    return sweep.model_copy(update={"limits": SLO(), "min_rate_over_limits": None})


def _figures(sweeps: Sequence[LoadResult]) -> Iterator[Figure]:
    if any(errors := [sum(point.errors for point in sweep.points) for sweep in sweeps]):
        yield Figure("Failed requests", [f"{count:,}" for count in errors], [])
    if sweeps[0].limits.given:
        yield rate_figure("Within the limits", list(map(carried_rate, sweeps)))
    yield rate_figure("Highest throughput", [carried_rate(_without_limits(one)) for one in sweeps])
    yield from latency_figures(sweeps)


def latency_figures(sweeps: Sequence[LoadResult]) -> Iterator[Figure]:
    """At the highest load that they all ran."""
    loads = [{_load(point): point for point in sweep.points} for sweep in sweeps]
    if shared := sorted(set(loads[0]).intersection(*loads)):
        concurrency, rate = shared[-1]
        where = f"with {concurrency:,} in flight" if concurrency else f"at {format_rate(rate)}"
        for label, name in (("TTFT", "ttft_p50_ms"), ("TPOT", "tpot_p50_ms")):
            times = [getattr(own[shared[-1]], name) for own in loads]
            bars = [(time, format_duration(time)) if time else None for time in times]
            yield Figure(f"Median {label} {where}", list(map(format_duration, times)), bars)


def _load(point: LoadPoint) -> tuple[int, float]:
    return point.concurrency or 0, point.offered_rate or 0
