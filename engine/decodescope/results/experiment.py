"""A comparison of set-ups, as a kind of result."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.export.columns import Columns, columns_of_records
from decodescope.grammar.diffs import grammar_diff
from decodescope.presentation.blocks import Block, FactList, Grid, Passage, SideBySide
from decodescope.results.kind import Headline, JsonKind
from decodescope.studies.answers.wording import (
    SHARE_COLUMNS,
    SHARE_LABELS,
    cut_short,
    describe_grammar_change,
    describe_output,
    format_share_change,
    mark_differences,
)
from decodescope.studies.experiment.decision import decide
from decodescope.studies.experiment.result import ExperimentResult, Variant
from decodescope.studies.experiment.wording import (
    RATIO_COLUMNS,
    RATIO_LABELS,
    describe_class_edits,
    describe_how,
    describe_variant,
    format_ratio,
    shown_ratios,
)

_SHOWN_OUTPUTS, _SHOWN_DIFF_LINES = 3, 60


class ExperimentKind(JsonKind[ExperimentResult]):
    name = "experiment"
    format_name = "decodescope comparison of set-ups"
    result_type = ExperimentResult

    def headline(self, result: ExperimentResult) -> Headline:
        names = ", ".join(variant.name for variant in result.variants)
        return Headline(
            result.started,
            f"Comparison of {names} with {result.base.name}",
            [decide(result).sentence],
        )

    def blocks(self, result: ExperimentResult) -> Iterator[Block]:
        yield from decide(result).blocks()
        for variant in (one for one in result.variants if not one.failure):
            if len(result.variants) > 1:
                yield Passage(title=f"{variant.name} against {result.base.name}")
            if facts := describe_variant(result, variant):
                yield FactList(facts)
            rows = [
                [RATIO_LABELS[stage], *format_ratio(ratio)]
                for stage, ratio in shown_ratios(variant).items()
            ]
            ratios = [
                Grid(["Figure", result.base.name, variant.name, *list(RATIO_COLUMNS)[3:]], rows)
            ]
            answers = [*_grammar_change(variant), *_answers(result, variant)]
            yield from [*answers, *ratios] if result.is_about_answers else [*ratios, *answers]
        yield FactList(describe_how(result))

    def as_json(self, result: ExperimentResult) -> dict[str, Any]:
        plots: dict[str, Any] = {"series": True, "quantiles": True, "agreement": {"per_token"}}
        data = result.model_dump(
            mode="json", exclude={"base": plots, "variants": {"__all__": plots}}
        )
        return {
            **data,
            **data["variants"][0],
            "failure": result.failure,
            "decision": decide(result).sentence,
        }

    def tables(self) -> Mapping[str, Callable[[ExperimentResult], Columns]]:
        return {
            "ratios": partial(_ratios, "stage"),
            "metrics": partial(_ratios, "metric"),
            "outputs": _outputs,
            "agreement": _agreement,
        }


def _answers(result: ExperimentResult, variant: Variant) -> Iterator[Block]:
    # Where a side's own answers vary, two that differ show nothing.
    if not (answers := variant.answers) or (
        result.base.traffic and result.base.traffic.answers_vary
    ):
        return
    if shares := answers.shares.items():
        rows = [[SHARE_LABELS[name], *format_share_change(change)] for name, change in shares]
        yield Grid(list(SHARE_COLUMNS), rows)
    for pair in answers.outputs[: min(_SHOWN_OUTPUTS, answers.differing)]:
        before, after = mark_differences(pair.base.text, pair.variant.text)
        yield SideBySide(
            f"The outputs of request {pair.request}" if answers.requests > 1 else "The outputs",
            (
                f"{result.base.name}: {describe_output(pair.base)}",
                f"{variant.name}: {describe_output(pair.variant)}",
            ),
            (cut_short(before), cut_short(after)),
        )
    if (more := answers.differing - _SHOWN_OUTPUTS) > 0:
        yield Passage([f"{more:,} more differ. Add --json, or open the result in the window."])


def _grammar_change(variant: Variant) -> Iterator[Block]:
    if change := variant.grammar_change:
        lines = grammar_diff(change.before, change.after)
        if len(lines) > _SHOWN_DIFF_LINES:
            lines = [*lines[:_SHOWN_DIFF_LINES], "…"]
        if edits := describe_class_edits(variant):
            yield Passage(edits, "What to edit in the pydantic classes")
        else:
            yield Passage(lines, f"The grammar of {variant.name}", is_verbatim=True)
        yield Passage([describe_grammar_change(change)])


def _outputs(result: ExperimentResult) -> Columns:
    records = [
        {"variant": variant.name, "request": pair.request, "is_same": pair.is_same}
        | {f"base_{name}": value for name, value in pair.base}
        | dict(pair.variant)
        for variant in result.variants
        for pair in (variant.answers.outputs if variant.answers else ())
    ]
    if not records:
        raise DecodescopeError(
            "The result has no outputs, since both sides decoded the same given tokens."
        )
    return columns_of_records(records)


def _agreement(result: ExperimentResult) -> Columns:
    records = [
        {"variant": variant.name} | dict(token)
        for variant in result.variants
        for token in (variant.agreement.per_token if variant.agreement else ())
    ]
    if not records:
        raise DecodescopeError("The result has no agreement, which needs two models on one text.")
    return columns_of_records(records)


def _ratios(figure: str, result: ExperimentResult) -> Columns:
    return columns_of_records(
        [
            {"base": result.base.name, "variant": variant.name, figure: name}
            | ratio.model_dump(exclude={"interval"})
            | dict(zip(("low", "high"), ratio.interval or (None, None), strict=True))
            | {"repeats": result.repeats, "forced": result.forced}
            for variant in result.variants
            for name, ratio in (variant.stages if figure == "stage" else variant.metrics).items()
        ]
    )
