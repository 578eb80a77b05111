"""A comparison of set-ups in words, the same in the terminal, the window and the report page."""

from decodescope.analysis.stages import STAGE_LABELS
from decodescope.experiments.results import Contrast, StageRatio, Variant
from decodescope.text import ABSENT, duration, figure

LABELS = {"total": "Whole step", "grammar": "Grammar in all"} | STAGE_LABELS
COLUMNS = {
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


def spell_ratio(found: StageRatio) -> list[str]:
    """One cell for each of COLUMNS after the first."""
    times = [duration(found.base_ms), duration(found.ms)]
    if found.ratio is None or found.interval is None:
        return [*times, ABSENT, ABSENT, "in one only"]
    low, high = found.interval
    interval = f"{figure(low)} to {figure(high)}" if high < 1000 * low else "very wide"
    return [*times, f"{figure(found.ratio)}×", interval, str(found.verdict)]


def describe_method(contrast: Contrast) -> str:
    if contrast.repeats == 1:
        return " ".join(contrast.notes)
    text = "on the same tokens" if contrast.forced else "each writing its own text"
    return " ".join([f"{contrast.repeats} repeats, taking turns, {text}.", *contrast.notes])


def describe_quickest(contrast: Contrast) -> dict[str, str]:
    """Of several variants, by the whole step."""
    steps = {it.name: it.stages["total"] for it in contrast.variants}
    ranked = sorted(
        (it.ratio, *it.interval, name) for name, it in steps.items() if it.ratio and it.interval
    )
    if len(ranked) < 2:
        return {}
    (ratio, _, high, quickest), *others = ranked
    text = f"{quickest}, at {figure(ratio)}× the time a token of {contrast.base.name}"
    if close := [name for _, low, _, name in others if low <= high]:
        text += f"; its interval overlaps that of {' and '.join(close)}"
    return {"Quickest variant": text}


def describe_variant(contrast: Contrast, variant: Variant) -> dict[str, str]:
    claims = [
        f"{LABELS[stage].lower()} is {it.verdict} ({figure(it.ratio)}×)"
        for stage, it in variant.stages.items()
        if it.verdict in ("slower", "faster")
    ]
    changes = [f"{name} {old} → {new}" for name, (old, new) in variant.differences.items()]
    more = f"; and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    result = ", ".join(claims) or "no difference"
    facts = {
        "Result": f"{variant.name} against {contrast.base.name}: {result}",
        "What differs": "; ".join(changes[:_LISTED]) + more or "nothing",
    }
    if (whole := variant.stages["total"]).verdict == "no difference" and whole.interval:
        low, high = whole.interval
        if max(1 / low, high) > _TOO_WIDE:
            facts["Not ruled out"] = (
                f"a whole step of {figure(low)}× to {figure(high)}×. More repeats would narrow that"
            )
    if variant.acceptance_length:
        facts["Acceptance length"] = figure(variant.acceptance_length)
    return facts if contrast.forced else facts | _describe_outputs(variant)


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
