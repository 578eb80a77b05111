"""The float64 references of the stages that adjust logits: logit bias, the penalties and DRY."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.params import ChainParams, History
from decodescope.sampling.reference import Floats

# Far past any logit, and still finite in float32, so that a grammar's only token can be drawn.
_LARGEST_PENALTY = 1e30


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


def dry(logits: Floats, params: ChainParams, history: History) -> Floats:
    """Lowers each token that would lengthen a repeat of earlier text."""
    window = dry_window(params, history)
    repeats: dict[int, int] = {}
    # Earlier places whose last `length` tokens equal the window's last.
    positions, length = np.arange(1, len(window)), 0
    while len(positions) and length < longest_repeat(params):
        length += 1
        positions = positions[positions >= length]
        positions = positions[window[positions - length] == window[-length]]
        if length >= params.dry_allowed_length:
            repeats |= dict.fromkeys(window[positions].tolist(), length)
    lowered = logits.copy()
    for token, penalty in dry_penalties(repeats, params, history).items():
        lowered[token] -= penalty
    return lowered


def dry_window(params: ChainParams, history: History) -> NDArray[np.integer]:
    return history.tokens[-(params.dry_penalty_last_n or 0) :]


def longest_repeat(params: ChainParams) -> int:
    """Past this length a repeat's penalty grows no more."""
    growth = math.log(params.dry_base)
    return params.dry_allowed_length + (int(math.log(_LARGEST_PENALTY) / growth) if growth else 0)


def dry_penalties(
    repeats: Mapping[int, int], params: ChainParams, history: History
) -> dict[int, float]:
    """`repeats` has, for a token, the length of the longest repeat that it would go on with."""
    if not repeats:
        return {}
    breakers = _encoded(params.dry_sequence_breakers)
    longest = min(max(repeats.values()), longest_repeat(params))
    limit = _tokens_since_a_breaker(dry_window(params, history), history, breakers, longest)
    if limit < params.dry_allowed_length:
        return {}
    return {
        token: params.dry_multiplier
        * params.dry_base ** (min(length, limit) - params.dry_allowed_length)
        for token, length in repeats.items()
        if not any(map(history.piece(token).__contains__, breakers))
    }


@lru_cache(16)
def _encoded(breakers: tuple[str, ...]) -> list[bytes]:
    return [breaker.encode() for breaker in breakers]


def _tokens_since_a_breaker(
    window: NDArray[np.integer], history: History, breakers: list[bytes], most: int
) -> int:
    """Up to `most`. A breaker may be spread over several tokens, and counts where it ends."""
    reach = most + max(map(len, breakers), default=0)
    pieces = [history.piece(token) for token in window[-reach:].tolist()]
    text = b"".join(pieces)
    ends = [text.rfind(breaker) + len(breaker) for breaker in breakers if breaker in text]
    if not ends:
        return most
    count, left = 0, len(text) - max(ends)
    while len(pieces[-1 - count]) <= left:
        left -= len(pieces[-1 - count])
        count += 1
    return min(count, most)
