"""Serves runs over the standard streams until the client goes away."""

import os
import queue
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING

from pydantic_core import to_jsonable_python

from decodescope import wire
from decodescope.comparison import ComparisonSpec
from decodescope.errors import DecodescopeError, GrammarError, StoppedError, first_line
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
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")


def main() -> None:
    # transformers would otherwise fetch compiled kernels from the hub and run them unasked.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    commands, replies = _take_standard_streams()
    wire.greet(replies)
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(commands, replies, jobs), daemon=True).start()
    while True:
        job = jobs.get()
        try:
            _serve(job)
        except StoppedError:
            job.send("end", Outcome(status="stopped").model_dump())
        except Exception as error:
            traceback.print_exc()
            if "CUDA error" in f"{error} {error.__cause__}":
                # Nothing more can run in this process.
                job.send("broken")
            job.send("end", Outcome(status="failed", message=explain(error)).model_dump())


def explain(error: Exception) -> str:
    if isinstance(error, DecodescopeError):
        return str(error)
    if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
        return (
            "Out of memory. Try a smaller model, a 16-bit dtype, a shorter prompt or another "
            "device, or close other programs."
        )
    return (
        f"The run failed with {type(error).__name__}: {first_line(error)} "
        "(set DECODESCOPE_DEBUG=1 to see where)."
    )


def _serve(job: Job) -> None:
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise DecodescopeError(
            f"This Python can replay, compare and export, but not run. Install what it lacks with "
            f"`pip install {' '.join(missing)}`, or choose another with --python or --ssh."
        )
    if job.request.kind == "describe":
        from decodescope.worker.environment import describe

        job.send("description", describe())
        return
    if job.request.kind == "verify":
        _verify(job)
        return
    if job.request.kind == "inspect":
        _inspect(job)
        return
    if job.request.kind == "compare":
        _compare(ComparisonSpec.model_validate_json(job.request.body), job)
        return
    spec = RunSpec.model_validate(job.request.body)
    if spec.grammar:
        if problem := why_unusable(spec.grammar.chosen_engine, spec.grammar.format):
            raise GrammarError(problem)
        job.progress("Reading the grammar")
        from decodescope.worker.grammars.syntax import check_syntax

        check_syntax(spec.grammar)
    job.progress("Starting the engine")
    job.send("end", _runner().run(spec, job).model_dump())


def _compare(spec: ComparisonSpec, job: Job) -> None:
    job.progress("Loading the tokenizer")
    from decodescope.worker.comparison.compare import compare
    from decodescope.worker.runtimes.sources import load_vocabulary

    source = spec.model_dump(include={"revision", "trust_remote_code"})
    vocabulary = load_vocabulary(RunSpec(model=spec.tokenizer, **source))
    job.send("result", compare(spec, vocabulary, job).model_dump(mode="json"))
    job.send("end", Outcome(status="finished").model_dump())


def _inspect(job: Job) -> None:
    job.progress("Reading the model's files")
    spec, with_prompts = job.request.body
    job.send("result", inspect(RunSpec.model_validate(spec), with_prompts).model_dump(mode="json"))
    job.send("end", Outcome(status="finished").model_dump())


def _verify(job: Job) -> None:
    job.progress("Starting the engine")
    from decodescope.worker.verify import verify

    spec, cases = VerifySpec.model_validate(job.request.body["spec"]), unpack_cases(job.request)
    job.send("result", to_jsonable_python(verify(spec, cases, job)))
    job.send("end", Outcome(status="finished").model_dump())


@cache
def _runner() -> "Runner":
    # Importing torch takes seconds, and a typing error in the grammar need not wait for that.
    from decodescope.worker.runner import Runner

    return Runner()


def _take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Move the wire out of reach of libraries that print or prompt."""
    lifeline = [sys.executable, "-P", "-m", "decodescope.worker.lifeline", str(os.getpid())]
    commands = subprocess.Popen(
        lifeline + sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ).stdout
    assert commands
    replies = os.fdopen(os.dup(1), "wb")
    if sys.platform == "linux":
        import fcntl

        # A large batch's records would fill the default pipe, and make the loop wait.
        with suppress(OSError):
            fcntl.fcntl(replies, fcntl.F_SETPIPE_SZ, 2**20)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return commands, replies


def _listen(commands: IO[bytes], replies: IO[bytes], jobs: queue.SimpleQueue[Job]) -> None:
    with suppress(EOFError):
        while True:
            message = wire.receive(commands)
            if message.kind in ("run", "compare", "verify", "describe", "inspect"):
                job = Job(message, replies)
                jobs.put(job)
            elif message.kind == "stop":
                job.stop.set()
            elif message.kind == "go":
                job.go.set()
    os._exit(0)


if __name__ == "__main__":
    main()
