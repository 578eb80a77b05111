"""Takes a run from its spec to its outcome, keeping the model loaded for the next one."""

import gc
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Event
from time import perf_counter
from typing import TypeVar

import torch

from decodescope.errors import DecodescopeError
from decodescope.info import Outcome, RunInfo, SetupTimes
from decodescope.records import make_rows
from decodescope.spec import Grammar, RunSpec
from decodescope.worker import environment
from decodescope.worker.clock import CLOCKS, Clock
from decodescope.worker.grammars.constraint import Constraint, GrammarEngine, Matcher
from decodescope.worker.grammars.engines import ENGINES
from decodescope.worker.grammars.sentences import check_has_sentences
from decodescope.worker.job import Job
from decodescope.worker.loop import decode
from decodescope.worker.prompt import encode_prompt, uses_chat_template
from decodescope.worker.request import Request
from decodescope.worker.runtimes import Runtime
from decodescope.worker.runtimes.loading import load_runtime
from decodescope.worker.sampler import Sampler

T = TypeVar("T")

# Not the user's grammar, whose first use must meet cold caches.
_WARM_UP_GRAMMAR = Grammar(format="regex", text=".+")


class Runner:
    def __init__(self) -> None:
        self._runtime: Runtime | None = None
        self._loaded: object = None
        self._engines: dict[str, GrammarEngine] = {}

    def run(self, spec: RunSpec, job: Job) -> Outcome:
        if spec.grammar:
            check_has_sentences(spec.grammar)
        runtime, load_ms = self._load(spec, job)
        tokenizer = runtime.vocabulary.tokenizer
        prompt_ids = encode_prompt(spec, tokenizer, runtime.info.context_length)
        notes = list(runtime.notes)
        if not spec.raw and not uses_chat_template(spec, tokenizer):
            notes.append("The model has no chat template, so the prompt was sent as raw text.")

        engine = engine_ms = None
        if spec.grammar:
            engine, engine_ms = self._engine(spec.grammar.chosen_engine, runtime, job)
            notes += engine.notes(spec.grammar)
        job.progress("Warming up")
        _, warm_up_ms = _timed(lambda: _warm_up(runtime, spec, prompt_ids, engine, job.stop))
        matcher = compile_ms = None
        if (grammar := spec.grammar) and engine:
            job.progress("Compiling the grammar")
            matcher, compile_ms = _timed(lambda: engine.compile(grammar))
        request = _request(runtime, spec, prompt_ids, matcher)
        if job.stop.is_set():
            return Outcome(status="stopped")

        info = RunInfo(
            started=datetime.now(UTC),
            spec=spec,
            model=runtime.info,
            grammar_engine=spec.grammar.chosen_engine if spec.grammar else None,
            clock=CLOCKS[runtime.device.type][0],
            hardware=environment.hardware(runtime.device),
            versions=environment.versions(),
            setup=SetupTimes(load_ms=load_ms, grammar_engine_ms=engine_ms, warm_up_ms=warm_up_ms),
            notes=tuple(notes),
        )
        arrival = {
            "requests": make_rows(
                "requests",
                arrival_ms=0,
                compile_ms=compile_ms,
                prompt_start=0,
                prompt_length=len(prompt_ids),
            ),
            "prompts": make_rows("prompts", len(prompt_ids), id=prompt_ids),
        }
        job.progress("Reading the prompt")
        job.send("begin", info.model_dump(mode="json"), runtime.vocabulary.rows() | arrival)
        job.go.wait()
        # Among the libraries' many objects, a collection in mid-run would outlast a step.
        gc.freeze()
        try:
            with torch.inference_mode():
                # The request arrived at 0, and has waited for its grammar since.
                clock = Clock(runtime.device, start_ms=compile_ms or 0)
                decode(runtime, request, clock, job.record, job.stop)
        finally:
            gc.unfreeze()
            runtime.reset()
        return Outcome(status="finished" if request.finish_reason else "stopped")

    def _load(self, spec: RunSpec, job: Job) -> tuple[Runtime, float | None]:
        device = environment.choose_device(spec.device)
        wanted = (spec.model, spec.revision, device, spec.dtype, spec.trust_remote_code)
        wanted_files = (wanted, _modification_times(Path(spec.model)))
        if self._runtime and self._loaded == wanted_files:
            return self._runtime, None
        # Two models may not fit at once.
        self._runtime, self._engines = None, {}
        gc.collect()
        torch.cuda.empty_cache()
        runtime, load_ms = _timed(lambda: load_runtime(spec, device, job.progress))
        self._runtime, self._loaded = runtime, wanted_files
        return runtime, load_ms

    def _engine(self, name: str, runtime: Runtime, job: Job) -> tuple[GrammarEngine, float | None]:
        if not runtime.vocabulary.eos_ids:
            raise DecodescopeError(
                "The model has no end-of-sequence token, so it could never end a grammar. "
                "Set eos_token_id in its generation_config.json, or run without a grammar."
            )
        if name in self._engines:
            return self._engines[name], None
        job.progress(f"Preparing {name}")
        self._engines[name], engine_ms = _timed(lambda: ENGINES[name](runtime.vocabulary))
        return self._engines[name], engine_ms


def _request(
    runtime: Runtime, spec: RunSpec, prompt_ids: list[int], matcher: Matcher | None
) -> Request:
    vocabulary, device = runtime.vocabulary, runtime.device
    sampler = Sampler(spec.sampling, prompt_ids, device)
    constraint = Constraint(matcher, vocabulary.eos_ids, device) if matcher else None
    return Request(spec, prompt_ids, vocabulary, runtime.info.context_length, sampler, constraint)


def _warm_up(
    runtime: Runtime, spec: RunSpec, ids: list[int], engine: GrammarEngine | None, stop: Event
) -> None:
    """A few steps of the same loop, so that no one-time cost falls on the measured ones."""
    short = spec.model_copy(update={"max_tokens": 3, "grammar": None})
    request = _request(
        runtime, short, ids[:8], engine.compile(_WARM_UP_GRAMMAR) if engine else None
    )
    try:
        # What goes wrong here will go wrong in the run too, where it is reported in its place.
        with torch.inference_mode(), suppress(DecodescopeError):
            decode(runtime, request, Clock(runtime.device), lambda rows: None, stop)
    finally:
        runtime.reset()


def _modification_times(path: Path) -> list[tuple[str, int]]:
    """Of a local model's files, so that one saved again is loaded again."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(file.name, file.stat().st_mtime_ns) for file in files if file.is_file()]


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = perf_counter()
    result = work()
    return result, (perf_counter() - start) * 1000
