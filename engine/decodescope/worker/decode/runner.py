"""Takes a run from its spec to its outcome."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from decodescope.backends.checks import empty_schema_checks
from decodescope.errors import DecodescopeError, GrammarError, RefusalError, StoppedError
from decodescope.grammar.formats import GRAMMAR_FORMATS
from decodescope.session.info import Outcome, PromptCheck, RunInfo, SetupTimes
from decodescope.session.recording import Recording
from decodescope.session.records import DTYPES, Rows, Table, make_rows, partial_rows
from decodescope.session.request_records import with_records
from decodescope.session.texts import TextWriter
from decodescope.spec.like import stack_of, with_stack
from decodescope.spec.own_settings import request_grammars, request_seed
from decodescope.spec.pasted.ollama_model import as_in_ollama, settings_of
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.facts import STACKS, engine_of
from decodescope.stacks.ollama_store import OllamaModel
from decodescope.worker import environment
from decodescope.worker.decode.model_cache import ModelCache
from decodescope.worker.decode.other_stacks import time_other_stacks, times_other_stacks
from decodescope.worker.decode.passes import Passes
from decodescope.worker.decode.preparation import prepare, with_batch_size
from decodescope.worker.decode.tool_grammars import with_tool_grammars
from decodescope.worker.device import release_memory
from decodescope.worker.grammars.checking import (
    check_engine,
    check_has_sentences,
    check_quickly,
    own_grammar_problems,
)
from decodescope.worker.grammars.matchers import Matchers
from decodescope.worker.grammars.protocols import GrammarEngine
from decodescope.worker.job import EngineJob
from decodescope.worker.measure.gpu_check import kernels_device
from decodescope.worker.models.libraries import files_for_llama_cpp
from decodescope.worker.models.ollama.template import ollama_model_of, template_of
from decodescope.worker.models.runtime import LanguageModel
from decodescope.worker.sampling.function import SampleFunction, load_sampler
from decodescope.worker.studies.grammar_bench.bench import who_else_accepts
from decodescope.worker.timing.stopwatch import timed
from decodescope.worker.tokenization.encoding import Encoded, Encoder


class _Loaded(NamedTuple):
    """A run whose settings are final, but for the batch size, and whose model is in memory."""

    spec: RunSpec
    model: LanguageModel
    sample: SampleFunction
    is_on_llama_cpp: bool
    ollama: OllamaModel | None
    # By request, for the prompts that bring a grammar which cannot be used.
    grammar_problems: dict[int, str]
    notes: list[str]
    load_ms: float | None
    grammar_check_ms: float


class Runner:
    """Serves the runs of the engine process, and keeps the models loaded between them.

    1. Settle the settings, check the grammars, and load the sampler and the model.
    2. Encode the prompts.
    3. Prepare the runtime, the drafter and the grammar engines, and warm them up.
    4. Compile the grammar, tell the client what will run, and wait for its word.
    5. Decode on the clock, and then go over the same tokens for the figures that need it.
    """

    def __init__(self) -> None:
        self.model_cache, self.draft_cache = ModelCache(), ModelCache()

    @torch.inference_mode()
    def run(self, spec: RunSpec, job: EngineJob, syntax_check_ms: float = 0) -> Outcome:
        loaded = self._load(spec, job, syntax_check_ms)
        with _encoded(loaded, job) as (encoder, prompts, checks):
            passes, info = self._warm_up(loaded, encoder, prompts, checks, job)
            matchers, compile_ms = _compile_grammar(passes, job)
            if job.stop.is_set():
                return Outcome(status="stopped")
            info = info.model_copy(update={"started": datetime.now(UTC), "compile_ms": compile_ms})
            return _decode(passes, prompts, matchers, info, loaded.is_on_llama_cpp, job)

    def _load(self, spec: RunSpec, job: EngineJob, syntax_check_ms: float) -> _Loaded:
        """Whatever can be refused without the model is refused before it is loaded."""
        is_on_llama_cpp = bool(files_for_llama_cpp(spec, job.progress))
        ollama, notes = ollama_model_of(spec), list[str]()
        if ollama:
            spec, notes = as_in_ollama(spec, ollama)
        stack = stack_of(spec, runs_on_llama_cpp=is_on_llama_cpp)
        problems, check_ms = timed(lambda: _check_grammars(with_stack(spec, stack, {})))
        environment.set_threads(spec.threads)
        device = torch.device("cpu") if is_on_llama_cpp else environment.choose_device(spec.device)
        order = with_stack(spec, stack, {}).sampling.rule.order
        sample = load_sampler(spec.sampling.sampler, order, device)
        model, load_ms = self.model_cache.model(spec, job.progress)
        if spec.chooses_tools:
            spec = with_tool_grammars(spec, model)
            problems, check_ms = timed(lambda: _check_tool_grammars(with_stack(spec, stack, {})))
        # Ollama reads no settings from a GGUF itself.
        recommended = {} if stack == "ollama" else model.info.recommended
        spec = with_stack(spec, stack, settings_of(ollama) if ollama else recommended)
        check_ms += syntax_check_ms
        return _Loaded(
            spec, model, sample, is_on_llama_cpp, ollama, problems, notes, load_ms, check_ms
        )

    def _warm_up(
        self,
        loaded: _Loaded,
        encoder: Encoder,
        prompts: list[Encoded],
        checks: list[PromptCheck],
        job: EngineJob,
    ) -> tuple[Passes, RunInfo]:
        """The passes, ready to be timed, and a description of what they run on."""
        model = loaded.model
        longest = max(len(prompt.ids) + prompt.room for prompt in prompts if not prompt.error)
        spec, batch_notes = with_batch_size(loaded.spec, model, longest, self.model_cache)
        vocabulary = model.vocabulary
        if encoder.fim:
            vocabulary = replace(vocabulary, eos_ids=encoder.fim.end_ids)
        # The short trials of an experiment take turns with and without it.
        if not spec.speculation and spec.detail == "full":
            self.draft_cache = ModelCache()
        ready = prepare(spec, model, longest, self.model_cache, self.draft_cache, job.progress)
        notes = [*model.notes, *batch_notes, *ready.notes, *encoder.notes, *_ignored_notes(spec)]
        engines, engine_ms, engine_notes = self._engines(spec, model, prompts, job)
        job.progress("Warming up")
        kernels_on, kernel_notes = kernels_device(model.device, len(vocabulary))
        sample, drafting = loaded.sample, ready.drafting
        passes = Passes(
            model, vocabulary, ready.runtime, spec, engines, sample, drafting, kernels_on, encoder
        )
        release_memory()
        _, warm_up_ms = timed(lambda: passes.warm_up(prompts, job.stop))
        return passes, RunInfo(
            started=datetime.now(UTC),
            spec=spec,
            model=model.info.model_copy(update={"eos_ids": vocabulary.eos_ids}),
            runtime=ready.runtime.name,
            draft=ready.draft_info,
            grammar_engine=" and ".join(engines) or None,
            clock=model.clock_name,
            hardware=environment.hardware(model.accelerator),
            versions=environment.versions(),
            setup=SetupTimes(
                load_ms=loaded.load_ms,
                runtime_ms=ready.runtime_ms,
                grammar_engine_ms=engine_ms,
                warm_up_ms=warm_up_ms,
                grammar_check_ms=loaded.grammar_check_ms if spec.grammar else None,
            ),
            compile_ms=None,
            checks=(*checks, *empty_schema_checks(spec)),
            notes=(*loaded.notes, *notes, *kernel_notes, *engine_notes),
        )

    def _engines(
        self, spec: RunSpec, model: LanguageModel, prompts: list[Encoded], job: EngineJob
    ) -> tuple[dict[str, GrammarEngine], float | None, list[str]]:
        """The engines that the grammars need, the time to prepare them, and their notes."""
        grammars = [
            grammar
            for grammar, requests in request_grammars(spec).items()
            if not all(prompts[request].error for request in requests)
        ]
        if spec.grammar and not (spec.grammar.per_prompt and grammars):
            grammars.insert(0, spec.grammar)
        engines: dict[str, GrammarEngine] = {}
        times = []
        notes: dict[str, None] = {}
        for grammar in grammars:
            name = grammar.chosen_engine
            engine, engine_ms = self.model_cache.engine(model, name, job.progress)
            engines[name] = engine
            times += [] if engine_ms is None else [engine_ms]
            # A grammar that names a token which the model lacks fails when it is compiled.
            with suppress(GrammarError):
                was_needed, set_up_ms = timed(partial(engine.set_up, grammar))
                times += [set_up_ms] if was_needed else []
            notes |= dict.fromkeys(engines[name].notes(grammar))
            if (
                grammar.stack
                and grammar.engine == "auto"
                and not engine_of(grammar.stack, grammar.format, grammar.text)
            ):
                title, kind = STACKS[grammar.stack].title, GRAMMAR_FORMATS[grammar.format]
                notes[f"{title} has no engine of its own for {kind}, so {name} ran it."] = None
        return engines, sum(times) if times else None, list(notes)


@contextmanager
def _encoded(
    loaded: _Loaded, job: EngineJob
) -> Iterator[tuple[Encoder, list[Encoded], list[PromptCheck]]]:
    job.progress("Checking the prompts")
    spec, model = loaded.spec, loaded.model
    with ExitStack() as rendering:
        template = rendering.enter_context(
            template_of(spec, loaded.ollama, model.tokenizer, job.progress)
        )
        encoder = Encoder(
            spec,
            model.tokenizer,
            model.table,
            model.info.context_length,
            template,
            model.embedding_count,
        )
        prompts, checks = encoder.encode(loaded.grammar_problems)
        if all(prompt.error for prompt in prompts):
            raise DecodescopeError(prompts[0].error)
        # Ollama may be rendering the template, and is kept running only for later turns.
        if not any(prompt.room for prompt in prompts):
            rendering.close()
        yield encoder, prompts, checks


def _compile_grammar(passes: Passes, job: EngineJob) -> tuple[Matchers, float | None]:
    grammar = passes.spec.grammar
    if not grammar or grammar.per_prompt:
        return passes.matchers(), None
    job.progress("Compiling the grammar")
    try:
        return timed(passes.matchers)
    except RefusalError as refusal:
        job.progress("The grammar was refused. Trying the other engines")
        others = who_else_accepts(grammar, passes.model.vocabulary, job.stop)
        raise GrammarError(f"{refusal} {others}") from refusal


def _decode(
    passes: Passes,
    prompts: list[Encoded],
    matchers: Matchers,
    info: RunInfo,
    is_on_llama_cpp: bool,
    job: EngineJob,
) -> Outcome:
    """Runs the timed pass, and then the passes and trials that go over its tokens again."""
    job.progress("Reading the prompt")
    opening = passes.vocabulary.rows() | _opening_rows(passes, prompts)
    info, records = with_records(info, opening["requests"], TextWriter())
    opening |= records
    job.send("begin", info.model_dump(mode="json"), opening)
    job.go.wait()
    spec, grammar = passes.spec, passes.spec.grammar
    fills_masks = bool(grammar and grammar.strategy != "mask-first" and spec.detail == "full")
    times_baseline = bool(spec.speculation and spec.speculation.baseline)
    compares = times_other_stacks(spec, is_on_llama_cpp)
    blames = False
    if grammar:
        # Slow to import, and a run without a grammar does not need it.
        from decodescope.worker.decode.rule_blame import blame_rules, can_blame_rules

        blames = can_blame_rules(spec)
    keeps_tokens = fills_masks or times_baseline or compares or blames
    tally = _Tally(job, keeps_tokens, keeps_steps=blames)
    # The first request arrived at 0, and has waited for its grammar since.
    passes.run(prompts, matchers, tally.record, job.stop, info.compile_ms or 0)
    outcome = tally.outcome(len(prompts) - len(opening["results"]))
    if outcome.status != "finished" or not tally.tokens:
        return outcome
    tokens = np.concatenate(tally.tokens)
    if times_baseline:
        passes.time_plain_decoding(prompts, tokens, job)
    if fills_masks:
        passes.fill_in_masks(prompts, tokens, job)
    with suppress(StoppedError):
        if blames:
            recording = Recording(info)
            recording.append(opening | {"tokens": tokens, "steps": np.concatenate(tally.steps)})
            blame_rules(recording.session, passes.model.vocabulary, job)
        if compares:
            time_other_stacks(spec, passes.model.vocabulary, tokens, job)
    return outcome


def _ignored_notes(spec: RunSpec) -> list[str]:
    names = ", ".join([*(spec.speculation.ignored if spec.speculation else ()), *spec.ignored])
    return [f"These settings of TensorRT-LLM have no effect here: {names}."] if names else []


def _check_grammars(spec: RunSpec) -> dict[int, str]:
    if spec.grammar and not spec.grammar.per_prompt:
        check_engine(spec.grammar)
        check_has_sentences(spec.grammar)
    return own_grammar_problems(spec)


def _check_tool_grammars(spec: RunSpec) -> dict[int, str]:
    """They did not yet exist when the syntax of the run's grammar was checked."""
    if spec.grammar and not spec.grammar.per_prompt:
        check_quickly(spec.grammar)
    return _check_grammars(spec)


class _Tally:
    """Passes the rows on, and keeps what the end of the run needs of them."""

    def __init__(self, job: EngineJob, keeps_tokens: bool, keeps_steps: bool) -> None:
        self._job, self._keeps_tokens, self._keeps_steps = job, keeps_tokens, keeps_steps
        self.tokens: list[Table] = []
        self.steps: list[Table] = []
        self._ended = self._failed = 0
        self._first_error = ""

    def record(self, rows: Rows) -> None:
        self._job.record(rows)
        if self._keeps_tokens:
            self.tokens.append(rows["tokens"])
        if self._keeps_steps:
            self.steps.append(rows["steps"])
        for result in rows.get("results", ()):
            self._ended += 1
            if result["finish_reason"] == b"error":
                self._failed += 1
                self._first_error = self._first_error or result["problem"].decode(errors="ignore")

    def outcome(self, request_count: int) -> Outcome:
        if self._failed == request_count:
            return Outcome(status="failed", message=self._first_error)
        return Outcome(status="finished" if self._ended == request_count else "stopped")


def _opening_rows(passes: Passes, prompts: list[Encoded]) -> Rows:
    """A request whose prompt cannot be run has its result before the first step."""
    known = [prompt.ids[:0] if prompt.room else prompt.ids for prompt in prompts]
    lengths, ids = np.array(list(map(len, known))), np.concatenate(known)
    refused = [np.empty(0, DTYPES["results"])]
    for index, prompt in enumerate(prompts):
        if prompt.error:
            (request := passes.request(index, prompt)).fail(prompt.error)
            refused.append(request.result(step=-1))
    return {
        "requests": partial_rows(
            "requests",
            len(prompts),
            seed=np.array(
                [request_seed(passes.spec, index) for index in range(len(prompts))], np.uint64
            ),
            prompt_start=lengths.cumsum() - lengths,
            prompt_length=lengths,
            reference_length=[prompt.reference_length for prompt in prompts],
        ),
        "prompts": make_rows("prompts", len(ids), id=ids),
        "results": np.concatenate(refused),
    }
