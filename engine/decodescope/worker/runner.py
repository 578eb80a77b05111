"""Takes a run from its spec to its outcome."""

import gc
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from threading import Event

import numpy as np
import torch

from decodescope.info import Outcome, RunInfo, SetupTimes
from decodescope.records import Rows, make_rows
from decodescope.spec import Grammar, RunSpec
from decodescope.worker import environment
from decodescope.worker.batch import Batch
from decodescope.worker.clock import CLOCK_NAMES, Clock
from decodescope.worker.grammars.masks import Masks
from decodescope.worker.grammars.protocols import GrammarEngine, Matcher
from decodescope.worker.grammars.sentences import check_has_sentences
from decodescope.worker.job import Job
from decodescope.worker.kept import Kept, timed
from decodescope.worker.loop import decode
from decodescope.worker.prompt import encode_prompts, uses_chat_template
from decodescope.worker.recorder import Recorder
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.runtimes.model import Model
from decodescope.worker.sampler import Sampler
from decodescope.worker.stalls import Stalls

# Not the user's grammar, whose first use must meet cold caches.
_WARM_UP_GRAMMAR = Grammar(format="regex", text=".+")


class Runner:
    def __init__(self) -> None:
        self.kept = Kept()

    @torch.inference_mode()
    def run(self, spec: RunSpec, job: Job) -> Outcome:
        if grammar := spec.grammar:
            check_has_sentences(grammar)
        environment.set_threads(spec.threads)
        model, load_ms = self.kept.model(spec, job.progress)
        prompts = encode_prompts(spec, model.vocabulary.tokenizer, model.info.context_length)
        longest = max(map(len, prompts))
        runtime, runtime_notes, runtime_ms = self.kept.runtime(model, spec, longest, job.progress)
        notes = [*model.notes, *runtime_notes]
        if not spec.raw and not uses_chat_template(spec, model.vocabulary.tokenizer):
            notes.append("The model has no chat template, so the prompt was sent as raw text.")
        engine = engine_ms = matcher = compile_ms = None
        if grammar:
            engine, engine_ms = self.kept.engine(model, grammar.chosen_engine, job.progress)
            notes += engine.notes(grammar)
        job.progress("Warming up")
        _, warm_up_ms = timed(lambda: _warm_up(model, runtime, spec, prompts[0], engine, job.stop))
        if grammar and engine:
            job.progress("Compiling the grammar")
            matcher, compile_ms = timed(lambda: engine.compile(grammar))
        if job.stop.is_set():
            return Outcome(status="stopped")

        info = RunInfo(
            started=datetime.now(UTC),
            spec=spec,
            model=model.info,
            runtime=runtime.name,
            grammar_engine=grammar.chosen_engine if grammar else None,
            clock=CLOCK_NAMES[model.device.type],
            hardware=environment.hardware(model.device),
            versions=environment.versions(),
            setup=SetupTimes(
                load_ms=load_ms,
                runtime_ms=runtime_ms,
                grammar_engine_ms=engine_ms,
                warm_up_ms=warm_up_ms,
            ),
            notes=tuple(notes),
        )
        waiting = _requests(model, spec, prompts)
        job.progress("Reading the prompt")
        arrivals = _arrivals(waiting, compile_ms)
        job.send("begin", info.model_dump(mode="json"), model.vocabulary.rows() | arrivals)
        job.go.wait()
        # The requests arrived at 0, and have waited for their grammar since.
        return _serve(model, runtime, spec, matcher, waiting, job.record, job.stop, compile_ms or 0)


def _serve(
    model: Model,
    runtime: Runtime,
    spec: RunSpec,
    matcher: Matcher | None,
    waiting: deque[Request],
    send: Callable[[Rows], None],
    stop: Event,
    start_ms: float = 0,
) -> Outcome:
    masks = Masks(matcher, model.vocabulary, spec.slots, model.device) if matcher else None
    batch = Batch(runtime, spec.slots, Sampler(spec.sampling), masks)
    recorder, request_count = Recorder(spec, runtime, send), len(waiting)
    # Among the libraries' many objects, a collection in mid-run would outlast a step.
    gc.freeze()
    try:
        with Stalls(model.device) as stalls:
            decode(batch, waiting, Clock(model.device, stalls, start_ms), recorder, stop)
    finally:
        gc.unfreeze()
        runtime.reset()
    if len(recorder.errors) == request_count:
        return Outcome(status="failed", message=recorder.errors[0])
    return Outcome(status="stopped" if waiting or batch.has_unfinished else "finished")


def _warm_up(
    model: Model,
    runtime: Runtime,
    spec: RunSpec,
    ids: list[int],
    engine: GrammarEngine | None,
    stop: Event,
) -> None:
    """A few steps of the same loop, so that no one-time cost falls on the measured ones."""
    short = spec.model_copy(update={"max_tokens": min(3, spec.max_tokens), "grammar": None})
    # A GPU loads kernels for each new shape, where a CPU would only be slow.
    count = spec.slots if model.device.type == "cuda" else min(spec.slots, 2)
    matcher = engine.compile(_WARM_UP_GRAMMAR) if engine else None
    waiting = _requests(model, short, [ids[:4]] * count)
    _serve(model, runtime, short, matcher, waiting, lambda rows: None, stop)


def _requests(model: Model, spec: RunSpec, prompts: list[list[int]]) -> deque[Request]:
    return deque(
        Request(index, spec, ids, model.vocabulary, model.info.context_length)
        for index, ids in enumerate(prompts)
    )


def _arrivals(requests: deque[Request], compile_ms: float | None) -> Rows:
    lengths = np.array([len(request.prompt_ids) for request in requests])
    ids = np.concatenate([request.prompt_ids for request in requests])
    return {
        "requests": make_rows(
            "requests",
            len(requests),
            arrival_ms=0,
            compile_ms=compile_ms,
            seed=np.array([request.seed for request in requests], np.uint64),
            prompt_start=lengths.cumsum() - lengths,
            prompt_length=lengths,
        ),
        "prompts": make_rows("prompts", len(ids), id=ids),
    }
