"""What a sampler should do to one row, in float64.

Every stage keeps the likeliest tokens, so what is left after each is just a count.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.samplers import SamplerRule, SamplingParams

Floats: TypeAlias = NDArray[np.float64]

_FLOAT32 = 2.0**-24
# However wide the row. llama.cpp's float32 sums lose about half of this at 262,144 tokens.
_MAX_DRIFT = 0.002


def ranking(logits: NDArray[np.floating]) -> tuple[NDArray[np.intp], Floats]:
    """The tokens that are not masked, likeliest first, and their logits.

    Of equal logits the lower id comes first, here and in every kernel.
    """
    order = np.argsort(-logits, kind="stable")[: np.count_nonzero(logits > -np.inf)]
    return order, logits[order].astype(float)


def weights(ranked: Floats, temperature: float) -> Floats:
    """In proportion to the probabilities. Greedy leaves only ties, which need no temperature."""
    with np.errstate(over="ignore"):
        return np.asarray(np.exp((ranked - ranked[0]) / (temperature or 1)))


def rounding(ranked: Floats, index: int) -> float:
    """How far apart two logits here can be and still tie in a float32 sampler."""
    return float(
        8 * _FLOAT32 * max(abs(ranked[0]), abs(ranked[index]), ranked[0] - ranked[index], 1)
    )


def _drift(ranked_weights: Floats, top_p: float, direction: int) -> float:
    """How far plain float32 sums move top-p on this row, upward with +1 and downward with −1."""
    total = ranked_weights.sum()
    shares = ranked_weights / total
    exact = shares.cumsum()
    # A total that is too large keeps more tokens, and so does a running sum that is too small.
    of_total = ranked_weights.cumsum(dtype=np.float32) / total - exact
    of_running_sum = (exact - shares.cumsum(dtype=np.float32))[: exact.searchsorted(top_p) + 1]
    measured = sum((direction * errors).max(initial=0) for errors in (of_total, of_running_sum))
    # Sums in another order round differently, which adds up as a random walk does.
    drift = min(measured + 4 * _FLOAT32 * np.sqrt(len(shares)), _MAX_DRIFT)
    # Keeping every token must not pass for rounding.
    return float(min(drift, (1 - top_p) / 2) if direction > 0 else drift)


def stage_counts(
    ranked: Floats, params: SamplingParams, rule: SamplerRule, slack: int = 0
) -> dict[str, int]:
    """The tokens left after each stage.

    With `slack` −1 these are the fewest, and with +1 the most, that a right sampler could leave.
    """

    def with_ties(count: int, near: bool) -> int:
        floor = ranked[count - 1] - (rounding(ranked, count - 1) if near else 0)
        return int(np.searchsorted(-ranked, -floor, "right"))

    if params.temperature == 0:
        return {"greedy": with_ties(1, near=True) if slack > 0 else 1}
    left, temperature, counts = len(ranked), 1.0, {}
    for stage in rule.order:
        count = left
        if stage == "temperature":
            temperature = params.temperature
        elif stage == "top_k" and 0 < params.top_k < left:
            keeps_ties = rule.ties == "kept" or (rule.ties == "either" and slack > 0)
            count = with_ties(params.top_k, near=slack > 0) if keeps_ties else params.top_k
        elif stage == "top_p" and params.top_p < 1:
            kept = weights(ranked[:left], temperature)
            mass, share = kept.cumsum(), params.top_p
            if slack:
                error = _drift(kept, share, slack) + rounding(ranked, 0) / temperature + 1e-6
                share += slack * error
            count = 1 + int(np.searchsorted(mass[:-1], share * mass[-1]))
            count = with_ties(count, near=True) if slack > 0 else count
        elif stage == "min_p" and params.min_p > 0:
            floor = ranked[0] + temperature * (np.log(params.min_p) - slack * 2e-6)
            count = max(
                1, int(np.searchsorted(-ranked, slack * rounding(ranked, 0) - floor, "right"))
            )
        counts[stage] = left = min(left, count)
    return counts
