"""A comparison of set-ups in words, the same in the terminal, the window and the report page."""

from collections.abc import Mapping

from decodescope.formatting import (
    ABSENT,
    counted,
    format_duration,
    format_number,
    format_percent,
    quoted,
)
from decodescope.session.stages import STAGE_LABELS
from decodescope.studies.answers.result import Agreement
from decodescope.studies.answers.wording import describe_agreement, describe_answers
from decodescope.studies.experiment.plans import MODEL_KEYS
from decodescope.studies.experiment.result import (
    Divergence,
    ExperimentResult,
    MetricRatio,
    StageRatio,
    Variant,
)

METRIC_LABELS = {"ttft": "TTFT", "tpot": "TPOT", "throughput": "Throughput"}
RATIO_LABELS = METRIC_LABELS | {"total": "Whole step", "grammar": "Grammar total"} | STAGE_LABELS
RATIO_COLUMNS = {
    "Figure": "Profiler overhead is left out, and so are stalls unless a server is compared.",
    "Baseline": "The mean over the requests. For a stage, it is the time per token.",
    "Variant": "The same figure for the variant.",
    "Ratio": "Variant ÷ baseline. For a time, under 1 is faster.",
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


def format_ratio(ratio: StageRatio) -> list[str]:
    """One cell for each of RATIO_COLUMNS after the first."""
    values = [format_duration(ratio.base_ms), format_duration(ratio.ms)]
    if isinstance(ratio, MetricRatio) and (ratio.base_tokens_per_second or ratio.tokens_per_second):
        rates = (ratio.base_tokens_per_second, ratio.tokens_per_second)
        values = [f"{format_number(rate)} tokens/s" for rate in rates]
    if ratio.ratio is None or ratio.interval is None:
        return [*values, ABSENT, ABSENT, "no verdict" if ratio.withheld else "one side only"]
    return [*values, f"{format_number(ratio.ratio)}×", _interval(ratio), str(ratio.verdict)]


def _interval(ratio: StageRatio) -> str:
    assert ratio.interval
    low, high = ratio.interval
    return f"{format_number(low)} to {format_number(high)}" if high < 1000 * low else "very wide"


def describe_method(result: ExperimentResult) -> str:
    if result.repeats == 1:
        return " ".join(result.notes)
    text = "All decoded the same tokens" if result.forced else "Each generated its own text"
    if result.control:
        text += ", to the same length"
    method = f"Each configuration ran {result.repeats} times, interleaved with the others. {text}."
    return " ".join([method, *result.notes])


def describe_overall(result: ExperimentResult) -> dict[str, str]:
    """What is of no one variant."""
    failing = [variant.name for variant in result.variants if describe_errors(result, variant)]
    facts = {"Failed": result.failure} if result.failure else {}
    if result.left_out:
        facts["Could not run"] = ", ".join(result.left_out)
    if failing and len(result.variants) > 1:
        facts["Requests failed in"] = ", ".join(failing)
    facts |= {} if result.is_about_answers else _describe_quickest(result)
    if (control := result.control) and control.ratio:
        facts["Noise check"] = (
            f"{result.variants[-1].name} was also compared with itself. That gave a TPOT ratio of "
            f"{format_number(control.ratio)}× ({_interval(control)}), which shows the noise"
        )
    return facts


def _describe_quickest(result: ExperimentResult) -> dict[str, str]:
    """Ranks several variants by throughput, or by the whole step if there is none."""
    is_by_step = not all("throughput" in variant.metrics for variant in result.variants)
    ratios = {
        variant.name: variant.stages["total"] if is_by_step else variant.metrics["throughput"]
        for variant in result.variants
        if variant.stages
    }
    known = [
        (ratio.ratio, ratio.interval, name) for name, ratio in ratios.items() if ratio.interval
    ]
    if len(known) < 2:
        return {}
    (ratio, (low, high), quickest), *others = sorted(known, reverse=not is_by_step)
    figure = "time per token" if is_by_step else "throughput"
    text = f"{quickest}, at {format_number(ratio)}× the {figure} of {result.base.name}"
    if close := [name for _, (start, end), name in others if start <= high and low <= end]:
        text += f"; its interval overlaps that of {' and '.join(close)}"
    return {"Fastest variant": text}


def shown_agreement(variant: Variant) -> Agreement | None:
    """That a model agrees with itself is no news."""
    has_other_model = MODEL_KEYS & variant.differences.keys()
    if variant.agreement and (has_other_model or variant.agreement.top1 < 1):
        return variant.agreement
    return None


def describe_variant(result: ExperimentResult, variant: Variant) -> dict[str, str]:
    changes = _changed_settings(variant.differences)
    more = f"; and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    answers = describe_answers(variant.answers) if variant.answers else {}
    facts = {"Failed requests": failures} if (failures := describe_errors(result, variant)) else {}
    if result.is_about_answers:
        facts |= {"Tried": f"{variant.name} against {result.base.name}"} | answers
    else:
        facts |= _describe_speed(result, variant)
    if agreement := shown_agreement(variant):
        facts |= describe_agreement(agreement)
    facts["What differs"] = "; ".join(changes[:_LISTED]) + more or "nothing"
    if variant.acceptance_length:
        facts["Acceptance length"] = format_number(variant.acceptance_length)
    return facts if result.forced else facts | answers | _describe_outputs(variant)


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
    verdicts = _claims(felt) or ("inconclusive" if unsettled else "no difference")
    if not _claims(felt) and (withheld or not any(ratio.verdict for ratio in felt.values())):
        verdicts = "no verdict"
    facts = {"Result": f"{variant.name} against {result.base.name}: {verdicts}"}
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
    claims = []
    for name, ratio in ratios.items():
        if ratio.verdict in ("slower", "faster"):
            label = RATIO_LABELS[name] if name in ("ttft", "tpot") else RATIO_LABELS[name].lower()
            word = {"slower": "lower", "faster": "higher"}[ratio.verdict]
            word = word if name == "throughput" else ratio.verdict
            claims.append(f"{label} is {word} ({format_number(ratio.ratio)}×)")
    return ", ".join(claims)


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
