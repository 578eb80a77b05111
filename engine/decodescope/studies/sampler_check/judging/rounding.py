"""What a row's distribution becomes where a sampler works in 16 bits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.reference import Floats

SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}
# From logits and a temperature, the logits that an exact sampler would need to draw alike.
LogitsModel: TypeAlias = Callable[[Floats, float], Floats]
# From the exact cumulative probabilities, the chance of a draw below each.
DrawModel: TypeAlias = Callable[[Floats], Floats]


def logits_models(bits: int) -> Iterator[tuple[str, LogitsModel]]:
    """Each with what it rounds."""
    rounded = partial(_rounded, bits=bits)

    def probabilities(logits: Floats, temperature: float) -> Floats:
        weights = np.exp((logits - logits.max()) / temperature)
        with np.errstate(divide="ignore"):
            return np.asarray(temperature * np.log(rounded(weights / weights.sum())))

    yield "logits", lambda logits, _: rounded(logits)
    yield "logits", lambda logits, by: rounded(logits / by) * by
    yield "logits", lambda logits, by: rounded(rounded(logits) / by) * by
    yield "logits", lambda logits, by: rounded((logits - logits.max()) / by) * by
    yield "probabilities", probabilities


def draw_models(bits: int) -> Iterator[tuple[str, DrawModel]]:
    def nearest(edges: Floats) -> Floats:
        step = _step(edges, bits)
        return np.asarray(np.maximum(np.ceil(edges / step) - 0.5, 0) * step)

    yield "random numbers", lambda edges: np.ceil(edges * 2**bits) / 2**bits
    yield "random numbers", lambda edges: (np.floor(edges * 2**bits) + (edges > 0)) / 2**bits
    yield "random numbers", nearest
    # torch.rand turns a number that rounds up to 1 into 0.
    yield "random numbers", lambda edges: nearest(edges) + (edges > 0) / 2 ** (bits + 1)
    yield "cumulative probabilities", partial(_rounded, bits=bits)


def drawn_by(model: DrawModel, probabilities: Floats, order: NDArray[Any]) -> Floats:
    """The probabilities of a draw that walks through the tokens in this order."""
    edges = probabilities[order].cumsum()
    edges = np.minimum(model(edges / edges[-1]), 1)
    drawn = np.empty(len(order))
    drawn[order] = np.diff(edges[:-1], prepend=0, append=1)
    return np.maximum(drawn, 0)


def _rounded(values: Floats, bits: int) -> Floats:
    step = _step(values, bits)
    return np.asarray(np.rint(values / step) * step)


def _step(values: Floats, bits: int) -> Floats:
    return np.asarray(np.ldexp(1.0, np.frexp(values)[1] - bits))
