"""Passes of the decode loop: the warm-up, the run, and those that go over its tokens again."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

import numpy as np
import torch

from decodescope.analysis.timing.stages import own_time
from decodescope.session.records import Rows, RowsByRequest, Table, make_rows
from decodescope.spec.declaration import Changes
from decodescope.spec.own_settings import request_seed, with_own
from decodescope.spec.run_spec import RunSpec
from decodescope.worker.decode.batch import DecodeBatch
from decodescope.worker.decode.loop import decode
from decodescope.worker.grammars.engines import WARM_UP_GRAMMAR
from decodescope.worker.grammars.matchers import Matchers
from decodescope.worker.grammars.protocols import GrammarEngine
from decodescope.worker.job import EngineJob
from decodescope.worker.measure.recorder import StepRecorder
from decodescope.worker.models.runtime import LanguageModel, LaunchingRuntime, Runtime
from decodescope.worker.requests.arrivals import Arrivals
from decodescope.worker.requests.request import RunningRequest
from decodescope.worker.sampling.function import SampleFunction
from decodescope.worker.sampling.masks import Masks
from decodescope.worker.sampling.stage import Sampler
from decodescope.worker.sampling.strategies import (
    Forced,
    FullMaskReplay,
    MaskFirst,
    Strategy,
    Unconstrained,
    make_strategy,
)
from decodescope.worker.speculation.speculator import Drafting, Speculator
from decodescope.worker.timing.clock import Clock
from decodescope.worker.timing.helper import Helper
from decodescope.worker.timing.stalls import Stalls
from decodescope.worker.tokenization.encoding import Encoded, Encoder
from decodescope.worker.tokenization.vocabulary import Vocabulary

_AT_ONCE = {"rate": None, "replay": False, "concurrency": None, "think_time": 0}
_MOST_WARMED = 4


@dataclass
class Passes:
    """Holds what the passes of one run share. `run` makes a fresh batch and clock for each."""

    model: LanguageModel
    # The model's, with the tokens that end an output in this run.
    vocabulary: Vocabulary
    runtime: Runtime
    spec: RunSpec
    # The engines of the run's grammar and of its prompts' grammars, by name.
    engines: dict[str, GrammarEngine]
    sample: SampleFunction
    drafting: Drafting | None
    kernels_device: torch.device
    encoder: Encoder

    def request(self, index: int, prompt: Encoded) -> RunningRequest:
        spec, seed = with_own(self.spec, prompt.settings), request_seed(self.spec, index)
        return RunningRequest(
            index, spec, seed, prompt, self.vocabulary, self.model.info.context_length
        )

    def matchers(self) -> Matchers:
        """Compiles the run's grammar afresh."""
        matchers = Matchers(self.engines)
        if self.spec.grammar and not self.spec.grammar.per_prompt:
            matchers.compiled(self.spec.grammar)
        return matchers

    def run(
        self,
        prompts: list[Encoded],
        matchers: Matchers,
        send: Callable[[Rows], None],
        stop: Event,
        start_ms: float = 0,
        replaying: bool = False,
    ) -> None:
        spec, device = self.spec, self.model.device
        sampler, masks = Sampler(spec, self.sample, device, self.kernels_device), None
        strategy: Strategy = Unconstrained(sampler)
        if spec.grammar:
            positions = spec.slots * (1 + (self.drafting.length if self.drafting else 0))
            masks = Masks(matchers, self.vocabulary, positions, sampler.device)
            chosen = make_strategy(spec.grammar.strategy, sampler, masks)
            strategy = FullMaskReplay(chosen) if replaying else chosen
        if not replaying and any(prompt.forced is not None for prompt in prompts):
            strategy = Forced(strategy, masks)
        # Rejection sampling needs the target's whole distribution, and a free choice.
        samples_drafts = (
            sampler.is_ours
            and not sampler.is_greedy
            and type(strategy) in (Unconstrained, MaskFirst)
        )
        speculator = Speculator(self.drafting, sampler, samples_drafts) if self.drafting else None
        masks_first = bool(spec.grammar and spec.grammar.strategy == "mask-first")
        batch = DecodeBatch(
            self.runtime, spec.slots, strategy, masks, speculator, sampler, masks_first
        )
        known = sum(len(prompt.ids) for prompt in prompts if not prompt.room)
        recorder = StepRecorder(spec, self.runtime, send, known)
        arrivals = Arrivals(spec, prompts, self.request, self.encoder)
        can_lend = isinstance(self.runtime, LaunchingRuntime) and self.runtime.leaves_a_core_free
        # Among the libraries' many objects, a collection in mid-run would outlast a step.
        gc.freeze()
        try:
            with (
                Helper() if can_lend else nullcontext() as helper,
                Stalls(self.runtime.helper_threads()) as stalls,
            ):
                decode(batch, arrivals, Clock(device, stalls, start_ms, helper), recorder, stop)
        finally:
            gc.unfreeze()
            self.runtime.reset()
            if self.drafting and self.drafting.drafter:
                self.drafting.drafter.reset()

    def warm_up(self, prompts: list[Encoded], stop: Event) -> None:
        """A few steps of the same loop, so that no one-time cost falls on the measured ones."""
        grammar = self.spec.grammar and WARM_UP_GRAMMAR.model_copy(
            update={"strategy": self.spec.grammar.strategy, "engine": next(iter(self.engines))}
        )
        short = self._changed(
            **_AT_ONCE,
            max_tokens=min(5 if self.drafting else 3, self.spec.max_tokens),
            grammar=grammar,
        )
        ids = [prompt.ids for prompt in prompts if not prompt.error]
        if self.model.accelerator and self.model.device.type != "mps":
            # A GPU loads kernels and takes memory for each new shape, where a CPU is only slow.
            ids = [max(ids, key=len), *ids[: self.spec.slots]]
        else:
            ids = [ids[0][:4]] * min(self.spec.slots, 2)
        samplings = _distinct_samplings(prompts)
        brief = [Encoded(one, settings=sampling) for sampling in samplings for one in ids]
        short.run(brief, short.matchers(), lambda rows: None, stop)

    def fill_in_masks(self, prompts: list[Encoded], tokens: Table, job: EngineJob) -> None:
        """Run the same tokens again, off the clock, for the figures that need the full mask."""
        coming, done = [iter(rows) for rows in RowsByRequest(tokens, len(prompts))], 0
        job.progress("Computing the full masks, off the clock", 0)

        def send(rows: Rows) -> None:
            nonlocal done
            if not len(rows["tokens"]):
                return
            # The requests may share their batches otherwise this time.
            revised = np.array(
                [next(coming[request]) for request in rows["tokens"]["request"]], int
            )
            rows["probes"]["full_mask_ms"] = rows["tokens"]["mask_ms"]
            revisions = {f"revised_{table}": rows[table] for table in ("probes", "distributions")}
            revisions["revisions"] = make_rows("revisions", len(revised), token=revised)
            if "kept" in rows:
                rows["kept"]["token"] = revised[rows["kept"]["token"] - done]
                revisions |= {table: rows[table] for table in ("kept", "logits")}
            job.record(revisions)
            done += len(revised)
            job.progress("Computing the full masks, off the clock", done / max(len(tokens), 1))

        again = self._changed(**_AT_ONCE, speculation=None)
        again.run(_forcing(prompts, tokens), self.matchers(), send, job.stop, replaying=True)

    def time_plain_decoding(self, prompts: list[Encoded], tokens: Table, job: EngineJob) -> None:
        """The same tokens and arrivals again, without drafts. A stopped pass leaves no rows."""
        plain, plain_steps, done = self._changed(speculation=None, detail="timing"), [], 0
        job.progress("Timing the same tokens without drafts", 0)
        plain.warm_up(prompts, job.stop)

        def send(rows: Rows) -> None:
            nonlocal done
            steps = rows["steps"][rows["steps"]["prefill"] == 0]
            plain_steps.append(
                make_rows("plain_steps", len(steps), batch=steps["batch"], time_ms=own_time(steps))
            )
            done += len(rows["tokens"])
            if "memory" in rows:
                job.progress("Timing the same tokens without drafts", done / len(tokens))

        plain.run(_forcing(prompts, tokens), self.matchers(), send, job.stop)
        if not job.stop.is_set():
            job.record({"plain_steps": np.concatenate(plain_steps)})

    def _changed(self, **changes: Any) -> "Passes":
        spec = self.spec.model_copy(update=changes)
        return replace(self, spec=spec, drafting=self.drafting if spec.speculation else None)


def _distinct_samplings(prompts: list[Encoded]) -> list[Changes]:
    """The first of the sampler's settings for each set of stages that the requests use."""
    by_stages: dict[frozenset[tuple[str, bool]], Changes] = {}
    for prompt in prompts:
        sampling = {
            key: value for key, value in prompt.settings.items() if key.startswith("sampling.")
        }
        by_stages.setdefault(
            frozenset((key, value in (0, 1)) for key, value in sampling.items()), sampling
        )
    return list(by_stages.values())[:_MOST_WARMED]


def _forcing(prompts: list[Encoded], tokens: Table) -> list[Encoded]:
    return [
        prompt._replace(forced=tokens["id"][rows])
        for prompt, rows in zip(prompts, RowsByRequest(tokens, len(prompts)), strict=True)
    ]
