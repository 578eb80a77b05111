"""Turns each step into rows, and sends them on."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from decodescope.records import Rows, make_rows
from decodescope.samplers import OURS
from decodescope.spec import RunSpec
from decodescope.worker.device import download, used_memory
from decodescope.worker.probe import Probe
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.strategies import Choice
from decodescope.worker.suppression import Suppression

# Asking for memory use costs as much as the rest of a record.
_MEMORY_EVERY_MS = 250
ALWAYS_KEPT = (0, 4, 16, 64)


class Recorder:
    def __init__(self, spec: RunSpec, runtime: Runtime, send: Callable[[Rows], None]) -> None:
        self._spec = spec
        self._runtime = runtime
        self._send = send
        self._probe: Probe | None = None
        self._keep = {*ALWAYS_KEPT, *spec.keep_logits}
        self._kept: tuple[Tensor, Tensor | None] | None = None
        self._suppression: Suppression | None = None
        self._step = self._token = 0
        self._memory_due_ms = -math.inf

    def probe(self, logits: Tensor, choice: Choice, requests: list[Request]) -> None:
        short = any(request.is_too_short_to_end for request in requests)
        self._suppression = Suppression(logits, requests) if short else None
        if self._spec.detail != "full":
            return
        self._probe = Probe(logits, choice, self._spec.sampling.sampler == OURS)
        # The first request holds the first row until it ends.
        first, self._kept = requests[0], None
        if first.index == 0 and len(first.token_ids) in self._keep and not choice.unmasked:
            allowed = None if choice.bias is None else download(choice.bias[0] == 0)
            self._kept = download(logits[0]), allowed

    def record(
        self, requests: list[Request], prefill: bool, times: dict[str, float], is_last: bool
    ) -> None:
        end_ms = times["start_ms"] + times["total_ms"]
        if (grammar := self._spec.grammar) and math.isnan(times["mask_apply_ms"]):
            # A strategy that needed no mask spent no time on one.
            times["mask_apply_ms"] = 0
        served = [row for row, request in enumerate(requests) if not request.error]
        rows = {
            "steps": make_rows(
                "steps",
                prefill=prefill,
                batch=len(requests),
                cached_tokens=self._runtime.cached_tokens,
                **times,
            ),
            "tokens": make_rows(
                "tokens",
                len(served),
                request=[requests[row].index for row in served],
                id=[requests[row].token_ids[-1] for row in served],
                mask_ms=[requests[row].mask_us / 1000 for row in served] if grammar else math.nan,
                check=[requests[row].check for row in served],
                step=self._step,
                time_ms=end_ms,
            ),
        }
        if prefill:
            rows["starts"] = make_rows(
                "starts",
                request=requests[0].index,
                step=self._step,
                arrival_ms=requests[0].arrival_ms,
            )
        if self._suppression:
            rows["suppressions"] = self._suppression.rows(self._step)
        if self._probe:
            rows |= self._probe.rows(served)
        if self._kept and not requests[0].error:
            logits, allowed = self._kept
            rows["kept"] = make_rows("kept", token=self._token)
            rows["logits"] = make_rows(
                "logits",
                len(logits),
                logit=logits.numpy(),
                allowed=1 if allowed is None else allowed.numpy(),
            )
        if results := [it.result(self._step) for it in requests if it.finish_reason]:
            rows["results"] = np.concatenate(results)
        if is_last or end_ms >= self._memory_due_ms:
            self._memory_due_ms = end_ms + _MEMORY_EVERY_MS
            used, reserved = self._runtime.cache_bytes()
            rows["memory"] = make_rows(
                "memory",
                step=self._step,
                used_bytes=used_memory(self._runtime.device),
                cache_bytes=used,
                cache_reserved_bytes=reserved,
            )
        self._send(rows)
        for request in requests:
            request.mask_us = 0
            if request.finish_reason:
                request.matcher = None
        self._step += 1
        self._token += len(served)
