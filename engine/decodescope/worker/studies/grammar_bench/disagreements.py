"""The steps at which engines' masks differ."""

import numpy as np

from decodescope.formatting import format_token
from decodescope.studies.grammar_bench.result import Disagreement, MaskSplit
from decodescope.worker.studies.grammar_bench.sandbox import Trial
from decodescope.worker.studies.grammar_bench.sequences import TokenSequence
from decodescope.worker.tokenization.vocabulary import Vocabulary

_EXAMPLES = 5
_CONTEXT_TOKENS = 6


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
