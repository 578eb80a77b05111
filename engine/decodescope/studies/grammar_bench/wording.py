"""A comparison of engines in words, the same in the terminal and the window."""

from decodescope.formatting import ABSENT, format_bytes, format_duration, format_number
from decodescope.grammar.formats import GRAMMAR_FORMATS
from decodescope.grammar.schema import ALLOWS_ANY_JSON
from decodescope.studies.grammar_bench.result import (
    Disagreement,
    EngineResult,
    GrammarBenchResult,
    ScalingCurve,
)

BENCH_FIGURES = {
    "Status": "ok, refused, timeout or crashed.",
    "Accepted": "The texts that the engine allowed to the end, EOS included.",
    "Compile": "From the grammar's text to a matcher, with cold caches.",
    "Mask mean": "What a token costs under mask-first.",
    "Mask p50": "The median time of a full mask.",
    "Mask p99": "The mask time at index floor(0.99 × n), in order.",
    "Mask max": "The slowest mask.",
    "Growth": "The median mask of the longest text's last third ÷ that of its first third.",
    "One-token check": "The median time to check one token without a mask.",
    "Copy": "The median time to copy the grammar's state.",
    "Rollback": "The median time to undo one token.",
    "Peak memory": "How far the process's resident size rose over the compile and the masks.",
}


def format_microseconds(time_us: float | None) -> str:
    return format_duration(None if time_us is None else time_us / 1000)


def format_engine_result(result: EngineResult) -> list[str]:
    """One cell for each of FIGURES."""
    judged = [answer for answer in result.accepted if answer is not None]
    return [
        result.status,
        f"{sum(judged)} of {len(judged)}" if judged else ABSENT,
        format_duration(result.compile_ms),
        format_microseconds(result.mask_mean_us),
        *map(format_microseconds, (result.mask_p50_us, result.mask_p99_us, result.mask_max_us)),
        ABSENT if result.growth is None else f"{format_number(result.growth)}×",
        *map(format_microseconds, (result.check_us, result.fork_us, result.rollback_us)),
        ABSENT if result.peak_memory_bytes is None else format_bytes(result.peak_memory_bytes),
    ]


def describe_bench(bench: GrammarBenchResult) -> str:
    limits, texts = bench.limits, bench.texts
    source = texts[0].name if len(texts) == 1 else f"{len(texts)} texts"
    whitespace = (
        f", up to {bench.max_blanks} whitespace characters between tokens"
        if bench.max_blanks
        else ""
    )
    return (
        f"{GRAMMAR_FORMATS[bench.format]}{whitespace}; {sum(len(text.tokens) for text in texts):,} "
        f"tokens from {source}; a vocabulary of {bench.vocab_size:,}; each engine limited to "
        f"{limits.seconds:g} s and {format_bytes(limits.memory_bytes)}."
    )


def engine_remarks(bench: GrammarBenchResult) -> list[str]:
    remarks = [f"The schema {ALLOWS_ANY_JSON}"] if bench.allows_any_json else []
    growth: list[str] = []
    for name, result in bench.engines.items():
        remarks += filter(None, [result.message])
        for text, position in zip(bench.texts, result.rejected_at, strict=True):
            if position is not None and position < len(text.tokens):
                token = text.tokens[position]
                remarks.append(f"{name} rejects {text.name} at token {position:,}, `{token}`.")
            # A walk need not get to the end.
            elif position is not None and result.accepted:
                remarks.append(f"The grammar is not complete at the end of {text.name}.")
        if blame := result.blame:
            remarks += [f"{name}: {culprit.message}" for culprit in blame.culprits]
            if not blame.culprits or blame.tried < blame.keywords:
                verdict = "" if blame.culprits else ", and no single one is costly"
                remarks.append(
                    f"{name}: {blame.tried} of {blame.keywords} keywords were tried{verdict}."
                )
        for axis, curve in (result.scaling or {}).items():
            growth += filter(None, [_format_growth(name, axis, curve)])
    return list(dict.fromkeys(remarks + growth))


def format_disagreement(disagreement: Disagreement) -> str:
    return "; ".join(
        f"only {'/'.join(split.allowed_by)}: {split.count:,} ({'  '.join(split.tokens)})"
        for split in disagreement.splits[:2]
    )


def _format_growth(name: str, axis: str, curve: ScalingCurve) -> str | None:
    exponents = {"mask": curve.mask_exponent, "copy": curve.fork_exponent}
    parts = [f"{cost} as n^{power:z.1f}" for cost, power in exponents.items() if power is not None]
    if (last := curve.points[-1]).status != "ok":
        parts.append(f"{last.status} at {last.size:,}")
    return f"{name}, with {axis} size n: {', '.join(parts)}." if parts else None
