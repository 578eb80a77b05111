"""The fields of a request for the sampler's stages."""

import math
from typing import Any

from decodescope.backends.server.dialects.request import Request
from decodescope.sampling.samplers import SAMPLER_STAGES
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


def openai_biases(sampling: Sampling) -> dict[str, float]:
    return {str(token): max(bias, OPENAI_BAN) for token, bias in total_biases(sampling).items()}


def llama_cpp_fields(request: Request, context_length: int | None) -> dict[str, Any]:
    """Those that Ollama has too, under the same names."""
    fields = request.given(*SAMPLER_STAGES, "typical_p", *STAGES["penalties"].switches)
    if "repetition_penalty" in fields:
        fields["repeat_penalty"] = fields.pop("repetition_penalty")
    if window := request.spec.sampling.repeat_last_n:
        fields["repeat_last_n"] = within_context(window, context_length)
    return fields if request.seed is None else fields | {"seed": request.seed}


def llama_server_fields(request: Request, context_length: int | None) -> dict[str, Any]:
    sampling = request.spec.sampling
    params, fields = sampling.chain_params, llama_cpp_fields(request, context_length)
    if not request.spec.left_to_stack:
        # With nothing left to the server, a stage that we lack must be off as well.
        fields["dynatemp_range"] = 0
    for stage in map(STAGES.__getitem__, ("dry", "xtc", "mirostat")):
        fields |= request.given(*(stage.settings if stage.is_on(params) else stage.switches))
    if params.dry_multiplier:
        fields["dry_penalty_last_n"] = within_context(params.dry_penalty_last_n, context_length)
        # It refuses an empty list. No text holds this noncharacter.
        fields["dry_sequence_breakers"] = params.dry_sequence_breakers or ["\uffff"]
    if params.logit_bias:
        # JSON has no infinity, and false is its word for a ban.
        fields["logit_bias"] = [
            [token, math.isfinite(bias) and bias] for token, bias in total_biases(sampling).items()
        ]
    if request.given("top_n_sigma"):
        fields["top_n_sigma"] = params.top_n_sigma or -1
    return fields


def within_context(window: int | None, context_length: int | None) -> int:
    """llama.cpp allocates a window whole. Where the context is not known, −1 stands for it."""
    if context_length:
        return min(window or context_length, context_length)
    return window if window and window < 2**24 else -1
