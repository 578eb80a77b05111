"""The table of sampler stages, which all parts read, and their references run in turn."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodescope.sampling import filters, penalties
from decodescope.sampling.params import ChainParams, History
from decodescope.sampling.reference import Floats

__all__ = ["OFF", "STAGES", "ChainParams", "History", "Stage"]

OFF = ChainParams()


class Stage(NamedTuple):
    label: str
    # It changes logits, keeps the likeliest tokens, or may remove even the likeliest.
    effect: Literal["adjusts", "scales", "truncates", "excludes"]
    reference: Callable[[Floats, ChainParams, History], Floats]
    # The settings that turn it on, and those that only tune it.
    switches: tuple[str, ...]
    tuning: tuple[str, ...] = ()

    @property
    def settings(self) -> tuple[str, ...]:
        return self.switches + self.tuning

    def is_on(self, params: ChainParams) -> bool:
        return any(getattr(params, name) != getattr(OFF, name) for name in self.switches)


# An order that leaves a stage out runs it after the stages that are above it here.
STAGES = {
    "logit_bias": Stage("logit bias", "adjusts", penalties.logit_bias, ("logit_bias",)),
    "penalties": Stage(
        "penalties",
        "adjusts",
        penalties.penalties,
        ("repetition_penalty", "presence_penalty", "frequency_penalty"),
        ("repeat_last_n", "penalize_prompt", "penalize_prompt_repeats"),
    ),
    "dry": Stage(
        "DRY",
        "adjusts",
        penalties.dry,
        ("dry_multiplier",),
        ("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    ),
    "top_n_sigma": Stage("top-n-sigma", "truncates", filters.top_n_sigma, ("top_n_sigma",)),
    "top_k": Stage("top-k", "truncates", partial(filters.likeliest, "top_k"), ("top_k",)),
    "top_p": Stage("top-p", "truncates", partial(filters.likeliest, "top_p"), ("top_p",)),
    "min_p": Stage("min-p", "truncates", partial(filters.likeliest, "min_p"), ("min_p",)),
    "typical_p": Stage("typical-p", "excludes", filters.typical_p, ("typical_p",)),
    "xtc": Stage("XTC", "excludes", filters.xtc, ("xtc_probability",), ("xtc_threshold",)),
    "temperature": Stage("temperature", "scales", filters.temperature, ("temperature",)),
    "mirostat": Stage(
        "Mirostat", "truncates", filters.mirostat, ("mirostat",), ("mirostat_tau", "mirostat_eta")
    ),
}


@lru_cache(256)
def active_stages(params: ChainParams, order: tuple[str, ...]) -> tuple[str, ...]:
    """The stages that are on, and can change the outcome."""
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
