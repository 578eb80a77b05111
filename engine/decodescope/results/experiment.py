"""A comparison of set-ups, as a kind of result."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from decodescope.export.columns import Columns, columns_of_records
from decodescope.presentation.blocks import Block, FactList, Grid, Passage
from decodescope.results.kind import Headline, JsonKind
from decodescope.studies.experiment.result import ExperimentResult
from decodescope.studies.experiment.wording import (
    RATIO_COLUMNS,
    RATIO_LABELS,
    describe_method,
    describe_overall,
    describe_variant,
    format_ratio,
    shown_ratios,
)


class ExperimentKind(JsonKind[ExperimentResult]):
    name = "experiment"
    format_name = "decodescope comparison of set-ups"
    result_type = ExperimentResult

    def headline(self, result: ExperimentResult) -> Headline:
        names = ", ".join(variant.name for variant in result.variants)
        return Headline(result.started, "comparison", [result.base.name, names])

    def blocks(self, result: ExperimentResult) -> Iterator[Block]:
        yield Passage([describe_method(result)])
        if overall := describe_overall(result):
            yield FactList(overall)
        for variant in result.variants:
            yield FactList(describe_variant(result, variant))
            rows = [
                [RATIO_LABELS[stage], *format_ratio(ratio)]
                for stage, ratio in shown_ratios(variant).items()
            ]
            yield Grid(list(RATIO_COLUMNS), rows)

    def as_json(self, result: ExperimentResult) -> dict[str, Any]:
        plots = {"series", "quantiles"}
        data = result.model_dump(
            mode="json", exclude={"base": plots, "variants": {"__all__": plots}}
        )
        return {**data, **data["variants"][0]}

    def tables(self) -> Mapping[str, Callable[[ExperimentResult], Columns]]:
        return {"ratios": partial(_ratios, "stage"), "metrics": partial(_ratios, "metric")}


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
