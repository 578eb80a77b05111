"""Does each kind of job. Libraries are imported late, since torch alone takes seconds."""

from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from decodescope.comparison import ComparisonSpec
from decodescope.errors import DecodescopeError, GrammarError
from decodescope.grammar_engines import why_unusable
from decodescope.info import Outcome
from decodescope.spec import RunSpec
from decodescope.verification.results import VerifySpec
from decodescope.verification.rows import unpack_cases
from decodescope.worker.inspection import inspect
from decodescope.worker.job import Job

if TYPE_CHECKING:
    from decodescope.worker.runner import Runner

# What an install for viewing leaves out.
_NEEDED = ("torch", "transformers", "accelerate", "gguf", "jsonschema", "llguidance", "xgrammar")


def serve(job: Job) -> Outcome:
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise DecodescopeError(
            f"This Python can replay, compare and export, but not run. Install what it lacks with "
            f"`pip install {' '.join(missing)}`, or choose another with --python or --ssh."
        )
    if job.request.kind == "run":
        return _run(job)
    job.send("result", to_jsonable_python(_QUESTIONS[job.request.kind](job)))
    return Outcome(status="finished")


def _run(job: Job) -> Outcome:
    spec = RunSpec.model_validate(job.request.body)
    # A typing error in the grammar need not wait for the model's libraries.
    if spec.grammar:
        if problem := why_unusable(spec.grammar.chosen_engine, spec.grammar.format):
            raise GrammarError(problem)
        job.progress("Reading the grammar")
        from decodescope.worker.grammars.syntax import check_syntax

        check_syntax(spec.grammar)
    job.progress("Starting the engine")
    return _runner().run(spec, job)


@cache
def _runner() -> "Runner":
    from decodescope.worker.runner import Runner

    return Runner()


def _compare(job: Job) -> object:
    job.progress("Loading the tokenizer")
    from decodescope.worker.comparison.compare import compare
    from decodescope.worker.runtimes.sources import load_vocabulary

    spec = ComparisonSpec.model_validate_json(job.request.body)
    source = spec.model_dump(include={"revision", "trust_remote_code"})
    return compare(spec, load_vocabulary(RunSpec(model=spec.tokenizer, **source)), job)


def _describe(job: Job) -> object:
    from decodescope.worker.environment import describe

    return describe()


def _inspect(job: Job) -> object:
    job.progress("Reading the model's files")
    spec, with_prompts = job.request.body
    return inspect(RunSpec.model_validate(spec), with_prompts)


def _verify(job: Job) -> object:
    job.progress("Starting the engine")
    from decodescope.worker.verify import verify

    spec = VerifySpec.model_validate(job.request.body["spec"])
    return verify(spec, unpack_cases(job.request), job)


_QUESTIONS = {"compare": _compare, "describe": _describe, "inspect": _inspect, "verify": _verify}
JOB_KINDS = ("run", *_QUESTIONS)
