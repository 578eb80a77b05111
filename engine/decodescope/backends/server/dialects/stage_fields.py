"""The fields of a request for the sampler's further stages, which not every server has."""

import math
from typing import Any

from decodescope.sampling.stages import STAGES
from decodescope.spec.groups.sampling import Sampling

# OpenAI's API takes no larger bias, and documents this one as a ban.
OPENAI_BAN = -100


def stages_on(sampling: Sampling) -> list[str]:
    params = sampling.chain_params
    return [name for name, stage in STAGES.items() if stage.is_on(params)]


def total_biases(sampling: Sampling) -> dict[int, float]:
    totals: dict[int, float] = {}
    for token, bias in sampling.chain_params.logit_bias:
        totals[token] = totals.get(token, 0) + bias
    return totals


def openai_fields(sampling: Sampling) -> dict[str, Any]:
    """Those that are set."""
    biases = {str(token): max(bias, OPENAI_BAN) for token, bias in total_biases(sampling).items()}
    fields = {name: getattr(sampling, name) for name in ("presence_penalty", "frequency_penalty")}
    return {name: value for name, value in (fields | {"logit_bias": biases}).items() if value}


def llama_server_fields(sampling: Sampling, context_length: int | None) -> dict[str, Any]:
    """Stages that are off are sent too, since the server may have been started with them on."""
    params = sampling.chain_params
    fields: dict[str, Any] = {"dynatemp_range": 0}
    for stage in map(STAGES.__getitem__, ("dry", "xtc", "mirostat")):
        names = stage.settings if stage.is_on(params) else stage.switches
        fields |= {name: getattr(params, name) for name in names}
    if params.dry_multiplier:
        fields["dry_penalty_last_n"] = within_context(params.dry_penalty_last_n, context_length)
        # It refuses an empty list. No text holds this noncharacter.
        fields["dry_sequence_breakers"] = params.dry_sequence_breakers or ["\uffff"]
    if params.logit_bias:
        # JSON has no infinity, and false is its word for a ban.
        fields["logit_bias"] = [
            [token, math.isfinite(bias) and bias] for token, bias in total_biases(sampling).items()
        ]
    return fields | {"top_n_sigma": params.top_n_sigma or -1}


def within_context(window: int | None, context_length: int | None) -> int:
    """llama.cpp allocates a window whole. Where the context is not known, −1 stands for it."""
    if context_length:
        return min(window or context_length, context_length)
    return window if window and window < 2**24 else -1
