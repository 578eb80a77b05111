"""Turns each step into rows, and sends them on."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
from torch import Tensor

from decodescope.records import ACCEPTED, Rows, make_rows, stages_of_a_run
from decodescope.samplers import OURS
from decodescope.spec import RunSpec
from decodescope.worker.device import download, upload, used_memory
from decodescope.worker.place import Place
from decodescope.worker.probe import Probe
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.stopwatch import timed
from decodescope.worker.strategies import Choice
from decodescope.worker.suppression import Suppression

# Asking for memory use costs as much as the rest of a record.
_MEMORY_EVERY_MS = 100
ALWAYS_KEPT = (0, 4, 16, 64)


class Recorder:
    def __init__(self, spec: RunSpec, runtime: Runtime, send: Callable[[Rows], None]) -> None:
        self._spec = spec
        self._runtime = runtime
        self._send = send
        self._stages = stages_of_a_run(bool(spec.grammar), bool(spec.speculation))
        self._keep = {*ALWAYS_KEPT, *spec.keep_logits}
        # Of the step under way: the row of each place that was probed, and what was found.
        self._probed: dict[Place, int] = {}
        self._probe: Probe | None = None
        self._suppression: Suppression | None = None
        self._kept: dict[Place, tuple[Tensor, Tensor | None]] = {}
        self._step = self._token = 0
        self._memory_due_ms = -math.inf

    def probe(self, logits: Tensor, choice: Choice, places: list[Place]) -> None:
        self._probed = {place: row for row, place in enumerate(places)}
        early = any(place.is_too_early_to_end for place in places)
        self._suppression = Suppression(logits, places[0].request.vocabulary) if early else None
        if self._spec.detail != "full":
            return
        self._probe = Probe(logits, choice, self._spec.sampling.sampler == OURS)
        self._kept = {
            place: (
                download(logits[row]),
                None if choice.bias is None else download(choice.bias[row] == 0),
            )
            for row, place in enumerate(places)
            if place.request.index == 0 and place.position in self._keep and not choice.unmasked
        }

    def probe_rows(
        self, logits: Tensor, choice: Choice, places: list[Place], rows: list[int]
    ) -> None:
        """For the places that have been given their tokens, which are these rows."""
        self._suppression = None
        if rows and (self._spec.detail == "full" or self._spec.min_tokens):
            chosen, tokens = upload(np.array([rows, _tokens(places)]), logits.device)
            self.probe(logits[chosen], choice.rows(chosen, tokens), places)

    def record(
        self,
        requests: list[Request],
        emitted: list[Place],
        prefill: bool,
        times: dict[str, float],
        is_last: bool,
    ) -> None:
        end_ms = times["start_ms"] + times["total_ms"]
        # A stage that this step did not need took no time.
        times |= {f"{it}_ms": 0 for it in self._stages if math.isnan(times[f"{it}_ms"])}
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
                len(emitted),
                request=[place.request.index for place in emitted],
                id=_tokens(emitted),
                mask_ms=[it.mask_us / 1000 for it in emitted] if self._spec.grammar else math.nan,
                check=[place.check for place in emitted],
                origin=[place.origin for place in emitted],
                step=self._step,
                time_ms=end_ms,
            ),
        }
        if prefill:
            (request,) = requests
            rows["starts"] = make_rows(
                "starts", request=request.index, step=self._step, arrival_ms=request.arrival_ms
            )
        elif self._spec.speculation:
            rows |= self._rounds(requests, emitted)
        if emitted:
            rows |= self._probed_rows(emitted)
        if results := [it.result(self._step) for it in requests if it.finish_reason]:
            rows["results"] = np.concatenate(results)
        if is_last or end_ms >= self._memory_due_ms:
            self._memory_due_ms = end_ms + _MEMORY_EVERY_MS
            rows |= self._memory()
        self._send(rows)
        self._step += 1
        self._token += len(emitted)

    def _rounds(self, requests: list[Request], emitted: list[Place]) -> Rows:
        accepted = Counter(place.request.index for place in emitted if place.origin in ACCEPTED)
        drafts = [token for request in requests for token in request.drafts]
        return {
            "rounds": make_rows(
                "rounds",
                len(requests),
                request=[request.index for request in requests],
                step=self._step,
                drafted=[len(request.drafts) for request in requests],
                accepted=[accepted[request.index] for request in requests],
                copied=[request.drafts_are_copied for request in requests],
            ),
            "drafts": make_rows("drafts", len(drafts), id=drafts),
        }

    def _probed_rows(self, emitted: list[Place]) -> Rows:
        rows = self._probe.rows([self._probed[place] for place in emitted]) if self._probe else {}
        if self._suppression:
            own = {place: self._probed[place] for place in emitted}
            rows["suppressions"] = self._suppression.rows(own, self._step)
        kept = {at: self._kept[place] for at, place in enumerate(emitted) if place in self._kept}
        if kept:
            rows["kept"] = make_rows("kept", len(kept), token=np.add(list(kept), self._token))
            rows["logits"] = np.concatenate(
                [
                    make_rows(
                        "logits",
                        len(it),
                        logit=it.numpy(),
                        allowed=1 if mask is None else mask.numpy(),
                    )
                    for it, mask in kept.values()
                ]
            )
        return rows

    def _memory(self) -> Rows:
        used, reserved = self._runtime.cache_bytes()
        sample = make_rows(
            "memory",
            step=self._step,
            used_bytes=used_memory(self._runtime.device),
            cache_bytes=used,
            cache_reserved_bytes=reserved,
            pace_ms=min(timed(lambda: sum(range(1000)))[1] for _ in range(2)),
        )
        return {"memory": sample}


def _tokens(emitted: list[Place]) -> list[int]:
    return [place.request.token_ids[place.position] for place in emitted]
