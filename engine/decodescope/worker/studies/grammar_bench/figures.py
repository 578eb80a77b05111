"""Turns trials into the figures of a result."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from decodescope.analysis.statistics import percentiles
from decodescope.formatting import format_token
from decodescope.grammar.gbnf.active_rules import shared_out
from decodescope.grammar.schema import allows_any_json
from decodescope.grammar.validity import Validity
from decodescope.spec.groups.grammar import Grammar
from decodescope.studies.grammar_bench.contract import (
    Disagreement,
    EngineResult,
    FedText,
    GrammarBenchResult,
    GrammarBenchSpec,
    MaskSplit,
    RuleShare,
)
from decodescope.worker.studies.grammar_bench import analyses
from decodescope.worker.studies.grammar_bench.analyst import ANALYSIS_SHARE, Analyst, Collected
from decodescope.worker.studies.grammar_bench.sandbox import Trial
from decodescope.worker.studies.grammar_bench.sequences import TokenSequence, text_of
from decodescope.worker.studies.grammar_bench.trial import Fed
from decodescope.worker.tokenization.vocabulary import Vocabulary

_MIN_FOR_GROWTH = 30
# For each text, the rules at work before each of its tokens and after the last.
ActiveRules = Collected[list[Sequence[str]]]
_EXAMPLES = 5
_CONTEXT_TOKENS = 6


def bench_result(
    spec: GrammarBenchSpec,
    vocabulary: Vocabulary,
    fed: list[TokenSequence],
    engines: dict[str, EngineResult],
    analyst: Analyst,
    notes: list[str],
) -> GrammarBenchResult:
    grammar, verdicts = spec.grammar, Collected[Validity]([])
    if grammar.format == "json":
        texts = [text_of(sequence.tokens, vocabulary) for sequence in fed]
        seconds = spec.limits.seconds * ANALYSIS_SHARE
        verdicts = analyst.collect(seconds, analyses.schema_verdicts, grammar.text, texts)
    if verdicts.cut_off_by:
        notes = [*notes, f"The check with jsonschema was cut off by {verdicts.cut_off_by}."]
    return GrammarBenchResult(
        format=grammar.format,
        grammar=grammar.text,
        tokenizer=spec.tokenizer,
        vocab_size=len(vocabulary),
        max_blanks=grammar.max_blanks if grammar.format == "json" else None,
        limits=spec.limits,
        texts=[
            _fed_text(sequence, verdict, vocabulary)
            for sequence, verdict in zip_longest(fed, verdicts.items)
        ],
        engines=engines,
        allows_any_json=allows_any_json(grammar.format, grammar.text),
        disagreements=[],
        notes=notes,
    )


def _fed_text(sequence: TokenSequence, verdict: Validity | None, vocabulary: Vocabulary) -> FedText:
    tokens = [format_token(vocabulary.pieces[token]) for token in sequence.tokens]
    if verdict is None:
        return FedText(name=sequence.name, tokens=tokens)
    return FedText(
        name=sequence.name,
        tokens=tokens,
        valid=verdict.valid,
        keyword=verdict.keyword,
        path=verdict.path,
    )


def find_active_rules(
    analyst: Analyst,
    seconds: float,
    grammar: Grammar,
    trials: Iterable[Trial],
    fed: list[TokenSequence],
    vocabulary: Vocabulary,
) -> ActiveRules:
    """As far into each text as any of the trials got."""
    if grammar.format not in ("gbnf", "lark"):
        return Collected([])
    counts = zip_longest(*(map(len, _mask_times(trial)) for trial in trials), fillvalue=0)
    texts = [
        [vocabulary.pieces[token] for token in sequence.tokens[: max(masks) - 1]]
        for sequence, masks in zip(fed, counts, strict=False)
    ]
    if not texts:
        return Collected([])
    return analyst.collect(seconds, analyses.active_rules, grammar.format, grammar.text, texts)


def notes_on_rules(active: ActiveRules) -> list[str]:
    if not active.cut_off_by:
        return []
    return [f"There is no mask time by rule, since finding it was cut off by {active.cut_off_by}."]


def rule_shares(trial: Trial, active: ActiveRules) -> list[RuleShare]:
    if active.cut_off_by:
        return []
    names, costs = [], []
    for names_in_text, times in zip(active.items, _mask_times(trial), strict=False):
        names += names_in_text[: len(times)]
        costs += times
    whole = sum(costs)
    totals = shared_out(names, costs)
    return [RuleShare(name=name, share=cost / whole) for name, cost in totals.items() if cost]


def _mask_times(trial: Trial) -> list[list[float]]:
    """For each text, with the mask that the trial was cut off in."""
    finished = [text.mask_us.tolist() for text in trial.fed]
    return [*finished, [*trial.unfinished_us, trial.cut_off_us]]


def engine_result(
    trial: Trial,
    fed: list[TokenSequence],
    spec: GrammarBenchSpec,
    vocabulary: Vocabulary,
    active: ActiveRules,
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
        rules=rule_shares(trial, active),
        mask_us=[
            *(text.mask_us.tolist() for text in trial.fed),
            *filter(None, [trial.unfinished_us]),
        ],
    )


def _growth(trial: Trial) -> float | None:
    """The longest text's last third of masks over its first, among masks of a like width.

    A mask within a string can cost 20 times one between strings, wherever in the text it is.
    """
    texts = [*trial.fed, Fed(None, np.array(trial.unfinished_us), None)]
    _, times, masks = max(texts, key=lambda fed: len(fed.mask_us))
    if len(times) < _MIN_FOR_GROWTH:
        return None
    # The digits in the count of allowed tokens. Masks that were not all kept count as alike.
    widths = np.zeros(len(times))
    if masks is not None and len(masks) == len(times):
        widths = np.array([len(str(int.from_bytes(mask).bit_count())) for mask in masks])
    early = late = 0.0
    for alike in (times[widths == width] for width in set(widths)):
        if third := len(alike) // 3:
            early += third * float(np.median(alike[:third]))
            late += third * float(np.median(alike[-third:]))
    return late / early


def disagreements(
    trials: dict[str, Trial], sequences: list[TokenSequence], vocabulary: Vocabulary
) -> list[Disagreement]:
    steps = []
    for index, (_, tokens) in enumerate(sequences):
        fed = {
            name: trial.fed[index].masks for name, trial in trials.items() if index < len(trial.fed)
        }
        for position in range(len(tokens) + 1):
            masks = {
                name: rows[position]
                for name, rows in fed.items()
                if rows is not None and position < len(rows)
            }
            if len(masks) < 2 or not (splits := _splits(masks, vocabulary)):
                continue
            before = tokens[max(0, position - _CONTEXT_TOKENS) : position]
            after = format_token(b"".join(vocabulary.pieces[token] for token in before))
            steps.append(Disagreement(text=index, token=position, after=after, splits=splits))
    return steps


def _splits(masks: dict[str, np.ndarray], vocabulary: Vocabulary) -> list[MaskSplit]:
    """The disputed tokens, grouped by which engines allow them, the largest group first."""
    first, *others = masks.values()
    if all(np.array_equal(first, other) for other in others):
        return []
    bits = np.unpackbits(np.array(list(masks.values())), 1, len(vocabulary), bitorder="little")
    # One bit an engine.
    votes = (bits << np.arange(len(masks), dtype=np.uint8)[:, None]).sum(0, dtype=np.uint8)
    splits = []
    for vote in range(1, 2 ** len(masks) - 1):
        if len(tokens := np.flatnonzero(votes == vote)):
            allowed_by = [name for bit, name in enumerate(masks) if vote >> bit & 1]
            examples = tokens[:_EXAMPLES].tolist()
            splits.append(
                MaskSplit(
                    allowed_by=allowed_by,
                    forbidden_by=[name for name in masks if name not in allowed_by],
                    count=len(tokens),
                    token_ids=examples,
                    tokens=[format_token(vocabulary.pieces[token]) for token in examples],
                )
            )
    return sorted(splits, key=lambda split: -split.count)
