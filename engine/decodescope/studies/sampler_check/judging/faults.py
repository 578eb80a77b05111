"""The known faults of samplers, each as what it would make of a row."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from operator import itemgetter, mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.optimize import brentq

from decodescope.sampling.samplers import ORDERS, SAMPLER_STAGES, SamplerRule, SamplingParams
from decodescope.studies.sampler_check.judging import rounding
from decodescope.studies.sampler_check.judging.judge import Judge


class DrawnRow(NamedTuple):
    """A row of logits, its settings, and how often the sampler drew each token."""

    logits: NDArray[Any]
    params: SamplingParams
    counts: NDArray[Any]
    # The settings of each row of its batch.
    batch: list[SamplingParams]
    rule: SamplerRule
    # Of the whole run, which shares out the chance of a false alarm.
    row_count: int
    # So many more tokens are kept than should be.
    extra: int = 0

    def judge(self) -> Judge:
        return Judge(self.logits, self.params, self.rule, self.row_count, self.extra)

    def with_params(self, **settings: Any) -> "DrawnRow":
        return self._replace(params=self.params._replace(**settings))


class Fault(NamedTuple):
    description: str
    # The row that a right sampler would need to draw alike. None where the fault cannot say.
    suppose: Callable[[DrawnRow], DrawnRow | None]


def fault_families(rows: list[DrawnRow]) -> Iterator[list[Fault]]:
    """A family's faults are forms of one mistake, the likeliest first."""
    if rows[0].rule.ties != "either":
        yield [Fault("the other rule for ties", partial(_with_rule, ties="either"))]
    for stage in SAMPLER_STAGES:
        yield list(_ignored(stage))
    for step, word in ((1, "many"), (-1, "few")):
        yield list(_off_by_one(step, word))
    yield list(_orders())
    yield list(_temperatures(rows))
    yield [Fault("the likeliest token is always taken", lambda row: row.with_params(temperature=0))]
    yield [Fault("softmax is applied twice", _softmax_twice)]
    yield [Fault("min-p is not scaled by the likeliest token's probability", _absolute_min_p)]
    yield list(_shared_settings())


def rounding_families() -> Iterator[list[Fault]]:
    for name, bits in rounding.SIGNIFICANT_BITS.items():
        before = [
            Fault(f"the {what} are rounded to {name}", partial(_with_logits, model))
            for what, model in rounding.logits_models(bits)
        ]
        yield before + [
            Fault(f"the {what} are rounded to {name}", partial(_with_draw, model, by_rank))
            for what, model in rounding.draw_models(bits)
            for by_rank in (True, False)
        ]


def _format_stage(stage: str) -> str:
    return stage.replace("_", "-")


def _with_rule(row: DrawnRow, **changes: Any) -> DrawnRow:
    return row._replace(rule=row.rule._replace(**changes))


def _ignored(stage: str) -> Iterator[Fault]:
    off = {stage: getattr(SamplingParams(), stage)}

    def unless_greedy(row: DrawnRow) -> DrawnRow:
        return row.with_params(**off) if row.params.temperature else row

    def where_rows_differ(row: DrawnRow) -> DrawnRow:
        differ = len({getattr(params, stage) for params in row.batch}) > 1
        return row.with_params(**off) if differ else row

    if stage == "temperature":
        yield Fault("temperature is ignored", unless_greedy)
    yield Fault(f"{_format_stage(stage)} is ignored", lambda row: row.with_params(**off))
    yield Fault(
        f"{_format_stage(stage)} is ignored where the rows' values differ", where_rows_differ
    )


def _off_by_one(step: int, word: str) -> Iterator[Fault]:
    def by_top_k(row: DrawnRow) -> DrawnRow:
        return row.with_params(top_k=row.params.top_k and max(1, row.params.top_k + step))

    def by_any(row: DrawnRow) -> DrawnRow:
        return row._replace(extra=step) if row.params.temperature else row

    def by_top_p(row: DrawnRow) -> DrawnRow | None:
        if row.params.top_p == 1:
            return row
        # Beside another cut-off, the extra token may or may not be cut again.
        return None if row.params.top_k or row.params.min_p else by_any(row)

    yield Fault(f"off by one: top-k keeps one token too {word}", by_top_k)
    yield Fault(f"off by one: one token too {word} is kept", by_any)
    yield Fault(f"off by one: one token too {word} is kept by top-p", by_top_p)


def _orders() -> Iterator[Fault]:
    names: dict[tuple[str, ...], str] = {
        order: f" (as in {name})" for name, order in ORDERS.items()
    }
    for order in dict.fromkeys([*names, *permutations(SAMPLER_STAGES)]):
        described = _format_stage(", ".join(order)) + names.get(order, "")
        yield Fault(f"another order of stages: {described}", partial(_with_rule, order=order))


def _temperatures(rows: list[DrawnRow]) -> Iterator[Fault]:
    def changed(change: Callable[[float], float], row: DrawnRow) -> DrawnRow:
        return row.with_params(
            temperature=row.params.temperature and change(row.params.temperature)
        )

    best, error = _temperature_factor(rows)
    # A cut-off may lie between the estimate and the truth, so nearby factors are tried too.
    for errors in (0, 1, -1, 2, -2, 3, -3) if abs(best - 1) > 4 * error else ():
        factor = best + errors * error
        scaled = partial(changed, partial(mul, factor))
        yield Fault(f"a wrong temperature: about {factor:.3g} times the one asked for", scaled)
    yield Fault("the temperature is applied twice", partial(changed, lambda value: value**2))
    yield Fault(
        "the logits are multiplied by the temperature", partial(changed, lambda value: 1 / value)
    )


def _shared_settings() -> Iterator[Fault]:
    def shared(pick: Callable[[Any], Any], stages: tuple[str, ...], row: DrawnRow) -> DrawnRow:
        values = {stage: [getattr(params, stage) for params in row.batch] for stage in stages}
        return row.with_params(**{stage: pick(column) for stage, column in values.items()})

    picks: dict[str, Callable[[Any], Any]] = {
        "first row's": itemgetter(0),
        "last row's": itemgetter(-1),
        "batch's largest": max,
        "batch's smallest": min,
    }
    for whose, pick in picks.items():
        yield Fault(
            f"the {whose} settings are used for all rows", partial(shared, pick, SAMPLER_STAGES)
        )
        for stage in SAMPLER_STAGES:
            yield Fault(
                f"the {whose} {_format_stage(stage)} is used for all rows",
                partial(shared, pick, (stage,)),
            )


def _softmax_twice(row: DrawnRow) -> DrawnRow | None:
    if not row.params.temperature:
        return row
    # With a cut-off, it matters between which stages the second comes.
    if row.params != SamplingParams(row.params.temperature):
        return None
    once = special.softmax(row.logits.astype(float) / row.params.temperature)
    return row._replace(logits=once, params=SamplingParams())


def _absolute_min_p(row: DrawnRow) -> DrawnRow | None:
    if not (row.params.min_p and row.params.temperature):
        return row
    if (before := row.with_params(min_p=0).judge().probabilities(len(row.logits))) is None:
        return None
    relative = row.params.min_p / before.max()
    # Samplers differ in what they do when no token is left.
    return row.with_params(min_p=relative) if relative < 1 else None


def _with_logits(model: rounding.LogitsModel, row: DrawnRow) -> DrawnRow:
    return row._replace(logits=model(row.logits.astype(float), row.params.temperature or 1))


def _with_draw(model: rounding.DrawModel, by_rank: bool, row: DrawnRow) -> DrawnRow | None:
    exact = row.judge().probabilities(len(row.logits))
    # The order in which a sort leaves tied tokens is not known.
    if exact is None or (by_rank and len(np.unique(exact[exact > 0])) < np.count_nonzero(exact)):
        return None
    order = np.argsort(-row.logits, kind="stable") if by_rank else np.arange(len(exact))
    with np.errstate(divide="ignore"):
        logits = np.log(rounding.drawn_by(model, exact, order))
    return row._replace(logits=logits, params=SamplingParams())


def _temperature_factor(rows: list[DrawnRow]) -> tuple[float, float]:
    """With its standard error, by maximum likelihood over the tokens that were drawn often."""
    drawn = []
    for logits, params, counts, *_ in rows:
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
    if slope(low) >= 0 or slope(high) <= 0:
        return 1, math.inf
    best = float(brentq(slope, low, high))
    information = (slope(best * 1.001) - slope(best)) / (0.001 * best**3)
    return best, min(information**-0.5, best / 4) if information > 0 else math.inf
