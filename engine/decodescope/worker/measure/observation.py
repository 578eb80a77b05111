"""All that is measured of one step's logits."""

import math
from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from decodescope.sampling.samplers import OURS
from decodescope.session.records import WITHOUT_THE_SAMPLERS_DISTRIBUTION, Rows, Table, make_rows
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.device import download, host_rows, upload
from decodescope.worker.kernels.probe import end_probability
from decodescope.worker.measure.probe import Probe
from decodescope.worker.requests.position import Position
from decodescope.worker.sampling.strategies import Selection
from decodescope.worker.tokenization.vocabulary import Vocabulary

_NEEDS_THE_MASK = WITHOUT_THE_SAMPLERS_DISTRIBUTION | {
    ("probes", "allowed_count"): -1,
    ("probes", "allowed_logprob"): math.nan,
    ("distributions", "allowed_histogram"): 0,
}


class Observation:
    """Making one launches its work on a GPU, and `rows` reads the results."""

    def __init__(
        self,
        spec: RunSpec,
        logits: Tensor,
        selection: Selection,
        positions: list[Position],
        saved_indices: Container[int],
    ) -> None:
        """The first request's whole logits are saved at `saved_indices` of its output."""
        self._row_of = {position: row for row, position in enumerate(positions)}
        early = any(position.is_too_early_to_end for position in positions)
        self._suppression = Suppression(logits, positions[0].request.vocabulary) if early else None
        self._probe: Probe | None = None
        if spec.detail != "full":
            return
        draw, masked = selection.draw, selection.masked
        self._probe = Probe(logits, draw.tokens, masked, draw.distribution)
        self._shift = None if selection.shift is None else download(selection.shift)
        self._absent = {} if spec.sampling.sampler == OURS else WITHOUT_THE_SAMPLERS_DISTRIBUTION
        if selection.unmasked:
            self._absent = _NEEDS_THE_MASK
        self._saved_logits = {
            position: (download(logits[row]), download(masked.allowed[row]) if masked else None)
            for row, position in enumerate(positions)
            if position.request.index == 0
            and position.index in saved_indices
            and not selection.unmasked
        }

    def rows(self, emitted: list[Position], step: int, first_token: int) -> Rows:
        """Once the device has finished. `first_token` is the first one's number in the session."""
        rows: Rows = {}
        served = {position: self._row_of[position] for position in emitted}
        if self._suppression:
            rows["suppressions"] = self._suppression.rows(served, step)
        if not self._probe:
            return rows
        rows |= self._probe.rows(list(served.values()))
        if self._shift is not None:
            rows["probes"]["shift"] = self._shift.numpy()[list(served.values())]
        for (table, column), value in self._absent.items():
            rows[table][column] = value
        saved = {
            first_token + at: self._saved_logits[position]
            for at, position in enumerate(emitted)
            if position in self._saved_logits
        }
        if saved:
            rows["kept"] = make_rows("kept", len(saved), token=list(saved))
            size = len(emitted[0].request.vocabulary)
            rows["logits"] = np.concatenate([_logit_rows(*one, size) for one in saved.values()])
        return rows


def _logit_rows(logits: Tensor, mask: Tensor | None, size: int) -> Table:
    """One for each token, of which a tokenizer can have more than its model has logits."""
    rows = make_rows("logits", size, logit=-math.inf, allowed=0)
    rows["logit"][: len(logits)] = logits.numpy()
    rows["allowed"][: len(logits)] = 1 if mask is None else mask.numpy()
    return rows


class Suppression:
    """What the minimum length takes from the model."""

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
