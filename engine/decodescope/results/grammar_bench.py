"""A benchmark of the grammar engines, as a kind of result."""

from collections.abc import Callable, Iterator, Mapping

from decodescope.export.columns import Columns, columns_of_records
from decodescope.formatting import counted, format_duration
from decodescope.grammar.diffs import grammar_diff
from decodescope.presentation.blocks import Block, Grid, Passage
from decodescope.results.kind import Headline, JsonKind
from decodescope.studies.grammar_bench.contract import GrammarBenchResult
from decodescope.studies.grammar_bench.wording import (
    BENCH_FIGURES,
    describe_bench,
    describe_optimised,
    engine_remarks,
    format_disagreement,
    format_engine_result,
    format_microseconds,
)

_SHOWN_DISAGREEMENTS = 5
_DIFF_LINES = 60


class GrammarBenchKind(JsonKind[GrammarBenchResult]):
    name = "grammar_bench"
    format_name = "decodescope comparison of engines"
    result_type = GrammarBenchResult

    def headline(self, result: GrammarBenchResult) -> Headline:
        title = "optimised grammar" if result.optimised else "comparison of engines"
        return Headline(result.started, title, [", ".join(result.engines)])

    def blocks(self, result: GrammarBenchResult) -> Iterator[Block]:
        if optimised := result.optimised:
            yield Passage(describe_optimised(result))
            if lines := grammar_diff(result.grammar, optimised.after, _DIFF_LINES):
                yield Passage(lines, "The changes", is_verbatim=True)
            yield Passage([describe_bench(result)])
            return
        columns = map(format_engine_result, result.engines.values())
        yield Grid(["", *result.engines], list(zip(BENCH_FIGURES, *columns, strict=True)))
        if remarks := engine_remarks(result):
            yield Passage(remarks)
        for axis in ("vocabulary", "grammar"):
            if rows := _scaling_rows(result, axis):
                yield Grid([f"By {axis} size", "size", "compile", "mean mask", "mean copy"], rows)
        if sum(bool(engine.mask_us) for engine in result.engines.values()) > 1:
            lines = [
                f"Token {step.token:,}, after `{step.after}`: {format_disagreement(step)}"
                for step in result.disagreements[:_SHOWN_DISAGREEMENTS]
            ]
            count = counted(len(result.disagreements), "position")
            yield Passage(lines, f"The engines' masks differ at {count}.")
        yield Passage([describe_bench(result)])

    def tables(self) -> Mapping[str, Callable[[GrammarBenchResult], Columns]]:
        return {"engines": _engines}


def _scaling_rows(result: GrammarBenchResult, axis: str) -> list[list[str]]:
    return [
        [
            name,
            f"{point.size:,}",
            format_duration(point.compile_ms),
            format_microseconds(point.mask_us),
            format_microseconds(point.fork_us),
        ]
        for name, engine in result.engines.items()
        if engine.scaling
        for point in engine.scaling[axis].points
    ]


def _engines(bench: GrammarBenchResult) -> Columns:
    return columns_of_records(
        [
            {"engine": name, "texts_accepted": sum(map(bool, result.accepted))}
            | result.model_dump(exclude={"blame", "scaling", "rules"})
            for name, result in bench.engines.items()
        ]
    )
