"""The answer of a comparison in one sentence, and its sides next to each other."""

from collections.abc import Iterator

from decodescope.analysis.breakdown.causes import CAUSES
from decodescope.formatting import (
    ABSENT,
    counted,
    format_duration,
    format_number,
    format_percent,
    format_speed,
)
from decodescope.presentation.decision import (
    Decision,
    Figure,
    command_title,
    failure_texts,
    in_words,
)
from decodescope.studies.answers.wording import describe_answers
from decodescope.studies.experiment.result import (
    MANY_FAILURES,
    STILL_FOUND,
    ExperimentResult,
    MetricRatio,
    Side,
    StageRatio,
    Variant,
)
from decodescope.studies.experiment.wording import (
    METRIC_LABELS,
    describe_errors,
    format_sides,
    in_a_sentence,
)
from decodescope.studies.load_sweep.result import PLATEAU
from decodescope.studies.load_sweep.wording import name_limits

_MOST_COLUMNS, _MOST_REASONS = 4, 3
# Of some side's time. A smaller cause has no row.
_NOTABLE = 0.05
_MARKS = {"no difference": " (same)", "inconclusive": " (unclear)"}


def decide(result: ExperimentResult) -> Decision:
    ran = [variant for variant in result.variants if not variant.failure]
    sentence, chosen = _conclude(result, ran)
    texts = {command_title(one.name, one.command): one.command for one in chosen if one.command}
    for variant in result.variants:
        texts |= failure_texts(variant.name, variant.failure) if variant.failure else {}
    return Decision(
        sentence,
        [side.name for side in (result.base, *ran)],
        [*_failures(ran), *_metrics(ran), *_traffic(result, [result.base, *ran])],
        list(_remarks(result, ran, chosen)),
        texts,
        is_tall=len(ran) >= _MOST_COLUMNS,
    )


def _felt(variant: Variant) -> dict[str, StageRatio]:
    """A result from before the metrics were compared has only its whole step."""
    whole = {"total": variant.stages["total"]} if "total" in variant.stages else {}
    return {**variant.metrics} or whole


def _with_verdict(variant: Variant, verdict: str) -> list[str]:
    """The largest change first."""
    ratios = {name: one for name, one in _felt(variant).items() if one.verdict == verdict}
    return sorted(ratios, key=lambda name: ratios[name].slowdown or 1, reverse=verdict == "slower")


def _conclude(result: ExperimentResult, ran: list[Variant]) -> tuple[str, list[Side]]:
    """The sentence, and the sides that it recommends."""
    base = result.base
    if not ran:
        names = in_words([variant.name for variant in result.variants])
        return f"Only {base.name} could be used, since the server of {names} failed.", [base]
    # A stray failure decides nothing.
    added = {one.name: one.errors.added_share if one.errors else 0 for one in ran}
    if not (sound := [one for one in ran if added[one.name] <= MANY_FAILURES]):
        errors = describe_errors(result, ran[0])
        return f"More requests failed than with {base.name}: {errors}", [base]
    if added[(best := min(sound, key=lambda one: added[one.name])).name] < -MANY_FAILURES:
        return f"Fewer requests failed with {best.name}: {describe_errors(result, best)}", [best]
    if result.is_about_answers:
        return " ".join(_describe_the_answers(base, one) for one in ran[:_MOST_REASONS]), []
    if result.aim:
        return _judge_the_cure(result, ran[0])
    return _choose(base, _with_most_goodput(sound) if result.limits.given else sound)


def _with_most_goodput(variants: list[Variant]) -> list[Variant]:
    rates = [(one.traffic and one.traffic.goodput) or 0 for one in variants]
    return [one for one, rate in zip(variants, rates, strict=True) if PLATEAU * rate >= max(rates)]


def _describe_the_answers(base: Side, variant: Variant) -> str:
    answers, both = variant.answers, f"From {base.name} to {variant.name}"
    if answers and (facts := describe_answers(answers)):
        return f"{both}: {next(iter(facts.values()))}."
    return f"{both}: the answer is {'another' if answers and answers.differing else 'the same'}."


def _judge_the_cure(result: ExperimentResult, cure: Variant) -> tuple[str, list[Side]]:
    # A reply that is not streamed has only its whole time.
    aim = result.aim if result.aim in cure.metrics else "request"
    if not (ratio := cure.metrics.get(aim or "")) or not ratio.verdict:
        return _choose(result.base, [cure])
    change = f"{in_a_sentence(aim or '')} went from {' to '.join(format_sides(ratio))}"
    if ratio.verdict == "inconclusive":
        more = f" About {ratio.repeats_needed:,} would settle it." if ratio.repeats_needed else ""
        return f"With {cure.name}, {change}, but there were too few repeats to be sure.{more}", []
    if ratio.verdict != "faster":
        return f"The cure does not help: with {cure.name}, {change}.", [result.base]
    if price := _changes(cure, _with_verdict(cure, "slower")):
        return f"The cure is a trade: with {cure.name}, {change}, but {price}.", [cure]
    return f"The cure works: with {cure.name}, {change}.", [cure]


def _choose(base: Side, variants: list[Variant]) -> tuple[str, list[Side]]:
    gaining = [one for one in variants if _with_verdict(one, "faster")]
    if not gaining:
        if losing := [one for one in variants if _with_verdict(one, "slower")]:
            worst = max(losing, key=lambda one: _slowdown(one, _with_verdict(one, "slower")[0]))
            lead = (
                f"Keep {base.name}" if base.command else f"{worst.name} is slower than {base.name}"
            )
            changes = _changes(worst, _with_verdict(worst, "slower"))
            return f"{lead}: {f'with {worst.name}, ' if base.command else ''}{changes}.", [base]
        return _describe_a_tie(base, variants), []
    # Of those that lose nothing, or else of all, the one that gains the largest factor.
    clean = [one for one in gaining if not _with_verdict(one, "slower")]
    best = min(gaining, key=lambda one: _slowdown(one, _with_verdict(one, "faster")[0]))
    if best not in clean:
        aim = _with_verdict(best, "faster")[0]
        best = next((one for one in clean if _overlap(one, best, aim)), best)
    gains, price = (_changes(best, _with_verdict(best, way)) for way in ("faster", "slower"))
    if price:
        return f"{best.name} is a trade against {base.name}: {gains}, but {price}.", [best, base]
    if best.command:
        return f"Use {best.name}: against {base.name}, {gains}.", [best]
    return f"{best.name} is faster than {base.name}: {gains}.", [best]


def _slowdown(variant: Variant, metric: str) -> float:
    return _felt(variant)[metric].slowdown or 1


def _overlap(first: Variant, second: Variant, metric: str) -> bool:
    if metric not in _with_verdict(first, "faster"):
        return False
    ours, theirs = (_felt(one)[metric].interval or (1, 1) for one in (first, second))
    return ours[0] <= theirs[1] and theirs[0] <= ours[1]


def _changes(variant: Variant, metrics: list[str]) -> str:
    parts = []
    for name in metrics[:_MOST_REASONS]:
        ratio = _felt(variant)[name]
        way = "rises" if (ratio.ratio or 1) > 1 else "falls"
        parts.append(f"{in_a_sentence(name)} {way} from {' to '.join(format_sides(ratio))}")
    return in_words(parts)


def _describe_a_tie(base: Side, variants: list[Variant]) -> str:
    names = in_words([side.name for side in (base, *variants)])
    ratios = [ratio for variant in variants for ratio in _felt(variant).values()]
    if reason := next((ratio.withheld for ratio in ratios if ratio.withheld), None):
        return f"There is no verdict on {names}, since {reason}."
    if not any(ratio.verdict for ratio in ratios):
        return f"{names} have no figure in common to compare."
    if any(ratio.verdict == "inconclusive" for ratio in ratios):
        return (
            f"No difference between {names} was shown, but the runs were too noisy to rule one out."
        )
    return f"There is no difference in speed between {names}."


def _failures(ran: list[Variant]) -> Iterator[Figure]:
    errors = [variant.errors for variant in ran if variant.errors]
    has_failures = any(one.base or one.variant for one in errors)
    if ran and len(errors) == len(ran) and (has_failures or ran[0].traffic):
        counts = [(errors[0].base, errors[0].base_requests)]
        counts += [(one.variant, one.variant_requests) for one in errors]
        yield Figure("Failed requests", [f"{failed:,} of {sent:,}" for failed, sent in counts], [])


def _metrics(ran: list[Variant]) -> Iterator[Figure]:
    for name, label in (METRIC_LABELS | {"total": "Whole step"}).items():
        ratios = [_felt(variant).get(name) for variant in ran]
        if not (first := next(filter(None, ratios), None)):
            continue
        texts = [
            format_sides(first)[0],
            *(format_sides(one)[1] if one else ABSENT for one in ratios),
        ]
        values = [_values(first)[0], *(_values(one)[1] if one else None for one in ratios)]
        marks = ["", *map(_mark, ratios)]
        if name == "pause":
            marks = [mark.replace("same", "too close to feel") for mark in marks]
        cells = [text + mark for text, mark in zip(texts, marks, strict=True)]
        bars = [(value, text) if value else None for value, text in zip(values, texts, strict=True)]
        yield Figure(f"Mean {label}" if name in ("ttft", "tpot") else label, cells, bars)


def _values(ratio: StageRatio) -> tuple[float | None, float | None]:
    if isinstance(ratio, MetricRatio) and (ratio.base_tokens_per_second or ratio.tokens_per_second):
        return ratio.base_tokens_per_second, ratio.tokens_per_second
    return ratio.base_ms, ratio.ms


def _mark(ratio: StageRatio | None) -> str:
    if not ratio:
        return ""
    if ratio.slowdown and ratio.verdict in ("faster", "slower"):
        return f" ({format_speed(ratio.slowdown)})"
    return " (no verdict)" if ratio.withheld else _MARKS.get(ratio.verdict or "", "")


def _traffic(result: ExperimentResult, sides: list[Side]) -> Iterator[Figure]:
    if not (own := [side.traffic for side in sides if side.traffic]):
        return
    if any(one.cached_share for one in own):
        yield Figure("Cache hits", [format_percent(one.cached_share) for one in own], [])
    within = f" within {name_limits(result.limits)}" if result.limits.given else ""
    yield Figure(
        f"Goodput{within}", [f"{format_number(one.goodput)} requests/s" for one in own], []
    )
    for cause, (label, *_) in CAUSES.items():
        times = [one.breakdown_ms.get(cause, 0) for one in own]
        if any(time > _NOTABLE * one.total_ms for time, one in zip(times, own, strict=True)):
            cells = [format_duration(time) if time else "0" for time in times]
            yield Figure(f"Summed: {label[0].lower()}{label[1:]}", cells, [])


def _remarks(result: ExperimentResult, ran: list[Variant], chosen: list[Side]) -> Iterator[str]:
    if result.failure:
        yield result.failure
    yield from (note for note in result.notes if note.startswith(STILL_FOUND))
    if unrun := [
        name for name in result.left_out if name not in (one.name for one in result.variants)
    ]:
        yield f"{in_words(unrun)} could not run."
    variant = next((one for one in ran if one in chosen), ran[0] if len(ran) == 1 else None)
    if variant and variant.errors and abs(variant.errors.added_share) <= MANY_FAILURES:
        errors = describe_errors(result, variant)
        yield from [f"Requests failed: {errors}"] * bool(errors)
    if not variant or not (base := result.base.traffic) or not (own := variant.traffic):
        return
    if (whole := variant.metrics.get("request")) and whole.verdict in ("faster", "slower"):
        change = format_duration(abs(base.total_ms - own.total_ms))
        yield (
            f"The {counted(round(own.requests), 'request')} took {format_duration(base.total_ms)} "
            f"in all, and {change} {'less' if whole.verdict == 'faster' else 'more'} with "
            f"{variant.name}."
        )
    if answers := variant.answers:
        changed = f"{answers.differing:,} of {counted(answers.requests, 'answer')} changed"
        if not answers.differing:
            yield "The answers are the same."
        elif base.answers_vary:
            yield f"{changed}, but the answers of {result.base.name} also vary from run to run."
        else:
            yield f"{changed}. Read them before you keep this."
    if variant.edit and variant in chosen:
        yield f"The edit to keep: {variant.edit}"
