"""Runs the probe's kernels on copies of vLLM's logits."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decodescope.session.records import Rows, partial_rows
from decodescope.worker.device import upload
from decodescope.worker.kernels.probe import probe

# The copies of a larger batch would take memory that vLLM needs, so its later rows get no figures.
MAX_ROWS = 256
_NO_MASK, _CERTAIN = np.empty(0, np.uint8), np.ones(1, np.float32)


class Probed(NamedTuple):
    first_rows: dict[str, int]
    # On CUDA, it may be called only once the device has finished the step.
    rows: Callable[[], Rows]


class Prober:
    """Takes all its memory, and compiles its kernels, before vLLM sizes its KV cache."""

    def __init__(self, config: Any, device: torch.device) -> None:
        drafts = config.speculative_config and config.speculative_config.num_speculative_tokens
        rows = min(MAX_ROWS, config.scheduler_config.max_num_seqs * (1 + (drafts or 0)))
        shape = rows, config.model_config.get_vocab_size()
        # As the model gave them, and after the mask.
        self._copies = [torch.empty(shape, dtype=torch.float32, device=device) for _ in range(2)]
        self._allowed = torch.empty(shape, dtype=torch.bool, device=device)
        self._kept: list[Tensor] = []
        # A kernel writes to its pinned output unknown to torch's allocator, which would hand that
        # memory to vLLM if the log let go of it too soon.
        self._unfinished: deque[tuple[torch.cuda.Event, Tensor]] = deque()
        if device.type == "cuda":
            tokens = torch.zeros(1, 1, dtype=torch.int64, device=device)
            self.keep(torch.zeros(1, shape[1], device=device))
            self.probe([""], None, tokens, ())

    def keep(self, logits: Tensor) -> None:
        """First the model's, and then those that a mask has left, if there was one."""
        copy = self._copies[len(self._kept)][: len(logits)]
        self._kept.append(copy.copy_(logits[: len(copy), : copy.shape[1]]))

    def probe(
        self,
        requests: list[str],
        counts: NDArray[np.intp] | None,
        sampled: Tensor,
        constrained: Sequence[str],
    ) -> Probed | None:
        """`sampled` has a row for each request, and `counts` its rows of logits if not 1."""
        kept, self._kept = self._kept, []
        if not kept or not requests:
            return None
        logits, masked = kept[0], kept[1] if len(kept) > 1 else None
        owners, chosen = np.arange(len(requests)), sampled[:, 0]
        if counts is not None:
            owners, places = np.nonzero(np.arange(sampled.shape[1]) < counts[:, None])
            chosen = sampled.reshape(-1)[upload(owners * sampled.shape[1] + places, logits.device)]
        # Behind a rejected draft stands anything at all.
        chosen = chosen[: len(logits)].long().clamp(-1, logits.shape[1] - 1)
        firsts = owners.searchsorted(np.arange(len(requests))).tolist()
        first_rows = dict(zip(requests, firsts, strict=True))
        if logits.is_cpu:
            has_mask = np.isin(requests, constrained)[owners]
            rows = _on_host(logits, masked, chosen.tolist(), has_mask)
            return Probed(first_rows, lambda: rows)
        from decodescope.worker.gpu_kernels.probe import launch, rows_from

        mask = None
        if masked is not None:
            mask = torch.gt(masked, -torch.inf, out=self._allowed[: len(masked)]), masked
        # The kernel skips a row with no token, and would leave its part of the output unwritten.
        output = launch(logits, chosen.clamp(0), mask, None)
        while self._unfinished and self._unfinished[0][0].query():
            self._unfinished.popleft()
        (finished := torch.cuda.Event(enable_timing=False)).record()
        self._unfinished.append((finished, output))
        return Probed(first_rows, partial(rows_from, output, list(range(len(logits)))))


def _on_host(
    logits: Tensor, masked: Tensor | None, chosen: list[int], has_mask: NDArray[np.bool_]
) -> Rows:
    rows = {table: partial_rows(table, len(chosen)) for table in ("probes", "distributions")}
    for at, (row, token) in enumerate(zip(logits.numpy(), chosen, strict=True)):
        left, allowed = row, _NO_MASK
        if masked is not None and has_mask[at]:
            left = masked[at].numpy()
            allowed = (left > -np.inf).view(np.uint8)
        drawn_from = np.array([token], np.int32), _CERTAIN, 1.0
        probe(row, left, allowed, token, *drawn_from, rows["probes"], rows["distributions"], at)
    return rows
