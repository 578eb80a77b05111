"""Measures what the minimum length takes from the model."""

import numpy as np
import torch
from torch import Tensor

from decodescope.session.records import Table, make_rows
from decodescope.worker.device import download, host_rows, upload
from decodescope.worker.kernels.probe import end_probability
from decodescope.worker.requests.position import Position
from decodescope.worker.tokenization.vocabulary import Vocabulary


class Suppression:
    def __init__(self, logits: Tensor, vocabulary: Vocabulary) -> None:
        self._eos_ids = vocabulary.eos_ids
        eos_ids = np.array(self._eos_ids, np.int64)
        if logits.is_cpu:
            figures = zip(
                *(end_probability(row, eos_ids) for row in host_rows(logits)), strict=True
            )
            self._probability, self._likeliest = (
                torch.from_numpy(np.array(one)) for one in figures
            )
            return
        ends = logits.index_select(-1, upload(eos_ids, logits.device))
        self._probability = download((ends.logsumexp(-1) - logits.logsumexp(-1)).exp())
        self._likeliest = download((ends == logits.amax(-1, keepdim=True)).any(-1))

    def rows(self, emitted: dict[Position, int], step: int) -> Table:
        """An unfinished grammar has masked EOS already, and one that allows only EOS gets it."""
        requests = {
            row: position.request.index
            for position, row in emitted.items()
            if position.is_too_early_to_end
            and position.may_end
            and position.request.token_ids[position.index] not in self._eos_ids
        }
        return make_rows(
            "suppressions",
            len(requests),
            request=list(requests.values()),
            step=step,
            probability=self._probability.numpy()[list(requests)],
            likeliest=self._likeliest.numpy()[list(requests)],
        )
