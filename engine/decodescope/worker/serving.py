"""Passes of the decode loop: the warm-up, the run, and the untimed pass after a lazy strategy."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

import numpy as np

from decodescope.records import Rows, Table, make_rows, rows_by_request
from decodescope.spec import RunSpec
from decodescope.worker.arrivals import Arrivals
from decodescope.worker.batch import Batch
from decodescope.worker.clock import Clock
from decodescope.worker.grammars.engines import WARM_UP_GRAMMAR
from decodescope.worker.grammars.masks import Masks
from decodescope.worker.grammars.protocols import GrammarEngine, Matcher
from decodescope.worker.job import Job
from decodescope.worker.loop import decode
from decodescope.worker.prompts.encoding import Encoded
from decodescope.worker.recorder import Recorder
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.runtimes.model import Model
from decodescope.worker.sampler import Sampler
from decodescope.worker.samplers import SampleFunction
from decodescope.worker.stalls import Stalls
from decodescope.worker.strategies import Revisit, Strategy, Unconstrained, make_strategy
from decodescope.worker.vocabulary import Vocabulary


@dataclass
class Server:
    model: Model
    # The model's, with the tokens that end an output in this run.
    vocabulary: Vocabulary
    runtime: Runtime
    spec: RunSpec
    engine: GrammarEngine | None
    sample: SampleFunction

    def request(self, index: int, prompt: Encoded) -> Request:
        return Request(index, self.spec, prompt, self.vocabulary, self.model.info.context_length)

    def serve(
        self,
        prompts: list[Encoded],
        matcher: Matcher | None,
        send: Callable[[Rows], None],
        stop: Event,
        start_ms: float = 0,
        revisiting: bool = False,
    ) -> None:
        spec, device = self.spec, self.model.device
        sampler, masks = Sampler(spec.sampling, self.sample, device), None
        strategy: Strategy = Unconstrained(sampler)
        if spec.grammar and matcher:
            masks = Masks(matcher, self.vocabulary, spec.slots, device)
            chosen = make_strategy(spec.grammar.strategy, sampler, masks)
            strategy = Revisit(chosen) if revisiting else chosen
        batch = Batch(self.runtime, spec.slots, strategy, masks)
        recorder = Recorder(spec, self.runtime, send)
        usable = [index for index, prompt in enumerate(prompts) if not prompt.error]
        arrivals = Arrivals(spec, usable, lambda index: self.request(index, prompts[index]))
        # Among the libraries' many objects, a collection in mid-run would outlast a step.
        gc.freeze()
        try:
            with Stalls(device) as stalls:
                decode(batch, arrivals, Clock(device, stalls, start_ms), recorder, stop)
        finally:
            gc.unfreeze()
            self.runtime.reset()

    def warm_up(self, prompts: list[Encoded], stop: Event) -> None:
        """A few steps of the same loop, so that no one-time cost falls on the measured ones."""
        grammar = self.spec.grammar and WARM_UP_GRAMMAR.model_copy(
            update={"strategy": self.spec.grammar.strategy}
        )
        short = self._changed(max_tokens=min(3, self.spec.max_tokens), grammar=grammar)
        ids = [prompt.ids for prompt in prompts if not prompt.error]
        if self.model.device.type == "cuda":
            # A GPU loads kernels and takes memory for each new shape, where a CPU is only slow.
            ids = [max(ids, key=len), *ids[: self.spec.slots]]
        else:
            ids = [ids[0][:4]] * min(self.spec.slots, 2)
        matcher = self.engine.compile(WARM_UP_GRAMMAR) if self.engine else None
        short.serve(list(map(Encoded, ids)), matcher, lambda rows: None, stop)

    def revisit(self, prompts: list[Encoded], tokens: Table, job: Job) -> None:
        """Run the same tokens again, off the clock, for the figures that need the full mask."""
        assert self.engine and self.spec.grammar
        own_rows = rows_by_request(tokens, len(prompts))
        again = [
            prompt._replace(forced=tokens["id"][own])
            for prompt, own in zip(prompts, own_rows, strict=True)
        ]
        coming, done = [iter(own) for own in own_rows], 0

        def send(rows: Rows) -> None:
            nonlocal done
            # The requests may share their batches otherwise this time.
            revised = np.array([next(coming[it]) for it in rows["tokens"]["request"]], int)
            rows["probes"]["full_mask_ms"] = rows["tokens"]["mask_ms"]
            found = {f"revised_{table}": rows[table] for table in ("probes", "distributions")}
            found["revisions"] = make_rows("revisions", len(revised), token=revised)
            if "kept" in rows:
                rows["kept"]["token"] = revised[rows["kept"]["token"] - done]
                found |= {table: rows[table] for table in ("kept", "logits")}
            job.record(found)
            done += len(revised)
            job.progress("Computing the full masks, off the clock", done / max(len(tokens), 1))

        matcher = self.engine.compile(self.spec.grammar)
        self._changed().serve(again, matcher, send, job.stop, revisiting=True)

    def _changed(self, **changes: Any) -> "Server":
        """With every request arriving at once."""
        changes |= {"rate": None, "concurrency": None}
        return replace(self, spec=self.spec.model_copy(update=changes))
