"""Holds a tuned runtime to the logits of the model's own eager step."""

import torch
from torch import Tensor

from decodescope.worker.models.runtime import CacheShape, Runtime
from decodescope.worker.models.transformers.model import Model
from decodescope.worker.models.transformers.runtimes.eager import EagerRuntime

# The error's norm over that of the centred logits. Other kernels round differently.
_TOLERANCE = {torch.bfloat16: 0.15, torch.float16: 0.03, torch.float32: 0.002}
_TEXT = "The first step of a run reads the prompt, and each later one"


class MismatchError(Exception):
    pass


def check_logits(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    actual, expected = (rows - rows.mean(-1, keepdim=True) for rows in (actual, expected))
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= _TOLERANCE.get(dtype, 0):
        raise MismatchError(f"its logits were {error:.1%} off the eager step's")


def check_against_eager(runtime: Runtime, model: Model, slots: int) -> None:
    """Rows of different lengths, one of which moves into another's place."""
    ids = model.tokenizer.encode(_TEXT)
    prompts = [ids[:3], ids[:6]][:slots]
    results = []
    for each in (runtime, EagerRuntime(model)):
        for prompt in prompts:
            each.admit(prompt)
        logits = [each.forward([[ids[len(prompt)]] for prompt in prompts]).clone()]
        if slots > 1:
            each.release(0)
        logits.append(each.forward([[ids[len(prompts[-1]) + 1]]]).clone())
        each.reset()
        results.append(torch.cat(logits))
    check_logits(results[0], results[1], model.module.dtype)


def check_rewinding(runtime: Runtime, model: Model, shape: CacheShape) -> None:
    """Tokens that were read and rewound must leave no trace."""
    ids, plain = model.tokenizer.encode(_TEXT), EagerRuntime(model)
    tokens = ids[4 : 4 + min(3, max(shape.widths))]
    runtime.admit(ids[:4], rewindable=True)
    for part in [[token] for token in tokens] if shape.rewinds_steps else [tokens]:
        runtime.forward([part])
    runtime.rewind([len(tokens) - 1])
    plain.admit(ids[:5])
    actual, expected = runtime.forward([ids[8:9]]).clone(), plain.forward([ids[8:9]])
    runtime.reset()
    check_logits(actual, expected, model.module.dtype)
