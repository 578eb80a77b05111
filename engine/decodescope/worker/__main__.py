"""Serves runs over the standard streams until the client goes away."""

import os
import queue
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from typing import IO

from decodescope.backends.local import wire
from decodescope.backends.local.location import PRELOAD_OPTION
from decodescope.backends.local.pacing import widen_pipe
from decodescope.errors import DecodescopeError, StoppedError, first_line, tells_of_no_memory
from decodescope.session.info import Outcome
from decodescope.worker.handlers import JOB_KINDS, handle, without_collections
from decodescope.worker.job import EngineJob

_SLOW_IMPORTS = (
    "torch",
    "decodescope.worker.decode.runner",
    "transformers",
    "decodescope.worker.models.transformers.loading",
)


def main() -> None:
    # transformers would otherwise fetch compiled kernels from the hub and run them unasked.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    commands, replies = _take_standard_streams()
    wire.greet(replies)
    # None asks for the libraries to be imported ahead of the first job.
    jobs: queue.SimpleQueue[EngineJob | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(commands, replies, jobs), daemon=True).start()
    if PRELOAD_OPTION in sys.argv:
        jobs.put(None)
    while True:
        if (job := jobs.get()) is None:
            _preload(jobs)
            continue
        try:
            outcome = handle(job)
        except StoppedError:
            outcome = Outcome(status="stopped")
        except Exception as error:
            traceback.print_exc()
            if "CUDA error" in f"{error} {error.__cause__}":
                # Nothing more can run in this process.
                job.send("broken")
            outcome = Outcome(status="failed", message=explain(error))
        job.send("end", outcome.model_dump())


def explain(error: Exception) -> str:
    if isinstance(error, DecodescopeError):
        return str(error)
    if isinstance(error, MemoryError) or tells_of_no_memory(str(error)):
        return (
            "Out of memory. Try a smaller model, a 16-bit dtype, a shorter prompt or another "
            "device, or close other programs."
        )
    return (
        f"The run failed with {type(error).__name__}: {first_line(error)} "
        "(set DECODESCOPE_DEBUG=1 to see where)."
    )


def _preload(jobs: queue.SimpleQueue[EngineJob | None]) -> None:
    """Gives way to a job, which may not need them all. A job reports any import that fails."""
    with suppress(Exception), without_collections():
        for module in _SLOW_IMPORTS:
            if jobs.empty():
                import_module(module)


def _take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Move the wire out of reach of libraries that print or prompt."""
    lifeline = [sys.executable, "-P", "-m", "decodescope.worker.lifeline", str(os.getpid())]
    commands = subprocess.Popen(
        lifeline + sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ).stdout
    assert commands
    replies = os.fdopen(os.dup(1), "wb")
    # A large batch's records would fill the default pipe, and make the loop wait.
    widen_pipe(replies.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return commands, replies


def _listen(
    commands: IO[bytes], replies: IO[bytes], jobs: queue.SimpleQueue[EngineJob | None]
) -> None:
    with suppress(EOFError):
        while True:
            message = wire.receive(commands)
            if message.kind in JOB_KINDS:
                job = EngineJob(message, replies)
                jobs.put(job)
            elif message.kind == "preload":
                jobs.put(None)
            elif message.kind == "stop":
                job.stop.set()
            elif message.kind == "go":
                job.go.set()
    os._exit(0)


if __name__ == "__main__":
    main()
