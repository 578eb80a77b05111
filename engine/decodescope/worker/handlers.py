"""Does each kind of job. Libraries are imported late, since torch alone takes seconds."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from decodescope.errors import DecodescopeError
from decodescope.llama_cpp_build import run_build
from decodescope.session.info import Outcome
from decodescope.spec.run_spec import RunSpec
from decodescope.studies.grammar_bench.contract import GrammarBenchSpec
from decodescope.studies.sampler_check.cases import unpack_cases
from decodescope.studies.sampler_check.contract import SamplerCheckSpec
from decodescope.worker.grammars.checking import check_quickly
from decodescope.worker.job import EngineJob
from decodescope.worker.models.libraries import files_for_llama_cpp, load_without_weights
from decodescope.worker.studies.model_info import read_model_info
from decodescope.worker.timing.stopwatch import timed
from decodescope.worker.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from decodescope.worker.decode.runner import Runner

# What an install for viewing leaves out.
_NEEDED = (
    "torch",
    "transformers",
    "accelerate",
    "gguf",
    "jsonschema",
    "numba",
    "llguidance",
    "xgrammar",
)


def handle(job: EngineJob) -> Outcome:
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise DecodescopeError(
            "This Python can replay, compare and export, but cannot run a model. Install what it "
            f"lacks with `pip install {' '.join(missing)}`, or choose another with --python or "
            "--ssh."
        )
    if job.request.kind == "run":
        return _run(job)
    job.send("result", to_jsonable_python(_STUDIES[job.request.kind](job)))
    return Outcome(status="finished")


def _run(job: EngineJob) -> Outcome:
    spec, check_ms = RunSpec.model_validate(job.request.body), 0.0
    if (grammar := spec.grammar) and not grammar.per_prompt:
        job.progress("Reading the grammar")
        _, check_ms = timed(lambda: check_quickly(grammar))
    # A missing GGUF or llama.cpp is refused before the slow imports.
    files_for_llama_cpp(spec, job.progress)
    job.progress("Starting the engine. The first time, it compiles its kernels")
    return _runner().run(spec, job, check_ms)


@cache
def _runner() -> "Runner":
    with without_collections():
        from decodescope.worker.decode.runner import Runner

    return Runner()


def _grammar_bench(job: EngineJob) -> object:
    job.progress("Loading the tokenizer")
    from decodescope.worker.studies.grammar_bench.bench import bench_engines
    from decodescope.worker.studies.grammar_bench.optimising import optimise

    spec = GrammarBenchSpec.model_validate_json(job.request.body)
    source = spec.model_dump(include={"revision", "trust_remote_code"})

    def load_vocabulary() -> Vocabulary:
        files = load_without_weights(RunSpec(model=spec.tokenizer, **source), job.progress)
        files.vocabulary.check_has_eos()
        return files.vocabulary

    if spec.optimize:
        return optimise(spec, load_vocabulary(), job)
    return bench_engines(spec, load_vocabulary, job)


def _agreement(job: EngineJob) -> object:
    from decodescope.studies.answers.agreement import Text
    from decodescope.worker.decode.agreement import score_models

    specs = [RunSpec.model_validate(spec) for spec in job.request.body["specs"]]
    texts = [Text(*text) for text in job.request.body["texts"]]
    return score_models(specs, texts, _runner().model_cache, job)


def _build_llama_cpp(job: EngineJob) -> object:
    if failure := run_build(job.progress):
        raise DecodescopeError(
            f"llama.cpp could not be built, which needs a C++ compiler: {failure}"
        )
    return "llama.cpp is built. Press Run."


def _doctor(job: EngineJob) -> object:
    from decodescope.worker.studies.doctor import describe_installation

    return describe_installation()


def _model_info(job: EngineJob) -> object:
    job.progress("Reading the model's files")
    spec, with_prompts = job.request.body
    return read_model_info(RunSpec.model_validate(spec), with_prompts, job.progress)


def _sampler_check(job: EngineJob) -> object:
    job.progress("Starting the engine")
    from decodescope.worker.studies.sampler_check.check import check_sampler

    spec = SamplerCheckSpec.model_validate(job.request.body["spec"])
    return check_sampler(spec, unpack_cases(job.request), job)


def _solution_check(job: EngineJob) -> object:
    job.progress("Loading the solution")
    from decodescope.studies.solution_check.solution import Solution
    from decodescope.worker.studies.solution_check.check import check_solution

    body = job.request.body
    spec = SamplerCheckSpec.model_validate(body["spec"])
    [case] = unpack_cases(job.request)
    return check_solution(
        spec, Solution.model_validate(body["solution"]), case, body["scalars"], job
    )


_STUDIES = {
    "agreement": _agreement,
    "build_llama_cpp": _build_llama_cpp,
    "doctor": _doctor,
    "grammar_bench": _grammar_bench,
    "model_info": _model_info,
    "sampler_check": _sampler_check,
    "solution_check": _solution_check,
}
JOB_KINDS = ("run", *_STUDIES)


@contextmanager
def without_collections() -> Iterator[None]:
    """For imports, which leave little garbage and spend a fifth of their time looking for it."""
    gc.disable()
    try:
        yield
    finally:
        # Or the next collection would look through them all.
        gc.freeze()
        gc.enable()
