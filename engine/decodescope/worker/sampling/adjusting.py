"""The minimum length, which comes before any sampler, and the repetition penalty on a GPU."""

import math
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.penalties import penalised, penalty_starts
from decodescope.session.records import Table
from decodescope.worker.device import upload
from decodescope.worker.requests.position import Position


def held_to_length(logits: Tensor, positions: list[Position]) -> Tensor:
    """A short row loses its EOS, unless a grammar allows nothing else."""
    is_short = [position.is_too_early_to_end for position in positions]
    if not any(is_short):
        return logits
    ends = np.array(positions[0].request.vocabulary.eos_ids, np.int64)
    if logits.is_cpu:
        rows = logits.numpy().copy()
        for row in compress(rows, is_short):
            held, row[ends] = row[ends], -math.inf
            if not row.max() > -math.inf:
                row[ends] = held
        return torch.from_numpy(rows)
    rest = logits.index_fill(-1, upload(ends, logits.device), -math.inf)
    suppressed = upload(np.array(is_short), logits.device) & (rest.amax(-1) > -math.inf)
    return torch.where(suppressed[:, None], rest, logits)


def penalised_on_device(logits: Tensor, positions: list[Position]) -> Tensor:
    """By the repetition penalty, with no wait for the device."""
    # For each penalty, its tokens as places in the flattened logits.
    places: dict[float, list[Table]] = {}
    for row, position in enumerate(positions):
        params = position.request.chain_params
        if params.repetition_penalty != 1:
            history = position.history
            tokens = history.tokens[penalty_starts(params, history)[0] :]
            places.setdefault(params.repetition_penalty, []).append(row * logits.shape[-1] + tokens)
    for penalty, parts in places.items():
        seen = upload(np.concatenate(parts), logits.device)
        scores = penalised(logits.flatten().gather(0, seen), penalty)
        logits = logits.flatten().scatter(0, seen, scores).view(logits.shape)
    return logits
