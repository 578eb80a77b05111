"""Turns trials into the figures of a result."""

import numpy as np

from decodescope.analysis.statistics import percentiles
from decodescope.formatting import format_token
from decodescope.grammar.gbnf.active_rules import rule_reader, shared_out
from decodescope.grammar.schema import allows_any_json
from decodescope.grammar.validity import validate_output
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.result import (
    EngineResult,
    FedText,
    GrammarBenchResult,
    RuleShare,
)
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec
from decodescope.worker.studies.grammar_bench.sandbox import Trial
from decodescope.worker.studies.grammar_bench.sequences import TokenSequence, text_of
from decodescope.worker.tokenization.vocabulary import Vocabulary

_MIN_FOR_GROWTH = 30


def bench_result(
    spec: GrammarBenchSpec,
    vocabulary: Vocabulary,
    fed: list[TokenSequence],
    engines: dict[str, EngineResult],
) -> GrammarBenchResult:
    grammar = spec.grammar
    return GrammarBenchResult(
        format=grammar.format,
        grammar=grammar.text,
        tokenizer=spec.tokenizer,
        vocab_size=len(vocabulary),
        max_blanks=grammar.max_blanks if grammar.format == "json" else None,
        limits=spec.limits,
        texts=[_fed_text(sequence, grammar, vocabulary) for sequence in fed],
        engines=engines,
        allows_any_json=allows_any_json(grammar.format, grammar.text),
        disagreements=[],
    )


def _fed_text(sequence: TokenSequence, grammar: Grammar, vocabulary: Vocabulary) -> FedText:
    tokens = [format_token(vocabulary.pieces[token]) for token in sequence.tokens]
    if grammar.format != "json":
        return FedText(name=sequence.name, tokens=tokens)
    verdict = validate_output(grammar.text, text_of(sequence.tokens, vocabulary))
    return FedText(
        name=sequence.name,
        tokens=tokens,
        valid=verdict.valid,
        keyword=verdict.keyword,
        path=verdict.path,
    )


def rule_shares(
    trial: Trial, fed: list[TokenSequence], grammar: Grammar, vocabulary: Vocabulary
) -> list[RuleShare]:
    if not (reader := rule_reader(grammar.format, grammar.text)):
        return []
    times = [text.mask_us.tolist() for text in trial.fed]
    times.append([*trial.unfinished_us, trial.cut_off_us])
    active, costs = [], []
    for sequence, own in zip(fed, times, strict=False):
        pieces = (vocabulary.pieces[token] for token in sequence.tokens[: len(own) - 1])
        active += reader.active(pieces)
        costs += own
    whole = sum(costs)
    totals = shared_out(active, costs)
    return [RuleShare(name=name, share=cost / whole) for name, cost in totals.items() if cost]


def engine_result(
    trial: Trial, fed: list[TokenSequence], spec: GrammarBenchSpec, vocabulary: Vocabulary
) -> EngineResult:
    status, message, stopped_at = trial.status, trial.message, None
    if status != "ok" and trial.compile_ms is not None:
        stopped_at = len(trial.unfinished_us)
        name, tokens = fed[len(trial.fed)]
        before = format_token(
            b"".join(vocabulary.pieces[token] for token in tokens[:stopped_at][-8:])
        )
        message += f" That was at token {stopped_at:,} of {name}" + (
            f", after `{before}`." if before else "."
        )
    elif status in ("timeout", "crashed"):
        message += " It was still compiling."
    masks = percentiles(np.array(trial.mask_us))
    states = {
        name: percentiles(np.array(trial.states[name]))["p50"]
        for name in ("check", "fork", "rollback")
    }
    unfed = [None] * (len(fed) - len(trial.fed))
    return EngineResult(
        status=status,
        message=message,
        accepted=[*(text.rejected_at is None for text in trial.fed), *unfed]
        if spec.samples
        else [],
        rejected_at=[*(text.rejected_at for text in trial.fed), *unfed],
        stopped_at=stopped_at,
        compile_ms=trial.compile_ms,
        mask_mean_us=masks["mean"],
        mask_p50_us=masks["p50"],
        mask_p99_us=masks["p99"],
        mask_max_us=masks["max"],
        growth=_growth(trial),
        check_us=states["check"],
        fork_us=states["fork"],
        rollback_us=states["rollback"],
        peak_memory_bytes=trial.peak_bytes,
        rules=rule_shares(trial, fed, spec.grammar, vocabulary),
        mask_us=[
            *(text.mask_us.tolist() for text in trial.fed),
            *filter(None, [trial.unfinished_us]),
        ],
    )


def _growth(trial: Trial) -> float | None:
    """The median mask of the longest text's last third, over that of its first."""
    times = max([*(fed.mask_us.tolist() for fed in trial.fed), trial.unfinished_us], key=len)
    if len(times) < _MIN_FOR_GROWTH:
        return None
    third = len(times) // 3
    return float(np.median(times[-third:]) / np.median(times[:third]))
