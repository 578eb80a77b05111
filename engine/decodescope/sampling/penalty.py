"""The repetition penalty, for the sampler's tensors and the analysis's arrays alike."""

from typing import Any


def penalised(logits: Any, penalty: float) -> Any:
    """Divides a positive logit and multiplies a negative one, so that both become less likely."""
    return logits.clip(min=0) / penalty + logits.clip(max=0) * penalty
