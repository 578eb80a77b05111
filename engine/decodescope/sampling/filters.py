"""The float64 references of the stages that remove tokens, and of temperature.

Each takes a row of logits, and returns it with the removed tokens at −inf.
"""

import math

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.params import ChainParams, History
from decodescope.sampling.reference import Floats, ranking, stage_counts
from decodescope.sampling.samplers import SamplerRule

# Mirostat 1 fits Zipf's law to so many of the likeliest tokens.
ZIPF_TOKENS = 100


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def temperature(logits: Floats, params: ChainParams, history: History) -> Floats:
    if params.temperature == 0:
        return _only(logits, np.array([logits.argmax()]))
    # Logits keep their signs, which a repetition penalty after this stage would read.
    return logits / max(params.temperature, 1e-30)


def likeliest(stage: str, logits: Floats, params: ChainParams, history: History) -> Floats:
    """Top-k, top-p or min-p, each of which keeps so many of the likeliest tokens."""
    order, ranked = ranking(logits)
    settings = params.basic._replace(temperature=1)
    counts = stage_counts(ranked, settings, SamplerRule((stage,), params.ties))
    return _only(logits, order[: counts[stage]])


def top_n_sigma(logits: Floats, params: ChainParams, history: History) -> Floats:
    floor = logits.max() - params.top_n_sigma * logits[logits > -np.inf].std()
    return np.where(logits >= floor, logits, -np.inf)


def typical_p(logits: Floats, params: ChainParams, history: History) -> Floats:
    """Keeps the tokens whose surprise is nearest the entropy, up to the one that crosses p."""
    left = np.flatnonzero(logits > -np.inf)
    probabilities, below_top = softmax(logits[left]), logits[left] - logits.max()
    # Surprise less entropy, in which the softmax's normaliser cancels.
    nearest = np.argsort(np.abs(below_top - probabilities @ below_top), kind="stable")
    count = 1 + np.searchsorted(probabilities[nearest].cumsum(), params.typical_p)
    return _only(logits, left[nearest[:count]])


def xtc(logits: Floats, params: ChainParams, history: History) -> Floats:
    """Of the tokens that reach the threshold, only the least likely stays."""
    if not xtc_acts(params, history):
        return logits
    order, ranked = ranking(logits)
    reaching = int(np.count_nonzero(softmax(ranked) >= params.xtc_threshold))
    return _only(logits, order[max(0, reaching - 1) :])


def xtc_acts(params: ChainParams, history: History) -> bool:
    return history.xtc_draw < params.xtc_probability


def mirostat(logits: Floats, params: ChainParams, history: History) -> Floats:
    order, ranked = ranking(logits)
    mu = mirostat_mu(params, history)
    if params.mirostat == 1:
        count = zipf_count(ranked[:ZIPF_TOKENS], mu, len(logits))
    else:
        with np.errstate(divide="ignore"):
            count = int(np.count_nonzero(-np.log2(softmax(ranked)) <= mu))
    return _only(logits, order[: max(1, count)])


def mirostat_mu(params: ChainParams, history: History) -> float:
    return 2 * params.mirostat_tau if history.mirostat_mu is None else history.mirostat_mu


def next_mu(mu: float, probability: float, params: ChainParams) -> float:
    """After a token that had this probability. One that was forced from outside changes nothing."""
    if not probability:
        return mu
    return mu - params.mirostat_eta * (-math.log2(probability) - params.mirostat_tau)


def zipf_count(ranked: Floats, mu: float, vocabulary_size: int) -> int:
    """Mirostat 1's k: the top-k that would give a surprise of mu under the fitted law."""
    ranks = np.arange(1, len(ranked))
    steps = np.log((ranks + 1) / ranks)
    with np.errstate(all="ignore"):
        exponent = steps @ -np.diff(ranked) / (steps @ steps)
        excess = exponent - 1
        count = (excess * np.exp2(mu) / (1 - vocabulary_size**-excess)) ** (1 / exponent)
    return int(np.clip(np.nan_to_num(count, nan=1), 1, vocabulary_size))


def _only(logits: Floats, kept: NDArray[np.intp]) -> Floats:
    left = np.full(len(logits), -np.inf)
    left[kept] = logits[kept]
    return left
