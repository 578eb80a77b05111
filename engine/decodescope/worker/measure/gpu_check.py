"""The mask, the sampler and the probe run on a GPU only if they agree there with the host's."""

import traceback
from functools import cache

import numpy as np
import torch
from torch import Tensor

from decodescope.errors import first_line
from decodescope.sampling.samplers import SAMPLER_STAGES, SamplingParams
from decodescope.session.records import Rows
from decodescope.worker.device import synchronise
from decodescope.worker.measure.probe import Probe
from decodescope.worker.sampling import ours
from decodescope.worker.sampling.masks import masked_by

_HOST = torch.device("cpu")
# Between them they take each way through the sampler's kernel.
_TRIED = [
    SamplingParams(temperature=0.8, top_k=40, top_p=0.9),
    SamplingParams(temperature=0.7, top_p=0.8),
    SamplingParams(min_p=0.05),
]


def kernels_device(device: torch.device, width: int) -> tuple[torch.device, list[str]]:
    """Where the kernels take logits of this width that a model made there, and notes on that."""
    if device.type != "cuda":
        return _HOST, []
    if problem := _gpu_problem(device, width):
        return _HOST, [
            "The logits are copied to the host in every step to be sampled, because our GPU "
            f"kernels cannot be used: {problem}."
        ]
    return device, []


@cache
def _gpu_problem(device: torch.device, width: int) -> str | None:
    """On their first use, the GPU's kernels must agree with the host's."""
    random = np.random.default_rng(0)
    logits = torch.from_numpy(3 * random.standard_normal((len(_TRIED), width), np.float32))
    masks = torch.from_numpy(random.integers(1, 256, (len(_TRIED), -(-width // 8)), np.uint8))
    expected_tokens, expected = _results(logits, masks)
    try:
        tokens, rows = _results(logits.to(device), masks.to(device))
    except torch.OutOfMemoryError:
        # That says nothing of the kernels, and so must not be remembered.
        raise
    except Exception as error:
        # Triton may be absent, lack a C compiler, or not know this GPU.
        traceback.print_exc()
        return first_line(error).rstrip(".")
    if tokens != expected_tokens:
        return "they drew other tokens than the host's"
    for table, values in expected.items():
        for column in values.dtype.names or ():
            # A token at the edge of a histogram's bin may be rounded to either side.
            slack = 2 + width / 20_000 if "histogram" in column else 1e-4
            if not np.allclose(rows[table][column], values[column], 0, slack, equal_nan=True):
                return f"their {column} differed from the host's"
    return None


def _results(logits: Tensor, masks: Tensor) -> tuple[list[list[int]], Rows]:
    masked = masked_by(logits, masks)
    tokens, distribution = ours.draw(masked.logits, _TRIED, SAMPLER_STAGES, [0.31, 0.57, 0.83])
    probe = Probe(logits, tokens, masked, distribution)
    synchronise(logits.device)
    return [tokens.tolist(), ours.greedy(logits).tolist()], probe.rows(list(range(len(logits))))
