"""Takes a run from its spec to its outcome."""

from datetime import UTC, datetime

import numpy as np
import torch

from decodescope.errors import GrammarError, RefusalError
from decodescope.info import Outcome, RunInfo, SetupTimes
from decodescope.records import Rows, make_rows
from decodescope.spec import RunSpec
from decodescope.worker import environment
from decodescope.worker.clock import CLOCK_NAMES
from decodescope.worker.comparison.compare import who_else_accepts
from decodescope.worker.device import release_memory
from decodescope.worker.grammars.sentences import check_has_sentences
from decodescope.worker.job import Job
from decodescope.worker.kept import Kept
from decodescope.worker.prompt import encode_prompts, uses_chat_template
from decodescope.worker.request import Request
from decodescope.worker.samplers.loading import load_sampler
from decodescope.worker.serving import Server
from decodescope.worker.stopwatch import timed


class Runner:
    def __init__(self) -> None:
        self.kept = Kept()

    @torch.inference_mode()
    def run(self, spec: RunSpec, job: Job) -> Outcome:
        if grammar := spec.grammar:
            check_has_sentences(grammar)
        environment.set_threads(spec.threads)
        device = environment.choose_device(spec.device)
        sample = load_sampler(spec.sampling.sampler, spec.sampling.rule.order, device)
        model, load_ms = self.kept.model(spec, job.progress)
        prompts = encode_prompts(spec, model.tokenizer, model.info.context_length)
        longest = max(map(len, prompts))
        runtime, runtime_notes, runtime_ms = self.kept.runtime(model, spec, longest, job.progress)
        notes = [*model.notes, *runtime_notes]
        if not spec.raw and not uses_chat_template(spec, model.tokenizer):
            notes.append("The model has no chat template, so the prompt was sent as raw text.")
        engine = engine_ms = matcher = compile_ms = None
        if grammar:
            engine, engine_ms = self.kept.engine(model, grammar.chosen_engine, job.progress)
            notes += engine.notes(grammar)
        server = Server(model, runtime, spec, engine, sample)
        release_memory()
        job.progress("Warming up")
        _, warm_up_ms = timed(lambda: server.warm_up(prompts, job.stop))
        if grammar and engine:
            job.progress("Compiling the grammar")
            try:
                matcher, compile_ms = timed(lambda: engine.compile(grammar))
            except RefusalError as refusal:
                job.progress("The grammar was refused. Trying the other engines")
                others = who_else_accepts(grammar, model.vocabulary, job.stop)
                raise GrammarError(f"{refusal} {others}") from refusal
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
        requests = server.requests(prompts)
        job.progress("Reading the prompt")
        arrivals = _arrivals(requests, compile_ms)
        job.send("begin", info.model_dump(mode="json"), model.vocabulary.rows() | arrivals)
        job.go.wait()
        # The requests arrived at 0, and have waited for their grammar since.
        outcome = server.serve(requests, matcher, job.record, job.stop, compile_ms or 0)
        lazy = grammar and grammar.strategy != "mask-first"
        if lazy and spec.detail == "full" and outcome.status == "finished":
            server.revisit(requests, job)
        return outcome


def _arrivals(requests: list[Request], compile_ms: float | None) -> Rows:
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
