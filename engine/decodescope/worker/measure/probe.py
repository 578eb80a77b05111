"""What the profiler itself computes about each token's distribution."""

import numpy as np
from torch import Tensor

from decodescope.session.records import DTYPES, Rows, partial_rows
from decodescope.worker.device import host_rows
from decodescope.worker.kernels.probe import probe
from decodescope.worker.sampling.masks import Masked
from decodescope.worker.sampling.ours import Distribution, HostDistribution

_BLANK = {table: partial_rows(table).tobytes() for table in ("probes", "distributions")}
_NO_MASK = np.empty(0, np.uint8)
_CERTAIN = np.ones(1, np.float32)


class Probe:
    """A GPU starts on its logits at once. The host's are read only when `rows` is called."""

    def __init__(
        self, logits: Tensor, tokens: Tensor, masked: Masked | None, final: Distribution | None
    ) -> None:
        self._on_host = logits.is_cpu
        if self._on_host:
            self._inputs = logits, tokens, masked, final
            return
        from decodescope.worker.gpu_kernels.probe import launch

        self._output = launch(
            logits, tokens, masked, final.dense(logits.shape[1]) if final else None
        )

    def rows(self, served: list[int]) -> Rows:
        """For these rows of the batch, once the device has finished."""
        if self._on_host:
            return _on_host(*self._inputs, served)
        from decodescope.worker.gpu_kernels.probe import rows_from

        return rows_from(self._output, served)


def _on_host(
    logits: Tensor,
    tokens: Tensor,
    mask: Masked | None,
    final: Distribution | None,
    served: list[int],
) -> Rows:
    rows, chosen = host_rows(logits), tokens.tolist()
    probes, distributions = (
        np.frombuffer(bytearray(blank * len(served)), DTYPES[table])
        for table, blank in _BLANK.items()
    )
    masked, allowed = rows, None
    if mask:
        masked, allowed = host_rows(mask.logits), mask.allowed.numpy().view(np.uint8)
    if final and not isinstance(final, HostDistribution):
        final = HostDistribution.of_dense(final.dense(rows.shape[1]))
    for at, row in enumerate(served):
        token = chosen[row]
        drawn_from = final.parts[row] if final else (np.array([token], np.int32), _CERTAIN, 1.0)
        own_mask = _NO_MASK if allowed is None else allowed[row]
        probe(rows[row], masked[row], own_mask, token, *drawn_from, probes, distributions, at)
    return {"probes": probes, "distributions": distributions}
