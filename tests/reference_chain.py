"""The sampler stages' references, run in turn."""

from decodescope.sampling.filters import softmax
from decodescope.sampling.stages import active_stages, after_all


def probabilities(logits, params, order, history):
    """What the token is drawn from. Every fast sampler is held to this."""
    return softmax(after_all(logits, params, active_stages(params, order), history))
