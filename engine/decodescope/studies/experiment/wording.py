"""A comparison of set-ups in words, the same in the terminal, the window and the report page."""

from decodescope.formatting import ABSENT, format_duration, format_number
from decodescope.session.stages import STAGE_LABELS
from decodescope.studies.experiment.result import Divergence, ExperimentResult, StageRatio, Variant

RATIO_LABELS = {"total": "Whole step", "grammar": "Grammar in all"} | STAGE_LABELS
RATIO_COLUMNS = {
    "Stage": "The whole step leaves out the profiler's probe, and stalls.",
    "Base": "A request's mean time for each token.",
    "Variant": "The same, under the variant.",
    "Ratio": "Variant ÷ base. Under 1 is faster.",
    "Interval": "99% sure, for all the stages and variants together.",
    "Verdict": "A difference needs an interval that leaves out 1, and an effect of 5% at least.",
}
_LISTED = 8
# Past this, "no difference" could be taken for more than it says.
_TOO_WIDE = 1.1


def format_ratio(ratio: StageRatio) -> list[str]:
    """One cell for each of COLUMNS after the first."""
    times = [format_duration(ratio.base_ms), format_duration(ratio.ms)]
    if ratio.ratio is None or ratio.interval is None:
        return [*times, ABSENT, ABSENT, "in one only"]
    low, high = ratio.interval
    interval = (
        f"{format_number(low)} to {format_number(high)}" if high < 1000 * low else "very wide"
    )
    return [*times, f"{format_number(ratio.ratio)}×", interval, str(ratio.verdict)]


def describe_method(result: ExperimentResult) -> str:
    if result.repeats == 1:
        return " ".join(result.notes)
    text = "on the same tokens" if result.forced else "each writing its own text"
    return " ".join([f"{result.repeats} repeats, taking turns, {text}.", *result.notes])


def describe_quickest(result: ExperimentResult) -> dict[str, str]:
    """Of several variants, by the whole step."""
    steps = {variant.name: variant.stages["total"] for variant in result.variants}
    ranked = sorted(
        (step.ratio, *step.interval, name)
        for name, step in steps.items()
        if step.ratio and step.interval
    )
    if len(ranked) < 2:
        return {}
    (ratio, _, high, quickest), *others = ranked
    text = f"{quickest}, at {format_number(ratio)}× the time a token of {result.base.name}"
    if close := [name for _, low, _, name in others if low <= high]:
        text += f"; its interval overlaps that of {' and '.join(close)}"
    return {"Quickest variant": text}


def describe_variant(result: ExperimentResult, variant: Variant) -> dict[str, str]:
    claims = [
        f"{RATIO_LABELS[stage].lower()} is {ratio.verdict} ({format_number(ratio.ratio)}×)"
        for stage, ratio in variant.stages.items()
        if ratio.verdict in ("slower", "faster")
    ]
    changes = [f"{name} {old} → {new}" for name, (old, new) in variant.differences.items()]
    more = f"; and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    verdicts = ", ".join(claims) or "no difference"
    facts = {
        "Result": f"{variant.name} against {result.base.name}: {verdicts}",
        "What differs": "; ".join(changes[:_LISTED]) + more or "nothing",
    }
    if (whole := variant.stages["total"]).verdict == "no difference" and whole.interval:
        low, high = whole.interval
        if max(1 / low, high) > _TOO_WIDE:
            facts["Not ruled out"] = (
                f"a whole step of {format_number(low)}× to {format_number(high)}×. More "
                "repeats would narrow that"
            )
    if variant.acceptance_length:
        facts["Acceptance length"] = format_number(variant.acceptance_length)
    return facts if result.forced else facts | _describe_outputs(variant)


def _describe_outputs(variant: Variant) -> dict[str, str]:
    outputs = (
        _describe_divergence(variant.parting) if variant.parting else "They are the same tokens."
    )
    if "prompts" in variant.differences:
        outputs += " The prompts were not the same."
    if not (lengths := variant.lengths):
        return {"Outputs": outputs}
    shift = f"mean {lengths.base_mean:,.1f} → {lengths.mean:,.1f} tokens"
    if lengths.changed is not None:
        shift += f"; {lengths.changed:,} changed"
    return {"Outputs": outputs, "Lengths": shift}


def _describe_divergence(first: Divergence) -> str:
    where = f"token {first.token:,}, after `{first.after}`" if first.token else "the first token"
    base, variant = (f"`{text}`" if text else "the end" for text in (first.base_text, first.text))
    others = (
        f" {first.requests_differing:,} requests differ in all."
        if first.requests_differing > 1
        else ""
    )
    return (
        f"Request {first.request} differs from {where}: {base} in the base, {variant} in the "
        f"variant.{others}"
    )
