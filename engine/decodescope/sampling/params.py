"""What a sampler's stages are given beside the logits."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling.samplers import SamplingParams, Ties

_BIAS = re.compile(r"\s*(\d{1,9})\s*(?:[=:]|(?=[+-]))\s*(\S+)\s*")
_MAX_BIAS = 1e6

# The most draft tokens that one round of speculation verifies.
MAX_DRAFT_LENGTH = 32


class ChainParams(NamedTuple):
    """Every stage's parameters, under their settings' names. By default all stages are off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int | None = None
    penalize_prompt: bool = False
    penalize_prompt_repeats: bool = True
    logit_bias: tuple[tuple[int, float], ...] = ()
    typical_p: float = 1.0
    top_n_sigma: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    ties: Ties = "exact"

    @property
    def basic(self) -> SamplingParams:
        """The parameters that every sampler takes."""
        return SamplingParams(self.temperature, self.top_k, self.top_p, self.min_p)


class History(NamedTuple):
    """What came before the token that is being chosen."""

    # The prompt's, and then the output's.
    tokens: NDArray[np.integer] = np.empty(0, np.int64)
    prompt_length: int = 0
    # A token's text, in which DRY looks for its sequence breakers.
    piece: Callable[[int], bytes] = lambda _: b""
    # XTC acts at this token if this uniform draw is under its probability.
    xtc_draw: float = 0.0
    # Mirostat's bound on surprise, in bits. None before the first token.
    mirostat_mu: float | None = None


def parse_bias(entry: str) -> tuple[int, float]:
    """From ID=BIAS, or from llama.cpp's ID+BIAS and ID-BIAS."""
    try:
        token, bias = _BIAS.fullmatch(entry).groups()  # type: ignore[union-attr]
        if abs(float(bias)) <= _MAX_BIAS or float(bias) == -math.inf:
            return int(token), float(bias)
    except (AttributeError, ValueError):
        pass
    raise ValueError("should be a token's id and its bias, such as 15043=1.5 or 2=-inf")
