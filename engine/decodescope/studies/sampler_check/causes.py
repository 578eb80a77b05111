"""Names a failure's likely cause: a known fault under which the same counts would pass."""

from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from decodescope.sampling.samplers import ORDERS, SAMPLER_STAGES, SamplerRule, SamplingParams
from decodescope.studies.sampler_check.judge import Judge


class Counted(NamedTuple):
    logits: NDArray[np.float32]
    params: SamplingParams
    counts: NDArray[Any]


class Fault(NamedTuple):
    description: str
    rule: SamplerRule
    change: Callable[[SamplingParams], SamplingParams] = lambda params: params
    extra: int = 0


def likely_cause(rows: list[Counted], rule: SamplerRule, row_count: int) -> str | None:
    """`rows` are a few of the run's, the failed ones first."""

    def passes(row: Counted, fault: Fault) -> bool:
        judge = Judge(row.logits, fault.change(row.params), fault.rule, row_count, fault.extra)
        return judge.row("", row.counts).failures == []

    for fault in _faults(rows, rule):
        if all(passes(row, fault) for row in rows):
            return fault.description
    strays = draws = 0
    for row in rows:
        judge, inside = Judge(row.logits, row.params, rule, row_count), np.zeros_like(row.counts)
        inside[judge.valid] = row.counts[judge.valid]
        strays, draws = strays + int((row.counts - inside).sum()), draws + int(row.counts.sum())
        if strays > draws / 50 or not inside.any() or judge.row("", inside).failures:
            return None
    return (
        f"a leak: about 1 draw in {draws / strays:,.0f} falls outside the valid tokens"
        if strays
        else None
    )


def _faults(rows: list[Counted], rule: SamplerRule) -> Iterator[Fault]:
    if rule.ties != "either":
        yield Fault("the other rule for ties", rule._replace(ties="either"))
    for stage, off in SamplingParams()._asdict().items():
        ignore = _setting(stage, lambda _, off=off: off)  # type: ignore[misc]
        yield Fault(f"{stage.replace('_', '-')} is ignored", rule, ignore)
    for step, word in ((1, "many"), (-1, "few")):
        by_one = _setting("top_k", lambda k, step=step: k and max(1, k + step))  # type: ignore[misc]
        yield Fault(f"off by one: top-k keeps one token too {word}", rule, by_one)
        yield Fault(f"off by one: one token too {word} is kept", rule, extra=step)
    names: dict[tuple[str, ...], str] = {
        order: f" (as in {name})" for name, order in ORDERS.items()
    }
    for order in dict.fromkeys([*names, *permutations(SAMPLER_STAGES)]):
        spelled = ", ".join(order).replace("_", "-") + names.get(order, "")
        yield Fault(f"another order of stages: {spelled}", rule._replace(order=order))
    factor = _temperature_factor(rows)
    scaled = _setting("temperature", lambda temperature: temperature * factor)
    yield Fault(f"a wrong temperature: about {factor:.3g} times the one asked for", rule, scaled)
    yield Fault("one row's settings are used for every row", rule, lambda _: rows[0].params)


def _setting(name: str, change: Callable[[Any], Any]) -> Callable[[SamplingParams], SamplingParams]:
    return lambda params: params._replace(**{name: change(getattr(params, name))})


def _temperature_factor(rows: list[Counted]) -> float:
    """By maximum likelihood, over the tokens drawn often enough to be surely kept."""
    drawn = []
    for logits, params, counts in rows:
        if params.temperature and (often := (counts >= 20) & np.isfinite(logits)).any():
            scores = logits[often].astype(float) / params.temperature
            drawn.append((scores - scores.max(), counts[often]))

    def slope(factor: float) -> float:
        total = 0.0
        for scores, counts in drawn:
            weights = np.exp(scores / factor)
            total += counts @ scores - counts.sum() * (weights @ scores) / weights.sum()
        return total

    low, high = 0.02, 50.0
    # The slope rises with the factor, and may have its root outside that range.
    if slope(low) >= 0:
        return low
    return high if slope(high) <= 0 else float(brentq(slope, low, high))
