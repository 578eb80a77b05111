import atexit
import math
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers

from decodescope.analysis.timing.stages import decode_steps
from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.spec.resolving import make_spec

SCRATCH = Path(tempfile.mkdtemp(prefix="decodescope-benchmark-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)

SMALL, LARGE = "SmolLM2-135M", "Llama-3-8B"
_SHAPES = {
    SMALL: (49152, 576, 1536, 30, 9, 3, True),
    LARGE: (128256, 4096, 14336, 32, 32, 8, False),
}
_SHAPE_KEYS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads tie_word_embeddings"
)
# It never ends, so every run has the same number of steps.
ENDLESS = {"format": "regex", "text": "[A-Za-z ,.]{20000}"}


class Row(NamedTuple):
    figure: str
    target: str
    measured: str
    met: bool | str | None


class Ratio(NamedTuple):
    """The median of paired ratios, and a 95% bootstrap interval for it."""

    median: float
    low: float
    high: float

    def percent(self):
        return f"{self.median - 1:+.1%} ({self.low - 1:+.1%} to {self.high - 1:+.1%})"

    def within(self, low=0, high=math.inf):
        """True or False only where the whole interval says so."""
        if low <= self.low and self.high <= high:
            return True
        return False if self.high < low or self.low > high else "unclear"

    def times(self):
        return f"{self.median:.2f}× ({self.low:.2f} to {self.high:.2f})"


@cache
def _config_file(shape):
    settings = dict(zip(_SHAPE_KEYS.split(), _SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(**settings, max_position_embeddings=8192, dtype="bfloat16")
    config.to_json_file(path := SCRATCH / f"{shape}.json")
    return str(path)


def spec_for(device, shape=SMALL, **changes):
    """The real model on a CPU. On a GPU, random weights, which need no network."""
    model = {"model": DEFAULT_MODEL}
    if device == "cuda":
        model = {"model": _config_file(shape), "random_weights": True}
    settings = {
        "device": device,
        "prompt": "Once upon a time",
        "raw": True,
        "max_tokens": 16 if device == "cpu" else 128,
        "sampling": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
        "grammar": ENDLESS,
    }
    return make_spec(model | settings | changes)


def record(engine, spec):
    return engine.run(spec, SCRATCH / "run.h5", overwrite=True)


def mean_step_ms(session):
    return decode_steps(session)["total_ms"].mean()


def alternate(first, second, pairs):
    """Each one's results. They take turns, in both orders, since a machine's speed drifts."""
    first(), second()
    results = [], []
    for pair in range(pairs):
        for side in (pair % 2, 1 - pair % 2):
            results[side].append((first, second)[side]())
    return results


def ratio(numerators, denominators):
    ratios = np.divide(numerators, denominators)
    resampled = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    return Ratio(float(np.median(ratios)), *np.percentile(resampled, [2.5, 97.5]).tolist())
