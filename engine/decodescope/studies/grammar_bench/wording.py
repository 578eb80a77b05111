"""A comparison of engines in words, the same in the terminal and the window."""

from collections.abc import Iterator

from decodescope.formatting import (
    ABSENT,
    counted,
    format_bytes,
    format_duration,
    format_number,
    listed,
)
from decodescope.grammar.formats import GRAMMAR_FORMATS
from decodescope.grammar.schema import ALLOWS_ANY_JSON
from decodescope.studies.grammar_bench.contract import (
    Disagreement,
    EngineResult,
    GrammarBenchResult,
    Optimised,
    ScalingCurve,
)

# Under this, a run's speed-up would not be noticed.
_LEAST_RUN_SPEEDUP = 1.02
BENCH_FIGURES = {
    "Status": (
        "ok; not installed; refused, if the engine does not support this grammar; timeout; or "
        "crashed."
    ),
    "Accepted": "How many of the texts the engine accepted, up to and including EOS.",
    "Compile": "The time to compile the grammar, with cold caches.",
    "Mask mean": "The mean time to compute a full mask, which mask-first pays at every token.",
    "Mask p50": "The median time of a full mask.",
    "Mask p99": "The 99th percentile of the mask times.",
    "Mask max": "The slowest mask.",
    "Mask growth": (
        "Whether masks slow down along the text: the median time of the longest text's last "
        "third of masks ÷ that of its first third, among masks that allow about as many tokens."
    ),
    "One-token check": "The median time to check one token without a mask.",
    "State copy": "The median time to copy the grammar's state.",
    "Rollback": "The median time to undo one token.",
    "Peak memory": "How much the process's resident memory grew while compiling and masking.",
}


def format_microseconds(time_us: float | None) -> str:
    return format_duration(None if time_us is None else time_us / 1000)


def format_engine_result(result: EngineResult) -> list[str]:
    """One cell for each of BENCH_FIGURES."""
    judged = [answer for answer in result.accepted if answer is not None]
    return [
        result.status if result.installed else "not installed",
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
    early = [name for name, result in bench.engines.items() if _stopped_early(result, bench)]
    fed = "fed up to" if early else "fed the same"
    fewer = f" The figures of {listed(early)} cover fewer tokens." if early else ""
    return (
        f"{GRAMMAR_FORMATS[bench.format]}{whitespace}. Each engine was {fed} "
        f"{sum(len(text.tokens) for text in texts):,} tokens from {source}, with a vocabulary of "
        f"{bench.vocab_size:,}, and was limited to {limits.seconds:g} s and "
        f"{format_bytes(limits.memory_bytes)}.{fewer}"
    )


def _stopped_early(result: EngineResult, bench: GrammarBenchResult) -> bool:
    return result.stopped_at is not None or any(
        position is not None and position < len(text.tokens)
        for text, position in zip(bench.texts, result.rejected_at, strict=True)
    )


def engine_remarks(bench: GrammarBenchResult) -> list[str]:
    remarks = [f"The schema {ALLOWS_ANY_JSON}"] if bench.allows_any_json else []
    remarks += _by_jsonschema(bench)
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
                fault = "is why it was refused" if result.status == "refused" else "is costly"
                verdict = "" if blame.culprits else f", and no single one {fault}"
                remarks.append(
                    f"{name}: {blame.tried} of {blame.keywords} keywords were tested{verdict}."
                )
        for axis, curve in (result.scaling or {}).items():
            growth += filter(None, [_format_growth(name, axis, curve)])
    return list(dict.fromkeys(remarks + growth + bench.notes))


def _by_jsonschema(bench: GrammarBenchResult) -> Iterator[str]:
    for index, text in enumerate(bench.texts):
        for name, result in bench.engines.items():
            # An engine that did not get through a text has not judged it.
            finished = result.mask_us if result.status == "ok" else result.mask_us[:-1]
            if index >= len(finished):
                continue
            position = result.rejected_at[index]
            if text.keyword and position is None:
                yield (
                    f"{name} is wrong: it accepts {text.name}, which fails jsonschema. It ignored "
                    f"`{text.keyword}` at `{text.path}`."
                )
            elif text.valid and position is not None:
                yield (
                    f"{name} is stricter than the schema: {text.name} passes jsonschema. Engines "
                    "often fix the order of keys, and limit whitespace."
                )


def describe_optimised(bench: GrammarBenchResult) -> list[str]:
    """The gain, what was done, and the proof."""
    optimised, [(name, result)] = bench.optimised, bench.engines.items()
    assert optimised
    if not bench.rewrites:
        if optimised.problem:
            why = f"A rewrite was faster, but {optimised.problem}."
        elif optimised.rewrites_tried:
            how = f" under {optimised.strategy}" if optimised.strategy else ""
            why = (
                f"No rewrite was clearly faster on {name}{how} ({optimised.rewrites_tried} tried)."
            )
        elif bench.notes:
            why = "No rewrite was timed."
        else:
            why = "None of the optimiser's rewrites applies to it."
        return [f"The grammar is unchanged. {why} {result.message}".strip(), *bench.notes]
    compiles = f"It compiles in {format_duration(optimised.compile_ms)}" + (
        f" instead of {format_duration(result.compile_ms)}." if result.compile_ms else "."
    )
    by_engine = (
        f"{name} computed the same mask for both at {counted(optimised.masks_compared, 'token')}, "
        "and "
        if optimised.masks_compared
        else f"{name} gave no masks to compare, but "
    )
    return [
        f"{_describe_gain(name, result, optimised)} {compiles}",
        *(f"{_name_rules(rewrite.rules)}: {rewrite.description}." for rewrite in bench.rewrites),
        f"Both grammars accept the same texts. {by_engine}an independent parser allowed the same "
        f"next characters under both at {optimised.characters_compared:,} positions in random "
        "texts.",
        *bench.notes,
    ]


def _describe_gain(name: str, result: EngineResult, optimised: Optimised) -> str:
    """What the session's run would gain comes first, where that is known."""
    before, after = map(format_microseconds, (result.mask_mean_us, optimised.mask_mean_us))
    work = "a token's grammar work" if optimised.strategy else "a mask"
    speedup, timed = format_number(result.speedup), counted(optimised.masks_timed, "position")
    how = f"on {name} under {optimised.strategy or 'mask-first'}"
    if result.status == "ok":
        gain = (
            f"The grammar is {speedup}× as fast {how}: {work} takes {after} instead of {before}, "
            f"on average over {timed}."
        )
    else:
        gain = f"With the original, {result.message} Now {work} takes {after} on average, {how}."
        if result.speedup:
            gain += f" That is at least {speedup}× as fast, over the {timed} timed for both."
    if whole := optimised.run_speedup:
        pace = f"{format_number(whole)}× as fast" if whole >= _LEAST_RUN_SPEEDUP else "no faster"
        return f"The session's run would decode {pace}. {gain}"
    if name == "llama.cpp" and not optimised.strategy:
        gain += " Ollama masks first. llama-server seldom needs a full mask, so it gains less."
    return gain


def _name_rules(names: list[str]) -> str:
    more = f" and {len(names) - 6:,} more" if len(names) > 6 else ""
    return ", ".join(f"`{name}`" for name in names[:6]) + more


def format_disagreement(disagreement: Disagreement) -> str:
    return "; ".join(
        f"{counted(split.count, 'token')} allowed only by {', '.join(split.allowed_by)} "
        f"({'  '.join(split.tokens)})"
        for split in disagreement.splits[:2]
    )


def _format_growth(name: str, axis: str, curve: ScalingCurve) -> str | None:
    exponents = {"mask": curve.mask_exponent, "copy": curve.fork_exponent}
    parts = [
        f"{cost} time grows as n^{power:z.1f}"
        for cost, power in exponents.items()
        if power is not None
    ]
    if (last := curve.points[-1]).status != "ok":
        parts.append(f"{last.status} at {last.size:,}")
    return f"{name}, with {axis} size n: {', '.join(parts)}." if parts else None
