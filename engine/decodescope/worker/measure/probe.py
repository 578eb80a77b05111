"""What the profiler itself computes about each token's distribution."""

import math

import numpy as np
from torch import Tensor

from decodescope.session.records import DTYPES, Rows, partial_rows
from decodescope.worker.device import host_rows, on_host
from decodescope.worker.kernels.probe import probe
from decodescope.worker.measure.device_probe import DeviceProbe
from decodescope.worker.sampling.on_host import HostDistribution
from decodescope.worker.sampling.strategies import Selection

_NEEDS_THE_DISTRIBUTION = {
    ("probes", "kept_count"): -1,
    ("probes", "final_probability"): math.nan,
    ("probes", "shift"): math.nan,
    ("distributions", "candidate_final_probability"): math.nan,
}
_NEEDS_THE_MASK = _NEEDS_THE_DISTRIBUTION | {
    ("probes", "allowed_count"): -1,
    ("probes", "allowed_logprob"): math.nan,
    ("distributions", "allowed_histogram"): 0,
}


_BLANK = {table: partial_rows(table).tobytes() for table in ("probes", "distributions")}
_NO_MASK = np.empty(0, np.uint8)
_CERTAIN = np.ones(1, np.float32)


class Probe:
    def __init__(self, logits: Tensor, selection: Selection, sampler_is_ours: bool) -> None:
        self._absent = {} if sampler_is_ours else _NEEDS_THE_DISTRIBUTION
        if selection.unmasked:
            self._absent = _NEEDS_THE_MASK
        self._probed = (
            _on_host(logits, selection) if on_host(logits) else DeviceProbe(logits, selection)
        )

    def rows(self, served: list[int]) -> Rows:
        """Once the device has finished."""
        if isinstance(self._probed, DeviceProbe):
            rows = self._probed.rows(served)
        elif len(served) < len((rows := self._probed)["probes"]):
            rows = {table: values[served] for table, values in rows.items()}
        for (table, column), value in self._absent.items():
            rows[table][column] = value
        return rows


def _on_host(logits: Tensor, selection: Selection) -> Rows:
    rows, tokens, final = (
        host_rows(logits),
        selection.draw.tokens.tolist(),
        selection.draw.distribution,
    )
    probes, distributions = (
        np.frombuffer(bytearray(blank * len(tokens)), DTYPES[table])
        for table, blank in _BLANK.items()
    )
    masked, allowed = rows, None
    if selection.masked:
        masked, allowed = (
            host_rows(selection.masked.logits),
            selection.masked.allowed.numpy().view(np.uint8),
        )
    if final and not isinstance(final, HostDistribution):
        final = HostDistribution.of_dense(final.dense(rows.shape[1]))
    for row, token in enumerate(tokens):
        drawn_from = final.parts[row] if final else (np.array([token], np.int32), _CERTAIN, 1.0)
        own_mask = _NO_MASK if allowed is None else allowed[row]
        probe(rows[row], masked[row], own_mask, token, *drawn_from, probes, distributions, row)
    if selection.shift is not None:
        probes["shift"] = selection.shift.numpy()
    return {"probes": probes, "distributions": distributions}
