"""A comparison of set-ups in words, the same in the terminal, the window and the report page."""

from decodescope.analysis.timing.stages import STAGE_LABELS
from decodescope.formatting import ABSENT, format_duration, format_number
from decodescope.studies.experiment.result import ExperimentResult, StageRatio, Variant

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


def format_ratio(found: StageRatio) -> list[str]:
    """One cell for each of COLUMNS after the first."""
    times = [format_duration(found.base_ms), format_duration(found.ms)]
    if found.ratio is None or found.interval is None:
        return [*times, ABSENT, ABSENT, "in one only"]
    low, high = found.interval
    interval = (
        f"{format_number(low)} to {format_number(high)}" if high < 1000 * low else "very wide"
    )
    return [*times, f"{format_number(found.ratio)}×", interval, str(found.verdict)]


def describe_method(result: ExperimentResult) -> str:
    if result.repeats == 1:
        return " ".join(result.notes)
    text = "on the same tokens" if result.forced else "each writing its own text"
    return " ".join([f"{result.repeats} repeats, taking turns, {text}.", *result.notes])


def describe_quickest(result: ExperimentResult) -> dict[str, str]:
    """Of several variants, by the whole step."""
    steps = {it.name: it.stages["total"] for it in result.variants}
    ranked = sorted(
        (it.ratio, *it.interval, name) for name, it in steps.items() if it.ratio and it.interval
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
        f"{RATIO_LABELS[stage].lower()} is {it.verdict} ({format_number(it.ratio)}×)"
        for stage, it in variant.stages.items()
        if it.verdict in ("slower", "faster")
    ]
    changes = [f"{name} {old} → {new}" for name, (old, new) in variant.differences.items()]
    more = f"; and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    result = ", ".join(claims) or "no difference"
    facts = {
        "Result": f"{variant.name} against {result.base.name}: {result}",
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
    lengths, outputs = variant.lengths, "the same tokens"
    if part := variant.parting:
        outputs = (
            f"{part.requests_differing:,} differ; request {part.request} parts at token "
            f'{part.token:,}, after "{part.after}": '
            f"{part.base_text or 'its end'} → {part.text or 'its end'}"
        )
    if "prompts" in variant.differences:
        outputs = f"from other prompts, {outputs}"
    if not lengths:
        return {"Outputs": outputs}
    shift = f"mean {lengths.base_mean:,.1f} → {lengths.mean:,.1f} tokens"
    if lengths.changed is not None:
        shift += f"; {lengths.changed:,} changed"
    return {"Outputs": outputs, "Lengths": shift}
