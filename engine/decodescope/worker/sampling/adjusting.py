"""What is done to the logits before any sampler: the minimum length, and the repetition penalty."""

import math
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.sampling.penalty import penalised
from decodescope.worker.device import on_host, upload


def adjusted(
    logits: Tensor,
    is_short: list[bool],
    eos_ids: tuple[int, ...],
    penalties: dict[float, NDArray[np.int64]],
) -> Tensor:
    """A short row loses its EOS, unless a grammar allows nothing else.

    Each penalty has its tokens as places in the flattened logits.
    """
    ends = np.array(eos_ids, np.int64)
    if on_host(logits):
        rows = logits.numpy().copy()
        for row in compress(rows, is_short):
            held, row[ends] = row[ends], -math.inf
            if not row.max() > -math.inf:
                row[ends] = held
        flat = rows.reshape(-1)
        for penalty, places in penalties.items():
            with np.errstate(over="ignore"):
                flat[places] = penalised(flat[places], penalty)
        return torch.from_numpy(rows)
    if any(is_short):
        rest = logits.index_fill(-1, upload(ends, logits.device), -math.inf)
        suppressed = upload(np.array(is_short), logits.device) & (rest.amax(-1) > -math.inf)
        logits = torch.where(suppressed[:, None], rest, logits)
    for penalty, places in penalties.items():
        seen = upload(places, logits.device)
        scores = penalised(logits.flatten().gather(0, seen), penalty)
        logits = logits.flatten().scatter(0, seen, scores).view(logits.shape)
    return logits
