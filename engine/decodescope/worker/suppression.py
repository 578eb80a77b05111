"""Measures what the minimum length takes from the model."""

import numpy as np
from torch import Tensor

from decodescope.records import Table, make_rows
from decodescope.worker.device import download, upload
from decodescope.worker.request import Request


class Suppression:
    def __init__(self, logits: Tensor, requests: list[Request]) -> None:
        # An unfinished grammar has masked EOS already.
        self._requests = {
            row: request
            for row, request in enumerate(requests)
            if request.is_too_short_to_end
            and (not request.matcher or request.matcher.is_complete())
        }
        eos_ids = upload(np.array(requests[0].vocabulary.eos_ids, np.int64), logits.device)
        ends = logits.index_select(-1, eos_ids)
        self._probability = download((ends.logsumexp(-1) - logits.logsumexp(-1)).exp())
        self._likeliest = download((ends == logits.amax(-1, keepdim=True)).any(-1))

    def rows(self, step: int) -> Table:
        """Once the tokens are chosen. A grammar that allows only EOS gets it."""
        rows = [
            row for row, it in self._requests.items() if it.finish_reason not in ("eos", "error")
        ]
        return make_rows(
            "suppressions",
            len(rows),
            request=[self._requests[row].index for row in rows],
            step=step,
            probability=self._probability.numpy()[rows],
            likeliest=self._likeliest.numpy()[rows],
        )
