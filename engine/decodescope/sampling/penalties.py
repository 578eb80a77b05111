"""The float64 references of logit bias, and of the repetition, presence and frequency penalties."""

from typing import Any

import numpy as np

from decodescope.sampling.params import ChainParams, History
from decodescope.sampling.reference import Floats


def logit_bias(logits: Floats, params: ChainParams, history: History) -> Floats:
    biased = logits.copy()
    for token, bias in params.logit_bias:
        biased[token] += bias
    return biased


def penalties(logits: Floats, params: ChainParams, history: History) -> Floats:
    seen_from, counted_from = penalty_starts(params, history)
    lowered, seen = logits.copy(), history.tokens[seen_from:]
    lowered[seen] = penalised(logits[seen], params.repetition_penalty)
    counts = np.bincount(history.tokens[counted_from:], minlength=len(logits))
    lowered -= counts * params.frequency_penalty + (counts > 0) * params.presence_penalty
    return lowered


def penalty_starts(params: ChainParams, history: History) -> tuple[int, int]:
    """Where in the history the repetition penalty begins, and where the other two do."""
    start = max(0, len(history.tokens) - params.repeat_last_n) if params.repeat_last_n else 0
    in_output = max(start, history.prompt_length)
    return (
        start if params.penalize_prompt_repeats else in_output,
        start if params.penalize_prompt else in_output,
    )


def penalised(logits: Any, penalty: float) -> Any:
    """Divides a positive logit and multiplies a negative one, so that both become less likely.

    It takes tensors as well as arrays.
    """
    return logits.clip(min=0) / penalty + logits.clip(max=0) * penalty
