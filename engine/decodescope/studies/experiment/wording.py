"""A comparison of set-ups in words, the same in the terminal, the window and the report page."""

from collections.abc import Mapping

from decodescope.formatting import (
    ABSENT,
    counted,
    format_duration,
    format_number,
    format_percent,
    format_speed,
    quoted,
)
from decodescope.session.stages import STAGE_LABELS
from decodescope.studies.answers.result import Agreement
from decodescope.studies.answers.wording import describe_agreement, describe_answers
from decodescope.studies.experiment.result import (
    MODEL_KEYS,
    Divergence,
    ExperimentResult,
    MetricRatio,
    StageRatio,
    Variant,
)

METRIC_LABELS = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "pause": "Longest pause",
    "throughput": "Throughput",
    "request": "Whole request",
}
RATIO_LABELS = METRIC_LABELS | {"total": "Whole step", "grammar": "Grammar total"} | STAGE_LABELS
RATIO_COLUMNS = {
    "Figure": "Profiler overhead is left out, and so are stalls unless a server is compared.",
    "Baseline": "The mean over the requests. For a stage, it is the time per token.",
    "Variant": "The same figure for the variant.",
    "Ratio": "How many times as fast, or as slow, as the baseline the variant is.",
    "Interval": (
        "The ratio's 99% confidence interval, corrected for the number of figures and variants."
    ),
    "Verdict": (
        "Slower or faster means that the interval excludes 1 and the change is at least 5%. No "
        "difference means that the interval rules out a change of 20%."
    ),
}
_LISTED = 8
# The groups of settings that a run can lack, and the setting that each always has.
_OPTIONAL_GROUPS = {"grammar": "grammar.format", "speculation": "speculation.draft"}


def shown_ratios(variant: Variant) -> dict[str, StageRatio]:
    """The metrics first. A server has only a whole step, which is its TPOT over again."""
    is_served = "tpot" in variant.metrics and list(variant.stages) == ["total"]
    return {**variant.metrics, **({} if is_served else variant.stages)}


def in_a_sentence(figure: str) -> str:
    label = RATIO_LABELS[figure]
    if label.isupper():
        return label
    return {"request": "a request's whole time"}.get(figure, f"the {label.lower()}")


def format_sides(ratio: StageRatio) -> list[str]:
    """The baseline's figure, and the variant's."""
    if isinstance(ratio, MetricRatio) and (ratio.base_tokens_per_second or ratio.tokens_per_second):
        rates = (ratio.base_tokens_per_second, ratio.tokens_per_second)
        return [f"{format_number(rate)} tokens/s" for rate in rates]
    return [format_duration(ratio.base_ms), format_duration(ratio.ms)]


def format_ratio(ratio: StageRatio) -> list[str]:
    """One cell for each of RATIO_COLUMNS after the first."""
    values = format_sides(ratio)
    if ratio.slowdown is None or ratio.interval is None:
        return [*values, ABSENT, ABSENT, "no verdict" if ratio.withheld else "one side only"]
    return [*values, format_speed(ratio.slowdown), format_interval(ratio), str(ratio.verdict)]


def format_interval(ratio: StageRatio) -> str:
    assert ratio.slowdown_interval
    low, high = ratio.slowdown_interval
    if high >= 1000 * low:
        return "very wide"
    if low < 1 < high:
        return f"{format_speed(low)} to {format_speed(high)}"
    least, most = (low, high) if low >= 1 else (high, low)
    return f"{format_speed(least).partition('×')[0]} to {format_speed(most)}"


def describe_method(result: ExperimentResult) -> str:
    if result.repeats == 1:
        return " ".join(result.notes)
    text = "All decoded the same tokens" if result.forced else "Each generated its own text"
    if result.base.traffic:
        text = "Each got the session's own requests, at their own times, on a cold prompt cache"
        if not result.base.command:
            text += ". For that, each run's prompts began with six random characters"
    if (control := result.control) and control.slowdown:
        text += (
            f", to the same length. To show the noise, {result.variants[-1].name} was also "
            f"compared with itself, and its TPOT was {format_speed(control.slowdown)} "
            f"({format_interval(control)})"
        )
    method = f"Each configuration ran {result.repeats} times, interleaved with the others. {text}."
    return " ".join([method, *result.notes])


def shown_agreement(variant: Variant) -> Agreement | None:
    """That a model agrees with itself is no news."""
    has_other_model = MODEL_KEYS & variant.differences.keys()
    if variant.agreement and (has_other_model or variant.agreement.top1 < 1):
        return variant.agreement
    return None


def describe_variant(result: ExperimentResult, variant: Variant) -> dict[str, str]:
    """What the decision leaves unsaid about it."""
    if variant.failure:
        return {}
    facts = {"Failed requests": failures} if (failures := describe_errors(result, variant)) else {}
    facts |= {} if result.is_about_answers else _describe_speed(result, variant)
    if agreement := shown_agreement(variant):
        facts |= describe_agreement(agreement)
    if variant.acceptance_length:
        facts["Acceptance length"] = format_number(variant.acceptance_length)
    if result.forced or variant.traffic:
        return facts
    return (
        facts
        | (describe_answers(variant.answers) if variant.answers else {})
        | _describe_outputs(variant)
    )


def describe_differences(variant: Variant) -> str:
    if variant.command or variant.edit:
        return f"`{variant.command}`" if variant.command and not variant.edit else str(variant.edit)
    changes = _changed_settings(variant.differences)
    more = f"; and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    return "; ".join(changes[:_LISTED]) + more or "nothing"


def describe_how(result: ExperimentResult) -> dict[str, str]:
    """For the end of a report."""
    facts = {"Method": describe_method(result)}
    for variant in result.variants:
        title = "What differs" if len(result.variants) == 1 else f"What differs in {variant.name}"
        facts[title] = describe_differences(variant)
    shared = ("Model", "Server", "Hardware", "Versions")
    setup = {f"{name} of {result.base.name}": result.base.setup.get(name) for name in shared}
    return {name: text for name, text in (facts | setup).items() if text}


def describe_class_edits(variant: Variant) -> list[str]:
    edits = variant.grammar_change.class_edits if variant.grammar_change else {}
    lines = [f"`{place}`: {edit}." for place, edit in edits.items()]
    if lines and (limits := variant.differences.get("max_tokens")):
        lines.append(f"Also change the token limit from {limits[0]} to {limits[1]}.")
    return lines


def describe_errors(result: ExperimentResult, variant: Variant) -> str:
    """Empty if no request failed."""
    if not (errors := variant.errors) or not (errors.base or errors.variant):
        return ""
    return (
        f"{errors.variant:,} of {errors.variant_requests:,} in {variant.name}, and {errors.base:,} "
        f"of {errors.base_requests:,} in {result.base.name}. {errors.first}"
    )


def _changed_settings(differences: Mapping[str, tuple[str, str]]) -> list[str]:
    """A grammar or a drafter that only one side has is one change, not one for each setting."""
    shown = dict(differences)
    for group, key in _OPTIONAL_GROUPS.items():
        if "none" in differences.get(key, ()):
            others = {
                name: pair for name, pair in shown.items() if not name.startswith(f"{group}.")
            }
            shown = {group: differences[key]} | others
    return [f"{name} {old} → {new}" for name, (old, new) in shown.items()]


def _describe_speed(result: ExperimentResult, variant: Variant) -> dict[str, str]:
    felt: Mapping[str, StageRatio] = {**variant.metrics} or variant.stages
    unsettled = {name: ratio for name, ratio in felt.items() if ratio.verdict == "inconclusive"}
    withheld = {name: ratio.withheld for name, ratio in felt.items() if ratio.withheld}
    facts = {}
    if withheld:
        names = ", ".join(RATIO_LABELS[name] for name in withheld)
        facts["No verdict"] = f"{names}: {'; and '.join(dict.fromkeys(withheld.values()))}"
    stages = {name: ratio for name, ratio in shown_ratios(variant).items() if name not in felt}
    if claims := _claims(stages):
        facts["By stage"] = claims
    if unsettled:
        needed = max(ratio.repeats_needed or 0 for ratio in unsettled.values())
        names = ", ".join(RATIO_LABELS[name] for name in unsettled)
        remedy = f". About {needed:,} repeats would settle it" if needed else ""
        facts["Inconclusive"] = f"{names}: too noisy to rule out a change of 20%{remedy}"
    return facts | _describe_overhead(result, variant)


def _claims(ratios: Mapping[str, StageRatio]) -> str:
    return ", ".join(
        f"{RATIO_LABELS[name].lower()} is {format_speed(ratio.slowdown)}"
        for name, ratio in ratios.items()
        if ratio.slowdown and ratio.verdict in ("slower", "faster")
    )


def _describe_overhead(result: ExperimentResult, variant: Variant) -> dict[str, str]:
    """On a server, of a variant that is the base without its grammar."""
    step, formats = variant.stages.get("total"), variant.differences.get("grammar.format", ("", ""))
    if not (result.control and formats[1] == "none" and step):
        return {}
    if not (step.base_ms and step.ms and step.interval):
        return {}
    cost_ms = step.base_ms - step.ms
    least_ms, most_ms = (step.base_ms * (1 - ratio) for ratio in step.interval[::-1])
    cost, least, most = map(format_duration, (cost_ms, least_ms, most_ms))
    text = f"{cost} per token (interval {least} to {most})"
    if step.verdict != "faster":
        text += ", which is within the noise"
    if (rate := result.rejection_rate) is not None:
        text += (
            f". {format_percent(rate)} of the sampled tokens broke the grammar and were resampled"
        )
        if rate and step.verdict == "faster":
            text += f", so each resampling costs about {format_duration(cost_ms / rate)}"
    return {"Grammar overhead": text}


def _describe_outputs(variant: Variant) -> dict[str, str]:
    if variant.parting:
        outputs = _describe_divergence(variant.parting)
    elif variant.errors and (variant.errors.base or variant.errors.variant):
        outputs = "They differ only where a request failed."
    else:
        outputs = "Both generated the same tokens."
    if "prompts" in variant.differences:
        outputs += " The prompts were not the same."
    if not (lengths := variant.lengths):
        return {"Outputs": outputs}
    shift = f"mean {lengths.base_mean:,.1f} → {lengths.mean:,.1f} tokens"
    if lengths.changed is not None:
        shift += f"; {counted(lengths.changed, 'output')} changed in length"
    return {"Outputs": outputs, "Lengths": shift}


def _describe_divergence(first: Divergence) -> str:
    where = f"token {first.token:,}, after `{first.after}`" if first.token else "the first token"
    base, variant = (quoted(text) if text else "the end" for text in (first.base_text, first.text))
    others = (
        f" {first.requests_differing:,} requests differ in all."
        if first.requests_differing > 1
        else ""
    )
    return (
        f"The outputs of request {first.request} differ from {where}: {base} in the baseline, "
        f"{variant} in the variant.{others}"
    )
