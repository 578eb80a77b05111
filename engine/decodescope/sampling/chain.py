"""The stages' references, run one after another."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.filters import softmax
from decodescope.sampling.reference import Floats
from decodescope.sampling.stages import STAGES, ChainParams, History


@lru_cache(256)
def active_stages(params: ChainParams, order: tuple[str, ...]) -> tuple[str, ...]:
    """Those that are on, and can change the outcome."""
    stages = [stage for stage in order if STAGES[stage].is_on(params)]
    if params.temperature == 0:
        # It takes the likeliest token, which no truncation just before it would remove.
        del stages[stages.index("temperature") :]
        while stages and STAGES[stages[-1]].effect == "truncates":
            stages.pop()
        stages.append("temperature")
    return tuple(stages)


def after_each(
    logits: Floats, params: ChainParams, stages: tuple[str, ...], history: History
) -> Iterator[tuple[str, Floats]]:
    """Each stage with the logits that it leaves. It ends early if no token is left."""
    for stage in stages:
        if logits.max() > -np.inf:
            logits = STAGES[stage].reference(logits, params, history)
            yield stage, logits


def after_all(
    logits: NDArray[np.floating], params: ChainParams, stages: tuple[str, ...], history: History
) -> Floats:
    """The logits that the last of the stages leaves."""
    final = logits.astype(float)
    for _, left in after_each(final, params, stages, history):
        final = left
    return final


def probabilities(
    logits: NDArray[np.floating], params: ChainParams, order: tuple[str, ...], history: History
) -> Floats:
    """What the token is drawn from. Every fast sampler is held to this."""
    return softmax(after_all(logits, params, active_stages(params, order), history))
