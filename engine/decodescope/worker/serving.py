"""Passes of the decode loop: the warm-up, the run, and the untimed pass after a lazy strategy."""

import gc
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from threading import Event

from decodescope.info import Outcome
from decodescope.records import Rows
from decodescope.spec import RunSpec
from decodescope.worker.batch import Batch
from decodescope.worker.clock import Clock
from decodescope.worker.grammars.engines import WARM_UP_GRAMMAR
from decodescope.worker.grammars.masks import Masks
from decodescope.worker.grammars.protocols import GrammarEngine, Matcher
from decodescope.worker.job import Job
from decodescope.worker.loop import decode
from decodescope.worker.recorder import Recorder
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.runtimes.model import Model
from decodescope.worker.sampler import Sampler
from decodescope.worker.samplers import SampleFunction
from decodescope.worker.stalls import Stalls
from decodescope.worker.strategies import Revisit, Strategy, Unconstrained, make_strategy


@dataclass
class Server:
    model: Model
    runtime: Runtime
    spec: RunSpec
    engine: GrammarEngine | None
    sample: SampleFunction

    def requests(self, prompts: list[list[int]]) -> list[Request]:
        vocabulary, context_length = self.model.vocabulary, self.model.info.context_length
        return [
            Request(n, self.spec, ids, vocabulary, context_length) for n, ids in enumerate(prompts)
        ]

    def serve(
        self,
        requests: list[Request],
        matcher: Matcher | None,
        send: Callable[[Rows], None],
        stop: Event,
        start_ms: float = 0,
        earlier: list[Request] | None = None,
    ) -> Outcome:
        spec, device = self.spec, self.model.device
        sampler, masks = Sampler(spec.sampling, self.sample, device), None
        strategy: Strategy = Unconstrained(sampler)
        if spec.grammar and matcher:
            masks = Masks(matcher, self.model.vocabulary, spec.slots, device)
            strategy = chosen = make_strategy(spec.grammar.strategy, sampler, masks)
            if earlier:
                strategy = Revisit(chosen, [request.token_ids for request in earlier])
        batch = Batch(self.runtime, spec.slots, strategy, masks)
        recorder = Recorder(spec, self.runtime, send)
        # Among the libraries' many objects, a collection in mid-run would outlast a step.
        gc.freeze()
        try:
            with Stalls(device) as stalls:
                decode(batch, deque(requests), Clock(device, stalls, start_ms), recorder, stop)
        finally:
            gc.unfreeze()
            self.runtime.reset()
        if all(request.error for request in requests):
            return Outcome(status="failed", message=requests[0].error)
        ended = all(request.finish_reason for request in requests)
        return Outcome(status="finished" if ended else "stopped")

    def warm_up(self, prompts: list[list[int]], stop: Event) -> None:
        """A few steps of the same loop, so that no one-time cost falls on the measured ones."""
        grammar = self.spec.grammar and WARM_UP_GRAMMAR.model_copy(
            update={"strategy": self.spec.grammar.strategy}
        )
        changes = {"max_tokens": min(3, self.spec.max_tokens), "stop": (), "grammar": grammar}
        short = replace(self, spec=self.spec.model_copy(update=changes))
        if self.model.device.type == "cuda":
            # A GPU loads kernels and takes memory for each new shape, where a CPU is only slow.
            prompts = [max(prompts, key=len), *prompts[: self.spec.slots]]
        else:
            prompts = [prompts[0][:4]] * min(self.spec.slots, 2)
        matcher = self.engine.compile(WARM_UP_GRAMMAR) if self.engine else None
        short.serve(short.requests(prompts), matcher, lambda rows: None, stop)

    def revisit(self, earlier: list[Request], job: Job) -> None:
        """Run the same tokens again, off the clock, for the figures that need the full mask."""
        assert self.engine and self.spec.grammar
        again = self.requests([request.prompt_ids for request in earlier])
        total, done = sum(len(request.token_ids) for request in earlier), 0
        halt = Event()

        def send(rows: Rows) -> None:
            nonlocal done
            # A full mask can fail where a check did not, and later rows would then be misplaced.
            ended: list[int] = rows["results"]["request"].tolist() if "results" in rows else []
            if any(again[index].token_ids != earlier[index].token_ids for index in ended):
                halt.set()
                return
            rows["probes"]["full_mask_ms"] = rows["tokens"]["mask_ms"]
            revised = {f"revised_{table}": rows[table] for table in ("probes", "distributions")}
            job.record(
                revised | {table: rows[table] for table in ("kept", "logits") if table in rows}
            )
            done += len(rows["tokens"])
            job.progress("Computing the full masks, off the clock", done / max(total, 1))
            if job.stop.is_set():
                halt.set()

        self.serve(again, self.engine.compile(self.spec.grammar), send, halt, earlier=earlier)
